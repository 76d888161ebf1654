//! The `llama` architecture's metadata and tensor names. What is not listed here is refused by name.

use super::gguf::{Gguf, Value};
use super::{Matrix, Role, SamplingDefaults, Shape};
use crate::Result;
use crate::error::refuse;

pub const EMBEDDING: &str = "token_embd.weight";
pub const HEAD: &str = "output.weight";
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Namespaces outside the architecture's own in which llama.cpp finds changes to the computation.
const REFUSED_PREFIXES: [&str; 3] = ["prism.", "adapter.", "general.tensor_extra."];

/// Refuses any setting that the replay does not model, unless it has its neutral value.
fn check_metadata(gguf: &Gguf, shape: &Shape) -> Result<()> {
    for (key, _) in gguf.metadata() {
        let is = |expected: usize| gguf.required(key, Value::count).map(|value| value as usize == expected);
        let modelled = match key.strip_prefix("llama.") {
            None => !REFUSED_PREFIXES.iter().any(|prefix| key.starts_with(prefix)),
            Some(
                "block_count"
                | "context_length"
                | "embedding_length"
                | "feed_forward_length"
                | "attention.head_count"
                | "attention.head_count_kv"
                | "attention.key_length"
                | "attention.layer_norm_rms_epsilon"
                | "rope.freq_base"
                | "rope.scaling.finetuned"
                | "rope.scaling.original_context_length",
            ) => true,
            Some("vocab_size") => is(shape.tokens)?,
            Some("attention.value_length" | "rope.dimension_count") => is(shape.head_size)?,
            Some("expert_count" | "expert_used_count") => is(0)?,
            Some("attention.causal") => gguf.required(key, Value::flag)?,
            Some("rope.scaling.type") => matches!(gguf.required(key, Value::text)?, "none" | "linear"),
            Some("rope.scaling.factor" | "rope.scale_linear") => {
                [0.0, 1.0].contains(&gguf.required(key, Value::float)?)
            }
            Some(_) => false,
        };
        if !modelled {
            refuse!("the model's metadata `{key}`");
        }
    }
    Ok(())
}

pub fn check_architecture(gguf: &Gguf) -> Result<()> {
    match gguf.required("general.architecture", Value::text)? {
        "llama" => Ok(()),
        other => refuse!("the architecture {other:?}"),
    }
}

pub fn shape(gguf: &Gguf, tokens: usize) -> Result<Shape> {
    let required = |key: &str| gguf.required(&format!("llama.{key}"), Value::count).map(|count| count as usize);
    let optional = |key: &str, default: usize| {
        gguf.optional(&format!("llama.{key}"), Value::count).map(|count| count.map_or(default, |count| count as usize))
    };
    let (width, heads) = (required("embedding_length")?, required("attention.head_count")?);
    let shape = Shape {
        layers: required("block_count")?,
        width,
        ffn: required("feed_forward_length")?,
        heads,
        kv_heads: optional("attention.head_count_kv", heads)?,
        head_size: optional("attention.key_length", width / heads.max(1))?,
        tokens,
        context: required("context_length")?,
        epsilon: gguf.required("llama.attention.layer_norm_rms_epsilon", Value::float)?,
        rope_base: gguf.optional("llama.rope.freq_base", Value::float)?.unwrap_or(10_000.0),
    };
    shape.validate()?;
    check_metadata(gguf, &shape)?;
    Ok(shape)
}

pub fn sampling_defaults(gguf: &Gguf) -> Result<SamplingDefaults> {
    let float = |key: &str| gguf.optional(&format!("general.sampling.{key}"), Value::float);
    let integer = |key: &str| gguf.optional(&format!("general.sampling.{key}"), Value::integer);
    Ok(SamplingDefaults {
        temperature: float("temp")?.unwrap_or(0.8),
        top_k: integer("top_k")?.unwrap_or(40),
        top_p: float("top_p")?.unwrap_or(0.95),
        min_p: float("min_p")?.unwrap_or(0.05),
        repeat_penalty: float("penalty_repeat")?.unwrap_or(1.0),
        repeat_last_n: integer("penalty_last_n")?.unwrap_or(64),
    })
}

/// The tensor that holds a matrix. A model without a head of its own uses its embedding table.
pub fn matrix_name(gguf: &Gguf, matrix: Matrix) -> String {
    let stem = match matrix.role {
        Role::Q => "attn_q",
        Role::K => "attn_k",
        Role::V => "attn_v",
        Role::Out => "attn_output",
        Role::Gate => "ffn_gate",
        Role::Up => "ffn_up",
        Role::Down => "ffn_down",
        Role::Head => return if gguf.tensors().contains_key(HEAD) { HEAD } else { EMBEDDING }.into(),
    };
    format!("blk.{}.{stem}.weight", matrix.layer)
}

/// The tensors of the RMS norms, in the order of [`super::Description::norms`].
pub fn norm_names(shape: &Shape) -> impl Iterator<Item = String> {
    let layers = (0..shape.layers).flat_map(|layer| ["attn", "ffn"].map(|at| format!("blk.{layer}.{at}_norm.weight")));
    layers.chain(["output_norm.weight".into()])
}
