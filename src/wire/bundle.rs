//! An audit, saved so that it can be checked again. It reveals the conversation, and holds neither a key's secret
//! nor the token that authorises openings.

use super::envelope::Kind;
use super::{Challenge, ResponseReader, SignedReceipt};
use crate::hash::{Digest, Domain};
use crate::model::lists::at_most;
use crate::spec::{Request, Route, json};
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use std::io::Write;

/// One byte past the limit shows that a response was too large.
const MAX_RESPONSE: usize = ResponseReader::LIMIT + 1;

/// A request and its response, as the client saw them.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Exchange {
    /// The API that was called.
    pub route: Route,
    /// The body that was sent.
    #[borsh(deserialize_with = "at_most::<{ Request::LIMIT }, _>")]
    pub request: Vec<u8>,
    /// The body that came back.
    #[borsh(deserialize_with = "at_most::<MAX_RESPONSE, _>")]
    pub response: Vec<u8>,
    /// When it had all come, in Unix time by the client's clock.
    pub received_at: u64,
}

impl Exchange {
    fn without_token(&self) -> Self {
        let mut copy = self.clone();
        // Searched for, not parsed, so that a response that is malformed elsewhere loses its token too.
        let token = regex::bytes::Regex::new(r#""token"\s*:\s*"([0-9a-fA-F]{64})""#).expect("the pattern is fixed");
        for found in token.captures_iter(&self.response).filter_map(|captures| captures.get(1)) {
            copy.response[found.range()].fill(b'0');
        }
        copy.response.truncate(MAX_RESPONSE);
        copy
    }

    /// Parses the response.
    pub fn response(&self) -> Result<super::Response> {
        ResponseReader::read(self.route, &self.response)
    }

    /// The token that opens the response's receipt, and that receipt.
    pub fn ticket(&self) -> Result<([u8; 32], SignedReceipt)> {
        let ticket = self.response()?.ticket.ok_or_else(|| Error::Invalid("the response has no receipt".into()))?;
        Ok((ticket.token, SignedReceipt::decode(&ticket.receipt)?))
    }
}

/// A bundle, read in place.
pub struct Bundle<'a> {
    /// The identity of the model that the client expected.
    pub model: Digest,
    /// What was sent and received.
    pub exchange: Exchange,
    /// The challenge, unless the response was not audited.
    pub challenge: Option<Challenge>,
    /// As much of the opening as came.
    pub opening: &'a [u8],
}

impl<'a> Bundle<'a> {
    /// Checks the file's checksum and parses it.
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let ((model, exchange, challenge), opening) = Kind::Bundle.decode_start(Kind::Bundle.check_file(bytes)?)?;
        let bundle = Self { model, exchange, challenge, opening };
        json::check_size("the bundle's request", [&bundle.exchange.request[..]])?;
        Ok(bundle)
    }
}

/// Writes a bundle. The opening is streamed into it.
pub struct BundleWriter<W> {
    sink: W,
    checksum: blake3::Hasher,
}

impl<W: Write> BundleWriter<W> {
    /// Writes all that precedes the opening.
    pub fn new(sink: W, model: &Digest, exchange: &Exchange, challenge: Option<&Challenge>) -> std::io::Result<Self> {
        let mut writer = Self { sink, checksum: Domain::FILE.hasher() };
        writer.write_all(&Kind::Bundle.encode(&(model, exchange.without_token(), challenge)))?;
        Ok(writer)
    }

    /// Ends the bundle.
    pub fn finish(mut self) -> std::io::Result<W> {
        self.sink.write_all(self.checksum.finalize().as_bytes())?;
        self.sink.flush()?;
        Ok(self.sink)
    }
}

impl<W: Write> Write for BundleWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let count = self.sink.write(bytes)?;
        self.checksum.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.sink.flush()
    }
}
