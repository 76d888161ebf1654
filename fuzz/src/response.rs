//! Whatever a provider sends or signs, the client gets a verdict, and no other reply than the honest one passes.

use crate::sample::{self, HONEST, RECEIPT, VERDICT, VERIFIER};
use crate::{Target, reply, tagged};
use commitllm::verifier::Outcome;
use commitllm::wire::{Challenge, Exchange};
use serde_json::{Value, json};

/// The input is a byte that says what follows: a body, a receipt without its signature, or a model's turn.
pub const TARGET: Target = Target { name: "response", run, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let mut last: Value = serde_json::from_slice(&HONEST.exchange.response).unwrap();
    let first = json!({"choices": [{"index": 0, "delta": last["choices"][0]["message"]}]});
    let call = json!({"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let entry = json!({"id": 1, "token": "a", "bytes": [97], "logprob": -1.0, "top_logprobs": []});
    last["choices"] = json!([{"index": 0, "delta": {}, "finish_reason": "length"}]);
    // These fields lie in a comment, for a fuzzer to move into the stream.
    let spare = json!({"tool_calls": [call], "logprobs": {"content": [entry]}, "error": {"message": "a"}});
    let stream = format!(": {spare}\r\ndata: {first}\r\n\r\ndata: {last}\n\ndata: [DONE]\n\n");
    let turns = reply::TURNS.iter().zip(0..).map(|(turn, job)| tagged(2 + 3 * job, turn));
    let receipt = tagged(1, &RECEIPT[..RECEIPT.len() - 64]);
    [tagged(0, &HONEST.exchange.response), tagged(0, stream), receipt].into_iter().chain(turns).collect()
}

fn check(exchange: &Exchange, challenge: &Challenge) -> bool {
    let verdict = VERIFIER.check(exchange).unwrap();
    let limit = VERIFIER.opening_limit(exchange, challenge);
    if verdict.verdict != Outcome::Unaudited {
        return false;
    }
    assert_eq!(verdict.response, VERDICT.response);
    assert!(limit.is_ok());
    let audited = sample::verify(exchange, challenge, HONEST.opening).unwrap();
    assert_eq!(audited.verdict == Outcome::Verified, *challenge == *sample::CHALLENGE);
    true
}

fn run(input: &[u8]) -> bool {
    let Some((&tag, rest)) = input.split_first() else { return false };
    match tag % 3 {
        0 => check(&Exchange { response: rest.into(), ..HONEST.exchange.clone() }, &sample::CHALLENGE),
        1 => {
            let (exchange, challenge) = sample::with_receipt(&sample::signed(rest));
            check(&exchange, &challenge)
        }
        _ => reply::run(tag / 3, rest),
    }
}
