//! The weight types, decoded to integers on the grid of 2^-24.

use crate::math::codes::{GROUP, STRIDE};
use crate::math::vectorised;
use borsh::{BorshDeserialize, BorshSerialize};

/// How a matrix is stored. The discriminants are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[allow(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
pub enum WeightType {
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
}

/// The name of one of ggml's types, supported or not.
pub fn type_name(ggml_type: u32) -> String {
    const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
        IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4";
    let name = NAMES.split_whitespace().nth(ggml_type as usize).filter(|&name| name != "-");
    name.map_or_else(|| format!("number {ggml_type}"), String::from)
}

impl WeightType {
    /// The type with this number, if it is supported.
    pub fn from_ggml(number: u32) -> Option<Self> {
        Self::try_from_slice(&[number.try_into().ok()?]).ok()
    }

    /// Weights and bytes in a block.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F16 => (1, 2),
            Self::Q4_0 => (32, 18),
            Self::Q5_0 => (32, 22),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    /// Bytes in a row of whole blocks.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block().0 * self.block().1
    }
}

/// An `f16` in units of 2^-24. Infinity and NaN come out at 2^40 or more.
#[inline(always)]
pub fn half_on_grid(bytes: [u8; 2]) -> i64 {
    let bits = i64::from(u16::from_le_bytes(bytes));
    let shift = (bits >> 10 & 31).max(1) - 1;
    let magnitude = ((bits & 0x7fff) - (shift << 10)) << shift;
    if bits & 0x8000 == 0 { magnitude } else { -magnitude }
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

    /// Takes in a row of any type but F16.
    #[inline(always)]
    pub fn unpack(&mut self, kind: WeightType, row: &[u8]) {
        match kind {
            WeightType::F16 => unreachable!("F16 has no codes"),
            WeightType::Q8_0 => self.small_blocks::<34>(row, 7, |block, i| word(block, 2 + 8 * i) ^ (0x80 * EACH_BYTE)),
            WeightType::Q4_0 => self.small_blocks::<18>(row, 3, |block, i| nibbles(&block[2..], i)),
            WeightType::Q5_0 => self
                .small_blocks::<22>(row, 4, |block, i| nibbles(&block[6..], i) | FIFTH_BITS[usize::from(block[2 + i])]),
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
    fn decode(&self, weights: &mut [i64]) {
        let groups = self.codes.as_chunks::<GROUP>().0.iter().zip(&self.scales).zip(&self.offsets);
        for (weights, ((codes, &scale), &offset)) in weights.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups) {
            std::hint::black_box(());
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * i64::from(code) - offset;
            }
        }
    }

    /// Blocks of 32 with one scale, whose codes are biased by 2^`bias_bits`. `eight` gives a quarter of a block's codes.
    #[inline(always)]
    fn small_blocks<const SIZE: usize>(
        &mut self,
        row: &[u8],
        bias_bits: u32,
        eight: impl Fn(&[u8; SIZE], usize) -> u64,
    ) {
        let outputs = self.codes.as_chunks_mut::<32>().0.iter_mut().zip(self.halves.as_chunks_mut::<2>().0);
        for (block, (codes, halves)) in blocks::<SIZE>(row).zip(outputs) {
            *halves = [[block[0], block[1]]; 2];
            *codes = zerocopy::transmute!([eight(block, 0), eight(block, 1), eight(block, 2), eight(block, 3)]);
        }
        for ((scale, offset), &half) in self.scales.iter_mut().zip(&mut self.offsets).zip(&self.halves) {
            *scale = half_on_grid(half);
            *offset = *scale << bias_bits;
        }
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

/// Quarter `i` of the 32 nibbles in 16 bytes, where the low ones come first.
#[inline(always)]
fn nibbles(bytes: &[u8], i: usize) -> u64 {
    word(bytes, i % 2 * 8) >> (i / 2 * 4) & (15 * EACH_BYTE)
}

vectorised! {
    /// Decodes a row of any type into `weights`, in units of 2^-24.
    pub fn decode_row(kind: WeightType, row: &[u8], scratch: &mut Unpacked, weights: &mut [i64]) {
        if kind == WeightType::F16 {
            for (weight, &half) in weights.iter_mut().zip(row.as_chunks().0) {
                *weight = half_on_grid(half);
            }
            return;
        }
        scratch.unpack(kind, row);
        scratch.decode(weights);
    }
}

vectorised! {
    /// Decodes a row into the entries of a [`Fold`].
    pub fn decode_for_fold(kind: WeightType, fold: Fold, row: &[u8], scratch: &mut Unpacked, entries: &mut [i64]) {
        decode_row(kind, row, scratch, &mut entries[..fold.columns]);
        for (index, part) in entries.chunks_mut(fold.part_length()).enumerate() {
            let (weights, offsets) = part.split_at_mut(fold.columns);
            if index > 0 {
                scratch.round_to_halves();
                scratch.decode(weights);
            }
            for (entry, offset) in offsets.iter_mut().zip(scratch.offsets.iter().step_by(32 / GROUP)) {
                *entry = -offset;
            }
        }
    }
}

/// What a key sums up for each row: the weights, and for a kernel that takes block sums the negated offset of each 32.
/// For a kernel that rounds the weights' factors to halves, a second part has the same again as that sees it.
#[derive(Clone, Copy)]
pub struct Fold {
    /// Weights in a row.
    pub columns: usize,
    /// Whether a part has offsets.
    pub offsets: bool,
    /// Whether there is a second part.
    pub halves: bool,
}

impl Fold {
    /// Entries in a part.
    pub fn part_length(self) -> usize {
        self.columns + if self.offsets { self.columns / 32 } else { 0 }
    }

    /// Entries in all.
    pub fn length(self) -> usize {
        self.part_length() * (1 + usize::from(self.halves))
    }
}
