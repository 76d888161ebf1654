//! A vector of 64 bytes, so that a kernel is written once for all instruction sets.

use super::reals::FloatFormat;
#[cfg(target_arch = "x86_64")]
use super::{Isa, avx2, avx512};

/// A byte times this fills a lane.
pub const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// Bytes in a cache line.
const LINE: usize = 64;

/// How far a stream of weights is fetched ahead of its use, in bytes.
const AHEAD: usize = 8192;

/// 64 bytes, 16 words of 32 bits or 8 lanes of 64 bits. A lane's low word comes first, and all arithmetic wraps.
///
/// Only [`dispatch`] names the types that have this trait, so code that has one runs on a CPU with its instructions.
pub trait Vector: Copy {
    /// These bytes.
    fn new(bytes: [u8; 64]) -> Self;
    /// Two runs of bytes, end to end.
    fn from_halves(halves: [&[u8; 32]; 2]) -> Self;
    /// Two runs of bytes, each twice in a row.
    fn from_repeated(quarters: [&[u8; 16]; 2]) -> Self;
    /// A byte of `value` for each bit that is set, and zero for the others.
    fn from_bits(bits: u64, value: u8) -> Self;
    /// A word for each number.
    fn words(numbers: [i8; 16]) -> Self;
    /// A lane for each number.
    fn lanes(numbers: [i8; 8]) -> Self;
    /// The same lane throughout.
    fn splat(lane: i64) -> Self;
    /// A lane for each `f16`, as [`super::reals::split_half`] gives them: the mantissas, and the shifts.
    fn split_halves(halves: [u16; 8]) -> [Self; 2];
    /// A word for each of the first 16 floats: its nearest point of the grid, or `i32::MIN` if no other word is that.
    fn on_grid(format: FloatFormat, floats: &[u8]) -> Self;
    /// Its bytes.
    fn bytes(self) -> [u8; 64];

    /// Bit by bit.
    fn and(self, other: Self) -> Self;
    /// Bit by bit.
    fn or(self, other: Self) -> Self;
    /// Bit by bit.
    fn xor(self, other: Self) -> Self;
    /// Replaces each byte, which is below 16, with its entry of a table.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// A word for the dot product of each 16 codes with the input's. The codes are unsigned and below 2^`bits`.
    fn dots(codes: [Self; 4], bits: u32, input: &[i8; 256]) -> Self;

    /// Word by word.
    fn add_words(self, other: Self) -> Self;
    /// Word by word.
    fn min_words(self, other: Self) -> Self;
    /// Multiplies words that fit in an `i16`.
    fn times(self, factor: i16) -> Self;
    /// Rounds words within ±2^24 to eleven significant bits, ties to even.
    fn round_words(self) -> Self;

    /// Lane by lane.
    fn add(self, other: Self) -> Self;
    /// Lane by lane.
    fn sub(self, other: Self) -> Self;
    /// Lane by lane.
    fn mul(self, other: Self) -> Self;
    /// The whole product of each lane's low word, which is signed, with the other's.
    fn mul_low(self, other: Self) -> Self;
    /// Lane by lane, by less than 64.
    fn shl(self, counts: Self) -> Self;
    /// Lane by lane, by less than 64. Zeros come in.
    fn shr(self, counts: Self) -> Self;

    /// [`Self::dots`] of codes in which 128 stands for zero. The input has no −128, and `sums` are those of its groups.
    #[inline(always)]
    fn signed_dots(codes: [Self; 4], input: &[i8; 256], sums: Self) -> Self {
        Self::dots(codes, 8, input).add_words(sums.times(-128))
    }

    /// Moves each lane's high word down.
    #[inline(always)]
    fn high(self) -> Self {
        self.shr(Self::splat(32))
    }

    /// Whether any word is `i32::MIN`.
    #[inline(always)]
    fn has_least_word(self) -> bool {
        let words: [i32; 16] = zerocopy::transmute!(self.bytes());
        words.contains(&i32::MIN)
    }

    /// Its lanes.
    #[inline(always)]
    fn to_lanes(self) -> [i64; 8] {
        zerocopy::transmute!(self.bytes())
    }

    /// These lanes.
    #[inline(always)]
    fn from_lanes(lanes: [i64; 8]) -> Self {
        Self::new(zerocopy::transmute!(lanes))
    }
}

/// Implements methods of [`Vector`] by instructions that only some CPUs have.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! by_instructions {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name $arguments -> $result {
            // SAFETY: only `run` names this type, and its caller has checked the CPU. No body touches a pointer.
            unsafe { $body }
        }
    )+};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use by_instructions;

/// Work for any [`Vector`]. `run`, and all that it calls with one, must be `#[inline(always)]`.
pub trait Kernel {
    /// Does the work.
    fn run<V: Vector>(self);
}

/// Runs a kernel on the instruction set in use.
pub fn dispatch(kernel: impl Kernel) {
    #[cfg(target_arch = "x86_64")]
    match Isa::current() {
        // SAFETY: `current` names only what the CPU has.
        Isa::Avx512 => return unsafe { avx512::run(kernel) },
        // SAFETY: as above.
        Isa::Avx2 => return unsafe { avx2::run(kernel) },
        Isa::Portable => {}
    }
    super::baseline::run(kernel);
}

/// The bytes from `start` on, as an array.
#[inline(always)]
pub fn at<const COUNT: usize>(bytes: &[u8], start: usize) -> &[u8; COUNT] {
    &bytes[start..start + COUNT].as_chunks().0[0]
}

/// Fetches what a pass will read some time after `bytes`. The CPU's own prefetcher stops at the end of each page.
#[inline(always)]
pub fn fetch_ahead(bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(LINE) {
        let address = bytes.as_ptr().wrapping_add(AHEAD + line * LINE);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every such CPU has the instruction, and it faults at no address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }
}
