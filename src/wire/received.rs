//! Reads a response as an application's own client would, and lets nothing pass that such a client could read
//! differently.

use super::strict::{List, Object};
use super::{Ticket, Usage};
use crate::error::{brief, require};
use crate::spec::{Logprob, Output, OutputSpec, Route, TokenLogprobs, ToolCall};
use crate::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

const MAX_CALLS: usize = 1 << 16;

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
struct Body<'a> {
    #[serde(default)]
    choices: List<Choice, { OutputSpec::MAX_CHOICES }>,
    usage: Option<Object<Usage>>,
    commitllm: Option<Object<Ticket>>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Failure {
    message: String,
}

/// An application could act on any field of a choice, so one that is not checked here makes it malformed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    index: usize,
    finish_reason: Option<String>,
    text: Option<String>,
    message: Option<Object<Message>>,
    delta: Option<Object<Message>>,
    logprobs: Option<Object<Logprobs>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Logprobs {
    content: Vec<Object<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    id: u32,
    token: String,
    bytes: Vec<u8>,
    logprob: f32,
    top_logprobs: List<Logprob, { OutputSpec::MAX_LOGPROBS }>,
}

impl From<Object<Entry>> for TokenLogprobs {
    fn from(Object(Entry { id, token, bytes, logprob, top_logprobs }): Object<Entry>) -> Self {
        Self { drawn: Logprob { id, token, bytes, logprob }, top_logprobs: top_logprobs.0 }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    role: Option<String>,
    content: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<List<Call, MAX_CALLS>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    index: Option<usize>,
    id: String,
    r#type: String,
    function: Object<Function>,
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
            (Route::Chat, false, None, Some(message), None) | (Route::Chat, true, None, None, Some(message)) => {
                message.0
            }
            _ => return Err(Error::Invalid("a choice of the response does not fit the request".into())),
        };
        require!(message.role.is_none_or(|role| role == "assistant"), "the reply's role is not `assistant`");
        require!(streamed || self.finish_reason.is_some(), "a choice has no `finish_reason`");
        // Clients merge the chunks of a call in different ways, so all calls come whole, in one chunk.
        let calls = message.tool_calls.unwrap_or_default().0.into_iter().enumerate().map(|(index, call)| {
            require!(call.r#type == "function" && call.index == streamed.then_some(index), "a tool call is malformed");
            Ok(ToolCall { id: call.id, name: call.function.0.name, arguments: call.function.0.arguments })
        });
        Ok(Output {
            content: message.content.unwrap_or_default(),
            reasoning: message.reasoning_content.unwrap_or_default(),
            tool_calls: calls.collect::<Result<_>>()?,
            logprobs: self.logprobs.into_iter().flat_map(|logprobs| logprobs.0.content).map(Into::into).collect(),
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
        Ok(self.event(line)?.map(|(_, text)| text).unwrap_or_default())
    }

    /// What it has read.
    pub fn response(&self) -> &Response {
        &self.response
    }

    /// Whether the stream has had its end mark.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Takes one line of a stream. If that completes an event, returns its JSON and its text.
    pub fn event(&mut self, line: &[u8]) -> Result<Option<(Vec<u8>, String)>> {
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
                return self.absorb(&event, true).map(|text| Some((event, text)));
            }
        }
        Ok(None)
    }

    fn absorb(&mut self, json: &[u8], streamed: bool) -> Result<String> {
        let Object::<Body>(body) = serde_json::from_slice(json)
            .map_err(|error| Error::Invalid(format!("the response is malformed: {error}")))?;
        let response = &mut self.response;
        require!(response.ticket.is_none(), "the stream goes on after its receipt");
        response.ticket = body.commitllm.map(|ticket| ticket.0);
        response.usages.extend(body.usage.map(|usage| usage.0));
        if let Some(error) = body.error {
            response.error = Some(match serde_json::from_str(error.get()) {
                Ok(Object(Failure { message })) => brief(message),
                Err(_) => brief(error),
            });
        }

        let mut text = String::new();
        for (place, choice) in body.choices.0.into_iter().enumerate() {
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
