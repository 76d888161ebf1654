//! `commitllm serve-audits`.

use super::bucket::Bucket;
use crate::report::log;
use crate::{files, serve};
use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Response};
use clap::{ArgGroup, Args};
use commitllm::hash::{Digest, Domain};
use commitllm::provider::{Answer, Desk, Opening};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::task::spawn_blocking;

#[derive(Args)]
#[command(group(ArgGroup::new("source").args(["ring", "bucket"]).required(true).multiple(true)))]
pub struct Options {
    /// A server's --commitllm directory, with its signing key. It may be repeated
    #[arg(long, value_name = "DIR")]
    ring: Vec<PathBuf>,
    /// s3://BUCKET/PREFIX, as `archive` fills it. The AWS_ variables give the endpoint and the credentials
    #[arg(long, value_name = "URL", requires = "model")]
    bucket: Option<String>,
    /// The weights. It may be repeated [default: the files that a ring's servers ran]
    #[arg(long, value_name = "MODEL.gguf")]
    model: Vec<PathBuf>,
    /// The signing.key of another server whose receipts are in the bucket. It may be repeated
    #[arg(long, value_name = "FILE", required_unless_present = "ring")]
    signing_key: Vec<PathBuf>,
    /// Where to listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8090", value_parser = serve::parse_address)]
    listen: SocketAddr,
    /// The API keys to accept, separated by commas, as llama-server takes them [default: none is needed]
    #[arg(long, value_name = "KEYS", env = "LLAMA_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with more of them, a line each
    #[arg(long, value_name = "FILE", env = "LLAMA_ARG_API_KEY_FILE")]
    api_key_file: Option<PathBuf>,
    /// Threads that compute openings [default: a quarter of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

struct Node {
    desk: Arc<Desk>,
    /// Digests, so that the time of a comparison tells nothing of a key.
    api_keys: Vec<Digest>,
}

fn digest_of(key: &[u8]) -> Digest {
    Domain::TOKEN.hash(key.strip_prefix(b"Bearer ").unwrap_or(key).trim_ascii())
}

/// Each piece is computed only when the one before has been sent.
fn body_of(opening: Box<Opening>) -> Body {
    Body::from_stream(futures_util::stream::unfold(opening, async |mut opening| {
        let (piece, opening) = spawn_blocking(move || (opening.next(), opening)).await.ok()?;
        Some((Ok::<_, Infallible>(piece?.map_err(log).ok()?), opening))
    }))
}

async fn answer(State(node): State<Arc<Node>>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let key = headers.get(AUTHORIZATION).or(headers.get("x-api-key")).map(|key| digest_of(key.as_bytes()));
    match uri.path() {
        "/health" => return serve::json(200, br#"{"status":"ok"}"#.into()),
        _ if !node.api_keys.is_empty() && key.is_none_or(|key| !node.api_keys.contains(&key)) => {
            return serve::error(401, "Invalid API Key");
        }
        "/metrics" => return ([(CONTENT_TYPE, "text/plain; version=0.0.4")], node.desk.metrics()).into_response(),
        _ => {}
    }
    match spawn_blocking(move || node.desk.answer(method.as_str(), uri.path(), &body)).await {
        Ok(Answer::Json(status, body)) => {
            if status >= 500 {
                log(String::from_utf8_lossy(&body));
            }
            serve::json(status, body)
        }
        Ok(Answer::Opening(opening)) => {
            ([("content-type", "application/octet-stream"), ("x-accel-buffering", "no")], body_of(opening))
                .into_response()
        }
        Err(_) => serve::error(500, "a bug in commitllm"),
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut keys = options.api_key.join("\n");
    if let Some(path) = &options.api_key_file {
        let text = std::fs::File::open(path).map_err(Into::into).and_then(files::text);
        keys = format!("{keys}\n{}", text.with_context(|| path.display().to_string())?);
    }
    let keys = keys.lines().map(str::trim).filter(|key| !key.is_empty() && !key.starts_with('#'));
    let api_keys: Vec<_> = keys.map(|key| digest_of(key.as_bytes())).collect();
    ensure!(!api_keys.is_empty() || options.api_key_file.is_none(), "the file of API keys has none");

    let mut desk = Desk::new(options.threads.unwrap_or(0));
    options.ring.iter().try_for_each(|directory| desk.add_directory(directory))?;
    options.signing_key.iter().try_for_each(|path| desk.add_signing_key(path))?;
    if let Some(url) = &options.bucket {
        desk.add_shelf(Bucket::open(url)?);
    }
    for path in &options.model {
        desk.add_model(files::model(path, commitllm::model::Model::open)?)?;
    }
    let node = Arc::new(Node { desk: desk.into(), api_keys });
    serve::run(options.listen, Router::new().fallback(answer).layer(DefaultBodyLimit::max(4096)).with_state(node))
}
