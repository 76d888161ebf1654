//! Responses, receipts, challenges and openings.

use crate::caps::Caps;
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::{Challenge, Exchange, Receipt, ResponseReader, SignedReceipt};
use commitllm_fuzz::quiet;
use commitllm_fuzz::sample::{self, CHALLENGE, HONEST, RECEIPT, SIGNING_KEY, VERIFIER};
use serde_json::{Value, json};
use std::io::Read;

fn altered(pointer: &str, value: Value) -> Exchange {
    let mut response: Value = serde_json::from_slice(&HONEST.exchange.response).unwrap();
    *response.pointer_mut(pointer).unwrap() = value;
    answered(response.to_string())
}

fn answered(response: impl Into<Vec<u8>>) -> Exchange {
    Exchange { response: response.into(), ..HONEST.exchange.clone() }
}

fn signed(alter: impl FnOnce(&mut Receipt)) -> Vec<u8> {
    let mut receipt = SignedReceipt::decode(&RECEIPT).unwrap().receipt;
    alter(&mut receipt);
    receipt.sign(&SIGNING_KEY).1
}

#[track_caller]
fn expect(caps: &Caps, exchange: &Exchange, code: Code, cause: &str) {
    let verdict = caps.run(|| VERIFIER.check(exchange)).unwrap();
    let message = verdict.message;
    assert!(
        verdict.code == code && message.contains(cause) && message.len() < 2300,
        "{:?}: {message:.3000}",
        verdict.code
    );
}

#[test]
fn a_response_past_a_limit_is_rejected() {
    let caps = Caps::mebibytes(32);
    let token = json!({"id": 1, "token": "a", "bytes": [97], "logprob": -1});
    let mut entry = token.clone();
    entry["top_logprobs"] = vec![token; 101].into();
    let call = json!({"id": "", "type": "function", "function": {"name": "", "arguments": ""}});
    for (exchange, cause) in [
        (answered(vec![0; ResponseReader::LIMIT + 1]), "more than 268435456 bytes"),
        (answered(format!(r#"{{"choices": [{}]}}"#, r#"{"index": 0},"#.repeat(1 << 20))), "more than 64 items"),
        (altered("/choices/0/logprobs", json!({"content": [entry]})), "more than 100 items"),
        (altered("/choices/0/message", json!({"tool_calls": vec![call; 65_537]})), "more than 65536 items"),
        (altered("/usage", json!([1, 2, 3])), "expected an object"),
    ] {
        expect(&caps, &exchange, Code::Response, cause);
    }
}

#[test]
fn a_verdict_quotes_a_provider_briefly() {
    let (caps, long) = (Caps::mebibytes(32), "é".repeat(1 << 19));
    let with_specs = |old: &str, new: &str| {
        sample::with_receipt(&signed(|receipt| receipt.specs = receipt.specs.replace(old, new))).0
    };
    for (exchange, code, cause) in [
        (answered(json!({"error": {"message": long}}).to_string()), Code::NoReceipt, "reported an error: é"),
        (answered(format!(r#"{{"error": [{}0]}}"#, "0,".repeat(1 << 22))), Code::NoReceipt, "reported an error: [0,"),
        (altered("/choices/0/message", json!({&long: 1})), Code::Response, "unknown field `é"),
        (with_specs("adapters", &long), Code::Feature, "unknown field `é"),
        (with_specs("ggml-cpu", &long), Code::Profile, "profile \"é"),
    ] {
        expect(&caps, &exchange, code, cause);
    }
}

#[test]
fn a_receipt_or_challenge_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(64);
    for (receipt, cause) in [
        (signed(|receipt| receipt.choices[0].tokens = vec![0; 1 << 24]), "the limit is 67108864"),
        (signed(|receipt| receipt.choices = vec![receipt.choices[0].clone(); 65]), "the limit is 64"),
        (signed(|receipt| receipt.specs = " ".repeat((16 << 20) + 1)), "specs have 16777217 bytes"),
        (signed(|receipt| receipt.specs = "[0,".repeat(1 << 20)), "JSON values in the receipt's specs"),
    ] {
        caps.refuses(cause, || SignedReceipt::decode(&receipt));
    }
    caps.refuses("at most 4096 bytes", || Challenge::from_body(&[b' '; 4097]));
}

#[test]
fn an_endless_opening_is_cut_off() {
    let (caps, honest) = (Caps::mebibytes(4), HONEST.opening);
    let huge_frame = (u32::MAX - 1).to_le_bytes();
    for start in [&[], &huge_frame[..], &honest[..honest.len() / 2], &honest[..honest.len() - 68], honest] {
        let opening = start.chain(std::io::repeat(0));
        let verdict = caps.run(|| VERIFIER.verify(&HONEST.exchange, &CHALLENGE, opening, &quiet)).unwrap();
        assert_eq!((verdict.verdict, verdict.evidence), (Outcome::Rejected, false), "{}", verdict.message);
    }
}
