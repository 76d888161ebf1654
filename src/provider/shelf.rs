//! Wherever receipts are kept: a ring's directory, or an archive.

use super::geometry::PageDigests;
use super::manifest::{Block, Manifest};
use crate::hash::Domain;
use crate::wire::ReceiptId;
use crate::{Error, Result};
use std::ops::Range;

/// A place where receipts are kept. [`Error::Busy`] means that it cannot be reached now.
pub trait Shelf: Send + Sync {
    /// The receipt with an id, if it is here.
    fn find(&self, id: ReceiptId) -> Result<Option<Held>>;

    /// Lets go of a receipt that will not be audited, if it is here.
    fn release(&self, id: ReceiptId) -> Result<()>;
}

/// Reads the blocks of one receipt, which stay in place for as long as this lives.
pub trait Blocks: Send + Sync {
    /// The bytes of each range, in order.
    fn read(&self, wanted: &[(Block, Range<usize>)]) -> Result<Vec<Vec<u8>>>;
}

/// A receipt that can be read to its end, whenever its window closes.
pub struct Held {
    /// Says which blocks it has.
    pub manifest: Manifest,
    /// Reads them.
    pub blocks: Box<dyn Blocks>,
}

pub(super) fn damaged() -> Error {
    Error::Failed("a page of the trace is damaged".into())
}

impl Held {
    pub(super) fn read(&self, block: Block, range: Range<usize>) -> Result<Vec<u8>> {
        self.blocks.read(&[(block, range)])?.pop().ok_or_else(damaged)
    }

    /// The digests of pages, each of which has some rows. Nothing that is read from a page is used unless it fits them.
    pub(super) fn digests(&self, pages: &[(Block, usize)]) -> Result<Vec<PageDigests>> {
        let wanted: Vec<_> =
            pages.iter().map(|&(block, rows)| (block, self.manifest.geometry(rows).digests(rows))).collect();
        let parse =
            |(&(block, rows), bytes): (&(Block, usize), Vec<u8>)| match Domain::DATA.hash(&bytes) == block.digest {
                true => Ok(self.manifest.geometry(rows).read_digests(rows, &bytes)),
                false => Err(damaged()),
            };
        pages.iter().zip(self.blocks.read(&wanted)?).map(parse).collect()
    }

    /// One of [`Manifest::blocks`] as an archive holds it: without the room that it left unused, and so without what
    /// other requests left there.
    pub fn pack(&self, (block, rows): (Block, Option<usize>)) -> Result<Vec<u8>> {
        let Some(rows) = rows else { return self.read(block, 0..self.manifest.contents.geometry.slot_bytes()) };
        let (digests, geometry) = (self.digests(&[(block, rows)])?.remove(0), self.manifest.geometry(rows));
        let [from, to] =
            [geometry, geometry.packed(rows)].map(|each| each.parts(rows, |row| digests.closing(row).is_some()));
        let mut bytes = vec![0; geometry.packed(rows).digests(rows).start];
        for (part, place) in self.blocks.read(&Vec::from_iter(from.map(|range| (block, range))))?.iter().zip(to) {
            bytes[place].copy_from_slice(part);
        }
        bytes.extend(digests.to_bytes());
        Ok(bytes)
    }
}
