//! Replays attention from the committed K and V rows, with a bound on the engine's output.

use super::cache::hadamard;
use super::profile::sum_error;
use super::{Bounded, Cache, CacheType, bridge};
use crate::math::float::{self, U};
use crate::math::tile::{self, Tile, Vectors};
use crate::math::vectorised;

/// The unit roundoff of `f16`.
const H: f64 = 1.0 / 2048.0;

/// How a layer attends.
#[derive(Clone, Copy)]
pub struct Scoring {
    /// Of a head.
    pub size: usize,
    pub scale: f64,
    pub cap: Option<f64>,
    pub cache: Cache,
    /// Whether the kernel holds Q and its sums in `f16`.
    pub in_halves: bool,
}

/// The output of the query heads that read some rows of one KV head.
pub fn attend(scoring: Scoring, queries: &Bounded, rows: &[u16]) -> Bounded {
    let mut output = Bounded::zeros(queries.values.len());
    let mut weights = weigh(scoring, &queries.values, &queries.errors, rows);
    mix(&mut weights, rows, &mut output.values, &mut output.errors);
    if scoring.in_halves {
        add_half_sum_errors(&weights, rows, &output.values, &mut output.errors);
    }
    output
}

/// For each query head and position, its softmax weight, and that weight's error.
struct Weights {
    size: usize,
    cache: Cache,
    positions: usize,
    heads: Vec<Bounded>,
}

/// Calls `visit` with each tile of the elements that start `stride` words apart, rotated back, and its first position.
#[inline(always)]
fn for_each_tile(
    kind: CacheType,
    rows: &[u16],
    [stride, size, rotation]: [usize; 3],
    mut visit: impl FnMut(usize, &Tile),
) {
    let mut tile = Tile::new(size);
    for (index, rows) in rows.chunks(tile::ROWS * stride).enumerate() {
        if kind == CacheType::F16 && size.is_multiple_of(tile::LANES) {
            tile.set_halves(rows, stride);
        } else {
            set_rows(kind, rows, [stride, size, rotation], &mut tile);
        }
        visit(index * tile::ROWS, &tile);
    }
}

vectorised! {
    fn set_rows(kind: CacheType, rows: &[u16], lengths: [usize; 3], tile: &mut Tile) {
        let [stride, size, rotation] = lengths;
        let mut values = vec![0.0; size];
        for (index, row) in rows.chunks(stride).enumerate() {
            kind.widen(row, &mut values);
            hadamard(&mut values, rotation);
            tile.set(index, &values);
        }
    }
}

vectorised! {
    fn weigh(scoring: Scoring, queries: &[f64], query_errors: &[f64], rows: &[u16]) -> Weights {
        let Scoring { size, scale, cap, cache, in_halves } = scoring;
        let (words, is_rounded) = (cache.row_words(size).1, cache.keys > CacheType::F16);
        let positions = rows.len() / words;
        // An element of Q is rounded to half, and again once it is scaled. Either result may be subnormal.
        let as_halves = queries.iter().zip(query_errors).map(|(query, error)| error + 2.0 * H * query.abs() + U / scale);
        let own_errors = Vectors::new(&if in_halves { as_halves.collect() } else { query_errors.to_vec() }, size);
        let own_values = Vectors::new(queries, size);

        let mut heads: Vec<_> = queries.chunks(size).map(|_| Bounded::zeros(positions)).collect();
        let mut key_norms = vec![0.0; positions];
        for_each_tile(cache.keys, rows, [words, size, 1], #[inline(always)] |first, keys| {
            keys.squares(&mut key_norms[first..]);
            for ((head, query), errors) in heads.iter_mut().zip(own_values.iter()).zip(own_errors.iter()) {
                keys.sum_along(query, &mut head.values[first..], |q, k| q * k);
                if in_halves {
                    keys.sum_along(errors, &mut head.errors[first..], |error, k| (error * k) * (error * k));
                } else if is_rounded {
                    // A rounded Q is exact but for its few near-ties, each of which counts in full.
                    keys.sum_along(errors, &mut head.errors[first..], |error, k| error * k.abs());
                }
            }
        });
        key_norms.iter_mut().for_each(|norm| *norm = norm.sqrt());

        for ((head, query), query_errors) in heads.iter_mut().zip(queries.chunks(size)).zip(query_errors.chunks(size)) {
            if in_halves {
                // Twice the root of the squares is the worst case of four terms, and six deviations of many.
                head.errors.iter_mut().for_each(|error| *error = 2.0 * error.sqrt());
            }
            // Q's elements err independently, so their errors add in squares: to at most the largest times ‖k‖.
            let of_query = if in_halves || is_rounded { 0.0 } else { float::largest(query_errors.iter().copied()) };
            let per_key_norm = of_query + sum_error(size) * float::dot(query, query).sqrt();
            // The scale is a half too, which stretches all scores alike.
            let stretch = if in_halves { H } else { 0.0 };
            let best = float::highest(&head.values);
            for ((score, error), key_norm) in head.iter_mut().zip(&key_norms) {
                *error = (*error + per_key_norm * key_norm + stretch * (best - *score)) * scale;
                *score *= scale;
            }
            if let Some(cap) = cap {
                bridge::soft_cap(head, cap);
            }
            let best = cap.map_or(best * scale, |cap| cap * float::tanh(best * scale / cap));
            if is_rounded {
                // A near-tie can move a score too far for a slope to cover.
                head.errors.iter_mut().for_each(|error| *error = float::exp(*error) - 1.0);
            }
            for (score, error) in head.iter_mut() {
                *error += 8.0 * U;
                *score = float::exp(*score - best);
            }
            let normaliser = 1.0 / float::sum_of(&head.values, &head.values, |weight, _| weight);
            for (weight, error) in head.iter_mut() {
                *weight *= normaliser;
                *error *= *weight;
            }
        }
        Weights { size, cache, positions, heads }
    }
}

/// Calls `visit` with each tile of V, and its first position.
#[inline(always)]
fn for_each_value_tile(&Weights { size, cache, .. }: &Weights, rows: &[u16], visit: impl FnMut(usize, &Tile)) {
    let ((key_words, words), [_, rotation]) = (cache.row_words(size), cache.rotations(size));
    for_each_tile(cache.values, &rows[key_words..], [words, size, rotation], visit);
}

/// Takes two numbers for each element of the output through all positions. `step` gets the query head's index, its
/// weight and that weight's error, the element of V, and the two.
#[inline(always)]
fn fold_terms(
    weights: &Weights,
    rows: &[u16],
    states: [&mut [f64]; 2],
    step: impl Fn(usize, (f64, f64), f64, [f64; 2]) -> [f64; 2],
) {
    let [mut firsts, mut seconds] = states.each_ref().map(|state| Vectors::new(state, weights.size));
    for_each_value_tile(
        weights,
        rows,
        #[inline(always)]
        |start, values| {
            let heads = weights.heads.iter().zip(firsts.iter_mut()).zip(seconds.iter_mut());
            for (index, ((head, firsts), seconds)) in heads.enumerate() {
                let per_row = [&head.values[start..], &head.errors[start..]];
                values.fold_down(per_row, [firsts, seconds], |weight, v, state| step(index, weight, v, state));
            }
        },
    );
    firsts.copy_to(states[0]);
    seconds.copy_to(states[1]);
}

vectorised! {
    fn mix(weights: &mut Weights, rows: &[u16], values: &mut [f64], errors: &mut [f64]) {
        let (size, mut of_normalisers) = (weights.size, Vec::new());
        // Sums over positions get their worst case: repeated or tiny terms all round the same way.
        let summing = (weights.positions + 8) as f64 * U;
        for head in &mut weights.heads {
            // The weights' errors move the normaliser too.
            of_normalisers.push(float::sum_of(&head.errors, &head.errors, |error, _| error));
            head.iter_mut().for_each(|(weight, error)| *error += *weight * summing);
        }
        fold_terms(weights, rows, [values, errors], |_, (weight, weight_error), v, [value, error]| {
            [value + weight * v, error + weight_error * v.abs()]
        });
        // The engine adds up rotated rows and rotates the result back, which spreads its own errors over the head.
        if let rotation @ 2.. = weights.cache.rotations(size)[1] {
            let relative = (2.0 * summing + sum_error(rotation)) / (rotation as f64).sqrt();
            let mut squares = vec![0.0; weights.positions];
            for_each_value_tile(weights, rows, #[inline(always)] |first, values| values.squares(&mut squares[first..]));
            for (head, errors) in weights.heads.iter().zip(errors.chunks_mut(size)) {
                let spread = relative * float::sum_of(&head.values, &squares, |weight, square| weight * square.sqrt());
                errors.iter_mut().for_each(|error| *error += spread);
            }
        }
        for ((relative, values), errors) in of_normalisers.iter().zip(values.chunks(size)).zip(errors.chunks_mut(size)) {
            for (value, error) in values.iter().zip(errors) {
                *error += relative * value.abs();
            }
        }
    }
}

vectorised! {
    /// What is lost where weights and the running sum of V are halves. Other requests' rows can lie between any two
    /// of the cache's, so every position may be a rounding of its own, which loses at most that position's term.
    fn add_half_sum_errors(weights: &Weights, rows: &[u16], values: &[f64], errors: &mut [f64]) {
        let mut partial = vec![0.0; values.len()];
        fold_terms(weights, rows, [&mut partial, errors], |_, (weight, _), v, [sum, error]| [sum + weight * v.abs(), error]);
        // Each weight is rounded, and the sum is rescaled whenever a higher score comes, with errors like a random walk.
        let rescaling = sum_error(weights.positions) / U * H;
        for ((partial, value), error) in partial.iter_mut().zip(values).zip(&mut *errors) {
            *error += H * *partial;
            // No partial sum exceeds that of the terms of one sign.
            *partial = 0.5 * (*partial + value.abs());
            *error += rescaling * *partial;
        }
        // The kernel's largest weight is 1/8, and a subnormal half is good to 2^-25.
        let underflows: Vec<_> = weights.heads.iter().map(|head| 4.0 * U * float::largest(head.values.iter().copied())).collect();
        fold_terms(weights, rows, [&mut partial, errors], |head, (weight, _), v, [partial, error]| {
            [partial, error - float::larger(-weight * v.abs(), -(H * partial + underflows[head] * (1.0 + v.abs())))]
        });
    }
}
