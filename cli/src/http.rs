//! Talks to a provider.

use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::time::Duration;

pub struct Server {
    agent: ureq::Agent,
    /// Ends in `/v1`.
    base: String,
    api_key: Option<String>,
}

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

impl Server {
    /// Takes a URL with or without its scheme, `/v1`, or the chat route.
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let url = url.strip_suffix("/chat/completions").unwrap_or(url);
        let base = format!(
            "{}{}/v1",
            if url.contains("://") { "" } else { "http://" },
            url.strip_suffix("/v1").unwrap_or(url)
        );
        let uri: ureq::http::Uri = base.parse().with_context(|| format!("{url:?} is not a URL"))?;
        ensure!(
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none(),
            "the URL must be http or https, without a query"
        );
        // Each request gets a connection of its own: one that the server had closed would look like a refused audit.
        let config = ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).max_idle_connections(0);
        Ok(Self { agent: config.timeout_connect(Some(Duration::from_secs(30))).build().into(), base, api_key })
    }

    /// Sends a JSON body. `patience` bounds the wait for the answer to begin, and then for it to end.
    pub fn post(&self, route: &str, body: &[u8], patience: Option<(Duration, Duration)>) -> Result<impl Read + use<>> {
        let url = format!("{}/{route}", self.base);
        let (begin, end) = patience.unzip();
        let mut request = self.agent.post(&url).config().timeout_recv_response(begin).timeout_recv_body(end).build();
        if let Some(key) = &self.api_key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let response =
            request.content_type("application/json").send(body).with_context(|| format!("cannot reach {url}"))?;
        let (status, reader) = (response.status().as_u16(), response.into_body().into_reader());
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
}

#[cfg(test)]
mod tests {
    use super::Server;

    #[test]
    fn a_url_works_as_people_write_it() {
        for url in
            ["http://host:1", "http://host:1/", "http://host:1/v1", " host:1/v1/ ", "http://host:1/v1/chat/completions"]
        {
            assert_eq!(Server::new(url, None).unwrap().base, "http://host:1/v1", "{url}");
        }
        assert_eq!(Server::new("https://host/llm/v1", None).unwrap().base, "https://host/llm/v1");
        assert!(Server::new("ftp://host", None).is_err());
    }
}
