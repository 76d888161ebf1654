//! The kernels that need AVX2 instructions by name.

use super::field::{self, P};
use super::grid::WEIGHT_EXPONENT;
use super::reals::FloatFormat;
use super::vector::{Kernel, Vector, at, by_instructions};
use std::arch::x86_64::*;
use zerocopy::transmute;

#[target_feature(enable = "avx2,f16c")]
pub fn run(kernel: impl Kernel) {
    kernel.run::<Avx2>();
}

#[derive(Clone, Copy)]
struct Avx2([__m256i; 2]);

/// Applies an instruction to each half of its operands.
macro_rules! halves {
    ($instruction:expr, $($operand:expr),+) => {
        Avx2([$instruction($($operand.0[0]),+), $instruction($($operand.0[1]),+)])
    };
}

impl Vector for Avx2 {
    #[inline(always)]
    fn new(bytes: [u8; 64]) -> Self {
        Self(transmute!(bytes))
    }

    #[inline(always)]
    fn from_halves([first, second]: [&[u8; 32]; 2]) -> Self {
        Self([transmute!(*first), transmute!(*second)])
    }

    #[inline(always)]
    fn bytes(self) -> [u8; 64] {
        transmute!(self.0)
    }

    by_instructions! {
        fn from_repeated(quarters: [&[u8; 16]; 2]) -> Self {
            let first = _mm256_broadcastsi128_si256(transmute!(*quarters[0]));
            Self([first, _mm256_broadcastsi128_si256(transmute!(*quarters[1]))])
        }
        fn from_bits(bits: u64, value: u8) -> Self {
            Self([spread(bits as u32, value), spread((bits >> 32) as u32, value)])
        }
        fn words(numbers: [i8; 16]) -> Self {
            let numbers = transmute!(numbers);
            Self([_mm256_cvtepi8_epi32(numbers), _mm256_cvtepi8_epi32(_mm_srli_si128::<8>(numbers))])
        }
        fn lanes(numbers: [i8; 8]) -> Self {
            let numbers = _mm_cvtsi64_si128(transmute!(numbers));
            Self([_mm256_cvtepi8_epi64(numbers), _mm256_cvtepi8_epi64(_mm_srli_si128::<4>(numbers))])
        }
        fn splat(lane: i64) -> Self { Self([_mm256_set1_epi64x(lane); 2]) }
        fn split_halves(halves: [u16; 8]) -> [Self; 2] {
            let [mantissas, shifts] = split_halves(halves);
            [
                Self([_mm256_cvtepi16_epi64(mantissas), _mm256_cvtepi16_epi64(_mm_srli_si128::<8>(mantissas))]),
                Self([_mm256_cvtepu16_epi64(shifts), _mm256_cvtepu16_epi64(_mm_srli_si128::<8>(shifts))]),
            ]
        }
        fn on_grid(format: FloatFormat, floats: &[u8]) -> Self {
            Self([on_grid(format, floats), on_grid(format, &floats[8 * format.bytes()..])])
        }

        fn and(self, other: Self) -> Self { halves!(_mm256_and_si256, self, other) }
        fn or(self, other: Self) -> Self { halves!(_mm256_or_si256, self, other) }
        fn xor(self, other: Self) -> Self { halves!(_mm256_xor_si256, self, other) }
        fn look_up(self, table: &[u8; 16]) -> Self { halves!(_mm256_shuffle_epi8, Self(transmute!([*table; 4])), self) }
        fn dots(codes: [Self; 4], bits: u32, input: &[i8; 256]) -> Self {
            let input = input.as_chunks().0;
            let first = whole_dots(half_dots(codes[0], bits, &input[0]), half_dots(codes[1], bits, &input[1]));
            Self([first, whole_dots(half_dots(codes[2], bits, &input[2]), half_dots(codes[3], bits, &input[3]))])
        }
        fn signed_dots(codes: [Self; 4], input: &[i8; 256], _: Self) -> Self {
            let input = input.as_chunks().0;
            let first = whole_dots(signed_half_dots(codes[0], &input[0]), signed_half_dots(codes[1], &input[1]));
            Self([first, whole_dots(signed_half_dots(codes[2], &input[2]), signed_half_dots(codes[3], &input[3]))])
        }

        fn add_words(self, other: Self) -> Self { halves!(_mm256_add_epi32, self, other) }
        fn min_words(self, other: Self) -> Self { halves!(_mm256_min_epi32, self, other) }
        fn times(self, factor: i16) -> Self {
            halves!(_mm256_madd_epi16, self, Self([_mm256_set1_epi32((factor as u16).into()); 2]))
        }
        fn round_words(self) -> Self { halves!(round_words, self) }

        fn add(self, other: Self) -> Self { halves!(_mm256_add_epi64, self, other) }
        fn sub(self, other: Self) -> Self { halves!(_mm256_sub_epi64, self, other) }
        fn mul(self, other: Self) -> Self { halves!(mul_lanes, self, other) }
        fn mul_low(self, other: Self) -> Self { halves!(_mm256_mul_epi32, self, other) }
        fn shl(self, counts: Self) -> Self { halves!(_mm256_sllv_epi64, self, counts) }
        fn shr(self, counts: Self) -> Self { halves!(_mm256_srlv_epi64, self, counts) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn spread(bits: u32, value: u8) -> __m256i {
    let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), transmute!([[0_u8; 8], [1; 8], [2; 8], [3; 8]]));
    let own = _mm256_set1_epi64x(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
    _mm256_and_si256(_mm256_cmpeq_epi8(_mm256_and_si256(bytes, own), own), _mm256_set1_epi8(value as i8))
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn on_grid(format: FloatFormat, floats: &[u8]) -> __m256i {
    let singles = match format {
        FloatFormat::F32 => transmute!(*at::<32>(floats, 0)),
        FloatFormat::F16 => _mm256_cvtph_ps(transmute!(*at::<16>(floats, 0))),
        FloatFormat::BF16 => {
            transmute!(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(transmute!(*at::<16>(floats, 0)))))
        }
    };
    _mm256_cvtps_epi32(_mm256_mul_ps(singles, _mm256_set1_ps((1 << WEIGHT_EXPONENT) as f32)))
}

/// The mantissas and the shifts, in 16 bits each.
#[inline]
#[target_feature(enable = "avx2")]
pub fn split_halves(halves: [u16; 8]) -> [__m128i; 2] {
    let halves = transmute!(halves);
    let magnitudes = _mm_and_si128(halves, _mm_set1_epi16(0x7fff));
    let shifts = _mm_subs_epu16(_mm_srli_epi16::<10>(magnitudes), _mm_set1_epi16(1));
    [_mm_sign_epi16(_mm_sub_epi16(magnitudes, _mm_slli_epi16::<10>(shifts)), halves), shifts]
}

/// For each 128 bits: a word for its group of the first run, one for that of the second, and two more to add to these.
#[inline]
#[target_feature(enable = "avx2")]
fn half_dots(codes: Avx2, bits: u32, input: &[i8; 64]) -> __m256i {
    let (input, ones) = (Avx2(transmute!(*input)), Avx2([_mm256_set1_epi16(1); 2]));
    if bits <= 6 {
        // Four such products fit in 16 bits.
        let [a, b] = halves!(_mm256_maddubs_epi16, codes, input).0;
        let fours = _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
        return _mm256_madd_epi16(fours, ones.0[0]);
    }
    // The top bit goes apart, since the byte-wise multiply-add would saturate.
    let top = codes.and(Avx2([_mm256_set1_epi8(i8::MIN); 2]));
    let high = halves!(_mm256_madd_epi16, halves!(_mm256_maddubs_epi16, top, input), ones);
    let low = halves!(_mm256_madd_epi16, halves!(_mm256_maddubs_epi16, codes.xor(top), input), ones);
    let [a, b] = high.add_words(low).0;
    _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b))
}

/// The same for signed codes. Their signs go over to the input, and then no pair of products saturates.
#[inline]
#[target_feature(enable = "avx2")]
fn signed_half_dots(codes: Avx2, input: &[i8; 64]) -> __m256i {
    let codes = codes.xor(Avx2([_mm256_set1_epi8(i8::MIN); 2]));
    let (magnitudes, input) =
        (halves!(_mm256_abs_epi8, codes), halves!(_mm256_sign_epi8, Avx2(transmute!(*input)), codes));
    let pairs = halves!(_mm256_maddubs_epi16, magnitudes, input);
    let [a, b] = halves!(_mm256_madd_epi16, pairs, Avx2([_mm256_set1_epi16(1); 2])).0;
    _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b))
}

/// Completes two [`half_dots`], and puts their groups in order.
#[inline]
#[target_feature(enable = "avx2")]
fn whole_dots(a: __m256i, b: __m256i) -> __m256i {
    let sums = _mm256_add_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    _mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

#[inline]
#[target_feature(enable = "avx2")]
fn round_words(words: __m256i) -> __m256i {
    let bits = _mm256_castps_si256(_mm256_cvtepi32_ps(words));
    let odd = _mm256_and_si256(_mm256_srli_epi32::<13>(bits), _mm256_set1_epi32(1));
    let raised = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0xfff)), odd);
    _mm256_cvttps_epi32(_mm256_castsi256_ps(_mm256_and_si256(raised, _mm256_set1_epi32(!0x1fff))))
}

#[inline]
#[target_feature(enable = "avx2")]
fn mul_lanes(a: __m256i, b: __m256i) -> __m256i {
    let (a_high, b_high) = (_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
    let cross = _mm256_add_epi64(_mm256_mul_epu32(a_high, b), _mm256_mul_epu32(a, b_high));
    _mm256_add_epi64(_mm256_mul_epu32(a, b), _mm256_slli_epi64::<32>(cross))
}

#[target_feature(enable = "avx2")]
pub fn field_dot(elements: &[u64], values: &[i64]) -> u64 {
    let ((elements, element_rest), (values, value_rest)) = (elements.as_chunks::<4>(), values.as_chunks::<4>());
    // Factors split into words. A sum that wraps and the sum of its terms' high words give the whole sum.
    let (mut wrapped, mut tops) = ([_mm256_setzero_si256(); 3], [_mm256_setzero_si256(); 3]);
    for (&a, &b) in elements.iter().zip(values) {
        let (a, b) = (transmute!(a), _mm256_add_epi64(transmute!(b), _mm256_set1_epi64x(P as i64)));
        let (a_high, b_high) = (_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
        let middle = _mm256_add_epi64(_mm256_mul_epu32(a_high, b), _mm256_mul_epu32(a, b_high));
        for (i, part) in [_mm256_mul_epu32(a, b), middle, _mm256_mul_epu32(a_high, b_high)].into_iter().enumerate() {
            wrapped[i] = _mm256_add_epi64(wrapped[i], part);
            tops[i] = _mm256_add_epi64(tops[i], _mm256_srli_epi64::<32>(part));
        }
    }
    let (wrapped, tops): ([[u64; 4]; 3], [[u64; 4]; 3]) = (transmute!(wrapped), transmute!(tops));
    let whole = |(&sum, &top): (&u64, &u64)| (u128::from(top) << 32) + u128::from(sum.wrapping_sub(top << 32));
    let [low, middle, high] = [0, 1, 2].map(|i| wrapped[i].iter().zip(&tops[i]).map(whole).sum::<u128>());
    // 2^64 is 8 in this field.
    field::reduce(low + (middle << 32) + (high << 3) + u128::from(field::dot_scalar(element_rest, value_rest)))
}

#[target_feature(enable = "avx2")]
pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    for (run, bits) in runs.zip(bits.as_chunks_mut().0) {
        *bits = _mm256_movemask_epi8(_mm256_slli_epi16::<7>(transmute!(*run))).to_le_bytes();
    }
}
