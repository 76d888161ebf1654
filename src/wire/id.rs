//! The name under which a provider keeps a receipt.

use crate::Error;
use crate::hash::{Digest, Domain};
use std::fmt::{Display, Formatter};

/// It comes from the token and not from the receipt, so that a stream's headers can carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReceiptId(pub [u8; 16]);

impl ReceiptId {
    /// The id of the receipt that a token opens.
    pub fn from_token(token: &[u8; 32]) -> Self {
        Self::from_digest(&Domain::TOKEN.hash(token))
    }

    /// The same, from the token's digest.
    pub fn from_digest(digest: &Digest) -> Self {
        Self(digest.as_chunks().0[0])
    }
}

impl Display for ReceiptId {
    fn fmt(&self, formatter: &mut Formatter) -> std::fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl std::str::FromStr for ReceiptId {
    type Err = Error;

    /// Takes a response's `id` too.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bytes = hex::FromHex::from_hex(text.strip_prefix("chatcmpl-").unwrap_or(text));
        bytes.map(Self).map_err(|_| Error::Invalid("a receipt's id is the 32 hex digits of `x-receipt-id`".into()))
    }
}
