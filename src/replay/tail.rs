//! Holds a token's draw to the replayed logits.

use super::{Bounded, share};
use crate::math::float::{self, U, largest};
use crate::math::vectorised;
use crate::spec::{Draw, Sampler};

/// The share of its bounds that a well-formed draw uses: in each candidate's logit, in every token that it leaves
/// out lying no higher than its last candidate, and in its total. `history` is what came before the token.
pub fn check_tail(mut logits: Bounded, draw: &Draw, sampler: &Sampler, history: &[u32]) -> f64 {
    sampler.adjustments(history, |token, adjust| {
        let (value, error) = (logits.values[token], logits.errors[token]);
        let adjusted = adjust(value);
        logits.values[token] = adjusted;
        logits.errors[token] = match adjusted == f64::NEG_INFINITY {
            true => 0.0,
            false => {
                (adjust(value + error) - adjusted).max(adjusted - adjust(value - error)) + 2.0 * U * adjusted.abs()
            }
        };
    });

    let of_total = share_of_total(&logits, draw.log_total);
    let of_candidates = largest(draw.candidates.iter().map(|candidate| {
        let replayed = std::mem::replace(&mut logits.values[candidate.token as usize], f64::NEG_INFINITY);
        share((replayed - f64::from(candidate.logit)).abs(), logits.errors[candidate.token as usize])
    }));
    let lowest = draw.candidates.last().map_or(f64::NAN, |last| last.logit.into());
    largest([of_total, of_candidates, share_above(&logits, lowest)].into_iter())
}

vectorised! {
    fn share_of_total(logits: &Bounded, log_total: f64) -> f64 {
        let mut probabilities = vec![0.0; logits.values.len()];
        for (probability, logit) in probabilities.iter_mut().zip(&logits.values) {
            *probability = float::exp(logit - log_total);
        }
        // A log-sum-exp moves by the mean of its terms' errors.
        let total = float::sum_of(&probabilities, &probabilities, |probability, _| probability);
        share(libm::log(total).abs(), float::dot(&probabilities, &logits.errors) / total + U)
    }
}

vectorised! {
    fn share_above(logits: &Bounded, ceiling: f64) -> f64 {
        largest(logits.values.iter().zip(&logits.errors).map(|(logit, &error)| share(logit - ceiling, error)))
    }
}
