//! Which receipts hold which slots. Each stays for its window, unless it is released or archived, and after that until
//! the ring needs its slots.

use super::folder::{Folder, State};
use super::page::Page;
use super::ring::{Ring, Slot};
use super::sync::{Mutex, lock};
use crate::Result;
use crate::wire::ReceiptId;
use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A sealed trace, whose pages a later request can share.
pub struct Reusable {
    /// Names it to the engine.
    pub id: u64,
    /// Prompt and reply.
    pub tokens: Vec<u32>,
    pub pages: Vec<Arc<Page>>,
}

/// What stands behind one receipt.
pub struct Entry {
    pub id: ReceiptId,
    pub slots: Vec<Arc<Slot>>,
    /// None, if an earlier process gave the receipt.
    pub traces: Vec<Arc<Reusable>>,
}

/// The last second for which an entry must stay, and how many came before it.
type Place = (u64, u64);

#[derive(Default)]
struct Ledger {
    entries: BTreeMap<Place, Entry>,
    /// Of the entries that have not been found released or archived.
    places: HashMap<ReceiptId, Place>,
    traces: HashMap<u64, Arc<Reusable>>,
    count: u64,
}

impl Ledger {
    fn insert(&mut self, entry: Entry, until: u64) {
        self.count += 1;
        self.places.insert(entry.id, (until, self.count));
        self.traces.extend(entry.traces.iter().map(|trace| (trace.id, trace.clone())));
        self.entries.insert((until, self.count), entry);
    }

    fn remove(&mut self, place: Place) {
        let entry = self.entries.remove(&place).expect("the place was just seen");
        self.places.remove(&entry.id);
        entry.traces.iter().for_each(|trace| drop(self.traces.remove(&trace.id)));
    }

    /// Learns what has been released or archived, by this process or another.
    fn refresh(&mut self, folder: &Folder) {
        // What cannot be listed stays for its window.
        for id in
            [State::Archived, State::Released].into_iter().flat_map(|state| folder.list(state).unwrap_or_default())
        {
            if let Some(place) = self.places.remove(&id) {
                let entry = self.entries.remove(&place).expect("every place has its entry");
                self.entries.insert((0, place.1), entry);
            }
        }
    }
}

pub struct Store {
    ring: Arc<Ring>,
    folder: Folder,
    ledger: Mutex<Ledger>,
    last_trace_id: AtomicU64,
}

/// A receipt that an earlier process left, with the bytes of the ring that it holds.
struct Left {
    id: ReceiptId,
    until: u64,
    ranges: Vec<Range<u64>>,
}

/// Clears away all but the receipts that are still open or being read.
fn recover(folder: &Folder, window: u64) -> Result<Vec<Left>> {
    let (states, now, mut left) = ([State::Open, State::Archived, State::Released], crate::now(), Vec::new());
    folder.list(State::Draft)?.into_iter().for_each(|id| _ = folder.remove(id));
    // One that moves meanwhile is listed twice.
    let ids = states.into_iter().map(|state| folder.list(state)).collect::<Result<Vec<_>>>()?;
    for id in std::collections::BTreeSet::from_iter(ids.concat()) {
        let (until, ranges) = match folder.hold(&states, id) {
            Ok(None) => continue,
            Ok(Some(held)) => {
                let size = held.manifest.contents.geometry.slot_bytes() as u64;
                let ranges = held.manifest.blocks().map(|(block, _)| block.slot * size..(block.slot + 1) * size);
                (held.manifest.open_until(), ranges.collect())
            }
            // It stays, so that its audit is told of the damage.
            Err(_) => (now + window, Vec::new()),
        };
        if until >= now || !folder.remove(id) {
            left.push(Left { id, until, ranges });
        }
    }
    Ok(left)
}

impl Store {
    /// Takes over a folder. What is open there keeps its bytes, even if it is of another model or lies past the ring's
    /// new end.
    pub fn open(folder: Folder, bytes: u64, slot_bytes: usize, window: u64) -> Result<Self> {
        let file = Ring::lock(&folder.ring())?;
        let left = recover(&folder, window)?;
        let kept = left.iter().flat_map(|receipt| &receipt.ranges).map(|range| range.end).max().unwrap_or(0);
        let ring = Ring::new(file, &folder.ring(), bytes, slot_bytes, kept)?;

        let slots: Vec<_> = ring.take(ring.capacity).into_iter().flatten().map(Arc::new).collect();
        let (mut ledger, size) = (Ledger::default(), slot_bytes as u64);
        for Left { id, until, ranges } in left {
            let indices = ranges.into_iter().flat_map(|range| range.start / size..range.end.div_ceil(size));
            let slots = indices.filter_map(|index| slots.get(index as usize).cloned()).collect();
            ledger.insert(Entry { id, slots, traces: Vec::new() }, until);
        }
        // The start of the file is used first.
        slots.into_iter().rev().for_each(drop);
        Ok(Self { ring, folder, ledger: Mutex::new(ledger), last_trace_id: AtomicU64::new(0) })
    }

    pub fn capacity(&self) -> usize {
        self.ring.capacity
    }

    pub fn new_trace_id(&self) -> u64 {
        self.last_trace_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Keeps a receipt through the second `until`.
    pub fn insert(&self, entry: Entry, until: u64, manifest: &[u8]) -> Result<()> {
        self.folder.write(entry.id, manifest)?;
        lock(&self.ledger).insert(entry, until);
        Ok(())
    }

    pub fn find_trace(&self, id: u64) -> Option<Arc<Reusable>> {
        lock(&self.ledger).traces.get(&id).cloned()
    }

    /// Takes `count` slots or none, and to that end drops receipts to which nothing is owed, oldest first.
    pub fn take(&self, count: usize) -> Option<Vec<Slot>> {
        let (mut ledger, now) = (lock(&self.ledger), crate::now());
        self.evict_for(count, &mut ledger, now).or_else(|| {
            ledger.refresh(&self.folder);
            self.evict_for(count, &mut ledger, now)
        })
    }

    fn evict_for(&self, count: usize, ledger: &mut Ledger, now: u64) -> Option<Vec<Slot>> {
        let mut after = Bound::Unbounded;
        loop {
            if let Some(slots) = self.ring.take(count) {
                return Some(slots);
            }
            let (&place, entry) = ledger.entries.range((after, Bound::Excluded((now, 0)))).next()?;
            after = Bound::Excluded(place);
            if self.folder.remove(entry.id) {
                ledger.remove(place);
            }
        }
    }

    /// The last second of the window that ends first, if any receipt holds slots.
    pub fn next_expiry(&self) -> Option<u64> {
        lock(&self.ledger).entries.keys().next().map(|&(until, _)| until)
    }

    /// How many receipts must stay, and for each slot whether one of them holds it.
    pub fn promised(&self) -> (usize, Vec<bool>) {
        let (mut ledger, mut is_held) = (lock(&self.ledger), vec![false; self.capacity()]);
        ledger.refresh(&self.folder);
        let entries = ledger.entries.range((crate::now(), 0)..);
        entries.clone().flat_map(|(_, entry)| &entry.slots).for_each(|slot| is_held[slot.index] = true);
        (entries.count(), is_held)
    }
}
