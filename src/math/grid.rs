//! Puts a matmul input on a power-of-two grid, so that its product with the weights is an exact integer.

use super::float::{self, power_of_two, round_to_int};
use super::vectorised;

/// Weights are multiples of 2^-this, the smallest `f16`, or are rounded to such.
pub const WEIGHT_EXPONENT: i64 = 24;

/// Bits that the norms of a weight row and an input share. Their product then stays below 2^60.
const NORM_BITS: i64 = 59;

/// A matmul input as the engine's kernel saw it.
pub enum Operand {
    /// Not rounded.
    Float(Vec<f64>),
    /// Equal blocks of codes, each with its scale.
    Blocks {
        /// One for each element.
        codes: Vec<i8>,
        /// One for each block.
        scales: Vec<f64>,
        /// For each block, what the weights' offsets are multiplied by. Empty if that is its elements' exact sum.
        sums: Vec<f64>,
        /// Whether the kernel rounds the weights' own scales and offsets to `f16`.
        half_weights: bool,
    },
    /// Codes that share one scale. They need no grid, so their products are the kernel's own integer sums.
    Row {
        /// One for each element.
        codes: Vec<i8>,
        /// The scale.
        scale: f64,
    },
}

impl Operand {
    /// One of `count` equal parts, which no block may straddle.
    pub fn part(&self, index: usize, count: usize) -> Self {
        fn cut<T: Clone>(items: &[T], index: usize, count: usize) -> Vec<T> {
            items[items.len() / count * index..][..items.len() / count].to_vec()
        }
        match *self {
            Self::Float(ref values) => Self::Float(cut(values, index, count)),
            Self::Blocks { ref codes, ref scales, ref sums, half_weights } => {
                let [scales, sums] = [scales, sums].map(|items| cut(items, index, count));
                Self::Blocks { codes: cut(codes, index, count), scales, sums, half_weights }
            }
            Self::Row { ref codes, scale } => Self::Row { codes: cut(codes, index, count), scale },
        }
    }
}

/// An [`Operand`] on its grid.
#[derive(Default)]
pub struct GridInput {
    /// The elements, in multiples of `unit`, if the operand has no codes.
    pub values: Vec<i64>,
    /// The codes, if the operand has any.
    pub codes: Vec<i8>,
    /// The scale of each block of codes, in multiples of `unit`.
    pub scales: Vec<i64>,
    /// For each block that has a sum, how far that lies above its elements', in multiples of `unit`.
    pub excess: Vec<i64>,
    /// As in [`Operand::Blocks`].
    pub half_weights: bool,
    /// The step of the grid.
    pub unit: f64,
    /// The operand's Euclidean norm. If that is not finite, the elements are all zero.
    pub norm: f64,
    /// The norm of what the grid changed.
    pub error: f64,
}

impl GridInput {
    /// Takes the finest grid that suits weight rows whose integer norms are below 2^`weight_bits`.
    pub fn new(operand: Operand, weight_bits: i64) -> Self {
        match operand {
            Operand::Float(values) => {
                let snapped = snap(&values, &vec![1.0; values.len()], weight_bits);
                Self { values: snapped.scales, scales: Vec::new(), ..snapped }
            }
            Operand::Blocks { codes, mut scales, sums, half_weights } => {
                let (blocks, mut squares) = (scales.len(), square_sums(&codes, scales.len()));
                // Each excess is one more element of the input.
                for (block, (sum, codes)) in sums.iter().zip(codes.chunks(codes.len() / blocks)).enumerate() {
                    scales.push(sum - scales[block] * code_sum(codes));
                    squares.push(1.0);
                }
                let mut snapped = snap(&scales, &squares, weight_bits);
                let excess = snapped.scales.split_off(blocks);
                Self { codes, excess, half_weights, ..snapped }
            }
            Operand::Row { codes, scale } => {
                let norm = scale.abs() * square_sums(&codes, 1)[0].sqrt();
                Self { codes, scales: vec![1], unit: scale, norm, ..Self::default() }
            }
        }
    }
}

/// The sum of some codes.
#[inline(always)]
pub(crate) fn code_sum(codes: &[i8]) -> f64 {
    codes.iter().map(|&code| i32::from(code)).sum::<i32>().into()
}

/// Calls `work` with the length of a block, as a constant where it is a usual one, so that loops over a block unroll.
#[inline(always)]
pub(crate) fn with_block<T>(length: usize, mut work: impl FnMut(usize) -> T) -> T {
    match length {
        32 => work(32),
        256 => work(256),
        _ => work(length),
    }
}

vectorised! {
    fn square_sums(codes: &[i8], blocks: usize) -> Vec<f64> {
        let mut sums = vec![0.0; blocks];
        with_block(codes.len() / blocks, #[inline(always)] |size| {
            for (sum, block) in sums.iter_mut().zip(codes.chunks_exact(size)) {
                *sum = block.iter().map(|&code| i32::from(code) * i32::from(code)).sum::<i32>().into();
            }
        });
        sums
    }
}

vectorised! {
    /// Rounds the scales of blocks whose codes have the given sums of squares.
    fn snap(scales: &[f64], squares: &[f64], weight_bits: i64) -> GridInput {
        let norm = float::sum_of(scales, squares, |scale, square| scale * scale * square).sqrt();
        let mut input = GridInput { scales: vec![0; scales.len()], norm, ..GridInput::default() };
        if norm > 0.0 && norm.is_finite() {
            let exponent = NORM_BITS - weight_bits - float::bit_length(norm);
            let (up, down) = (power_of_two(exponent), power_of_two(-exponent));
            input.unit = down;
            for ((snapped, &scale), &square) in input.scales.iter_mut().zip(scales).zip(squares) {
                *snapped = if square == 0.0 { 0 } else { round_to_int(scale * up) };
            }
            let moved = |scale: f64| scale - float::round(scale * up) * down;
            input.error = float::sum_of(scales, squares, |scale, square| moved(scale) * moved(scale) * square).sqrt();
        }
        input
    }
}
