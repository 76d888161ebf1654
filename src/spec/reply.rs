//! Turns tokens into a reply, one at a time, and says when it is over.

use super::fields::{Fields, within};
use super::syntax::{Form, Searches};
use super::{CallSyntax, Job, Language, Route, TokenLogprobs};
use crate::Result;
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::model::Description;
use borsh::BorshSerialize;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::ops::Range;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// How tokens become a reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutputSpec {
    /// The number of replies.
    pub choices: u32,
    /// The most tokens in each.
    pub max_tokens: u32,
    /// Texts that end a reply and are cut from it.
    pub stop: Vec<String>,
    /// How many of the most likely tokens are reported for each token, if log probabilities are.
    pub logprobs: Option<u32>,
    /// Whether the reply repeats an assistant prefill. As in llama-server, a stream does only if `echo` is set.
    pub echo: bool,
    /// The tag that opens reasoning, if that is split from the content.
    pub reasoning: Option<String>,
    /// How tool calls are written, if any may be made.
    pub tool_calls: Option<CallSyntax>,
}

fn read_logprobs(route: Route, fields: Fields) -> Result<Option<u32>> {
    let top = fields.integer("top_logprobs")?;
    let count = match fields.value("logprobs") {
        Some(Value::Number(_)) if route == Route::Completion => fields.integer("logprobs")?,
        _ if fields.get("logprobs")? == Some(true) => Some(top.unwrap_or(20)),
        _ => {
            require!(top.is_none_or(|top| top == 0), "`top_logprobs` needs `logprobs` to be true");
            fields.integer("n_probs")?.filter(|&count| count != 0)
        }
    };
    count.map(|count| Ok(within("logprobs", count, 0..=OutputSpec::MAX_LOGPROBS as i64)? as u32)).transpose()
}

impl OutputSpec {
    /// The most choices in a response.
    pub const MAX_CHOICES: usize = 64;
    /// The most `top_logprobs` of a token.
    pub const MAX_LOGPROBS: usize = 100;

    pub(super) fn read(route: Route, fields: Fields, model: &Description) -> Result<Self> {
        let first_of = |names: &[&'static str]| {
            names.iter().copied().find(|name| fields.value(name).is_some()).unwrap_or(names[0])
        };
        let (context, name) =
            (model.shape.context as i64, first_of(&["n_predict", "max_completion_tokens", "max_tokens"]));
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
        Ok(Self {
            choices: within(
                "n",
                fields.integer(first_of(&["n_cmpl", "n"]))?.unwrap_or(1),
                1..=Self::MAX_CHOICES as i64,
            )? as u32,
            max_tokens: max_tokens.min(context) as u32,
            stop,
            logprobs: read_logprobs(route, fields)?,
            echo: route == Route::Chat && (fields.get("echo")? == Some(true) || fields.get("stream")? != Some(true)),
            reasoning: None,
            tool_calls: None,
        })
    }
}

/// A call of a tool.
#[derive(Clone, Debug, PartialEq, BorshSerialize)]
pub struct ToolCall {
    /// Nine letters and digits, which is what Mistral's templates demand.
    pub id: String,
    /// The tool.
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

/// One choice as the client gets it, or what a chunk adds to one.
#[derive(Clone, Debug, Default, PartialEq, BorshSerialize)]
pub struct Output {
    /// The text.
    pub content: String,
    /// The reasoning before it.
    pub reasoning: String,
    /// The calls.
    pub tool_calls: Vec<ToolCall>,
    /// An entry for each token, if they were asked for.
    pub logprobs: Vec<TokenLogprobs>,
    /// Why it ended, once it has.
    pub finish_reason: Option<String>,
}

impl Output {
    /// Adds a chunk.
    pub fn append(&mut self, chunk: Self) {
        self.content += &chunk.content;
        self.reasoning += &chunk.reasoning;
        self.tool_calls.extend(chunk.tool_calls);
        self.logprobs.extend(chunk.logprobs);
        self.finish_reason = chunk.finish_reason;
    }

    /// The chunk that ends it in a stream.
    pub(crate) fn ending(&self) -> Self {
        Self { finish_reason: self.finish_reason.clone(), ..Self::default() }
    }

    /// What the receipt holds of it.
    pub fn digest(&self) -> Digest {
        Domain::OUTPUT.hash(&borsh::to_vec(self).expect("JSON has no NaN"))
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

/// A reply in the making.
pub struct Reply {
    spec: OutputSpec,
    form: Form,
    shows_markers: bool,
    /// With a call's number, these give its id.
    call_ids: ([u8; 32], u32),
    /// Tokens that the context has room for.
    room: usize,
    count: usize,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    /// The assistant's turn: the form's head, then the generated text.
    text: String,
    /// How much of `text` no stop string can cut.
    settled: usize,
    searches: Searches,
    /// Bytes of reasoning and of content that have been taken.
    taken: [usize; 2],
    finish: Option<Finish>,
}

impl Reply {
    /// An empty reply, on a provider whose context holds `context` tokens.
    pub fn new(job: &Job, choice: u32, context: usize) -> Self {
        Self {
            spec: job.output.clone(),
            form: job.form.clone(),
            shows_markers: job.form.shows_markers() || job.grammar.is_some(),
            call_ids: (job.nonce, choice),
            room: context.saturating_sub(job.prompt.len()),
            count: 0,
            partial: Vec::new(),
            text: job.form.head.clone(),
            settled: job.form.head.len(),
            searches: Searches::default(),
            taken: [0; 2],
            finish: None,
        }
    }

    /// Adds a token.
    pub fn push(&mut self, token: u32, language: &Language) {
        self.count += 1;
        language.tokenizer.append_piece(token, self.shows_markers, &mut self.partial);
        self.decode_whole_characters();

        let start = self.settled;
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
        self.settled = held.filter(|_| self.finish.is_none()).unwrap_or(self.text.len());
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

    fn call_id(&self, index: usize) -> String {
        const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
        let (nonce, choice) = &self.call_ids;
        let digest = Domain::CALL_ID.hash_parts(&[nonce, &choice.to_le_bytes(), &(index as u32).to_le_bytes()]);
        digest[..9].iter().map(|&byte| char::from(DIGITS[usize::from(byte) % 62])).collect()
    }

    /// What has become certain since the last call. Tool calls come with the end.
    pub fn take(&mut self) -> Output {
        let parts = self.form.parse(&self.text[..self.settled], self.finish.is_some(), &mut self.searches);
        let from = if self.spec.echo { 0 } else { self.form.head.len() };
        let new_in = |ranges: &[Range<usize>], taken: &mut usize| {
            let (mut new, mut old) = (String::new(), *taken);
            for range in ranges {
                let generated = self.text.get(range.start.max(from)..range.end).unwrap_or_default();
                new += &generated[old.min(generated.len())..];
                old = old.saturating_sub(generated.len());
            }
            *taken += new.len();
            new
        };
        let finish_reason = self.finish.map(|finish| match finish {
            Finish::Stop if parts.calls.is_empty() => "stop",
            Finish::Stop => "tool_calls",
            Finish::Length | Finish::Context => "length",
        });
        let calls = parts.calls.into_iter().enumerate();
        Output {
            content: new_in(&parts.content, &mut self.taken[1]),
            reasoning: new_in(&[parts.reasoning], &mut self.taken[0]),
            tool_calls: calls
                .map(|(index, call)| ToolCall {
                    id: self.call_id(index),
                    name: call.name,
                    arguments: call.arguments.get().into(),
                })
                .collect(),
            logprobs: Vec::new(),
            finish_reason: finish_reason.map(String::from),
        }
    }
}
