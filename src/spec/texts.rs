//! The texts of a vocabulary's tokens, looked up either way, in three allocations.

use crate::model::Vocabulary;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use std::hash::BuildHasher;

pub struct Texts {
    joined: String,
    /// Where each token's text starts, and where the last one's ends.
    starts: Vec<usize>,
    ids: HashTable<u32>,
    hasher: RandomState,
}

impl Texts {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let (count, mut joined, mut starts) = (vocabulary.kinds.len(), String::new(), vec![0]);
        starts.reserve(count);
        for text in vocabulary.texts() {
            joined.push_str(text);
            starts.push(joined.len());
        }
        let texts = Self { joined, starts, ids: HashTable::new(), hasher: RandomState::default() };
        let (mut ids, hash) = (HashTable::with_capacity(count), |&id: &u32| texts.hasher.hash_one(texts.of(id)));
        for id in 0..count as u32 {
            ids.entry(hash(&id), |&other| texts.of(other) == texts.of(id), hash).insert(id);
        }
        Self { ids, ..texts }
    }

    /// A token's text.
    pub fn of(&self, id: u32) -> &str {
        &self.joined[self.starts[id as usize]..self.starts[id as usize + 1]]
    }

    /// The last token with this text.
    pub fn find(&self, text: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.of(id) == text).copied()
    }
}
