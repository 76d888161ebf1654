//! The verifier's key: a model's description, a secret vector r, and `rᵀW` for every stack.

use super::freivalds;
use super::keyfile::{self, Stored};
use crate::error::{refuse, require};
use crate::hash::Domain;
use crate::math::field::P;
use crate::math::grid::GridInput;
use crate::model::quant::Fold;
use crate::model::{Description, Model};
use crate::replay::{Cache, Layout, Profile, Rounding, Stack};
use crate::{Progress, Result};
use std::sync::Arc;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

/// The most field elements that leave a key file room for its description.
const MAX_FOLDS: usize = 56 << 20;

/// All that a verifier needs. A provider who learns it can forge openings.
pub struct Key {
    description: Arc<Description>,
    seed: Zeroizing<[u8; 32]>,
    /// The profile with the most kernels that it serves. Each has all those of the CPU.
    widest: Profile,
    /// `rᵀW` of each stack, expert after expert.
    folds: Zeroizing<Vec<u64>>,
}

/// The part of a key that checks products.
pub(super) struct Secret {
    pub widest: Profile,
    r: Zeroizing<Vec<u64>>,
    folds: Zeroizing<Vec<u64>>,
    /// Where each stack's folds start.
    starts: Vec<usize>,
}

/// One r serves all stacks: each uses as much of it as it has rows.
fn expand(seed: &[u8; 32], layout: &Layout) -> Zeroizing<Vec<u64>> {
    let mut r = Zeroizing::new(vec![0_u64; layout.stacks.iter().map(|stack| stack.rows).fold(0, usize::max)]);
    Domain::SECRET.hasher().update(seed).finalize_xof().fill(r.as_mut_bytes());
    r.iter_mut().for_each(|element| *element = (*element & P) % P);
    r
}

/// A stack is folded for every kernel that may multiply by it.
fn fold_of(stack: &Stack, widest: Profile) -> Fold {
    let roundings = widest.roundings(stack.kind);
    let offsets = roundings.iter().any(|rounding| rounding.has_sums());
    Fold { columns: stack.columns, offsets, halves: roundings.contains(&Rounding::Tiled) }
}

fn experts_in(layout: &Layout, stack: &Stack) -> usize {
    layout.shape.copies_of(stack.matrices[0].role)
}

/// Where each stack's folds start, and where the last one's end.
fn starts(layout: &Layout, widest: Profile) -> (Vec<usize>, usize) {
    let mut end = 0;
    let lengths = layout.stacks.iter().map(|stack| fold_of(stack, widest).length() * experts_in(layout, stack));
    (
        lengths
            .map(|length| {
                end += length;
                end - length
            })
            .collect(),
        end,
    )
}

impl Key {
    /// Makes a key with a fresh secret, in one pass over the weights. Progress is in weights.
    pub fn generate(model: &Model, progress: Progress) -> Result<Self> {
        Ok(Self::generate_many(model, 1, progress)?.remove(0))
    }

    /// Makes several keys, each with a secret of its own, in one pass over the weights.
    pub fn generate_many(model: &Model, count: usize, progress: Progress) -> Result<Vec<Self>> {
        Self::generate_for(model, Profile::GgmlCuda, count, progress)
    }

    /// The same, serving no wider profile than this one. Keys for the CPU alone are smaller.
    pub fn generate_for(model: &Model, widest: Profile, count: usize, progress: Progress) -> Result<Vec<Self>> {
        if starts(&Layout::new(model.description(), Profile::GgmlCpu), Profile::GgmlCpu).1 > MAX_FOLDS {
            refuse!("a key for so many experts, which would exceed 512 MiB; verify with the weights instead");
        }
        let seeds = Zeroizing::new((0..count).map(|_| crate::random()).collect::<Result<Vec<_>>>()?);
        Ok(Self::from_seeds(model, widest, &seeds, progress))
    }

    /// Makes the key of a given secret.
    pub fn from_seed(model: &Model, seed: [u8; 32], progress: Progress) -> Self {
        Self::from_seeds(model, Profile::GgmlCuda, &[seed], progress).remove(0)
    }

    fn from_seeds(model: &Model, widest: Profile, seeds: &[[u8; 32]], progress: Progress) -> Vec<Self> {
        let (description, layout) = (model.description(), Layout::new(model.description(), Profile::GgmlCpu));
        let widest = widest.admit(description, Cache::default()).map_or(Profile::GgmlCpu, |()| widest);
        let (starts, length) = starts(&layout, widest);
        let begun = |&seed: &[u8; 32]| {
            let key =
                Self { description: description.clone(), seed: seed.into(), widest, folds: vec![0; length].into() };
            (key, expand(&seed, &layout))
        };
        let mut keys: Vec<_> = seeds.iter().map(begun).collect();
        let size = |stack: &Stack| (stack.rows * stack.columns * experts_in(&layout, stack)) as u64;
        let (mut done, total) = (0, layout.stacks.iter().map(size).sum());
        for (stack, start) in layout.stacks.iter().zip(starts) {
            let fold = fold_of(stack, widest);
            for expert in 0..experts_in(&layout, stack) {
                let mut rows = 0..0;
                for &matrix in &stack.of_expert(expert).matrices {
                    rows = rows.end..rows.end + layout.shape.size_of(matrix.role).0;
                    for (key, r) in &mut keys {
                        let sums = &mut key.folds[start + expert * fold.length()..][..fold.length()];
                        model.install(|| model.weights(matrix).fold_into(fold, &r[rows.clone()], sums));
                    }
                    model.release(matrix);
                }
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
        keyfile::encode(&self.description, &self.seed, self.widest, &self.folds)
    }

    /// Reads a key file of any version.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Stored { description, seed, widest, folds } = keyfile::decode(bytes)?;
        let length = starts(&Layout::new(&description, Profile::GgmlCpu), widest).1;
        require!(
            folds.len() == length && folds.iter().all(|&element| element < P),
            "the key does not fit its own model"
        );
        Ok(Self { description: Arc::new(description), seed, widest, folds })
    }

    pub(super) fn into_secret(self) -> Secret {
        let (layout, widest) = (Layout::new(&self.description, Profile::GgmlCpu), self.widest);
        Secret { widest, r: expand(&self.seed, &layout), folds: self.folds, starts: starts(&layout, widest).0 }
    }
}

impl Secret {
    /// Whether these are the stack's products.
    pub fn accepts(&self, stack: &Stack, input: &GridInput, products: &[i64]) -> bool {
        let fold = fold_of(stack, self.widest);
        let start = self.starts[stack.index] + stack.matrices[0].expert * fold.length();
        freivalds(&self.r, &self.folds[start + usize::from(input.half_weights) * fold.part_length()..], input, products)
    }
}
