//! The exact products of one site, and the real numbers that they stand for.

use super::{Bounded, Stack};
use crate::math::float::{self, U};
use crate::math::grid::{GridInput, WEIGHT_EXPONENT};
use crate::math::vectorised;
use crate::model::{Description, Matrix, Role};
use std::ops::Range;

/// One matrix's products, and what their input makes of them.
struct Part {
    matrix: Matrix,
    place: Range<usize>,
    /// The step of the input's grid.
    unit: f64,
    /// The input's norm.
    norm: f64,
    /// The error of a product whose row has the norm 1.
    per_norm: f64,
}

/// Products that become real numbers only as they are read, since those take twice the room.
pub struct Products<'a> {
    model: &'a Description,
    /// Keeps its length from site to site.
    exact: Vec<i64>,
    parts: Vec<Part>,
}

impl<'a> Products<'a> {
    /// None yet.
    pub fn new(model: &'a Description) -> Self {
        Self { model, exact: Vec::new(), parts: Vec::new() }
    }

    /// Starts on another site.
    pub fn clear(&mut self) {
        self.parts.clear();
    }

    /// The place for a stack's products with an input. `relative` is the error of the engine's sums, relative to ‖w‖·‖x‖.
    pub fn push(&mut self, stack: &Stack, input: &GridInput, relative: f64) -> &mut [i64] {
        let start = self.parts.last().map_or(0, |part| part.place.end);
        let (mut place, per_norm) = (start..start, relative * input.norm + input.error);
        for &matrix in &stack.matrices {
            place = place.end..place.end + self.model.shape.size_of(matrix.role).0;
            self.parts.push(Part { matrix, place: place.clone(), unit: input.unit, norm: input.norm, per_norm });
        }
        self.exact.resize(place.end.max(self.exact.len()), 0);
        &mut self.exact[start..place.end]
    }

    fn parts_of(&self, role: Role) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(move |part| part.matrix.role == role)
    }

    /// Sets `output` to some rows of the matrices in a role, which follow each other expert after expert.
    pub fn read(&self, role: Role, rows: Range<usize>, output: &mut Bounded) {
        output.values.clear();
        output.errors.clear();
        for (slot, part) in self.parts_of(role).enumerate() {
            let start = slot * part.place.len();
            let (first, last) = (rows.start.max(start), rows.end.min(start + part.place.len()));
            if first < last {
                let exact = &self.exact[part.place.clone()][first - start..last - start];
                append_scaled(self.model, part, first - start, exact, output);
            }
        }
    }

    /// All rows of the matrices in a role.
    pub fn all(&self, role: Role) -> Bounded {
        let mut output = Bounded::zeros(0);
        self.read(role, 0..usize::MAX, &mut output);
        output
    }
}

vectorised! {
    /// Appends a matrix's products from row `first` on as real numbers, with their bias.
    fn append_scaled(model: &Description, part: &Part, first: usize, exact: &[i64], output: &mut Bounded) {
        let (norms, projection) = (&model.info(part.matrix).norms, model.projection(part.matrix));
        let (start, Bounded { values, errors }) = (output.values.len(), output);
        let (reals, &Part { unit, norm, per_norm, .. }) = (exact.iter().map(|&product| float::from_int(product)), part);
        if projection.row_scales.is_empty() {
            let (unit, of_grid) = (float::power_of_two(-WEIGHT_EXPONENT) * unit, f64::from(projection.grid_error) * norm);
            let codes = &norms.codes[part.matrix.expert * part.place.len() + first..][..exact.len()];
            float::append(values, reals.map(|product| product * unit));
            float::append(errors, codes.iter().map(|&code| norms.value(code) * per_norm + of_grid));
        } else {
            let scales = &projection.row_scales[first..];
            float::append(values, reals.zip(scales).map(|(product, &scale)| product * unit * f64::from(scale)));
            // Integer sums are exact, so all that errs is their conversion and the two scales.
            float::append(errors, values[start..].iter().map(|value| 8.0 * U * value.abs()));
        }
        let bias = projection.bias.get(first..).unwrap_or_default();
        for ((value, error), &bias) in values[start..].iter_mut().zip(&mut errors[start..]).zip(bias) {
            *value += f64::from(bias);
            *error += 2.0 * U * value.abs();
        }
    }
}
