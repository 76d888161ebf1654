//! `commitllm chat`: one request, and its audit.

use crate::files::{self, Draft};
use crate::http::{Http, Refusal};
use crate::report::{self, Bar};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use commitllm::client::{self, Endpoint};
use commitllm::spec::Route;
use commitllm::verifier::{Code, Outcome, Verdict, Verifier};
use commitllm::wire::envelope::Kind;
use commitllm::wire::{BundleWriter, Exchange, Level, ResponseReader};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::json;
use std::io::{BufRead, BufReader, BufWriter, IsTerminal, Read};
use std::path::PathBuf;

#[derive(Args)]
pub struct Options {
    /// The server, with or without /v1
    #[arg(long)]
    url: String,
    #[command(flatten)]
    trust: crate::Trust,
    /// How much to open
    #[arg(long, value_enum, default_value_t = Audit::Routine)]
    audit: Audit,
    /// The positions that a deep audit opens [default: all]
    #[arg(long, value_name = "START..END", value_parser = parse_range)]
    positions: Option<Level>,
    /// The most tokens in the reply [default: what the context holds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// 0 is greedy [default: the model's]
    #[arg(long, value_name = "T", value_parser = parse_finite)]
    temperature: Option<f64>,
    /// Fixes the draws [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The server's API key
    #[arg(long, value_name = "TOKEN", env = "COMMITLLM_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Keep the audit for `verify`. The file reveals the conversation
    #[arg(long, value_name = "BUNDLE")]
    save: Option<PathBuf>,
    /// Replace the bundle if it exists
    #[arg(long, requires = "save")]
    force: bool,
    /// What to ask, or - to read it from standard input
    prompt: String,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Audit {
    /// A random cell in every segment, one KV head a layer
    Routine,
    /// Every head, and one position through all layers
    Full,
    /// Every cell
    Deep,
}

impl From<Audit> for Level {
    fn from(audit: Audit) -> Self {
        match audit {
            Audit::Routine => Self::Routine,
            Audit::Full => Self::Full,
            Audit::Deep => Self::EVERYTHING,
        }
    }
}

fn parse_range(text: &str) -> Result<Level> {
    let (start, end) = text.split_once("..").context("write it as START..END, such as 0..100")?;
    let bound = |text: &str, default| if text.is_empty() { Ok(default) } else { text.parse() };
    let (start, end) = (bound(start, 0)?, bound(end, u32::MAX)?);
    ensure!(start < end, "the range is empty");
    Ok(Level::Deep { start, end })
}

fn parse_finite(text: &str) -> Result<f64> {
    Some(text.parse::<f64>()?).filter(|number| number.is_finite()).context("it is not a finite number")
}

struct Server {
    http: Http,
    endpoint: Endpoint,
    headers: HeaderMap,
}

/// Sends the request, and shows a streamed reply as it comes.
fn ask(server: &Server, request: Vec<u8>, stream: bool) -> Result<Exchange> {
    let waiting = (!stream).then(|| Bar::spinner("Waiting for the reply"));
    let body = server.http.fetch(&server.endpoint.url(Route::Chat), &server.headers, request.clone(), None).map_err(
        |error| match error.downcast_ref() {
            Some(Refusal { status: 400, message }) => match message.strip_prefix("not supported: ") {
                Some(feature) => commitllm::Error::Unsupported(feature.into()).into(),
                None => error,
            },
            _ => error,
        },
    )?;
    let mut body = BufReader::new(body.take(ResponseReader::LIMIT as u64 + 1));
    let (mut response, mut reader, mut start) = (Vec::new(), ResponseReader::new(Route::Chat), 0);
    while body.read_until(b'\n', &mut response).context("the response broke off")? > 0 {
        if stream {
            // What is malformed here is rejected when the whole response is checked.
            report::print(&reader.line(response[start..].trim_ascii_end()).unwrap_or_default())?;
        }
        start = response.len();
    }
    drop(waiting);
    Ok(Exchange { route: Route::Chat, request, response, received_at: commitllm::now() })
}

fn audit(server: &Server, verifier: &Verifier, exchange: &Exchange, audit: &mut client::Audit) -> Result<Verdict> {
    let bar = Bar::new("Auditing");
    loop {
        let answer = server.http.attempt(&server.endpoint.audit_url(), &server.headers, audit.attempt());
        match audit.answer(verifier, exchange, answer, &|done, total| bar.set(done, total))? {
            Some(verdict) => return Ok(verdict),
            None => bar.say("No opening yet; asking until the window ends"),
        }
    }
}

/// Returns the verdict, and whether the reply has been shown.
pub fn run(options: &Options, json: bool) -> Result<(Verdict, bool)> {
    ensure!(options.positions.is_none() || options.audit == Audit::Deep, "--positions needs --audit deep");
    let level = options.positions.unwrap_or(options.audit.into());
    let authorization = options.api_key.as_ref().map(|key| format!("Bearer {}", key.trim()).parse());
    let authorization = authorization.transpose().context("the API key has characters that no header can hold")?;
    let headers = authorization.into_iter().map(|value| (AUTHORIZATION, value)).collect();
    let server = Server { http: Http::new()?, endpoint: crate::http::endpoint(&options.url)?, headers };
    let draft = options.save.as_deref().map(|path| Draft::new(path, Kind::Bundle, options.force)).transpose()?;
    let verifier = options.trust.verifier()?;

    let prompt = match options.prompt.as_str() {
        "-" => files::text(std::io::stdin()).context("cannot read the prompt")?,
        text => text.into(),
    };
    let system = options.system.iter().map(|text| json!({"role": "system", "content": text}));
    let messages: Vec<_> = system.chain([json!({"role": "user", "content": prompt})]).collect();
    let stream = !json && std::io::stdout().is_terminal();
    let mut body = json!({"messages": messages, "stream": stream, "max_tokens": options.max_tokens, "temperature": options.temperature});
    if let Some(seed) = options.seed {
        body["seed"] = seed.into();
    }
    let exchange = ask(&server, verifier.prepare(Route::Chat, body.to_string().as_bytes())?, stream)?;

    let (mut verdict, mut begun) = (verifier.check(&exchange)?, None);
    if verdict.verdict == Outcome::Unaudited {
        verdict = match client::Audit::new(&verifier, &exchange, level, draft.as_ref().map(Draft::folder)) {
            Ok(new) => audit(&server, &verifier, &exchange, begun.insert(new))?,
            // The reply is paid for, so it is still shown and saved.
            Err(error) => verdict.overrule(Code::Feature, error),
        };
    }
    if let Some(draft) = draft {
        let saved = BundleWriter::save(BufWriter::new(draft), &verifier, &exchange, begun.as_mut());
        saved.and_then(|file| Ok(file.into_inner()?)).context("cannot write the bundle")?.keep()?;
    }
    Ok((verdict, stream))
}
