//! An opening is a run of frames, each a length and that many bytes, and then the provider's signature.
//!
//! The signature covers the digests of the frames, and the digest of a frame that holds a leaf is the leaf's own.
//! So each byte is hashed once, for commitment and signature alike.

use super::{Challenge, SignedReceipt};
use crate::hash::{Digest, Domain};
use ed25519_dalek::{Signer, SigningKey};
use std::io::Read;

/// In place of a length: no more frames follow.
const END: u32 = u32::MAX;

/// In place of a length: the provider cannot go on, and the rest of the body says why.
const FAILED: u32 = END - 1;

fn transcript(challenge: &Challenge) -> blake3::Hasher {
    let mut hasher = Domain::OPENING.hasher();
    hasher.update(&challenge.digest());
    hasher
}

/// Writes an opening.
pub struct FrameWriter {
    /// What has been written and not yet taken away.
    pub bytes: Vec<u8>,
    transcript: blake3::Hasher,
}

impl FrameWriter {
    /// Starts the answer to a challenge.
    pub fn new(challenge: &Challenge) -> Self {
        Self { bytes: Vec::new(), transcript: transcript(challenge) }
    }

    /// Adds a frame, and returns its digest.
    pub fn frame(&mut self, content: &[u8]) -> Digest {
        let digest = Domain::DATA.hash(content);
        self.bytes.extend((content.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(content);
        self.transcript.update(&digest);
        digest
    }

    /// Gives up on the opening, with a reason for the client to show.
    pub fn fail(&mut self, cause: &str) {
        self.bytes.extend(FAILED.to_le_bytes().iter().chain(cause.as_bytes()));
    }

    /// Ends the opening.
    pub fn sign(&mut self, key: &SigningKey) {
        self.bytes.extend(END.to_le_bytes());
        self.bytes.extend(key.sign(self.transcript.finalize().as_bytes()).to_bytes());
    }
}

/// Why an opening could not be read.
#[derive(Debug, PartialEq, Eq)]
pub enum FrameError {
    /// It ended early, for this reason.
    Missing(String),
    /// A frame has another length than the challenge demands, or something follows the last one.
    Malformed,
    /// The receipt's signer did not sign it.
    Unsigned,
}

/// Reads an opening.
pub struct FrameReader<R> {
    source: R,
    transcript: blake3::Hasher,
    /// A length that was read and whose content was not.
    pending: Option<u32>,
}

impl<R: Read> FrameReader<R> {
    /// Starts on the answer to a challenge.
    pub fn new(challenge: &Challenge, source: R) -> Self {
        Self { source, transcript: transcript(challenge), pending: None }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), FrameError> {
        self.source.read_exact(bytes).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => FrameError::Missing("it ends too soon".into()),
            _ => FrameError::Missing(error.to_string()),
        })
    }

    /// The length of the next frame.
    pub fn peek(&mut self) -> Result<usize, FrameError> {
        let mut bytes = self.pending.unwrap_or(0).to_le_bytes();
        if self.pending.is_none() {
            self.fill(&mut bytes)?;
        }
        if u32::from_le_bytes(bytes) == FAILED {
            let mut cause = Vec::new();
            (&mut self.source).take(200).read_to_end(&mut cause).ok();
            return Err(FrameError::Missing(format!("it reports {:?}", String::from_utf8_lossy(&cause))));
        }
        Ok(*self.pending.insert(u32::from_le_bytes(bytes)) as usize)
    }

    fn expect_length(&mut self, length: usize) -> Result<(), FrameError> {
        let is_expected = self.peek()? == length;
        is_expected.then_some(()).ok_or(FrameError::Malformed)
    }

    /// Reads a frame that must fill `content` exactly, and returns its digest.
    pub fn frame(&mut self, content: &mut [u8]) -> Result<Digest, FrameError> {
        self.expect_length(content.len())?;
        self.pending = None;
        self.fill(content)?;
        let digest = Domain::DATA.hash(content);
        self.transcript.update(&digest);
        Ok(digest)
    }

    /// Reads a frame of `count` digests.
    pub fn digests(&mut self, count: usize) -> Result<Vec<Digest>, FrameError> {
        let mut digests = vec![Digest::default(); count];
        self.frame(digests.as_flattened_mut())?;
        Ok(digests)
    }

    /// Passes over the remaining frames unchecked, so that [`Self::finish`] can tell who sent them.
    pub fn skip_rest(&mut self) -> Result<(), FrameError> {
        while self.peek()? != END as usize {
            let length = self.pending.take().unwrap_or(0);
            let mut hasher = Domain::DATA.hasher();
            hasher
                .update_reader((&mut self.source).take(length.into()))
                .map_err(|error| FrameError::Missing(error.to_string()))?;
            self.transcript.update(hasher.finalize().as_bytes());
        }
        Ok(())
    }

    /// Checks that no more frames follow.
    pub fn expect_end(&mut self) -> Result<(), FrameError> {
        self.expect_length(END as usize)
    }

    /// Reads what follows the last frame, and checks the signature.
    pub fn finish(&mut self, receipt: &SignedReceipt) -> Result<(), FrameError> {
        let mut signature = [0; 64];
        self.expect_end()?;
        self.fill(&mut signature)?;
        let is_signed = receipt.has_signed(self.transcript.finalize().as_bytes(), &signature);
        is_signed.then_some(()).ok_or(FrameError::Unsigned)?;
        let is_over = self.fill(&mut [0]).is_err();
        is_over.then_some(()).ok_or(FrameError::Malformed)
    }
}
