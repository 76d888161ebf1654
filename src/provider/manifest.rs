//! What is written down for each receipt, so that any process with the weights can open it.

use super::geometry::Geometry;
use super::ring::Slot;
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::wire::commitment::Index;
use crate::wire::envelope::Kind;
use crate::wire::{ReceiptId, SignedReceipt};
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};

/// A page, or a slot's worth of draws.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Block {
    /// Names it by its content: a page by its digests.
    pub digest: Digest,
    pub(super) slot: u64,
}

impl Block {
    pub(super) fn new(slot: &Slot, content: &[u8]) -> Self {
        Self { digest: Domain::DATA.hash(content), slot: slot.index as u64 }
    }
}

/// Where the trace of one choice is.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct Kept {
    pub index: Vec<Digest>,
    pub pages: Vec<Block>,
    pub draws: Draws,
}

/// The draws of a reply, end to end: whole blocks, then the rest.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub(super) struct Draws {
    pub blocks: Vec<Block>,
    pub rest: Vec<u8>,
    /// Where each draw ends.
    pub ends: Vec<usize>,
}

impl Draws {
    pub fn size(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct Contents {
    /// The digest of the token that authorises openings.
    pub token: Digest,
    /// The signed receipt.
    pub receipt: Vec<u8>,
    pub geometry: Geometry,
    /// The engine's model file. An archive names none, and has its pages packed.
    pub model_path: Option<Vec<u8>>,
    pub prompt: Vec<u32>,
    pub choices: Vec<Kept>,
}

impl Contents {
    pub fn id(&self) -> ReceiptId {
        ReceiptId::from_digest(&self.token)
    }

    pub fn encode(&self) -> Vec<u8> {
        Kind::Manifest.encode_file(self)
    }
}

/// A receipt, and where its traces are.
pub struct Manifest {
    pub(super) contents: Contents,
    pub(super) signed: SignedReceipt,
}

impl Manifest {
    /// Reads one. Whatever is wrong with it is the provider's own failure.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::read(bytes).map_err(|error| Error::Failed(error.to_string()))
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        let contents: Contents = Kind::Manifest.decode(Kind::Manifest.check_file(bytes)?)?;
        let signed = SignedReceipt::decode(&contents.receipt)?;
        let (receipt, geometry) = (&signed.receipt, &contents.geometry);
        let fits = |(Kept { index, pages, draws }, choice): (&Kept, _)| {
            let extent = receipt.extent(choice);
            index.len() == Index::length(extent, geometry.streams())
                && pages.len() == extent.pages()
                && draws.ends.len() == extent.generated
                && draws.ends.is_sorted()
                && draws.size() == draws.blocks.len() * geometry.slot_bytes() + draws.rest.len()
        };
        require!(
            geometry.is_sane()
                && contents.prompt.len() == receipt.prompt_tokens as usize
                && contents.choices.len() == receipt.choices.len()
                && contents.choices.iter().zip(&receipt.choices).all(fits),
            "the manifest does not fit its receipt"
        );
        Ok(Self { contents, signed })
    }

    /// The receipt's id.
    pub fn id(&self) -> ReceiptId {
        self.contents.id()
    }

    /// Until when it can be opened, in Unix time.
    pub fn open_until(&self) -> u64 {
        self.signed.receipt.open_until
    }

    /// Each block, and if it is a page how many rows it has. One that choices share comes once for each.
    pub fn blocks(&self) -> impl Iterator<Item = (Block, Option<usize>)> {
        self.contents.choices.iter().zip(&self.signed.receipt.choices).flat_map(|(kept, choice)| {
            let extent = self.signed.receipt.extent(choice);
            let pages =
                kept.pages.iter().enumerate().map(move |(page, &block)| (block, Some(extent.page_length(page))));
            pages.chain(kept.draws.blocks.iter().map(|&block| (block, None)))
        })
    }

    /// Where things lie in a page that has some rows.
    pub(super) fn geometry(&self, rows: usize) -> Geometry {
        let Contents { geometry, model_path, .. } = &self.contents;
        if model_path.is_some() { *geometry } else { geometry.packed(rows) }
    }

    /// The manifest as an archive holds it.
    pub fn archived(&self) -> Vec<u8> {
        Contents { model_path: None, ..self.contents.clone() }.encode()
    }
}
