//! `rᵀW` in the field.
//!
//! A quantised weight is scale · code − offset. So r meets a scale or an offset only once for each group, and what is
//! left for each weight is a product with its short code.

use super::WeightMatrix;
use super::quant::Fold;
use super::strip::{GROUP, RUN};
use super::unpacked::Unpacked;
use crate::math::field::{self, P, RowSum};
use crate::math::vectorised;

/// Rows that are added while a group's sums stay in registers.
const BATCH: usize = 8;

/// A limb times a code is below 2^40, so a sum has room for this many.
const MAX_ROWS: usize = 1 << 24;

/// The entries of a fold of some rows, each with its element of r.
pub fn sum_rows(matrix: WeightMatrix, fold: Fold, r: &[u64]) -> Vec<u64> {
    if matrix.kind.float_format().is_some() {
        let mut sum = RowSum::new(matrix.columns);
        matrix.for_each_row(|index, weights| sum.add(r[index], weights));
        return sum.finish();
    }
    assert!(r.len() <= MAX_ROWS);
    let mut rows: [_; BATCH] = std::array::from_fn(|_| Unpacked::new(matrix.columns));
    let groups = rows[0].scales.len();
    let mut factors: [_; BATCH] = std::array::from_fn(|_| vec![[0; 2]; groups]);
    let mut parts = Vec::from_iter((0..=usize::from(fold.halves)).map(|_| Part::new(groups)));
    for (bytes, r) in matrix.bytes.chunks(BATCH * matrix.row_bytes()).zip(r.chunks(BATCH)) {
        factors[r.len()..].iter_mut().for_each(|unused| unused.fill([0; 2]));
        for (index, part) in parts.iter_mut().enumerate() {
            let batch = bytes.chunks_exact(matrix.row_bytes()).zip(r);
            for ((bytes, &r), (row, factors)) in batch.zip(rows.iter_mut().zip(&mut factors)) {
                row.unpack(matrix.kind, bytes, index > 0);
                field::multiples(r, &row.scales, factors);
                part.offsets.add(r, &row.offsets);
            }
            add_codes(&rows, &factors, &mut part.codes);
        }
    }
    parts.into_iter().flat_map(|part| part.finish(fold)).collect()
}

/// `Σ r · scale · code` for each weight of a group: first with the low limb of `r · scale`, then with the high one.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Sums([[u64; GROUP]; 2]);

/// The sums for one variant of the weights.
struct Part {
    codes: Vec<Sums>,
    offsets: RowSum,
}

impl Part {
    fn new(groups: usize) -> Self {
        Self { codes: vec![Sums::default(); groups], offsets: RowSum::new(groups) }
    }

    fn finish(self, fold: Fold) -> Vec<u64> {
        let negated = Vec::from_iter(self.offsets.finish().into_iter().map(|offset| (P - offset) % P));
        let weights = self.codes.iter().zip(&negated).flat_map(|(Sums([low, high]), &negated)| {
            let sums = low.iter().zip(high).map(|(&low, &high)| u128::from(low) + (u128::from(high) << 32));
            sums.map(move |sum| field::reduce(sum + u128::from(negated)))
        });
        let offsets = negated.iter().copied().step_by(RUN / GROUP);
        weights.take(fold.columns).chain(offsets).take(fold.part_length()).collect()
    }
}

vectorised! {
    fn add_codes(rows: &[Unpacked; BATCH], factors: &[Vec<[u32; 2]>; BATCH], sums: &mut [Sums]) {
        let codes = rows.each_ref().map(|row| &row.codes.as_chunks::<GROUP>().0[..sums.len()]);
        let factors = factors.each_ref().map(|factors| &factors[..sums.len()]);
        for (group, Sums(sums)) in sums.iter_mut().enumerate() {
            // The barrier makes LLVM vectorise within a group. Across groups it would gather single bytes.
            std::hint::black_box(());
            let [mut low, mut high] = *sums;
            for (codes, factors) in codes.iter().zip(&factors) {
                let [low_limb, high_limb] = factors[group].map(u64::from);
                for ((low, high), &code) in low.iter_mut().zip(&mut high).zip(&codes[group]) {
                    *low += low_limb * u64::from(code);
                    *high += high_limb * u64::from(code);
                }
            }
            *sums = [low, high];
        }
    }
}
