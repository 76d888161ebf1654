//! `commitllm proxy` and `commitllm providers`.

mod forward;
mod history;

use crate::chat::Audit;
use crate::http::Http;
use crate::trust::Demands;
use crate::{page, report, serve};
use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_TYPE, HOST, ORIGIN};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use clap::Args;
use commitllm::client::{Client, Endpoint, Ledger, Settings, Standing};
use commitllm::verifier::Verifier;
use history::History;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Args)]
struct Directory {
    /// Holds providers' signing keys and standing, and the bundles of rejections [default: ~/.local/state/commitllm]
    #[arg(long, value_name = "DIR", env = "COMMITLLM_STATE")]
    state: Option<PathBuf>,
}

impl Directory {
    fn path(&self) -> Result<PathBuf> {
        let usual = || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("commitllm"));
        self.state.clone().or_else(usual).context("this user has no home folder; name one with --state")
    }
}

#[derive(Args)]
pub struct Options {
    /// The provider, with or without /v1
    #[arg(long, value_name = "URL")]
    upstream: String,
    /// A key from `keygen`. Of several, each serves the requests whose `model` is its NAME [default: the file's stem]
    #[arg(long, value_name = "[NAME=]KEY", required = true)]
    key: Vec<String>,
    /// Where to listen, on loopback
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000", value_parser = serve::parse_address)]
    listen: SocketAddr,
    /// The share of responses to audit, from 0 to 1 or as a percentage
    #[arg(long, value_name = "SHARE", default_value = "0.05", value_parser = parse_share)]
    audit_rate: f64,
    /// How much an audit opens
    #[arg(long, value_enum, value_name = "LEVEL", default_value_t = Audit::Routine)]
    audit: Audit,
    /// Make streamed text wait for the verdict too
    #[arg(long)]
    hold: bool,
    /// The largest opening to fetch [default: any]
    #[arg(long, value_name = "BYTES")]
    byte_budget: Option<u64>,
    #[command(flatten)]
    directory: Directory,
    #[command(flatten)]
    demands: Demands,
}

fn parse_share(text: &str) -> Result<f64> {
    let share = text
        .strip_suffix('%')
        .map_or_else(|| text.parse(), |percent| percent.parse().map(|percent: f64| percent / 100.0));
    share.ok().filter(|share| (0.0..=1.0).contains(share)).context("write it as 0.05 or as 5%")
}

struct Proxy {
    client: Arc<Client>,
    upstream: Endpoint,
    http: Http,
    history: History,
    audit_rate: f64,
}

fn verifiers(Options { key: keys, demands, .. }: &Options) -> Result<Vec<(String, Arc<Verifier>)>> {
    let load = |given: &String| {
        let path = std::path::Path::new(given);
        let stem = if keys.len() > 1 { path.file_stem().and_then(|stem| stem.to_str()) } else { None };
        let (name, path) = given.split_once('=').filter(|_| !path.exists()).unwrap_or((stem.unwrap_or(""), given));
        Ok((name.into(), demands.verifier(path.as_ref())?.into()))
    };
    keys.iter().map(load).collect()
}

/// Any web page can make a browser send requests here, and by rebinding its name can read the answers.
async fn only_local(request: Request, next: Next) -> Response {
    let is_local = |value: &axum::http::HeaderValue| {
        let uri = value.to_str().ok().and_then(|text| text.parse::<axum::http::Uri>().ok());
        let host = uri.as_ref().and_then(|uri| uri.host()).unwrap_or_default().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    let is_allowed = [HOST, ORIGIN].iter().filter_map(|name| request.headers().get(name)).all(is_local);
    match is_allowed {
        true => next.run(request).await,
        false => serve::error(403, "the proxy answers only to localhost, and to no other site's pages"),
    }
}

async fn metrics(State(proxy): State<Arc<Proxy>>) -> Response {
    let is_refused = proxy.standing().is_some_and(|standing| standing.refusal.is_some());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], proxy.history.metrics(is_refused))
        .into_response()
}

async fn status(State(proxy): State<Arc<Proxy>>, audit: Option<Path<u64>>) -> Response {
    let about = serde_json::json!({"provider": proxy.upstream.base, "standing": proxy.standing(), "audit_rate": proxy.audit_rate});
    page::respond(page::status(&about, &proxy.history.view(audit.map(|audit| audit.0))))
}

impl Proxy {
    fn standing(&self) -> Option<Standing> {
        self.client.ledger().standings().ok()?.into_iter().find(|standing| standing.provider == self.upstream.base)
    }
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.listen.ip().is_loopback(),
        "the proxy listens only on loopback, since it shows replies and has no login"
    );
    let Options { audit_rate, hold, .. } = *options;
    let (level, byte_budget) = (options.audit.into(), options.byte_budget.unwrap_or(u64::MAX));
    let (upstream, directory) = (crate::http::endpoint(&options.upstream)?, options.directory.path()?);
    let client = Client::new(Settings { directory, audit_rate, level, hold, byte_budget }, verifiers(options)?)?;
    let proxy = Proxy { client, upstream, http: Http::new()?, history: History::new(), audit_rate };
    if proxy.standing().is_some_and(|standing| standing.refusal.is_some()) {
        report::log(format_args!(
            "{} is refused; `commitllm providers` says why, and can clear it",
            proxy.upstream.base
        ));
    }
    let router =
        Router::new().route("/", get(status)).route("/audits/{number}", get(status)).route("/metrics", get(metrics));
    serve::run(
        options.listen,
        router.fallback(forward::handle).layer(middleware::from_fn(only_local)).with_state(proxy.into()),
    )
}

#[derive(Args)]
pub struct Providers {
    /// Forget this provider's refusal and its signing key. A running proxy sees that at once
    #[arg(long, value_name = "URL")]
    clear: Option<String>,
    #[command(flatten)]
    directory: Directory,
}

pub fn providers(options: &Providers, json: bool) -> Result<()> {
    let ledger = Ledger::open(&options.directory.path()?)?;
    options.clear.iter().try_for_each(|url| ledger.clear(url))?;
    let standings = ledger.standings()?;
    if json {
        return report::print(&format!("{}\n", serde_json::json!({"providers": standings})));
    }
    let mut lines = Vec::from_iter(options.clear.as_ref().map(|url| format!("Cleared {url}.")));
    lines.extend(standings.is_empty().then(|| "No provider is known.".into()));
    for Standing { provider, signer, refusal } in standings {
        lines.push(format!("{provider}: {}", if refusal.is_some() { "REFUSED" } else { "in good standing" }));
        lines.extend(signer.map(|signer| format!("  signer  {signer}")));
        for (label, field) in [("cause ", "message"), ("bundle", "bundle")] {
            lines.extend(
                refusal
                    .as_ref()
                    .and_then(|refusal| refusal[field].as_str())
                    .map(|text| format!("  {label}  {}", report::one_line(text))),
            );
        }
    }
    report::print(&(lines.join("\n") + "\n"))
}
