//! What a client asks a provider to open.

use super::base64_bytes;
use super::envelope::Kind;
use crate::hash::{Digest, Domain};
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};

/// How much an audit opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Level {
    /// A random cell in every segment, with one KV head a layer, and one tail.
    Routine,
    /// The same with every head, and one producing position through all segments.
    Full,
    /// Every cell in a range of positions.
    Deep {
        /// The first position.
        start: u32,
        /// The one after the last. Positions past the trace's end are ignored.
        end: u32,
    },
}

impl Level {
    /// A deep audit of all positions.
    pub const EVERYTHING: Self = Self::Deep { start: 0, end: u32::MAX };

    /// Its name in verdicts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Routine => "routine",
            Self::Full => "full",
            Self::Deep { .. } => "deep",
        }
    }
}

/// A challenge. With the receipt it fixes all that the opening holds.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Challenge {
    /// The id of the receipt.
    pub receipt: Digest,
    /// How much of each choice.
    pub level: Level,
    /// The client's randomness, drawn after it got the receipt.
    pub seed: [u8; 32],
    /// Whether the opening includes products. A verifier with the weights needs none.
    pub products: bool,
}

#[derive(Serialize, Deserialize)]
struct Body {
    #[serde(with = "hex")]
    token: [u8; 32],
    #[serde(with = "base64_bytes")]
    challenge: Vec<u8>,
}

impl Challenge {
    /// Identifies the challenge.
    pub fn digest(&self) -> Digest {
        Domain::CHALLENGE.hash(&Kind::Challenge.encode(self))
    }

    /// The JSON body that asks for the opening, with the token that authorises it.
    pub fn to_body(&self, token: [u8; 32]) -> Vec<u8> {
        serde_json::to_vec(&Body { token, challenge: Kind::Challenge.encode(self) }).expect("strings always encode")
    }

    /// The challenge and the token in such a body.
    pub fn from_body(body: &[u8]) -> Result<(Self, [u8; 32])> {
        crate::error::require!(body.len() <= 4096, "a challenge has at most 4096 bytes");
        let body: Body = serde_json::from_slice(body)
            .map_err(|error| Error::Invalid(format!("this is not a challenge: {error}")))?;
        Ok((Kind::Challenge.decode(&body.challenge)?, body.token))
    }
}
