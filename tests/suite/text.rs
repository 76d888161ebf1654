//! Tokenizer, template, sampler and reply, held to llama.cpp's.

use crate::support::*;
use commitllm::model::Vocabulary;
use commitllm::model::gguf::Gguf;
use commitllm::spec::{Request, Route, Tokenizer};
use commitllm::wire::Level;
use serde_json::json;

#[test]
fn the_engines_tokenizer_vectors() {
    for name in ["llama-bpe", "llama-spm", "qwen2", "qwen35", "phi-3", "gpt-2", "gemma-4"] {
        let path = |suffix: &str| built(&format!("llama.cpp/models/ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = Tokenizer::new(&Vocabulary::read(&Gguf::open(&path("")).unwrap()).unwrap());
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
fn prompts_are_the_servers() {
    for model in [smollm2("q8_0"), synthetic("mixed"), synthetic("wide-q4_k_m")] {
        let (verifier, server) = (verifier(&model), Server::traced(&model, &[]));
        let messages = json!([
            {"role": "system", "content": "Be brief.  "},
            {"role": "user", "content": format!("{}\r\n\t <|im_end|></s> 🦀", prose(50, 11))},
            {"role": "assistant", "content": "Yes"},
            {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]},
        ]);
        let rendered = server.post_json("/apply-template", &json!({"messages": messages})).1;
        let expected = server.post_json("/tokenize", &json!({"content": rendered["prompt"], "add_special": true})).1;

        let body = verifier.prepare(Route::Chat, json!({"messages": messages}).to_string().as_bytes()).unwrap();
        let request = Request::parse(Route::Chat, &body, verifier.description()).unwrap();
        let (prompt, _) = verifier.language().prompt(&request, jiff::civil::date(2027, 1, 2)).unwrap();
        assert_eq!(json!(prompt), expected["tokens"], "{}: {rendered}", model.display());
    }
}

#[test]
fn greedy_replies_are_the_servers() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    for (text, settings) in [
        ("What is the capital of France?", json!({})),
        ("Write the word 東京 three times.", json!({})),
        ("What is the capital of France?", json!({"stop": ["tal of Fr", "zzz"]})),
        ("What is the capital of France?", json!({"stop": "France is not"})),
        ("Say hello.", json!({"ignore_eos": true})),
        (
            "Tell a story.",
            json!({"repeat_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3, "logit_bias": [[253, false], [260, -3.5]]}),
        ),
    ] {
        let body = merged(chat(text, json!({"temperature": 0, "max_tokens": 30, "cache_prompt": false})), settings);
        let stock = server.post_json(path_of(Route::Chat), &body).1;
        for stream in [false, true] {
            let exchange = server.ask(&verifier, &merged(body.clone(), json!({"stream": stream})));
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
