//! The bytes of a rounding record: every block's scale, then the codes or only their low bits. Where a profile has
//! several kernels for the weights the record is *tagged*: it starts with the number of its [`Rounding`], and has four
//! bytes of scales for every 32 codes.
//!
//! An input that is not rounded is recorded as it is. Otherwise its error would pass through the next matrix, and
//! no bound from norms alone survives that.

use crate::math::codes::pack_low_bits;
use crate::math::{float, vectorised};

/// What a kernel makes of its input before it multiplies. The discriminants are the tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Nothing.
    Float = 0,
    /// 8-bit codes in blocks of 32, with an `f16` scale.
    Q8_0 = 1,
    /// 8-bit codes in blocks of 256, with an `f32` scale.
    Q8K = 2,
    /// 8-bit codes in blocks of 32, with an `f32` scale.
    Single = 3,
    /// As `Q8_0`, and the weights' offsets are multiplied by an `f16` of each block's sum.
    Summed = 4,
    /// As `Summed`, and the weights' own scales and offsets are rounded to `f16` first.
    Tiled = 5,
    /// Each element to a bfloat16.
    Brain = 6,
    /// 8-bit codes with one `f32` scale for the whole row.
    Row = 7,
}

impl Rounding {
    /// Elements in a block, given those in a row.
    pub const fn block(self, columns: usize) -> usize {
        match self {
            Self::Float | Self::Brain => 1,
            Self::Q8K => 256,
            Self::Row => columns,
            _ => 32,
        }
    }

    /// Whether it gives 8-bit codes.
    pub const fn has_codes(self) -> bool {
        !matches!(self, Self::Float | Self::Brain)
    }

    /// Whether its scales are `f16`.
    pub const fn has_half_scales(self) -> bool {
        matches!(self, Self::Q8_0 | Self::Summed | Self::Tiled)
    }

    /// Whether its blocks have sums.
    pub const fn has_sums(self) -> bool {
        matches!(self, Self::Summed | Self::Tiled)
    }
}

/// The form of one stack's records.
#[derive(Clone, Copy)]
pub struct Format {
    /// The roundings that a record may have. The first is that of the rows which [`Self::encode`] takes.
    pub roundings: &'static [Rounding],
    /// The length of the input.
    pub columns: usize,
    /// Whether it holds whole codes, and not only their low bits.
    pub whole: bool,
}

/// A record in blocks, taken apart.
pub(super) struct Blocks<'a> {
    pub rounding: Rounding,
    pub scales: Vec<f64>,
    /// One for each block, if the rounding has sums.
    pub sums: Vec<f64>,
    /// The codes, or their low bits.
    pub codes: &'a [u8],
}

impl Format {
    /// Whether its records name their rounding.
    pub fn is_tagged(self) -> bool {
        self.roundings.len() > 1
    }

    /// Whether its records have codes, and of those only the low bits.
    pub fn has_low_bits(self) -> bool {
        self.roundings[0].has_codes() && !self.whole
    }

    /// Bytes in a row as a CPU engine hands it over, in ggml's layout of blocks.
    pub fn engine_bytes(self) -> usize {
        match self.roundings[0] {
            Rounding::Float | Rounding::Brain => self.bytes(),
            Rounding::Q8K => self.columns / 256 * 292,
            Rounding::Summed => self.columns / 32 * 36,
            Rounding::Row => 4 + self.columns,
            _ => self.columns / 32 * 34,
        }
    }

    /// Bytes from one block's scale to the next.
    fn scale_stride(self, rounding: Rounding) -> usize {
        match rounding {
            _ if self.is_tagged() => rounding.block(self.columns) / 8,
            Rounding::Q8_0 | Rounding::Brain => 2,
            _ => 4,
        }
    }

    /// Where the scales lie.
    fn scales(self) -> std::ops::Range<usize> {
        let (start, rounding) = (4 * usize::from(self.is_tagged()), self.roundings[0]);
        start..start + self.columns / rounding.block(self.columns) * self.scale_stride(rounding)
    }

    /// Bytes in a record.
    pub fn bytes(self) -> usize {
        match self.roundings[0] {
            Rounding::Float | Rounding::Brain => self.scales().end,
            _ => self.scales().end + if self.whole { self.columns } else { self.columns / 8 },
        }
    }

    /// The rounding of a record, unless it names one that the profile lacks.
    pub fn rounding_of(self, record: &[u8]) -> Option<Rounding> {
        let is_named = |rounding: &Rounding| !self.is_tagged() || record[..4] == (*rounding as u32).to_le_bytes();
        self.roundings.iter().copied().find(is_named)
    }

    /// Reduces an engine's row to its record.
    pub fn encode(self, row: &[u8], record: &mut [u8]) {
        if self.is_tagged() {
            record[..self.scales().end].fill(0);
            record[0] = self.roundings[0] as u8;
        }
        match self.roundings[0] {
            Rounding::Float | Rounding::Brain => record.copy_from_slice(row),
            Rounding::Q8K => {
                self.encode_blocks::<4, 4>(row.as_chunks::<292>().0.iter().map(|block| &block[..260]), record)
            }
            Rounding::Summed => {
                self.encode_blocks::<2, 4>(row.as_chunks::<36>().0.iter().map(|block| &block[..]), record)
            }
            Rounding::Row => self.encode_blocks::<4, 4>([row].into_iter(), record),
            _ => self.encode_blocks::<2, 2>(row.as_chunks::<34>().0.iter().map(|block| &block[..]), record),
        }
    }

    /// A block has `HEAD` bytes before its codes, of which the first `SCALE` are its scale. Scales are stored unsigned,
    /// since maxima of opposite sign can nearly tie. A negative one flips its codes, which leaves their low bits alone.
    fn encode_blocks<'a, const SCALE: usize, const HEAD: usize>(
        self,
        blocks: impl Iterator<Item = &'a [u8]> + Clone,
        record: &mut [u8],
    ) {
        let places = record[self.scales()].chunks_exact_mut(self.scale_stride(self.roundings[0]));
        for (head, block) in places.zip(blocks.clone()) {
            head[..HEAD].copy_from_slice(&block[..HEAD]);
            head[SCALE - 1] &= 0x7f;
        }
        let rest = &mut record[self.scales().end..];
        if !self.whole {
            return pack_low_bits(blocks.flat_map(|block| block[HEAD..].as_chunks().0), rest);
        }
        for (codes, block) in rest.chunks_exact_mut(self.roundings[0].block(self.columns)).zip(blocks) {
            codes.copy_from_slice(&block[HEAD..]);
            if block[SCALE - 1] & 0x80 != 0 {
                codes.iter_mut().for_each(|code| *code = code.wrapping_neg());
            }
        }
    }
}

vectorised! {
    /// Takes apart a record in blocks. One that names no rounding of the profile gets scales of NaN, which pass no check.
    pub(super) fn split(format: Format, record: &[u8]) -> Blocks<'_> {
        let named = format.rounding_of(record);
        let (rounding, bytes) = (named.unwrap_or(format.roundings[0]), &record[format.scales()]);
        let stride = format.scale_stride(rounding);
        let mut halves = vec![0.0; if rounding.has_half_scales() { bytes.len() / 2 } else { 0 }];
        for (half, &bits) in halves.iter_mut().zip(bytes.as_chunks().0) {
            *half = float::widen_f16(u16::from_le_bytes(bits));
        }
        let sums = halves.iter().skip(1).step_by(2).take(if rounding.has_sums() { usize::MAX } else { 0 }).copied().collect();
        let (mut scales, spacing) = match rounding.has_half_scales() {
            true => (halves, stride / 2),
            false => (float::widen_f32(bytes), stride / 4),
        };
        if spacing > 1 {
            scales = scales.into_iter().step_by(spacing).collect();
        }
        if named.is_none() {
            scales.fill(f64::NAN);
        }
        Blocks { rounding, scales, sums, codes: &record[format.scales().end..] }
    }
}
