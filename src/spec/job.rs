//! Resolves a request against a model: its prompt, its grammar, and its specs.

use super::grammar::{Constraint, Grammar, Guide};
use super::request::Input;
use super::syntax::Form;
use super::template::{self, Template};
use super::{DecodeSpec, OutputSpec, Request, Route, Tokenizer};
use crate::error::{refuse, require};
use crate::hash::{Digest, Domain};
use crate::model::Description;
use crate::{Error, Result};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, OnceLock};

/// Text has about four bytes to a token. A vocabulary's longest token would allow far more, and tokenising one long word
/// takes a hundred times its size.
const MAX_BYTES_PER_TOKEN: usize = 16;

/// How the prompt was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputSpec {
    /// The API that was called.
    pub route: Route,
    /// The digest of the conversation or the prompt, as parsed.
    #[serde(with = "hex")]
    pub request: Digest,
    /// The digest of the chat template, which is empty for a completion.
    #[serde(with = "hex")]
    pub template: Digest,
    /// What the template was told is today.
    pub date: Date,
    /// Whether text gets a BOS token.
    pub add_bos: bool,
    /// Whether text gets an EOS token.
    pub add_eos: bool,
    /// Whether special tokens in text are recognised. They always are.
    pub parse_special: bool,
    /// Whether a prompt is cut to fit. It never is.
    pub truncate: bool,
}

/// A model's text machinery: its tokenizer, templates and defaults.
pub struct Language {
    /// The model.
    pub description: Arc<Description>,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    template: Template,
    tool_template: Option<Template>,
    /// Built for the first request with a grammar.
    guide: OnceLock<Result<Guide, String>>,
}

/// All that follows from a request, for provider and verifier alike.
pub struct Job {
    /// The client's nonce.
    pub nonce: [u8; 32],
    /// The prompt.
    pub prompt: Vec<u32>,
    /// How it was made.
    pub input: InputSpec,
    /// How tokens are drawn.
    pub decode: DecodeSpec,
    /// How they become a reply.
    pub output: OutputSpec,
    pub(super) form: Form,
    pub(super) grammar: Option<Grammar>,
}

fn digest(value: &impl Serialize) -> Digest {
    Domain::REQUEST.hash(&serde_json::to_vec(value).expect("parsed JSON encodes"))
}

impl Language {
    /// Builds the tokenizer's tables.
    pub fn new(description: Arc<Description>) -> Self {
        let vocabulary = &description.vocabulary;
        let source =
            vocabulary.template.as_deref().filter(|source| !source.is_empty()).or(vocabulary.tool_template.as_deref());
        Self {
            tokenizer: Tokenizer::new(vocabulary),
            template: Template::new(source.unwrap_or(template::CHATML_NAME)),
            tool_template: vocabulary.tool_template.as_deref().map(Template::new),
            guide: OnceLock::new(),
            description,
        }
    }

    /// Replaces the model's chat templates with another: Jinja source, or `chatml`.
    pub fn pin_template(&mut self, source: &str) -> Result<()> {
        let template = Template::new(source);
        template.check(&self.tokenizer)?;
        (self.template, self.tool_template) = (template, None);
        Ok(())
    }

    fn template_for(&self, request: &Request) -> Option<&Template> {
        let Input::Chat(conversation) = &request.input else { return None };
        Some(self.tool_template.as_ref().filter(|_| !conversation.tools.is_empty()).unwrap_or(&self.template))
    }

    /// What [`InputSpec::template`] must be for a request.
    pub fn template_digest(&self, request: &Request) -> Digest {
        self.template_for(request).map_or_else(|| Domain::TEMPLATE.hash(b""), |template| template.digest)
    }

    /// Refuses a text that cannot fit before any time goes into it.
    fn tokenise(&self, text: &str) -> Result<Vec<u32>> {
        let (size, context) = (text.len(), self.description.shape.context);
        let fits = size / context < self.description.vocabulary.longest();
        require!(fits, "the prompt has {size} bytes, more than the model's context of {context} tokens can hold");
        let limit = (MAX_BYTES_PER_TOKEN * context).max(1 << 20);
        require!(
            size <= limit,
            "the prompt has {size} bytes, more than the model's context allows; the limit is {limit}"
        );
        Ok(self.tokenizer.encode_prompt(text))
    }

    /// Renders and tokenises the prompt, and builds the grammar. Nothing is ever cut to fit.
    pub fn resolve(&self, request: &Request, date: Date) -> Result<Job> {
        let (prompt, form) = match &request.input {
            Input::Chat(conversation) => {
                let template = self.template_for(request).expect("a chat has a template");
                let (text, form) = template.render(conversation, &self.tokenizer, date)?;
                (self.tokenise(&text)?, form)
            }
            Input::Text(text) => (self.tokenise(text)?, Form::default()),
            Input::Tokens(tokens) => (tokens.clone(), Form::default()),
        };
        let (context, vocabulary) = (self.description.shape.context, &self.description.vocabulary);
        require!(!prompt.is_empty(), "the prompt is empty");
        require!(
            prompt.len() < context,
            "the prompt has {} tokens, and the model's context holds {context}",
            prompt.len()
        );

        let constraint = Constraint::of(request, &form);
        if constraint.is_some() && request.decode.ignore_eos {
            refuse!("`ignore_eos` together with a grammar");
        }
        let guide = || {
            let guide = self.guide.get_or_init(|| Guide::new(&self.tokenizer, &self.description));
            guide.as_ref().map_err(|cause| Error::Unsupported(format!("grammars with this vocabulary: {cause}")))
        };
        Ok(Job {
            nonce: request.nonce,
            prompt,
            input: InputSpec {
                route: request.route,
                request: digest(&request.input),
                template: self.template_digest(request),
                date,
                add_bos: vocabulary.add_bos,
                add_eos: vocabulary.add_eos,
                parse_special: true,
                truncate: false,
            },
            decode: DecodeSpec {
                grammar: constraint.as_ref().map(|constraint| hex::encode(digest(constraint))),
                ..request.decode.clone()
            },
            output: OutputSpec {
                reasoning: form.reasoning.filter(|_| form.splits_reasoning).map(|tags| tags.open.into()),
                tool_calls: form.calls.as_ref().map(|calls| calls.syntax),
                ..request.output.clone()
            },
            grammar: constraint.map(|constraint| guide()?.compile(&constraint, &form)).transpose()?,
            form,
        })
    }
}
