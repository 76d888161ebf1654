//! Each type of KV cache verifies where the client allows it.

use crate::support::*;
use commitllm::replay::{Bounded, Cache, CacheType};
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::Level;
use serde_json::json;
use std::process::Command;

fn options(cache: Cache) -> [&'static str; 4] {
    ["--cache-type-k", cache.keys.name(), "--cache-type-v", cache.values.name()]
}

#[test]
fn each_type_verifies_and_is_shown() {
    // Heads of 64, of 128 with a window, and of 32, which are not rotated.
    for (model, names) in [
        (smollm2("q8_0"), &["f32", "bf16", "q8_0", "q4_0"][..]),
        (seeded("gemma3-f32"), &["f32", "bf16", "q8_0", "q4_0", "q8_0/q4_0", "f16/q8_0", "q4_0/f32", "bf16/f16"]),
        (seeded("gemma2-27b-q4_k_m"), &["q8_0/q4_0"]),
        (seeded("mistral3-f32"), &["bf16"]),
        // Its K has elements in the hundreds.
        (seeded("qwen2-f32"), &["bf16", "q8_0"]),
        (seeded("phi3-q4_k_m"), &["q4_0/q8_0"]),
    ] {
        let mut verifier = verifier(&model);
        for &name in names {
            let cache: Cache = name.parse().unwrap();
            let flash = if cache.values > CacheType::F16 { "on" } else { "off" };
            let server = Server::traced(&model, &[&options(cache)[..], &["--flash-attn", flash]].concat());
            let exchange = server.ask(&verifier, &seeded_prompt(if model == smollm2("q8_0") { 20 } else { 70 }));
            for allowed in CacheType::ALL.into_iter().filter(|&allowed| allowed.max(CacheType::F16) < cache.coarsest())
            {
                verifier.policy.allowed_kv_type = allowed;
                let verdict = verifier.check(&exchange).unwrap();
                assert_eq!((verdict.verdict, verdict.code), (Outcome::Unsupported, Code::Profile));
                assert!(verdict.message.ends_with(&format!("--allow-kv-type {}", cache.coarsest().name())));
            }
            verifier.policy.allowed_kv_type = cache.coarsest();
            let verdict = server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
            assert_eq!(verdict.kv_type.as_deref(), Some(name));
            println!("{name}: {}", shares(&verdict));
        }
    }
}

#[test]
fn an_f32_cache_that_flash_attention_reads_as_f16_is_committed_as_that() {
    let model = seeded("llama-f32");
    let server = Server::traced(&model, &["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "on"]);
    let verifier = verifier(&model);
    let verdict = server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(70)), Level::EVERYTHING);
    assert_eq!(verdict.kv_type.as_deref(), Some("f16"));
}

#[test]
fn cheats_are_caught_under_each_type() {
    for name in ["bf16", "q8_0", "q4_0"] {
        let mut forger = Forger::cheating(&seeded("qwen3-q4_k_m"), &options(name.parse().unwrap()));
        forger.verifier.policy.allowed_kv_type = CacheType::Q4_0;
        let Forger { server, verifier, .. } = &forger;
        for (cheat, code, layer) in [
            (json!({"scale": "blk.1.attn_v.weight", "by": "1.001"}), Code::CellKv, 1),
            (json!({"op": "ROPE", "param": 8, "to": 1.001}), Code::CellKv, 0),
            (json!({"hide": [20, 21]}), Code::CellAttention, 0),
            (json!({"op": "FLASH_ATTN_EXT", "param": 0, "to": 0.0885}), Code::CellAttention, 0),
        ] {
            let exchange = server.ask_cheating(verifier, &seeded_prompt(70), &json!([cheat]));
            assert_caught(
                &server.audit(verifier, &exchange, Level::EVERYTHING),
                code,
                Some(layer),
                &format!("{name}, {cheat}"),
            );
        }
    }
}

/// Near-ties in a rounded Q widen the attention bound. F16 is here for comparison.
#[test]
fn dropped_context_is_noticed() {
    let model = weights(&smollm2("q8_0"));
    for name in sized(&["q8_0"][..], &["f16", "bf16", "q8_0"]) {
        let options = [&options(name.parse().unwrap())[..], &["--commitllm-ring", "1024"]].concat();
        let mut forger = Forger::cheating(&smollm2("q8_0"), &options);
        forger.verifier.policy.allowed_kv_type = CacheType::Q8_0;
        figure(json!({"kv_type": name}));
        assert!(dropped_context(&forger, &model, sized(300, 2000))[0] > 0.9);
    }
}

#[test]
fn a_row_of_nibbles_has_one_valid_rounding() {
    let mut replayed = Bounded::zeros(32);
    replayed.values[..3].copy_from_slice(&[8.0, -7.9, 2.4]);
    let passes = |scale: u16, codes: [u16; 3]| {
        let row = [
            scale,
            0x8080 | codes[0] | codes[1] << 8,
            0x8880 | codes[2],
            0x8888,
            0x8888,
            0x8888,
            0x8888,
            0x8888,
            0x8888,
        ];
        CacheType::Q4_0.share_of(&replayed, &row, 1e-7) <= 1.0
    };
    let (one, minus_one) = (0x3c00, 0xbc00);
    assert!(passes(minus_one, [0, 15, 6]));
    assert!(!passes(minus_one, [0, 15, 5]), "the second nearest code");
    assert!(!passes(minus_one, [0, 15, 15]), "the top code for what is not beyond it");
    assert!(!passes(minus_one + 1, [0, 15, 6]), "the next scale");
    assert!(!passes(one, [15, 0, 10]), "the sign of an element that is not the largest");
    assert!(!passes(0, [8; 3]) && !passes(0x7e00, [0, 15, 6]), "no scale");
}

#[test]
fn a_cache_that_is_not_modelled_is_refused_by_name() {
    for (options, variable, cause) in [
        (&["--cache-type-k", "q5_0"][..], None, "a KV cache of type \"q5_0\""),
        (&["--cache-type-v", "bf16", "--flash-attn", "off"], None, "--cache-type-v bf16 without flash attention"),
        (
            &["--cache-type-k", "q8_0"],
            Some(("LLAMA_ATTN_ROT_DISABLE", "1")),
            "a quantised KV cache without its rotation",
        ),
    ] {
        let mut command = Command::new(built("bin/llama-server"));
        command.envs(variable);
        let log = Server::start(command, &seeded("llama-q8_0"), options, true).err().unwrap();
        assert!(log.contains(&format!("not supported: {cause}")), "{log}");
    }
}
