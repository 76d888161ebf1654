//! Whatever a model writes, the client reads from a stream what it would have read from a whole response.

use crate::sample::{self, FIRST_BYTE};
use crate::template::{self, LANGUAGES};
use commitllm::spec::{Job, Output, Reply, Route};
use commitllm::wire::{ResponseReader, ResponseWriter, Ticket, Usage};
use serde_json::json;
use std::sync::LazyLock;

/// Each syntax of calls, with reasoning split off and with it left in.
static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| {
    let job = |index: usize| {
        let mut body = template::conversation();
        (body["stop"], body["reasoning_format"]) = (json!(["STOP", "é!"]), ["auto", "none"][index / 4].into());
        sample::resolve(&LANGUAGES[index % 4], Route::Chat, body.to_string().as_bytes()).unwrap()
    };
    (0..8).map(job).collect()
});

pub const TURNS: [&str; 5] = [
    "<think>\nHm é</think> So.\n<tool_call>{\"name\": \"f\", \"arguments\": {\"x\": [1]}}</tool_call> STOP",
    r#" <|python_tag|>{"name": "f", "parameters": {}}"#,
    r#"A [TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]"#,
    "[TOOL_CALLS]f[CALL_ID]abc[ARGS]{}[TOOL_CALLS]f[ARGS]{}",
    " <think> a </think> b <tool_call>{\"name\": \"g\"} é!",
];

/// A turn as the provider streams it, and as the verifier rebuilds it.
pub fn stream(job: u8, turn: &[u8]) -> (String, Output) {
    let (job, language) = (&JOBS[usize::from(job) % JOBS.len()], &LANGUAGES[0]);
    let [mut streamed, mut whole] = [(); 2].map(|()| Reply::new(job, 0, language.description.shape.context));
    let (mut writer, mut body) = (ResponseWriter::new(Route::Chat, true, &[], "model", 0), String::new());
    for token in turn.iter().map(|&byte| FIRST_BYTE + u32::from(byte)).chain(language.description.vocabulary.eos) {
        if whole.finish().is_none() {
            streamed.push(token, language);
            whole.push(token, language);
            body += &writer.chunk(0, &Output { finish_reason: None, ..streamed.take() });
        }
    }
    let (output, ticket) = (whole.take(), Ticket { receipt: sample::RECEIPT.clone(), token: [0; 32] });
    body += &writer.end(std::slice::from_ref(&output), 0, Usage::new(1, turn.len()), &ticket, Default::default());
    (body, output)
}

pub fn run(job: u8, turn: &[u8]) -> bool {
    let (body, whole) = stream(job, turn);
    assert_eq!(ResponseReader::read(Route::Chat, body.as_bytes()).unwrap().outputs, [whole]);
    true
}
