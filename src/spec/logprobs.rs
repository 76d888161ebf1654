//! The log probabilities that a reply reports. As in llama-server they are the model's own, over the whole vocabulary
//! and before any bias, penalty or grammar.

use super::Tokenizer;
use super::logits::{best_of, log_total};
use borsh::BorshSerialize;
use serde::{Deserialize, Serialize};

/// One token's log probability.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, BorshSerialize)]
#[serde(deny_unknown_fields)]
pub struct Logprob {
    /// The token.
    pub id: u32,
    /// As much of `bytes` as is UTF-8.
    pub token: String,
    /// What it adds to a reply.
    pub bytes: Vec<u8>,
    /// Its log probability.
    pub logprob: f32,
}

/// What is reported for one generated token.
#[derive(Clone, Debug, PartialEq, Serialize, BorshSerialize)]
pub struct TokenLogprobs {
    /// The token that was drawn.
    #[serde(flatten)]
    pub drawn: Logprob,
    /// The most likely tokens, in order.
    pub top_logprobs: Vec<Logprob>,
}

impl Logprob {
    fn new(id: u32, logprob: f32, tokenizer: &Tokenizer) -> Self {
        let mut bytes = Vec::new();
        tokenizer.append_piece(id, false, &mut bytes);
        Self { id, token: bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()).into(), bytes, logprob }
    }
}

impl TokenLogprobs {
    /// From the engine's logits, which are finite.
    pub fn new(logits: &[f32], drawn: u32, count: usize, tokenizer: &Tokenizer) -> Self {
        let best = best_of(logits, count.max(1));
        let total = log_total(logits, best[0].logit);
        let entry = |id: u32| Logprob::new(id, (f64::from(logits[id as usize]) - total) as f32, tokenizer);
        Self {
            drawn: entry(drawn),
            top_logprobs: best.iter().take(count).map(|candidate| entry(candidate.token)).collect(),
        }
    }

    /// Whether it has the form that [`Self::new`] gives. Only a tail can tell whether its numbers are true.
    pub fn is_well_formed(&self, drawn: u32, count: usize, tokenizer: &Tokenizer) -> bool {
        let is_spelled_right = |entry: &Logprob| {
            (entry.id as usize) < tokenizer.size()
                && entry.logprob.is_finite()
                && entry.logprob <= 0.0
                && *entry == Logprob::new(entry.id, entry.logprob, tokenizer)
        };
        let top = &self.top_logprobs;
        self.drawn.id == drawn
            && top.len() == count.min(tokenizer.size())
            && top.iter().chain([&self.drawn]).all(is_spelled_right)
            && top.is_sorted_by(|a, b| a.logprob >= b.logprob)
            && top.iter().enumerate().all(|(index, entry)| top[..index].iter().all(|earlier| earlier.id != entry.id))
            && top.iter().all(|entry| entry.id != drawn || *entry == self.drawn)
    }
}
