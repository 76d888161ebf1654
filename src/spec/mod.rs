//! From a request to a prompt, from logits to tokens, and from tokens to a reply. Provider and verifier both run
//! this code, so the two cannot drift apart.

mod fields;
mod reply;
mod request;
mod sampler;
mod splitter;
mod template;
mod tokenizer;

pub use reply::{Finish, OutputSpec, Reply};
pub use request::{Request, Route};
pub use sampler::{Candidate, DecodeSpec, Draw, Sampler};
pub use tokenizer::Tokenizer;

use crate::Result;
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::model::Description;
use jiff::civil::Date;
use request::Input;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// How the prompt was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputSpec {
    /// The API that was called.
    pub route: Route,
    /// The digest of the messages or the prompt, as parsed.
    #[serde(with = "hex")]
    pub request: Digest,
    /// The digest of the chat template.
    #[serde(with = "hex")]
    pub template: Digest,
    /// What the template was told is today.
    pub date: Date,
}

/// A model's text machinery: its tokenizer, template and defaults.
pub struct Language {
    /// The model.
    pub description: Arc<Description>,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
}

impl Language {
    /// Builds the tokenizer's tables.
    pub fn new(description: Arc<Description>) -> Self {
        Self { tokenizer: Tokenizer::new(&description.vocabulary), description }
    }

    /// Renders and tokenises the prompt of a request. Nothing is ever cut to fit.
    pub fn prompt(&self, request: &Request, date: Date) -> Result<(Vec<u32>, InputSpec)> {
        let source = self.description.vocabulary.template.as_deref().unwrap_or(template::CHATML);
        let tokens = match &request.input {
            Input::Messages(messages) => {
                self.tokenizer.encode_prompt(&template::render(source, messages, &self.tokenizer, date)?)
            }
            Input::Text(text) => self.tokenizer.encode_prompt(text),
            Input::Tokens(tokens) => tokens.clone(),
        };
        let context = self.description.shape.context;
        require!(!tokens.is_empty(), "the prompt is empty");
        require!(
            tokens.len() < context,
            "the prompt has {} tokens, and the model's context holds {context}",
            tokens.len()
        );

        let input = serde_json::to_vec(&request.input).expect("parsed JSON encodes");
        let template = Domain::TEMPLATE.hash(source.as_bytes());
        Ok((tokens, InputSpec { route: request.route, request: Domain::REQUEST.hash(&input), template, date }))
    }
}

/// The day in UTC of a Unix time.
pub fn date_of(time: u64) -> Date {
    let time = i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_second(time).ok());
    jiff::tz::Offset::UTC.to_datetime(time.unwrap_or(jiff::Timestamp::MAX)).date()
}
