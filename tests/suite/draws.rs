//! A provider commits to other candidates than the model gave, as one would that lets something else write the text.

use crate::support::*;
use commitllm::model::Model;
use commitllm::spec::Draw;
use commitllm::verifier::Code;
use commitllm::wire::Level;
use serde_json::{Value, json};

/// The honest draw of a reply's one token, and an audit of that reply with an altered draw. `top_p` lets only the best
/// candidate survive, so a change to another leaves the token right.
fn one_token(forger: &Forger, model: &Model, settings: Value) -> (Draw, impl Fn(Edit<Draw>) -> Code) {
    let body = merged(json!({"prompt": "My favourite colour is", "max_tokens": 1, "top_p": 0}), settings);
    let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([]));
    let trace = Trace::of(forger, model, &exchange);
    let honest: Draw = borsh::from_slice(&trace.draws[0]).unwrap();
    let audit = move |alter: Edit<Draw>| {
        let (mut edited, mut draw) = (trace.clone(), borsh::from_slice(&trace.draws[0]).unwrap());
        alter(&mut draw);
        edited.draws[0] = borsh::to_vec(&draw).unwrap();
        edited.audit(forger, &exchange, Level::Routine).code
    };
    assert_eq!(audit(&|_| {}), Code::Ok);
    (honest, audit)
}

#[test]
fn forged_omitted_and_malformed_candidates() {
    let (forger, model) = (Forger::cheating(&smollm2("q8_0"), &[]), weights(&smollm2("q8_0")));
    let (_, audit) = one_token(&forger, &model, json!({"top_k": 5, "ignore_eos": true}));
    let end = model.description().vocabulary.eos.unwrap();
    assert_eq!(audit(&|draw| draw.candidates[0].token = 4242), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates.truncate(4)), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates.swap(3, 4)), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates[4].token = draw.candidates[3].token), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates[4].token = u32::MAX), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates[4].token = end), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates[4].logit = f32::NEG_INFINITY), Code::Sampling);
    assert_eq!(audit(&|draw| draw.log_total = Some(99.0)), Code::Sampling);
    assert_eq!(audit(&|draw| draw.candidates[4].logit -= 0.01), Code::Tail);
    assert_eq!(audit(&|draw| draw.candidates[4].token = 4242), Code::Tail);

    // True logits, but the second best token is left out for the sixth.
    let six = one_token(&forger, &model, json!({"top_k": 6, "ignore_eos": true})).0.candidates;
    assert_eq!(audit(&|draw| draw.candidates = six[..5].to_vec()), Code::Ok);
    assert_eq!(audit(&|draw| draw.candidates = [&six[..1], &six[2..]].concat()), Code::Tail);

    let (_, audit) = one_token(&forger, &model, json!({"top_k": 0}));
    assert_eq!(audit(&|draw| draw.log_total = Some(f64::from(draw.candidates[0].logit) - 1.0)), Code::Sampling);
    assert_eq!(audit(&|draw| draw.log_total = draw.log_total.map(|total| total + 0.01)), Code::Tail);

    let (_, audit) = one_token(&forger, &model, json!({"top_k": 5, "json_schema": {"type": "integer"}}));
    assert_eq!(audit(&|draw| draw.candidates[4].token = 4242), Code::Sampling);
}
