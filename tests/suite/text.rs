//! Tokenizer, sampler and reply, held to llama.cpp's.

use crate::support::*;
use commitllm::model::Model;
use commitllm::model::Vocabulary;
use commitllm::model::gguf::Gguf;
use commitllm::spec::{Language, Request, Route, Sampler, Tokenizer};
use commitllm::wire::Level;
use serde_json::json;

const VOCABULARIES: [&str; 7] = ["llama-bpe", "llama-spm", "qwen2", "qwen35", "phi-3", "gpt-2", "gemma-4"];

fn tokenizer(path: &std::path::Path) -> Tokenizer {
    Tokenizer::new(&Vocabulary::read(&Gguf::open(path).unwrap()).unwrap())
}

#[test]
fn the_engines_tokenizer_vectors() {
    for name in VOCABULARIES {
        let path = |suffix: &str| built(&format!("llama.cpp/models/ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = tokenizer(&path(""));
        let [inputs, outputs] = [".inp", ".out"].map(|suffix| std::fs::read_to_string(path(suffix)).unwrap());
        let cases: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").zip(outputs.lines()).collect();
        assert!(cases.len() > 40);
        for (text, ids) in cases {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text), expected, "{name}: {text:?}");
        }
    }
}

#[test]
fn random_unicode_is_tokenised_as_the_engine_does() {
    let mut random = Random(12);
    let mut texts = Vec::from_iter((0..2000).map(|index| unicode(1 + index % 60, &mut random)));
    // Each character of the planes in use, where its class decides the split.
    let characters = Vec::from_iter(('\u{1}'..'\u{40000}').chain('\u{e0000}'..'\u{e0200}'));
    texts.extend(characters.chunks(64).map(|run| run.iter().map(|c| format!("{c}'s{c}123")).collect()));
    texts.extend([" ", "\n", "a", "7"].map(|unit| unit.repeat(20_000) + "x"));

    for path in VOCABULARIES.map(vocabulary).into_iter().chain([smollm2("q8_0")]) {
        let (tokenizer, theirs) = (tokenizer(&path), engine_tokens(&path, &texts));
        assert_eq!(theirs.len(), texts.len());
        let differing: Vec<_> = texts
            .iter()
            .zip(theirs)
            .filter(|(text, theirs)| json!(tokenizer.encode_prompt(text)) != theirs["tokens"])
            .collect();
        let shown: Vec<_> = differing
            .iter()
            .take(8)
            .map(|(text, _)| text.chars().take(24).collect::<String>().escape_default().to_string())
            .collect();
        assert!(differing.is_empty(), "{}: {} differ, such as {shown:#?}", path.display(), differing.len());
    }
    for model in [smollm2("q8_0"), synthetic("mixed"), synthetic("wide-q4_k_m")] {
        let (tokenizer, server) = (tokenizer(&model), Server::traced(&model, &[]));
        for text in texts[..200].iter().chain([&"a\0b".into()]) {
            assert_eq!(
                json!(tokenizer.encode(text)),
                server.post_json("/tokenize", &json!({"content": text})).1["tokens"],
                "{text:?}"
            );
        }
    }
}

#[test]
fn distributions_are_the_servers() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    for settings in [
        json!({}),
        json!({"top_k": 5, "temperature": 2, "top_p": 1}),
        json!({"top_k": 0, "top_p": 0.6, "min_p": 0}),
        json!({"top_k": 0, "top_p": 1, "min_p": 0.01, "temperature": 0.4}),
        json!({"typical_p": 0.5}),
        json!({"typical_p": 0.3, "top_k": 0, "top_p": 0.8, "min_p": 0.2}),
        json!({"typical_p": 0.2, "temperature": 0}),
        json!({"repeat_penalty": 1.4, "presence_penalty": 0.7, "frequency_penalty": 0.3, "repeat_last_n": 12, "min_p": 0}),
        json!({"logit_bias": [[260, 2.0], [253, false]], "ignore_eos": true}),
    ] {
        for prompt in ["The cat and the dog and the cat and the bird went to", "Yesterday I saw"] {
            let body = merged(json!({"prompt": prompt, "max_tokens": 1, "cache_prompt": false}), settings.clone());
            let stock = server
                .post_json("/completion", &merged(body.clone(), json!({"n_probs": 500, "post_sampling_probs": true})))
                .1;
            let theirs = stock["completion_probabilities"][0]["top_probs"].as_array().unwrap();

            let exchange = server.ask(&verifier, &body);
            let draw = borsh::from_slice(&frames_of(&server.open(&verifier, &exchange, Level::Routine).1)[1]).unwrap();
            let request = Request::parse(Route::Completion, &exchange.request, verifier.description()).unwrap();
            let job = verifier.language().resolve(&request, jiff::civil::Date::ZERO).unwrap();
            let ours = Sampler::new(&job, verifier.description(), 0).step().unwrap().weights(&draw);
            let total: f64 = ours.iter().map(|(_, weight)| weight).sum();
            assert_eq!(ours.len(), theirs.len(), "{body}");
            for ((candidate, weight), theirs) in ours.iter().zip(theirs) {
                assert!(
                    theirs["id"] == candidate.token && (weight / total - theirs["prob"].as_f64().unwrap()).abs() < 1e-5,
                    "{body}"
                );
            }
        }
    }
}

#[test]
fn draws_follow_their_weights_and_a_suppressed_token_is_never_drawn() {
    let mut description = (**Model::open(&synthetic("mixed"), &quiet).unwrap().description()).clone();
    description.vocabulary.suppressed = vec![100];
    let language = Language::new(description.into());
    let body = json!({"prompt": "a", "temperature": 1, "top_k": 3, "top_p": 1, "seed": 4, "commitllm": {"nonce": "00".repeat(32)}}).to_string();
    let job = language
        .resolve(
            &Request::parse(Route::Completion, body.as_bytes(), &language.description).unwrap(),
            jiff::civil::Date::ZERO,
        )
        .unwrap();
    let (mut sampler, mut logits, mut counts) =
        (Sampler::new(&job, &language.description, 0), vec![-9.0; 32_000], [0.0_f32; 4]);
    logits[100..104].copy_from_slice(&[5.0, 0.6, 0.3, 0.1].map(f32::ln));
    let draw = sampler.step().unwrap().record(&mut logits).unwrap();
    for _ in 0..100_000 {
        let token = sampler.step().unwrap().pick(&draw);
        counts[token as usize - 100] += 1.0;
        sampler.advance(token).unwrap();
    }
    assert!(
        counts[0] == 0.0
            && counts[1..].iter().zip([60_000.0, 30_000.0, 10_000.0]).all(|(count, mean)| (count - mean).abs() < 600.0),
        "{counts:?}"
    );
}

#[test]
fn greedy_replies_are_the_servers() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    for (text, settings) in [
        ("What is the capital of France?", json!({})),
        ("Write the word 東京 three times.", json!({})),
        ("What is the capital of France?", json!({"stop": ["tal of Fr", "zzz"]})),
        ("What is the capital of France?", json!({"stop": "France is not"})),
        (
            "Say hello.",
            json!({"messages": [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "I like"}]}),
        ),
        ("Say hello.", json!({"ignore_eos": true})),
        (
            "Tell a story.",
            json!({"repeat_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3, "logit_bias": [[253, false], [260, -3.5]]}),
        ),
    ] {
        let body = merged(chat(text, json!({"temperature": 0, "max_tokens": 30, "cache_prompt": false})), settings);
        let stock = server.post_json(path_of(Route::Chat), &body).1;
        for stream in [false, true] {
            let exchange = server.ask(&verifier, &merged(body.clone(), json!({"stream": stream, "echo": true})));
            let verdict = server.assert_verifies(&verifier, &exchange, Level::Routine);
            assert_eq!(verdict.text, stock["choices"][0]["message"]["content"], "{body}");
            assert_eq!(
                json!(exchange.response().unwrap().outputs[0].finish_reason),
                stock["choices"][0]["finish_reason"],
                "{body}"
            );
            assert_eq!(verdict.usage.unwrap().total_tokens, stock["usage"]["total_tokens"], "{body}");
        }
    }
}
