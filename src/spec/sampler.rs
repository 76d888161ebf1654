//! llama.cpp's default sampler chain, with draws that the client's seed fixes.

use super::grammar::Grammar;
use super::logits::{all_finite, best_of, log_total};
use super::{Candidate, DecodeSpec, Job};
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::math::float;
use crate::model::Description;
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use llguidance::toktrie::SimpleVob;
use std::collections::BTreeMap;

/// What one token was drawn from: enough to replay the draw without the rest of the vocabulary. Its logits are those
/// after bias, penalties and grammar.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Draw {
    /// The log-sum-exp of all logits, where top-p needs it: without top-k.
    pub log_total: Option<f64>,
    /// The best tokens, in order.
    pub candidates: Vec<Candidate>,
}

impl Draw {
    /// The size of an encoded draw that holds a whole vocabulary.
    pub fn largest(tokens: usize) -> usize {
        13 + 8 * tokens
    }
}

/// Draws the tokens of one choice.
#[derive(Clone)]
pub struct Sampler {
    spec: DecodeSpec,
    tokens: usize,
    /// −∞ for a token that is never drawn.
    bias: BTreeMap<u32, f64>,
    seed: Digest,
    choice: u32,
    grammar: Option<Grammar>,
    /// The prompt, then the reply so far.
    history: Vec<u32>,
    drawn: u32,
}

/// A sampler at one token of its reply.
pub struct Step<'a> {
    sampler: &'a Sampler,
    /// What the grammar allows.
    mask: Option<SimpleVob>,
    /// How many tokens can be drawn.
    allowed: usize,
}

impl Sampler {
    /// The sampler for one choice of a job.
    pub fn new(job: &Job, model: &Description, choice: u32) -> Self {
        let (spec, vocabulary) = (job.decode.clone(), &model.vocabulary);
        let mut bias: BTreeMap<_, _> =
            spec.logit_bias.iter().map(|(&id, bias)| (id, bias.map_or(f64::NEG_INFINITY, f64::from))).collect();
        let banned = vocabulary.suppressed.iter().chain(vocabulary.ending.iter().filter(|_| spec.ignore_eos));
        bias.extend(banned.map(|&id| (id, f64::NEG_INFINITY)));
        let seed = spec.seed.map_or(job.nonce, |seed| Domain::SEED.hash(&seed.to_le_bytes()));
        Self {
            spec,
            tokens: model.shape.tokens,
            bias,
            seed,
            choice,
            grammar: job.grammar.clone(),
            history: job.prompt.clone(),
            drawn: 0,
        }
    }

    /// How many tokens the reply has so far.
    pub fn drawn(&self) -> usize {
        self.drawn as usize
    }

    /// Prepares for the next token.
    pub fn step(&mut self) -> Result<Step<'_>> {
        let mask = self.grammar.as_mut().map(Grammar::mask).transpose()?;
        let fits = |token: u32| mask.as_ref().is_none_or(|mask| mask.is_allowed(token));
        let banned = self.bias.iter().filter(|&(&token, bias)| bias.is_infinite() && fits(token)).count();
        let allowed = mask.as_ref().map_or(self.tokens, SimpleVob::num_set) - banned;
        require!(allowed > 0, "`logit_bias` bans every token that could come next");
        Ok(Step { sampler: self, mask, allowed })
    }

    /// Takes the token that was drawn.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.history.push(token);
        self.drawn += 1;
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.advance(token))
    }
}

/// The longest start of a list whose items each begin before a share of the mass is `reached`. It is never empty.
fn keep_until(items: &mut Vec<(Candidate, f64)>, reached: impl Fn(f64) -> bool) {
    let mut mass = 0.0;
    let last = items.iter().position(|(_, weight)| {
        mass += weight;
        reached(mass)
    });
    items.truncate(last.map_or(usize::MAX, |last| last + 1));
}

/// Each candidate with its weight relative to the first.
fn weigh(candidates: impl Iterator<Item = Candidate>, temperature: f32) -> Vec<(Candidate, f64)> {
    let mut best = None;
    let weight =
        |logit: f32| float::exp((f64::from(logit) - f64::from(*best.get_or_insert(logit))) / f64::from(temperature));
    candidates.scan(weight, |weight, candidate| Some((candidate, weight(candidate.logit)))).collect()
}

fn mass(items: &[(Candidate, f64)]) -> f64 {
    items.iter().map(|(_, weight)| weight).sum()
}

/// Keeps the candidates whose surprise is nearest to the entropy, up to a share of the mass.
fn keep_typical(mut items: Vec<(Candidate, f64)>, share: f32) -> Vec<(Candidate, f64)> {
    // Surprise less entropy is the logit's distance from the mean logit.
    let total = mass(&items);
    let mean = items.iter().map(|(candidate, weight)| weight * f64::from(candidate.logit)).sum::<f64>() / total;
    let distance = |candidate: &Candidate| (f64::from(candidate.logit) - mean).abs();
    items.sort_by(|(a, _), (b, _)| distance(a).total_cmp(&distance(b)));
    keep_until(&mut items, |mass| mass > f64::from(share) * total);
    items.sort_by(|(a, _), (b, _)| a.order(b));
    weigh(items.into_iter().map(|(candidate, _)| candidate), 1.0)
}

impl Step<'_> {
    /// Calls `visit` with each token whose logit the bias or the penalties change, and with that change, which never
    /// decreases as the logit grows.
    pub fn adjustments(&self, mut visit: impl FnMut(usize, &dyn Fn(f64) -> f64)) {
        let Sampler { spec, bias, history, .. } = self.sampler;
        let mut counts: BTreeMap<_, _> = bias.keys().map(|&token| (token, 0_u32)).collect();
        if spec.repeat_penalty != 1.0 || spec.presence_penalty != 0.0 || spec.frequency_penalty != 0.0 {
            history
                .iter()
                .rev()
                .take(spec.repeat_last_n as usize)
                .for_each(|&token| *counts.entry(token).or_default() += 1);
        }
        for (token, count) in counts {
            let (bias, repeat) = (bias.get(&token).copied().unwrap_or(0.0), f64::from(spec.repeat_penalty));
            let cost = f64::from(count) * f64::from(spec.frequency_penalty) + f64::from(spec.presence_penalty);
            visit(token as usize, &|logit| match logit + bias {
                biased if count == 0 => biased,
                biased if biased <= 0.0 => biased * repeat - cost,
                biased => biased / repeat - cost,
            });
        }
    }

    /// Sets the logits of the tokens that the grammar rules out.
    pub fn apply_grammar<T: Copy>(&self, logits: &mut [T], ruled_out: T) {
        for (logits, &allowed) in logits.chunks_mut(32).zip(self.mask.iter().flat_map(SimpleVob::as_slice)) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if allowed >> bit & 1 == 1 { *logit } else { ruled_out };
            }
        }
    }

    /// How many candidates a draw holds, unless that depends on where top-p and min-p cut.
    fn fixed_count(&self) -> Option<usize> {
        let spec = &self.sampler.spec;
        let count = match (spec.typical_p < 1.0, spec.top_k) {
            (false, _) if spec.temperature == 0.0 => 1,
            (false, 0) => return None,
            (true, 0) => self.allowed,
            (_, top_k) => top_k as usize,
        };
        Some(count.min(self.allowed))
    }

    /// The candidates that pass typical, top-p and min-p.
    fn survivors(&self, draw: &Draw) -> impl ExactSizeIterator<Item = Candidate> + use<> {
        let spec = &self.sampler.spec;
        let mut items = weigh(draw.candidates.iter().copied(), 1.0);
        if spec.typical_p < 1.0 {
            items = keep_typical(items, spec.typical_p);
        }
        if spec.top_p < 1.0 {
            let total =
                draw.log_total.map_or_else(|| mass(&items), |total| float::exp(total - f64::from(items[0].0.logit)));
            keep_until(&mut items, |mass| mass >= f64::from(spec.top_p) * total);
        }
        items.truncate(items.iter().position(|&(_, weight)| weight < f64::from(spec.min_p)).unwrap_or(usize::MAX));
        items.into_iter().map(|(candidate, _)| candidate)
    }

    /// How many candidates a draw must hold. Without top-k, one that does not survive shows where the cut lies.
    fn required_count(&self, draw: &Draw) -> usize {
        self.fixed_count().unwrap_or_else(|| (self.survivors(draw).len() + 1).min(self.allowed))
    }

    /// Reduces the engine's logits to a draw.
    pub fn record(&self, logits: &mut [f32]) -> Result<Draw> {
        if !all_finite(logits) {
            return Err(Error::Failed("the engine's logits are not finite".into()));
        }
        self.adjustments(|token, adjust| logits[token] = adjust(logits[token].into()) as f32);
        self.apply_grammar(logits, f32::NEG_INFINITY);

        let candidates = best_of(logits, self.fixed_count().unwrap_or(64).min(self.allowed));
        let mut draw = Draw {
            log_total: self.fixed_count().is_none().then(|| log_total(logits, candidates[0].logit)),
            candidates,
        };
        loop {
            match self.required_count(&draw) {
                count if count <= draw.candidates.len() => break draw.candidates.truncate(count),
                count => draw.candidates = best_of(logits, (32 * count).min(self.allowed)),
            }
        }
        Ok(draw)
    }

    /// Whether a draw has the form that [`Self::record`] gives. Only a tail can tell whether its logits are true.
    pub fn is_well_formed(&self, draw: &Draw) -> bool {
        let is_allowed = |&Candidate { token, logit }: &Candidate| {
            logit.is_finite()
                && (token as usize) < self.sampler.tokens
                && self.sampler.bias.get(&token).is_none_or(|bias| bias.is_finite())
                && self.mask.as_ref().is_none_or(|mask| mask.is_allowed(token))
        };
        let mut distinct: Vec<_> = draw.candidates.iter().map(|candidate| candidate.token).collect();
        distinct.sort_unstable();
        draw.candidates
            .first()
            .is_some_and(|best| draw.log_total.is_none_or(|total| total.is_finite() && total >= best.logit.into()))
            && draw.log_total.is_some() == self.fixed_count().is_none()
            && draw.candidates.iter().all(is_allowed)
            && draw.candidates.is_sorted_by(|a, b| a.order(b).is_lt())
            && distinct.is_sorted_by(|a, b| a < b)
            && draw.candidates.len() == self.required_count(draw)
    }

    /// The tokens that a well-formed draw can give, each with its relative weight.
    pub fn weights(&self, draw: &Draw) -> Vec<(Candidate, f64)> {
        match self.sampler.spec.temperature {
            0.0 => weigh(self.survivors(draw).take(1), 1.0),
            temperature => weigh(self.survivors(draw), temperature),
        }
    }

    /// The token that a well-formed draw gives.
    pub fn pick(&self, draw: &Draw) -> u32 {
        let Sampler { seed, choice, drawn, .. } = self.sampler;
        let random = Domain::DRAW.hash_parts(&[seed, &choice.to_le_bytes(), &drawn.to_le_bytes()]);
        let fraction = (u64::from_le_bytes(random.as_chunks().0[0]) >> 11) as f64 * float::power_of_two(-53);
        let mut weights = self.weights(draw);
        let target = fraction * mass(&weights);
        keep_until(&mut weights, |mass| mass > target);
        weights[weights.len() - 1].0.token
    }
}
