//! The OpenAI-style body that carries a reply and its receipt, whole or as server-sent events.

use super::base64_bytes;
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::spec::Route;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// One choice, as the client gets it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Output {
    /// The text.
    pub content: String,
    /// Why it ended.
    pub finish_reason: Option<String>,
}

impl Output {
    /// What the receipt holds of it.
    pub fn digest(&self) -> Digest {
        Domain::OUTPUT.hash(&serde_json::to_vec(self).expect("strings always encode"))
    }
}

/// The token counts that are billed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "OpenAI's names")]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

impl Usage {
    /// The counts with their sum.
    pub fn new(prompt_tokens: usize, completion_tokens: usize) -> Self {
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}

/// The `commitllm` object of a response.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    /// The signed receipt.
    #[serde(with = "base64_bytes")]
    pub receipt: Vec<u8>,
    /// Authorises openings. Only the client gets it.
    #[serde(with = "hex")]
    pub token: [u8; 32],
}

/// Writes a response.
pub struct ResponseWriter {
    route: Route,
    stream: bool,
    /// The fields that every chunk repeats.
    common: Value,
    started: bool,
}

impl ResponseWriter {
    /// Starts a response.
    pub fn new(route: Route, stream: bool, id: &[u8], model: &str, created: u64) -> Self {
        let object = match (route, stream) {
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
            (Route::Completion, _) => "text_completion",
        };
        let common = json!({"id": format!("chatcmpl-{}", hex::encode(id)), "object": object, "created": created, "model": model});
        Self { route, stream, common, started: false }
    }

    fn body(&mut self, content: &str, finish_reason: Option<&str>) -> Value {
        let mut choice = json!({"index": 0, "finish_reason": finish_reason, "logprobs": null});
        match (self.route, self.stream, std::mem::replace(&mut self.started, true)) {
            (Route::Completion, ..) => choice["text"] = content.into(),
            (Route::Chat, false, _) => choice["message"] = json!({"role": "assistant", "content": content}),
            (Route::Chat, true, false) => choice["delta"] = json!({"role": "assistant", "content": content}),
            (Route::Chat, true, true) => choice["delta"] = json!({"content": content}),
        }
        let mut body = self.common.clone();
        body["choices"] = json!([choice]);
        body
    }

    /// What to send for new text: nothing, unless the response is streamed.
    pub fn chunk(&mut self, text: &str) -> String {
        if self.stream && !text.is_empty() { format!("data: {}\n\n", self.body(text, None)) } else { String::new() }
    }

    /// The rest of the response. `extra` holds top-level fields of the engine's own, which cannot replace any other.
    pub fn end(&mut self, output: &Output, usage: Usage, ticket: &Ticket, extra: Map<String, Value>) -> String {
        let mut body = self.body(if self.stream { "" } else { &output.content }, output.finish_reason.as_deref());
        body["usage"] = json!(usage);
        body["commitllm"] = json!(ticket);
        for (name, value) in extra {
            if body.get(&name).is_none() {
                body[name] = value;
            }
        }
        if self.stream { format!("data: {body}\n\ndata: [DONE]\n\n") } else { body.to_string() }
    }
}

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
    choices: Vec<BodyChoice>,
    usage: Option<Usage>,
    commitllm: Option<Ticket>,
    error: Option<Value>,
}

/// An application could act on any field of a choice, so one that is not checked here makes it malformed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BodyChoice {
    index: usize,
    finish_reason: Option<String>,
    text: Option<String>,
    message: Option<Message>,
    delta: Option<Message>,
    #[serde(rename = "logprobs")]
    _logprobs: Option<()>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    role: Option<String>,
    content: Option<String>,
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

    /// Takes one line of a stream without its line feed, and returns the text that it completes.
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

        let mut added = String::new();
        for choice in body.choices {
            let text = match (self.route, streamed, choice.text, choice.message, choice.delta) {
                (Route::Completion, _, text, None, None) => text,
                (Route::Chat, false, None, Some(message), None) | (Route::Chat, true, None, None, Some(message)) => {
                    require!(
                        message.role.is_none_or(|role| role == "assistant"),
                        "the reply's role is not `assistant`"
                    );
                    message.content
                }
                _ => return Err(Error::Invalid("a choice of the response does not fit the request".into())),
            };
            if choice.index == response.outputs.len() {
                response.outputs.push(Output::default());
            }
            let output = response.outputs.get_mut(choice.index).filter(|output| output.finish_reason.is_none());
            let output = output.ok_or_else(|| Error::Invalid("the response's choices are out of order".into()))?;
            require!(streamed || choice.finish_reason.is_some(), "a choice has no `finish_reason`");
            output.finish_reason = choice.finish_reason;
            output.content.extend(text.as_deref());
            added.extend(text);
        }
        Ok(added)
    }
}
