//! The fuzz targets, run on seeded edits of their seeds. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose other edits.

use commitllm_fuzz::Target;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[derive(Clone, Debug)]
enum Edit {
    Flip(u8),
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Remove(usize),
    /// Inserts a part of the input itself.
    Copy(Index, usize),
    Truncate,
}

impl Edit {
    fn any() -> impl Strategy<Value = Self> {
        let edges =
            [0, 1, 0xffff, 0x7f80_0000, 0x7fc0_0000, 0x8000_0000, u32::MAX].map(|edge| edge.to_le_bytes().into());
        let words =
            ["0", "-1", "1e999", "99999999999", "null", "[]", "{}", "\"", "\\", "é", "\r", "\n\n"].map(Vec::from);
        prop_oneof![
            4 => (0..8_u8).prop_map(Self::Flip),
            2 => select(edges.to_vec()).prop_map(Self::Overwrite),
            2 => select(words.to_vec()).prop_map(Self::Insert),
            1 => (1..16_usize).prop_map(Self::Remove),
            1 => (any::<Index>(), 1..64_usize).prop_map(|(from, length)| Self::Copy(from, length)),
            1 => Just(Self::Truncate),
        ]
    }

    fn apply(self, input: &mut Vec<u8>, place: Index) {
        let (size, at) = (input.len(), place.index(input.len() + 1));
        let (removed, added) = match self {
            Self::Flip(bit) => (1, Vec::from_iter(input.get(at).map(|byte| byte ^ 1 << bit))),
            Self::Overwrite(bytes) => (bytes.len(), bytes),
            Self::Insert(bytes) => (0, bytes),
            Self::Remove(count) => (count, Vec::new()),
            Self::Copy(from, length) => (0, input.iter().copied().skip(from.index(size + 1)).take(length).collect()),
            Self::Truncate => (size, Vec::new()),
        };
        input.splice(at..size.min(at + removed), added);
    }
}

fn check(target: Target) {
    let seeds = (target.seeds)();
    for (index, seed) in seeds.iter().enumerate() {
        assert!((target.run)(seed), "seed {index} no longer reaches the last stage");
    }
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let cases = (0..seeds.len(), prop::collection::vec((any::<Index>(), Edit::any()), 1..4));
    let outcome = TestRunner::new(config).run(&cases, |(seed, edits)| {
        let mut input = seeds[seed].clone();
        edits.into_iter().for_each(|(place, edit)| edit.apply(&mut input, place));
        (target.run)(&input);
        Ok(())
    });
    outcome.unwrap();
}

macro_rules! properties {
    ($($target:ident)*) => {$(
        #[test]
        fn $target() {
            check(commitllm_fuzz::$target::TARGET);
        }
    )*};
}

properties!(gguf key request template response challenge opening bundle);
