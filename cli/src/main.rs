//! The `commitllm` command.

mod chat;
mod files;
mod fleet;
mod http;
mod inspect;
mod keygen;
mod page;
mod proxy;
mod report;
mod serve;
mod trust;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use commitllm::verifier::{Outcome, Verdict};
use commitllm::wire::Bundle;
use report::Bar;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use trust::Trust;

/// Checks that an LLM provider ran the model, prompt and sampler that it claims.
#[derive(Parser)]
#[command(
    name = "commitllm",
    version,
    after_help = "Exit status: 0 verified, 1 rejected, 2 a local error, 3 unsupported."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Make a secret verifier key from a model's weights
    Keygen(keygen::Options),
    /// Ask a server, and audit its answer
    Chat(chat::Options),
    /// Check a saved audit again
    Verify {
        /// A file from `chat --save`
        bundle: PathBuf,
        #[command(flatten)]
        trust: Trust,
        /// Also write a page that shows the verdict and what the audit opened
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Serve an OpenAI-compatible endpoint on loopback that verifies a provider's responses
    Proxy(proxy::Options),
    /// List the providers that the proxy knows, or clear one that is refused
    Providers(proxy::Providers),
    /// Answer audits from rings or an archive, without an engine
    ServeAudits(fleet::ServeOptions),
    /// Copy a server's receipts and traces to a bucket, so that its ring can let go of them
    Archive(fleet::ArchiveOptions),
    /// Show what a model, key, bundle, receipt or response holds, without verifying it
    Inspect {
        /// The file
        file: PathBuf,
    },
}

fn verify(path: &Path, trust: &Trust, html: Option<&Path>) -> Result<Verdict> {
    let bytes = files::map(path)?;
    let (verifier, bundle) = commitllm::threads::both(|| trust.verifier(), || Bundle::decode(&bytes));
    let (bundle, verifier) = (bundle.with_context(|| path.display().to_string())?, verifier?);
    let [saved, given] = [bundle.model, verifier.description().identity].map(hex::encode);
    ensure!(
        saved == given,
        "the bundle is for the model {saved}, but this {} is for another: {given}",
        if trust.key.is_some() { "key" } else { "file" }
    );

    let bar = Bar::new("Verifying");
    let verdict = match &bundle.challenge {
        Some(challenge) => {
            verifier.verify(&bundle.exchange, challenge, bundle.opening, &|done, total| bar.set(done, total))?
        }
        None => verifier.check(&bundle.exchange)?,
    };
    ensure!(verdict.verdict != Outcome::Unaudited, "the bundle's receipt holds, but it has no audit to verify");
    if let Some(path) = html {
        // A receipt that is rejected may have no plan.
        let coverage = bundle.challenge.and_then(|challenge| verifier.coverage(&bundle.exchange, &challenge).ok());
        page::write_audit(path, &verdict, coverage.as_ref())?;
    }
    Ok(verdict)
}

fn run(Cli { command, json }: Cli) -> Result<ExitCode> {
    let done = |result: Result<()>| result.map(|()| ExitCode::SUCCESS);
    match command {
        Command::Keygen(options) => done(keygen::run(&options, json)),
        Command::Inspect { file } => done(inspect::run(&file, json)),
        Command::Chat(options) => {
            chat::run(&options, json).and_then(|(verdict, is_shown)| report::verdict(&verdict, json, is_shown))
        }
        Command::Verify { bundle, trust, html } => {
            report::verdict(&verify(&bundle, &trust, html.as_deref())?, json, false)
        }
        Command::Proxy(options) => done(proxy::run(&options)),
        Command::Providers(options) => done(proxy::providers(&options, json)),
        Command::ServeAudits(options) => done(fleet::serve(&options)),
        Command::Archive(options) => done(fleet::archive(&options)),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.json;
    run(cli).unwrap_or_else(|error| report::error(&error, json))
}
