//! Talks to a provider.

use anyhow::{Context, Result, ensure};
use commitllm::client::{Attempt, Endpoint};
use futures_util::TryStreamExt;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, RequestBuilder};
use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio_util::io::{StreamReader, SyncIoBridge};

/// Started by the commands that use the network.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("the system gives threads"));

#[derive(Clone)]
pub struct Http(pub Client);

/// A response whose status is not 200.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "the server answered HTTP {}: {}", self.status, self.message)
    }
}

impl std::error::Error for Refusal {}

/// An error with its causes, and without the URL, whose query may hold a secret.
pub fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}

/// A provider's URL. What would not be sent is refused, and not dropped.
pub fn endpoint(url: &str) -> Result<Endpoint> {
    ensure!(!url.contains(['?', '@']), "the URL must be without a query or a login; API keys go in a header");
    Ok(Endpoint::parse(url)?)
}

impl Http {
    pub fn new() -> Result<Self> {
        // llama-server closes an idle connection after five seconds, and until then spends a thread on it.
        let builder =
            Client::builder().redirect(reqwest::redirect::Policy::none()).pool_idle_timeout(Duration::from_secs(2));
        Ok(Self(builder.connect_timeout(Duration::from_secs(30)).build()?))
    }

    pub fn post(&self, url: &str, headers: &HeaderMap, body: Vec<u8>) -> RequestBuilder {
        self.0.post(url).headers(headers.clone()).header(CONTENT_TYPE, "application/json").body(body)
    }

    /// Sends a JSON body and blocks, as reading the answer does too. With a `timeout` for both, the answer has a minute
    /// to begin.
    pub fn fetch(
        &self,
        url: &str,
        headers: &HeaderMap,
        body: Vec<u8>,
        timeout: Option<Duration>,
    ) -> Result<impl Read + use<>> {
        let request = timeout.into_iter().fold(self.post(url, headers, body), RequestBuilder::timeout);
        let patience = timeout.map_or(Duration::MAX, |_| commitllm::client::PATIENCE);
        let response = RUNTIME.block_on(async { tokio::time::timeout(patience, request.send()).await });
        let response = response.map_err(|_| "no answer came".into()).and_then(|sent| sent.map_err(describe));
        let response = response.map_err(anyhow::Error::msg).with_context(|| format!("cannot reach {url}"))?;
        let status = response.status().as_u16();
        let stream = response.bytes_stream().map_err(|error| std::io::Error::other(describe(error)));
        let reader = SyncIoBridge::new_with_handle(StreamReader::new(Box::pin(stream)), RUNTIME.handle().clone());
        if status == 200 {
            return Ok(reader);
        }
        let mut body = Vec::new();
        reader.take(2048).read_to_end(&mut body).ok();
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let message =
            json["error"]["message"].as_str().map_or_else(|| String::from_utf8_lossy(&body).into(), String::from);
        Err(Refusal { status, message }.into())
    }

    /// Asks for an opening, and blocks.
    pub fn attempt(&self, url: &str, headers: &HeaderMap, attempt: &Attempt) -> Result<impl Read + use<>, String> {
        std::thread::sleep(attempt.delay);
        self.fetch(url, headers, attempt.body.clone(), Some(attempt.timeout)).map_err(|error| format!("{error:#}"))
    }
}
