//! The measuring tests run a slice of their work, or under `make soak` all of it. Then `SOAK` names a file for their
//! figures.

use commitllm::verifier::Verdict;
use serde_json::{Value, json};
use std::io::Write;

pub fn sized<T>(slice: T, whole: T) -> T {
    if std::env::var_os("SOAK").is_some() { whole } else { slice }
}

pub fn figure(value: Value) {
    println!("{value}");
    if let Some(path) = std::env::var_os("SOAK") {
        writeln!(std::fs::File::options().append(true).create(true).open(path).unwrap(), "{value}").unwrap();
    }
}

/// The largest share of its bound that each kind of check used.
pub fn shares(verdict: &Verdict) -> Value {
    let used = verdict.checks.iter().filter_map(|report| Some((json!(report.check), report.bound_used?)));
    used.map(|(check, share)| (check.as_str().unwrap().to_owned(), share as f32)).collect()
}
