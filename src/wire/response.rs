//! Writes the OpenAI-style body that carries replies and their receipt, whole or as server-sent events.

use super::base64_bytes;
use crate::spec::{Output, Route};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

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

impl Ticket {
    /// The JSON body that tells the provider that the receipt will not be audited.
    pub fn release_body(&self) -> Vec<u8> {
        json!({"token": hex::encode(self.token)}).to_string().into()
    }
}

/// A choice, or with `key` "delta" a chunk of one.
fn choice(route: Route, key: &str, index: usize, output: &Output, with_role: bool) -> Value {
    let logprobs = (!output.logprobs.is_empty()).then(|| json!({"content": output.logprobs}));
    let mut choice = json!({"index": index, "finish_reason": output.finish_reason, "logprobs": logprobs});
    if route == Route::Completion {
        choice["text"] = json!(output.content);
        return choice;
    }
    let calls = output.tool_calls.iter().enumerate().map(|(index, call)| {
        let mut call =
            json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        if key == "delta" {
            call["index"] = index.into();
        }
        call
    });
    let fields = [
        with_role.then(|| ("role", "assistant".into())),
        Some((
            "content",
            json!((output.tool_calls.is_empty() || !output.content.is_empty()).then_some(&output.content)),
        )),
        (!output.reasoning.is_empty()).then(|| ("reasoning_content", json!(output.reasoning))),
        (!output.tool_calls.is_empty()).then(|| ("tool_calls", calls.collect())),
    ];
    choice[key] = fields.into_iter().flatten().collect();
    choice
}

/// The fields of a whole response that a verifier checks.
pub fn checked_fields<'a>(route: Route, outputs: impl IntoIterator<Item = &'a Output>, usage: Usage) -> Value {
    let choices = outputs.into_iter().enumerate().map(|(index, output)| choice(route, "message", index, output, true));
    json!({"choices": Value::from_iter(choices), "usage": usage})
}

/// Writes a response.
pub struct ResponseWriter {
    route: Route,
    stream: bool,
    /// The fields that every chunk repeats.
    common: Map<String, Value>,
    /// The choices that have had a chunk.
    started: Vec<usize>,
}

impl ResponseWriter {
    /// Starts a response.
    pub fn new(route: Route, stream: bool, id: &[u8], model: &str, created: u64) -> Self {
        let object = match (route, stream) {
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
            (Route::Completion, _) => "text_completion",
        };
        let common = [
            ("id", json!(format!("chatcmpl-{}", hex::encode(id)))),
            ("object", object.into()),
            ("created", created.into()),
            ("model", model.into()),
        ];
        Self {
            route,
            stream,
            common: common.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            started: Vec::new(),
        }
    }

    fn delta(&mut self, index: usize, added: &Output) -> Value {
        let is_first = !self.started.contains(&index);
        self.started.extend(is_first.then_some(index));
        json!({"choices": [choice(self.route, "delta", index, added, is_first)]})
    }

    /// A body with the common fields and `extra`, neither of which can replace one of its own.
    fn completed(&self, mut body: Value, extra: Map<String, Value>) -> Value {
        for (name, value) in self.common.clone().into_iter().chain(extra) {
            if body.get(&name).is_none() {
                body[name] = value;
            }
        }
        body
    }

    /// What to send for an addition to a choice: nothing, unless the response is streamed.
    pub fn chunk(&mut self, index: usize, added: &Output) -> String {
        if !self.stream || *added == Output::default() {
            return String::new();
        }
        let delta = self.delta(index, added);
        format!("data: {}\n\n", self.completed(delta, Map::new()))
    }

    /// The rest of the response, once choice `last` has ended after all others. `extra` holds top-level fields of the
    /// engine's own.
    pub fn end(
        &mut self,
        outputs: &[Output],
        last: usize,
        usage: Usage,
        ticket: &Ticket,
        extra: Map<String, Value>,
    ) -> String {
        let ending = outputs[last].ending();
        let mut body = if self.stream { self.delta(last, &ending) } else { checked_fields(self.route, outputs, usage) };
        (body["usage"], body["commitllm"]) = (json!(usage), json!(ticket));
        let body = self.completed(body, extra);
        if self.stream { format!("data: {body}\n\ndata: [DONE]\n\n") } else { body.to_string() }
    }
}
