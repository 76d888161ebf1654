//! The kernels that need AVX-512 instructions by name.

use super::avx2;
use super::field::{self, P};
use super::grid::WEIGHT_EXPONENT;
use super::reals::FloatFormat;
use super::vector::{Kernel, Vector, at, by_instructions};
use std::arch::x86_64::*;
use zerocopy::transmute;

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub fn run(kernel: impl Kernel) {
    kernel.run::<Avx512>();
}

#[derive(Clone, Copy)]
struct Avx512(__m512i);

impl Avx512 {
    by_instructions! {
        // The sums of neighbouring words, first its own and then the other's.
        fn add_pairs(self, other: Self) -> Self {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            let first = _mm512_permutex2var_epi32(self.0, even, other.0);
            Self(_mm512_add_epi32(first, _mm512_permutex2var_epi32(self.0, odd, other.0)))
        }
        fn dots_of_four(self, input: [i8; 64]) -> Self {
            Self(_mm512_dpbusd_epi32(_mm512_setzero_si512(), self.0, transmute!(input)))
        }
    }
}

impl Vector for Avx512 {
    #[inline(always)]
    fn new(bytes: [u8; 64]) -> Self {
        Self(transmute!(bytes))
    }

    #[inline(always)]
    fn bytes(self) -> [u8; 64] {
        transmute!(self.0)
    }

    #[inline(always)]
    fn dots([a, b, c, d]: [Self; 4], _: u32, input: &[i8; 256]) -> Self {
        let input = input.as_chunks().0;
        let first = a.dots_of_four(input[0]).add_pairs(b.dots_of_four(input[1]));
        first.add_pairs(c.dots_of_four(input[2]).add_pairs(d.dots_of_four(input[3])))
    }

    by_instructions! {
        fn from_halves(halves: [&[u8; 32]; 2]) -> Self {
            Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(transmute!(*halves[0])), transmute!(*halves[1])))
        }
        fn from_repeated(quarters: [&[u8; 16]; 2]) -> Self {
            let first = _mm512_broadcast_i32x4(transmute!(*quarters[0]));
            Self(_mm512_mask_broadcast_i32x4(first, 0xff00, transmute!(*quarters[1])))
        }
        fn from_bits(bits: u64, value: u8) -> Self { Self(_mm512_maskz_set1_epi8(bits, value as i8)) }
        fn words(numbers: [i8; 16]) -> Self { Self(_mm512_cvtepi8_epi32(transmute!(numbers))) }
        fn lanes(numbers: [i8; 8]) -> Self { Self(_mm512_cvtepi8_epi64(_mm_cvtsi64_si128(transmute!(numbers)))) }
        fn splat(lane: i64) -> Self { Self(_mm512_set1_epi64(lane)) }
        fn split_halves(halves: [u16; 8]) -> [Self; 2] {
            let [mantissas, shifts] = avx2::split_halves(halves);
            [Self(_mm512_cvtepi16_epi64(mantissas)), Self(_mm512_cvtepu16_epi64(shifts))]
        }
        fn on_grid(format: FloatFormat, floats: &[u8]) -> Self {
            let singles = match format {
                FloatFormat::F32 => transmute!(*at::<64>(floats, 0)),
                FloatFormat::F16 => _mm512_cvtph_ps(transmute!(*at::<32>(floats, 0))),
                FloatFormat::BF16 => {
                    transmute!(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(transmute!(*at::<32>(floats, 0)))))
                }
            };
            Self(_mm512_cvtps_epi32(_mm512_mul_ps(singles, _mm512_set1_ps((1 << WEIGHT_EXPONENT) as f32))))
        }

        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm512_xor_si512(self.0, other.0)) }
        fn look_up(self, table: &[u8; 16]) -> Self { Self(_mm512_shuffle_epi8(transmute!([*table; 4]), self.0)) }

        fn add_words(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn min_words(self, other: Self) -> Self { Self(_mm512_min_epi32(self.0, other.0)) }
        fn times(self, factor: i16) -> Self {
            Self(_mm512_madd_epi16(self.0, _mm512_set1_epi32((factor as u16).into())))
        }
        fn round_words(self) -> Self {
            let bits = _mm512_castps_si512(_mm512_cvtepi32_ps(self.0));
            let odd = _mm512_and_si512(_mm512_srli_epi32::<13>(bits), _mm512_set1_epi32(1));
            let raised = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0xfff)), odd);
            Self(_mm512_cvttps_epi32(_mm512_castsi512_ps(_mm512_and_si512(raised, _mm512_set1_epi32(!0x1fff)))))
        }

        fn add(self, other: Self) -> Self { Self(_mm512_add_epi64(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_epi64(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mullo_epi64(self.0, other.0)) }
        fn mul_low(self, other: Self) -> Self { Self(_mm512_mul_epi32(self.0, other.0)) }
        fn shl(self, counts: Self) -> Self { Self(_mm512_sllv_epi64(self.0, counts.0)) }
        fn shr(self, counts: Self) -> Self { Self(_mm512_srlv_epi64(self.0, counts.0)) }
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
