//! Committed traces. Each stays for its window at least, and after that until the ring needs its pages.

use super::draws::DrawLog;
use super::lock;
use super::page::Page;
use super::ring::{Ring, Slot};
use crate::hash::Digest;
use crate::wire::Extent;
use crate::wire::commitment::Index;
use crate::{Error, Result};
use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The trace of one choice, sealed.
pub struct Sealed {
    /// Names it to the engine, for prefix reuse.
    pub id: u64,
    /// Prompt and reply.
    pub tokens: Vec<u32>,
    pub extent: Extent,
    pub pages: Vec<Arc<Page>>,
    pub draws: DrawLog,
    pub index: Index,
}

/// What stands behind one receipt.
pub struct Committed {
    pub receipt: Digest,
    /// The digest of the token that authorises openings.
    pub token: blake3::Hash,
    pub choices: Vec<Arc<Sealed>>,
    pub deadline: Instant,
    pub budget: Mutex<Budget>,
}

pub struct Budget {
    /// Cells that may still be opened.
    pub left: u64,
    /// Challenges that have been paid for.
    pub paid: HashSet<Digest>,
}

pub struct Store {
    ring: Arc<Ring>,
    /// Oldest first.
    committed: Mutex<VecDeque<Arc<Committed>>>,
    last_id: AtomicU64,
}

impl Store {
    pub fn new(ring: Arc<Ring>) -> Self {
        Self { ring, committed: Mutex::default(), last_id: AtomicU64::new(0) }
    }

    pub fn capacity(&self) -> usize {
        self.ring.capacity
    }

    pub fn slot_bytes(&self) -> usize {
        self.ring.slot_bytes
    }

    pub fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn insert(&self, committed: Committed) {
        lock(&self.committed).push_back(Arc::new(committed));
    }

    pub fn find_receipt(&self, receipt: &Digest) -> Option<Arc<Committed>> {
        lock(&self.committed).iter().rfind(|committed| committed.receipt == *receipt).cloned()
    }

    pub fn find_trace(&self, id: u64) -> Option<Arc<Sealed>> {
        lock(&self.committed).iter().flat_map(|committed| &committed.choices).rfind(|sealed| sealed.id == id).cloned()
    }

    /// Takes slots, freeing traces whose window has passed. Otherwise says when the next window ends, if one will.
    pub fn try_take(&self, count: usize) -> Result<Vec<Slot>, Option<Duration>> {
        let mut committed = lock(&self.committed);
        loop {
            if let Some(slots) = self.ring.take(count) {
                return Ok(slots);
            }
            match committed.front().ok_or(None)?.deadline.checked_duration_since(Instant::now()) {
                Some(wait) => return Err(Some(wait)),
                None => drop(committed.pop_front()),
            }
        }
    }

    /// Takes a slot for a reply under way, waiting for a window to end if need be.
    pub fn wait_for_slot(&self) -> Result<Slot> {
        loop {
            match self.try_take(1) {
                Ok(mut slots) => return Ok(slots.remove(0)),
                Err(Some(wait)) => std::thread::sleep(wait),
                Err(None) => return Err(Error::Busy("the replies under way have filled the trace ring".into())),
            }
        }
    }
}
