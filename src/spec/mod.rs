//! From a request to a prompt, from logits to tokens, and from tokens to a reply. Provider and verifier both run
//! this code, so the two cannot drift apart.

mod conversation;
mod decode;
mod fields;
mod fuel;
mod grammar;
mod jinja;
mod job;
pub(crate) mod json;
mod logits;
mod logprobs;
mod metering;
mod reply;
mod request;
mod sampler;
mod schema;
mod splitter;
mod syntax;
mod tables;
mod template;
mod tokenizer;

pub use decode::DecodeSpec;
pub use job::{InputSpec, Job, Language};
pub use logits::Candidate;
pub use logprobs::{Logprob, TokenLogprobs};
pub use reply::{Finish, Output, OutputSpec, Reply, ToolCall};
pub use request::{Request, Route};
pub use sampler::{Draw, Sampler, Step};
pub use syntax::CallSyntax;
pub use tokenizer::Tokenizer;

/// The day in UTC of a Unix time.
pub fn date_of(time: u64) -> jiff::civil::Date {
    let time = i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_second(time).ok());
    jiff::tz::Offset::UTC.to_datetime(time.unwrap_or(jiff::Timestamp::MAX)).date()
}
