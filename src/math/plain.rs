//! The kernels in plain arithmetic, for targets that have no file of their own.

use super::reals::{FloatFormat, on_grid, split_half};
use super::vector::{EACH_BYTE, Kernel, Vector};
use std::array::from_fn;
use zerocopy::transmute;

pub fn run(kernel: impl Kernel) {
    kernel.run::<Plain>();
}

#[derive(Clone, Copy)]
struct Plain([i64; 8]);

impl Plain {
    #[inline(always)]
    fn with(self, other: Self, operation: impl Fn(i64, i64) -> i64) -> Self {
        Self(from_fn(|i| operation(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn to_words(self) -> [i32; 16] {
        transmute!(self.0)
    }

    #[inline(always)]
    fn from_words(words: [i32; 16]) -> Self {
        Self(transmute!(words))
    }
}

impl Vector for Plain {
    #[inline(always)]
    fn new(bytes: [u8; 64]) -> Self {
        Self(transmute!(bytes))
    }

    #[inline(always)]
    fn from_halves([first, second]: [&[u8; 32]; 2]) -> Self {
        Self(transmute!([*first, *second]))
    }

    #[inline(always)]
    fn from_repeated([first, second]: [&[u8; 16]; 2]) -> Self {
        Self(transmute!([*first, *first, *second, *second]))
    }

    #[inline(always)]
    fn from_bits(bits: u64, value: u8) -> Self {
        // Each byte keeps its own bit of eight, and the addition carries that to the top.
        let spread = |eight: u8| (((u64::from(eight) * EACH_BYTE) & 0x8040_2010_0804_0201) + 0x7f * EACH_BYTE) >> 7;
        Self(bits.to_le_bytes().map(|eight| ((spread(eight) & EACH_BYTE) * u64::from(value)) as i64))
    }

    #[inline(always)]
    fn words(numbers: [i8; 16]) -> Self {
        Self::from_words(numbers.map(i32::from))
    }

    #[inline(always)]
    fn lanes(numbers: [i8; 8]) -> Self {
        Self(numbers.map(i64::from))
    }

    #[inline(always)]
    fn splat(lane: i64) -> Self {
        Self([lane; 8])
    }

    #[inline(always)]
    fn split_halves(halves: [u16; 8]) -> [Self; 2] {
        let parts = halves.map(split_half);
        [Self(parts.map(|(mantissa, _)| mantissa.into())), Self(parts.map(|(_, shift)| shift))]
    }

    #[inline(always)]
    fn on_grid(format: FloatFormat, floats: &[u8]) -> Self {
        let mut words = [0; 16];
        format.for_each(floats, words.iter_mut(), |float, word| *word = on_grid(float).try_into().unwrap_or(i32::MIN));
        Self::from_words(words)
    }

    #[inline(always)]
    fn bytes(self) -> [u8; 64] {
        transmute!(self.0)
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.with(other, |a, b| a & b)
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.with(other, |a, b| a | b)
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        self.with(other, |a, b| a ^ b)
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        Self::new(self.bytes().map(|code| table[usize::from(code & 15)]))
    }

    // Out of line, it reads its codes from memory, and that lets LLVM vectorise it.
    #[inline(never)]
    fn dots(codes: [Self; 4], _: u32, input: &[i8; 256]) -> Self {
        let (codes, mut dots): ([[u8; 16]; 16], _) = (transmute!(codes.map(Self::bytes)), [0; 16]);
        for ((dot, codes), input) in dots.iter_mut().zip(&codes).zip(input.as_chunks::<16>().0) {
            *dot = codes.iter().zip(input).map(|(&code, &x)| i32::from(code) * i32::from(x)).sum();
        }
        Self::from_words(dots)
    }

    #[inline(always)]
    fn add_words(self, other: Self) -> Self {
        let (a, b) = (self.to_words(), other.to_words());
        Self::from_words(from_fn(|i| a[i].wrapping_add(b[i])))
    }

    #[inline(always)]
    fn min_words(self, other: Self) -> Self {
        let (a, b) = (self.to_words(), other.to_words());
        Self::from_words(from_fn(|i| a[i].min(b[i])))
    }

    #[inline(always)]
    fn times(self, factor: i16) -> Self {
        Self::from_words(self.to_words().map(|word| word * i32::from(factor)))
    }

    #[inline(always)]
    fn round_words(self) -> Self {
        Self::from_words(self.to_words().map(|word| {
            let bits = (word as f32).to_bits();
            f32::from_bits((bits + 0xfff + (bits >> 13 & 1)) & !0x1fff) as i32
        }))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.with(other, i64::wrapping_add)
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.with(other, i64::wrapping_sub)
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.with(other, i64::wrapping_mul)
    }

    #[inline(always)]
    fn mul_low(self, other: Self) -> Self {
        self.with(other, |a, b| i64::from(a as i32) * i64::from(b as i32))
    }

    #[inline(always)]
    fn shl(self, counts: Self) -> Self {
        self.with(counts, |lane, count| lane << count)
    }

    #[inline(always)]
    fn shr(self, counts: Self) -> Self {
        self.with(counts, |lane, count| (lane as u64 >> count) as i64)
    }
}

pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    for (eight, byte) in runs.flat_map(|run| run.as_chunks().0).zip(bits) {
        // The multiplication gathers the eight bits in the top byte.
        *byte = ((u64::from_le_bytes(*eight) & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
}
