//! The provider's signed statement about one response.

use super::Extent;
use super::envelope::Kind;
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::model::Description;
use crate::model::lists::at_most;
use crate::replay::Layout;
use crate::spec::{DecodeSpec, InputSpec, OutputSpec, json};
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use zerocopy::IntoBytes;

const MAX_SPECS: usize = 16 << 20;

/// What was run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    /// `R_W`. It covers the next three, which are spelled out for readers.
    #[serde(with = "hex")]
    pub identity: Digest,
    /// How many matrices have each weight type.
    pub quantisation: BTreeMap<String, u32>,
    /// The RoPE base.
    pub rope_base: f32,
    /// The RMS norm epsilon.
    pub epsilon: f32,
    /// The type of the KV cache.
    pub kv_type: String,
    /// The numerics profile.
    pub profile: String,
    /// The adapters that were applied. None is supported.
    pub adapters: Vec<String>,
}

impl ModelSpec {
    /// A model, run as it is by an engine with this layout.
    pub fn new(model: &Description, layout: &Layout) -> Self {
        let mut quantisation = BTreeMap::new();
        model.matrices.iter().for_each(|matrix| *quantisation.entry(format!("{:?}", matrix.kind)).or_default() += 1);
        Self {
            identity: model.identity,
            quantisation,
            rope_base: model.shape.rope_base,
            epsilon: model.shape.epsilon,
            kv_type: layout.setup.cache.to_string(),
            profile: layout.profile.name().into(),
            adapters: Vec::new(),
        }
    }
}

/// The four specs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "see the types")]
pub struct Specs {
    pub input: InputSpec,
    pub model: ModelSpec,
    pub decode: DecodeSpec,
    pub output: OutputSpec,
}

/// What is committed for one reply.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Choice {
    /// The generated tokens.
    pub tokens: Vec<u32>,
    /// The digest of what the client was sent.
    pub output: Digest,
    /// `R_T`.
    pub trace_root: Digest,
    /// `R_KV`.
    pub kv_root: Digest,
    /// The size of all its draws.
    pub draw_bytes: u64,
}

/// A receipt before it is signed.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Receipt {
    /// The client's nonce.
    pub nonce: [u8; 32],
    /// The [`Specs`] as JSON, so that a setting can be added without a new format.
    pub specs: String,
    /// The number of prompt tokens.
    pub prompt_tokens: u32,
    /// Their digest.
    pub prompt: Digest,
    /// The most tokens that prompt and reply could have together on this provider.
    pub context: u32,
    /// The replies.
    #[borsh(deserialize_with = "at_most::<{ OutputSpec::MAX_CHOICES }, _>")]
    pub choices: Vec<Choice>,
    /// When it was signed, in Unix time.
    pub issued_at: u64,
    /// Until when the provider will open it.
    pub open_until: u64,
    /// How many cells the provider will open.
    pub budget: u64,
    /// The provider's Ed25519 public key.
    pub signer: [u8; 32],
}

/// A receipt whose signature holds.
pub struct SignedReceipt {
    /// Its content.
    pub receipt: Receipt,
    /// The digest that is signed.
    pub id: Digest,
    signer: VerifyingKey,
}

impl Receipt {
    /// The digest of a prompt.
    pub fn prompt_digest(tokens: &[u32]) -> Digest {
        Domain::PROMPT.hash(tokens.as_bytes())
    }

    /// The size of a choice's trace.
    pub fn extent(&self, choice: &Choice) -> Extent {
        Extent { prompt: self.prompt_tokens as usize, generated: choice.tokens.len() }
    }

    /// The receipt's id, and its signed encoding.
    pub fn sign(&self, key: &SigningKey) -> (Digest, Vec<u8>) {
        let mut bytes = Kind::Receipt.encode(self);
        let id = Domain::RECEIPT.hash(&bytes);
        bytes.extend(key.sign(&id).to_bytes());
        (id, bytes)
    }
}

impl SignedReceipt {
    /// Parses a receipt and checks its signature.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (receipt, signature): (Receipt, _) = Kind::Receipt.decode_start(bytes)?;
        let id = Domain::RECEIPT.hash(&bytes[..bytes.len() - signature.len()]);
        let signer = VerifyingKey::from_bytes(&receipt.signer)
            .map_err(|_| Error::Invalid("the receipt's signer is not a key".into()))?;
        let signed = Self { receipt, id, signer };
        require!(signed.has_signed(&id, signature), "the receipt's signature does not hold");

        let Receipt { specs, prompt_tokens, choices, .. } = &signed.receipt;
        require!(specs.len() <= MAX_SPECS, "the receipt's specs have {} bytes; the limit is {MAX_SPECS}", specs.len());
        json::check_size("the receipt's specs", [specs.as_bytes()])?;
        let is_empty =
            *prompt_tokens == 0 || choices.is_empty() || choices.iter().any(|choice| choice.tokens.is_empty());
        require!(!is_empty, "the receipt has no prompt or no reply");
        Ok(signed)
    }

    /// Whether the receipt's signer made this signature.
    pub fn has_signed(&self, digest: &Digest, signature: &[u8]) -> bool {
        Signature::from_slice(signature).is_ok_and(|signature| self.signer.verify_strict(digest, &signature).is_ok())
    }
}
