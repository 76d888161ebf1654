//! `make bench`: the time that `commitllm keygen` takes, against that of only hashing the file, and the size of its keys.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::model::Model;
use serde_json::json;
use std::hint::black_box;
use std::path::Path;
use support::*;

/// The time of one run, and the size of its key. With no threads, rayon takes all cores.
fn keygen(model: &Path, threads: usize, options: &[&str]) -> (f64, u64) {
    let folder = scratch();
    let (mut command, key) = (commitllm(&["keygen"]), folder.path().join("key"));
    command.arg(model).arg("-o").arg(&key).args(options).env("RAYON_NUM_THREADS", threads.to_string());
    (timed(|| output_of(&mut command)).0, key.metadata().unwrap().len())
}

/// The time that BLAKE3 takes for a file on one thread. It maps the file, as keygen does.
fn hash(model: &Path) -> f64 {
    // SAFETY: nothing writes to the models while a benchmark runs.
    let map = || unsafe { memmap2::Mmap::map(&std::fs::File::open(model).unwrap()) }.unwrap();
    timed(|| black_box(blake3::hash(&map()))).0
}

/// Reports a model's figures. Returns its layers, and the seconds on one thread, on all cores and for the hash.
fn measure(model: &Path) -> (usize, [f64; 3]) {
    // These two also bring the file into memory.
    let layers = Model::stream(model, &quiet).unwrap().description().shape.layers;
    let cpu_only = keygen(model, 0, &["--cpu-only"]).1;
    let rounds = [(); 3].map(|()| (keygen(model, 1, &[]), keygen(model, 0, &[]).0, hash(model)));
    let seconds = [rounds.map(|round| round.0.0), rounds.map(|round| round.1), rounds.map(|round| round.2)].map(median);
    figure(json!({
        "keygen": model.file_stem().unwrap().to_str(),
        "layers": layers,
        "seconds": named(seconds),
        "key_bytes": rounds[0].0.1,
        "cpu_only_key_bytes": cpu_only,
    }));
    (layers, seconds)
}

fn named(seconds: [f64; 3]) -> serde_json::Value {
    let [one_thread, all_cores, hash] = seconds.map(|seconds| (seconds * 1e3).round() / 1e3);
    json!({"one_thread": one_thread, "all_cores": all_cores, "blake3_one_thread": hash})
}

fn main() {
    let models = [smollm2("q8_0"), synthetic("wide-q4_k_m"), synthetic("8b-q4_k_m"), synthetic("70b-q4_k_m")];
    // The two in the middle differ only in their layers.
    let [_, (few, short), (many, long), _] = models.map(|model| measure(&model));
    let per_layer = std::array::from_fn(|i| (long[i] - short[i]) / (many - few) as f64);
    figure(json!({"keygen": "one 8B layer", "seconds": named(per_layer)}));
}
