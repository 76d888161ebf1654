//! The one form that all quantised types share: weight = scale · code − offset.

use crate::math::reals::split_half;
use crate::math::vector::Vector;

/// Weights that share a scale and an offset, in every type.
pub const GROUP: usize = 16;

/// Two groups: the smallest block of weights or of an input.
pub const RUN: usize = 32;

/// Weights in a [`Strip`].
pub const STRIP: usize = 256;

/// One large block or eight small ones, in registers. A vector has a word for each group, or a lane for each run.
pub struct Strip<V> {
    /// Unsigned, and in the order of the weights.
    pub codes: [V; 4],
    pub scales: Factors<V>,
    pub offsets: Offsets<V>,
}

/// What is taken off the weights of each group.
#[derive(Clone, Copy)]
pub enum Offsets<V> {
    /// The scale, times the code that stands for zero.
    Zero(i16),
    /// Numbers of their own.
    Own(Factors<V>),
}

/// A number for each group, in units of 2^-24. As a short mantissa and a shift, it needs only 32-bit multiplications.
#[derive(Clone, Copy)]
pub struct Factors<V> {
    /// A word for each group. If a run's groups share theirs, only its low word counts.
    mantissas: V,
    is_shared: bool,
    /// A lane for each run.
    shifts: V,
}

impl<V: Vector> Factors<V> {
    /// An `f16` for each run.
    #[inline(always)]
    pub fn halves(halves: [u16; 8]) -> Self {
        let [mantissas, shifts] = V::split_halves(halves);
        Self { mantissas, is_shared: true, shifts }
    }

    /// One `f16`, times a multiplier for each run.
    #[inline(always)]
    pub fn for_runs(half: u16, multipliers: V) -> Self {
        Self { is_shared: true, ..Self::for_groups(half, multipliers) }
    }

    /// One `f16`, times a multiplier for each group.
    #[inline(always)]
    pub fn for_groups(half: u16, multipliers: V) -> Self {
        let (mantissa, shift) = split_half(half);
        Self { mantissas: multipliers.times(mantissa), is_shared: false, shifts: V::splat(shift) }
    }

    /// Whether the two groups of each run have the same. A type's scales and offsets agree in this.
    #[inline(always)]
    pub fn is_shared(self) -> bool {
        self.is_shared
    }

    /// The negatives of factors that are halves.
    #[inline(always)]
    pub fn negated(self) -> Self {
        Self { mantissas: self.mantissas.times(-1), ..self }
    }

    /// For each run, the sum over its groups of the factor times the word.
    #[inline(always)]
    pub fn weigh(self, words: V) -> V {
        let sums = if self.is_shared {
            self.mantissas.mul_low(words.add_words(words.high()))
        } else {
            self.mantissas.mul_low(words).add(self.mantissas.high().mul_low(words.high()))
        };
        sums.shl(self.shifts)
    }

    /// `multiplier` times the factors of each run's first group, and of its second.
    #[inline(always)]
    pub fn multiples(self, multiplier: i16) -> [V; 2] {
        let (second, by) = (if self.is_shared { self.mantissas } else { self.mantissas.high() }, multiplier.into());
        [self.mantissas.mul_low(V::splat(by)).shl(self.shifts), second.mul_low(V::splat(by)).shl(self.shifts)]
    }
}

impl<V: Vector> Strip<V> {
    /// Rounds each scale and offset to the eleven bits of an `f16`, ties to even.
    #[inline(always)]
    pub fn rounded_to_halves(mut self) -> Self {
        self.scales.mantissas = self.scales.mantissas.round_words();
        if let Offsets::Own(offsets) = &mut self.offsets {
            offsets.mantissas = offsets.mantissas.round_words();
        }
        self
    }

    /// The offsets of each run's first group, and of its second.
    #[inline(always)]
    pub fn whole_offsets(&self) -> [V; 2] {
        match self.offsets {
            Offsets::Zero(code) => self.scales.multiples(code),
            Offsets::Own(offsets) => offsets.multiples(1),
        }
    }
}
