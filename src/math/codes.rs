//! Kernels over 8-bit codes.

#[cfg(target_arch = "x86_64")]
use super::{Isa, avx2};

/// Packs the low bit of each code, first code in the lowest bit. `runs` yields 32 codes for each 4 bytes of `bits`.
pub fn pack_low_bits<'a>(runs: impl Iterator<Item = &'a [u8; 32]>, bits: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if Isa::current() >= Isa::Avx2 {
        // SAFETY: `current` names only what the CPU has.
        return unsafe { avx2::pack_low_bits(runs, bits) };
    }
    super::baseline::pack_low_bits(runs, bits);
}
