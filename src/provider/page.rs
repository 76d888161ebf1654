//! A slot that holds consecutive positions of a trace.

use super::geometry::{Geometry, PageDigests};
use super::manifest::Block;
use super::packing::Packing;
use super::ring::Slot;
use super::sync::{AtomicUsize, Mutex, lock};
use crate::hash::{Digest, Domain};
use crate::wire::commitment;
use rayon::prelude::*;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

/// The fewest bytes to hash for which another thread is woken.
const TASK_BYTES: usize = 1 << 17;

thread_local! {
    /// Room for the hashers of a page, to be used again. Freed, each would leave a hole between the small things that last.
    static SPARE: RefCell<Vec<Vec<blake3::Hasher>>> = RefCell::default();
}

/// A page has one writer. Rows that are finished never change, and only those can be read.
pub struct Page {
    pub slot: Arc<Slot>,
    geometry: Geometry,
    /// Its first position.
    start: usize,
    finished: AtomicUsize,
    /// What the committer has hashed so far. Sealing moves it into the slot.
    hashed: Mutex<PageDigests>,
    /// Each stream's leaf so far, and how many rows that has. Leaving them to the seal would delay a receipt.
    streams: Mutex<(Vec<blake3::Hasher>, usize)>,
    seal: OnceLock<Seal>,
}

/// What it takes to hash a row, besides what its page holds.
pub struct Recorded {
    /// Whether it has a closing leaf.
    pub closed: bool,
    /// The records that the page has only in part.
    pub whole: Vec<u8>,
}

/// What a trace's commitment needs of a page.
pub struct Seal {
    pub block: Block,
    pub digest: Digest,
    /// For each row that has one, its closing leaf.
    pub closings: Vec<Option<Digest>>,
    /// Each stream's chain, up to and with this page.
    pub kv_links: Vec<Digest>,
}

impl Page {
    pub fn new(slot: Slot, geometry: Geometry, start: usize) -> Self {
        slot.prefault();
        let (finished, hashed, streams) = (AtomicUsize::new(0), Mutex::default(), Mutex::default());
        Self { slot: Arc::new(slot), geometry, start, finished, hashed, streams, seal: OnceLock::new() }
    }

    /// A page that starts with the first `rows` of another. Of their closing leaves it takes only the last, if `closed`.
    pub fn branch(slot: Slot, from: &Self, rows: usize, closed: bool) -> Self {
        let page = Self::new(slot, from.geometry, from.start);
        for range in from.geometry.parts(rows, |row| closed && row + 1 == rows) {
            // SAFETY: nobody else has the page yet.
            unsafe { page.write(range.clone(), |bytes| bytes.copy_from_slice(from.read(range, rows))) };
        }
        page.finish(rows);
        page
    }

    /// Where part of a row's records lies in the page.
    pub fn record_range(&self, row: usize, range: Range<usize>) -> Range<usize> {
        self.geometry.records(row, range)
    }

    /// Where some rows of a stream lie in the page.
    pub fn kv_range(&self, stream: usize, rows: Range<usize>) -> Range<usize> {
        self.geometry.kv(stream, rows)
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

    /// How many rows can be read.
    pub fn finished(&self) -> usize {
        self.finished.load(Ordering::Acquire)
    }

    /// A range that belongs to the first `rows`.
    fn read(&self, range: Range<usize>, rows: usize) -> &[u8] {
        assert!(rows <= self.finished());
        // SAFETY: the range lies in the slot, and finished rows are never written.
        unsafe { std::slice::from_raw_parts(self.slot.as_ptr().add(range.start), range.len()) }
    }

    /// Takes over the digests of the rows that it [branched](Self::branch) with, once those are hashed.
    pub fn adopt(&self, from: &Self, rows: usize, closed: bool) {
        let mut digests = match from.seal.get().map(|seal| seal.closings.len()) {
            Some(all) => from.geometry.read_digests(all, from.read(from.geometry.digests(all), all)),
            None => lock(&from.hashed).clone(),
        };
        digests.positions.truncate(rows);
        digests.leaves.truncate(rows);
        let open = digests.leaves[..rows - usize::from(closed)].iter_mut().filter_map(|leaves| leaves.last_mut());
        open.for_each(|closing| *closing = Digest::default());
        *lock(&self.hashed) = digests;
    }

    /// Hashes the next rows. A page that is sealed has none.
    pub fn hash_rows(&self, packing: &Packing, rows: Vec<Recorded>) {
        if self.seal.get().is_some() {
            return;
        }
        let (mut hashed, closing) = (lock(&self.hashed), packing.kept.leaves.len() - 1);
        let first = hashed.positions.len();
        let hash_row = |scratch: &mut Vec<u8>, (index, Recorded { closed, whole })| {
            let row = first + index;
            let mut hash = |leaf: usize| {
                let kept = self.read(self.record_range(row, packing.kept.leaves[leaf].clone()), row + 1);
                Domain::DATA.hash(packing.committed(leaf, kept, &whole, scratch))
            };
            let mut leaves: Vec<_> = (0..closing).map(&mut hash).collect();
            let position = commitment::position_digest(self.start + row, &leaves);
            leaves.push(if closed { hash(closing) } else { Digest::default() });
            (position, leaves)
        };
        let tasks = rows.into_par_iter().enumerate().with_min_len(TASK_BYTES.div_ceil(packing.layout.row_bytes()));
        let (positions, leaves): (Vec<_>, Vec<_>) = tasks.map_init(Vec::new, hash_row).unzip();
        hashed.positions.extend(positions);
        hashed.leaves.extend(leaves);
        self.hash_streams(hashed.positions.len());
    }

    /// Brings K and V up to some rows.
    fn hash_streams(&self, rows: usize) {
        let (hashers, done) = &mut *lock(&self.streams);
        let added = std::mem::replace(done, rows)..rows;
        if hashers.is_empty() {
            *hashers = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            hashers.resize(self.geometry.streams(), Domain::DATA.hasher());
        }
        let per_task = TASK_BYTES.div_ceil(self.kv_range(0, added.clone()).len().max(1));
        hashers.par_iter_mut().enumerate().with_min_len(per_task).for_each(|(stream, hasher)| {
            hasher.update(self.read(self.kv_range(stream, added.clone()), rows));
        });
    }

    /// Writes down all digests, once the last rows are hashed and the page before is sealed.
    pub fn seal(&self, previous: Option<&Self>) {
        self.seal.get_or_init(|| {
            let mut digests = std::mem::take(&mut *lock(&self.hashed));
            let rows = digests.positions.len();
            let (mut hashers, _) = std::mem::take(&mut *lock(&self.streams));
            digests.streams = hashers.iter().map(|hasher| hasher.finalize().into()).collect();
            hashers.clear();
            SPARE.with_borrow_mut(|spare| spare.push(hashers));
            let bytes = digests.to_bytes();
            // SAFETY: the range belongs to no row, and this runs once.
            unsafe { self.write(self.geometry.digests(rows), |place| place.copy_from_slice(&bytes)) };

            let link =
                |stream| previous.map_or_else(|| commitment::kv_start(stream), |page| page.sealed().kv_links[stream]);
            let links =
                digests.streams.iter().enumerate().map(|(stream, leaf)| commitment::kv_link(link(stream), leaf));
            Seal {
                block: Block::new(&self.slot, &bytes),
                digest: commitment::page_digest(&digests.positions),
                closings: (0..rows).map(|row| digests.closing(row)).collect(),
                kv_links: links.collect(),
            }
        });
    }

    pub fn sealed(&self) -> &Seal {
        self.seal.get().expect("the committer seals pages in order")
    }
}
