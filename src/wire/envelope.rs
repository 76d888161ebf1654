//! The header of every binary format, and the checksum of those that are kept in files.

use crate::error::{kind_of_file, refuse, require};
use crate::hash::Domain;
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};

/// The version of every format but the verifier key, and the first of that.
pub const VERSION: u32 = 1;

/// The binary formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "see `Kind::name`")]
pub enum Kind {
    Key,
    SigningKey,
    Receipt,
    Challenge,
    Bundle,
    Manifest,
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(Domain::FILE.hash(&bytes));
    bytes
}

impl Kind {
    fn magic(self) -> &'static [u8; 8] {
        match self {
            Self::Key => b"CLLMVKEY",
            Self::SigningKey => b"CLLMSKEY",
            Self::Receipt => b"CLLMRCPT",
            Self::Challenge => b"CLLMCHAL",
            Self::Bundle => b"CLLMBNDL",
            Self::Manifest => b"CLLMMNFT",
        }
    }

    /// What messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Key => "verifier key",
            Self::SigningKey => "signing key",
            Self::Receipt => "receipt",
            Self::Challenge => "challenge",
            Self::Bundle => "bundle",
            Self::Manifest => "manifest",
        }
    }

    /// The most bytes that it may have. A bundle's parts have limits of their own, and its opening is read in place.
    fn limit(self) -> usize {
        match self {
            Self::Key => 512 << 20,
            Self::Receipt => 64 << 20,
            Self::SigningKey | Self::Challenge => 4096,
            Self::Bundle | Self::Manifest => usize::MAX,
        }
    }

    /// The format that some bytes start as.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        [Self::Key, Self::SigningKey, Self::Receipt, Self::Challenge, Self::Bundle, Self::Manifest]
            .into_iter()
            .find(|kind| bytes.starts_with(kind.magic()))
    }

    /// The version that this build writes. It reads all earlier ones.
    fn latest(self) -> u32 {
        if self == Self::Key { 2 } else { VERSION }
    }

    /// The version in a header.
    pub fn version_of(bytes: &[u8]) -> Option<u32> {
        u32::deserialize(&mut bytes.get(8..)?).ok()
    }

    /// The header, then a value.
    pub fn encode(self, value: &impl BorshSerialize) -> Vec<u8> {
        borsh::to_vec(&(self.magic(), VERSION, value)).expect("no NaN is ever encoded")
    }

    fn check_kind_and_size(self, bytes: &[u8]) -> Result<()> {
        let found = match Self::of(bytes) {
            Some(kind) if kind == self => {
                let (size, limit) = (bytes.len(), self.limit());
                require!(size <= limit, "the {} has {size} bytes; the limit is {limit}", self.name());
                return Ok(());
            }
            Some(kind) => format!("a {}", kind.name()),
            None => kind_of_file(bytes).unwrap_or("of an unknown kind").into(),
        };
        Err(Error::Invalid(format!("expected a {}, but this is {found}", self.name())))
    }

    /// Reads the header and a value, and returns the bytes after them.
    pub fn decode_start<T: BorshDeserialize>(self, bytes: &[u8]) -> Result<(T, &[u8])> {
        self.check_kind_and_size(bytes)?;
        let malformed = |error| Error::Invalid(format!("the {} is malformed: {error}", self.name()));
        let mut rest = &bytes[8..];
        match u32::deserialize(&mut rest).map_err(malformed)? {
            version if (VERSION..=self.latest()).contains(&version) => {
                Ok((T::deserialize(&mut rest).map_err(malformed)?, rest))
            }
            version => {
                refuse!("version {version} of the {} format; this build reads version {}", self.name(), self.latest())
            }
        }
    }

    /// Reads the header and a value that nothing follows.
    pub fn decode<T: BorshDeserialize>(self, bytes: &[u8]) -> Result<T> {
        let (value, rest) = self.decode_start(bytes)?;
        require!(rest.is_empty(), "the {} has {} bytes too many", self.name(), rest.len());
        Ok(value)
    }

    /// [`Self::encode`], then a checksum.
    pub fn encode_file(self, value: &impl BorshSerialize) -> Vec<u8> {
        with_checksum(self.encode(value))
    }

    /// The same for a value in the format's latest version.
    pub fn encode_latest_file(self, value: &impl BorshSerialize) -> Vec<u8> {
        with_checksum(borsh::to_vec(&(self.magic(), self.latest(), value)).expect("no NaN is ever encoded"))
    }

    /// The bytes of a file before its checksum, if that holds.
    pub fn check_file(self, bytes: &[u8]) -> Result<&[u8]> {
        self.check_kind_and_size(bytes)?;
        let content = bytes.split_last_chunk().filter(|&(content, checksum)| Domain::FILE.hash(content) == *checksum);
        Ok(content
            .ok_or_else(|| Error::Invalid(format!("the {} is damaged or incomplete: its checksum fails", self.name())))?
            .0)
    }
}
