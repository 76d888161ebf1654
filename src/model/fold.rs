//! `rᵀW` in the field.
//!
//! A quantised weight is scale · code − offset. So r meets a scale or an offset only once for each group, and what is
//! left for each weight is a product with its short code.

use super::WeightMatrix;
use super::quant::Fold;
use super::strip::{GROUP, RUN};
use super::unpacked::Unpacked;
use crate::math::field::{self, P, RowSum};
use crate::math::vector::{Kernel, Vector, dispatch};
use zerocopy::transmute;

/// Rows that are added while a group's sums stay in registers.
const BATCH: usize = 8;

/// A limb times a code is below 2^39, so a sum has room for this many.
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
            dispatch(AddCodes { rows: &rows, factors: &factors, sums: &mut part.codes });
        }
    }
    parts.into_iter().flat_map(|part| part.finish(fold)).collect()
}

/// `Σ r · scale · code` for each weight of a group: first with the low limb of `r · scale`, then with the high one.
/// Each has the even weights first, and then the odd ones.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Sums([[[i64; 8]; 2]; 2]);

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
            let sums = (0..GROUP).map(|i| low[i % 2][i / 2] as u128 + ((high[i % 2][i / 2] as u128) << 31));
            sums.map(move |sum| field::reduce(sum + u128::from(negated)))
        });
        let offsets = negated.iter().copied().step_by(RUN / GROUP);
        weights.take(fold.columns).chain(offsets).take(fold.part_length()).collect()
    }
}

struct AddCodes<'a> {
    rows: &'a [Unpacked; BATCH],
    factors: &'a [Vec<[i32; 2]>; BATCH],
    sums: &'a mut [Sums],
}

impl Kernel for AddCodes<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let codes = self.rows.each_ref().map(|row| &row.codes.as_chunks::<GROUP>().0[..self.sums.len()]);
        let factors = self.factors.each_ref().map(|factors| &factors[..self.sums.len()]);
        for (group, Sums(sums)) in self.sums.iter_mut().enumerate() {
            let mut totals = [[V::splat(0); 2]; 2];
            for (codes, factors) in codes.iter().zip(&factors) {
                let codes = V::words(transmute!(codes[group])).and(V::splat(0xff << 32 | 0xff));
                for ([even, odd], &limb) in totals.iter_mut().zip(&factors[group]) {
                    let limb = V::new(transmute!([limb; 16]));
                    (*even, *odd) = (even.add(codes.mul_low(limb)), odd.add(codes.high().mul_low(limb)));
                }
            }
            for (sum, total) in sums.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
                *sum = total.add(V::from_lanes(*sum)).to_lanes();
            }
        }
    }
}
