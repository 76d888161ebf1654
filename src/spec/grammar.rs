//! Grammars for JSON replies and tool calls. Each side builds its own from the request: one from the provider could
//! force any text.

use super::conversation::{Tool, ToolChoice};
use super::fields::Fields;
use super::request::Input;
use super::syntax::{self, CallSyntax, Calls, Form};
use super::{Request, Tokenizer, schema};
use crate::error::{refuse, require};
use crate::model::Description;
use crate::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::sync::Arc;

const MAX_GRAMMAR_BYTES: usize = 1 << 18;
/// llguidance numbers the symbols of a grammar in 16 bits.
const MAX_SYMBOLS: usize = 65_000;
/// Its trie has 10 bits for the length of a token, and 22 for the number of its nodes.
const MAX_TOKEN_BYTES: usize = 1000;
const MAX_VOCABULARY_BYTES: usize = 4_000_000;

/// llguidance recurses along chains of `$ref` and through patterns, as deep as a grammar is long. It gets a stack of its
/// own, which is only address space until it is used.
fn on_own_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(1024 * MAX_GRAMMAR_BYTES, work)
}

/// The JSON that a reply must be.
#[derive(Serialize)]
pub struct Format {
    schema: Value,
    /// Whether a keyword that cannot be enforced is refused, and not passed over.
    strict: bool,
}

impl Format {
    pub fn read(fields: Fields) -> Result<Option<Self>> {
        let bare = fields.get::<Map<_, _>>("json_schema")?.map(|schema| Self { schema: schema.into(), strict: false });
        let Some(format) = fields.value("response_format") else { return Ok(bare) };
        let format = Fields::of(format, "`response_format`")?;
        let holder = match (format.get("type")?.unwrap_or("text"), format.value("json_schema")) {
            ("text", _) => return Ok(bare),
            ("json_object", _) if bare.is_some() && format.value("schema").is_none() => return Ok(bare),
            ("json_schema", Some(wrapper)) => Fields::of(wrapper, "`response_format.json_schema`")?,
            ("json_object" | "json_schema", _) => format,
            (other, _) => refuse!("a `response_format` of type {other:?}"),
        };
        let schema: Map<_, _> = holder.get("schema")?.unwrap_or_default();
        Ok(Some(Self { schema: schema.into(), strict: holder.get("strict")?.unwrap_or(false) }))
    }
}

/// What a request demands of its reply.
#[derive(Serialize)]
pub struct Constraint<'a> {
    format: Option<&'a Format>,
    /// The tools that may be called.
    tools: Vec<&'a Tool>,
    must_call: bool,
    parallel: bool,
}

/// A JSON schema as a Lark expression. At most one space follows a separator, so a reply cannot idle in white space.
fn json_rule(schema: &Value, strict: bool, is_object: bool) -> String {
    let mut schema = schema.clone();
    if is_object || schema == json!({}) {
        schema["type"] = "object".into();
    }
    schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !strict, "coerce_one_of": !strict});
    format!("%json {schema}")
}

fn literal(text: &str) -> Value {
    text.into()
}

impl<'a> Constraint<'a> {
    /// None where tokens are drawn freely.
    pub fn of(request: &'a Request, form: &Form) -> Option<Self> {
        let mut constraint =
            Self { format: request.format.as_ref(), tools: Vec::new(), must_call: false, parallel: false };
        if let (Input::Chat(conversation), Some(calls)) = (&request.input, &form.calls) {
            constraint.tools = conversation.tools.iter().filter(|tool| calls.names.contains(&tool.name)).collect();
            (constraint.must_call, constraint.parallel) =
                (conversation.tool_choice != ToolChoice::Auto, calls.parallel);
        }
        (constraint.format.is_some() || constraint.must_call || constraint.tools.iter().any(|tool| tool.strict))
            .then_some(constraint)
    }

    /// The rules `marker`, and `calls` for what follows the first marker.
    fn call_rules(&self, calls: &Calls) -> Vec<String> {
        let marker = literal(calls.syntax.marker());
        let call = |(index, tool): (usize, &&Tool)| {
            let start = |key: &str| literal(&format!(r#"{{"name": {}, "{key}": "#, literal(&tool.name)));
            match calls.syntax {
                CallSyntax::Hermes | CallSyntax::MistralList => {
                    format!(r#"{} arguments_{index} "}}""#, start("arguments"))
                }
                CallSyntax::Llama3 => format!(r#"{} arguments_{index} "}}""#, start("parameters")),
                CallSyntax::MistralName => {
                    let (id, arguments) = (literal(syntax::MISTRAL_ID), literal(syntax::MISTRAL_ARGUMENTS));
                    format!("{} ({id} /[a-zA-Z0-9]{{9}}/)? {arguments} arguments_{index}", literal(&tool.name))
                }
            }
        };
        let repeated =
            |one: &str, between: &str| if self.parallel { format!("{one} ({between} {one})*") } else { one.into() };
        let body = match calls.syntax {
            CallSyntax::Hermes => repeated(
                &format!(r#""\n" call {}"#, literal(&format!("\n{}", syntax::HERMES_CLOSE))),
                &format!(r#""\n" {marker}"#),
            ),
            CallSyntax::Llama3 => "call".into(),
            CallSyntax::MistralList => format!(r#"/ ?\[/ {} "]""#, repeated("call", r#"", ""#)),
            CallSyntax::MistralName => repeated("call", &marker.to_string()),
        };
        let arguments = self
            .tools
            .iter()
            .enumerate()
            .map(|(index, tool)| format!("arguments_{index}: {}", json_rule(&tool.parameters, tool.strict, true)));
        let rules = [
            format!("marker: {marker}{}", if calls.syntax == CallSyntax::Llama3 { "?" } else { "" }),
            format!("calls: {body}"),
            format!("call: {}", self.tools.iter().enumerate().map(call).collect::<Vec<_>>().join(" | ")),
        ];
        rules.into_iter().chain(arguments).collect()
    }

    /// The grammar, in llguidance's Lark.
    fn lark(&self, form: &Form) -> String {
        let mut rules = vec![r"SPACE: /[ \n]{1,2}/".into(), "ANY: /(?s:.*)/".into()];
        rules.extend(form.calls.iter().flat_map(|calls| self.call_rules(calls)));
        rules.extend(self.format.map(|format| format!("json: {}", json_rule(&format.schema, format.strict, false))));

        // Before the answer comes whatever the prompt has left of the reasoning.
        let lead = match form.reasoning.filter(|tags| !form.head.contains(tags.close)) {
            None => "SPACE?".into(),
            Some(tags) => {
                rules.push(format!("thought[lazy]: ANY {}", literal(tags.close)));
                if form.head.is_empty() {
                    format!("SPACE? ({} thought SPACE?)?", literal(tags.open))
                } else {
                    "thought SPACE?".into()
                }
            }
        };
        let start = match &form.calls {
            None => format!("{lead} json"),
            Some(_) if self.must_call => format!("{lead} marker calls"),
            Some(_) if self.format.is_some() => format!("{lead} (json | marker calls)"),
            // The model chooses: free text, until it begins a call.
            Some(Calls { syntax: CallSyntax::Llama3, .. }) => {
                rules.push(format!(
                    r"TEXT: /[ \n]{{0,2}}\S(?s:.*)/ & ~/\s*(\{{|{})(?s:.*)/",
                    regex::escape(syntax::LLAMA3_TAG)
                ));
                "TEXT | SPACE? marker calls".into()
            }
            Some(calls) => {
                rules.push(format!("text_and_marker[lazy]: ANY {}", literal(calls.syntax.marker())));
                "ANY | text_and_marker calls".into()
            }
        };
        format!("start: {start}\n{}\n", rules.join("\n"))
    }
}

/// A vocabulary, prepared for grammars.
pub struct Guide(ParserFactory);

impl Guide {
    pub fn new(tokenizer: &Tokenizer, model: &Description) -> Result<Self, String> {
        let ending = &model.vocabulary.ending;
        let words: Vec<_> = (0..model.shape.tokens as u32)
            .map(|token| {
                let mut bytes = Vec::new();
                tokenizer.append_piece(token, true, &mut bytes);
                // A token that adds no text, or ends the reply, matches no text.
                if bytes.is_empty() || ending.contains(&token) {
                    bytes = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat();
                }
                bytes
            })
            .collect();
        let sizes = words.iter().map(Vec::len);
        if sizes.clone().any(|size| size > MAX_TOKEN_BYTES) || sizes.sum::<usize>() > MAX_VOCABULARY_BYTES {
            return Err(format!(
                "a token has more than {MAX_TOKEN_BYTES} bytes, or all have more than {MAX_VOCABULARY_BYTES}"
            ));
        }
        let info = TokRxInfo::new(words.len() as u32, *ending.first().ok_or("it has no token that ends a reply")?);
        let environment: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words).with_eos_tokens(ending)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_grammar_size) = (false, MAX_SYMBOLS);
        Ok(Self(factory))
    }

    pub fn compile(&self, constraint: &Constraint, form: &Form) -> Result<Grammar> {
        if form.is_prefilled {
            refuse!(
                "an assistant prefill together with `response_format`, a `tool_choice` that requires a call, or `strict`"
            );
        }
        let lark = constraint.lark(form);
        require!(lark.len() <= MAX_GRAMMAR_BYTES, "the request's schemas have more than {MAX_GRAMMAR_BYTES} bytes");
        let parameters = constraint.tools.iter().map(|tool| &tool.parameters);
        parameters.chain(constraint.format.map(|format| &format.schema)).try_for_each(schema::check)?;
        let parser = on_own_stack(|| self.0.create_parser(TopLevelGrammar::from_lark(lark))).map_err(unsupported)?;
        Ok(Grammar(Matcher::new(Ok(parser))))
    }
}

fn unsupported(error: impl std::fmt::Display) -> Error {
    // The client knows nothing of the grammar, so neither a place in it nor a listing of it would help.
    let error = error.to_string();
    let cause = error.split_once("failed to compile JSON schema: ").map_or(&*error, |(_, cause)| cause);
    let lines = cause.lines().take_while(|line| !line.contains(" | "));
    let cause = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    Error::Unsupported(format!("this schema: {cause:.300}"))
}

/// A grammar, and how far a reply has come through it.
pub struct Grammar(Matcher);

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        on_own_stack(|| self.0.compute_mask_or_eos()).map_err(unsupported)
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if self.0.is_stopped() && !self.0.is_error() {
            Ok(())
        } else {
            on_own_stack(|| self.0.consume_token(token)).map_err(unsupported)
        }
    }
}
