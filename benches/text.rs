//! `make bench`: tokenising and sampling beside llama.cpp's own, at Llama 3's vocabulary of 128,256 tokens.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::model::Model;
use commitllm::spec::{Language, Request, Route, Sampler};
use serde_json::json;
use support::*;
use zerocopy::IntoBytes;

fn report(label: &str, ours: f64, theirs: f64) {
    println!("  {label:<34}{:.3} ms, llama.cpp {:.3} ms: {:.1}x as fast", 1e3 * ours, 1e3 * theirs, theirs / ours);
}

fn main() {
    println!("Text, one thread");
    let language = Language::new(Model::open(&synthetic("wide-q4_k_m"), &quiet).unwrap().description().clone());
    let source = std::fs::read_to_string(built("llama.cpp/src/llama-vocab.cpp")).unwrap();
    let mut random = Random(1);
    for (label, texts) in [
        ("tokenise 100 words", Vec::from_iter((0..21).map(|seed| prose(100, seed)))),
        ("tokenise 100,000 words", Vec::from_iter((0..5).map(|seed| prose(100_000, seed)))),
        ("tokenise 200 kB of C++", vec![source; 5]),
        ("tokenise 10,000 random characters", Vec::from_iter((0..5).map(|_| unicode(10_000, &mut random)))),
    ] {
        let theirs = engine_tokens(&vocabulary("llama-bpe"), &texts);
        let ours = texts.iter().zip(&theirs).map(|(text, theirs)| {
            let (time, tokens) = timed(|| language.tokenizer.encode_prompt(text));
            assert_eq!(json!(tokens), theirs["tokens"]);
            time
        });
        report(label, median(ours), median(theirs.iter().map(|line| line["seconds"].as_f64().unwrap())));
    }

    // Roughly normal, as logits are.
    let count = language.description.shape.tokens;
    let rows: Vec<f32> = (0..50 * count)
        .map(|_| random.next().to_le_bytes().iter().map(|&byte| f32::from(byte)).sum::<f32>() / 70.0 - 14.0)
        .collect();
    let theirs = oracle(&["sample", &count.to_string()], rows.as_bytes());
    let body = json!({"prompt": "a", "commitllm": {"nonce": "00".repeat(32)}}).to_string();
    let job = language
        .resolve(
            &Request::parse(Route::Completion, body.as_bytes(), &language.description).unwrap(),
            jiff::civil::Date::ZERO,
        )
        .unwrap();
    let (mut sampler, mut engine, mut logits) = (Sampler::new(&job, &language.description, 0), Vec::new(), Vec::new());
    let ours = rows.chunks(count).map(|row| {
        row.clone_into(&mut engine);
        let draw = || {
            logits.clone_from(&engine);
            let step = sampler.step().unwrap();
            let token = step.pick(&step.record(&mut logits).unwrap());
            sampler.advance(token).unwrap();
        };
        timed(draw).0
    });
    report(
        "sample with the default chain",
        median(ours),
        median(theirs.iter().map(|line| line["seconds"].as_f64().unwrap())),
    );
}
