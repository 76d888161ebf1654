//! A slot that holds consecutive positions of a trace: their rows of records, then their K and V, stream by stream.

use super::lock;
use super::ring::Slot;
use crate::hash::{Digest, Domain};
use crate::replay::{Layout, PAGE_POSITIONS};
use crate::wire::commitment;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

/// A page has one writer. Rows that are finished never change, and only those can be read.
pub struct Page {
    slot: Slot,
    layout: Arc<Layout>,
    /// Its first position.
    start: usize,
    finished: AtomicUsize,
    digests: Mutex<Digests>,
}

/// What the committer has hashed so far.
#[derive(Default)]
pub struct Digests {
    /// For each row, all its leaves but the closing one.
    pub leaves: Vec<Vec<Digest>>,
    /// For each row that has one, its closing leaf.
    pub closings: Vec<Option<Digest>>,
    pub positions: Vec<Digest>,
    /// Once the page is sealed: its own digest, and each stream's leaf and chain.
    pub page: Digest,
    pub kv_leaves: Vec<Digest>,
    pub kv_links: Vec<Digest>,
}

impl Page {
    pub fn new(slot: Slot, layout: &Arc<Layout>, start: usize) -> Self {
        slot.prefault();
        Self { slot, layout: layout.clone(), start, finished: AtomicUsize::new(0), digests: Mutex::default() }
    }

    /// A page that starts with the first `rows` of another. Of their closing leaves it takes only the last, if `closed`.
    pub fn branch(mut slot: Slot, from: &Self, rows: usize, closed: bool) -> Self {
        slot.prefault();
        let (layout, bytes) = (&from.layout, slot.bytes_mut());
        let records = (0..rows).map(|row| from.record_range(row, 0..layout.closing().start));
        let shared = records.chain(closed.then(|| from.record_range(rows - 1, layout.closing())));
        for range in shared.chain((0..layout.streams()).map(|stream| from.kv_range(stream, 0..rows))) {
            bytes[range.clone()].copy_from_slice(from.read(range, rows));
        }
        Self {
            slot,
            layout: layout.clone(),
            start: from.start,
            finished: AtomicUsize::new(rows),
            digests: Mutex::default(),
        }
    }

    /// Where part of a row's records lies in the page.
    pub fn record_range(&self, row: usize, range: Range<usize>) -> Range<usize> {
        assert!(row < PAGE_POSITIONS && range.end <= self.layout.row_bytes());
        row * self.layout.row_bytes() + range.start..row * self.layout.row_bytes() + range.end
    }

    /// Where some rows of a stream lie in the page.
    pub fn kv_range(&self, stream: usize, rows: Range<usize>) -> Range<usize> {
        assert!(stream < self.layout.streams() && rows.end <= PAGE_POSITIONS);
        let at = |row| {
            PAGE_POSITIONS * self.layout.row_bytes() + (stream * PAGE_POSITIONS + row) * self.layout.kv_row_bytes()
        };
        at(rows.start)..at(rows.end)
    }

    /// Lends out a range from [`Self::record_range`] or [`Self::kv_range`] for writing.
    ///
    /// # Safety
    /// Its rows must not be finished, and no other write to the range may be under way.
    pub unsafe fn write(&self, range: Range<usize>, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: the range lies in the slot, readers keep to finished rows, and the caller excludes other writers.
        fill(unsafe { std::slice::from_raw_parts_mut(self.slot.as_ptr().add(range.start), range.len()) });
    }

    /// Declares the first `rows` finished.
    pub fn finish(&self, rows: usize) {
        self.finished.store(rows, Ordering::Release);
    }

    /// A range that belongs to the first `rows`.
    fn read(&self, range: Range<usize>, rows: usize) -> &[u8] {
        assert!(rows <= self.finished.load(Ordering::Acquire));
        // SAFETY: the range lies in the slot, and finished rows are never written.
        unsafe { std::slice::from_raw_parts(self.slot.as_ptr().add(range.start), range.len()) }
    }

    /// Part of a finished row's records.
    pub fn records(&self, row: usize, range: Range<usize>) -> &[u8] {
        self.read(self.record_range(row, range), row + 1)
    }

    /// The leaf of a stream, over all finished rows.
    pub fn kv_leaf(&self, stream: usize) -> &[u8] {
        let rows = self.finished.load(Ordering::Acquire);
        self.read(self.kv_range(stream, 0..rows), rows)
    }

    pub fn digests(&self) -> MutexGuard<'_, Digests> {
        lock(&self.digests)
    }

    /// Hashes the next rows. `closed` says of each whether it has a closing leaf.
    pub fn hash_rows(&self, closed: &[bool]) {
        let mut digests = self.digests();
        for &closed in closed {
            let row = digests.positions.len();
            let hash = |leaf: &Range<usize>| Domain::DATA.hash(self.records(row, leaf.clone()));
            let leaves: Vec<_> = self.layout.leaves[..self.layout.leaves.len() - 1].iter().map(hash).collect();
            digests.positions.push(commitment::position_digest(self.start + row, &leaves));
            digests.leaves.push(leaves);
            digests.closings.push(closed.then(|| hash(&self.layout.closing())));
        }
    }

    /// Hashes K and V, once no more rows will come and the page before is sealed.
    pub fn seal(&self, previous: Option<&Self>) {
        let streams = 0..self.layout.streams();
        let links = previous.map_or_else(
            || streams.clone().map(commitment::kv_start).collect(),
            |page| page.digests().kv_links.clone(),
        );
        let mut digests = self.digests();
        digests.page = commitment::page_digest(&digests.positions);
        digests.kv_leaves = streams.map(|stream| Domain::DATA.hash(self.kv_leaf(stream))).collect();
        digests.kv_links =
            links.into_iter().zip(&digests.kv_leaves).map(|(link, leaf)| commitment::kv_link(link, leaf)).collect();
    }
}
