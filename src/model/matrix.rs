//! The passes over one matrix of weights: exact products, row norms, and the fold for a key.

use super::blocks::minifloat_exponent;
use super::float_product::FloatInput;
use super::quant::{Fold, WeightType};
use super::unpacked::Unpacked;
use super::{fold, product};
use crate::math::field;
use crate::math::grid::{GridInput, WEIGHT_EXPONENT};
use crate::math::reals::{float_norm, put_on_grid};
use crate::math::{float, vectorised};
use rayon::prelude::*;

/// Bytes of weights that one task handles.
const TASK_BYTES: usize = 1 << 18;

/// Rows of weights, as the file stores them. Its methods run on the current rayon pool.
#[derive(Clone, Copy)]
pub struct WeightMatrix<'a> {
    /// How they are stored.
    pub kind: WeightType,
    /// Weights in a row.
    pub columns: usize,
    /// Whole rows.
    pub bytes: &'a [u8],
}

impl<'a> WeightMatrix<'a> {
    /// Bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.kind.row_bytes(self.columns)
    }

    /// One row, as stored.
    pub fn row(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.row_bytes()..][..self.row_bytes()]
    }

    /// Pairs runs of `count` rows with their entries of `per_row`.
    fn tasks<T: Send>(self, count: usize, per_row: &mut [T]) -> impl ParallelIterator<Item = (Self, &mut [T])> {
        let parts = self.bytes.par_chunks(count * self.row_bytes()).map(move |bytes| Self { bytes, ..self });
        parts.zip(per_row.par_chunks_mut(count))
    }

    /// Calls `visit` with the index and the weights of each row, in units of 2^-24.
    pub fn for_each_row(&self, mut visit: impl FnMut(usize, &[i64])) {
        let (mut scratch, mut weights) = (Unpacked::new(self.columns), vec![0; self.columns]);
        for (index, row) in self.bytes.chunks_exact(self.row_bytes()).enumerate() {
            if let Some(format) = self.kind.float_format() {
                put_on_grid(format, row, &mut weights);
            } else {
                scratch.unpack(self.kind, row, false);
                scratch.decode(&mut weights);
            }
            visit(index, &weights);
        }
    }

    /// The weights of a row as they are, on the grid or not.
    pub fn values(&self, index: usize) -> Vec<f64> {
        let (row, kind, mut values) = (self.row(index), self.kind, vec![0.0; self.columns]);
        if let Some(format) = kind.float_format() {
            format.for_each(row, values.iter_mut(), |weight, value| *value = weight);
        } else if kind == WeightType::MXFP4 {
            let mut unpacked = Unpacked::new(self.columns);
            unpacked.unpack(kind, row, false);
            for ((values, codes), block) in
                values.chunks_mut(32).zip(unpacked.codes.chunks(32)).zip(row.chunks(kind.block().1))
            {
                let scale = float::power_of_two(minifloat_exponent(block));
                values.iter_mut().zip(codes).for_each(|(value, &code)| *value = (f64::from(code) - 128.0) * scale);
            }
        } else {
            Self { bytes: row, ..*self }.for_each_row(|_, weights| {
                let unit = float::power_of_two(-WEIGHT_EXPONENT);
                values.iter_mut().zip(weights).for_each(|(value, &weight)| *value = weight as f64 * unit);
            });
        }
        values
    }

    /// A bound on the distance from each row to its place on the grid.
    pub fn grid_error(self) -> f32 {
        if self.kind.is_on_grid() {
            return 0.0;
        }
        let tasks = self.bytes.par_chunks(TASK_BYTES.next_multiple_of(self.row_bytes()));
        let squares = tasks.map(|bytes| {
            let (part, mut most) = (Self { bytes, ..self }, 0.0_f64);
            part.for_each_row(|index, weights| most = most.max(squared_distance(&part.values(index), weights)));
            most
        });
        (squares.reduce(|| 0.0, f64::max).sqrt() as f32).next_up()
    }

    /// The exact product with an input that has codes if, and only if, the weights have.
    pub fn multiply(self, input: &GridInput, products: &mut [i64]) {
        let tasks = self.tasks(TASK_BYTES.div_ceil(self.row_bytes()), products);
        if let Some(format) = self.kind.float_format() {
            let input = FloatInput::new(&input.values);
            tasks.for_each(|(part, products)| input.multiply(format, part.bytes, products));
        } else {
            let input = product::Input::new(input);
            tasks.for_each(|(part, products)| input.multiply(part, products));
        }
    }

    /// The Euclidean norm of each row. It is infinite where an offset is too large for a fold, although its weights
    /// may cancel it.
    pub fn row_norms(self) -> Vec<f64> {
        let mut norms = vec![0.0; self.bytes.len() / self.row_bytes()];
        self.tasks(TASK_BYTES.div_ceil(self.row_bytes()), &mut norms).for_each(|(part, norms)| {
            let rows = part.bytes.chunks_exact(self.row_bytes()).zip(norms);
            if let Some(format) = self.kind.float_format() {
                let mut scratch = vec![0; self.columns];
                rows.for_each(|(row, norm)| *norm = float_norm(format, row, &mut scratch));
            } else {
                let mut scratch = Unpacked::new(self.columns);
                for (row, norm) in rows {
                    scratch.unpack(self.kind, row, false);
                    *norm = scratch.norm();
                }
            }
        });
        norms
    }

    /// Adds `rᵀW` to `total`, in the field.
    pub fn fold_into(self, fold: Fold, r: &[u64], total: &mut [u64]) {
        let count = r.len().div_ceil(rayon::current_num_threads());
        let parts = self.bytes.par_chunks(count * self.row_bytes()).zip(r.par_chunks(count));
        let parts = parts.map(|(bytes, r)| fold::sum_rows(Self { bytes, ..self }, fold, r));
        for part in parts.collect::<Vec<_>>() {
            for (total, part) in total.iter_mut().zip(part) {
                *total = field::reduce((*total + part).into());
            }
        }
    }
}

vectorised! {
    fn squared_distance(values: &[f64], weights: &[i64]) -> f64 {
        let moved = |value: f64, weight: i64| value - weight as f64 * float::power_of_two(-WEIGHT_EXPONENT);
        float::sum_of(values, weights, |value, weight| moved(value, weight) * moved(value, weight))
    }
}
