//! Turns tokens into a reply, one at a time, and says when it is over.

use super::Language;
use super::fields::Fields;
use crate::Result;
use crate::error::require;
use crate::model::Description;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// When a reply ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutputSpec {
    /// The most tokens to generate.
    pub max_tokens: u32,
    /// Texts that end the reply and are cut from it.
    pub stop: Vec<String>,
}

impl OutputSpec {
    pub(super) fn read(fields: Fields, model: &Description) -> Result<Self> {
        let context = model.shape.context as i64;
        let name = ["n_predict", "max_completion_tokens"].into_iter().find(|name| fields.value(name).is_some());
        let name = name.unwrap_or("max_tokens");
        let max_tokens = fields.integer(name)?.filter(|&count| count != -1).unwrap_or(context);
        require!(max_tokens > 0, "`{name}` is {max_tokens}; a reply with a receipt has at least one token");

        let mut stop: Vec<String> = match fields.value("stop") {
            Some(Value::String(text)) => vec![text.clone()],
            _ => fields.get("stop")?.unwrap_or_default(),
        };
        stop.retain(|text| !text.is_empty());
        require!(
            stop.len() <= MAX_STOPS && stop.iter().all(|text| text.len() <= MAX_STOP_BYTES),
            "`stop` may hold {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes each"
        );
        Ok(Self { max_tokens: max_tokens.min(context) as u32, stop })
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended it, or wrote a stop string.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// It filled the context first.
    Context,
}

impl Finish {
    /// Its `finish_reason`.
    pub fn reason(self) -> &'static str {
        if self == Self::Stop { "stop" } else { "length" }
    }
}

/// A reply in the making.
pub struct Reply {
    spec: OutputSpec,
    /// Tokens that the context has room for.
    room: usize,
    count: usize,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    text: String,
    /// How much of `text` is certain to stay.
    released: usize,
    finish: Option<Finish>,
}

impl Reply {
    /// An empty reply with `room` tokens left in the context.
    pub fn new(spec: &OutputSpec, room: usize) -> Self {
        Self { spec: spec.clone(), room, count: 0, partial: Vec::new(), text: String::new(), released: 0, finish: None }
    }

    /// Adds a token, and returns the text that can now be sent.
    pub fn push(&mut self, token: u32, language: &Language) -> &str {
        self.count += 1;
        language.tokenizer.append_piece(token, &mut self.partial);
        self.decode_whole_characters();

        let start = self.released;
        let stop = self.spec.stop.iter().filter_map(|stop| self.text[start..].find(stop)).min();
        if let Some(at) = stop {
            self.text.truncate(start + at);
        }
        self.finish = if stop.is_some() || language.description.vocabulary.ending.contains(&token) {
            Some(Finish::Stop)
        } else if self.count >= self.spec.max_tokens as usize {
            Some(Finish::Length)
        } else {
            (self.count >= self.room).then_some(Finish::Context)
        };

        // What might become a stop string waits.
        let may_stop = |at: usize| self.spec.stop.iter().any(|stop| stop.starts_with(&self.text[at..]));
        let held = self.text[start..].char_indices().map(|(at, _)| start + at).find(|&at| may_stop(at));
        self.released = held.filter(|_| self.finish.is_none()).unwrap_or(self.text.len());
        &self.text[start..self.released]
    }

    /// Bytes that can never be UTF-8 become U+FFFD. A character still unfinished when the reply ends is dropped.
    fn decode_whole_characters(&mut self) {
        let unfinished = self.partial.utf8_chunks().last().map_or(0, |last| match str::from_utf8(last.invalid()) {
            Err(error) if error.error_len().is_none() => last.invalid().len(),
            _ => 0,
        });
        let whole = self.partial.len() - unfinished;
        self.text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
    }

    /// Why the reply ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// All the text that has been released.
    pub fn text(&self) -> &str {
        &self.text[..self.released]
    }
}
