//! Each weight type decodes as in ggml, and verifies.

use crate::support::*;
use commitllm::model::quant::WeightType;
use commitllm::model::{Matrix, Role, WeightMatrix};
use commitllm::verifier::{Code, Outcome, Verifier};
use commitllm::wire::Level;
use serde_json::json;
use std::process::Command;

/// Runs `tests/ggml`.
fn decoded_by_ggml(matrix: WeightMatrix) -> Vec<f32> {
    let folder = scratch();
    std::fs::write(folder.path().join("blocks"), matrix.bytes).unwrap();
    let mut command = Command::new(built("test-bin/ggml-decode"));
    let output = command.arg((matrix.kind as u32).to_string()).arg(folder.path().join("blocks")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

#[test]
fn decoders_are_ggmls_own() {
    let mut random = Random(21);
    for kind in gguf_types() {
        let model = weights(&seeded_in(kind));
        let quantised = model.weights(Matrix::new(1, Role::Down));
        assert_eq!(quantised.kind, kind);
        // Random bytes reach every code, multiplier, sign and subnormal scale.
        let noise = Vec::from_iter((0..quantised.bytes.len()).map(|_| random.next() as u8));
        for matrix in [quantised, WeightMatrix { bytes: &noise, ..quantised }] {
            let (theirs, mut compared) = (decoded_by_ggml(matrix), 0);
            assert_eq!(theirs.len(), 256 * matrix.columns);
            matrix.for_each_row(|row, on_grid| {
                let ours = matrix.values(row).into_iter().zip(on_grid);
                for ((ours, &on_grid), &theirs) in
                    ours.zip(&theirs[row * matrix.columns..]).filter(|(_, x)| x.is_finite())
                {
                    // ggml rounds once where a type has a minimum.
                    assert_eq!(ours as f32, theirs, "{kind:?}, row {row}");
                    let moved = (ours * f64::from(1 << 24) - on_grid as f64).abs();
                    let allowed = if kind.is_on_grid() {
                        0.0
                    } else if kind.float_format().is_some() {
                        0.5
                    } else {
                        6.0
                    };
                    assert!(
                        moved <= allowed || (ours.abs() >= 65536.0 && on_grid.abs() >= 1 << 40),
                        "{kind:?}: {ours}"
                    );
                    compared += 1;
                }
            });
            assert!(compared > theirs.len() * 9 / 10, "{kind:?}");
        }
    }
}

#[test]
fn every_type_verifies_with_and_without_repacking() {
    for kind in gguf_types() {
        let model = seeded_in(kind);
        for (verifier, option) in
            [(verifier(&model), "--repack"), (Verifier::from_model(weights(&model)), "--no-repack")]
        {
            let server = Server::traced(&model, &[option]);
            let verdict =
                server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(70)), Level::EVERYTHING);
            println!("{kind:?} {option}: {}", shares(&verdict));
        }
    }
}

/// Such a build has other kernels and quantisers than one for AVX-512.
#[cfg(target_arch = "x86_64")]
#[test]
fn an_engine_for_avx2_alone_verifies() {
    let others = ["gemma3-q4_k_m", "qwen3moe-q4_k_m", "mistral3-f32", "phi3-q4_k_m"].map(seeded);
    let plain = gguf_types().map(seeded_in).chain(others).map(|model| (model, 70, &["--repack"][..]));
    for (model, length, options) in plain.chain([
        (smollm2("q4_k_m"), 20, &["--repack"][..]),
        (smollm2("q4_k_m"), 20, &["--no-repack", "--flash-attn", "off"]),
        (seeded("qwen3-q4_k_m"), 70, &["--cache-type-k", "q8_0", "--cache-type-v", "q4_0"]),
        (seeded("qwen3-q4_k_m"), 70, &["--cache-type-k", "bf16", "--cache-type-v", "bf16"]),
    ]) {
        let options = [options, &["--verbosity", "4"]].concat();
        let server = Server::start(Command::new(built("test-bin/avx2-server")), &model, &options, true).unwrap();
        assert!(server.log().contains("AVX2 = 1") && !server.log().contains("AVX512"), "{}", server.log());
        let mut verifier = verifier(&model);
        verifier.policy.allowed_kv_type = commitllm::replay::CacheType::Q4_0;
        server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(length)), Level::EVERYTHING);
    }
}

#[test]
fn every_type_is_told_from_its_nearest() {
    use WeightType::*;
    for (claimed, run) in [
        (F32, F16),
        (BF16, F32),
        (Q5_1, Q5_K),
        (Q4_1, Q4_K),
        (Q3_K, Q2_K),
        (Q2_K, Q3_K),
        (IQ4_NL, IQ4_XS),
        (IQ4_XS, IQ4_NL),
        (MXFP4, Q4_0),
    ] {
        let Forger { server, verifier, .. } = &Forger::cheating(&seeded_in(claimed), &[]);
        let exchange = server.ask_cheating(verifier, &seeded_prompt(8), &json!([{"weights": seeded_in(run)}]));
        let verdict = server.audit(verifier, &exchange, Level::Routine);
        let is_caught = matches!(verdict.code, Code::CellKv | Code::CellAttention | Code::CellRounding);
        assert!(verdict.verdict == Outcome::Rejected && is_caught, "{claimed:?}: {}", verdict.message);
        println!("{run:?} as {claimed:?}: {}", verdict.message);
    }
}

#[test]
fn an_input_in_bf16_is_held_to_its_nearest_value() {
    let Forger { server, verifier, .. } = &Forger::cheating(&seeded_in(WeightType::BF16), &[]);
    let exchange = server.ask_cheating(verifier, &seeded_prompt(8), &json!([{"scale": "ffn_norm-1", "by": "1.0001"}]));
    assert_caught(&server.audit(verifier, &exchange, Level::EVERYTHING), Code::CellRounding, Some(1), "a scaled input");
}
