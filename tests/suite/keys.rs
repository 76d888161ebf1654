//! What making a key takes, and what a key serves.

use crate::support::*;
use commitllm::replay::Profile;
use commitllm::verifier::{Code, Key, Outcome, Verifier};
use commitllm::wire::Level;
use serde_json::json;
use std::path::Path;
use std::process::{Command, Stdio};

/// The most memory that `commitllm keygen` had resident, and the size of its key.
fn keygen(model: &Path) -> (u64, u64) {
    let (folder, mut command) = (scratch(), Command::new(built("bin/commitllm")));
    let key = folder.path().join("key");
    let (mut child, mut peak) =
        (command.arg("keygen").arg(model).arg("-o").arg(&key).stdout(Stdio::null()).spawn().unwrap(), 0);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kibibytes =
            status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u64>().ok());
        peak = kibibytes.map_or(peak, |size| size << 10);
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    (peak, key.metadata().unwrap().len())
}

#[test]
fn keygen_keeps_one_tensor_resident() {
    // With the bytes of each one's largest tensor.
    let wide = ("wide-q4_k_m", 128_256 * 4096 / 256 * 210);
    for (name, largest) in sized(vec![wide], vec![wide, ("70b-q4_k_m", 32_000 * 8192 / 256 * 210)]) {
        let (peak, size) = keygen(&synthetic(name));
        figure(json!({"keygen": name, "resident": peak, "key": size}));
        assert!((largest..largest + (100 << 20)).contains(&peak), "{name}: {peak}");
    }
}

#[test]
fn a_key_for_the_cpu_alone_is_smaller_and_says_so_to_a_gpu() {
    let path = seeded("llama-q4_k_m");
    let [small, whole] =
        Profile::ALL.map(|widest| Key::generate_for(&weights(&path), widest, 1, &quiet).unwrap()[0].encode());
    assert!(small.len() < whole.len() * 3 / 4);
    let mut verifier = Verifier::from_key(Key::decode(&small).unwrap()).unwrap();
    verifier.policy.allowed_profile = Profile::GgmlCuda;

    let server = Server::traced(&path, &["--device", "none"]);
    server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(8)), Level::Full);
    let server = Server::on_gpu(&path, &[], false).unwrap();
    let verdict = server.audit(&verifier, &server.ask(&verifier, &seeded_prompt(8)), Level::Routine);
    assert_eq!((verdict.verdict, verdict.code), (Outcome::Unsupported, Code::Profile));
    assert!(verdict.message.contains("--cpu-only"), "{}", verdict.message);
}
