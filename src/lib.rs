//! Commit-and-audit receipts for LLM inference on GGUF models.
//!
//! An engine reports its activations to a `provider::Provider`, which signs a receipt for each reply. A client
//! with a [`verifier::Verifier`] challenges the receipt and checks the opening. `docs/protocol.md` specifies both.
//!
//! Modules import only those listed before them: [`threads`], [`hash`], [`math`], [`model`], [`spec`], [`replay`],
//! [`wire`], and then `provider` and [`verifier`], which never import each other. [`client`] builds on the verifier.
//! Nothing here touches the network. Without the default feature `provider`, that module is left out.

#[cfg(target_endian = "big")]
compile_error!("weights and traces are read in place as little-endian");

pub mod client;
mod error;
mod files;
pub mod hash;
pub mod math;
pub mod model;
#[cfg(feature = "provider")]
pub mod provider;
pub mod replay;
pub mod spec;
pub mod threads;
pub mod verifier;
pub mod wire;

pub use error::{Error, Result};

/// Reports long work as `(done, total)`, possibly from several threads at once.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Fresh bytes from the operating system.
fn random() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|e| Error::Failed(format!("the system gave no randomness: {e}")))?;
    Ok(bytes)
}

/// Seconds since the Unix epoch, by this machine's clock.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
