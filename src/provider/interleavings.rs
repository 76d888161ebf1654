//! The ring's concurrency, through every interleaving that loom finds. Files and their locks are real.

use super::folder::{Folder, State};
use super::geometry::Geometry;
use super::page::Page;
use super::ring::Slot;
use super::shelf::Shelf;
use super::store::{Entry, Reusable, Store};
use crate::wire::ReceiptId;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::thread::spawn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

const ID: ReceiptId = ReceiptId([7; 16]);
const EXPIRED: u64 = 1;
const OPEN: u64 = u64::MAX / 2;

fn geometry() -> Geometry {
    borsh::from_slice(&borsh::to_vec(&[32_u64, 8, 4, 2, 1, 4]).unwrap()).unwrap()
}

/// Runs a case on a ring of three slots. The case says which way a race went, and it must go both ways.
fn explore(case: fn(Arc<Store>, Folder) -> bool) {
    let outcomes = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let seen = outcomes.clone();
    loom::model(move || {
        let directory = tempfile::tempdir().unwrap();
        let (folder, size) = (Folder::create(directory.path(), None).unwrap(), geometry().slot_bytes());
        let store = Store::open(folder.clone(), 3 * size as u64, size, 30).unwrap();
        seen[usize::from(case(Arc::new(store), folder))].fetch_add(1, Relaxed);
    });
    assert!(outcomes.iter().all(|count| count.load(Relaxed) > 0), "{outcomes:?}");
}

/// Commits a trace of one page, and returns the slot that it is in.
fn commit(store: &Store, until: u64) -> usize {
    let page = Arc::new(Page::new(store.take(1).unwrap().remove(0), geometry(), 0));
    let (slots, index) = (vec![page.slot.clone()], page.slot.index);
    let traces = vec![Arc::new(Reusable { id: 1, tokens: Vec::new(), pages: vec![page] })];
    store.insert(Entry { id: ID, slots, traces }, until, b"").unwrap();
    index
}

fn has(slots: &Option<Vec<Slot>>, index: usize) -> bool {
    slots.iter().flatten().any(|slot| slot.index == index)
}

#[test]
fn no_slot_is_given_twice_or_lost() {
    explore(|store, _| {
        commit(&store, EXPIRED);
        let takers = [(); 2].map(|()| store.clone()).map(|store| spawn(move || store.take(2)));
        drop(store.take(1));
        let [first, second] = takers.map(|taker| taker.join().unwrap());
        assert!(first.is_some() != second.is_some());
        let first_won = first.is_some();
        drop((first, second));
        let mut all: Vec<_> = store.take(3).unwrap().iter().map(|slot| slot.index).collect();
        all.sort_unstable();
        assert_eq!(all, [0, 1, 2]);
        first_won
    });
}

#[test]
fn a_page_that_a_new_request_shares_is_not_given_away() {
    explore(|store, _| {
        let (index, other) = (commit(&store, EXPIRED), store.clone());
        let taker = spawn(move || other.take(3));
        let shared = store.find_trace(1);
        assert_ne!(has(&taker.join().unwrap(), index), shared.is_some());
        shared.is_some()
    });
}

#[test]
fn a_receipt_that_is_being_read_keeps_its_slots() {
    explore(|store, folder| {
        // Loom cannot see files, so each side touches this before it does.
        let (index, turn) = (commit(&store, EXPIRED), Arc::new(AtomicBool::new(false)));
        let their_turn = turn.clone();
        let taker = spawn(move || (their_turn.swap(true, SeqCst), store.take(3)).1);
        turn.swap(true, SeqCst);
        let lock = folder.lock(&[State::Open], ID).unwrap();
        assert_ne!(has(&taker.join().unwrap(), index), lock.is_some());
        lock.is_some()
    });
}

#[test]
fn an_open_receipt_keeps_its_slots_until_it_is_released() {
    explore(|store, folder| {
        let (index, is_released) = (commit(&store, OPEN), Arc::new(AtomicBool::new(false)));
        let (other, seen) = (store.clone(), is_released.clone());
        let taker = spawn(move || {
            seen.fetch_or(false, SeqCst);
            let is_taken = has(&other.take(3), index);
            assert!(!is_taken || seen.load(SeqCst));
            is_taken
        });
        is_released.swap(true, SeqCst);
        folder.release(ID).unwrap();
        let was_taken = taker.join().unwrap();
        assert!(has(&store.take(3), index));
        was_taken
    });
}

#[test]
fn a_finished_row_is_seen_whole() {
    /// Stands for the row's bytes in the map, whose accesses loom cannot see.
    struct Row(UnsafeCell<u8>);
    // SAFETY: loom fails the test on an access that is not ordered.
    unsafe impl Sync for Row {}

    explore(|store, _| {
        let shared = Arc::new((Page::new(store.take(1).unwrap().remove(0), geometry(), 0), Row(UnsafeCell::new(0))));
        let read = shared.clone();
        // SAFETY: as above.
        let reader = spawn(move || (read.0.finished() == 1).then(|| read.1.0.with(|byte| unsafe { *byte })));
        // SAFETY: as above.
        shared.1.0.with_mut(|byte| unsafe { *byte = 1 });
        shared.0.finish(1);
        reader.join().unwrap().inspect(|&byte| assert_eq!(byte, 1)).is_some()
    });
}
