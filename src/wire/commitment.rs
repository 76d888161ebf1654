//! How leaves add up to `R_T` and `R_KV`. A leaf's own digest is that of its frame in an opening. Its coordinates
//! enter one level up, and nothing names a request, so requests with a common prefix share pages.

use super::Extent;
use crate::hash::{Digest, Domain};

/// Binds a position to its leaves, all but the closing one.
pub fn position_digest(position: usize, leaves: &[Digest]) -> Digest {
    Domain::POSITION.hash_parts(&[&(position as u32).to_le_bytes(), leaves.as_flattened()])
}

/// Binds the positions of a page.
pub fn page_digest(positions: &[Digest]) -> Digest {
    Domain::PAGE.hash(positions.as_flattened())
}

/// Where the chain of a KV stream begins.
pub fn kv_start(stream: usize) -> Digest {
    Domain::KV_START.hash(&(stream as u32).to_le_bytes())
}

/// Extends a KV stream's chain by the leaf of its next page.
pub fn kv_link(previous: Digest, leaf: &Digest) -> Digest {
    Domain::KV_LINK.hash([previous, *leaf].as_flattened())
}

/// The digests right below the two roots. An opening starts with them.
pub struct Index {
    /// One for each page.
    pub pages: Vec<Digest>,
    /// The closing leaf of each producing position.
    pub closings: Vec<Digest>,
    /// The draw of each generated token.
    pub draws: Vec<Digest>,
    /// The end of each KV stream's chain.
    pub streams: Vec<Digest>,
}

impl Index {
    /// How many digests the index of such a trace has.
    pub fn length(extent: Extent, streams: usize) -> usize {
        extent.pages() + 2 * extent.generated + streams
    }

    /// Cuts up [`Self::length`] digests.
    pub fn from_digests(mut pages: Vec<Digest>, extent: Extent) -> Self {
        let mut closings = pages.split_off(extent.pages());
        let mut draws = closings.split_off(extent.generated);
        let streams = draws.split_off(extent.generated);
        Self { pages, closings, draws, streams }
    }

    /// All digests, in order.
    pub fn digests(&self) -> Vec<Digest> {
        [&self.pages[..], &self.closings, &self.draws, &self.streams].concat()
    }

    /// `R_T`.
    pub fn trace_root(&self) -> Digest {
        Domain::TRACE.hash_parts(&[&self.pages, &self.closings, &self.draws].map(|digests| digests.as_flattened()))
    }

    /// `R_KV`.
    pub fn kv_root(&self) -> Digest {
        Domain::KV.hash(self.streams.as_flattened())
    }
}
