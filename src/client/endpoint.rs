//! A provider's address, as people write it.

use crate::Result;
use crate::error::require;
use crate::spec::Route;

/// Where a provider's routes are.
#[derive(Clone)]
pub struct Endpoint {
    /// Ends in `/v1`. It names the provider, so it has no credentials.
    pub base: String,
    /// The route that the URL ended in, if it gives receipts.
    pub route: Option<Route>,
    /// Whether it ended in the list of models.
    pub lists_models: bool,
}

impl Endpoint {
    /// Takes a URL with or without its scheme, `/v1`, a route or a query.
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim().split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let [scheme, host] = [scheme, authority.rsplit('@').next().unwrap_or_default()].map(str::to_ascii_lowercase);
        require!(scheme == "http" || scheme == "https", "the URL must be http or https");
        require!(!host.is_empty() && !rest.contains(char::is_whitespace), "the URL needs a host, and has no spaces");
        let host = host.strip_suffix(if scheme == "http" { ":80" } else { ":443" }).unwrap_or(&host);

        let routes = [("/chat/completions", Route::Chat), ("/completions", Route::Completion)];
        let (prefix, route) =
            routes.into_iter().find_map(|(end, route)| Some((path.strip_suffix(end)?, route))).unzip();
        let models = path.strip_suffix("/models");
        let prefix = prefix.or(models).unwrap_or(path);
        let base = format!("{scheme}://{host}{}/v1", prefix.strip_suffix("/v1").unwrap_or(prefix));
        Ok(Self { base, route, lists_models: models.is_some() })
    }

    /// The URL of a route that gives receipts.
    pub fn url(&self, route: Route) -> String {
        format!("{}/{}", self.base, if route == Route::Chat { "chat/completions" } else { "completions" })
    }

    /// The URL that takes challenges.
    pub fn audit_url(&self) -> String {
        format!("{}/commitllm/open", self.base)
    }

    pub(super) fn release_url(&self) -> String {
        format!("{}/commitllm/release", self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::Endpoint;

    #[test]
    fn a_url_works_as_people_write_it() {
        let base = |url| Endpoint::parse(url).map(|endpoint| endpoint.base);
        for url in [
            "http://host:1",
            "HTTP://Host:1/",
            "http://me:secret@host:1/v1",
            " host:1/v1/ ",
            "host:1/v1/chat/completions?key=a",
        ] {
            assert_eq!(base(url).unwrap(), "http://host:1/v1", "{url}");
        }
        assert_eq!(base("https://host:443/llm/v1").unwrap(), "https://host/llm/v1");
        assert!(base("ftp://host").is_err() && base("").is_err() && base("a b").is_err());
    }
}
