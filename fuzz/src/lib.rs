//! What must hold for any input to each parser. libFuzzer and the seeded property tests run the same functions.
//!
//! A checksum or signature would stop nearly every mutation, so the targets make those good again with the keys in
//! `tests/samples`.

pub mod bundle;
pub mod challenge;
pub mod gguf;
pub mod key;
pub mod model;
pub mod opening;
mod reply;
pub mod request;
pub mod response;
pub mod sample;
pub mod template;

use std::path::Path;

/// One parser under test.
pub struct Target {
    /// The name of its binary, and of its folder in `corpus`.
    pub name: &'static str,
    /// Panics if the input is mishandled, and otherwise says whether it passed every stage.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that pass every stage.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Puts the seeds where `cargo fuzz` looks for them.
    pub fn write_seeds(&self) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        std::fs::create_dir_all(&folder).unwrap();
        for (index, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// An input whose first byte chooses what the rest is.
fn tagged(tag: u8, rest: impl AsRef<[u8]>) -> Vec<u8> {
    [&[tag], rest.as_ref()].concat()
}

/// Ignores progress.
pub fn quiet(_: u64, _: u64) {}
