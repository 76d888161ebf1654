//! The blocks of each quantised type, unpacked to one form.

use super::quant::{WeightType, half_on_grid};
use crate::math::codes::{GROUP, STRIDE, look_up};
use crate::math::grid::WEIGHT_EXPONENT;

/// The levels that the codes of IQ4_NL and IQ4_XS stand for.
const NONLINEAR: [u8; 16] = biased([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of a 4-bit float.
const MINIFLOATS: [u8; 16] = biased([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

const fn biased(levels: [i8; 16]) -> [u8; 16] {
    (u128::from_le_bytes(zerocopy::transmute!(levels)) ^ u128::from_le_bytes([0x80; 16])).to_le_bytes()
}

/// The power of two that the first byte of an MXFP4 block gives its doubled values.
#[inline(always)]
pub fn minifloat_exponent(block: &[u8]) -> i64 {
    i64::from(block[0]) - 128
}

/// A quantised row in the one form that all the types share: weight = scale · code − offset, with a scale and an
/// offset for each [`GROUP`]. Zeros pad it to a multiple of [`STRIDE`].
pub struct Unpacked {
    /// One for each weight.
    pub codes: Vec<u8>,
    /// One for each group.
    pub scales: Vec<i64>,
    /// One for each group.
    pub offsets: Vec<i64>,
    halves: Vec<[u8; 2]>,
}

impl Unpacked {
    /// Room for a row.
    pub fn new(columns: usize) -> Self {
        let groups = columns.next_multiple_of(STRIDE) / GROUP;
        Self {
            codes: vec![0; groups * GROUP],
            scales: vec![0; groups],
            offsets: vec![0; groups],
            halves: vec![[0; 2]; groups],
        }
    }

    /// Takes in a row of any type that has codes.
    #[inline(always)]
    pub fn unpack(&mut self, kind: WeightType, row: &[u8]) {
        let five_bits = |bytes: &[u8], i: usize| nibbles(&bytes[4..], i) | FIFTH_BITS[usize::from(bytes[i])];
        match kind {
            WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!("floats have no codes"),
            WeightType::Q8_0 => {
                self.biased_blocks::<34>(row, 7, |block, i| word(block, 2 + 8 * i) ^ (0x80 * EACH_BYTE))
            }
            WeightType::Q4_0 => self.biased_blocks::<18>(row, 3, |block, i| nibbles(&block[2..], i)),
            WeightType::Q5_0 => self.biased_blocks::<22>(row, 4, |block, i| five_bits(&block[2..], i)),
            WeightType::Q4_1 => self.shifted_blocks::<20>(row, |block, i| nibbles(&block[4..], i)),
            WeightType::Q5_1 => self.shifted_blocks::<24>(row, |block, i| five_bits(&block[4..], i)),
            WeightType::IQ4_NL => {
                self.biased_blocks::<18>(row, 7, |block, i| nibbles(&block[2..], i));
                look_up(&NONLINEAR, &mut self.codes[..row.len() / 18 * 32]);
            }
            WeightType::MXFP4 => self.minifloat_blocks(row),
            WeightType::I8 => {
                self.small_blocks::<32>(row, |_| [[1, 0]; 2], |block, i| word(block, 8 * i) ^ (0x80 * EACH_BYTE));
                self.set_scales(7, |[scale, _]| scale.into());
            }
            WeightType::Q2_K => self.two_bit_blocks(row),
            WeightType::Q3_K => self.three_bit_blocks(row),
            WeightType::IQ4_XS => self.nonlinear_blocks(row),
            WeightType::Q4_K => self.blocks_with_minimum::<144>(row, |_, _, _| 0),
            WeightType::Q5_K => {
                self.blocks_with_minimum::<176>(row, |block, run, i| (word(block, 16 + 8 * i) >> run & EACH_BYTE) << 4)
            }
            WeightType::Q6_K => self.six_bit_blocks(row),
        }
    }

    /// Rounds each scale and offset to the eleven bits of an `f16`, ties to even.
    #[inline(always)]
    pub fn round_to_halves(&mut self) {
        for factor in self.scales.iter_mut().chain(&mut self.offsets) {
            let bits = (*factor as f64).to_bits();
            *factor = f64::from_bits((bits + (1 << 41) - 1 + (bits >> 42 & 1)) >> 42 << 42) as i64;
        }
    }

    /// The weights.
    #[inline(always)]
    pub(super) fn decode(&self, weights: &mut [i64]) {
        let groups = self.codes.as_chunks::<GROUP>().0.iter().zip(&self.scales).zip(&self.offsets);
        for (weights, ((codes, &scale), &offset)) in weights.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups) {
            std::hint::black_box(());
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * i64::from(code) - offset;
            }
        }
    }

    /// Blocks of 32. `eight` gives a quarter of a block's codes, and `factors` the bytes that stand for its two groups.
    #[inline(always)]
    fn small_blocks<const SIZE: usize>(
        &mut self,
        row: &[u8],
        factors: impl Fn(&[u8; SIZE]) -> [[u8; 2]; 2],
        eight: impl Fn(&[u8; SIZE], usize) -> u64,
    ) {
        let outputs = self.codes.as_chunks_mut::<32>().0.iter_mut().zip(self.halves.as_chunks_mut::<2>().0);
        for (block, (codes, halves)) in blocks::<SIZE>(row).zip(outputs) {
            *halves = factors(block);
            *codes = zerocopy::transmute!([eight(block, 0), eight(block, 1), eight(block, 2), eight(block, 3)]);
        }
    }

    /// Gives each group the scale that its bytes stand for, and codes that are biased by 2^`bias_bits`.
    #[inline(always)]
    fn set_scales(&mut self, bias_bits: u32, decode: impl Fn([u8; 2]) -> i64) {
        for ((scale, offset), &half) in self.scales.iter_mut().zip(&mut self.offsets).zip(&self.halves) {
            *scale = decode(half);
            *offset = *scale << bias_bits;
        }
    }

    /// Blocks of 32 that start with their scale.
    #[inline(always)]
    fn biased_blocks<const SIZE: usize>(
        &mut self,
        row: &[u8],
        bias_bits: u32,
        eight: impl Fn(&[u8; SIZE], usize) -> u64,
    ) {
        self.small_blocks(row, |block| [[block[0], block[1]]; 2], eight);
        self.set_scales(bias_bits, half_on_grid);
    }

    /// Q4_1 and Q5_1: blocks of 32 that start with their scale and their lowest value.
    #[inline(always)]
    fn shifted_blocks<const SIZE: usize>(&mut self, row: &[u8], eight: impl Fn(&[u8; SIZE], usize) -> u64) {
        self.small_blocks(row, |block| [[block[0], block[1]], [block[2], block[3]]], eight);
        self.scales.iter_mut().zip(&self.halves).for_each(|(factor, &half)| *factor = half_on_grid(half));
        for (scales, offsets) in self.scales.as_chunks_mut().0.iter_mut().zip(self.offsets.as_chunks_mut().0) {
            let [scale, lowest] = *scales;
            (*scales, *offsets) = ([scale; 2], [-lowest; 2]);
        }
    }

    /// MXFP4: a power of two for each 32. One below the grid becomes 0, and one of 2^16 or more stays there.
    #[inline(always)]
    fn minifloat_blocks(&mut self, row: &[u8]) {
        self.small_blocks::<17>(row, |block| [[block[0], 0]; 2], |block, i| nibbles(&block[1..], i));
        look_up(&MINIFLOATS, &mut self.codes[..row.len() / 17 * 32]);
        self.set_scales(7, |bytes| (1 << (minifloat_exponent(&bytes) + WEIGHT_EXPONENT + 1).clamp(0, 41)) >> 1);
    }

    #[inline(always)]
    fn large_blocks(&mut self) -> impl Iterator<Item = (&mut [u8; 256], (&mut [i64; 16], &mut [i64; 16]))> {
        let factors = self.scales.as_chunks_mut().0.iter_mut().zip(self.offsets.as_chunks_mut().0);
        self.codes.as_chunks_mut().0.iter_mut().zip(factors)
    }

    /// Q4_K and Q5_K: eight runs of 32, each with a 6-bit multiplier for the scale and one for the minimum.
    #[inline(always)]
    fn blocks_with_minimum<const SIZE: usize>(
        &mut self,
        row: &[u8],
        high_bits: impl Fn(&[u8; SIZE], usize, usize) -> u64,
    ) {
        for (block, (codes, (scales, offsets))) in blocks::<SIZE>(row).zip(self.large_blocks()) {
            let word = |at: usize| word(block, at);
            // The first four multipliers fill a word's low six bits; the rest take its top two, and a nibble.
            let multipliers =
                |own: u64, nibbles: u64| own & 0x3f3f_3f3f | (nibbles & 0x0f0f_0f0f | own >> 2 & 0x3030_3030) << 32;
            let (scale, scale_by) = (half_on_grid([block[0], block[1]]), multipliers(word(4), word(12)));
            let (minimum, minimum_by) = (half_on_grid([block[2], block[3]]), multipliers(word(8), word(12) >> 4));
            for group in 0..16 {
                scales[group] = scale * (scale_by >> (group / 2 * 8) & 0xff) as i64;
                offsets[group] = minimum * (minimum_by >> (group / 2 * 8) & 0xff) as i64;
            }
            for (pair, codes) in codes.as_chunks_mut::<64>().0.iter_mut().enumerate() {
                let eights: [u64; 8] = std::array::from_fn(|i| {
                    word(SIZE - 128 + 32 * pair + i % 4 * 8) >> (i / 4 * 4) & (15 * EACH_BYTE)
                        | high_bits(block, 2 * pair + i / 4, i % 4)
                });
                *codes = zerocopy::transmute!(eights);
            }
        }
    }

    /// Q2_K: a byte for each group, with a multiplier for the scale and one for the minimum, then the codes.
    #[inline(always)]
    fn two_bit_blocks(&mut self, row: &[u8]) {
        for (block, (codes, (scales, offsets))) in blocks::<84>(row).zip(self.large_blocks()) {
            let (scale, minimum) = (half_on_grid([block[80], block[81]]), half_on_grid([block[82], block[83]]));
            for group in 0..16 {
                scales[group] = scale * i64::from(block[group] & 15);
                offsets[group] = minimum * i64::from(block[group] >> 4);
            }
            bit_pairs(&block[16..80], codes, |_, _| 0);
        }
    }

    /// Q3_K: the codes' third bits, their low two, and a signed 6-bit multiplier for each group.
    #[inline(always)]
    fn three_bit_blocks(&mut self, row: &[u8]) {
        for (block, (codes, (scales, offsets))) in blocks::<110>(row).zip(self.large_blocks()) {
            let (scale, low, high) = (half_on_grid([block[108], block[109]]), word(block, 96), word(block, 100) >> 32);
            let eight = |half: usize| {
                let top = high >> (4 * half) & 0x0303_0303 | (high >> (4 * half + 2) & 0x0303_0303) << 32;
                low >> (4 * half) & (15 * EACH_BYTE) | top << 4
            };
            let multipliers: [u8; 16] = zerocopy::transmute!([eight(0), eight(1)]);
            for group in 0..16 {
                scales[group] = scale * (i64::from(multipliers[group]) - 32);
                offsets[group] = scales[group] << 2;
            }
            bit_pairs(&block[32..96], codes, |run, i| (word(block, 8 * i) >> run & EACH_BYTE) << 2);
        }
    }

    /// IQ4_XS: a signed 6-bit multiplier for each run of 32, whose codes are those of IQ4_NL.
    #[inline(always)]
    fn nonlinear_blocks(&mut self, row: &[u8]) {
        for (block, (codes, (scales, offsets))) in blocks::<136>(row).zip(self.large_blocks()) {
            let (scale, header) = (half_on_grid([block[0], block[1]]), word(block, 0));
            for group in 0..16 {
                let multiplier = header >> (32 + group / 2 * 4) & 15 | (header >> (16 + group / 2 * 2) & 3) << 4;
                scales[group] = scale * (multiplier as i64 - 32);
                offsets[group] = scales[group] << 7;
            }
            for (codes, bytes) in codes.as_chunks_mut::<32>().0.iter_mut().zip(blocks::<16>(&block[8..])) {
                *codes = zerocopy::transmute!([0, 1, 2, 3].map(|i| nibbles(bytes, i)));
            }
        }
        look_up(&NONLINEAR, &mut self.codes);
    }

    /// Q6_K: two halves of 128, each with 64 bytes of nibbles and 32 of bit pairs, and a multiplier for each group.
    #[inline(always)]
    fn six_bit_blocks(&mut self, row: &[u8]) {
        for (block, (codes, (scales, offsets))) in blocks::<210>(row).zip(self.large_blocks()) {
            let scale = half_on_grid([block[208], block[209]]);
            for group in 0..16 {
                scales[group] = scale * i64::from(block[192 + group] as i8);
                offsets[group] = scales[group] << 5;
            }
            let halves = block[..128].as_chunks::<64>().0.iter().zip(block[128..192].as_chunks::<32>().0);
            for (codes, (low, high)) in codes.as_chunks_mut::<128>().0.iter_mut().zip(halves) {
                for i in 0..32 {
                    codes[i] = low[i] & 15 | high[i] << 4 & 0x30;
                    codes[32 + i] = low[32 + i] & 15 | high[i] << 2 & 0x30;
                    codes[64 + i] = low[i] >> 4 | high[i] & 0x30;
                    codes[96 + i] = low[32 + i] >> 4 | high[i] >> 2 & 0x30;
                }
            }
        }
    }
}

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// For each byte, its eight bits spread out as bit 4 of eight bytes.
static FIFTH_BITS: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 1);
    while byte < 256 {
        table[byte] = table[byte >> 1] << 8 | (byte as u64 & 1) << 4;
        byte += 1;
    }
    table
};

/// The barrier makes LLVM vectorise within a block. Across blocks it would gather single bytes.
#[inline(always)]
fn blocks<const SIZE: usize>(row: &[u8]) -> impl Iterator<Item = &[u8; SIZE]> {
    row.as_chunks().0.iter().inspect(|_| std::hint::black_box(()))
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].as_chunks().0[0])
}

/// Spreads 64 bytes over eight runs of 32 codes: each half holds four runs, two bits to a run. `high` gives the other
/// bits of a quarter of a run.
#[inline(always)]
fn bit_pairs(bytes: &[u8], codes: &mut [u8; 256], high: impl Fn(usize, usize) -> u64) {
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let eight = |i: usize| word(bytes, run / 4 * 32 + 8 * i) >> (run % 4 * 2) & (3 * EACH_BYTE) | high(run, i);
        *codes = zerocopy::transmute!([eight(0), eight(1), eight(2), eight(3)]);
    }
}

/// Quarter `i` of the 32 nibbles in 16 bytes, where the low ones come first.
#[inline(always)]
fn nibbles(bytes: &[u8], i: usize) -> u64 {
    word(bytes, i % 2 * 8) >> (i / 2 * 4) & (15 * EACH_BYTE)
}
