//! An OpenAI-style request that asks for a receipt. A field is honoured exactly, refused by name, or unknown to
//! llama-server as well and so without effect.

use super::conversation::Conversation;
use super::fields::{Fields, check_size, is_empty, parse_object, within, without_bom};
use super::grammar::Format;
use super::{DecodeSpec, OutputSpec};
use crate::Result;
use crate::error::{refuse, require};
use crate::model::Description;
use borsh::{BorshDeserialize, BorshSerialize};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The APIs that issue receipts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, BorshSerialize, BorshDeserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completion,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Input {
    Chat(Box<Conversation>),
    Text(String),
    Tokens(Vec<u32>),
}

/// A parsed request, with the model's defaults filled in.
pub struct Request {
    /// The API that was called.
    pub route: Route,
    /// The client's nonce.
    pub nonce: [u8; 32],
    /// Today's date for the template, if the client fixed it.
    pub date: Option<Date>,
    pub(super) input: Input,
    pub(super) format: Option<Format>,
    pub(super) decode: DecodeSpec,
    pub(super) output: OutputSpec,
    /// Whether the reply is sent as server-sent events.
    pub stream: bool,
    /// Whether the engine may reuse a cached prefix.
    pub reuse_prefix: bool,
}

/// Fields that llama-server acts on and that cannot be replayed, each with the number that switches it off.
/// Null, false and anything empty switch it off too.
const REFUSED: [(&str, Option<f64>); 28] = [
    ("best_of", Some(1.0)),
    ("top_n_sigma", Some(-1.0)),
    ("mirostat", Some(0.0)),
    ("dry_multiplier", Some(0.0)),
    ("xtc_probability", Some(0.0)),
    ("dynatemp_range", Some(0.0)),
    ("adaptive_target", Some(-1.0)),
    ("min_keep", Some(0.0)),
    ("samplers", None),
    ("grammar", None),
    ("functions", None),
    ("suffix", None),
    ("lora", None),
    ("n_cache_reuse", Some(0.0)),
    ("n_keep", Some(0.0)),
    ("n_discard", Some(0.0)),
    ("n_indent", Some(0.0)),
    ("t_max_predict_ms", Some(-1.0)),
    ("backend_sampling", None),
    ("preserved_tokens", None),
    ("chat_template", None),
    ("reasoning_budget_tokens", Some(-1.0)),
    ("thinking_budget_tokens", Some(-1.0)),
    ("reasoning_control", None),
    ("post_sampling_probs", None),
    ("response_fields", None),
    ("audio", None),
    ("image_data", None),
];

fn refuse_unsupported(route: Route, fields: Fields) -> Result<()> {
    let of_chats =
        ["tools", "messages", "echo"].into_iter().filter(|_| route == Route::Completion).map(|name| (name, None));
    for (name, off) in REFUSED.into_iter().chain(of_chats) {
        if fields.value(name).is_some_and(|value| !is_empty(value) && (off.is_none() || value.as_f64() != off)) {
            refuse!("the request field `{name}`");
        }
    }
    Ok(())
}

fn read_input(route: Route, fields: Fields, tokens: usize) -> Result<Input> {
    if route == Route::Chat {
        return Ok(Input::Chat(Box::new(Conversation::read(fields)?)));
    }
    match fields.value("prompt").and_then(Value::as_array).map(Vec::as_slice) {
        None => Ok(Input::Text(fields.required("prompt")?)),
        Some([Value::String(text)]) => Ok(Input::Text(text.clone())),
        Some(items) if items.iter().all(Value::is_number) => {
            let ids = fields.required::<Vec<u32>>("prompt")?.into_iter();
            Ok(Input::Tokens(ids.map(|id| within("prompt", id, 0..=tokens as u32 - 1)).collect::<Result<_>>()?))
        }
        Some(_) => refuse!("several prompts in one request"),
    }
}

impl Request {
    /// The largest body that may carry a nonce.
    pub const LIMIT: usize = 16 << 20;

    /// Whether a body is a JSON object with a `commitllm` field. Any other is the engine's own business.
    pub fn is_in(body: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Marker {
            commitllm: Option<serde::de::IgnoredAny>,
        }
        memchr::memmem::find(body, b"\"commitllm\"").is_some()
            && serde_json::from_slice::<Marker>(without_bom(body)).is_ok_and(|marker| marker.commitllm.is_some())
    }

    /// The model that a body names, if any, and whether it asks for a stream.
    pub fn model_and_stream(body: &[u8]) -> Result<(String, bool)> {
        let fields = Fields(&parse_object(body)?);
        Ok((fields.get("model")?.unwrap_or_default(), fields.get("stream")?.unwrap_or(false)))
    }

    /// Parses a body that carries a nonce.
    pub fn parse(route: Route, body: &[u8], model: &Description) -> Result<Self> {
        Self::read(route, &parse_object(body)?, model)
    }

    fn read(route: Route, body: &Map<String, Value>, model: &Description) -> Result<Self> {
        let fields = Fields(body);
        let own = Fields::of(fields.value("commitllm").unwrap_or(&Value::Null), "`commitllm`")?;
        let mut nonce = [0; 32];
        let decoded = hex::decode_to_slice(own.required::<&str>("nonce")?, &mut nonce);
        require!(decoded.is_ok(), "`commitllm.nonce` must be 64 hex digits");
        if let Some(name) = own.0.keys().find(|&name| own.value(name).is_some() && name != "nonce" && name != "date") {
            refuse!("the request field {:?}", format!("commitllm.{name}"));
        }
        refuse_unsupported(route, fields)?;
        Ok(Self {
            route,
            nonce,
            date: own.get("date")?,
            input: read_input(route, fields, model.shape.tokens)?,
            format: Format::read(fields)?,
            decode: DecodeSpec::read(fields, model)?,
            output: OutputSpec::read(route, fields, model)?,
            stream: fields.get("stream")?.unwrap_or(false),
            reuse_prefix: fields.get("cache_prompt")?.unwrap_or(true),
        })
    }

    /// Completes a client's body with a nonce, the date, and every setting that it leaves open, so that the
    /// provider chooses none.
    pub fn prepare(route: Route, body: &[u8], model: &Description, nonce: [u8; 32], today: Date) -> Result<Vec<u8>> {
        let mut body = parse_object(body)?;
        let own = body.entry("commitllm").or_insert(Value::Null);
        require!(own.is_null() || own.is_object(), "`commitllm` must be an object");
        own["nonce"] = hex::encode(nonce).into();
        if own["date"].is_null() {
            own["date"] = json!(today);
        }

        let Self { decode, output, .. } = Self::read(route, &body, model)?;
        // Through their decimal form, so that 0.8 is not sent as 0.800000011920929.
        let short = |value: f32| json!(value.to_string().parse::<f64>().ok());
        for (name, value) in [
            ("temperature", short(decode.temperature)),
            ("top_k", json!(decode.top_k)),
            ("typical_p", short(decode.typical_p)),
            ("top_p", short(decode.top_p)),
            ("min_p", short(decode.min_p)),
            ("repeat_penalty", short(decode.repeat_penalty)),
            ("repeat_last_n", json!(decode.repeat_last_n)),
            ("presence_penalty", short(decode.presence_penalty)),
            ("frequency_penalty", short(decode.frequency_penalty)),
            ("max_tokens", json!(output.max_tokens)),
        ] {
            body.insert(name.into(), value);
        }
        let body = Value::Object(body).to_string().into_bytes();
        check_size(&body).map(|()| body)
    }
}
