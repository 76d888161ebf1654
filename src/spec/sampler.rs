//! llama.cpp's default sampler chain, with draws that the client's seed fixes.

use super::Request;
use super::fields::{Fields, within};
use crate::hash::{Digest, Domain};
use crate::math::{float, vectorised};
use crate::model::Description;
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::cmp::Ordering;
use std::collections::BTreeMap;

/// How tokens are drawn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "each is the request field of the same name")]
pub struct DecodeSpec {
    /// `None` bans the token.
    pub logit_bias: BTreeMap<u32, Option<f32>>,
    pub ignore_eos: bool,
    pub repeat_last_n: u32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// 0 is greedy.
    pub temperature: f32,
    /// Without one, the nonce seeds the draws.
    pub seed: Option<i64>,
}

fn read_logit_bias(fields: Fields, tokens: usize) -> Result<BTreeMap<u32, Option<f32>>> {
    let entries: Vec<(Value, Value)> = match fields.value("logit_bias") {
        Some(Value::Object(entries)) => entries
            .iter()
            .map(|(id, bias)| (id.parse::<u32>().map_or(id.as_str().into(), Value::from), bias.clone()))
            .collect(),
        _ => fields.get("logit_bias")?.unwrap_or_default(),
    };
    let mut biases = BTreeMap::new();
    for (token, bias) in entries {
        let token =
            token.as_u64().ok_or_else(|| Error::Unsupported("a `logit_bias` on text instead of a token id".into()))?;
        let total = biases.entry(within("logit_bias", token, 0..=tokens as u64 - 1)? as u32).or_insert(Some(0.0));
        *total = match (bias.as_f64(), *total) {
            (Some(bias), Some(total)) => Some(within("logit_bias", total + bias as f32, -1e30..=1e4)?),
            (None, _) if bias != false => {
                return Err(Error::Invalid("each `logit_bias` must be a number or false".into()));
            }
            _ => None,
        };
    }
    Ok(biases)
}

impl DecodeSpec {
    pub(super) fn read(fields: Fields, model: &Description) -> Result<Self> {
        let (defaults, shape) = (model.defaults, model.shape);
        let context = shape.context as i64;
        Ok(Self {
            logit_bias: read_logit_bias(fields, shape.tokens)?,
            ignore_eos: fields.get("ignore_eos")?.unwrap_or(false),
            repeat_last_n: match fields.integer("repeat_last_n")?.unwrap_or(defaults.repeat_last_n) {
                ..0 => context as u32,
                count => count.min(context) as u32,
            },
            repeat_penalty: fields.float("repeat_penalty", defaults.repeat_penalty, 0.01..=100.0)?,
            presence_penalty: fields.float("presence_penalty", 0.0, -100.0..=100.0)?,
            frequency_penalty: fields.float("frequency_penalty", 0.0, -100.0..=100.0)?,
            top_k: fields.integer("top_k")?.unwrap_or(defaults.top_k).clamp(0, shape.tokens as i64) as u32,
            top_p: fields.float("top_p", defaults.top_p, 0.0..=1.0)?,
            min_p: fields.float("min_p", defaults.min_p, 0.0..=1.0)?,
            temperature: fields.float("temperature", defaults.temperature, -1e6..=1e6)?.max(0.0),
            // llama.cpp's two spellings of "random".
            seed: fields.integer("seed")?.filter(|&seed| seed != -1 && seed != i64::from(u32::MAX)),
        })
    }
}

/// A token and its logit after bias and penalties.
#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Candidate {
    /// The token.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

impl Candidate {
    /// Higher logits first, and ties by token.
    fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }
}

/// What one token was drawn from: enough to replay the draw without the rest of the vocabulary.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Draw {
    /// The log-sum-exp of all logits, after bias and penalties.
    pub log_total: f64,
    /// The best tokens, in order.
    pub candidates: Vec<Candidate>,
}

impl Draw {
    /// The size of an encoded draw that holds a whole vocabulary.
    pub fn largest(tokens: usize) -> usize {
        12 + 8 * tokens
    }
}

/// Draws the tokens of one choice.
pub struct Sampler {
    spec: DecodeSpec,
    /// −∞ for a token that is never drawn.
    bias: BTreeMap<u32, f64>,
    /// Tokens that can be drawn.
    allowed: usize,
    seed: Digest,
    choice: u32,
}

impl Sampler {
    /// The sampler for one choice of a request.
    pub fn new(request: &Request, model: &Description, choice: u32) -> Result<Self> {
        let (spec, vocabulary) = (request.decode.clone(), &model.vocabulary);
        let mut bias: BTreeMap<_, _> =
            spec.logit_bias.iter().map(|(&id, bias)| (id, bias.map_or(f64::NEG_INFINITY, f64::from))).collect();
        let banned = vocabulary.suppressed.iter().chain(vocabulary.ending.iter().filter(|_| spec.ignore_eos));
        bias.extend(banned.map(|&id| (id, f64::NEG_INFINITY)));
        let allowed = model.shape.tokens - bias.values().filter(|bias| bias.is_infinite()).count();
        crate::error::require!(allowed > 0, "`logit_bias` bans every token");
        let seed = spec.seed.map_or(request.nonce, |seed| Domain::SEED.hash(&seed.to_le_bytes()));
        Ok(Self { spec, bias, allowed, seed, choice })
    }

    /// Calls `visit` with each token whose logit the bias or the penalties change after `history`, and with that
    /// change, which never decreases as the logit grows.
    pub fn adjustments(&self, history: &[u32], mut visit: impl FnMut(usize, &dyn Fn(f64) -> f64)) {
        let spec = &self.spec;
        let mut counts: BTreeMap<_, _> = self.bias.keys().map(|&token| (token, 0_u32)).collect();
        if spec.repeat_penalty != 1.0 || spec.presence_penalty != 0.0 || spec.frequency_penalty != 0.0 {
            history
                .iter()
                .rev()
                .take(spec.repeat_last_n as usize)
                .for_each(|&token| *counts.entry(token).or_default() += 1);
        }
        for (token, count) in counts {
            let bias = self.bias.get(&token).copied().unwrap_or(0.0);
            let repeat = f64::from(spec.repeat_penalty);
            let cost = f64::from(count) * f64::from(spec.frequency_penalty) + f64::from(spec.presence_penalty);
            visit(token as usize, &|logit| match logit + bias {
                biased if count == 0 => biased,
                biased if biased <= 0.0 => biased * repeat - cost,
                biased => biased / repeat - cost,
            });
        }
    }

    /// How many candidates a draw holds, if top-k or greed settles that.
    fn fixed_count(&self) -> Option<usize> {
        let count = if self.spec.temperature == 0.0 { 1 } else { self.spec.top_k as usize };
        (count > 0).then(|| count.min(self.allowed))
    }

    /// How many of the candidates pass top-p and min-p.
    fn survivors(&self, draw: &Draw) -> usize {
        let best = f64::from(draw.candidates[0].logit);
        let weights = draw.candidates.iter().map(|candidate| float::exp(f64::from(candidate.logit) - best));
        let total =
            if self.fixed_count().is_some() { weights.clone().sum() } else { float::exp(draw.log_total - best) };
        let enough = if self.spec.top_p < 1.0 { f64::from(self.spec.top_p) * total } else { f64::INFINITY };
        let mut mass = 0.0;
        let survives = |&weight: &f64| {
            let needed = mass == 0.0 || mass < enough;
            mass += weight;
            needed && weight >= f64::from(self.spec.min_p)
        };
        weights.take_while(survives).count()
    }

    /// How many candidates a draw must hold. Without top-k, one that does not survive shows where the cut lies.
    fn required_count(&self, draw: &Draw) -> usize {
        self.fixed_count().unwrap_or_else(|| (self.survivors(draw) + 1).min(self.allowed))
    }

    /// Reduces the engine's logits to a draw. `history` is the prompt and the reply so far.
    pub fn record(&self, logits: &mut [f32], history: &[u32]) -> Result<Draw> {
        if !all_finite(logits) {
            return Err(Error::Failed("the engine's logits are not finite".into()));
        }
        self.adjustments(history, |token, adjust| logits[token] = adjust(logits[token].into()) as f32);

        let mut draw =
            Draw { log_total: 0.0, candidates: best_of(logits, self.fixed_count().unwrap_or(64).min(self.allowed)) };
        let best = draw.candidates[0].logit.into();
        draw.log_total = best + libm::log(total_weight(logits, best));
        while self.required_count(&draw) > draw.candidates.len() {
            draw.candidates = best_of(logits, (32 * draw.candidates.len()).min(self.allowed));
        }
        draw.candidates.truncate(self.required_count(&draw));
        Ok(draw)
    }

    /// Whether a draw has the form that [`Self::record`] gives. Only a tail can tell whether its logits are true.
    pub fn is_well_formed(&self, draw: &Draw, tokens: usize) -> bool {
        let is_allowed = |c: &Candidate| {
            c.logit.is_finite()
                && (c.token as usize) < tokens
                && self.bias.get(&c.token).is_none_or(|bias| bias.is_finite())
        };
        let mut distinct: Vec<_> = draw.candidates.iter().map(|candidate| candidate.token).collect();
        distinct.sort_unstable();
        draw.candidates.first().is_some_and(|best| draw.log_total.is_finite() && draw.log_total >= best.logit.into())
            && draw.candidates.iter().all(is_allowed)
            && draw.candidates.is_sorted_by(|a, b| a.order(b).is_lt())
            && distinct.is_sorted_by(|a, b| a < b)
            && draw.candidates.len() == self.required_count(draw)
    }

    /// The tokens that a well-formed draw can give, each with its relative weight.
    pub fn weights(&self, draw: &Draw) -> Vec<(u32, f64)> {
        let (best, temperature) = (f64::from(draw.candidates[0].logit), f64::from(self.spec.temperature));
        let weight =
            |logit: f32| if temperature == 0.0 { 1.0 } else { float::exp((f64::from(logit) - best) / temperature) };
        draw.candidates[..self.survivors(draw)]
            .iter()
            .map(|candidate| (candidate.token, weight(candidate.logit)))
            .collect()
    }

    /// The reply's token number `index`, from a well-formed draw.
    pub fn pick(&self, draw: &Draw, index: u32) -> u32 {
        let random = Domain::DRAW.hash_parts(&[&self.seed, &self.choice.to_le_bytes(), &index.to_le_bytes()]);
        let fraction = (u64::from_le_bytes(random.as_chunks().0[0]) >> 11) as f64 * float::power_of_two(-53);
        let weights = self.weights(draw);
        let (target, mut mass) = (fraction * weights.iter().map(|(_, weight)| weight).sum::<f64>(), 0.0);
        let reached = weights.iter().find(|(_, weight)| {
            mass += weight;
            mass > target
        });
        reached.unwrap_or(&weights[0]).0
    }
}

vectorised! {
    fn all_finite(logits: &[f32]) -> bool {
        logits.iter().fold(0, |most, logit| most.max(logit.abs().to_bits())) < f32::INFINITY.to_bits()
    }
}

vectorised! {
    fn total_weight(logits: &[f32], best: f64) -> f64 {
        let (mut weights, mut total) = ([0.0; 1024], 0.0);
        for logits in logits.chunks(weights.len()) {
            for (weight, &logit) in weights.iter_mut().zip(logits) {
                *weight = float::exp(f64::from(logit) - best);
            }
            total += float::sum_of(&weights[..logits.len()], logits, |weight, _| weight);
        }
        total
    }
}

vectorised! {
    /// The best `count` tokens in order. Most runs of logits are passed over with one comparison each.
    fn best_of(logits: &[f32], count: usize) -> Vec<Candidate> {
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
