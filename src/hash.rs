//! Domain-separated BLAKE3, and Merkle trees over it.

/// A BLAKE3 output.
pub type Digest = [u8; 32];

/// What a hash is for. The tag is BLAKE3's key, so that the data stays aligned to its chunks.
#[derive(Clone, Copy)]
pub struct Domain([u8; 32]);

macro_rules! domains {
    ($($name:ident = $tag:literal,)+) => {
        impl Domain {
            $(
                #[doc = concat!("The domain `commitllm/1/", $tag, "`.")]
                pub const $name: Self = Self::new(concat!("commitllm/1/", $tag));
            )+
        }
    };
}

domains! {
    DATA = "data",
    NODE = "node",
    METADATA = "metadata",
    TENSOR = "tensor",
    POSITION = "position",
    PAGE = "page",
    TRACE = "trace",
    KV_START = "kv-start",
    KV_LINK = "kv-link",
    KV = "kv",
    TEMPLATE = "template",
    REQUEST = "request",
    PROMPT = "prompt",
    OUTPUT = "output",
    SEED = "seed",
    DRAW = "draw",
    CALL_ID = "call-id",
    RECEIPT = "receipt",
    CHALLENGE = "challenge",
    OPENING = "opening",
    TOKEN = "token",
    SECRET = "secret",
    FILE = "file",
}

impl Domain {
    const fn new(tag: &str) -> Self {
        let mut key = [0; 32];
        key.split_at_mut(tag.len()).0.copy_from_slice(tag.as_bytes());
        Self(key)
    }

    /// An incremental hasher in this domain.
    pub fn hasher(self) -> blake3::Hasher {
        blake3::Hasher::new_keyed(&self.0)
    }

    /// The hash of one run of bytes.
    pub fn hash(self, bytes: &[u8]) -> Digest {
        blake3::keyed_hash(&self.0, bytes).into()
    }

    /// The hash of several runs of bytes, end to end.
    pub fn hash_parts(self, parts: &[&[u8]]) -> Digest {
        let mut hasher = self.hasher();
        for part in parts {
            hasher.update(part);
        }
        hasher.finalize().into()
    }
}

/// A binary Merkle tree. The last node of an odd level moves up unchanged.
pub struct MerkleTree {
    levels: Vec<Vec<Digest>>,
}

fn parent(left: &Digest, right: &Digest) -> Digest {
    Domain::NODE.hash([*left, *right].as_flattened())
}

/// The index of the sibling at each level where leaf `index` of `count` has one.
fn siblings(index: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let height = count.next_power_of_two().ilog2() as usize;
    (0..height).map(move |level| (level, (index >> level) ^ 1)).filter(move |&(level, at)| at << level < count)
}

impl MerkleTree {
    /// Builds the tree over at least one leaf.
    pub fn new(leaves: Vec<Digest>) -> Self {
        let mut levels = vec![leaves];
        while let Some(level) = levels.last().filter(|level| level.len() > 1) {
            let above = level.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |right| parent(&pair[0], right)));
            levels.push(above.collect());
        }
        Self { levels }
    }

    /// The root.
    pub fn root(&self) -> Digest {
        self.levels[self.levels.len() - 1][0]
    }

    /// The siblings of a leaf, lowest first.
    pub fn path(&self, index: usize) -> Vec<Digest> {
        siblings(index, self.levels[0].len()).map(|(level, at)| self.levels[level][at]).collect()
    }

    /// The length of [`Self::path`] for leaf `index` of `count`.
    pub fn path_length(index: usize, count: usize) -> usize {
        siblings(index, count).count()
    }

    /// The root that a path implies for leaf `index` of `count`.
    pub fn root_from_path(leaf: Digest, index: usize, count: usize, path: &[Digest]) -> Digest {
        siblings(index, count).zip(path).fold(leaf, |node, ((_, at), sibling)| match at % 2 {
            0 => parent(sibling, &node),
            _ => parent(&node, sibling),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_proves_its_own_leaf_and_no_other() {
        for count in 1..=19_usize {
            let leaves: Vec<_> = (0..count).map(|i| Domain::DATA.hash(&[i as u8])).collect();
            let tree = MerkleTree::new(leaves.clone());
            for (index, leaf) in leaves.iter().enumerate() {
                let path = tree.path(index);
                assert_eq!(path.len(), MerkleTree::path_length(index, count));
                for claimed in (0..count).filter(|&i| MerkleTree::path_length(i, count) == path.len()) {
                    let root = MerkleTree::root_from_path(*leaf, claimed, count, &path);
                    assert_eq!(root == tree.root(), claimed == index, "leaf {index} of {count} as {claimed}");
                }
            }
        }
    }
}
