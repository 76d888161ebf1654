//! How large K and V can be. A cell takes the rows of earlier positions on trust, and its attention bound grows with
//! them, so without a ceiling two huge rows that cancel would excuse any output at every later position.

use crate::math::float::{self, U};
use crate::math::vectorised;
use crate::model::{Description, Matrix, Role};

/// Whether the model's weights can give every element of a stream's rows.
pub fn is_below_ceiling(model: &Description, layer: usize, head: usize, rows: &[u16]) -> bool {
    let size = model.shape.head_size;
    // A normed vector has a mean square below 1. Rounding it to codes adds at most √256/254 of its norm, and a
    // subnormal scale 127 · 2^-25 to each element.
    let weight = float::largest(model.norms[2 * layer].iter().map(|&weight| weight.into()));
    let input = (model.shape.width as f64).sqrt() * (1.125 * weight + 64.0 * U);
    let norm = |role, row: usize| {
        let norms = &model.matrices[Matrix { layer, role }.index()].norms;
        norms.value(norms.codes[head * size + row])
    };
    // RoPE mixes neighbours.
    let of_keys = (0..size).map(|row| libm::hypot(norm(Role::K, row), norm(Role::K, row ^ 1)));
    let norms = of_keys.chain((0..size).map(|row| norm(Role::V, row)));
    peaks(rows, 2 * size).into_iter().zip(norms).all(|(peak, norm)| float::widen_f16(peak) <= norm * input + U)
}

vectorised! {
    /// The largest magnitude in each column. Magnitudes order as their bits do, with NaN above infinity.
    fn peaks(rows: &[u16], columns: usize) -> Vec<u16> {
        let mut peaks = vec![0; columns];
        for row in rows.chunks_exact(columns) {
            for (peak, bits) in peaks.iter_mut().zip(row) {
                *peak = (*peak).max(bits & 0x7fff);
            }
        }
        peaks
    }
}
