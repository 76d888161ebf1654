//! The routes under `/v1/commitllm/`, for any HTTP server to mount.

use super::{Desk, Opening};
use crate::{Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::sync::Arc;

/// What to send back.
pub enum Answer {
    /// A status, and a body of type `application/json`.
    Json(u16, Vec<u8>),
    /// Status 200, and a body of type `application/octet-stream`.
    Opening(Box<Opening>),
}

impl Desk {
    /// Answers a request. `path` may have anything before `/v1/commitllm/`.
    pub fn answer(self: &Arc<Self>, method: &str, path: &str, body: &[u8]) -> Answer {
        let route = path.rsplit_once("/v1/commitllm/").map_or("", |(_, route)| route);
        let json = |value: Value| Answer::Json(200, value.to_string().into());
        let answer = match (method, route, route.strip_prefix("receipts/"), &self.info) {
            ("POST", "open", ..) => self.open(body).map(|opening| Answer::Opening(opening.into())),
            ("POST", "release", ..) => self.release(body).map(|()| json(json!({"released": true}))),
            ("GET", "info", _, Some(info)) => Ok(json(info.clone())),
            ("GET", _, Some(id), _) => self.receipt(id).map(json),
            _ => Err(Error::NotFound("no such route".into())),
        };
        answer.unwrap_or_else(|error| Answer::Json(error.status(), error.to_body()))
    }

    fn receipt(&self, id: &str) -> Result<Value> {
        let manifest = self.find(id.parse()?)?.manifest;
        let receipt = BASE64_STANDARD.encode(&manifest.contents.receipt);
        Ok(json!({"id": manifest.id().to_string(), "open_until": manifest.open_until(), "receipt": receipt}))
    }
}
