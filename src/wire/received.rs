//! Reads a response as an application's own client would, and lets nothing pass that such a client could read
//! differently.

use super::{Ticket, Usage};
use crate::error::require;
use crate::spec::{Output, OutputSpec, Route, TokenLogprobs, ToolCall};
use crate::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

/// A response as the client received it.
#[derive(Default)]
pub struct Response {
    /// The choices.
    pub outputs: Vec<Output>,
    /// Every statement of usage that it made.
    pub usages: Vec<Usage>,
    /// Its receipt.
    pub ticket: Option<Ticket>,
    /// The provider's message, if it reported an error.
    pub error: Option<String>,
}

#[derive(Deserialize)]
struct Body {
    #[serde(default)]
    choices: Vec<Choice>,
    usage: Option<Usage>,
    commitllm: Option<Ticket>,
    error: Option<Value>,
}

/// An application could act on any field of a choice, so one that is not checked here makes it malformed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    index: usize,
    finish_reason: Option<String>,
    text: Option<String>,
    message: Option<Message>,
    delta: Option<Message>,
    logprobs: Option<Logprobs>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Logprobs {
    content: Vec<TokenLogprobs>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    role: Option<String>,
    content: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Call>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    index: Option<usize>,
    id: String,
    r#type: String,
    function: Function,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Function {
    name: String,
    arguments: String,
}

impl Choice {
    fn into_output(self, route: Route, streamed: bool) -> Result<Output> {
        let message = match (route, streamed, self.text, self.message, self.delta) {
            (Route::Completion, _, content, None, None) => Message { content, ..Message::default() },
            (Route::Chat, false, None, Some(message), None) | (Route::Chat, true, None, None, Some(message)) => message,
            _ => return Err(Error::Invalid("a choice of the response does not fit the request".into())),
        };
        require!(message.role.is_none_or(|role| role == "assistant"), "the reply's role is not `assistant`");
        require!(streamed || self.finish_reason.is_some(), "a choice has no `finish_reason`");
        // Clients merge the chunks of a call in different ways, so all calls come whole, in one chunk.
        let calls = message.tool_calls.unwrap_or_default().into_iter().enumerate().map(|(index, call)| {
            require!(call.r#type == "function" && call.index == streamed.then_some(index), "a tool call is malformed");
            Ok(ToolCall { id: call.id, name: call.function.name, arguments: call.function.arguments })
        });
        Ok(Output {
            content: message.content.unwrap_or_default(),
            reasoning: message.reasoning_content.unwrap_or_default(),
            tool_calls: calls.collect::<Result<_>>()?,
            logprobs: self.logprobs.map(|logprobs| logprobs.content).unwrap_or_default(),
            finish_reason: self.finish_reason,
        })
    }
}

/// Reads a response, whole or line by line.
pub struct ResponseReader {
    route: Route,
    response: Response,
    /// The data of the event that is being read.
    event: Vec<u8>,
    done: bool,
}

impl ResponseReader {
    /// The largest response.
    pub const LIMIT: usize = 1 << 28;

    /// Starts on a stream.
    pub fn new(route: Route) -> Self {
        Self { route, response: Response::default(), event: Vec::new(), done: false }
    }

    /// Reads a complete body, streamed or not.
    pub fn read(route: Route, body: &[u8]) -> Result<Response> {
        require!(body.len() <= Self::LIMIT, "the response has more than {} bytes", Self::LIMIT);
        let mut reader = Self::new(route);
        if body.trim_ascii_start().starts_with(b"{") {
            reader.absorb(body, false)?;
        } else {
            body.split(|&byte| byte == b'\n').chain([&b""[..]]).try_for_each(|line| reader.line(line).map(drop))?;
        }
        Ok(reader.response)
    }

    /// Takes one line of a stream without its line feed, and returns the text that it completes: reasoning and content.
    pub fn line(&mut self, line: &[u8]) -> Result<String> {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // Other readers would see a line break there, and so perhaps an event that is not checked here.
        require!(
            !line.contains(&b'\r') && !line.starts_with("\u{feff}".as_bytes()),
            "the stream has a stray control character"
        );
        if let Some(data) = line.strip_prefix(b"data:") {
            self.event.extend(data.iter().chain(b"\n"));
        } else if line.is_empty() && !self.event.is_empty() {
            let event = std::mem::take(&mut self.event);
            require!(!self.done, "the stream goes on after its end");
            self.done = event.trim_ascii() == b"[DONE]";
            if !self.done {
                return self.absorb(&event, true);
            }
        }
        Ok(String::new())
    }

    fn absorb(&mut self, json: &[u8], streamed: bool) -> Result<String> {
        let body: Body = serde_json::from_slice(json)
            .map_err(|error| Error::Invalid(format!("the response is malformed: {error}")))?;
        let response = &mut self.response;
        require!(response.ticket.is_none(), "the stream goes on after its receipt");
        response.ticket = body.commitllm;
        response.usages.extend(body.usage);
        if let Some(error) = body.error {
            response.error = Some(error["message"].as_str().map_or_else(|| error.to_string(), String::from));
        }

        let mut text = String::new();
        for (place, choice) in body.choices.into_iter().enumerate() {
            let (index, added) = (choice.index, choice.into_output(self.route, streamed)?);
            require!(
                index < OutputSpec::MAX_CHOICES && (streamed || index == place),
                "the response's choices are out of order"
            );
            response.outputs.resize(response.outputs.len().max(index + 1), Output::default());
            let output = &mut response.outputs[index];
            require!(output.finish_reason.is_none(), "a choice goes on after its end");
            require!(
                output.tool_calls.is_empty() || added.tool_calls.is_empty(),
                "a choice's tool calls come in several chunks"
            );
            let after_reasoning =
                output.content.is_empty() && !added.content.is_empty() && !output.reasoning.is_empty();
            text.extend([added.reasoning.as_str(), if after_reasoning { "\n\n" } else { "" }, &added.content]);
            output.append(added);
        }
        Ok(text)
    }
}
