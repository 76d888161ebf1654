//! An honest server verifies, at every level.

use crate::support::*;
use commitllm::model::Model;
use commitllm::verifier::{Check, Verifier};
use commitllm::wire::{Exchange, Level};
use serde_json::json;

fn verifies_at_every_level(server: &Server, verifier: &Verifier, exchange: &Exchange) {
    let shape = verifier.description().shape;
    let routine = server.assert_verifies(verifier, exchange, Level::Routine);
    assert!(routine.report(Check::Attention).covered >= shape.layers && routine.report(Check::Tail).covered == 1);
    let full = server.assert_verifies(verifier, exchange, Level::Full);
    assert!(full.report(Check::Attention).covered >= shape.layers * shape.kv_heads);

    let deep = server.assert_verifies(verifier, exchange, Level::EVERYTHING);
    let usage = deep.usage.unwrap();
    let (positions, produced) = (usage.total_tokens - 1, usage.completion_tokens);
    // Only producing positions go past K and V in the last layer.
    let whole_layers = positions * (shape.layers - 1) + produced;
    for (check, expected) in [
        (Check::Embedding, positions),
        (Check::Kv, positions * shape.layers * shape.kv_heads),
        (Check::Attention, whole_layers * shape.kv_heads),
        (Check::Products, 3 * positions * shape.layers + 4 * whole_layers + produced),
        (Check::Residual, positions * (shape.layers.div_ceil(4) - 1) + produced),
        (Check::Sampling, produced),
        (Check::Tail, produced),
    ] {
        assert_eq!(deep.report(check).covered, expected, "{check:?}");
    }
    println!("{positions} positions: {}", shares(&deep));
}

fn smollm2_verifies(kind: &str) {
    let verifier = verifier(&smollm2(kind));
    for flash in ["on", "off"] {
        let server = Server::traced(&smollm2(kind), &["--flash-attn", flash]);
        let question = "Where does the Danube begin, and which capitals does it pass on its way to the Black Sea? Name them in \
            order, from the west to the east, and say one thing about each of these cities.";
        let greedy = server.ask(&verifier, &chat(question, json!({"temperature": 0, "max_tokens": 8})));
        assert_eq!(body_of(&greedy)["timings"]["cache_n"], 0);
        verifies_at_every_level(&server, &verifier, &greedy);

        let turns = json!([
            {"role": "user", "content": question},
            {"role": "assistant", "content": body_of(&greedy)["choices"][0]["message"]["content"]},
            {"role": "user", "content": "Go on."},
        ]);
        let sampled = server.ask(&verifier, &json!({"messages": turns, "max_tokens": 8}));
        // More than the first prompt is reused: whole pages, part of one, and positions that produced tokens.
        assert!(body_of(&sampled)["timings"]["cache_n"].as_u64() > body_of(&greedy)["usage"]["prompt_tokens"].as_u64());
        verifies_at_every_level(&server, &verifier, &sampled);
        server.assert_verifies(&verifier, &greedy, Level::Full);
    }
}

#[test]
fn smollm2_f16() {
    smollm2_verifies("f16");
}

#[test]
fn smollm2_q8_0() {
    smollm2_verifies("q8_0");
}

#[test]
fn smollm2_q4_k_m() {
    smollm2_verifies("q4_k_m");
}

#[test]
fn four_thousand_positions() {
    for (kind, flash) in [("f16", "on"), ("q8_0", "on"), ("q8_0", "off"), ("q4_k_m", "off")] {
        let (verifier, server) = (
            verifier(&smollm2(kind)),
            Server::traced(
                &smollm2(kind),
                &["--flash-attn", flash, "--commitllm-ring", if kind == "f16" { "2048" } else { "512" }],
            ),
        );
        let mut prompt = verifier.language().tokenizer.encode(&prose(4000, 1));
        prompt.truncate(4000);
        let exchange = server.ask(&verifier, &json!({"prompt": prompt, "max_tokens": 8, "ignore_eos": true}));
        for _ in 0..4 {
            server.assert_verifies(&verifier, &exchange, Level::Routine);
            server.assert_verifies(&verifier, &exchange, Level::Full);
        }
        let deep = server.assert_verifies(&verifier, &exchange, Level::Deep { start: 3990, end: 4007 });
        assert_eq!(deep.report(Check::Embedding).covered, 17);
        println!("{kind}, flash attention {flash}: {}", shares(&deep));
    }
}

#[test]
fn the_layer_shape_of_llama_8b() {
    for name in ["wide-f16", "wide-q8_0", "wide-q4_k_m"] {
        let (verifier, server) = (verifier(&synthetic(name)), Server::traced(&synthetic(name), &[]));
        verifies_at_every_level(
            &server,
            &verifier,
            &server.ask(&verifier, &chat("Hello there.", json!({"max_tokens": 5}))),
        );
    }
}

#[test]
fn every_weight_type_in_one_file() {
    let verifier = verifier(&synthetic("mixed"));
    let mut kinds: Vec<_> = verifier.description().matrices.iter().map(|matrix| format!("{:?}", matrix.kind)).collect();
    kinds.sort();
    kinds.dedup();
    assert_eq!(kinds, ["F16", "Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0"]);

    for options in [&["--threads", "1"][..], &["--no-repack", "--ubatch-size", "7", "--flash-attn", "off"]] {
        let server = Server::traced(&synthetic("mixed"), options);
        let exchange = server.ask(&verifier, &chat(&prose(80, 2), json!({"max_tokens": 40, "ignore_eos": true})));
        verifies_at_every_level(&server, &verifier, &exchange);
        // Its heads straddle blocks, which matters only where some heads stay closed.
        for _ in 0..100 {
            server.assert_verifies(&verifier, &exchange, Level::Routine);
        }
    }
}

#[test]
fn a_verifier_with_the_weights_needs_no_products() {
    let (model, server) = (smollm2("q4_k_m"), Server::traced(&smollm2("q4_k_m"), &[]));
    let (with_key, with_weights) = (verifier(&model), Verifier::from_model(Model::open(&model, &quiet).unwrap()));
    let exchange = server.ask(&with_weights, &chat("Count to five.", json!({"max_tokens": 6})));
    verifies_at_every_level(&server, &with_weights, &exchange);

    let (challenge, opening) = server.open(&with_weights, &exchange, Level::Routine);
    let error = with_key.verify(&exchange, &challenge, &opening[..], &quiet).unwrap_err();
    assert!(error.to_string().contains("holds no products"), "{error}");
}

#[test]
fn every_sampler_setting_streamed_or_not() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    let settings = [
        json!({"temperature": 1.5, "top_k": 5}),
        json!({"top_k": 0, "top_p": 0.9, "min_p": 0}),
        json!({"top_k": 0, "top_p": 1, "min_p": 0.001}),
        json!({"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 2}),
        json!({"top_p": 0, "seed": 7}),
        json!({"typical_p": 0.6, "top_k": 0}),
        json!({"repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -0.2, "logit_bias": {"260": 2.5, "28": -100}}),
    ];
    for (index, settings) in settings.into_iter().enumerate() {
        let common = json!({"max_tokens": 16, "ignore_eos": true, "stream": index % 2 == 0});
        let body = if index < 3 {
            chat("Tell a story.", settings)
        } else {
            merged(json!({"prompt": "Once upon a time"}), settings)
        };
        let exchange = server.ask(&verifier, &merged(body, common));
        let start = verifier.check(&exchange).unwrap().usage.unwrap().prompt_tokens as u32 - 1;
        let verdict = server.assert_verifies(&verifier, &exchange, Level::Deep { start, end: u32::MAX });
        assert_eq!(verdict.report(Check::Tail).covered, 16);
    }
}

#[test]
fn the_shortest_trace_and_those_around_a_page_boundary() {
    let (verifier, server) = (verifier(&synthetic("mixed")), Server::traced(&synthetic("mixed"), &[]));
    for (prompt, reply) in [(1, 1), (31, 1), (32, 1), (33, 1), (32, 2), (64, 1), (65, 1), (30, 35)] {
        let body = json!({"prompt": Vec::from_iter(1000..1000 + prompt), "max_tokens": reply, "ignore_eos": true});
        verifies_at_every_level(&server, &verifier, &server.ask(&verifier, &body));
    }
}
