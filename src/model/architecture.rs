//! Reads a model of any [`Family`]: its shape, its features, and where its matrices lie. Metadata and tensors that are
//! left over are refused by name.

use super::families::{FAMILIES, Factors, Family};
use super::features::{Features, LongRope, Pairing, Projection};
use super::gguf::{Gguf, Value};
use super::quant::WeightType;
use super::rope::{Method, Scaling};
use super::settings::Settings;
use super::tensors::{Place, Tensors};
use super::{Experts, Matrix, Role, SamplingDefaults, Shape};
use crate::Result;
use crate::error::refuse;

pub const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// What a file says, before its matrices are measured.
pub struct Architecture {
    pub shape: Shape,
    pub features: Features,
    pub rope_factors: Vec<f32>,
    pub norms: Vec<Vec<f32>>,
    pub embedding: Place,
    /// In the order of [`Shape::matrices`].
    pub matrices: Vec<Place>,
}

pub fn family(gguf: &Gguf) -> Result<Family> {
    let name = gguf.required("general.architecture", Value::text)?;
    match FAMILIES.into_iter().find(|family| family.name == name) {
        // llama.cpp's converter reorders the rows of Q and K so that pairs are neighbours.
        Some(family) if gguf.is_checkpoint() => Ok(Family { pairing: Pairing::Halves, ..family }),
        Some(family) => Ok(family),
        None => refuse!("the architecture {name:?}"),
    }
}

fn read_shape(settings: &Settings, family: &Family, tokens: usize) -> Result<Shape> {
    let required = |key: &str| settings.required(key, Value::count).map(|count| count as usize);
    let optional = |key: &str, default: usize| {
        settings.optional(key, Value::count).map(|count| count.map_or(default, |count| count as usize))
    };
    let (width, heads) = (required("embedding_length")?, required("attention.head_count")?);
    let mut shape = Shape {
        layers: required("block_count")?,
        width,
        ffn: required("feed_forward_length")?,
        heads,
        kv_heads: optional("attention.head_count_kv", heads)?,
        head_size: optional("attention.key_length", width / heads.max(1))?,
        tokens,
        context: required("context_length")?,
        epsilon: settings.required("attention.layer_norm_rms_epsilon", Value::float)?,
        rope_base: settings.optional("rope.freq_base", Value::float)?.unwrap_or(10_000.0),
        experts: None,
    };
    match optional("expert_count", 0)? {
        0 => settings.fixed("expert_used_count", Value::count, 0)?,
        count if family.experts => {
            shape.experts = Some(Experts { count, used: required("expert_used_count")? });
            shape.ffn = optional("expert_feed_forward_length", shape.ffn)?;
        }
        _ => return Err(settings.refusal("expert_count")),
    }
    shape.validate()?;
    settings.fixed("vocab_size", Value::count, tokens as u32)?;
    settings.fixed("attention.value_length", Value::count, shape.head_size as u32)?;
    settings.fixed("attention.causal", Value::flag, true)?;
    Ok(shape)
}

/// The factors of a context that is not long, and LongRoPE's others.
fn read_factors(tensors: &mut Tensors, family: &Family, scaling: &Scaling) -> Result<(Vec<f32>, Option<LongRope>)> {
    let pairs = scaling.dimensions / 2;
    let mut read = |name: &str| if tensors.has(name) { tensors.vector(name, pairs) } else { Ok(vec![1.0; pairs]) };
    Ok(match (family.factors, scaling.method) {
        (Factors::None, _) => (vec![1.0; pairs], None),
        (Factors::Long, _) | (_, Method::LongRope) => {
            let factors = read("rope_factors_long.weight")?;
            (read("rope_factors_short.weight")?, Some(LongRope { original_context: scaling.original_context, factors }))
        }
        (Factors::ByScaling, _) => (read("rope_freqs.weight")?, None),
    })
}

/// The name of a matrix's tensor without its suffix, and all the matrices whose rows that tensor holds.
fn stem_of(tensors: &Tensors, family: &Family, shape: &Shape, matrix: Matrix) -> (String, Vec<Role>) {
    let in_layer = |name: &str| format!("blk.{}.{name}", matrix.layer);
    let of_ffn = |name: &str| in_layer(name) + if shape.experts.is_some() { "_exps" } else { "" };
    let own = match matrix.role {
        Role::Q | Role::K | Role::V if tensors.has(&in_layer("attn_qkv.weight")) => {
            return (in_layer("attn_qkv"), vec![Role::Q, Role::K, Role::V]);
        }
        Role::Gate | Role::Up if family.fused_gate => return (in_layer("ffn_up"), vec![Role::Gate, Role::Up]),
        Role::Q => in_layer("attn_q"),
        Role::K => in_layer("attn_k"),
        Role::V => in_layer("attn_v"),
        Role::Out => in_layer("attn_output"),
        Role::Gate => of_ffn("ffn_gate"),
        Role::Up => of_ffn("ffn_up"),
        Role::Down => of_ffn("ffn_down"),
        Role::Router => in_layer("ffn_gate_inp"),
        Role::Head => if family.own_head && tensors.has(HEAD) { "output" } else { "token_embd" }.into(),
    };
    (own, vec![matrix.role])
}

fn read_matrix(tensors: &mut Tensors, family: &Family, shape: &Shape, matrix: Matrix) -> Result<(Place, Projection)> {
    let (stem, roles) = stem_of(tensors, family, shape, matrix);
    let rows_of = |roles: &[Role]| roles.iter().map(|&role| shape.size_of(role).0).sum::<usize>();
    let before = roles.iter().take_while(|&&role| role != matrix.role).count();
    let (first, all) = (rows_of(&roles[..before]), rows_of(&roles));
    let ((rows, columns), copies) = (shape.size_of(matrix.role), shape.copies_of(matrix.role));
    let place = tensors.place(format!("{stem}.weight"), [columns, all, copies], first..first + rows * copies)?;

    let bias = format!("{stem}.bias");
    let has_bias = family.biases.contains(&matrix.role) && copies == 1 && tensors.has(&bias);
    let mut own_part = |wanted: bool, name: &str| {
        tensors.vector_if(wanted, name, all).map(|whole| whole.into_iter().skip(first).take(rows).collect())
    };
    let projection = Projection {
        row_scales: own_part(place.kind == WeightType::I8, &format!("{stem}.scale"))?,
        bias: own_part(has_bias, &bias)?,
        grid_error: 0.0,
    };
    Ok((place, projection))
}

/// Gives each layer its own norms, and returns those that every architecture has.
fn read_norms(tensors: &mut Tensors, family: &Family, shape: &Shape, features: &mut Features) -> Result<Vec<Vec<f32>>> {
    let mut norms = Vec::new();
    for (index, layer) in features.layers.iter_mut().enumerate() {
        let mut pair = |wanted: bool, names: [&str; 2], length: usize| {
            let [first, second] =
                names.map(|name| tensors.vector_if(wanted, &format!("blk.{index}.{name}_norm.weight"), length));
            first.and_then(|first| Ok([first, second?]))
        };
        norms.extend(pair(true, ["attn", "ffn"], shape.width)?);
        layer.head_norms = pair(family.head_norms, ["attn_q", "attn_k"], shape.head_size)?;
        layer.post_norms = pair(family.post_norms, ["post_attention", "post_ffw"], shape.width)?;
    }
    norms.push(tensors.vector("output_norm.weight", shape.width)?);
    Ok(norms)
}

impl Architecture {
    pub fn read(gguf: &Gguf, family: &Family, tokens: usize, tensors: &mut Tensors) -> Result<Self> {
        let settings = Settings::new(gguf, family.name);
        let shape = read_shape(&settings, family, tokens)?;
        let mut scaling = Scaling::read(&settings, &shape)?;
        let least = if family.partial_rope { 2 } else { shape.head_size };
        if !(least..=shape.head_size).contains(&scaling.dimensions) || !scaling.dimensions.is_multiple_of(2) {
            return Err(settings.refusal("rope.dimension_count"));
        }
        let mut features =
            Features { architecture: family.name.into(), pairing: family.pairing, ..Features::plain(&shape) };
        (family.read)(&settings, &shape, &mut scaling, &mut features)?;
        features.rope = scaling.rope(shape.rope_base, scaling.scale());
        scaling.check_yarn(&settings)?;
        settings.finish()?;

        let embedding = tensors.place(EMBEDDING.into(), [shape.width, tokens, 1], 0..tokens)?;
        let norms = read_norms(tensors, family, &shape, &mut features)?;
        let (rope_factors, matrices);
        (rope_factors, features.long_rope) = read_factors(tensors, family, &scaling)?;
        (matrices, features.projections) =
            shape.matrices().map(|matrix| read_matrix(tensors, family, &shape, matrix)).collect::<Result<_>>()?;
        tensors.finish()?;
        Ok(Self { shape, features, rope_factors, norms, embedding, matrices })
    }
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
