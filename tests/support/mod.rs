//! What the tests and the benchmarks share.

#![allow(dead_code, unused_imports, reason = "each of them uses a part")]

mod daemon;
mod dropped;
mod figures;
mod forger;
mod inputs;
mod leaning;
mod meddler;
mod proxy;
mod remote;
mod seeded;
mod server;
mod timing;
mod trace;
mod vectors;

pub use daemon::*;
pub use dropped::*;
pub use figures::*;
pub use forger::*;
pub use inputs::*;
pub use leaning::*;
pub use meddler::*;
pub use proxy::*;
pub use remote::*;
pub use seeded::*;
pub use server::*;
pub use timing::*;
pub use trace::*;
pub use vectors::*;

use commitllm::model::Model;
use commitllm::verifier::{Key, Verifier};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub fn quiet(_: u64, _: u64) {}

/// Something that `make` puts in `build/`.
pub fn built(path: &str) -> PathBuf {
    let path = std::path::absolute("build").unwrap().join(path);
    assert!(path.exists(), "{} is missing: run `make test` or `make bench`", path.display());
    path
}

pub fn smollm2(kind: &str) -> PathBuf {
    built(&format!("models/smollm2-135m-{kind}.gguf"))
}

pub fn synthetic(name: &str) -> PathBuf {
    built(&format!("synthetic/{name}.gguf"))
}

/// On the checkout's disk, since a temporary folder is often too small for a ring.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(built("")).unwrap()
}

pub fn verifier(model: &Path) -> Verifier {
    Verifier::from_key(Key::generate(&weights(model), &quiet).unwrap()).unwrap()
}

pub fn weights(model: &Path) -> Model {
    Model::open(model, &quiet).unwrap()
}

pub fn vocabulary(name: &str) -> PathBuf {
    built(&format!("llama.cpp/models/ggml-vocab-{name}.gguf"))
}

pub fn template(name: &str) -> PathBuf {
    built(&format!("llama.cpp/models/templates/{name}.jinja"))
}

/// The JSON values that a program printed.
pub fn json_lines(command: &mut Command) -> Vec<Value> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

/// Runs `tests/engine/text-oracle.cpp` on some input.
pub fn oracle(arguments: &[&str], input: &[u8]) -> Vec<Value> {
    let folder = scratch();
    std::fs::write(folder.path().join("input"), input).unwrap();
    json_lines(Command::new(built("test-bin/text-oracle")).args(arguments).arg(folder.path().join("input")))
}

/// llama.cpp's `tokens` for each text, and the `seconds` that they took.
pub fn engine_tokens(vocabulary: &Path, texts: &[String]) -> Vec<Value> {
    oracle(&["tokenize", vocabulary.to_str().unwrap()], (texts.join("\0") + "\0").as_bytes())
}
