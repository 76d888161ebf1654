//! Floating point from IEEE basic operations in a fixed order, never from the platform's maths library.

/// The unit roundoff of `f32`, in which engines compute.
pub const U: f64 = 1.0 / (1 << 24) as f64;

/// Adding this to a value within ±2^51 rounds it to an integer, ties to even, and leaves that in the low bits.
const ROUNDER: f64 = (3_u64 << 51) as f64;

/// The nearest integer to a value within ±2^51, ties to even.
#[inline(always)]
pub fn round(value: f64) -> f64 {
    (value + ROUNDER) - ROUNDER
}

/// [`round`], as an integer.
#[inline(always)]
pub fn round_to_int(value: f64) -> i64 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i64
}

/// `value as f64`, in a form that vectorises without AVX-512.
#[inline(always)]
pub fn from_int(value: i64) -> f64 {
    // Each half goes into the low bits of a float. Only the last addition rounds.
    let (biased, high_base, low_base) = (value as u64 ^ 1 << 63, power_of_two(84), power_of_two(52));
    let high = f64::from_bits(biased >> 32 | high_base.to_bits()) - (high_base + power_of_two(63) + low_base);
    high + f64::from_bits(biased & 0xffff_ffff | low_base.to_bits())
}

/// 2^`exponent`, for the exponents of normal numbers.
#[inline(always)]
pub fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

/// The least n with `value` < 2^n, for a positive normal value.
pub fn bit_length(value: f64) -> i64 {
    (value.to_bits() >> 52) as i64 - 1022
}

/// The largest power of two that is no more than a normal value's magnitude.
#[inline(always)]
fn binade(value: f64) -> f64 {
    f64::from_bits(value.to_bits() & (0x7ff << 52))
}

/// Half the distance from an `f16` value to the next one away from zero.
#[inline(always)]
pub fn half_ulp_f16(value: f64) -> f64 {
    larger(binade(value), power_of_two(-14)) * power_of_two(-11)
}

/// The same for a bfloat16.
#[inline(always)]
pub fn half_ulp_bf16(value: f64) -> f64 {
    larger(binade(value), power_of_two(-126)) * power_of_two(-8)
}

/// The nearest value of a format whose values lie twice `half_ulp` apart here, ties to even.
#[inline(always)]
fn round_with(value: f64, half_ulp: f64) -> f64 {
    let rounder = 2.0 * half_ulp * ROUNDER;
    (value + rounder) - rounder
}

/// The nearest `f16`, as if that never overflowed.
#[inline(always)]
pub fn round_to_f16(value: f64) -> f64 {
    round_with(value, half_ulp_f16(value))
}

/// The nearest bfloat16.
#[inline(always)]
pub fn round_to_bf16(value: f64) -> f64 {
    round_with(value, half_ulp_bf16(value))
}

/// The larger of two values, or the first if it is NaN.
#[inline(always)]
pub fn larger(value: f64, floor: f64) -> f64 {
    if value < floor { floor } else { value }
}

/// The r within ±ln √2 and the power of two whose product with e^r is e^`x`, for `x` clamped to ±700.
#[inline(always)]
fn reduce_exponent(x: f64) -> (f64, f64) {
    let above = larger(x, -700.0);
    let clamped = if above > 700.0 { 700.0 } else { above };
    let halvings = clamped * std::f64::consts::LOG2_E;
    (clamped - round(halvings) * std::f64::consts::LN_2, power_of_two(round_to_int(halvings)))
}

/// 1/(1 + e^−`x`) within a relative 1e-11, for `x` from −700 up. Below that it stays as it is there.
#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    // Padé's quotient for e^r shares the one division.
    let (r, power) = reduce_exponent(x);
    let (even, odd) = (1680.0 + r * r * (180.0 + r * r), r * (840.0 + 20.0 * (r * r)));
    let rising = (even + odd) * power;
    rising / (rising + (even - odd))
}

/// e^`x` within a relative 1e-11. It is 0 below −700, and stays at e^700 above 700.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (r, power) = reduce_exponent(x);
    let mut series = 1.0 / 362_880.0;
    for factorial in [40_320.0, 5_040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * r + 1.0 / factorial;
    }
    if x < -700.0 { 0.0 } else { series * power }
}

/// tanh `x` within a relative 1e-10.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let (square, decay) = (x * x, exp(-2.0 * x.abs()));
    // Near 0 the quotient would cancel.
    let series = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    if x.abs() < 0.08 { series } else { ((1.0 - decay) / (1.0 + decay)).copysign(x) }
}

/// `Σ term(a[i], b[i])`. Term i goes to accumulator i mod 16, and the accumulators are folded in halves.
#[inline(always)]
pub fn sum_of<A: Copy, B: Copy>(a: &[A], b: &[B], term: impl Fn(A, B) -> f64) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b[..a.len()].as_chunks::<16>());
    let mut lanes = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    if !a_rest.is_empty() {
        let mut rest = [0.0; 16];
        for ((lane, &a), &b) in rest.iter_mut().zip(a_rest).zip(b_rest) {
            *lane = term(a, b);
        }
        for lane in 0..16 {
            lanes[lane] += rest[lane];
        }
    }
    fold_lanes(lanes)
}

#[inline(always)]
fn fold_lanes(lanes: [f64; 16]) -> f64 {
    // A store that straddles cache lines would stall the loads below.
    #[repr(align(64))]
    struct Aligned([f64; 16]);
    // Without the barrier LLVM lets the shape of this fold narrow the vectors of the loop before it.
    let Aligned(lanes) = std::hint::black_box(Aligned(lanes));
    let eight: [f64; 8] = std::array::from_fn(|i| lanes[i] + lanes[i + 8]);
    let four: [f64; 4] = std::array::from_fn(|i| eight[i] + eight[i + 4]);
    (four[0] + four[2]) + (four[1] + four[3])
}

/// The dot product, summed as [`sum_of`] does.
#[inline(always)]
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    sum_of(a, b, |a, b| a * b)
}

/// The largest magnitude among some values: 0 if there are none, NaN if any is NaN.
#[inline(always)]
pub fn largest(values: impl Iterator<Item = f64>) -> f64 {
    // Magnitudes order as their bits do, with NaN above infinity, and an integer maximum vectorises.
    f64::from_bits(values.fold(0, |most, value| most.max(magnitude_bits(value))) as u64)
}

/// Orders as the magnitude does. It is signed, since AVX2 compares no unsigned integers.
#[inline(always)]
fn magnitude_bits(value: f64) -> i64 {
    value.to_bits() as i64 & i64::MAX
}

/// The highest of some values that is not NaN, or −∞.
#[inline(always)]
pub fn highest(values: &[f64]) -> f64 {
    // Flipping the magnitudes of negative values orders them all as integers.
    let flip = |bits: i64| bits ^ (bits >> 63 & i64::MAX);
    let key = |value: f64| flip(larger(f64::NEG_INFINITY, value).to_bits() as i64);
    f64::from_bits(flip(values.iter().fold(key(f64::NEG_INFINITY), |most, &value| most.max(key(value)))) as u64)
}

/// Widens little-endian `f32` values.
#[inline(always)]
pub fn widen_f32(bytes: &[u8]) -> Vec<f64> {
    let mut values = Vec::new();
    append(&mut values, bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()));
    values
}

/// [`Vec::extend`], in a loop that is always inlined and so vectorises with its caller.
#[inline(always)]
pub fn append<T>(list: &mut Vec<T>, items: impl ExactSizeIterator<Item = T>) {
    list.reserve(items.len());
    let mut length = list.len();
    for (place, item) in list.spare_capacity_mut().iter_mut().zip(items) {
        place.write(item);
        length += 1;
    }
    // SAFETY: the loop has written every element up to there.
    unsafe { list.set_len(length) }
}

/// Widens the bits of an `f16`. Infinities become NaN.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f64 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let normal = f32::from_bits((magnitude << 13) + (112 << 23));
    // A subnormal has no leading 1 and twice the unit, which gives less only there.
    let subnormal = (normal + normal) - 1.0 / 16384.0;
    let not_finite = if magnitude < 0x7c00 { 0 } else { f32::NAN.to_bits() };
    f32::from_bits(if subnormal < normal { subnormal } else { normal }.to_bits() | not_finite | sign).into()
}

/// Widens the bits of a bfloat16.
#[inline(always)]
pub fn widen_bf16(bits: u16) -> f64 {
    f32::from_bits(u32::from(bits) << 16).into()
}
