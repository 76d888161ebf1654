//! A model file that opens gives a key that reads back.

use crate::model::{self, File};
use crate::{Target, quiet};
use commitllm::verifier::Key;

/// The input is the file.
pub const TARGET: Target = Target { name: "gguf", run, seeds: || vec![File::scored().bytes(), File::merged().bytes()] };

fn run(input: &[u8]) -> bool {
    let Ok(model) = model::open(input) else { return false };
    let file = Key::from_seed(&model, [1; 32], &quiet).encode();
    assert_eq!(Key::decode(&file).unwrap().encode(), file);
    true
}
