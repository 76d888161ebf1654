//! The bytes of a rounding record: every block's scale, then the codes or only their low bits.
//!
//! An input that is not rounded is recorded as it is. Otherwise its error would pass through the next matrix, and
//! no bound from norms alone survives that.

use super::Rounding;
use crate::math::codes::pack_low_bits;
use crate::math::{float, vectorised};

impl Rounding {
    /// Elements in a block.
    pub const fn block(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Q8_0 => 32,
            Self::Q8K => 256,
        }
    }

    const fn scale_bytes(self) -> usize {
        if matches!(self, Self::Q8_0) { 2 } else { 4 }
    }

    /// Bytes in a row as an engine hands it over, in ggml's layout of blocks.
    pub const fn engine_bytes(self, columns: usize) -> usize {
        match self {
            Self::Float => 4 * columns,
            Self::Q8_0 => columns / 32 * 34,
            Self::Q8K => columns / 256 * 292,
        }
    }

    /// Bytes in a row's record.
    pub const fn record_bytes(self, columns: usize, whole: bool) -> usize {
        match self {
            Self::Float => 4 * columns,
            _ => columns / self.block() * self.scale_bytes() + if whole { columns } else { columns / 8 },
        }
    }
}

/// Reduces an engine's row to its record.
pub fn encode(rounding: Rounding, whole: bool, row: &[u8], record: &mut [u8]) {
    match rounding {
        Rounding::Float => record.copy_from_slice(row),
        Rounding::Q8_0 => encode_blocks::<34, 2, 32>(row.as_chunks().0, whole, record),
        Rounding::Q8K => encode_blocks::<292, 4, 256>(row.as_chunks().0, whole, record),
    }
}

/// Scales are stored unsigned, since maxima of opposite sign can nearly tie. A negative one flips its codes, which
/// leaves their low bits alone.
fn encode_blocks<const SIZE: usize, const SCALE: usize, const CODES: usize>(
    blocks: &[[u8; SIZE]],
    whole: bool,
    record: &mut [u8],
) {
    let (scales, rest) = record.split_at_mut(blocks.len() * SCALE);
    for (scale, block) in scales.as_chunks_mut::<SCALE>().0.iter_mut().zip(blocks) {
        scale.copy_from_slice(&block[..SCALE]);
        scale[SCALE - 1] &= 0x7f;
    }
    if !whole {
        return pack_low_bits(blocks.iter().flat_map(|block| block[SCALE..SCALE + CODES].as_chunks().0), rest);
    }
    for (codes, block) in rest.as_chunks_mut::<CODES>().0.iter_mut().zip(blocks) {
        codes.copy_from_slice(&block[SCALE..SCALE + CODES]);
        if block[SCALE - 1] & 0x80 != 0 {
            codes.iter_mut().for_each(|code| *code = code.wrapping_neg());
        }
    }
}

vectorised! {
    /// The scales of a record in blocks, and the bytes after them.
    pub(super) fn split(rounding: Rounding, columns: usize, record: &[u8]) -> (Vec<f64>, &[u8]) {
        let (bytes, rest) = record.split_at(columns / rounding.block() * rounding.scale_bytes());
        if rounding != Rounding::Q8_0 {
            return (float::widen_f32(bytes), rest);
        }
        let mut scales = vec![0.0; bytes.len() / 2];
        for (scale, &bits) in scales.iter_mut().zip(bytes.as_chunks().0) {
            *scale = float::widen_f16(u16::from_le_bytes(bits));
        }
        (scales, rest)
    }
}
