//! The proxy's status page, and the page of one audit. Neither has a script, and all text in them is escaped.

use anyhow::{Context, Result, ensure};
use axum::response::{Html, IntoResponse, Response};
use commitllm::verifier::{Coverage, Verdict};
use minijinja::Environment;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::path::Path;

const TEMPLATE: &str = include_str!("page.html");

fn render(context: &Value) -> Result<String> {
    let mut environment = Environment::new();
    let time =
        |seconds: i64, form: &str| jiff::Timestamp::from_second(seconds).unwrap_or_default().strftime(form).to_string();
    environment.add_filter("time", time);
    environment.add_filter("printable", crate::report::printable);
    Ok(environment.render_named_str("page.html", TEMPLATE, minijinja::value::Serde(context))?)
}

pub fn status(about: &Value, history: &Value) -> Result<String> {
    render(&json!({"about": about, "history": history, "shown": history["shown"]}))
}

pub fn respond(page: Result<String>) -> Response {
    match page {
        Ok(page) => ([("cache-control", "no-store"), ("x-frame-options", "DENY")], Html(page)).into_response(),
        Err(error) => crate::serve::error(500, &format!("{error:#}")),
    }
}

/// Replaces only an earlier page of its own. The file shows the reply, so it has mode 0600.
pub fn write_audit(path: &Path, verdict: &Verdict, coverage: Option<&Coverage>) -> Result<()> {
    let page = render(&json!({"shown": {"verdict": verdict, "coverage": coverage}}))?;
    let (mark, mut start) = (&TEMPLATE.as_bytes()[..TEMPLATE.find("<title>").unwrap_or(0)], Vec::new());
    if path.is_file() {
        std::fs::File::open(path)
            .and_then(|file| file.take(mark.len() as u64).read_to_end(&mut start))
            .with_context(|| path.display().to_string())?;
        ensure!(
            start.is_empty() || start == mark,
            "{} exists and is not a page of this command's; choose another name",
            path.display()
        );
    }
    let mut options = std::fs::File::options();
    let file =
        std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true).truncate(true), 0o600).open(path);
    file.and_then(|mut file| file.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}
