//! RoPE: the angles as each back end forms them, and the turn itself.

use super::{Bounded, Layout, Profile};
use crate::Result;
use crate::error::refuse;
use crate::math::float::U;
use crate::math::vectorised;
use crate::model::Description;
use crate::model::features::{Pairing, Rope};

/// The turn of one pair.
#[derive(Clone, Copy)]
pub struct Turn {
    sin: f64,
    cos: f64,
    /// How far the engine's sine and cosine may lie from these.
    error: f64,
}

/// The factor from one pair's angle to the next: the engine's `powf`, correctly rounded.
fn step(base: f32, pairs: usize) -> f32 {
    libm::pow(base.into(), (-1.0 / pairs as f32).into()) as f32
}

/// Refuses a system on which an engine would not get the angles that a verifier does.
pub fn check_system_rope(model: &Description) -> Result<()> {
    let pairs = model.rope_factors.len();
    let mut bases = (0..model.shape.layers).filter_map(|layer| model.features.rope_of(layer)).map(|rope| rope.base);
    match bases.find(|&base| base.powf(-1.0 / pairs as f32) != step(base, pairs)) {
        Some(base) => refuse!("this system's `powf`, which rounds the RoPE step of base {base} the other way"),
        None => Ok(()),
    }
}

/// The CPU's angle of a pair after scaling, and its error. Exact angles would differ from the engine's by far more
/// than anything else does, so this rounds where that does.
fn scaled(rope: &Rope, pair: usize, angle: f32) -> (f64, f64) {
    let slowed = rope.scale * angle;
    let kept =
        rope.ramp.map_or(0.0, |[low, high]| 1.0 - ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0));
    let blend = f64::from(slowed) * f64::from(1.0 - kept) + f64::from(angle) * f64::from(kept);
    // Compilers fuse either product of a blend with the sum, or neither.
    (blend, if kept == 0.0 || kept == 1.0 { 0.0 } else { 4.0 * U * blend })
}

/// CUDA's fast power is 2^(pair · log2(step)), with a logarithm that is good to 4 u. Its fast sine first turns the
/// angle into revolutions, in `f32`.
fn approximated(position: usize, step: f32, pair: usize, factor: f32) -> (f64, f64) {
    let (pair, logarithm) = (pair as f64, libm::log2(step.into()).abs());
    let angle = position as f64 * libm::pow(step.into(), pair) / f64::from(factor);
    (angle, (angle.abs() * (pair * (3.0 + 4.0 * logarithm) + 12.0) + 12.0) * U)
}

/// The turn of each pair at a position. A layer without RoPE has none.
pub fn turns(model: &Description, layout: &Layout, layer: usize, position: usize) -> Vec<Turn> {
    let Some(rope) = model.features.rope_of(layer) else { return Vec::new() };
    let long = model.features.long_rope.as_ref().filter(|_| layout.setup.long_rope);
    let factors = long.map_or(&model.rope_factors, |long| &long.factors);
    let (step, magnitude) = (step(rope.base, factors.len()), f64::from(rope.magnitude));
    // YaRN's magnitude comes from logarithms in `f32`; any other is the file's own, and costs one rounding.
    let of_magnitude = U * if rope.ramp.is_some() { 12.0 } else { 2.0 * f64::from(magnitude != 1.0) };

    let recurrence = std::iter::successors(Some(position as f32), |angle| Some(angle * step));
    let turn = |(pair, (angle, &factor)): (usize, (f32, &f32))| {
        let (angle, error) = match layout.profile {
            Profile::GgmlCpu => scaled(&rope, pair, angle / factor),
            Profile::GgmlCuda => approximated(position, step, pair, factor),
        };
        let (sin, cos) = libm::sincos(angle);
        Turn { sin: sin * magnitude, cos: cos * magnitude, error: (error + of_magnitude) * magnitude }
    };
    recurrence.zip(factors).enumerate().map(turn).collect()
}

vectorised! {
    /// Turns the pairs of one head.
    pub fn turn(head: &mut Bounded, pairing: Pairing, turns: &[Turn]) {
        for (index, &Turn { sin, cos, error }) in turns.iter().enumerate() {
            let [first, second] = pairing.pair(index, turns.len());
            let [x, y] = [head.values[first], head.values[second]];
            let [x_error, y_error] = [head.errors[first] + 4.0 * U * x.abs(), head.errors[second] + 4.0 * U * y.abs()];
            let of_turn = error * (x.abs() + y.abs());
            (head.values[first], head.values[second]) = (x * cos - y * sin, x * sin + y * cos);
            head.errors[first] = x_error * cos.abs() + y_error * sin.abs() + of_turn;
            head.errors[second] = x_error * sin.abs() + y_error * cos.abs() + of_turn;
        }
    }
}
