//! The types of a KV cache: what their rows mean, whether one is a valid rounding, and what their kernels make of Q.

use super::rounding::{Input, check_whole};
use super::{Bounded, Rounding, share};
use crate::error::refuse;
use crate::math::float::{self, U, largest};
use crate::math::grid::Operand;
use crate::math::vectorised;
use crate::model::Shape;
use crate::{Error, Result};
use std::fmt;
use zerocopy::{IntoBytes, transmute_ref};

/// How K or V is stored, finest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
pub enum CacheType {
    F32,
    #[default]
    F16,
    BF16,
    Q8_0,
    Q4_0,
}

/// The types of K and of V.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "K and V")]
pub struct Cache {
    pub keys: CacheType,
    pub values: CacheType,
}

impl std::str::FromStr for CacheType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let Some(kind) = Self::ALL.into_iter().find(|kind| kind.name() == name) else {
            refuse!("a KV cache of type {name:?}; there are {}", Self::ALL.map(Self::name).join(", "));
        };
        Ok(kind)
    }
}

impl std::str::FromStr for Cache {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (keys, values) = name.split_once('/').unwrap_or((name, name));
        Ok(Self { keys: keys.parse()?, values: values.parse()? })
    }
}

impl fmt::Display for Cache {
    /// Its name in receipts: one type, or K's and V's with a slash between.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.keys.name(), self.values.name()) {
            (keys, values) if keys == values => formatter.write_str(keys),
            (keys, values) => write!(formatter, "{keys}/{values}"),
        }
    }
}

impl Cache {
    /// The coarser of its types.
    pub fn coarsest(self) -> CacheType {
        self.keys.max(self.values)
    }

    /// Refuses a model whose heads are not whole blocks.
    pub fn admit(self, shape: &Shape) -> Result<()> {
        if self.coarsest().has_codes() && !shape.head_size.is_multiple_of(32) {
            refuse!("a KV cache of type {self} for heads of size {}", shape.head_size);
        }
        Ok(())
    }

    /// The 16-bit words of K, and of K and V together, in a row of one head.
    pub fn row_words(self, size: usize) -> (usize, usize) {
        (self.keys.words(size), self.keys.words(size) + self.values.words(size))
    }

    /// The lengths of the Hadamard transforms that spread outliers before K and V are given codes. 1 changes nothing.
    pub fn rotations(self, size: usize) -> [usize; 2] {
        let length = |kind: CacheType, length| if kind.has_codes() && size.is_multiple_of(64) { length } else { 1 };
        [length(self.keys, 1 << size.trailing_zeros()), length(self.values, 64)]
    }
}

impl CacheType {
    /// All of them, in the order of their discriminants.
    pub const ALL: [Self; 5] = [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0];

    /// llama.cpp's name for it.
    pub fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "q8_0", "q4_0"][self as usize]
    }

    /// Whether it has blocks of 32 codes, each after its `f16` scale.
    pub fn has_codes(self) -> bool {
        self >= Self::Q8_0
    }

    /// The 16-bit words that some elements take.
    pub fn words(self, size: usize) -> usize {
        match self {
            Self::F32 => 2 * size,
            Self::F16 | Self::BF16 => size,
            Self::Q8_0 => size / 32 * 17,
            Self::Q4_0 => size / 32 * 9,
        }
    }

    /// The codes of a block.
    #[inline(always)]
    fn codes(self, block: &[u16]) -> [i8; 32] {
        let bytes = block[1..].as_bytes();
        match self {
            Self::Q4_0 => std::array::from_fn(|i| (bytes[i % 16] >> (i / 16 * 4) & 15) as i8 - 8),
            _ => *transmute_ref!(&bytes.as_chunks::<32>().0[0]),
        }
    }

    /// The elements that some words stand for.
    #[inline(always)]
    pub fn widen(self, words: &[u16], values: &mut [f64]) {
        match self {
            Self::F16 => values.iter_mut().zip(words).for_each(|(value, &bits)| *value = float::widen_f16(bits)),
            Self::BF16 => values.iter_mut().zip(words).for_each(|(value, &bits)| *value = float::widen_bf16(bits)),
            Self::F32 => {
                for (value, &bytes) in values.iter_mut().zip(words.as_bytes().as_chunks().0) {
                    *value = f32::from_le_bytes(bytes).into();
                }
            }
            Self::Q8_0 | Self::Q4_0 => {
                for (values, block) in values.as_chunks_mut::<32>().0.iter_mut().zip(words.chunks(self.words(32))) {
                    *values = self.codes(block).map(|code| float::widen_f16(block[0]) * f64::from(code));
                }
            }
        }
    }

    /// The share of their bounds that one head's stored elements use.
    pub fn share_of(self, replayed: &Bounded, words: &[u16], quantiser: f64) -> f64 {
        let blocks = words.chunks(self.words(32));
        match self {
            Self::F32 | Self::F16 | Self::BF16 => share_of_floats(self, replayed, words),
            Self::Q8_0 => {
                let codes = blocks.clone().flat_map(|block| self.codes(block)).collect();
                let scales = blocks.map(|block| float::widen_f16(block[0])).collect();
                let operand = Operand::Blocks { codes, scales, sums: Vec::new(), half_weights: false };
                check_whole(&Input { rounding: Rounding::Q8_0, operand, share: 0.0 }, 0, replayed, quantiser)
            }
            Self::Q4_0 => largest(blocks.enumerate().map(|(index, block)| {
                let own = replayed.part(32 * index..32 * (index + 1));
                share_of_nibbles(&own, float::widen_f16(block[0]), self.codes(block), quantiser)
            })),
        }
    }

    /// Rounds Q as a kernel does that multiplies it by keys of this type. Where the engine's rounding could fall
    /// either way, an element lies midway and its error is the whole gap.
    pub fn round_queries(self, queries: &mut Bounded, quantiser: f64) {
        match self {
            Self::F32 | Self::F16 => {}
            Self::BF16 => {
                for (value, error) in queries.iter_mut() {
                    (*value, *error) = Bounded::between([-*error, *error].map(|by| float::round_to_bf16(*value + by)));
                }
            }
            Self::Q8_0 | Self::Q4_0 => {
                for (values, errors) in queries.values.chunks_mut(32).zip(queries.errors.chunks_mut(32)) {
                    round_to_codes(values, errors, quantiser);
                }
            }
        }
    }
}

vectorised! {
    fn share_of_floats(kind: CacheType, replayed: &Bounded, words: &[u16]) -> f64 {
        let mut stored = vec![0.0; replayed.values.len()];
        kind.widen(words, &mut stored);
        largest(replayed.iter().zip(stored).map(|((value, error), stored)| {
            let slack = match kind {
                CacheType::F16 => float::half_ulp_f16(stored),
                CacheType::BF16 => float::half_ulp_bf16(stored),
                _ => 0.0,
            };
            share((value - stored).abs() - slack, error)
        }))
    }
}

/// A Q4_0 block gives its largest element the code −8, whatever its sign. Nothing has a code above 7.
fn share_of_nibbles(replayed: &Bounded, scale: f64, codes: [i8; 32], quantiser: f64) -> f64 {
    let (peak, peak_error) = Bounded::peak(&replayed.values, &replayed.errors, quantiser);
    let of_scale = share((scale.abs() - peak / 8.0).abs() - float::half_ulp_f16(scale), peak_error / 8.0);
    if scale == 0.0 {
        return of_scale;
    }
    let (step, elements) = ((peak / 8.0).copysign(scale), || replayed.iter().zip(codes));
    let of_codes = elements().map(|((value, error), code)| {
        let beyond = value * step.signum() - f64::from(code) * step.abs();
        let distance = if code == 7 { -beyond } else { beyond.abs() };
        share(distance - 0.5 * step.abs(), error + peak_error + 4.0 * U * peak)
    });
    let reach = largest(elements().filter(|&(_, code)| code == -8).map(|((value, _), _)| value));
    let of_sign = share(peak - reach, 2.0 * largest(replayed.errors.iter().copied()));
    largest(of_codes.chain([of_scale, of_sign]))
}

/// One block of 8-bit codes with an `f16` scale.
fn round_to_codes(values: &mut [f64], errors: &mut [f64], quantiser: f64) {
    let (peak, peak_error) = Bounded::peak(values, errors, quantiser);
    let scales = [(peak - peak_error).max(0.0), peak + peak_error].map(|peak| float::round_to_f16(peak / 127.0));
    let divisor = peak.max(f64::MIN_POSITIVE);
    for (value, error) in values.iter_mut().zip(errors) {
        let (size, slack) = (value.abs() / divisor, (*error + value.abs() / divisor * peak_error) / divisor);
        let [low, high] = [size - slack, size + slack].map(|size| float::round(127.0 * size.clamp(-1.0, 1.0)));
        let (middle, gap) = Bounded::between([low * scales[usize::from(low < 0.0)], high * scales[1]]);
        (*value, *error) = (middle * value.signum(), gap);
    }
}

/// The orthonormal Hadamard transform of each run of `length` elements. It is its own inverse.
#[inline(always)]
pub fn hadamard(values: &mut [f64], length: usize) {
    for half in (0..length.ilog2()).map(|level| 1 << level) {
        for run in values.chunks_exact_mut(2 * half) {
            let (first, second) = run.split_at_mut(half);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    if length > 1 {
        let scale = 1.0 / (length as f64).sqrt();
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Transforms replayed values, whose errors are independent and so add in squares.
pub fn rotate(head: &mut Bounded, length: usize) {
    if length == 1 {
        return;
    }
    for (values, errors) in head.values.chunks_mut(length).zip(head.errors.chunks_mut(length)) {
        let mean_size = |items: &[f64]| (float::dot(items, items) / length as f64).sqrt();
        errors.fill(2.0 * mean_size(errors) + super::profile::sum_error(length) * mean_size(values));
        hadamard(values, length);
    }
}
