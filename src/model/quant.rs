//! The weight types, decoded to integers on the grid of 2^-24.

use crate::math::reals::{FloatFormat, split_half};
use borsh::{BorshDeserialize, BorshSerialize};

/// How a matrix is stored. The discriminants are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
#[allow(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
pub enum WeightType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    /// W8A8. Its codes count as points of the grid, and each row's scale applies after the product.
    I8 = 24,
    BF16 = 30,
    MXFP4 = 39,
}

/// The name of one of ggml's types, supported or not.
pub fn type_name(ggml_type: u32) -> String {
    const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
        IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4";
    let name = NAMES.split_whitespace().nth(ggml_type as usize).filter(|&name| name != "-");
    name.map_or_else(|| format!("number {ggml_type}"), String::from)
}

impl WeightType {
    /// The type with this number, if it is supported.
    pub fn from_ggml(number: u32) -> Option<Self> {
        Self::try_from_slice(&[number.try_into().ok()?]).ok()
    }

    /// Weights and bytes in a block.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::MXFP4 => (32, 17),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::I8 => (32, 32),
            Self::Q8_0 => (32, 34),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::IQ4_XS => (256, 136),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    /// Its format, if it has no codes.
    pub const fn float_format(self) -> Option<FloatFormat> {
        match self {
            Self::F32 => Some(FloatFormat::F32),
            Self::F16 => Some(FloatFormat::F16),
            Self::BF16 => Some(FloatFormat::BF16),
            _ => None,
        }
    }

    /// Whether every weight that it can hold lies on the grid.
    pub const fn is_on_grid(self) -> bool {
        !matches!(self, Self::F32 | Self::BF16 | Self::MXFP4)
    }

    /// Bytes in a row of whole blocks.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block().0 * self.block().1
    }
}

/// An `f16` in units of 2^-24. Infinity and NaN come out at 2^40 or more.
#[inline(always)]
pub fn half_on_grid(bytes: [u8; 2]) -> i64 {
    let (mantissa, shift) = split_half(u16::from_le_bytes(bytes));
    i64::from(mantissa) << shift
}

/// What a key sums up for each row: the weights, and for a kernel that takes block sums the negated offset of each 32.
/// For a kernel that rounds the weights' factors to halves, a second part has the same again as that sees it.
#[derive(Clone, Copy)]
pub struct Fold {
    /// Weights in a row.
    pub columns: usize,
    /// Whether a part has offsets.
    pub offsets: bool,
    /// Whether there is a second part.
    pub halves: bool,
}

impl Fold {
    /// Entries in a part.
    pub fn part_length(self) -> usize {
        self.columns + if self.offsets { self.columns / 32 } else { 0 }
    }

    /// Entries in all.
    pub fn length(self) -> usize {
        self.part_length() * (1 + usize::from(self.halves))
    }
}
