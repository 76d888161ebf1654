//! The sampler settings of a request.

use super::fields::{Fields, within};
use crate::model::Description;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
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
    pub typical_p: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// 0 is greedy.
    pub temperature: f32,
    /// Without one, the nonce seeds the draws.
    pub seed: Option<i64>,
    /// The digest of what a grammar enforces, if one does.
    pub grammar: Option<String>,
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
            typical_p: fields.float("typical_p", 1.0, 0.0..=1.0)?,
            top_p: fields.float("top_p", defaults.top_p, 0.0..=1.0)?,
            min_p: fields.float("min_p", defaults.min_p, 0.0..=1.0)?,
            temperature: fields.float("temperature", defaults.temperature, -1e6..=1e6)?.max(0.0),
            // llama.cpp's two spellings of "random".
            seed: fields.integer("seed")?.filter(|&seed| seed != -1 && seed != i64::from(u32::MAX)),
            grammar: None,
        })
    }
}
