//! The draws of one reply. They are small unless the sampler truncates little, and then they fill slots of the ring,
//! so that no request takes memory that the operator did not set aside.

use super::ring::Slot;
use super::store::Store;
use crate::Result;
use crate::hash::{Digest, Domain};
use crate::spec::Draw;

#[derive(Default)]
pub struct DrawLog {
    /// The log's bytes: full slots, then the rest.
    slots: Vec<Slot>,
    rest: Vec<u8>,
    /// Where each draw ends.
    ends: Vec<usize>,
    pub digests: Vec<Digest>,
}

impl DrawLog {
    pub fn push(&mut self, draw: &Draw, store: &Store) -> Result<()> {
        let bytes = borsh::to_vec(draw).expect("a draw holds no NaN");
        self.ends.push(self.size() + bytes.len());
        self.digests.push(Domain::DATA.hash(&bytes));
        self.rest.extend(bytes);
        while self.rest.len() >= store.slot_bytes() {
            let mut slot = store.wait_for_slot()?;
            slot.bytes_mut().copy_from_slice(self.rest.drain(..store.slot_bytes()).as_slice());
            self.slots.push(slot);
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The bytes of one draw.
    pub fn get(&self, index: usize) -> Vec<u8> {
        let (start, end) = (index.checked_sub(1).map_or(0, |before| self.ends[before]), self.ends[index]);
        let (mut bytes, mut offset) = (Vec::with_capacity(end - start), 0);
        for part in self.slots.iter().map(Slot::bytes).chain([&self.rest[..]]) {
            let within = |at: usize| at.saturating_sub(offset).min(part.len());
            bytes.extend_from_slice(&part[within(start)..within(end)]);
            offset += part.len();
        }
        bytes
    }
}
