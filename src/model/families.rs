//! The architectures, each as the tensors that it has and the metadata that it reads, as llama.cpp runs it.

use super::features::{Activation, Features, Pairing, Temperature, Window};
use super::gguf::Value;
use super::rope::Scaling;
use super::settings::Settings;
use super::{Role, Shape};
use crate::Result;
use crate::error::require;

/// One value of `general.architecture`.
#[derive(Clone, Copy)]
pub struct Family {
    pub name: &'static str,
    pub pairing: Pairing,
    pub factors: Factors,
    /// Whether RoPE may leave part of a head alone.
    pub partial_rope: bool,
    /// The matrices that may have a bias.
    pub biases: &'static [Role],
    /// Whether each head of Q and K is normed.
    pub head_norms: bool,
    /// Whether the outputs of attention and of the FFN are normed.
    pub post_norms: bool,
    /// Whether `ffn_up` holds the gate too.
    pub fused_gate: bool,
    /// Whether it may have `output.weight`.
    pub own_head: bool,
    /// Whether its FFN may be a mixture of experts.
    pub experts: bool,
    /// Reads what only this architecture has.
    pub read: fn(&Settings, &Shape, &mut Scaling, &mut Features) -> Result<()>,
}

/// The tensors of RoPE factors that an architecture looks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Factors {
    None,
    /// LongRoPE's two if the metadata names that scaling, and otherwise Llama 3's one.
    ByScaling,
    /// LongRoPE's two.
    Long,
}

const QKV: &[Role] = &[Role::Q, Role::K, Role::V];

const LLAMA: Family = Family {
    name: "llama",
    pairing: Pairing::Neighbours,
    factors: Factors::ByScaling,
    partial_rope: false,
    biases: &[Role::Q, Role::K, Role::V, Role::Out, Role::Gate, Role::Up, Role::Down],
    head_norms: false,
    post_norms: false,
    fused_gate: false,
    own_head: true,
    experts: true,
    read: |_, _, _, _| Ok(()),
};
const QWEN2: Family =
    Family { name: "qwen2", pairing: Pairing::Halves, factors: Factors::None, biases: QKV, experts: false, ..LLAMA };
const QWEN3: Family = Family { name: "qwen3", head_norms: true, ..QWEN2 };

pub const FAMILIES: [Family; 10] = [
    LLAMA,
    QWEN2,
    QWEN3,
    Family { name: "qwen3moe", experts: true, ..QWEN3 },
    Family { name: "gemma2", post_norms: true, own_head: false, read: gemma2, ..QWEN2 },
    Family { name: "gemma3", post_norms: true, read: gemma3, ..QWEN3 },
    Family { name: "phi3", factors: Factors::Long, partial_rope: true, fused_gate: true, read: phi3, ..QWEN2 },
    Family { name: "granite", experts: false, read: granite, ..LLAMA },
    Family { name: "smollm3", factors: Factors::None, biases: QKV, experts: false, read: smollm3, ..LLAMA },
    Family { name: "mistral3", experts: false, read: mistral3, ..LLAMA },
];

/// What both Gemmas have. llama.cpp knows the 27B model, whose scores have another scale, by its number of layers.
fn gemma(shape: &Shape, layers_of_27b: usize, features: &mut Features) {
    features.activation = Activation::Gelu;
    features.embedding_scale = Some((shape.width as f32).sqrt());
    scale_queries(if shape.layers == layers_of_27b { shape.width / shape.heads } else { shape.head_size }, features);
}

fn scale_queries(size: usize, features: &mut Features) {
    (features.score_scale, features.scales_queries) = (Some(1.0 / (size as f32).sqrt()), true);
}

/// All layers slide but the last of every `period`, unless the file has its own period or lists them.
fn slide(settings: &Settings, period: u32, window: Window, features: &mut Features) -> Result<()> {
    let count = features.layers.len();
    let every = |period: u32| Vec::from_iter((1..=count as u32).map(|number| !number.is_multiple_of(period)));
    let listed = |entry: Value| entry.flag().or_else(|_| entry.count().map(|flag| flag != 0));
    let given = settings.optional("attention.sliding_window_pattern", |value| {
        value.count().map(every).or_else(|_| value.list(listed))
    })?;
    let pattern = given.unwrap_or_else(|| every(period));
    require!(pattern.len() == count, "the sliding window pattern has {} entries for {count} layers", pattern.len());
    features.layers.iter_mut().zip(pattern).for_each(|(layer, slides)| layer.slides = slides);
    features.window = Some(window);
    Ok(())
}

fn gemma2(settings: &Settings, shape: &Shape, scaling: &mut Scaling, features: &mut Features) -> Result<()> {
    gemma(shape, 46, features);
    features.score_cap = Some(settings.optional("attn_logit_softcapping", Value::float)?.unwrap_or(50.0));
    features.logit_cap = Some(settings.optional("final_logit_softcapping", Value::float)?.unwrap_or(30.0));
    let length = settings.optional("attention.sliding_window", Value::count)?.unwrap_or(4096);
    let base = settings.optional("rope.freq_base_swa", Value::float)?.unwrap_or(shape.rope_base);
    slide(settings, 2, Window { length, rope: scaling.rope(base, scaling.stated_scale) }, features)
}

fn gemma3(settings: &Settings, shape: &Shape, scaling: &mut Scaling, features: &mut Features) -> Result<()> {
    gemma(shape, 62, features);
    features.logit_cap = settings.nonzero("final_logit_softcapping")?;
    let base = settings.optional("rope.freq_base_swa", Value::float)?.unwrap_or(10_000.0);
    match settings.optional("attention.sliding_window", Value::count)? {
        None | Some(0) => Ok(()),
        Some(length) => slide(settings, 6, Window { length, rope: scaling.rope(base, 1.0) }, features),
    }
}

fn phi3(settings: &Settings, shape: &Shape, _: &mut Scaling, features: &mut Features) -> Result<()> {
    scale_queries(shape.head_size, features);
    // llama.cpp attends to the whole context, whatever this says.
    settings.ignore("attention.sliding_window");
    Ok(())
}

fn granite(settings: &Settings, _: &Shape, _: &mut Scaling, features: &mut Features) -> Result<()> {
    features.embedding_scale = settings.nonzero("embedding_scale")?;
    features.residual_scale = settings.nonzero("residual_scale")?;
    features.score_scale = settings.nonzero("attention.scale")?;
    features.logit_scale = Some(1.0 / settings.required("logit_scale", Value::float)?);
    // Granite's files use this key as the switch for RoPE.
    let skips_rope = settings.optional("rope.scaling.finetuned", Value::flag)? == Some(false);
    features.layers.iter_mut().for_each(|layer| layer.skips_rope = skips_rope);
    Ok(())
}

fn smollm3(_: &Settings, _: &Shape, _: &mut Scaling, features: &mut Features) -> Result<()> {
    features.layers.iter_mut().skip(3).step_by(4).for_each(|layer| layer.skips_rope = true);
    Ok(())
}

fn mistral3(settings: &Settings, _: &Shape, scaling: &mut Scaling, features: &mut Features) -> Result<()> {
    scaling.read_yarn(settings)?;
    let period = scaling.original_context;
    features.temperature = settings.nonzero("attention.temperature_scale")?.map(|scale| Temperature { scale, period });
    Ok(())
}
