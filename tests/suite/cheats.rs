//! The real engine computes something else than it claims, commits to that consistently, and opens with the claimed
//! weights, so that its products pass.

use crate::support::*;
use commitllm::verifier::{Check, Code, Outcome, Verdict};
use commitllm::wire::Level;
use serde_json::json;
use std::path::Path;

fn assert_caught(verdict: &Verdict, code: Code, layer: usize) {
    assert_eq!((verdict.verdict, verdict.code, verdict.layer), (Outcome::Rejected, code, Some(layer)), "{verdict:#?}");
    assert!(verdict.position.is_some() && verdict.evidence, "{verdict:#?}");
}

/// The verdict at each level.
fn audits_of_other_weights(claimed: &Path, run: &Path) -> [Verdict; 3] {
    let (verifier, server) = (verifier(claimed), Server::cheating(claimed, "CHEAT_WEIGHTS", run));
    let exchange = server.ask(&verifier, &chat("Name a planet.", json!({"max_tokens": 4})));
    assert_eq!(verifier.check(&exchange).unwrap().verdict, Outcome::Unaudited);
    [Level::Routine, Level::Full, Level::EVERYTHING].map(|level| server.audit(&verifier, &exchange, level))
}

#[test]
fn other_weights() {
    // Only Q8_0 and Q4_K_M have the same embedding table, which gets the cheat as far as the first K and V.
    for (claimed, run, code) in [
        ("q8_0", "q4_k_m", Code::CellKv),
        ("q4_k_m", "q8_0", Code::CellKv),
        ("q8_0", "f16", Code::CellRounding),
        ("f16", "q8_0", Code::CellRounding),
    ] {
        for verdict in audits_of_other_weights(&smollm2(claimed), &smollm2(run)) {
            assert_caught(&verdict, code, 0);
        }
    }
}

/// F16 matrices for Q8_0 ones, with the claimed embedding table.
#[test]
fn the_mildest_swap_lies_ten_times_outside_its_bound() {
    for (claimed, source) in [(smollm2("q8_0"), smollm2("f16")), (synthetic("wide-q8_0"), synthetic("wide-f16"))] {
        let folder = scratch();
        let run = folder.path().join("run.gguf");
        let mut quantize = std::process::Command::new(built("bin/llama-quantize"));
        quantize.args(["--token-embedding-type", "q8_0"]).arg(source).arg(&run).arg("F16");
        assert!(quantize.output().unwrap().status.success());
        for verdict in audits_of_other_weights(&claimed, &run) {
            assert_caught(&verdict, Code::CellKv, 0);
            println!("{}: {}", claimed.display(), shares(&verdict));
            assert!(verdict.report(Check::Kv).bound_used > Some(10.0), "{verdict:#?}");
        }
    }
}

#[test]
fn a_faked_attention_output_with_all_after_it_recomputed() {
    for (model, layer) in
        [(smollm2("q8_0"), 13), (smollm2("f16"), 0), (smollm2("q4_k_m"), 29), (synthetic("wide-q4_k_m"), 2)]
    {
        let verifier = verifier(&model);
        let server =
            Server::cheating(&model, "CHEAT_ATTENTION", format!("{layer},0,{}", verifier.description().shape.width));
        let exchange = server.ask(&verifier, &chat("Name a planet.", json!({"max_tokens": 4})));
        for level in [Level::Routine, Level::Full, Level::EVERYTHING] {
            assert_caught(&server.audit(&verifier, &exchange, level), Code::CellAttention, layer);
        }
    }
}

#[test]
fn one_faked_head_is_caught_exactly_when_it_is_opened() {
    // Query head 4 of 9 reads KV head 1 of 3.
    let (verifier, server) =
        (verifier(&smollm2("q8_0")), Server::cheating(&smollm2("q8_0"), "CHEAT_ATTENTION", "5,256,64"));
    let exchange = server.ask(&verifier, &chat("Name a planet.", json!({"max_tokens": 4})));
    assert_caught(&server.audit(&verifier, &exchange, Level::Full), Code::CellAttention, 5);

    let mut caught = 0;
    for _ in 0..90 {
        let verdict = server.audit(&verifier, &exchange, Level::Routine);
        match verdict.chances {
            Some(chances) => assert_eq!(chances.one_head_everywhere, 1.0 / 3.0),
            None => assert_caught(&verdict, Code::CellAttention, 5),
        }
        caught += usize::from(verdict.verdict == Outcome::Rejected);
    }
    // A third of 90, within five standard deviations.
    assert!((8..=52).contains(&caught), "{caught}");
}
