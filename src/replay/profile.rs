//! What an engine back end does with its numbers, and so what a replay mirrors or tolerates.

use super::{Cache, Rounding};
use crate::error::refuse;
use crate::math::float::U;
use crate::model::Description;
use crate::model::features::Rope;
use crate::model::quant::WeightType;
use crate::{Error, Result};

/// The closed list of numerics profiles, strictest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// ggml's CPU back end, and engines that compute as it does: sums in `f32`, RoPE angles by an `f32` recurrence.
    GgmlCpu,
    /// ggml's CUDA back end, with any of the layers left to the CPU: fast approximate functions, attention sums in
    /// `f16`, and a choice of matmul kernels that each record names.
    GgmlCuda,
}

/// The relative errors of the steps between products.
#[derive(Clone, Copy)]
pub struct Errors {
    /// Of the RMS norm with its weights.
    pub norm: f64,
    /// Of SwiGLU, apart from what `exponential` adds.
    pub swiglu: f64,
    /// Of e^x, for each unit of |x|.
    pub exponential: f64,
    /// Of a block's scale, and of a value divided by it.
    pub quantiser: f64,
}

impl std::str::FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let Some(profile) = Self::ALL.into_iter().find(|profile| profile.name() == name) else {
            refuse!("the numerics profile {name:?}; there are {}", Self::ALL.map(Self::name).join(" and "));
        };
        Ok(profile)
    }
}

impl Profile {
    /// All of them, in the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::GgmlCpu, Self::GgmlCuda];

    /// Its name in receipts.
    pub fn name(self) -> &'static str {
        match self {
            Self::GgmlCpu => "ggml-cpu",
            Self::GgmlCuda => "ggml-cuda",
        }
    }

    /// Layers in a segment.
    pub fn segment_layers(self) -> usize {
        4
    }

    /// How its kernels for weights of this type round their inputs. The CPU's way comes first.
    pub fn roundings(self, weights: WeightType) -> &'static [Rounding] {
        use Rounding::*;
        let all: &[_] = match weights {
            WeightType::F32 | WeightType::F16 => &[Float],
            WeightType::BF16 => &[Brain],
            WeightType::I8 => &[Row],
            WeightType::IQ4_NL | WeightType::MXFP4 => &[Q8_0],
            WeightType::Q4_1 | WeightType::Q5_1 => &[Summed],
            WeightType::Q2_K | WeightType::Q3_K | WeightType::IQ4_XS => &[Q8K],
            WeightType::Q8_0 => &[Q8_0, Single],
            WeightType::Q4_0 => &[Q8_0, Summed],
            WeightType::Q5_0 => &[Q8_0, Single, Summed],
            WeightType::Q4_K | WeightType::Q5_K => &[Q8K, Q8_0, Summed, Tiled],
            WeightType::Q6_K => &[Q8K, Q8_0, Single],
        };
        if self == Self::GgmlCpu { &all[..1] } else { all }
    }

    /// Refuses a model or a cache whose arithmetic this profile does not cover.
    pub fn admit(self, model: &Description, cache: Cache) -> Result<()> {
        if self == Self::GgmlCpu {
            return Ok(());
        }
        let (features, mut kinds) = (&model.features, model.matrices.iter().map(|matrix| matrix.kind));
        let unmodelled = [
            (features.architecture != "llama", format!("the architecture {:?}", features.architecture)),
            (model.shape.experts.is_some(), "a mixture of experts".into()),
            (
                features.rope != Rope::plain(model.shape.rope_base) || features.long_rope.is_some(),
                "RoPE scaling".into(),
            ),
            (features.projections.iter().any(|projection| !projection.bias.is_empty()), "biases".into()),
            (cache != Cache::default(), format!("a KV cache of type {cache}")),
        ];
        if let Some((_, feature)) = unmodelled.into_iter().find(|&(is_used, _)| is_used) {
            refuse!("{feature} on CUDA");
        }
        match kinds.find(|&kind| self.roundings(kind).len() == 1) {
            Some(WeightType::F16) => refuse!("F16 matrices on CUDA, whose kernels add them up in half precision"),
            Some(kind) => refuse!("{kind:?} matrices on CUDA"),
            None => Ok(()),
        }
    }

    /// The error of a product of this length, relative to ‖w‖·‖x‖.
    pub fn product_error(self, rounding: Rounding, length: usize) -> f64 {
        // The most terms that one accumulator takes: one for each vector of 8 floats, and one or two for each 32 codes.
        sum_error(match (self, rounding) {
            (_, Rounding::Float | Rounding::Brain) => length / 8,
            (Self::GgmlCpu, _) => length / 32,
            (Self::GgmlCuda, _) => length / 16,
        })
    }

    /// CUDA documents 2 ulp, or 4 u, for its fast division and reciprocal root, and 2 + 1.173·|x| ulp for its e^x.
    pub fn errors(self) -> Errors {
        match self {
            Self::GgmlCpu => Errors { norm: 8.0 * U, swiglu: 8.0 * U, exponential: 0.0, quantiser: 4.0 * U },
            Self::GgmlCuda => Errors { norm: 25.0 * U, swiglu: 12.0 * U, exponential: 3.0 * U, quantiser: 10.0 * U },
        }
    }
}

/// The error of adding `terms` products in `f32`, relative to a bound on every partial sum. Each addition errs by at
/// most u times its partial sum, with a standard deviation near 0.4 u, so the second term is five deviations of
/// their random walk even if all partial sums reach the bound. The first covers forming and combining the terms.
pub(super) fn sum_error(terms: usize) -> f64 {
    (8.0 + 2.0 * (terms as f64).sqrt()) * U
}
