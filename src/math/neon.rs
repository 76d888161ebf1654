//! The kernels for 64-bit Arm, where every CPU has NEON. LLVM does not find these instructions by itself.

use super::grid::WEIGHT_EXPONENT;
use super::reals::FloatFormat;
use super::vector::{EACH_BYTE, Kernel, Vector, at, by_instructions};
use std::arch::aarch64::*;
use zerocopy::transmute;

pub fn run(kernel: impl Kernel) {
    kernel.run::<Neon>();
}

#[derive(Clone, Copy)]
struct Neon([int64x2_t; 4]);

/// Applies an instruction to each quarter of its operands, as the elements that it takes.
macro_rules! quarters {
    ($instruction:expr, $($operand:expr),+) => {
        Neon([
            transmute!($instruction($(transmute!($operand.0[0])),+)),
            transmute!($instruction($(transmute!($operand.0[1])),+)),
            transmute!($instruction($(transmute!($operand.0[2])),+)),
            transmute!($instruction($(transmute!($operand.0[3])),+)),
        ])
    };
}

impl Vector for Neon {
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
        Self([transmute!(*first), transmute!(*first), transmute!(*second), transmute!(*second)])
    }

    #[inline(always)]
    fn bytes(self) -> [u8; 64] {
        transmute!(self.0)
    }

    by_instructions! {
        fn from_bits(bits: u64, value: u8) -> Self {
            let places = Self::new(transmute!([[0_u8; 8], [1; 8], [2; 8], [3; 8], [4; 8], [5; 8], [6; 8], [7; 8]]));
            let bytes = quarters!(vqtbl1q_u8, Self::splat(bits as i64), places);
            let own = Self::splat(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
            quarters!(vtstq_u8, bytes, own).and(Self::splat((u64::from(value) * EACH_BYTE) as i64))
        }
        fn words(numbers: [i8; 16]) -> Self {
            let numbers = transmute!(numbers);
            let (low, high) = (vmovl_s8(vget_low_s8(numbers)), vmovl_high_s8(numbers));
            Self(transmute!([widen(low), widen(high)]))
        }
        fn lanes(numbers: [i8; 8]) -> Self { lanes(vmovl_s8(transmute!(numbers))) }
        fn splat(lane: i64) -> Self { Self([vdupq_n_s64(lane); 4]) }
        fn split_halves(halves: [u16; 8]) -> [Self; 2] {
            let halves = transmute!(halves);
            let magnitudes = vandq_u16(halves, vdupq_n_u16(0x7fff));
            let shifts = vqsubq_u16(vshrq_n_u16::<10>(magnitudes), vdupq_n_u16(1));
            let positive = transmute!(vsubq_u16(magnitudes, vshlq_n_u16::<10>(shifts)));
            let mantissas = vbslq_s16(vcltzq_s16(transmute!(halves)), vnegq_s16(positive), positive);
            [lanes(mantissas), lanes(transmute!(shifts))]
        }
        fn on_grid(format: FloatFormat, floats: &[u8]) -> Self {
            let singles = match format {
                FloatFormat::F32 => Self::new(*at(floats, 0)),
                FloatFormat::F16 => quarters!(single_of_half, high_halves(at(floats, 0))),
                FloatFormat::BF16 => high_halves(at(floats, 0)),
            };
            quarters!(on_grid, singles)
        }

        fn and(self, other: Self) -> Self { quarters!(vandq_s64, self, other) }
        fn or(self, other: Self) -> Self { quarters!(vorrq_s64, self, other) }
        fn xor(self, other: Self) -> Self { quarters!(veorq_s64, self, other) }
        fn look_up(self, table: &[u8; 16]) -> Self { quarters!(vqtbl1q_u8, Self([transmute!(*table); 4]), self) }
        fn dots(codes: [Self; 4], bits: u32, input: &[i8; 256]) -> Self {
            let input = input.as_chunks().0;
            let (a, b) = (four_dots(codes[0], bits, &input[0]), four_dots(codes[1], bits, &input[1]));
            Self([a, b, four_dots(codes[2], bits, &input[2]), four_dots(codes[3], bits, &input[3])])
        }
        fn signed_dots(codes: [Self; 4], input: &[i8; 256], _: Self) -> Self {
            let input = input.as_chunks().0;
            let (a, b) = (four_signed_dots(codes[0], &input[0]), four_signed_dots(codes[1], &input[1]));
            Self([a, b, four_signed_dots(codes[2], &input[2]), four_signed_dots(codes[3], &input[3])])
        }

        fn add_words(self, other: Self) -> Self { quarters!(vaddq_s32, self, other) }
        fn min_words(self, other: Self) -> Self { quarters!(vminq_s32, self, other) }
        fn times(self, factor: i16) -> Self { quarters!(|words| vmulq_n_s32(words, factor.into()), self) }
        fn round_words(self) -> Self { quarters!(round_words, self) }

        fn add(self, other: Self) -> Self { quarters!(vaddq_s64, self, other) }
        fn sub(self, other: Self) -> Self { quarters!(vsubq_s64, self, other) }
        fn mul(self, other: Self) -> Self { quarters!(mul_lanes, self, other) }
        fn mul_low(self, other: Self) -> Self { quarters!(mul_low, self, other) }
        fn shl(self, counts: Self) -> Self { quarters!(vshlq_u64, self, counts) }
        fn shr(self, counts: Self) -> Self { self.shl(quarters!(vnegq_s64, counts)) }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn widen(numbers: int16x8_t) -> [int32x4_t; 2] {
    [vmovl_s16(vget_low_s16(numbers)), vmovl_high_s16(numbers)]
}

#[inline]
#[target_feature(enable = "neon")]
fn lanes(numbers: int16x8_t) -> Neon {
    let [low, high] = widen(numbers);
    Neon([vmovl_s32(vget_low_s32(low)), vmovl_high_s32(low), vmovl_s32(vget_low_s32(high)), vmovl_high_s32(high)])
}

/// A word for each 16 bits, which fill its upper half.
#[inline]
#[target_feature(enable = "neon")]
fn high_halves(bytes: &[u8; 32]) -> Neon {
    let ([a, b], zero): ([uint16x8_t; 2], _) = (transmute!(*bytes), vdupq_n_u16(0));
    Neon(transmute!([vzip1q_u16(zero, a), vzip2q_u16(zero, a), vzip1q_u16(zero, b), vzip2q_u16(zero, b)]))
}

/// The `f16` in the upper half of each word. The factor corrects the exponent's bias. What is not finite stays large.
#[inline]
#[target_feature(enable = "neon")]
fn single_of_half(words: int32x4_t) -> float32x4_t {
    let bits = vandq_s32(vshrq_n_s32::<3>(words), vdupq_n_s32(!(7 << 28)));
    vmulq_n_f32(transmute!(bits), (1_u128 << 112) as f32)
}

#[inline]
#[target_feature(enable = "neon")]
fn on_grid(singles: float32x4_t) -> int32x4_t {
    let scaled = vmulq_n_f32(singles, (1 << WEIGHT_EXPONENT) as f32);
    // NaN is not less than anything.
    vbslq_s32(vcaltq_f32(scaled, vdupq_n_f32((1_u32 << 31) as f32)), vcvtnq_s32_f32(scaled), vdupq_n_s32(i32::MIN))
}

#[inline]
#[target_feature(enable = "neon")]
fn dots_of_two(codes: int8x16_t, input: int8x16_t) -> int16x8_t {
    vmlal_high_s8(vmull_s8(vget_low_s8(codes), vget_low_s8(input)), codes, input)
}

#[inline]
#[target_feature(enable = "neon")]
fn four_signed_dots(codes: Neon, input: &[i8; 64]) -> int64x2_t {
    let (codes, input): ([int8x16_t; 4], [int8x16_t; 4]) = (transmute!(codes.0), transmute!(*input));
    let fours = |i: usize| vpaddlq_s16(dots_of_two(veorq_s8(codes[i], vdupq_n_s8(i8::MIN)), input[i]));
    transmute!(vpaddq_s32(vpaddq_s32(fours(0), fours(1)), vpaddq_s32(fours(2), fours(3))))
}

#[inline]
#[target_feature(enable = "neon")]
fn four_dots(codes: Neon, bits: u32, input: &[i8; 64]) -> int64x2_t {
    let (codes, input): ([uint8x16_t; 4], [int8x16_t; 4]) = (transmute!(codes.0), transmute!(*input));
    if bits <= 6 {
        // Four such products fit in 16 bits.
        let twos = |i: usize| dots_of_two(transmute!(codes[i]), input[i]);
        let eights = |i: usize| vpaddlq_s16(vpaddq_s16(twos(i), twos(i + 1)));
        return transmute!(vpaddq_s32(eights(0), eights(2)));
    }
    let fours = |i: usize| {
        let low = vmulq_s16(transmute!(vmovl_u8(vget_low_u8(codes[i]))), vmovl_s8(vget_low_s8(input[i])));
        vpadalq_s16(vpaddlq_s16(low), vmulq_s16(transmute!(vmovl_high_u8(codes[i])), vmovl_high_s8(input[i])))
    };
    transmute!(vpaddq_s32(vpaddq_s32(fours(0), fours(1)), vpaddq_s32(fours(2), fours(3))))
}

#[inline]
#[target_feature(enable = "neon")]
fn round_words(words: int32x4_t) -> int32x4_t {
    let bits = transmute!(vcvtq_f32_s32(words));
    let odd = vandq_u32(vshrq_n_u32::<13>(bits), vdupq_n_u32(1));
    let raised = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0xfff)), odd);
    vcvtq_s32_f32(transmute!(vandq_u32(raised, vdupq_n_u32(!0x1fff))))
}

#[inline]
#[target_feature(enable = "neon")]
fn mul_lanes(a: uint64x2_t, b: uint64x2_t) -> uint64x2_t {
    let cross = vpaddlq_u32(vmulq_u32(transmute!(a), vrev64q_u32(transmute!(b))));
    vmlal_u32(vshlq_n_u64::<32>(cross), vmovn_u64(a), vmovn_u64(b))
}

#[inline]
#[target_feature(enable = "neon")]
fn mul_low(a: int64x2_t, b: int64x2_t) -> int64x2_t {
    vmull_s32(vmovn_s64(a), vmovn_s64(b))
}

pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    for (run, bits) in runs.zip(bits.as_chunks_mut().0) {
        let ([a, b], places): ([uint8x16_t; 2], _) = (transmute!(*run), transmute!([[0_i8, 1, 2, 3, 4, 5, 6, 7]; 2]));
        // SAFETY: every CPU of this target has NEON.
        let packed = unsafe {
            let placed = |codes| vshlq_u8(vandq_u8(codes, vdupq_n_u8(1)), places);
            let twos = vpaddq_u8(placed(a), placed(b));
            let fours = vpaddq_u8(twos, twos);
            vgetq_lane_u32::<0>(transmute!(vpaddq_u8(fours, fours)))
        };
        *bits = packed.to_le_bytes();
    }
}
