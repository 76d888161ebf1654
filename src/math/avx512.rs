//! The kernels that need AVX-512 instructions by name.

use super::field::{self, P};
use super::grid::WEIGHT_EXPONENT;
use super::reals::FloatFormat;
use std::arch::x86_64::*;
use zerocopy::transmute;

#[target_feature(enable = "avx512f,avx512vnni")]
pub fn group_dots(weights: &[u8], input: &[i8], dots: &mut [i32]) {
    let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    let add_pairs =
        |a, b| _mm512_add_epi32(_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b));

    let (weights, input) =
        (weights.as_chunks::<64>().0.as_chunks::<4>().0, input.as_chunks::<64>().0.as_chunks::<4>().0);
    for ((dots, weights), input) in dots.as_chunks_mut::<16>().0.iter_mut().zip(weights).zip(input) {
        let fours =
            |i: usize| _mm512_dpbusd_epi32(_mm512_setzero_si512(), transmute!(weights[i]), transmute!(input[i]));
        *dots = transmute!(add_pairs(add_pairs(fours(0), fours(1)), add_pairs(fours(2), fours(3))));
    }
}

#[target_feature(enable = "avx512f,avx512ifma")]
pub fn field_dot(elements: &[u64], values: &[i64]) -> u64 {
    let ((elements, element_rest), (values, value_rest)) = (elements.as_chunks::<8>(), values.as_chunks::<8>());
    let mut total = u128::from(field::dot_scalar(element_rest, value_rest));

    // Factors split into 52 and 9 bits. A lane has room for 4,096 terms of 52 bits.
    for (elements, values) in elements.chunks(4096).zip(values.chunks(4096)) {
        let mut sums = [_mm512_setzero_si512(); 7];
        for (&a, &b) in elements.iter().zip(values) {
            let (a, b): (__m512i, __m512i) = (transmute!(a), transmute!(b));
            let b = _mm512_add_epi64(b, _mm512_and_si512(_mm512_srai_epi64::<63>(b), _mm512_set1_epi64(P as i64)));
            let (a_top, b_top) = (_mm512_srli_epi64::<52>(a), _mm512_srli_epi64::<52>(b));
            sums = [
                _mm512_madd52lo_epu64(sums[0], a, b),
                _mm512_madd52hi_epu64(sums[1], a, b),
                _mm512_madd52lo_epu64(sums[2], a, b_top),
                _mm512_madd52lo_epu64(sums[3], a_top, b),
                _mm512_madd52hi_epu64(sums[4], a, b_top),
                _mm512_madd52hi_epu64(sums[5], a_top, b),
                _mm512_madd52lo_epu64(sums[6], a_top, b_top),
            ];
        }
        // 2^104 is 2^43 in this field.
        for (sum, shift) in sums.into_iter().zip([0, 52, 52, 52, 43, 43, 43]) {
            let lanes: [u64; 8] = transmute!(sum);
            total += u128::from(field::reduce(lanes.into_iter().map(u128::from).sum::<u128>() << shift));
        }
    }
    field::reduce(total)
}

/// `Σ round(wᵢ · 2^24) · xᵢ` modulo 2^64, over whole runs of 16. `widen` reads such a run of weights.
#[inline]
#[target_feature(enable = "avx512f,avx512dq")]
fn grid_dot<const SIZE: usize>(weights: &[u8], input: &[i64], widen: impl Fn([u8; SIZE]) -> __m512) -> i64 {
    let mut sum = _mm512_setzero_si512();
    for (&run, &input) in weights.as_chunks().0.iter().zip(input.as_chunks::<16>().0) {
        let halves: [__m256; 2] = transmute!(_mm512_mul_ps(widen(run), _mm512_set1_ps((1 << WEIGHT_EXPONENT) as f32)));
        let input: [__m512i; 2] = transmute!(input);
        let term = |half: usize| _mm512_mullo_epi64(_mm512_cvtps_epi64(halves[half]), input[half]);
        sum = _mm512_add_epi64(sum, _mm512_add_epi64(term(0), term(1)));
    }
    _mm512_reduce_add_epi64(sum)
}

#[target_feature(enable = "avx512f,avx512dq")]
pub fn float_dot(format: FloatFormat, weights: &[u8], input: &[i64]) -> i64 {
    match format {
        FloatFormat::F32 => grid_dot::<64>(weights, input, |run| transmute!(run)),
        FloatFormat::F16 => grid_dot::<32>(weights, input, |run| _mm512_cvtph_ps(transmute!(run))),
        FloatFormat::BF16 => grid_dot::<32>(weights, input, |run| {
            transmute!(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(transmute!(run))))
        }),
    }
}
