//! A tokenizer's tables. They hold indices and not copies, since touching fresh memory is most of the time that building
//! them takes.

use crate::model::Vocabulary;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// Finds items in a list that is kept elsewhere. Each call is given the way from an index to its item.
#[derive(Default)]
struct Index {
    table: HashTable<u32>,
    hasher: RandomState,
}

impl Index {
    /// Of equal items, it finds the one whose index comes last here.
    fn new<T: Hash + Eq>(indices: impl ExactSizeIterator<Item = u32>, item: impl Fn(u32) -> T) -> Self {
        let (mut table, hasher) = (HashTable::with_capacity(indices.len()), RandomState::default());
        let hash = |&index: &u32| hasher.hash_one(item(index));
        for index in indices {
            table.entry(hash(&index), |&other| item(other) == item(index), hash).insert(index);
        }
        Self { table, hasher }
    }

    fn find<T: Hash + Eq>(&self, wanted: T, item: impl Fn(u32) -> T) -> Option<u32> {
        self.table.find(self.hasher.hash_one(&wanted), |&index| item(index) == wanted).copied()
    }
}

/// The text of each token.
pub struct Texts {
    joined: String,
    /// Where each one starts, and where the last one ends.
    starts: Vec<usize>,
    index: Index,
}

impl Texts {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let (count, mut joined, mut starts) = (vocabulary.kinds.len(), String::new(), vec![0]);
        starts.reserve(count);
        for text in vocabulary.texts() {
            joined.push_str(text);
            starts.push(joined.len());
        }
        let texts = Self { joined, starts, index: Index::default() };
        Self { index: Index::new(0..count as u32, |id| texts.of(id)), ..texts }
    }

    /// A token's text.
    #[inline]
    pub fn of(&self, id: u32) -> &str {
        &self.joined[self.starts[id as usize]..self.starts[id as usize + 1]]
    }

    /// The last token with this text.
    #[inline]
    pub fn find(&self, text: &str) -> Option<u32> {
        self.index.find(text, |id| self.of(id))
    }
}

/// The pairs of tokens that merge, in order of priority.
pub struct Ranks {
    merges: Arc<Vec<[u32; 2]>>,
    index: Index,
}

/// One word is quicker to hash than two.
fn word(pair: [u32; 2]) -> u64 {
    zerocopy::transmute!(pair)
}

impl Ranks {
    pub fn new(merges: Arc<Vec<[u32; 2]>>) -> Self {
        Self { index: Index::new((0..merges.len() as u32).rev(), |rank| word(merges[rank as usize])), merges }
    }

    /// The first rank of a pair.
    #[inline]
    pub fn find(&self, pair: [u32; 2]) -> Option<u32> {
        self.index.find(word(pair), |rank| word(self.merges[rank as usize]))
    }
}
