//! The routing of a mixture of experts. Which experts ran is a rounding like any other: the engine records its choice,
//! and the replay holds that to the router's logits.

use super::{Bounded, share};
use crate::math::float::{self, U, largest};

/// The experts of one position in one layer.
pub struct Routing {
    /// In the engine's order.
    pub experts: Vec<usize>,
    /// What each one's output is multiplied by.
    pub weights: Bounded,
    /// The share of its bound by which an expert that was left out beats one that was chosen.
    pub share: f64,
}

impl Routing {
    /// Reads a record of `u32` choices.
    pub fn new(logits: &Bounded, record: &[u8]) -> Self {
        let count = logits.values.len();
        let named = Vec::from_iter(record.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize));
        let is_known = named.iter().all(|&expert| expert < count);
        let is_distinct = (1..named.len()).all(|slot| !named[..slot].contains(&named[slot]));
        let experts = Vec::from_iter(named.iter().map(|&expert| expert.min(count - 1)));

        // The engine compares probabilities, which tie where they underflow.
        let best = float::highest(&logits.values);
        let odds = |expert: usize| {
            let gap = best - logits.values[expert];
            (float::exp(-gap), float::exp(-gap) * (logits.errors[expert] + 2.0 * U * gap + 8.0 * U))
        };
        let chosen = Vec::from_iter(experts.iter().map(|&expert| odds(expert)));
        let left_out = (0..count).filter(|expert| !experts.contains(expert)).map(odds);
        let of_choice = largest(left_out.flat_map(|(other, other_error)| {
            chosen.iter().map(move |&(own, own_error)| share(other - own, other_error + own_error))
        }));

        let (total, total_error) = chosen.iter().fold((0.0, 0.0), |sums, odds| (sums.0 + odds.0, sums.1 + odds.1));
        let relative = total_error / total + 2.0 * U * (chosen.len() + 1) as f64;
        let (values, errors) =
            chosen.iter().map(|(own, error)| (own / total, (error + own * relative) / total)).unzip();
        let share = if is_known && is_distinct { of_choice } else { f64::NAN };
        Self { experts, weights: Bounded { values, errors }, share }
    }
}
