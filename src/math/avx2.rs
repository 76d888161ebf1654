//! The kernels that need AVX2 instructions by name.

use std::arch::x86_64::*;
use zerocopy::transmute;

#[target_feature(enable = "avx2")]
pub fn group_dots(weights: &[u8], input: &[i8], dots: &mut [i32]) {
    let (weights, input) =
        (weights.as_chunks::<16>().0.as_chunks::<8>().0, input.as_chunks::<16>().0.as_chunks::<8>().0);
    for ((dots, weights), input) in dots.as_chunks_mut::<8>().0.iter_mut().zip(weights).zip(input) {
        // Widened first, since the byte-wise multiply-add would saturate.
        let group = |i: usize| {
            _mm256_madd_epi16(_mm256_cvtepu8_epi16(transmute!(weights[i])), _mm256_cvtepi8_epi16(transmute!(input[i])))
        };
        let four = |i: usize| {
            _mm256_hadd_epi32(_mm256_hadd_epi32(group(i), group(i + 1)), _mm256_hadd_epi32(group(i + 2), group(i + 3)))
        };
        let (first, second) = (four(0), four(4));
        let low = _mm256_permute2x128_si256::<0x20>(first, second);
        let high = _mm256_permute2x128_si256::<0x31>(first, second);
        *dots = transmute!(_mm256_add_epi32(low, high));
    }
}

#[target_feature(enable = "avx2")]
pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    for (run, bits) in runs.zip(bits.as_chunks_mut().0) {
        *bits = _mm256_movemask_epi8(_mm256_slli_epi16::<7>(transmute!(*run))).to_le_bytes();
    }
}

#[target_feature(enable = "avx2")]
pub fn look_up(table: &[u8; 16], codes: &mut [u8]) {
    let table: __m256i = transmute!([*table; 2]);
    for run in codes.as_chunks_mut::<32>().0 {
        *run = transmute!(_mm256_shuffle_epi8(table, transmute!(*run)));
    }
}
