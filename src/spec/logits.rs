//! The passes over a whole vocabulary of logits.

use crate::math::{float, vectorised};
use borsh::{BorshDeserialize, BorshSerialize};
use std::cmp::Ordering;

/// A token and its logit.
#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Candidate {
    /// The token.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

impl Candidate {
    /// Higher logits first, and ties by token.
    pub(super) fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }
}

vectorised! {
    pub fn all_finite(logits: &[f32]) -> bool {
        logits.iter().fold(0, |most, logit| most.max(logit.abs().to_bits())) < f32::INFINITY.to_bits()
    }
}

vectorised! {
    /// The log-sum-exp of all logits, given the largest.
    pub fn log_total(logits: &[f32], best: f32) -> f64 {
        let best = f64::from(best);
        let (mut weights, mut total) = ([0.0; 1024], 0.0);
        for logits in logits.chunks(weights.len()) {
            for (weight, &logit) in weights.iter_mut().zip(logits) {
                *weight = float::exp(f64::from(logit) - best);
            }
            total += float::sum_of(&weights[..logits.len()], logits, |weight, _| weight);
        }
        best + libm::log(total)
    }
}

vectorised! {
    /// The best `count` tokens in order. Most runs of logits are passed over with one comparison each.
    pub fn best_of(logits: &[f32], count: usize) -> Vec<Candidate> {
        let (mut kept, mut floor) = (Vec::<Candidate>::with_capacity(2 * count + 64), f32::NEG_INFINITY);
        for (run, logits) in logits.chunks(64).enumerate() {
            if logits.iter().fold(false, |any, &logit| any | (logit > floor)) {
                let above = (64 * run as u32..).zip(logits).filter(|&(_, &logit)| logit > floor);
                // Adding zero turns −0 into 0, so that the two tie.
                kept.extend(above.map(|(token, logit)| Candidate { token, logit: logit + 0.0 }));
                if kept.len() >= 2 * count {
                    floor = kept.select_nth_unstable_by(count - 1, Candidate::order).1.logit;
                    kept.truncate(count);
                }
            }
        }
        kept.sort_unstable_by(Candidate::order);
        kept.truncate(count);
        kept
    }
}
