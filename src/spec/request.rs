//! An OpenAI-style request that asks for a receipt. A field is honoured exactly, refused by name, or unknown to
//! llama-server as well and so without effect.

use super::fields::{Fields, parse_object, within, without_bom};
use super::{DecodeSpec, OutputSpec};
use crate::error::{refuse, require};
use crate::model::Description;
use crate::{Error, Result};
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
pub(super) struct Message {
    role: String,
    content: String,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Input {
    Messages(Vec<Message>),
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
    /// How tokens are drawn.
    pub decode: DecodeSpec,
    /// When the reply ends.
    pub output: OutputSpec,
    /// Whether the reply is sent as server-sent events.
    pub stream: bool,
    /// Whether the engine may reuse a cached prefix.
    pub reuse_prefix: bool,
}

/// Fields that llama-server acts on and that cannot be replayed, each with the number that switches it off.
/// Null, false and anything empty switch it off too.
const REFUSED: [(&str, Option<f64>); 35] = [
    ("n", Some(1.0)),
    ("n_cmpl", Some(1.0)),
    ("best_of", Some(1.0)),
    ("typical_p", Some(1.0)),
    ("top_n_sigma", Some(-1.0)),
    ("mirostat", Some(0.0)),
    ("dry_multiplier", Some(0.0)),
    ("xtc_probability", Some(0.0)),
    ("dynatemp_range", Some(0.0)),
    ("adaptive_target", Some(-1.0)),
    ("min_keep", Some(0.0)),
    ("samplers", None),
    ("grammar", None),
    ("json_schema", None),
    ("tools", None),
    ("functions", None),
    ("logprobs", None),
    ("top_logprobs", Some(0.0)),
    ("n_probs", Some(0.0)),
    ("echo", None),
    ("suffix", None),
    ("lora", None),
    ("n_cache_reuse", Some(0.0)),
    ("n_indent", Some(0.0)),
    ("t_max_predict_ms", Some(-1.0)),
    ("backend_sampling", None),
    ("preserved_tokens", None),
    ("chat_template", None),
    ("chat_template_kwargs", None),
    ("continue_final_message", None),
    ("reasoning_effort", None),
    ("reasoning_budget_tokens", Some(-1.0)),
    ("thinking_budget_tokens", Some(-1.0)),
    ("audio", None),
    ("image_data", None),
];

fn is_off(value: &Value, off: Option<f64>) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == off,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

fn refuse_unsupported(fields: Fields) -> Result<()> {
    for (name, off) in REFUSED {
        if fields.value(name).is_some_and(|value| !is_off(value, off)) {
            refuse!("the request field `{name}`");
        }
    }
    if fields.value("response_format").is_some_and(|format| !is_off(format, None) && format["type"] != "text") {
        refuse!("the request field `response_format`");
    }
    if fields.get("add_generation_prompt")? == Some(false) {
        refuse!("the request field `add_generation_prompt`");
    }
    Ok(())
}

fn read_message(message: &Value) -> Result<Message> {
    let message = Fields::of(message, "each of `messages`")?;
    for name in ["tool_calls", "tool_call_id", "reasoning_content"] {
        if message.value(name).is_some_and(|value| !is_off(value, None)) {
            refuse!("the message field `{name}`");
        }
    }
    let text_of = |part| {
        let part = Fields::of(part, "each content part")?;
        match part.required("type")? {
            "text" => part.required::<&str>("text"),
            other => refuse!("content of type {other:?}"),
        }
    };
    let content = match message.value("content") {
        Some(Value::Array(parts)) => parts.iter().map(text_of).collect::<Result<Vec<_>>>()?.join("\n"),
        _ => message.required("content")?,
    };
    let role = match message.required("role")? {
        "developer" => "system",
        role => role,
    };
    Ok(Message { role: role.into(), content })
}

fn read_input(route: Route, fields: Fields, tokens: usize) -> Result<Input> {
    if route == Route::Chat {
        let messages = fields.value("messages").and_then(Value::as_array).filter(|messages| !messages.is_empty());
        let messages =
            messages.ok_or_else(|| Error::Invalid("`messages` must be a list of at least one message".into()))?;
        let messages = messages.iter().map(read_message).collect::<Result<Vec<_>>>()?;
        if messages.last().is_some_and(|last| last.role == "assistant") {
            refuse!("an assistant prefill");
        }
        return Ok(Input::Messages(messages));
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
    /// Whether a body is a JSON object with a `commitllm` field. Any other is the engine's own business.
    pub fn is_in(body: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Marker {
            commitllm: Option<serde::de::IgnoredAny>,
        }
        memchr::memmem::find(body, b"\"commitllm\"").is_some()
            && serde_json::from_slice::<Marker>(without_bom(body)).is_ok_and(|marker| marker.commitllm.is_some())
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
        refuse_unsupported(fields)?;
        Ok(Self {
            route,
            nonce,
            date: own.get("date")?,
            input: read_input(route, fields, model.shape.tokens)?,
            decode: DecodeSpec::read(fields, model)?,
            output: OutputSpec::read(fields, model)?,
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
        Ok(Value::Object(body).to_string().into_bytes())
    }
}
