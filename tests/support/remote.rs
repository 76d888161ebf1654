//! A client for whatever has a provider's routes.

use super::{assert_honest, quiet};
use commitllm::spec::Route;
use commitllm::verifier::{Verdict, Verifier};
use commitllm::wire::{Challenge, Exchange, Level};
use serde_json::Value;
use std::io::Read;

pub const RELEASE: &str = "/v1/commitllm/release";
pub const OPEN: &str = "/v1/commitllm/open";

pub fn path_of(route: Route) -> &'static str {
    if route == Route::Chat { "/v1/chat/completions" } else { "/v1/completions" }
}

pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

pub struct Remote {
    pub url: String,
}

impl Remote {
    pub fn at(url: String) -> Self {
        Self { url }
    }

    pub fn get_json(&self, path: &str) -> (u16, Value) {
        let (status, reader) = self.request(path, None);
        (status, serde_json::from_reader(reader).unwrap())
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let text = std::io::read_to_string(self.request("/metrics", None).1).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).expect(&text)
    }

    #[track_caller]
    pub fn release(&self, exchange: &Exchange) {
        assert_eq!(self.post(RELEASE, &exchange.response().unwrap().ticket.unwrap().release_body()).0, 200);
    }

    /// The status and body of a POST, or without a body of a GET.
    pub fn request(&self, path: &str, body: Option<&[u8]>) -> (u16, impl Read + use<>) {
        let url = format!("{}{path}", self.url);
        let response = body.map_or_else(
            || agent().get(&url).call(),
            |body| agent().post(&url).content_type("application/json").send(body),
        );
        let response = response.unwrap();
        (response.status().as_u16(), response.into_body().into_reader())
    }

    pub fn post(&self, path: &str, body: &[u8]) -> (u16, Vec<u8>) {
        let ((status, mut reader), mut bytes) = (self.request(path, Some(body)), Vec::new());
        reader.read_to_end(&mut bytes).unwrap();
        (status, bytes)
    }

    pub fn post_json(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, bytes) = self.post(path, body.to_string().as_bytes());
        (status, serde_json::from_slice(&bytes).unwrap())
    }

    /// Sends a body that already has its nonce.
    pub fn send(&self, route: Route, request: Vec<u8>) -> Exchange {
        let (status, response) = self.post(path_of(route), &request);
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&response));
        Exchange { route, request, response, received_at: commitllm::now() }
    }

    pub fn ask(&self, verifier: &Verifier, body: &Value) -> Exchange {
        let route = if body["prompt"].is_null() { Route::Chat } else { Route::Completion };
        self.send(route, verifier.prepare(route, body.to_string().as_bytes()).unwrap())
    }

    pub fn open(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> (Challenge, Vec<u8>) {
        let (challenge, body) = verifier.challenge(exchange, level).unwrap();
        let (status, opening) = self.post(OPEN, &body);
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&opening));
        (challenge, opening)
    }

    pub fn audit(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> Verdict {
        self.audit_with(verifier, exchange, &verifier.challenge(exchange, level).unwrap().0)
    }

    pub fn audit_with(&self, verifier: &Verifier, exchange: &Exchange, challenge: &Challenge) -> Verdict {
        verifier.verify(exchange, challenge, self.answer(exchange, challenge), &quiet).unwrap()
    }

    pub fn answer(&self, exchange: &Exchange, challenge: &Challenge) -> impl Read + use<> {
        let token = exchange.response().unwrap().ticket.unwrap().token;
        self.request(OPEN, Some(&challenge.to_body(token))).1
    }

    /// Audits an honest response.
    #[track_caller]
    pub fn assert_verifies(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> Verdict {
        let verdict = self.audit(verifier, exchange, level);
        assert_honest(&verdict);
        verdict
    }
}
