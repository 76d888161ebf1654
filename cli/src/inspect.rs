//! `commitllm inspect`: shows a file without verifying it, and never a secret.

use crate::{files, report};
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use commitllm::model::Description;
use commitllm::replay::{Layout, Profile};
use commitllm::spec::Route;
use commitllm::verifier::Key;
use commitllm::wire::envelope::{Kind, VERSION};
use commitllm::wire::{Bundle, ModelSpec, Response, ResponseReader, SignedReceipt};
use serde_json::{Value, json};
use std::path::Path;

fn model(model: &Description) -> Value {
    json!({
        "identity": hex::encode(model.identity),
        "name": model.name,
        "architecture": model.features.architecture,
        "shape": serde_json::from_str::<Value>(&serde_json::to_string(&model.shape).unwrap_or_default()).ok(),
        "matrices": ModelSpec::new(model, &Layout::new(model, Profile::GgmlCpu)).quantisation,
        "embedding": format!("{:?}", model.embedding_type),
        "trace_bytes_per_token": Layout::new(model, Profile::GgmlCpu).position_bytes(),
    })
}

fn receipt(bytes: &[u8]) -> Result<Value> {
    let SignedReceipt { receipt, id, .. } = SignedReceipt::decode(bytes)?;
    let choices = receipt.choices.iter().map(|choice| {
        json!({"tokens": choice.tokens.len(), "trace_root": hex::encode(choice.trace_root), "kv_root": hex::encode(choice.kv_root)})
    });
    Ok(json!({
        "id": hex::encode(id),
        "signer": hex::encode(receipt.signer),
        "nonce": hex::encode(receipt.nonce),
        "specs": serde_json::from_str::<Value>(&receipt.specs).context("the receipt's specs are not JSON")?,
        "prompt_tokens": receipt.prompt_tokens,
        "context": receipt.context,
        "choices": choices.collect::<Vec<_>>(),
        "issued_at": receipt.issued_at,
        "open_until": receipt.open_until,
        "budget_cells": receipt.budget,
    }))
}

fn bundle(bytes: &[u8]) -> Result<Value> {
    let Bundle { model, exchange, challenge, opening } = Bundle::decode(bytes)?;
    let response = exchange.response().unwrap_or_default();
    Ok(json!({
        "kind": "bundle",
        "version": VERSION,
        "model": hex::encode(model),
        "request": serde_json::from_slice::<Value>(&exchange.request).ok(),
        "response": response.usages.last().map(|&usage| commitllm::wire::checked_fields(exchange.route, &response.outputs, usage)),
        "receipt": response.ticket.and_then(|ticket| receipt(&ticket.receipt).ok()),
        "audit": challenge.map(|challenge| json!({"level": challenge.level.name(), "products": challenge.products, "opening_bytes": opening.len()})),
    }))
}

/// The receipt in a response as curl saves it, or in just the Base64 from one.
fn receipt_in(bytes: &[u8]) -> Result<Vec<u8>> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    ensure!(!text.is_empty(), "the file is empty");
    let response = ResponseReader::read(Route::Chat, text)
        .or_else(|error| ResponseReader::read(Route::Completion, text).map_err(|_| error));
    if matches!(&response, Ok(Response { ticket: Some(_), .. })) || text.starts_with(b"{") || text.starts_with(b"data:")
    {
        return Ok(response?.ticket.context("the response has no receipt")?.receipt);
    }
    let decoded = (text.len() <= ResponseReader::LIMIT).then(|| BASE64_STANDARD.decode(text).ok()).flatten();
    decoded
        .filter(|signed| Kind::of(signed) == Some(Kind::Receipt))
        .context("this is not a GGUF model, a key, a bundle, a receipt or a response with one")
}

fn describe(path: &Path) -> Result<Value> {
    let bytes = files::map(path)?;
    if bytes.starts_with(b"GGUF") {
        return Ok(
            json!({"kind": "model", "model": model(files::model(path, commitllm::model::Model::stream)?.description())}),
        );
    }
    let described = (|| match Kind::of(&bytes) {
        Some(Kind::Key) => Ok(
            json!({"kind": "verifier key", "version": Kind::version_of(&bytes), "model": model(Key::decode(&bytes)?.description())}),
        ),
        Some(Kind::Bundle) => bundle(&bytes),
        Some(Kind::Receipt) => Ok(json!({"kind": "receipt", "version": VERSION, "receipt": receipt(&bytes)?})),
        Some(kind) => Ok(json!({"kind": kind.name()})),
        None => Ok(json!({"kind": "receipt", "version": VERSION, "receipt": receipt(&receipt_in(&bytes)?)?})),
    })();
    described.with_context(|| path.display().to_string())
}

/// One line for each value, under its path. A long path is not repeated for all that lies below it.
fn outline(value: &Value, path: &str, lines: &mut String) {
    let below = |name: &str| if path.is_empty() { name.into() } else { format!("{path}.{}", name.escape_debug()) };
    let is_short = path.len() <= 128;
    match value {
        Value::Object(entries) if is_short && !entries.is_empty() => {
            entries.iter().for_each(|(name, value)| outline(value, &below(name), lines))
        }
        Value::Array(items) if is_short && items.iter().any(Value::is_object) => {
            items.iter().enumerate().for_each(|(index, item)| outline(item, &below(&index.to_string()), lines));
        }
        _ => lines.push_str(&format!("{path}: {value}\n")),
    }
}

pub fn run(path: &Path, json: bool) -> Result<()> {
    let (value, mut lines) = (describe(path)?, String::new());
    outline(&value, "", &mut lines);
    report::print(&if json { format!("{value}\n") } else { lines })
}
