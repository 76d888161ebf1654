//! The `commitllm` command.

mod chat;
mod files;
mod http;
mod inspect;
mod report;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use commitllm::replay::Profile;
use commitllm::verifier::{Key, Outcome, Policy, Verdict, Verifier};
use commitllm::wire::Bundle;
use report::Bar;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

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
    Keygen {
        /// The GGUF file, or any part of a split one
        model: PathBuf,
        /// Where to write the key
        #[arg(short, long, value_name = "KEY")]
        output: PathBuf,
        /// Replace the key if it exists
        #[arg(long)]
        force: bool,
    },
    /// Ask a server, and audit its answer
    Chat(chat::Options),
    /// Check a saved audit again
    Verify {
        /// A file from `chat --save`
        bundle: PathBuf,
        #[command(flatten)]
        trust: Trust,
    },
    /// Show what a model, key, bundle, receipt or response holds, without verifying it
    Inspect {
        /// The file
        file: PathBuf,
    },
}

/// What to verify against.
#[derive(Args)]
struct Trust {
    /// A key from `keygen`
    #[arg(long, required_unless_present = "model", conflicts_with = "model")]
    key: Option<PathBuf>,
    /// The model's own weights, in place of a key
    #[arg(long, value_name = "MODEL.gguf")]
    model: Option<PathBuf>,
    /// Accept only receipts signed by this public key
    #[arg(long, value_name = "HEX", value_parser = |text: &str| <[u8; 32] as hex::FromHex>::from_hex(text))]
    signer: Option<[u8; 32]>,
    /// Expect this Jinja chat template, in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Accept a reply that a server's context of at least this many tokens cut short
    #[arg(long, value_name = "TOKENS")]
    min_context: Option<u32>,
    /// Also accept a numerics profile with wider bounds than the CPU's: ggml-cuda
    #[arg(long, value_name = "NAME")]
    allow_profile: Option<Profile>,
}

impl Trust {
    fn verifier(&self) -> Result<Verifier> {
        let mut verifier = match (&self.key, &self.model) {
            (Some(path), _) => Key::decode(&files::map(path)?)
                .and_then(Verifier::from_key)
                .with_context(|| path.display().to_string())?,
            (None, model) => {
                Verifier::from_model(files::model(model.as_deref().context("name a --key or a --model")?)?)
            }
        };
        if let Some(path) = &self.chat_template {
            let name = || path.display().to_string();
            let source = files::text(std::fs::File::open(path).with_context(name)?).with_context(name)?;
            verifier.pin_template(&source).with_context(name)?;
        }
        let defaults = Policy::default();
        verifier.policy = Policy {
            signer: self.signer,
            min_context: self.min_context.unwrap_or(defaults.min_context),
            allowed_profile: self.allow_profile.unwrap_or(defaults.allowed_profile),
            ..defaults
        };
        Ok(verifier)
    }
}

fn keygen(model: &Path, output: &Path, force: bool, json: bool) -> Result<()> {
    let mut file = files::Draft::new(output, commitllm::wire::envelope::Kind::Key, force)?;
    let (model, bar) = (files::model(model)?, Bar::new("Making the key"));
    let key = Key::generate(&model, &|done, total| bar.set(done, total))?.encode();
    drop(bar);
    std::io::Write::write_all(&mut file, &key).with_context(|| output.display().to_string())?;
    file.keep()?;

    let identity = hex::encode(model.description().identity);
    match json {
        true => report::print(&format!("{}\n", serde_json::json!({"model": identity, "bytes": key.len()}))),
        false => report::print(&format!(
            "Wrote {} ({:.1} MB) for the model {identity}.\nKeep it secret from the provider.\n",
            output.display(),
            key.len() as f64 / 1e6
        )),
    }
}

fn verify(path: &Path, trust: &Trust) -> Result<Verdict> {
    let bytes = files::map(path)?;
    let bundle = Bundle::decode(&bytes).with_context(|| path.display().to_string())?;
    let verifier = trust.verifier()?;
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
    Ok(verdict)
}

fn run(Cli { command, json }: Cli) -> Result<ExitCode> {
    let (verdict, text_is_shown) = match command {
        Command::Keygen { model, output, force } => {
            return keygen(&model, &output, force, json).map(|()| ExitCode::SUCCESS);
        }
        Command::Inspect { file } => return inspect::run(&file, json).map(|()| ExitCode::SUCCESS),
        Command::Chat(options) => chat::run(&options, json)?,
        Command::Verify { bundle, trust } => (verify(&bundle, &trust)?, false),
    };
    report::verdict(&verdict, json, text_is_shown)
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.json;
    run(cli).unwrap_or_else(|error| report::error(&error, json))
}
