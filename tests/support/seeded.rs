//! The small models of `scripts/families.py`.

use super::{Random, built};
use commitllm::model::quant::WeightType;
use serde_json::{Value, json};
use std::path::PathBuf;

pub fn seeded(name: &str) -> PathBuf {
    built(&format!("families/seeded/{name}.gguf"))
}

/// One `llama` model, with all its matrices and its embedding in a type.
pub fn seeded_in(kind: WeightType) -> PathBuf {
    seeded(&format!("llama-{kind:?}").to_lowercase())
}

/// The weight types that a GGUF file may have.
pub fn gguf_types() -> impl Iterator<Item = WeightType> {
    (0..256).filter_map(WeightType::from_ggml).filter(|&kind| kind != WeightType::I8)
}

/// A request for four tokens. Each prompt starts with every shorter one.
pub fn seeded_prompt(length: usize) -> Value {
    let mut random = Random(20);
    let prompt = Vec::from_iter((0..length).map(|_| 3 + random.below(300)));
    json!({"prompt": prompt, "max_tokens": 4, "ignore_eos": true, "temperature": 0})
}
