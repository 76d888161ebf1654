//! `R_W`: a Merkle root over a model's metadata and tensors, whatever their order and files.

use super::gguf::{Gguf, Tensor};
use crate::hash::{Digest, Domain, MerkleTree};
use rayon::prelude::*;

/// Tensors are hashed in leaves of this size, but for the embedding table, whose leaves are its rows.
pub const LEAF_BYTES: usize = 1 << 20;

pub fn data_tree(bytes: &[u8], leaf_bytes: usize) -> MerkleTree {
    MerkleTree::new(bytes.par_chunks(leaf_bytes).map(|leaf| Domain::DATA.hash(leaf)).collect())
}

fn encode(value: &impl borsh::BorshSerialize) -> Vec<u8> {
    borsh::to_vec(value).expect("names and numbers always encode")
}

pub fn tensor_leaf(name: &str, tensor: &Tensor, data_root: Digest) -> Digest {
    Domain::TENSOR.hash(&encode(&(name, tensor.ggml_type, &tensor.dimensions, data_root)))
}

/// The root, given the leaves of the tensors in byte order of their names.
pub fn identity(gguf: &Gguf, tensor_leaves: impl Iterator<Item = Digest>) -> Digest {
    let content = gguf.metadata().filter(|(key, _)| !key.starts_with("split.") && *key != "general.alignment");
    let leaves = content.map(|(key, value)| Domain::METADATA.hash_parts(&[&encode(&key), value]));
    MerkleTree::new(leaves.chain(tensor_leaves).collect()).root()
}
