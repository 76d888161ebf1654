//! Each architecture verifies, and is rejected when the engine alone alters what sets it apart.

use crate::support::*;
use commitllm::Error;
use commitllm::model::gguf::Gguf;
use commitllm::model::{Model, Vocabulary};
use commitllm::replay::{Bounded, Cache, Profile, Routing};
use commitllm::spec::Tokenizer;
use commitllm::verifier::{Check, Code, Outcome};
use commitllm::wire::Level;
use serde_json::{Value, json};
use std::process::Command;
use zerocopy::IntoBytes;

/// Verifies in F32, whose records have no rounding to hide behind, and in Q4_K_M; then requires each cheat to be caught
/// by the check that it names.
fn verifies_and_catches(name: &str, options: &[&str], cheats: &[(Value, Code)]) {
    let twice = |server: &Server, verifier| {
        let first = server.ask(verifier, &seeded_prompt(70));
        let verdict = server.assert_verifies(verifier, &first, Level::EVERYTHING);
        assert_eq!(verdict.report(Check::Tail).covered, 4);
        // This one goes on from the cache of the first.
        let second = server.ask(verifier, &seeded_prompt(90));
        server.assert_verifies(verifier, &second, Level::Routine);
        server.assert_verifies(verifier, &second, Level::Deep { start: 60, end: 100 });
        println!("{name}: {}", shares(&verdict));
    };
    let [exact, quantised] = ["f32", "q4_k_m"].map(|kind| seeded(&format!("{name}-{kind}")));
    let with_weights = commitllm::verifier::Verifier::from_model(weights(&exact));
    twice(&Server::traced(&exact, &[options, &["--flash-attn", "off"]].concat()), &with_weights);

    let Forger { server, verifier, .. } = &Forger::cheating(&quantised, options);
    twice(server, verifier);
    for (cheat, code) in cheats {
        let exchange = server.ask_cheating(verifier, &seeded_prompt(70), &json!([cheat]));
        let verdict = server.audit(verifier, &exchange, Level::EVERYTHING);
        assert_eq!((verdict.verdict, verdict.code), (Outcome::Rejected, *code), "{name}, {cheat}: {}", verdict.message);
        println!("{name}, {cheat}: {}", verdict.message);
    }
    server.assert_verifies(verifier, &server.ask_cheating(verifier, &seeded_prompt(70), &json!([])), Level::Full);
}

fn fill(tensor: &str, value: u32) -> Value {
    json!({"fill": tensor, "to": value})
}

fn hparam(name: &str, value: f64) -> Value {
    json!({"hparam": name, "to": value})
}

/// One of the parameters of ggml's RoPE.
fn rope(parameter: &str, value: Value) -> (Value, Code) {
    let names = ["", "dimensions", "pairing", "", "", "base", "scale", "yarn", "magnitude", "beta_fast"];
    (json!({"op": "ROPE", "param": names.iter().position(|&name| name == parameter), "to": value}), Code::CellKv)
}

#[test]
fn llama_with_biases() {
    let cheats = [
        (fill("blk.1.attn_output.bias", 0), Code::CellRounding),
        (fill("blk.2.ffn_gate.bias", 0), Code::CellRounding),
        (fill("blk.2.ffn_up.bias", 0), Code::CellRounding),
        (fill("blk.3.ffn_down.bias", 0), Code::CellResidual),
    ];
    verifies_and_catches("llama-biased", &[], &cheats);
}

#[test]
fn linear_scaling_with_llama_3_factors() {
    verifies_and_catches(
        "llama-linear",
        &[],
        &[rope("scale", json!(1.0)), (fill("rope_freqs.weight", 1), Code::CellKv)],
    );
}

#[test]
fn qwen2() {
    let cheats = [
        (fill("blk.1.attn_q.bias", 0), Code::CellAttention),
        (fill("blk.2.attn_k.bias", 0), Code::CellKv),
        (fill("blk.4.attn_v.bias", 0), Code::CellKv),
        rope("pairing", json!(0)),
    ];
    verifies_and_catches("qwen2", &[], &cheats);
}

#[test]
fn yarn() {
    let cheats = [rope("yarn", json!(0.0)), rope("scale", json!(0.26)), rope("magnitude", json!(1.001))];
    verifies_and_catches("qwen2-yarn", &[], &cheats);
}

#[test]
fn qwen3() {
    let cheats = [
        (fill("blk.1.attn_q_norm.weight", 1), Code::CellAttention),
        (fill("blk.4.attn_k_norm.weight", 1), Code::CellKv),
    ];
    verifies_and_catches("qwen3", &[], &cheats);
}

#[test]
fn gemma2() {
    let cheats = [
        (json!({"see_all": true}), Code::CellAttention),
        (json!({"window": 23}), Code::CellAttention),
        // The layers that slide see no difference.
        (json!({"window": 24}), Code::CellAttention),
        (hparam("score_cap", 1e6), Code::CellAttention),
        (hparam("logit_cap", 1e6), Code::Tail),
        (fill("blk.1.post_attention_norm.weight", 1), Code::CellRounding),
        (fill("blk.3.post_ffw_norm.weight", 1), Code::CellResidual),
        (json!({"scale": "token_embd.weight", "by": "0.0625"}), Code::CellRounding),
        // SwiGLU, and GELU by the error function.
        (json!({"op": "GLU", "param": 0, "to": 2}), Code::CellRounding),
        (json!({"op": "GLU", "param": 0, "to": 4}), Code::CellRounding),
    ];
    verifies_and_catches("gemma2", &[], &cheats);
}

#[test]
fn gemma2_with_the_layers_of_27b() {
    verifies_and_catches("gemma2-27b", &[], &[(hparam("score_scale", 32_f64.sqrt().recip()), Code::CellAttention)]);
}

#[test]
fn gemma3() {
    let cheats = [
        (json!({"see_all": true}), Code::CellAttention),
        (json!({"window": 24}), Code::CellAttention),
        (hparam("window_base", 1e6), Code::CellKv),
        (hparam("window_scale", 0.125), Code::CellKv),
        rope("scale", json!(1.0)),
        (fill("blk.5.attn_k_norm.weight", 1), Code::CellKv),
        (hparam("logit_cap", 30.0), Code::Tail),
    ];
    verifies_and_catches("gemma3", &[], &cheats);
    let cheats = [(hparam("window_base", 1e4), Code::CellKv), (hparam("logit_cap", 0.0), Code::Tail)];
    verifies_and_catches("gemma3-listed", &["--swa-full"], &cheats);
}

/// The engine drops rows that have left the window, so not every prefix that has a trace can be taken up again.
#[test]
fn a_prefix_that_has_left_the_window_is_computed_again() {
    let model = seeded("gemma2-q4_k_m");
    let (verifier, server) = (verifier(&model), Server::traced(&model, &["--parallel", "1", "--ubatch-size", "32"]));
    let reused = |length: usize, start: u32| {
        let exchange = server.ask(&verifier, &seeded_prompt(length));
        server.assert_verifies(&verifier, &exchange, Level::Deep { start, end: start + 40 });
        body_of(&exchange)["timings"]["cache_n"].as_u64().unwrap()
    };
    assert_eq!((reused(60, 30), reused(100, 50)), (0, 60));
    // This request has no nonce, and so extends the cache but not the trace.
    assert_eq!(server.post_json("/v1/completions", &seeded_prompt(700)).0, 200);
    assert!(reused(710, 90) <= 100);
    assert!(reused(200, 180) < 200);
}

#[test]
fn phi3_with_short_and_long_factors() {
    let cheats = [
        (fill("rope_factors_short.weight", 1), Code::CellKv),
        rope("magnitude", json!(1.0)),
        rope("dimensions", json!(32)),
        (json!({"window": 24}), Code::CellAttention),
        (json!({"swap": "blk.1.ffn_up.weight", "with": 512, "count": 512}), Code::CellRounding),
    ];
    verifies_and_catches("phi3", &["--ctx-size", "256"], &cheats);
    verifies_and_catches("phi3", &["--ctx-size", "512"], &[(fill("rope_factors_long.weight", 1), Code::CellKv)]);
}

#[test]
fn granite() {
    let cheats = [
        (hparam("embedding_scale", 0.0), Code::CellRounding),
        (hparam("residual_scale", 0.0), Code::CellRounding),
        (hparam("score_scale", 0.0), Code::CellAttention),
        (hparam("logit_scale", 1.0), Code::Tail),
    ];
    verifies_and_catches("granite", &[], &cheats);
}

#[test]
fn smollm3() {
    verifies_and_catches("smollm3", &[], &[(hparam("rope_in_all_layers", 1.0), Code::CellKv)]);
}

#[test]
fn mistral3() {
    let cheats = [
        (hparam("temperature", 0.0), Code::CellAttention),
        rope("beta_fast", json!(32.0)),
        rope("magnitude", json!(1.0)),
    ];
    verifies_and_catches("mistral3", &[], &cheats);
}

#[test]
fn mixtures_of_experts() {
    for (name, used) in [("llama-experts", 2), ("qwen3moe", 4)] {
        let cheats = [
            // The last expert that should run gives way to the first that should not.
            (json!({"swap": "ffn_moe_argsort-1", "first": used - 1, "with": used, "count": 1}), Code::CellRounding),
            (json!({"scale": "ffn_moe_weights_norm-3", "by": "1.001", "count": 1}), Code::CellResidual),
            (json!({"scale": "blk.2.ffn_gate_inp.weight", "by": "1.01"}), Code::CellRounding),
        ];
        verifies_and_catches(name, &[], &cheats);
    }
}

#[test]
fn a_route_may_break_a_near_tie_either_way_and_nothing_else() {
    let logits = Bounded { values: vec![1.0, 3.0, 1.0 + 1e-6, 0.999, -200.0, -300.0], errors: vec![1e-6; 6] };
    let passes = |route: &[u32]| Routing::new(&logits, route.as_bytes()).share <= 1.0;
    assert!(passes(&[1, 2]) && passes(&[1, 0]));
    assert!(passes(&[1, 2, 0, 3, 5]), "probabilities that both underflow");
    assert!(!passes(&[1, 3]) && !passes(&[2, 0]), "a lesser expert");
    assert!(!passes(&[1, 1]), "one expert twice");
    assert!(!passes(&[1, 2, 0, 3, 6]), "an expert that the model lacks");
}

/// Those of Granite, SmolLM3, Mistral and Phi-4, each put in place of Llama 3's own.
#[test]
fn their_pre_tokenizers_split_as_in_the_engine() {
    let (mut random, original) = (Random(22), std::fs::read(vocabulary("llama-bpe")).unwrap());
    let mut texts = Vec::from_iter((0..1000).map(|index| unicode(1 + index % 60, &mut random)));
    texts.extend([prose(2000, 1), "camelCaseHTTPServer I'LL don't É́coleÉté a/b+/\n/c 1234567 \n\n  x".into()]);
    let stored = |name: &str| [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    let at = memchr::memmem::find(&original, b"tokenizer.ggml.pre").unwrap() + "tokenizer.ggml.pre".len() + 4;
    for name in ["refact", "starcoder", "dbrx", "smaug-bpe", "tekken", "pixtral", "gpt-4o"] {
        let folder = scratch();
        let (path, rest) =
            (folder.path().join("vocabulary.gguf"), original[at..].strip_prefix(&stored("llama-bpe")[..]));
        std::fs::write(&path, [&original[..at], &stored(name), rest.unwrap(), &[0; 32]].concat()).unwrap();
        let (ours, theirs) =
            (Tokenizer::new(&Vocabulary::read(&Gguf::open(&path).unwrap()).unwrap()), engine_tokens(&path, &texts));
        assert_eq!(theirs.len(), texts.len());
        for (text, theirs) in texts.iter().zip(theirs) {
            assert_eq!(json!(ours.encode_prompt(text)), theirs["tokens"], "{name}: {}", text.escape_default());
        }
    }
}

#[test]
fn the_real_gpt2_runs_and_is_refused_by_name() {
    let model = built("families/gpt2.gguf");
    let body = json!({"prompt": "One, two, three, four,", "n_predict": 1, "temperature": 0});
    assert_eq!(Server::stock(&model, &[]).post_json("/completion", &body).1["content"], " five");

    let (refusal, folder) = ("not supported: the architecture \"gpt2\"", scratch());
    let keygen = Command::new(built("bin/commitllm"))
        .arg("keygen")
        .arg(&model)
        .arg("-o")
        .arg(folder.path().join("key"))
        .output();
    assert!(String::from_utf8_lossy(&keygen.unwrap().stderr).contains(refusal));
    let log = Server::start(Command::new(built("bin/llama-server")), &model, &[], true).err().unwrap();
    assert!(log.contains(refusal), "{log}");
}

#[test]
fn what_an_architecture_does_not_read_is_refused_by_name() {
    for (name, old, new) in [
        ("qwen2", "qwen2.rope.freq_base", "qwen2.pooling_type__"),
        ("gemma3", "gemma3.rope.scaling.original_context_length", "gemma3.attention.max_alibi_bias____________"),
        ("granite", "granite.embedding_scale", "granite.expert_count___"),
        ("mistral3", "yarn_log_multiplier", "yarn_attn_factor___"),
        ("qwen2", "blk.3.attn_v.bias", "blk.3.ffn_up.bias"),
        ("llama-linear", "rope_freqs.weight", "blk.0.attn_sinks_"),
        ("llama-linear", "linear", "cosine"),
    ] {
        let (mut bytes, folder) = (std::fs::read(seeded(&format!("{name}-q4_k_m"))).unwrap(), scratch());
        let at = memchr::memmem::find(&bytes, old.as_bytes()).unwrap();
        bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
        std::fs::write(folder.path().join("model.gguf"), bytes).unwrap();
        let error = Model::open(&folder.path().join("model.gguf"), &quiet).err().unwrap();
        let named = if new == "cosine" { "rope.scaling.type" } else { new };
        assert!(matches!(&error, Error::Unsupported(feature) if feature.contains(named)), "{error}");
    }
}

#[test]
fn settings_that_override_the_files_rope_are_refused() {
    for (name, options, cause) in [
        ("qwen2-yarn", &["--rope-scale", "2"][..], "RoPE scaling"),
        ("qwen2-yarn", &["--rope-scaling", "linear"], "RoPE scaling"),
        ("qwen2-yarn", &["--yarn-beta-fast", "8"], "RoPE scaling"),
        ("phi3", &["--yarn-orig-ctx", "4096"], "RoPE scaling"),
        ("phi3", &["--ctx-size", "1024", "--kv-unified-per-slot", "256"], "LongRoPE's long factors"),
    ] {
        let model = seeded(&format!("{name}-q4_k_m"));
        let log = Server::start(Command::new(built("bin/llama-server")), &model, options, true).err().unwrap();
        assert!(log.contains(&format!("not supported: {cause}")), "{log}");
    }
}

#[test]
fn the_cuda_profile_refuses_what_it_does_not_model() {
    for (name, cache, feature) in [
        ("qwen3-q4_k_m", "f16", "the architecture \"qwen3\""),
        ("llama-experts-q4_k_m", "f16", "a mixture of experts"),
        ("llama-linear-q4_k_m", "f16", "RoPE scaling"),
        ("llama-biased-q4_k_m", "f16", "biases"),
        ("llama-iq4_xs", "f16", "IQ4_XS matrices"),
        ("llama-q4_k_m", "q8_0", "a KV cache of type q8_0"),
    ] {
        let error = Profile::GgmlCuda.admit(weights(&seeded(name)).description(), cache.parse::<Cache>().unwrap());
        assert_eq!(error.unwrap_err().to_string(), format!("not supported: {feature} on CUDA"));
    }
    let log = Server::on_gpu(&seeded("smollm3-q4_k_m"), &[], false).err().unwrap();
    assert!(log.contains("not supported: the architecture \"smollm3\" on CUDA"), "{log}");
}
