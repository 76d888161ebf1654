//! What crosses the network or is saved: responses, receipts, challenges, openings and bundles.

mod bundle;
mod challenge;
pub mod commitment;
pub mod envelope;
mod frames;
mod id;
mod plan;
mod receipt;
mod received;
mod response;
mod strict;

pub use bundle::{Bundle, BundleWriter, Exchange};
pub use challenge::{Challenge, Level};
pub use frames::{FrameError, FrameReader, FrameWriter};
pub use id::ReceiptId;
pub use plan::{Extent, Part, Plan};
pub use receipt::{Choice, ModelSpec, Receipt, SignedReceipt, Specs};
pub use received::{Response, ResponseReader};
pub use response::{ResponseWriter, Ticket, Usage, checked_fields};

/// Serde's view of bytes as Base64.
mod base64_bytes {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(Error::custom)
    }
}

/// The least time, in seconds, for which a client expects a receipt to stay open.
pub const MIN_WINDOW: u64 = 30;
