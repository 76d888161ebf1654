//! The engine's side: record, commit, open.

mod batch;
mod committer;
mod draws;
mod opening;
mod order;
mod page;
mod ring;
mod session;
mod signing;
mod store;
mod trace;

pub use batch::{Batch, Row};
pub use opening::Opening;
pub use session::{Prefix, Session, Step};

use crate::error::{refuse, require};
use crate::model::Model;
use crate::replay::{self, Layout, PAGE_POSITIONS, Profile};
use crate::spec::Language;
use crate::{Result, wire};
use committer::Committer;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use store::Store;
use trace::Trace;

/// How a provider is set up.
pub struct Config {
    /// The GGUF file that the engine runs, or any part of it.
    pub model_path: PathBuf,
    /// What responses call the model.
    pub model_name: String,
    /// The operator's own chat template, in place of the model's. Clients have to pin it.
    pub chat_template: Option<String>,
    /// What the engine does with its numbers.
    pub profile: Profile,
    /// Holds the ring and the signing key.
    pub directory: PathBuf,
    /// The size of the ring.
    pub ring_bytes: u64,
    /// How long a receipt can be opened.
    pub window: Duration,
    /// Positions of a response that deep audits may open, beyond a few full audits.
    pub deep_positions: u32,
    /// The most tokens that the engine fits in one sequence.
    pub context: u32,
    /// Threads that compute openings.
    pub threads: usize,
}

impl Config {
    /// The defaults for a model and a directory.
    pub fn new(model_path: PathBuf, directory: PathBuf) -> Self {
        Self {
            model_name: model_path.file_name().unwrap_or_default().to_string_lossy().into(),
            model_path,
            chat_template: None,
            profile: Profile::GgmlCpu,
            directory,
            ring_bytes: 4 << 30,
            window: Duration::from_secs(120),
            deep_positions: 1024,
            context: u32::MAX,
            threads: std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4)),
        }
    }
}

/// One model's traces and receipts. All its methods may be called from any thread.
pub struct Provider {
    config: Config,
    model: Model,
    language: Language,
    layout: Arc<Layout>,
    signing_key: ed25519_dalek::SigningKey,
    store: Store,
    committer: Committer,
    /// The traces being recorded, by the engine's sequence id.
    live: Mutex<HashMap<i32, Arc<Mutex<Trace>>>>,
}

/// A panic elsewhere must not stop the provider: a trace that it left incomplete fails its own checks.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl Provider {
    /// Reads the model, and takes the directory, creating it and a signing key where needed.
    pub fn new(mut config: Config) -> Result<Arc<Self>> {
        let least = wire::MIN_WINDOW;
        require!(config.window.as_secs() >= least, "clients reject an audit window of less than {least} seconds");
        let mut model = Model::open(&config.model_path, &|_, _| {})?;
        model.limit_threads(config.threads)?;
        let description = model.description().clone();
        config.profile.admit(&description)?;
        let shape = description.shape;
        if shape.rope_base.powf(-2.0 / shape.head_size as f32) != replay::rope_step(&shape) {
            refuse!("this system's `powf`, which rounds the RoPE step of base {} the other way", shape.rope_base);
        }
        config.context = config.context.min(shape.context as u32);

        let layout = Arc::new(Layout::new(&description, config.profile));
        let mut language = Language::new(description);
        config.chat_template.iter().try_for_each(|source| language.pin_template(source))?;
        let ring = ring::Ring::create(&config.directory, config.ring_bytes, PAGE_POSITIONS * layout.position_bytes())?;
        Ok(Arc::new(Self {
            signing_key: signing::load_or_create(&config.directory)?,
            language,
            store: Store::new(ring),
            committer: Committer::start()?,
            live: Mutex::default(),
            config,
            model,
            layout,
        }))
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What is recorded for each position.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// One line for an operator's log.
    pub fn summary(&self) -> String {
        let (tokens, window) = (self.store.capacity() * PAGE_POSITIONS, self.config.window.as_secs());
        format!(
            "model {}, profile {}, signer {}; the ring holds {tokens} tokens at {} bytes each, which sustains {} tokens/s \
             with a window of {window} s",
            hex::encode(self.language.description.identity),
            self.layout.profile.name(),
            hex::encode(self.signing_key.verifying_key()),
            self.layout.position_bytes(),
            tokens as u64 / window,
        )
    }
}
