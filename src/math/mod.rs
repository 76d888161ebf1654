//! Arithmetic that gives the same bits on every CPU and at every SIMD level.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod codes;
pub mod field;
pub mod float;
pub mod grid;
pub mod reals;
mod simd;
pub(crate) mod tile;

pub use simd::Isa;
pub(crate) use simd::vectorised;
