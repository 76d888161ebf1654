//! Holds a token's draw to the replayed logits.

use super::{Bounded, share};
use crate::math::float::{self, U, largest};
use crate::math::vectorised;
use crate::spec::{Draw, Step, TokenLogprobs};

/// The share of their bounds that a well-formed draw, and the log probabilities reported with it, use.
pub fn check_tail(mut logits: Bounded, step: &Step, draw: &Draw, reported: Option<&TokenLogprobs>) -> f64 {
    let of_logprobs = reported.map_or(0.0, |reported| share_of_logprobs(&logits, reported));
    step.adjustments(|token, adjust| {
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
    step.apply_grammar(&mut logits.values, f64::NEG_INFINITY);

    let of_total = draw.log_total.map_or(0.0, |committed| {
        let (total, error) = log_total(&logits);
        share((total - committed).abs(), error)
    });
    let of_candidates =
        share_of_best(logits, draw.candidates.iter().map(|candidate| (candidate.token, candidate.logit)));
    largest([of_logprobs, of_total, of_candidates].into_iter())
}

fn share_of_logprobs(logits: &Bounded, reported: &TokenLogprobs) -> f64 {
    let (total, total_error) = log_total(logits);
    let values: Vec<_> = logits.values.iter().map(|logit| logit - total).collect();
    let errors: Vec<_> =
        values.iter().zip(&logits.errors).map(|(value, error)| error + total_error + 2.0 * U * value.abs()).collect();
    let drawn = reported.drawn.id as usize;
    let of_drawn = share((values[drawn] - f64::from(reported.drawn.logprob)).abs(), errors[drawn]);
    let top = reported.top_logprobs.iter().map(|entry| (entry.id, entry.logprob));
    largest([of_drawn, share_of_best(Bounded { values, errors }, top)].into_iter())
}

/// Holds a list of the best tokens to the replay: each one's value, and every other token lying no higher than its last.
fn share_of_best(mut replayed: Bounded, best: impl Iterator<Item = (u32, f32)>) -> f64 {
    let mut lowest = f64::INFINITY;
    let of_listed = largest(best.map(|(token, committed)| {
        lowest = committed.into();
        let value = std::mem::replace(&mut replayed.values[token as usize], f64::NEG_INFINITY);
        share((value - lowest).abs(), replayed.errors[token as usize])
    }));
    largest([of_listed, share_above(&replayed, lowest)].into_iter())
}

vectorised! {
    /// The log-sum-exp, which moves by the mean of its terms' errors.
    fn log_total(logits: &Bounded) -> (f64, f64) {
        let best = float::highest(&logits.values);
        let mut weights = vec![0.0; logits.values.len()];
        for (weight, logit) in weights.iter_mut().zip(&logits.values) {
            *weight = float::exp(logit - best);
        }
        let total = float::sum_of(&weights, &weights, |weight, _| weight);
        (best + libm::log(total), float::dot(&weights, &logits.errors) / total + U)
    }
}

vectorised! {
    fn share_above(logits: &Bounded, ceiling: f64) -> f64 {
        largest(logits.values.iter().zip(&logits.errors).map(|(logit, &error)| share(logit - ceiling, error)))
    }
}
