//! What an engine back end does with its numbers, and so what a replay mirrors or tolerates.

use crate::math::float::U;
use crate::model::Shape;
use crate::model::quant::WeightType;

/// The closed list of numerics profiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// ggml's CPU back end with an F16 cache: sums in `f32`, RoPE angles by an `f32` recurrence.
    GgmlCpu,
}

/// What a kernel makes of its input before it multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Nothing.
    Float,
    /// 8-bit codes in blocks of 32, with an `f16` scale.
    Q8_0,
    /// 8-bit codes in blocks of 256, with an `f32` scale.
    Q8K,
}

impl Profile {
    /// Its name in receipts.
    pub fn name(self) -> &'static str {
        "ggml-cpu"
    }

    /// Layers in a segment.
    pub fn segment_layers(self) -> usize {
        4
    }

    /// How inputs to weights of this type are rounded.
    pub fn rounding(self, weights: WeightType) -> Rounding {
        match weights {
            WeightType::F16 => Rounding::Float,
            WeightType::Q4_0 | WeightType::Q5_0 | WeightType::Q8_0 => Rounding::Q8_0,
            WeightType::Q4_K | WeightType::Q5_K | WeightType::Q6_K => Rounding::Q8K,
        }
    }

    /// The error of a product of this length, relative to ‖w‖·‖x‖.
    pub fn product_error(self, rounding: Rounding, length: usize) -> f64 {
        // One accumulator takes at most a term for each 32 codes, or for each vector of 8 floats.
        sum_error(if rounding == Rounding::Float { length / 8 } else { length / 32 })
    }
}

/// The error of adding `terms` products in `f32`, relative to a bound on every partial sum. Each addition errs by at
/// most u times its partial sum, with a standard deviation near 0.4 u, so the second term is five deviations of
/// their random walk even if all partial sums reach the bound. The first covers forming and combining the terms.
pub(super) fn sum_error(terms: usize) -> f64 {
    (8.0 + 2.0 * (terms as f64).sqrt()) * U
}

/// The factor from one RoPE pair's angle to the next: the engine's `powf`, correctly rounded.
pub fn rope_step(shape: &Shape) -> f32 {
    libm::pow(shape.rope_base.into(), (-2.0 / shape.head_size as f32).into()) as f32
}
