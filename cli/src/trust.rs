//! The options that say what to verify against.

use crate::files;
use anyhow::{Context, Result};
use clap::Args;
use commitllm::model::Model;
use commitllm::replay::{CacheType, Profile};
use commitllm::verifier::{Key, Policy, Verifier};
use std::path::{Path, PathBuf};

/// One model.
#[derive(Args)]
pub struct Trust {
    /// A key from `keygen`
    #[arg(long, required_unless_present = "model", conflicts_with = "model")]
    pub key: Option<PathBuf>,
    /// The model's own weights, in place of a key
    #[arg(long, value_name = "MODEL.gguf")]
    model: Option<PathBuf>,
    #[command(flatten)]
    demands: Demands,
}

/// What a provider must meet.
#[derive(Args)]
pub struct Demands {
    /// Accept only receipts signed by this public key
    #[arg(long, value_name = "HEX", value_parser = |text: &str| <[u8; 32] as hex::FromHex>::from_hex(text))]
    signer: Option<[u8; 32]>,
    /// Expect this Jinja chat template, in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Accept a reply that a server's context of at least this many tokens cut short
    #[arg(long, value_name = "TOKENS")]
    min_context: Option<u32>,
    /// Also accept a numerics profile with wider bounds than the CPU's: ggml-cuda
    #[arg(long, value_name = "NAME")]
    allow_profile: Option<Profile>,
    /// Also accept a KV cache that is coarser than F16, down to this type: bf16, q8_0 or q4_0
    #[arg(long, value_name = "TYPE")]
    allow_kv_type: Option<CacheType>,
}

impl Trust {
    pub fn verifier(&self) -> Result<Verifier> {
        match (&self.key, &self.model) {
            (Some(path), _) => self.demands.verifier(path),
            (None, model) => self.demands.on(Verifier::from_model(files::model(
                model.as_deref().context("name a --key or a --model")?,
                Model::open,
            )?)),
        }
    }
}

impl Demands {
    pub fn verifier(&self, key: &Path) -> Result<Verifier> {
        self.on(Key::decode(&files::map(key)?)
            .and_then(Verifier::from_key)
            .with_context(|| key.display().to_string())?)
    }

    fn on(&self, mut verifier: Verifier) -> Result<Verifier> {
        if let Some(path) = &self.chat_template {
            let name = || path.display().to_string();
            let source = files::text(std::fs::File::open(path).with_context(name)?).with_context(name)?;
            verifier.pin_template(&source).with_context(name)?;
        }
        let defaults = Policy::default();
        verifier.policy = Policy {
            signer: self.signer,
            min_context: self.min_context.unwrap_or(defaults.min_context),
            allowed_profile: self.allow_profile.unwrap_or(defaults.allowed_profile),
            allowed_kv_type: self.allow_kv_type.unwrap_or(defaults.allowed_kv_type),
            ..defaults
        };
        Ok(verifier)
    }
}
