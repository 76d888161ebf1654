//! Weight files: their architecture, matrices and identity.

mod description;
pub mod gguf;
mod identity;
pub(crate) mod lists;
mod llama;
mod matrix;
pub mod quant;
mod vocabulary;
mod weights;

pub(crate) use description::MAX_MATRICES;
pub use description::{Description, MAX_WIDTH, Matrix, MatrixInfo, Role, RowNorms, SamplingDefaults, Shape};
pub use matrix::WeightMatrix;
pub use vocabulary::{Splitter, TokenKind, TokenizerModel, Vocabulary};
pub use weights::Model;
