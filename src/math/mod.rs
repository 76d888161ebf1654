//! Arithmetic that gives the same bits on every CPU and at every SIMD level.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "plain.rs")]
mod baseline;
pub mod codes;
pub mod field;
pub mod float;
pub mod grid;
pub mod reals;
mod simd;
pub(crate) mod tile;
pub(crate) mod vector;

pub use simd::Isa;
pub(crate) use simd::vectorised;
pub use vector::fetch_ahead;
