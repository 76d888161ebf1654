//! Weight files: their architecture, matrices and identity.

mod architecture;
mod blocks;
mod checkpoint;
mod checkpoint_tokens;
mod description;
mod families;
pub mod features;
mod float_product;
mod fold;
pub mod gguf;
mod identity;
pub(crate) mod lists;
mod matrix;
mod product;
pub mod quant;
mod rope;
mod settings;
mod strip;
mod tensors;
mod unpacked;
mod vocabulary;
mod weights;

pub(crate) use description::MAX_MATRICES;
pub use description::{Description, Experts, MAX_WIDTH, Matrix, MatrixInfo, Role, RowNorms, SamplingDefaults, Shape};
pub use matrix::WeightMatrix;
pub use vocabulary::{Splitter, TokenKind, TokenizerModel, Vocabulary};
pub use weights::Model;
