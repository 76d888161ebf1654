//! The steps between products, in `f64`, each with a bound on how far the engine's `f32` result may lie from it.

use super::{Errors, share};
use crate::math::float::{self, U, largest};
use crate::math::vectorised;
use crate::model::{Description, WeightMatrix};
use std::ops::Range;

/// The elements that pass through several steps together, so that they stay in the nearest cache.
pub(super) const RUN: usize = 512;

/// Replayed values. The engine's lie within `errors` of them.
pub struct Bounded {
    /// The values.
    pub values: Vec<f64>,
    /// One bound for each.
    pub errors: Vec<f64>,
}

impl FromIterator<Self> for Bounded {
    fn from_iter<T: IntoIterator<Item = Self>>(parts: T) -> Self {
        let joined = parts.into_iter().reduce(|mut whole, part| {
            whole.values.extend(part.values);
            whole.errors.extend(part.errors);
            whole
        });
        joined.unwrap_or(Self::zeros(0))
    }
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
        let values = WeightMatrix { kind: model.embedding_type, columns: model.shape.width, bytes: row }.values(0);
        let mut row = Self { errors: values.iter().map(|value| 2.0 * U * value.abs()).collect(), values };
        if let Some(factor) = model.features.embedding_scale {
            scale(&mut row, factor.into(), 0.0);
        }
        row
    }

    pub(super) fn resize(&mut self, length: usize) {
        self.values.resize(length, 0.0);
        self.errors.resize(length, 0.0);
    }

    pub(super) fn part(&self, range: Range<usize>) -> Self {
        Self { values: self.values[range.clone()].into(), errors: self.errors[range].into() }
    }

    /// The value and error for one that the engine takes from a range. As for one rounding, the error is twice the worst.
    #[inline(always)]
    pub(super) fn between([low, high]: [f64; 2]) -> (f64, f64) {
        (0.5 * (low + high), high - low)
    }

    /// The largest magnitude in a block, and the error of that as a quantiser divides by it.
    #[inline(always)]
    pub(super) fn peak(values: &[f64], errors: &[f64], quantiser: f64) -> (f64, f64) {
        let peak = largest(values.iter().copied());
        // The peak can fall by no more than the error of its own element, and that element's rise is in here too.
        let highest = largest(values.iter().zip(errors).map(|(value, error)| value.abs() + error));
        (peak, highest - peak + quantiser * peak)
    }

    #[inline(always)]
    pub(super) fn iter(&self) -> impl Iterator<Item = (f64, f64)> {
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
    /// The share of its bounds that a committed checkpoint uses.
    pub fn share_of_checkpoint(replayed: &Bounded, committed: &[u8]) -> f64 {
        replayed.share_of(&float::widen_f32(committed))
    }
}

vectorised! {
    /// Multiplies by a factor that has an error of its own.
    pub fn scale(values: &mut Bounded, factor: f64, factor_error: f64) {
        for (value, error) in values.iter_mut() {
            *error = *error * (factor.abs() + factor_error) + value.abs() * (factor_error + 2.0 * U * factor.abs());
            *value *= factor;
        }
    }
}

vectorised! {
    /// Replaces each x with `cap·tanh(x/cap)`.
    pub fn soft_cap(values: &mut Bounded, cap: f64) {
        for (value, error) in values.iter_mut() {
            let (squashed, moved) = (float::tanh(*value / cap), *error + 4.0 * U * value.abs());
            *value = cap * squashed;
            // The slope at this point, and half the greatest curvature for what a slope misses.
            *error = (1.0 - squashed * squashed + 0.4 * moved / cap) * moved + 10.0 * U * value.abs();
        }
    }
}

/// Adds to the residual.
pub fn add(residual: &mut Bounded, update: &Bounded) {
    add_at(residual, 0, update);
}

vectorised! {
    /// Adds to the residual from `start` on.
    pub(super) fn add_at(residual: &mut Bounded, start: usize, update: &Bounded) {
        let rest = residual.values[start..].iter_mut().zip(&mut residual.errors[start..]);
        for ((value, error), (update, update_error)) in rest.zip(update.iter()) {
            *value += update;
            *error += update_error + 2.0 * U * value.abs();
        }
    }
}

/// The RMS norm, times its weights.
pub fn rms_norm(input: &Bounded, weights: &[f32], epsilon: f32, errors: Errors) -> Bounded {
    let mut output = Bounded::zeros(0);
    read_normed(&normed(input, weights, epsilon, errors), 0..weights.len(), &mut output);
    output
}

/// An RMS norm whose elements are worked out as they are read.
#[derive(Clone, Copy)]
pub(super) struct Normed<'a> {
    input: &'a Bounded,
    weights: &'a [f32],
    scale: f64,
    /// The relative error of the scale, and of applying it.
    relative: f64,
}

pub(super) fn normed<'a>(input: &'a Bounded, weights: &'a [f32], epsilon: f32, errors: Errors) -> Normed<'a> {
    let [squares, moved] = norm_sums(input).map(|sum| sum / weights.len() as f64);
    // The scale is rounded as the CPU rounds it: from a checkpoint that gives its very bits, where an exact one would
    // use over half of the bound.
    let mean_square = squares as f32 + epsilon;
    let (scale, relative) = (f64::from(1.0 / mean_square.sqrt()), moved / f64::from(mean_square) + errors.norm);
    Normed { input, weights, scale, relative }
}

vectorised! {
    fn norm_sums(input: &Bounded) -> [f64; 2] {
        let mut sums = [0.0; 2];
        for (values, errors) in input.values.chunks(4 * RUN).zip(input.errors.chunks(4 * RUN)) {
            sums[1] += float::sum_of(values, errors, |value, error| value.abs() * error);
            sums[0] += float::sum_of(values, values, |value, _| f64::from((value * value) as f32));
        }
        sums
    }
}

vectorised! {
    /// Sets `output` to some of the elements.
    pub(super) fn read_normed(normed: &Normed, range: Range<usize>, output: &mut Bounded) {
        let &Normed { input, weights, scale, relative } = normed;
        let (values, errors) = (&input.values[range.clone()], &input.errors[range.clone()]);
        output.resize(range.len());
        for (((value, error), (x, x_error)), &weight) in output.iter_mut().zip(values.iter().zip(errors)).zip(&weights[range]) {
            let factor = scale * f64::from(weight);
            *value = x * factor;
            *error = x_error * factor.abs() + value.abs() * relative;
        }
    }
}

vectorised! {
    /// Replaces `gate` with `silu(gate) · up`.
    pub fn swiglu(gate: &mut Bounded, up: &Bounded, errors: Errors) {
        let mut sigmoids = [0.0; RUN];
        let runs = gate.values.chunks_mut(RUN).zip(gate.errors.chunks_mut(RUN));
        for ((values, own_errors), (ups, up_errors)) in runs.zip(up.values.chunks(RUN).zip(up.errors.chunks(RUN))) {
            // In one loop with the rest, the chain of dependent steps would be too long for a CPU to overlap.
            for (sigmoid, &value) in sigmoids.iter_mut().zip(&*values) {
                *sigmoid = float::sigmoid(value);
            }
            for (((value, error), (up, up_error)), sigmoid) in values.iter_mut().zip(own_errors).zip(ups.iter().zip(up_errors)).zip(&sigmoids) {
                let silu = *value * sigmoid;
                // The slope at this point, and half the greatest curvature for what a slope misses.
                let silu_error = ((sigmoid + silu * (1.0 - sigmoid)).abs() + 0.25 * *error) * *error;
                let relative = errors.swiglu + errors.exponential * value.abs() * (1.0 - sigmoid);
                *value = silu * up;
                *error = silu_error * (up.abs() + up_error) + silu.abs() * up_error + relative * value.abs();
            }
        }
    }
}

/// The lowest and highest that ggml's GELU can be at a point. Within ±10 it rounds to `f16`, applies the tanh formula
/// in `f32`, and rounds again.
#[inline(always)]
fn tabled_gelu(x: f64) -> [f64; 2] {
    let entry = float::round_to_f16(x);
    let argument = 0.797_884_560_802_865_4 * entry * (1.0 + 0.044_715 * entry * entry);
    let exact = entry / (1.0 + float::exp(-2.0 * argument));
    let slack = 4.0 * U * entry.abs();
    let tabled = [float::round_to_f16(exact - slack), float::round_to_f16(exact + slack)];
    if x.abs() < 10.0 { tabled } else { [float::larger(x, 0.0); 2] }
}

vectorised! {
    /// Replaces `gate` with `gelu(gate) · up`. The table is mirrored, so only a gate near a tie between two entries is in doubt.
    pub fn geglu(gate: &mut Bounded, up: &Bounded) {
        for ((value, error), (up, up_error)) in gate.iter_mut().zip(up.iter()) {
            let [first, last] = [tabled_gelu(*value - *error), tabled_gelu(*value + *error)];
            // Around its one minimum the function dips below both ends.
            let dip = if (*value + 0.7525).abs() < *error + 0.001 { *error * *error + float::half_ulp_f16(0.17) * 2.0 } else { 0.0 };
            let (gelu, gelu_error) = Bounded::between([-float::larger(-first[0], -last[0]) - dip, float::larger(first[1], last[1])]);
            *value = gelu * up;
            *error = gelu_error * (up.abs() + up_error) + gelu.abs() * up_error + 2.0 * U * value.abs();
        }
    }
}
