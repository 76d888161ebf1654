//! Where the parts of a page lie: its rows of records, then K and V stream by stream, then its digests.

use crate::hash::Digest;
use crate::replay::{Layout, PAGE_POSITIONS};
use borsh::{BorshDeserialize, BorshSerialize};
use std::ops::Range;

/// All that it takes to read a page without the model.
#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Geometry {
    /// The rows that it has room for.
    pub rows: usize,
    row_bytes: usize,
    closing_start: usize,
    leaves: usize,
    streams: usize,
    kv_row_bytes: usize,
}

impl Geometry {
    pub fn new(layout: &Layout) -> Self {
        Self {
            rows: PAGE_POSITIONS,
            row_bytes: layout.row_bytes(),
            closing_start: layout.closing().start,
            leaves: layout.leaves.len(),
            streams: layout.streams(),
            kv_row_bytes: layout.kv_row_bytes(),
        }
    }

    /// Whether its sizes are small enough to compute with.
    pub fn is_sane(&self) -> bool {
        let counts = [self.leaves, self.streams, self.kv_row_bytes];
        self.rows == PAGE_POSITIONS
            && (self.closing_start..1 << 32).contains(&self.row_bytes)
            && counts.iter().all(|count| (1..1 << 24).contains(count))
    }

    pub fn streams(&self) -> usize {
        self.streams
    }

    /// The same with room for no more than some rows.
    pub fn packed(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// Part of a row's records.
    pub fn records(&self, row: usize, range: Range<usize>) -> Range<usize> {
        assert!(row < self.rows && range.end <= self.row_bytes);
        row * self.row_bytes + range.start..row * self.row_bytes + range.end
    }

    /// Some rows of a stream.
    pub fn kv(&self, stream: usize, rows: Range<usize>) -> Range<usize> {
        assert!(stream < self.streams && rows.end <= self.rows);
        let at = |row| self.rows * self.row_bytes + (stream * self.rows + row) * self.kv_row_bytes;
        at(rows.start)..at(rows.end)
    }

    /// The [`PageDigests`] of a page that has some rows.
    pub fn digests(&self, rows: usize) -> Range<usize> {
        let start = self.rows * (self.row_bytes + self.streams * self.kv_row_bytes);
        start..start + size_of::<Digest>() * (rows * (1 + self.leaves) + self.streams)
    }

    /// The size of a slot of the ring.
    pub fn slot_bytes(&self) -> usize {
        self.digests(self.rows).end.next_multiple_of(4096)
    }

    /// The parts that hold the first rows. `is_closed` says of a row whether its closing leaf is among them.
    pub fn parts(self, rows: usize, is_closed: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
        let records = move |row| self.records(row, 0..if is_closed(row) { self.row_bytes } else { self.closing_start });
        (0..rows).map(records).chain((0..self.streams).map(move |stream| self.kv(stream, 0..rows)))
    }

    /// Cuts up the bytes at [`Self::digests`].
    pub fn read_digests(&self, rows: usize, bytes: &[u8]) -> PageDigests {
        let (positions, rest) = bytes.as_chunks().0.split_at(rows);
        let (leaves, streams) = rest.split_at(rows * self.leaves);
        let leaves = leaves.chunks(self.leaves).map(Vec::from).collect();
        PageDigests { positions: positions.into(), leaves, streams: streams.into() }
    }
}

/// The digests within a page.
#[derive(Clone, Default)]
pub struct PageDigests {
    pub positions: Vec<Digest>,
    /// For each row, its leaves. The closing one is zero where the row has none.
    pub leaves: Vec<Vec<Digest>>,
    /// The leaf of each stream.
    pub streams: Vec<Digest>,
}

impl PageDigests {
    pub fn closing(&self, row: usize) -> Option<Digest> {
        self.leaves[row].last().copied().filter(|digest| *digest != Digest::default())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.positions[..], &self.leaves.concat(), &self.streams].concat().into_flattened()
    }
}
