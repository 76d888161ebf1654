//! The kernels that need AVX-512 instructions by name.

use super::field::{self, P};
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
