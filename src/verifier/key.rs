//! The verifier's key: a model's description, a secret vector r, and `rᵀW` for every stack.

use crate::error::require;
use crate::hash::Domain;
use crate::math::field::{self, P};
use crate::math::grid::GridInput;
use crate::model::lists::at_most;
use crate::model::quant::Fold;
use crate::model::{Description, MAX_MATRICES, Model};
use crate::replay::{Layout, Profile, Rounding, Stack};
use crate::wire::envelope::Kind;
use crate::{Progress, Result};
use borsh::BorshDeserialize;
use std::sync::Arc;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

/// All that a verifier needs. A provider who learns it can forge openings.
pub struct Key {
    description: Arc<Description>,
    seed: Zeroizing<[u8; 32]>,
    /// `rᵀW` of each stack.
    folds: Zeroizing<Vec<Vec<u64>>>,
}

#[derive(BorshDeserialize)]
struct Stored {
    description: Description,
    seed: [u8; 32],
    #[borsh(deserialize_with = "at_most::<MAX_MATRICES, _>")]
    folds: Vec<Vec<u64>>,
}

/// The part of a key that checks products.
pub(super) struct Secret {
    r: Zeroizing<Vec<u64>>,
    folds: Zeroizing<Vec<Vec<u64>>>,
}

/// One r serves all stacks: each uses as much of it as it has rows.
fn expand(seed: &[u8; 32], layout: &Layout) -> Zeroizing<Vec<u64>> {
    let mut r = Zeroizing::new(vec![0_u64; layout.stacks.iter().map(|stack| stack.rows).fold(0, usize::max)]);
    Domain::SECRET.hasher().update(seed).finalize_xof().fill(r.as_mut_bytes());
    r.iter_mut().for_each(|element| *element = (*element & P) % P);
    r
}

/// A key serves every profile, so it folds each stack for every kernel that may multiply by it.
fn fold_of(stack: &Stack) -> Fold {
    let mut roundings = Profile::ALL.iter().flat_map(|profile| profile.roundings(stack.kind));
    let offsets = roundings.clone().any(|rounding| rounding.has_sums());
    Fold { columns: stack.format.columns, offsets, halves: roundings.any(|&rounding| rounding == Rounding::Tiled) }
}

impl Key {
    /// Makes a key with a fresh secret, in one pass over the weights. Progress is in weights.
    pub fn generate(model: &Model, progress: Progress) -> Result<Self> {
        Ok(Self::from_seed(model, crate::random()?, progress))
    }

    /// Makes several keys, each with a secret of its own, in one pass over the weights.
    pub fn generate_many(model: &Model, count: usize, progress: Progress) -> Result<Vec<Self>> {
        let seeds = Zeroizing::new((0..count).map(|_| crate::random()).collect::<Result<Vec<_>>>()?);
        Ok(Self::from_seeds(model, &seeds, progress))
    }

    /// Makes the key of a given secret.
    pub fn from_seed(model: &Model, seed: [u8; 32], progress: Progress) -> Self {
        Self::from_seeds(model, &[seed], progress).remove(0)
    }

    fn from_seeds(model: &Model, seeds: &[[u8; 32]], progress: Progress) -> Vec<Self> {
        let layout = Layout::new(model.description(), Profile::GgmlCpu);
        let begun = |&seed: &[u8; 32]| {
            let key = Self { description: model.description().clone(), seed: seed.into(), folds: Vec::new().into() };
            (key, expand(&seed, &layout))
        };
        let mut keys: Vec<_> = seeds.iter().map(begun).collect();
        let size = |stack: &Stack| (stack.rows * stack.format.columns) as u64;
        let (mut done, total) = (0, layout.stacks.iter().map(size).sum());
        for stack in &layout.stacks {
            for (key, r) in &mut keys {
                let (mut fold, mut rest) = (vec![0; fold_of(stack).length()], &r[..]);
                for &matrix in &stack.matrices {
                    let own;
                    (own, rest) = rest.split_at(layout.shape.size_of(matrix.role).0);
                    model.install(|| model.weights(matrix).fold_into(fold_of(stack), own, &mut fold));
                }
                key.folds.push(fold);
            }
            done += size(stack);
            progress(done, total);
        }
        keys.into_iter().map(|(key, _)| key).collect()
    }

    /// The model that it is for.
    pub fn description(&self) -> &Arc<Description> {
        &self.description
    }

    /// The key file.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        Kind::Key.encode_file(&(&*self.description, &*self.seed, &*self.folds)).into()
    }

    /// Reads a key file.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Stored { description, seed, folds } = Kind::Key.decode(Kind::Key.check_file(bytes)?)?;
        description.validate()?;
        Ok(Self { description: Arc::new(description), seed: seed.into(), folds: folds.into() })
    }

    pub(super) fn into_secret(self, layout: &Layout) -> Result<Secret> {
        let lengths_fit = self.folds.iter().map(Vec::len).eq(layout.stacks.iter().map(|stack| fold_of(stack).length()));
        require!(
            lengths_fit && self.folds.iter().flatten().all(|&element| element < P),
            "the key does not fit its own model"
        );
        Ok(Secret { r: expand(&self.seed, layout), folds: self.folds })
    }
}

impl Secret {
    /// Freivalds' check: wrong products pass with probability 2^-61, and right ones always.
    pub fn accepts(&self, stack: &Stack, input: &GridInput, products: &[i64]) -> bool {
        let part = &self.folds[stack.index][usize::from(input.half_weights) * fold_of(stack).part_length()..];
        let (weights, offsets) = part.split_at(input.values.len());
        let expected = field::dot(weights, &input.values) + field::dot(&offsets[..input.excess.len()], &input.excess);
        field::in_range(products) && field::dot(&self.r[..stack.rows], products) == expected % P
    }
}
