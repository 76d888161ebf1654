//! The C ABI, from C++ and without the server. `tests/engine/abi-check.cpp` holds the checks.

use crate::support::*;
use std::process::Command;

#[test]
fn the_protocol_runs_through_the_header_and_tracing_leaves_logits_unchanged() {
    let folder = scratch();
    let mut signers = Vec::new();
    for model in [smollm2("f16"), smollm2("q8_0"), smollm2("q4_k_m"), synthetic("mixed")] {
        let verdicts = json_lines(Command::new(built("test-bin/abi-check")).arg(&model).arg(folder.path()));
        assert_eq!(verdicts.iter().filter(|verdict| verdict["verdict"] == "verified").count(), 8);
        signers.extend(verdicts.into_iter().map(|verdict| verdict["signer"].clone()));
    }
    signers.dedup();
    assert_eq!(signers.len(), 1, "a directory keeps its signing key");
}
