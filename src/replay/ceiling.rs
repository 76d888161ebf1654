//! How large K and V can be. A cell takes the rows of earlier positions on trust, and its attention bound grows with
//! them, so without a ceiling two huge rows that cancel would excuse any output at every later position.

use super::{Cache, CacheType};
use crate::math::float::{self, U};
use crate::math::grid::WEIGHT_EXPONENT;
use crate::math::vectorised;
use crate::model::{Description, Matrix, Role};

/// The largest that each element of one head of a product can be.
fn of_product(model: &Description, layer: usize, role: Role, head: usize) -> Vec<f64> {
    let (shape, matrix) = (&model.shape, Matrix::new(layer, role));
    let (norms, projection, root) = (&model.info(matrix).norms, model.projection(matrix), (shape.width as f64).sqrt());
    // A normed vector has a mean square below 1. Rounding it to codes in blocks of n adds at most √n/254 of its norm,
    // and a subnormal scale 127 · 2^-25 to each element.
    let growth = if projection.row_scales.is_empty() { 1.125 } else { 1.0625 + root / 254.0 };
    let weight = largest_weight(&model.norms[2 * layer]);
    let input = root * (growth * weight + 64.0 * U);
    let of_row = |row: usize| {
        let in_codes = |&scale: &f32| f64::from(scale.abs()) * float::power_of_two(WEIGHT_EXPONENT);
        let norm = norms.value(norms.codes[row]) * projection.row_scales.get(row).map_or(1.0, in_codes);
        let bias = projection.bias.get(row).map_or(0.0, |&bias| f64::from(bias.abs()));
        (norm + f64::from(projection.grid_error)) * input + 1.125 * bias
    };
    (head * shape.head_size..(head + 1) * shape.head_size).map(of_row).collect()
}

fn of_keys(model: &Description, layer: usize, head: usize) -> Vec<f64> {
    let (features, root) = (&model.features, (model.shape.head_size as f64).sqrt());
    let mut limits = match &features.layers[layer].head_norms[1][..] {
        [] => of_product(model, layer, Role::K, head),
        norm => norm.iter().map(|&weight| 1.125 * root * f64::from(weight.abs())).collect(),
    };
    if let Some(rope) = features.rope_of(layer) {
        let pairs = model.rope_factors.len();
        for [first, second] in (0..pairs).map(|index| features.pairing.pair(index, pairs)) {
            limits[first] = libm::hypot(limits[first], limits[second]) * f64::from(rope.magnitude);
            limits[second] = limits[first];
        }
    }
    limits
}

/// Whether the model's weights can give every element of a stream's rows.
pub fn is_below_ceiling(model: &Description, cache: Cache, layer: usize, head: usize, rows: &[u16]) -> bool {
    let (size, (key_words, words)) = (model.shape.head_size, cache.row_words(model.shape.head_size));
    let keys = (cache.keys, 0, of_keys(model, layer, head));
    let values = (cache.values, key_words, of_product(model, layer, Role::V, head));
    let highest = highest_words(rows, words);
    [keys, values].into_iter().all(|(kind, start, mut limits)| {
        if kind.has_codes() {
            // A rotation or a block's scale can pass the size of one element on to another.
            let whole = float::dot(&limits, &limits).sqrt() + 64.0 * U;
            limits.fill(whole);
        }
        let rows = if kind.words(size) == size { &highest } else { rows };
        let rows = &rows[start.min(rows.len())..];
        peaks(kind, rows, words, size).into_iter().zip(limits).all(|(peak, limit)| peak <= limit + U)
    })
}

vectorised! {
    fn largest_weight(weights: &[f32]) -> f64 {
        float::largest(weights.iter().map(|&weight| weight.into()))
    }
}

vectorised! {
    /// A row with the largest magnitude in each column of 16-bit floats. Those order as their bits do, with NaN above
    /// infinity.
    fn highest_words(rows: &[u16], words: usize) -> Vec<u16> {
        // Rows are short for a vector loop, so several count as one at first.
        let [mut several, mut highest] = [8, 1].map(|count| vec![0; count * words]);
        raise(&mut several, rows);
        raise(&mut highest, &several);
        highest
    }
}

#[inline(always)]
fn raise(highest: &mut [u16], rows: &[u16]) {
    for row in rows.chunks(highest.len()) {
        highest.iter_mut().zip(row).for_each(|(peak, bits)| *peak = (*peak).max(bits & 0x7fff));
    }
}

vectorised! {
    /// The largest magnitude in each column of rows that start `stride` words apart, or NaN.
    fn peaks(kind: CacheType, rows: &[u16], stride: usize, size: usize) -> Vec<f64> {
        let mut peaks = vec![0.0; size];
        let mut values = vec![0.0; size];
        for row in rows.chunks(stride) {
            kind.widen(row, &mut values);
            peaks.iter_mut().zip(&values).for_each(|(peak, &value)| *peak = float::largest([*peak, value].into_iter()));
        }
        peaks
    }
}
