//! The draws of one reply. They are small unless the sampler truncates little, and then they fill slots of the ring,
//! so that no request takes memory that the operator did not set aside.

use super::manifest::{Block, Draws};
use super::ring::Slot;
use crate::hash::{Digest, Domain};
use crate::spec::Draw;
use std::sync::Arc;

#[derive(Default)]
pub struct DrawLog {
    pub kept: Draws,
    pub slots: Vec<Arc<Slot>>,
    pub digests: Vec<Digest>,
}

impl DrawLog {
    pub fn push(&mut self, draw: &Draw) {
        let bytes = borsh::to_vec(draw).expect("a draw holds no NaN");
        self.kept.ends.push(self.kept.size() + bytes.len());
        self.digests.push(Domain::DATA.hash(&bytes));
        self.kept.rest.extend(bytes);
    }

    /// Moves what fills whole slots out of memory. Returns whether it got as many as that takes.
    pub fn spill(&mut self, slot_bytes: usize, take: impl Fn() -> Option<Slot>) -> bool {
        while self.kept.rest.len() >= slot_bytes {
            let Some(mut slot) = take() else { return false };
            let bytes = self.kept.rest.drain(..slot_bytes);
            slot.bytes_mut().copy_from_slice(bytes.as_slice());
            self.kept.blocks.push(Block::new(&slot, bytes.as_slice()));
            self.slots.push(Arc::new(slot));
        }
        true
    }
}
