//! Passes a provider's response on to an application: text at once, and what it would act on only with the verdict.

use super::VERDICT;
use crate::spec::Route;
use crate::wire::ResponseReader;
use serde_json::{Map, Value};

/// The top-level fields that are passed on. Any other could pose as a verdict, or as one of these.
const FIELDS: [&str; 8] = ["id", "object", "created", "model", "choices", "usage", "timings", "commitllm"];

fn cleaned(json: &[u8]) -> Option<Map<String, Value>> {
    let mut object: Map<String, Value> = serde_json::from_slice(json).ok()?;
    object.retain(|name, _| FIELDS.contains(&name.as_str()));
    // The receipt is released once it has its verdict, so its token opens nothing.
    if let Some(token) = object.get_mut("commitllm").and_then(|ticket| ticket.get_mut("token")) {
        *token = "0".repeat(64).into();
    }
    Some(object)
}

pub fn event(data: impl Into<Value>) -> Vec<u8> {
    format!("data: {}\n\n", data.into()).into()
}

/// A response that was not streamed, with its verdict.
pub fn whole(response: &[u8], verdict: &str) -> Option<Vec<u8>> {
    let mut object = cleaned(response)?;
    object.insert(VERDICT.into(), verdict.into());
    Some(Value::Object(object).to_string().into())
}

pub struct Relay {
    reader: ResponseReader,
    /// How much of the response it has read.
    read: usize,
    /// Whether everything waits.
    holds_all: bool,
    held: Vec<Map<String, Value>>,
    /// The choices that have an event among those, behind which their later ones must stay.
    held_choices: Vec<Value>,
    is_malformed: bool,
}

impl Relay {
    pub fn new(route: Route, holds_all: bool) -> Self {
        let (held, held_choices) = Default::default();
        Self { reader: ResponseReader::new(route), read: 0, holds_all, held, held_choices, is_malformed: false }
    }

    /// Takes the response so far, of which the last `added` bytes are new, and returns what may be passed on now.
    pub fn advance(&mut self, response: &[u8], added: usize) -> Vec<u8> {
        let (mut passed, start) = (Vec::new(), response.len() - added);
        for end in memchr::memchr_iter(b'\n', &response[start..]).map(|at| start + at) {
            self.line(&response[self.read..end], &mut passed);
            self.read = end + 1;
        }
        passed
    }

    fn line(&mut self, line: &[u8], passed: &mut Vec<u8>) {
        if self.is_malformed {
            return;
        }
        match self.reader.event(line).map(|event| event.map(|(data, _)| cleaned(&data))) {
            Ok(None) => {}
            Ok(Some(Some(object))) if self.must_wait(&object) => self.held.push(object),
            Ok(Some(Some(object))) => passed.extend(event(object)),
            Ok(Some(None)) | Err(_) => self.is_malformed = true,
        }
    }

    fn must_wait(&mut self, event: &Map<String, Value>) -> bool {
        let choices = event.get("choices").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let acts = |choice: &Value| {
            !choice["finish_reason"].is_null()
                || !choice["delta"]["tool_calls"].is_null()
                || self.held_choices.contains(&choice["index"])
        };
        let is_last = ["usage", "commitllm"].iter().any(|&name| event.get(name).is_some_and(|value| !value.is_null()));
        let waits = self.holds_all || is_last || choices.is_empty() || choices.iter().any(acts);
        for choice in choices.iter().filter(|_| waits) {
            if !self.held_choices.contains(&choice["index"]) {
                self.held_choices.push(choice["index"].clone());
            }
        }
        waits
    }

    /// Why a stream that has ended without a receipt broke off, if it did.
    pub fn breakage(&self) -> Option<String> {
        let response = self.reader.response();
        let is_cut = !self.is_malformed && !self.reader.is_done() && response.ticket.is_none();
        response.error.clone().or(is_cut.then(|| "the stream ended too soon".into()))
    }

    /// All that was held back, with the verdict in the last chunk.
    pub fn rest(mut self, response: &[u8], verdict: &str) -> Option<Vec<u8>> {
        let mut rest = Vec::new();
        [&response[self.read..], b""].into_iter().for_each(|line| self.line(line, &mut rest));
        self.held.last_mut().filter(|_| !self.is_malformed)?.insert(VERDICT.into(), verdict.into());
        rest.extend(self.held.into_iter().flat_map(event).chain(*b"data: [DONE]\n\n"));
        Some(rest)
    }
}
