//! The steps between products, in `f64`, each with a bound on how far the engine's `f32` result may lie from it.

use super::{Errors, Profile, share};
use crate::math::float::{self, U, largest};
use crate::math::grid::{GridInput, WEIGHT_EXPONENT};
use crate::math::vectorised;
use crate::model::{Description, RowNorms};
use std::ops::Range;

/// Replayed values. The engine's lie within `errors` of them.
pub struct Bounded {
    /// The values.
    pub values: Vec<f64>,
    /// One bound for each.
    pub errors: Vec<f64>,
}

impl Bounded {
    /// Zeros.
    pub fn zeros(length: usize) -> Self {
        Self { values: vec![0.0; length], errors: vec![0.0; length] }
    }

    /// A checkpoint: the engine's own values.
    pub fn checkpoint(bytes: &[u8]) -> Self {
        Self { values: float::widen_f32(bytes), errors: vec![0.0; bytes.len() / 4] }
    }

    /// A row of the embedding table, which the engine rounds at most once as it decodes it.
    pub fn embedding(model: &Description, row: &[u8]) -> Self {
        let mut values = Vec::new();
        let table = crate::model::WeightMatrix { kind: model.embedding_type, columns: model.shape.width, bytes: row };
        table.for_each_row(|_, weights| {
            values.extend(weights.iter().map(|&w| w as f64 * float::power_of_two(-WEIGHT_EXPONENT)))
        });
        Self { errors: values.iter().map(|value| 2.0 * U * value.abs()).collect(), values }
    }

    #[inline(always)]
    fn iter(&self) -> impl Iterator<Item = (f64, f64)> {
        self.values.iter().copied().zip(self.errors.iter().copied())
    }

    #[inline(always)]
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&mut f64, &mut f64)> {
        self.values.iter_mut().zip(&mut self.errors)
    }

    /// The share of their bounds that the engine's `f32` values use.
    #[inline(always)]
    pub(super) fn share_of(&self, committed: &[f64]) -> f64 {
        largest(self.iter().zip(committed).map(|((value, error), committed)| share((value - committed).abs(), error)))
    }
}

vectorised! {
    /// The share of their bounds that a range of values uses, where the engine kept them as `f16`.
    pub fn share_of_halves(replayed: &Bounded, range: Range<usize>, committed: &[u16]) -> f64 {
        let values = replayed.values[range.clone()].iter().zip(&replayed.errors[range]);
        largest(values.zip(committed).map(|((value, &error), &bits)| {
            let committed = float::widen_f16(bits);
            share((value - committed).abs() - float::half_ulp_f16(committed), error)
        }))
    }
}

vectorised! {
    /// The share of its bounds that a committed checkpoint uses.
    pub fn share_of_checkpoint(replayed: &Bounded, committed: &[u8]) -> f64 {
        replayed.share_of(&float::widen_f32(committed))
    }
}

vectorised! {
    /// Exact products as real numbers. `relative` is the error of the engine's sums, relative to ‖w‖·‖x‖.
    pub fn scale_products(products: &[i64], input: &GridInput, norms: &RowNorms, relative: f64) -> Bounded {
        let unit = float::power_of_two(-WEIGHT_EXPONENT - input.exponent);
        let per_norm = relative * input.norm + input.error;
        let mut result = Bounded::zeros(products.len());
        for (((value, error), &product), &norm) in result.iter_mut().zip(products).zip(&norms.codes) {
            *value = product as f64 * unit;
            *error = norms.value(norm) * per_norm;
        }
        result
    }
}

vectorised! {
    /// Adds to the residual.
    pub fn add(residual: &mut Bounded, update: &Bounded) {
        for ((value, error), (update, update_error)) in residual.iter_mut().zip(update.iter()) {
            *value += update;
            *error += update_error + 2.0 * U * value.abs();
        }
    }
}

vectorised! {
    /// The RMS norm, times its weights. The scale is rounded as the CPU rounds it: from a checkpoint that gives
    /// its very bits, where an exact one would use over half of the bound.
    pub fn rms_norm(input: &Bounded, weights: &[f32], epsilon: f32, errors: Errors) -> Bounded {
        let length = weights.len() as f64;
        let squares = float::sum_of(&input.values, &input.values, |value, _| f64::from((value * value) as f32));
        let mean_square = (squares / length) as f32 + epsilon;
        let (scale, mean_square) = (f64::from(1.0 / mean_square.sqrt()), f64::from(mean_square));
        let relative = float::sum_of(&input.values, &input.errors, |value, error| value.abs() * error) / length / mean_square + errors.norm;
        let mut result = Bounded::zeros(weights.len());
        for (((value, error), (x, x_error)), &weight) in result.iter_mut().zip(input.iter()).zip(weights) {
            let factor = scale * f64::from(weight);
            *value = x * factor;
            *error = x_error * factor.abs() + value.abs() * relative;
        }
        result
    }
}

vectorised! {
    /// Replaces `gate` with `silu(gate) · up`.
    pub fn swiglu(gate: &mut Bounded, up: &Bounded, errors: Errors) {
        for ((value, error), (up, up_error)) in gate.iter_mut().zip(up.iter()) {
            let sigmoid = 1.0 / (1.0 + float::exp(-*value));
            let silu = *value * sigmoid;
            // The slope at this point, and half the greatest curvature for what a slope misses.
            let silu_error = ((sigmoid + silu * (1.0 - sigmoid)).abs() + 0.25 * *error) * *error;
            let relative = errors.swiglu + errors.exponential * value.abs() * (1.0 - sigmoid);
            *value = silu * up;
            *error = silu_error * (up.abs() + up_error) + silu.abs() * up_error + relative * value.abs();
        }
    }
}

/// The turn of one RoPE pair.
#[derive(Clone, Copy)]
pub struct Turn {
    sin: f64,
    cos: f64,
    /// How far the engine's sine and cosine may lie from these.
    error: f64,
}

/// The turn of each RoPE pair at a position.
pub fn rope_turns(model: &Description, profile: Profile, position: usize) -> Vec<Turn> {
    let turn = |(angle, error)| {
        let (sin, cos) = libm::sincos(angle);
        Turn { sin, cos, error }
    };
    profile.rope_angles(model, position).map(turn).collect()
}

vectorised! {
    /// Rotates neighbouring pairs in a range of whole heads.
    pub fn rope(heads: &mut Bounded, range: Range<usize>, turns: &[Turn]) {
        let values = heads.values[range.clone()].as_chunks_mut::<2>().0.chunks_exact_mut(turns.len());
        for (values, errors) in values.zip(heads.errors[range].as_chunks_mut::<2>().0.chunks_exact_mut(turns.len())) {
            for ((values, errors), &Turn { sin, cos, error }) in values.iter_mut().zip(errors).zip(turns) {
                let [x, y] = *values;
                let [x_error, y_error] = [errors[0] + 4.0 * U * x.abs(), errors[1] + 4.0 * U * y.abs()];
                *values = [x * cos - y * sin, x * sin + y * cos];
                let of_turn = error * (x.abs() + y.abs());
                *errors = [x_error * cos.abs() + y_error * sin.abs() + of_turn, x_error * sin.abs() + y_error * cos.abs() + of_turn];
            }
        }
    }
}
