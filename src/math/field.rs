//! The field of integers modulo 2^61 − 1, in which Freivalds' check runs.

use super::vector::{Kernel, Vector, dispatch};
use super::vectorised;
#[cfg(target_arch = "x86_64")]
use super::{Isa, avx2, avx512};

/// The modulus.
pub const P: u64 = (1 << 61) - 1;

/// An exact product lies strictly within ± this, so no two of them are congruent.
pub const PRODUCT_LIMIT: u64 = 1 << 60;

/// `value` modulo [`P`].
#[inline(always)]
pub fn reduce(value: u128) -> u64 {
    let folded = (value as u64 & P) + ((value >> 61) as u64 & P) + (value >> 122) as u64;
    let folded = (folded & P) + (folded >> 61);
    if folded >= P { folded - P } else { folded }
}

/// The residue of a value within ±[`P`].
#[inline(always)]
pub fn lift(value: i64) -> u64 {
    (value as u64).wrapping_add((value >> 63) as u64 & P) & P
}

/// `Σ elements[i] · values[i]` modulo [`P`], for reduced elements and values within ±[`P`].
pub fn dot(elements: &[u64], values: &[i64]) -> u64 {
    assert_eq!(elements.len(), values.len());
    #[cfg(target_arch = "x86_64")]
    match Isa::current() {
        // SAFETY: `current` names only what the CPU has.
        Isa::Avx512 => return unsafe { avx512::field_dot(elements, values) },
        // SAFETY: as above.
        Isa::Avx2 => return unsafe { avx2::field_dot(elements, values) },
        Isa::Portable => {}
    }
    dot_scalar(elements, values)
}

/// [`dot`] on the 64-bit multiplier. Vectors of two lanes would need ten operations for each term.
pub(super) fn dot_scalar(elements: &[u64], values: &[i64]) -> u64 {
    // 64 terms below 2^122 fit in 128 bits.
    let partial_sums = elements.chunks(64).zip(values.chunks(64)).map(|(elements, values)| {
        reduce(elements.iter().zip(values).map(|(&e, &v)| u128::from(e) * u128::from(lift(v))).sum())
    });
    reduce(partial_sums.map(u128::from).sum())
}

vectorised! {
    /// Whether every value is strictly within ±[`PRODUCT_LIMIT`].
    pub fn in_range(values: &[i64]) -> bool {
        values.iter().fold(0, |all, value| all | value.unsigned_abs()) < PRODUCT_LIMIT
    }
}

vectorised! {
    /// For each value within ±[`P`], a number that is congruent to `element` times it, in two limbs of 31 bits.
    pub fn multiples(element: u64, values: &[i64], limbs: &mut [[i32; 2]]) {
        let split = |number: u64| (number & 0xffff_ffff, number >> 32);
        let (a_low, a_high) = split(element);
        for (limbs, &value) in limbs.iter_mut().zip(values) {
            let (b_low, b_high) = split(P.wrapping_add_signed(value));
            let (low, middle, high) = (a_low * b_low, a_low * b_high + a_high * b_low, a_high * b_high);
            // What reaches bit 61 comes back in at bit 0.
            let sum = (low & P) + (low >> 61) + (middle << 32 & P) + (middle >> 29) + (high << 3);
            let sum = (sum & P) + (sum >> 61);
            *limbs = zerocopy::transmute!(sum & 0x7fff_ffff | sum >> 31 << 32);
        }
    }
}

/// Accumulates `Σ rᵢ · rowᵢ` modulo [`P`], for rows whose entries lie within ±2^[`Self::ENTRY_BITS`].
pub struct RowSum {
    /// The sums for each 21-bit limb of r.
    limbs: [Vec<i64>; 3],
    pending: u32,
    total: Vec<u64>,
}

impl RowSum {
    /// With 21-bit limbs this leaves room for 128 rows between reductions.
    pub const ENTRY_BITS: u32 = 35;

    /// An empty sum of rows of this length.
    pub fn new(length: usize) -> Self {
        Self { limbs: std::array::from_fn(|_| vec![0; length]), pending: 0, total: vec![0; length] }
    }

    /// Adds `r · row`.
    pub fn add(&mut self, r: u64, row: &[i64]) {
        dispatch(AddLimbs { limbs: &mut self.limbs, r, row });
        self.pending += 1;
        if self.pending == 128 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        for (j, total) in self.total.iter_mut().enumerate() {
            let [low, middle, high] = self.limbs.each_mut().map(|limb| i128::from(std::mem::take(&mut limb[j])));
            let positive = low + (middle << 21) + (high << 42) + (i128::from(P) << 48);
            *total = reduce(positive as u128 + u128::from(*total));
        }
        self.pending = 0;
    }

    /// The sum.
    pub fn finish(mut self) -> Vec<u64> {
        self.flush();
        self.total
    }
}

struct AddLimbs<'a> {
    limbs: &'a mut [Vec<i64>; 3],
    r: u64,
    row: &'a [i64],
}

impl Kernel for AddLimbs<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        // Nearly all rows fit in words, which every vector unit can multiply.
        let fits = self.row.iter().fold(0, |all, entry| all | entry.wrapping_add(1 << 31)) >> 32 == 0;
        let (short, rest) = self.row.split_at(if fits { self.row.len() / 8 * 8 } else { 0 });
        let (r, [low, middle, high]) = ([0, 21, 42].map(|shift| (self.r >> shift) as i64 & 0x1f_ffff), self.limbs);
        let sums = low.as_chunks_mut().0.iter_mut().zip(middle.as_chunks_mut().0).zip(high.as_chunks_mut().0);
        for (((low, middle), high), &entries) in sums.zip(short.as_chunks().0) {
            for (sums, limb) in [(low, r[0]), (middle, r[1]), (high, r[2])] {
                *sums = V::from_lanes(*sums).add(V::from_lanes(entries).mul_low(V::splat(limb))).to_lanes();
            }
        }
        let [low, middle, high] = [low, middle, high].map(|sums| &mut sums[short.len()..]);
        for (((low, middle), high), &entry) in low.iter_mut().zip(middle).zip(high).zip(rest) {
            *low += r[0] * entry;
            *middle += r[1] * entry;
            *high += r[2] * entry;
        }
    }
}
