//! Kernels over 8-bit codes.

#[cfg(target_arch = "x86_64")]
use super::{Isa, avx2, avx512};

/// Codes that share one weight scale, in every quantised type.
pub const GROUP: usize = 16;

/// [`group_dots`] works on whole multiples of this many codes.
pub const STRIDE: usize = 256;

/// The dot product of each [`GROUP`] of weight codes with the input's.
pub fn group_dots(weights: &[u8], input: &[i8], dots: &mut [i32]) {
    assert!(weights.len().is_multiple_of(STRIDE) && input.len() == weights.len() && dots.len() * GROUP == input.len());
    #[cfg(target_arch = "x86_64")]
    match Isa::current() {
        // SAFETY: `current` names only what the CPU has.
        Isa::Avx512 => return unsafe { avx512::group_dots(weights, input, dots) },
        // SAFETY: as above.
        Isa::Avx2 => return unsafe { avx2::group_dots(weights, input, dots) },
        Isa::Portable => {}
    }
    for ((dot, weights), input) in dots.iter_mut().zip(weights.as_chunks::<GROUP>().0).zip(input.as_chunks::<GROUP>().0)
    {
        *dot = weights.iter().zip(input).map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
    }
}

/// Packs the low bit of each code, first code in the lowest bit. `runs` yields 32 codes for each 4 bytes of `bits`.
pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if Isa::current() >= Isa::Avx2 {
        // SAFETY: `current` names only what the CPU has.
        return unsafe { avx2::pack_low_bits(runs, bits) };
    }
    for (eight, byte) in runs.flat_map(|run| run.as_chunks().0).zip(bits) {
        // The multiplication gathers the eight bits in the top byte.
        *byte = ((u64::from_le_bytes(*eight) & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
}

/// Replaces each code, which is below 16, with its entry of a table. There is a multiple of 32 of them.
pub fn look_up(table: &[u8; 16], codes: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if Isa::current() >= Isa::Avx2 {
        // SAFETY: `current` names only what the CPU has.
        return unsafe { avx2::look_up(table, codes) };
    }
    codes.iter_mut().for_each(|code| *code = table[usize::from(*code & 15)]);
}
