//! `commitllm keygen`.

use crate::files::{self, Draft};
use crate::report::{self, Bar};
use anyhow::{Context, Result};
use clap::Args;
use commitllm::model::Model;
use commitllm::replay::Profile;
use commitllm::verifier::Key;
use commitllm::wire::envelope::Kind;
use serde_json::json;
use std::io::Write;
use std::path::PathBuf;

#[derive(Args)]
pub struct Options {
    /// The GGUF file, any part of a split one, or the folder of a W8A8 checkpoint
    model: PathBuf,
    /// Where to write the key, or with --count the folder for the keys
    #[arg(short, long, value_name = "KEY")]
    output: PathBuf,
    /// Make this many keys in one pass over the weights, such as one for each install of an app
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=500))]
    count: Option<u16>,
    /// Replace the key if it exists
    #[arg(long)]
    force: bool,
    /// Make a smaller key, which cannot audit a provider on a GPU
    #[arg(long)]
    cpu_only: bool,
}

pub fn run(Options { model, output, count, force, cpu_only }: &Options, json: bool) -> Result<()> {
    let paths = match *count {
        None => vec![output.clone()],
        Some(count) => {
            std::fs::create_dir_all(output).with_context(|| format!("cannot make the folder {}", output.display()))?;
            (1..=count).map(|number| output.join(format!("{number:03}.key"))).collect()
        }
    };
    let drafts = paths.iter().map(|path| Draft::new(path, Kind::Key, *force)).collect::<Result<Vec<_>>>()?;
    let (model, bar, mut bytes) = (files::model(model, Model::stream)?, Bar::new("Making the key"), 0);
    let widest = if *cpu_only { Profile::GgmlCpu } else { Profile::GgmlCuda };
    let keys = Key::generate_for(&model, widest, drafts.len(), &|done, total| bar.set(done, total))?;
    drop(bar);
    for (mut draft, key) in drafts.into_iter().zip(keys) {
        let key = key.encode();
        bytes = key.len();
        draft.write_all(&key).with_context(|| output.display().to_string())?;
        draft.keep()?;
    }

    let (identity, output, size) = (hex::encode(model.description().identity), output.display(), bytes as f64 / 1e6);
    report::print(&match (json, count) {
        (true, _) => format!("{}\n", json!({"model": identity, "bytes": bytes, "count": paths.len()})),
        (false, None) => {
            format!("Wrote {output} ({size:.1} MB) for the model {identity}.\nKeep it secret from the provider.\n")
        }
        (false, Some(count)) => format!(
            "Wrote {count} keys of {size:.1} MB to {output} for the model {identity}.\nKeep them secret from the provider.\n"
        ),
    })
}
