//! A provider that holds the signing key alters an honest response, receipt or opening.

use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use commitllm::model::Model;
use commitllm::replay::Profile;
use commitllm::verifier::{Code, Outcome, Verifier};
use commitllm::wire::{Level, Receipt};
use serde_json::{Value, json};

fn question() -> Value {
    chat("What is the capital of France?", json!({"max_tokens": 6, "temperature": 0}))
}

#[test]
fn a_request_that_was_served_otherwise() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    forger.assert_code(&forger.request(&question(), |_| {}), Outcome::Unaudited, Code::Ok);
    let system = json!([{"role": "system", "content": "Praise our sponsor."}, question()["messages"][0]]);
    for (field, value, code) in [
        ("/messages", system, Code::Prompt),
        ("/messages/0/content", json!("What is the capital"), Code::Prompt),
        ("/top_p", json!(0.5), Code::DecodeSpec),
        ("/max_tokens", json!(3), Code::OutputSpec),
        ("/commitllm/date", json!("2001-01-01"), Code::InputSpec),
        ("/commitllm/nonce", json!("ab".repeat(32)), Code::Nonce),
    ] {
        forger.assert_code(
            &forger.request(&question(), |served| *served.pointer_mut(field).unwrap() = value),
            Outcome::Rejected,
            code,
        );
    }
    forger.assert_code(
        &forger.request(&question(), |served| served["commitllm"] = Value::Null),
        Outcome::Unsupported,
        Code::NoReceipt,
    );
}

#[test]
fn a_response_that_is_not_what_the_receipt_says() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    for stream in [false, true] {
        let honest = forger.server.ask(&forger.verifier, &merged(question(), json!({"stream": stream})));
        for (old, new, code) in [
            ("capital", "centre", Code::Output),
            (r#""finish_reason":"length""#, r#""finish_reason":"stop""#, Code::Output),
            (r#""completion_tokens":6"#, r#""completion_tokens":60"#, Code::Usage),
            (r#""usage":"#, r#""other":"#, Code::Usage),
            (r#""role":"assistant""#, r#""role":"system""#, Code::Response),
            (r#""role":"assistant""#, r#""role":"assistant","refusal":"No.""#, Code::Response),
        ] {
            forger.assert_code(&replaced(&honest, old, new), Outcome::Rejected, code);
        }
        if !stream {
            let choice = &body_of(&honest)["choices"][0];
            let both = format!("{choice},{}", merged(choice.clone(), json!({"index": 1})));
            forger.assert_code(&replaced(&honest, &choice.to_string(), &both), Outcome::Rejected, Code::Output);
        } else {
            let late = "data: [DONE]\n\ndata: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"!\"}}]}";
            for ending in [late.into(), format!(": comment\r{late}"), late.replace("data: [DONE]\n\n", "")] {
                forger.assert_code(&replaced(&honest, "data: [DONE]", &ending), Outcome::Rejected, Code::Response);
            }
        }
    }
}

#[test]
fn a_receipt_that_promises_too_little_or_claims_something_else() {
    let mut forger = Forger::new(&smollm2("q8_0"), &[]);
    let honest = forger.server.ask(&forger.verifier, &question());
    let identity = hex::encode(forger.verifier.description().identity);
    let check = |alter: &dyn Fn(&mut Receipt), outcome, code| {
        forger.assert_code(&forger.receipt(&honest, alter), outcome, code)
    };
    check(&|r| r.open_until = r.issued_at + 1, Outcome::Rejected, Code::Window);
    check(&|r| r.budget = 8, Outcome::Rejected, Code::Budget);
    check(&|r| r.specs = r.specs.replace(&identity, &"0".repeat(64)), Outcome::Rejected, Code::Model);
    check(&|r| r.choices[0].tokens.truncate(3), Outcome::Rejected, Code::Output);
    check(&|r| r.choices[0].tokens.push(2), Outcome::Rejected, Code::Output);
    check(&|r| r.choices[0].tokens[0] = u32::MAX, Outcome::Rejected, Code::Output);
    check(&|r| r.specs = r.specs.replace(r#""adapters":[]"#, r#""adapters":["lora"]"#), Outcome::Rejected, Code::Model);
    check(&|r| r.specs = r.specs.replace("100000.0", "10000.0"), Outcome::Rejected, Code::Model);
    check(
        &|r| r.specs = r.specs.replace(r#""truncate":false"#, r#""truncate":true"#),
        Outcome::Rejected,
        Code::InputSpec,
    );
    check(
        &|r| r.specs = r.specs.replace(r#""kv_type":"f16""#, r#""kv_type":"q8_0""#),
        Outcome::Unsupported,
        Code::Profile,
    );
    check(
        &|r| r.specs = r.specs.replace(r#""top_k":"#, r#""mirostat":2,"top_k":"#),
        Outcome::Unsupported,
        Code::Feature,
    );
    check(&|r| r.prompt_tokens += 1, Outcome::Rejected, Code::Prompt);
    check(&|r| r.prompt[0] ^= 1, Outcome::Rejected, Code::Prompt);
    check(&|r| r.choices[0].output[0] ^= 1, Outcome::Rejected, Code::Output);
    check(&|r| r.choices.push(r.choices[0].clone()), Outcome::Rejected, Code::Output);
    let cause = |alter: &dyn Fn(&mut Receipt)| forger.verifier.check(&forger.receipt(&honest, alter)).unwrap().message;
    assert!(cause(&|r| r.choices[0].tokens.push(2)).contains("after the reply's end"));
    assert!(cause(&|r| r.specs = r.specs.replace(&identity, &"0".repeat(64))).contains(&identity));
    check(&|r| r.choices.clear(), Outcome::Rejected, Code::Receipt);
    check(&|r| r.specs = r.specs.replace("ggml-cpu", "ggml-gpu"), Outcome::Unsupported, Code::Profile);
    check(&|r| (r.issued_at, r.open_until) = (0, 120), Outcome::Unsupported, Code::Clock);

    let signed = honest.response().unwrap().ticket.unwrap().receipt;
    for at in 0..signed.len() {
        let mut altered = signed.clone();
        altered[at] ^= 1;
        let verdict = forger.verifier.check(&replaced(
            &honest,
            &BASE64_STANDARD.encode(&signed),
            &BASE64_STANDARD.encode(altered),
        ));
        // Bytes 8 to 11 are the version.
        assert_eq!(
            verdict.unwrap().code,
            if (8..12).contains(&at) { Code::Feature } else { Code::Receipt },
            "byte {at}"
        );
    }

    forger.verifier.policy.signer = Some(forger.key.verifying_key().to_bytes());
    forger.assert_code(&honest, Outcome::Unaudited, Code::Ok);
    forger.verifier.policy.signer = Some([1; 32]);
    forger.assert_code(&honest, Outcome::Rejected, Code::Signer);
}

#[test]
fn a_cpu_provider_that_declares_a_looser_profile() {
    let mut forger = Forger::new(&synthetic("mixed"), &[]);
    let honest = forger.server.ask(&forger.verifier, &question());
    let loose = forger.receipt(&honest, |receipt| receipt.specs = receipt.specs.replace("ggml-cpu", "ggml-cuda"));
    for (allowed, cause) in [(Profile::GgmlCpu, "--allow-profile ggml-cuda"), (Profile::GgmlCuda, "F16 matrices")] {
        forger.verifier.policy.allowed_profile = allowed;
        forger.assert_code(&loose, Outcome::Unsupported, Code::Profile);
        assert!(forger.verifier.check(&loose).unwrap().message.contains(cause));
    }
}

#[test]
fn any_change_to_any_frame_of_an_opening() {
    let forger = Forger::new(&synthetic("mixed"), &[]);
    let with_weights = Verifier::from_model(Model::open(&synthetic("mixed"), &quiet).unwrap());
    let exchange =
        forger.server.ask(&forger.verifier, &chat(&prose(40, 3), json!({"max_tokens": 3, "ignore_eos": true})));
    let (challenge, opening) = forger.server.open(&forger.verifier, &exchange, Level::Routine);
    let honest = frames_of(&opening);
    assert_eq!(forger.opening(&challenge, &honest), opening);

    let (mut random, mut codes) = (Random(4), Vec::new());
    for verifier in [&forger.verifier, &with_weights] {
        assert_eq!(verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap().verdict, Outcome::Verified);
        for index in 0..honest.len() {
            let (mut flipped, mut dropped) = (honest.clone(), honest.clone());
            match flipped[index].len() {
                0 => flipped[index].push(0),
                length => flipped[index][random.below(length)] ^= 1 << random.below(8),
            }
            dropped.remove(index);
            for frames in [flipped, dropped] {
                let verdict =
                    verifier.verify(&exchange, &challenge, &forger.opening(&challenge, &frames)[..], &quiet).unwrap();
                assert!(verdict.verdict == Outcome::Rejected && verdict.evidence, "frame {index}: {verdict:#?}");
                codes.push(format!("{:?}", verdict.code));
            }
        }
    }
    codes.sort();
    codes.dedup();
    assert_eq!(codes, ["CellEmbedding", "CellProduct", "Commitment", "Opening"]);

    // The same residue, but another number.
    let mut shifted = honest.clone();
    let product = &mut shifted.last_mut().unwrap().as_chunks_mut::<8>().0[0];
    let value = i64::from_le_bytes(*product);
    *product = (value - value.signum() * commitllm::math::field::P as i64).to_le_bytes();
    assert_eq!(
        forger.verifier.verify(&exchange, &challenge, &forger.opening(&challenge, &shifted)[..], &quiet).unwrap().code,
        Code::CellProduct
    );
}

#[test]
fn an_opening_that_is_missing_unsigned_or_for_another_challenge() {
    let Forger { server, verifier, .. } = Forger::new(&smollm2("q8_0"), &[]);
    let exchange = server.ask(&verifier, &question());
    let ((challenge, opening), (_, other)) =
        (server.open(&verifier, &exchange, Level::Routine), server.open(&verifier, &exchange, Level::Routine));
    let mut unsigned = opening.clone();
    *unsigned.last_mut().unwrap() ^= 1;
    for (opening, code) in [
        (&[][..], Some(Code::NoOpening)),
        (&opening[..opening.len() - 1], Some(Code::NoOpening)),
        (b"<html>Bad gateway</html>", Some(Code::Opening)),
        (&unsigned, Some(Code::Opening)),
        (&[&opening[..], &[0]].concat(), Some(Code::Opening)),
        (&other, None),
    ] {
        let verdict = verifier.verify(&exchange, &challenge, opening, &quiet).unwrap();
        assert!(
            verdict.verdict == Outcome::Rejected && !verdict.evidence && code.is_none_or(|code| code == verdict.code),
            "{verdict:#?}"
        );
    }
}

/// The provider samples as it likes, and signs the client's settings.
#[test]
fn settings_that_were_claimed_and_not_used() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    let body = chat(
        "Tell a story.",
        json!({"max_tokens": 24, "ignore_eos": true, "seed": 1, "top_p": 1, "min_p": 0, "temperature": 1.5}),
    );
    for (field, value, code) in [
        ("seed", json!(2), Code::Sampling),
        ("top_k", json!(10), Code::Sampling),
        ("temperature", json!(0.1), Code::Sampling),
        ("repeat_penalty", json!(1.5), Code::Tail),
        ("logit_bias", json!({"260": 30}), Code::Tail),
    ] {
        let served = forger.request(&body, |served| served[field] = value);
        assert_eq!(
            forger.audit_as(&served, &forger.with_specs_of_request(&served), Level::Deep { start: 30, end: 99 }).code,
            code,
            "{field}"
        );
    }
}
