//! Replays attention from the committed K and V rows, with a bound on the engine's output.

use super::Bounded;
use super::profile::sum_error;
use crate::math::float::{self, U};
use crate::math::vectorised;
use crate::model::Shape;
use std::ops::Range;

/// The opened KV heads of one layer.
#[derive(Clone, Default)]
pub struct KvContext {
    /// Which they are.
    pub heads: Range<usize>,
    /// For each, its rows from position 0 on: K, then V, as `f16` bits.
    pub rows: Vec<Vec<u16>>,
}

/// The output at `position` of all query heads that read the opened KV heads, given Q after RoPE.
pub fn attend(shape: &Shape, queries: &Bounded, context: &KvContext, position: usize) -> Bounded {
    let (size, group) = (shape.head_size, shape.heads / shape.kv_heads * shape.head_size);
    let mut output = Bounded::zeros(context.heads.len() * group);
    let outputs = output.values.chunks_mut(group).zip(output.errors.chunks_mut(group));
    for ((head, rows), (values, errors)) in context.heads.clone().zip(&context.rows).zip(outputs) {
        let (own, rows) = (head * group..(head + 1) * group, &rows[..(position + 1) * 2 * size]);
        let weights = weigh(&queries.values[own.clone()], &queries.errors[own], rows, size);
        mix(&weights, rows, values, errors);
    }
    output
}

/// For each query head and position, its softmax weight, and that weight's error.
struct Weights {
    size: usize,
    heads: Vec<Bounded>,
}

#[inline(always)]
fn widen(bits: &[u16], values: &mut [f64]) {
    for (value, &bits) in values.iter_mut().zip(bits) {
        *value = float::widen_f16(bits);
    }
}

vectorised! {
    fn weigh(queries: &[f64], query_errors: &[f64], rows: &[u16], size: usize) -> Weights {
        let positions = rows.len() / (2 * size);
        let mut heads: Vec<_> = queries.chunks(size).map(|_| Bounded::zeros(positions)).collect();
        let (mut key, mut key_norms) = (vec![0.0; size], vec![0.0; positions]);
        for (position, row) in rows.chunks_exact(2 * size).enumerate() {
            widen(&row[..size], &mut key);
            key_norms[position] = float::dot(&key, &key).sqrt();
            for (head, query) in heads.iter_mut().zip(queries.chunks_exact(size)) {
                head.values[position] = float::dot(query, &key);
            }
        }

        let scale = 1.0 / (size as f64).sqrt();
        for ((head, query), query_errors) in heads.iter_mut().zip(queries.chunks(size)).zip(query_errors.chunks(size)) {
            // Q's elements err independently, so their errors add in squares: to at most the largest times ‖k‖.
            let of_query = float::largest(query_errors.iter().copied());
            let per_key_norm = scale * (of_query + sum_error(size) * float::dot(query, query).sqrt());
            let best = head.values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            for score in &mut head.values {
                *score = float::exp((*score - best) * scale);
            }
            let normaliser = 1.0 / float::sum_of(&head.values, &head.values, |weight, _| weight);
            for ((weight, error), key_norm) in head.values.iter_mut().zip(&mut head.errors).zip(&key_norms) {
                *weight *= normaliser;
                *error = *weight * (per_key_norm * key_norm + 8.0 * U);
            }
        }
        Weights { size, heads }
    }
}

vectorised! {
    fn mix(weights: &Weights, rows: &[u16], values: &mut [f64], errors: &mut [f64]) {
        let size = weights.size;
        // Sums over positions get their worst case: repeated or tiny terms all round the same way.
        let summing = (rows.len() / (2 * size) + 8) as f64 * U;
        let mut row_values = vec![0.0; size];
        for (position, row) in rows.chunks_exact(2 * size).enumerate() {
            widen(&row[size..], &mut row_values);
            for ((head, values), errors) in weights.heads.iter().zip(values.chunks_exact_mut(size)).zip(errors.chunks_exact_mut(size)) {
                let weight = head.values[position];
                let weight_error = head.errors[position] + weight * summing;
                for ((value, error), v) in values.iter_mut().zip(errors).zip(&row_values) {
                    *value += weight * v;
                    *error += weight_error * v.abs();
                }
            }
        }
        // The weights' errors move the normaliser too.
        for ((head, values), errors) in weights.heads.iter().zip(values.chunks(size)).zip(errors.chunks_mut(size)) {
            let relative = float::sum_of(&head.errors, &head.errors, |error, _| error);
            for (value, error) in values.iter().zip(errors) {
                *error += relative * value.abs();
            }
        }
    }
}
