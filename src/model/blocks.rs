//! The blocks of each quantised type, read as a [`Strip`].

use super::quant::WeightType;
use super::strip::{Factors, Offsets, STRIP, Strip};
use crate::math::grid::WEIGHT_EXPONENT;
use crate::math::vector::{EACH_BYTE, Vector, at};
use zerocopy::transmute;

/// How a type lays out its blocks.
pub trait Blocks {
    /// Every code is below 2^this.
    const CODE_BITS: u32;
    /// Bytes in a strip.
    const BYTES: usize;

    /// Reads that many bytes.
    fn read<V: Vector>(bytes: &[u8]) -> Strip<V>;
}

/// Work on rows of any quantised type.
pub trait Pass {
    fn run<B: Blocks>(self);
}

/// The most bytes in a strip.
pub const MAX_BYTES: usize = WeightType::Q8_0.row_bytes(STRIP);

/// Makes each type's [`Blocks`] from the bits of its codes and the expression that reads a strip.
macro_rules! layouts {
    ($($kind:ident, $bits:literal bits: |$bytes:pat_param| $read:expr;)+) => {
        /// Runs a pass on a type that has codes.
        pub fn run(kind: WeightType, pass: impl Pass) {
            match kind {
                WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!("floats have no codes"),
                $(WeightType::$kind => {
                    struct Layout;
                    impl Blocks for Layout {
                        const CODE_BITS: u32 = $bits;
                        const BYTES: usize = WeightType::$kind.row_bytes(STRIP);

                        #[inline(always)]
                        fn read<V: Vector>(bytes: &[u8]) -> Strip<V> {
                            let $bytes = &bytes[..Self::BYTES];
                            $read
                        }
                    }
                    pass.run::<Layout>()
                })+
            }
        }
    };
}

layouts! {
    Q4_0, 4 bits: |bytes| biased(bytes, nibbles(bytes, 18, 2), 8);
    Q5_0, 5 bits: |bytes| biased(bytes, five_bits(bytes, 22, 2), 16);
    Q4_1, 4 bits: |bytes| shifted(bytes, nibbles(bytes, 20, 4));
    Q5_1, 5 bits: |bytes| shifted(bytes, five_bits(bytes, 24, 4));
    Q8_0, 8 bits: |bytes| biased(bytes, signed_bytes(bytes, 34, 2), 128);
    IQ4_NL, 8 bits: |bytes| biased(bytes, look_up(nibbles(bytes, 18, 2), &NONLINEAR), 128);
    MXFP4, 8 bits: |bytes| minifloats(bytes);
    I8, 8 bits: |bytes| integers(bytes);
    Q2_K, 2 bits: |block| two_bit_block(block);
    Q3_K, 3 bits: |block| three_bit_block(block);
    Q4_K, 4 bits: |block| block_with_minimum(block, false);
    Q5_K, 5 bits: |block| block_with_minimum(block, true);
    Q6_K, 6 bits: |block| six_bit_block(block);
    IQ4_XS, 8 bits: |block| nonlinear_block(block);
}

/// An array of an expression's value at each index. A closure would not get its caller's instruction set.
macro_rules! each {
    ($index:ident in [$($value:literal),+] => $body:expr) => {
        [$({
            let $index: usize = $value;
            $body
        }),+]
    };
}

/// The levels that the codes of IQ4_NL and IQ4_XS stand for.
const NONLINEAR: [u8; 16] = unsigned([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of a 4-bit float.
const MINIFLOATS: [u8; 16] = unsigned([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

const fn unsigned(levels: [i8; 16]) -> [u8; 16] {
    (u128::from_le_bytes(transmute!(levels)) ^ u128::from_le_bytes([0x80; 16])).to_le_bytes()
}

/// The power of two that the first byte of an MXFP4 block gives its doubled values.
pub const fn minifloat_exponent(block: &[u8]) -> i64 {
    block[0] as i64 - 128
}

/// That power as an `f16`. One below the grid becomes 0, and one of 2^16 or more stays there.
static MINIFLOAT_SCALES: [u16; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = match minifloat_exponent(&[byte as u8]) + WEIGHT_EXPONENT {
            ..0 => 0,
            bit @ 0..10 => 1 << bit,
            bit @ 10..40 => (bit as u16 - 9) << 10,
            40.. => 31 << 10,
        };
        byte += 1;
    }
    table
};

#[inline(always)]
fn half(bytes: &[u8], start: usize) -> u16 {
    u16::from_le_bytes(*at(bytes, start))
}

#[inline(always)]
fn word(bytes: &[u8], start: usize) -> u64 {
    u32::from_le_bytes(*at(bytes, start)).into()
}

/// The same 32 bytes for both runs of a vector.
#[inline(always)]
fn twice<V: Vector>(bytes: &[u8], start: usize) -> V {
    V::from_halves([at(bytes, start); 2])
}

/// Moves `width` bits of each byte to bit `to`, and clears the others. They come from one place in each group: all
/// below `to`, or none.
#[inline(always)]
fn group_field<V: Vector>(bytes: V, from: [usize; 4], width: usize, to: usize) -> V {
    let counts = V::from_lanes(each!(lane in [0, 1, 2, 3, 4, 5, 6, 7] => from[lane / 2].abs_diff(to) as i64));
    let moved = if from[0] < to { bytes.shl(counts) } else { bytes.shr(counts) };
    moved.and(V::splat(((((1 << width) - 1) << to) * EACH_BYTE) as i64))
}

/// The same from one place in each run.
#[inline(always)]
fn field<V: Vector>(bytes: V, [first, second]: [usize; 2], width: usize, to: usize) -> V {
    group_field(bytes, [first, first, second, second], width, to)
}

/// Eight runs of 16 bytes, `step` apart. The low nibbles of each come first.
#[inline(always)]
fn nibbles<V: Vector>(bytes: &[u8], step: usize, start: usize) -> [V; 4] {
    each!(pair in [0, 1, 2, 3] => {
        let start = start + 2 * pair * step;
        group_field(V::from_repeated([at(bytes, start), at(bytes, start + step)]), [0, 4, 0, 4], 4, 0)
    })
}

/// The same, each after four bytes that hold its fifth bits.
#[inline(always)]
fn five_bits<V: Vector>(bytes: &[u8], step: usize, start: usize) -> [V; 4] {
    let low = nibbles::<V>(bytes, step, start + 4);
    each!(pair in [0, 1, 2, 3] => {
        let start = start + 2 * pair * step;
        low[pair].or(V::from_bits(word(bytes, start) | word(bytes, start + step) << 32, 16))
    })
}

/// Eight runs of 32 signed bytes, `step` apart.
#[inline(always)]
fn signed_bytes<V: Vector>(bytes: &[u8], step: usize, start: usize) -> [V; 4] {
    each!(pair in [0, 1, 2, 3] => {
        let start = start + 2 * pair * step;
        V::from_halves([at(bytes, start), at(bytes, start + step)]).xor(V::splat((0x80 * EACH_BYTE) as i64))
    })
}

/// 64 bytes, of which each half holds four runs, two bits to a run.
#[inline(always)]
fn bit_pairs<V: Vector>(bytes: &[u8]) -> [V; 4] {
    each!(pair in [0, 1, 2, 3] => field(twice(bytes, pair / 2 * 32), [pair % 2 * 4, pair % 2 * 4 + 2], 2, 0))
}

/// Adds bit `to` to the codes, from 32 bytes that hold one bit of each run.
#[inline(always)]
fn with_top_bits<V: Vector>(codes: [V; 4], bytes: &[u8], to: usize) -> [V; 4] {
    each!(pair in [0, 1, 2, 3] => codes[pair].or(field(twice(bytes, 0), [2 * pair, 2 * pair + 1], 1, to)))
}

#[inline(always)]
fn look_up<V: Vector>(codes: [V; 4], table: &[u8; 16]) -> [V; 4] {
    each!(pair in [0, 1, 2, 3] => codes[pair].look_up(table))
}

/// The `f16` at one place in each of eight blocks.
#[inline(always)]
fn halves(blocks: &[u8], start: usize) -> [u16; 8] {
    each!(block in [0, 1, 2, 3, 4, 5, 6, 7] => half(blocks, block * (blocks.len() / 8) + start))
}

/// Blocks of 32 that start with their scale.
#[inline(always)]
fn biased<V: Vector>(blocks: &[u8], codes: [V; 4], zero: i16) -> Strip<V> {
    Strip { codes, scales: Factors::halves(halves(blocks, 0)), offsets: Offsets::Zero(zero) }
}

/// Q4_1 and Q5_1: blocks of 32 that start with their scale and their lowest value.
#[inline(always)]
fn shifted<V: Vector>(blocks: &[u8], codes: [V; 4]) -> Strip<V> {
    let offsets = Offsets::Own(Factors::halves(halves(blocks, 2)).negated());
    Strip { codes, scales: Factors::halves(halves(blocks, 0)), offsets }
}

/// MXFP4: a power of two for each 32.
#[inline(always)]
fn minifloats<V: Vector>(blocks: &[u8]) -> Strip<V> {
    let scales = each!(block in [0, 1, 2, 3, 4, 5, 6, 7] => MINIFLOAT_SCALES[usize::from(blocks[17 * block])]);
    let codes = look_up(nibbles(blocks, 17, 1), &MINIFLOATS);
    Strip { codes, scales: Factors::halves(scales), offsets: Offsets::Zero(128) }
}

/// I8, whose scale is one step of the grid: the smallest `f16`.
#[inline(always)]
fn integers<V: Vector>(bytes: &[u8]) -> Strip<V> {
    Strip { codes: signed_bytes(bytes, 32, 0), scales: Factors::halves([1; 8]), offsets: Offsets::Zero(128) }
}

/// Q2_K: a byte for each group, with a multiplier for the scale and one for the minimum, then the codes.
#[inline(always)]
fn two_bit_block<V: Vector>(block: &[u8]) -> Strip<V> {
    let (both, nibble) = (V::words(transmute!(*at::<16>(block, 0))), V::splat(15 << 32 | 15));
    Strip {
        codes: bit_pairs(&block[16..]),
        scales: Factors::for_groups(half(block, 80), both.and(nibble)),
        offsets: Offsets::Own(Factors::for_groups(half(block, 82), both.shr(V::splat(4)).and(nibble))),
    }
}

/// Q3_K: the codes' third bits, their low two, and a 6-bit multiplier for each group, in which 32 stands for zero.
#[inline(always)]
fn three_bit_block<V: Vector>(block: &[u8]) -> Strip<V> {
    let (low, high) = (u64::from_le_bytes(*at(block, 96)), word(block, 104));
    let tops = high | high >> 2 << 32;
    let bytes = each!(i in [0, 1] => low >> (4 * i) & (15 * EACH_BYTE) | (tops >> (4 * i) & (3 * EACH_BYTE)) << 4);
    let multipliers = V::words(transmute!(bytes)).add_words(V::words([-32; 16]));
    let codes = with_top_bits(bit_pairs(&block[32..]), block, 2);
    Strip { codes, scales: Factors::for_groups(half(block, 108), multipliers), offsets: Offsets::Zero(4) }
}

/// Q4_K and Q5_K: each run has a 6-bit multiplier for the scale and one for the minimum.
#[inline(always)]
fn block_with_minimum<V: Vector>(block: &[u8], has_fifth_bits: bool) -> Strip<V> {
    let low = each!(pair in [0, 1, 2, 3] => field(twice(block, block.len() - 128 + 32 * pair), [0, 4], 4, 0));
    let [scales, minimums] = each!(i in [0, 1] => {
        // The first four multipliers fill a word's low six bits; the rest take its top two, and a nibble.
        let (own, nibbles) = (word(block, 4 + 4 * i), word(block, 12) >> (4 * i));
        let multipliers = own & 0x3f3f_3f3f | (nibbles & 0x0f0f_0f0f | own >> 2 & 0x3030_3030) << 32;
        Factors::for_runs(half(block, 2 * i), V::lanes(transmute!(multipliers)))
    });
    let codes = if has_fifth_bits { with_top_bits(low, &block[16..], 4) } else { low };
    Strip { codes, scales, offsets: Offsets::Own(minimums) }
}

/// Q6_K: two halves of 128, each with 64 bytes of nibbles and 32 of bit pairs, and a multiplier for each group.
#[inline(always)]
fn six_bit_block<V: Vector>(block: &[u8]) -> Strip<V> {
    let codes = each!(pair in [0, 1, 2, 3] => {
        let (low, high, from) = (V::new(*at(block, pair / 2 * 64)), twice(block, 128 + pair / 2 * 32), pair % 2 * 4);
        field(low, [from; 2], 4, 0).or(field(high, [from, from + 2], 2, 4))
    });
    let scales = Factors::for_groups(half(block, 208), V::words(transmute!(*at::<16>(block, 192))));
    Strip { codes, scales, offsets: Offsets::Zero(32) }
}

/// IQ4_XS: the codes of IQ4_NL, and a 6-bit multiplier for each run, in which 32 stands for zero.
#[inline(always)]
fn nonlinear_block<V: Vector>(block: &[u8]) -> Strip<V> {
    let low = V::splat(word(block, 4) as i64).shr(V::from_lanes([0, 4, 8, 12, 16, 20, 24, 28]));
    let high = V::splat(i64::from(half(block, 2)) << 4).shr(V::from_lanes([0, 2, 4, 6, 8, 10, 12, 14]));
    let multipliers = low.and(V::splat(15)).or(high.and(V::splat(0x30))).sub(V::splat(32));
    let codes = look_up(nibbles(block, 16, 8), &NONLINEAR);
    Strip { codes, scales: Factors::for_runs(half(block, 0), multipliers), offsets: Offsets::Zero(128) }
}
