//! The engine's side: record, commit, open.

mod batch;
mod committer;
mod desk;
mod draws;
mod folder;
mod geometry;
#[cfg(test)]
mod interleavings;
mod manifest;
mod metrics;
mod opening;
mod order;
mod packing;
mod page;
mod ring;
mod routes;
mod session;
mod shelf;
mod signing;
mod store;
mod sync;
mod trace;

pub use batch::{Batch, Row};
pub use desk::Desk;
pub use folder::Folder;
pub use manifest::{Block, Manifest};
pub use opening::Opening;
pub use routes::Answer;
pub use session::{Prefix, Session, Step};
pub use shelf::{Blocks, Held, Shelf};

use crate::error::require;
use crate::model::Model;
use crate::replay::{self, Layout, PAGE_POSITIONS, Profile};
use crate::spec::Language;
use crate::{Error, Result, wire};
use committer::Committer;
use geometry::Geometry;
use metrics::{Counter, Histogram, Report};
use packing::Packing;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use store::Store;
use sync::{Mutex, lock};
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
    /// The types of its KV cache.
    pub cache: replay::Cache,
    /// Holds the ring and the signing key.
    pub directory: PathBuf,
    /// Sets this ring apart from those of other providers, with which it shares the directory and its key.
    pub ring_name: Option<String>,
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
    /// Keeps only the low bits of the attention outputs' codes, where the profile, the cache and the context allow it. A
    /// token then takes about a fifth less, and an engine that computes something else gets no opening at all.
    pub compact: bool,
}

impl Config {
    /// The defaults for a model and a directory.
    pub fn new(model_path: PathBuf, directory: PathBuf) -> Self {
        Self {
            model_name: model_path.file_name().unwrap_or_default().to_string_lossy().into(),
            model_path,
            chat_template: None,
            profile: Profile::GgmlCpu,
            cache: replay::Cache::default(),
            directory,
            ring_name: None,
            ring_bytes: 4 << 30,
            window: Duration::from_secs(120),
            deep_positions: 1024,
            context: u32::MAX,
            threads: desk::default_threads(),
            compact: false,
        }
    }
}

/// One model's traces and receipts. All its methods may be called from any thread.
pub struct Provider {
    config: Config,
    model: Arc<Model>,
    language: Language,
    packing: Arc<Packing>,
    geometry: Geometry,
    signing_key: ed25519_dalek::SigningKey,
    store: Store,
    committer: Committer,
    /// The traces being recorded, by the engine's sequence id.
    live: Mutex<HashMap<i32, Arc<Mutex<Trace>>>>,
    desk: Arc<Desk>,
    refusals: Counter,
    commit_lag: Histogram,
}

impl Provider {
    /// Reads the model, and takes the directory, creating it and a signing key where needed. Receipts that an
    /// earlier provider gave there stay open.
    pub fn new(mut config: Config) -> Result<Arc<Self>> {
        let least = wire::MIN_WINDOW;
        require!(config.window.as_secs() >= least, "clients reject an audit window of less than {least} seconds");
        let mut model = Model::open(&config.model_path, &|_, _| {})?;
        model.limit_threads(config.threads)?;
        let description = model.description().clone();
        config.profile.admit(&description, config.cache)?;
        replay::check_system_rope(&description)?;
        let shape = description.shape;
        config.context = config.context.min(shape.context as u32);

        let setup = replay::Setup::new(&description, config.cache, config.context)?;
        let layout = Layout { setup, ..Layout::new(&description, config.profile) };
        let compact = config.compact && Packing::can_be_compact(&layout, config.context);
        let packing = Arc::new(Packing::new(&description, layout, compact));
        let mut language = Language::new(description);
        config.chat_template.iter().try_for_each(|source| language.pin_template(source))?;
        config.model_path = std::path::absolute(&config.model_path).map_err(Error::io(&config.model_path))?;

        let (folder, geometry) =
            (Folder::create(&config.directory, config.ring_name.as_deref())?, Geometry::new(&packing.kept));
        let store = Store::open(folder.clone(), config.ring_bytes, geometry.slot_bytes(), config.window.as_secs())?;
        let (model, signing_key) = (Arc::new(model), signing::load_or_create(&config.directory)?);
        let info = serde_json::json!({
            "model": hex::encode(language.description.identity),
            "name": config.model_name,
            "profile": config.profile.name(),
            "signer": hex::encode(signing_key.verifying_key()),
            "window": config.window.as_secs(),
            "context": config.context,
            "deep_positions": config.deep_positions,
        });
        let mut desk = Desk::new(config.threads);
        (desk.info, desk.signers, desk.models) = (Some(info), vec![signing_key.clone()], vec![model.clone()]);
        desk.add_shelf(folder);
        Ok(Arc::new(Self {
            committer: Committer::start()?,
            live: Mutex::default(),
            desk: Arc::new(desk),
            refusals: Counter::default(),
            commit_lag: Histogram::default(),
            signing_key,
            language,
            store,
            config,
            model,
            packing,
            geometry,
        }))
    }

    /// What answers audits of its receipts.
    pub fn desk(&self) -> &Arc<Desk> {
        &self.desk
    }

    /// Accepts the body of an audit request.
    pub fn open(&self, body: &[u8]) -> Result<Opening> {
        self.desk.open(body)
    }

    /// How many replies wait for room in the ring.
    fn waiting(&self) -> usize {
        lock(&self.live).values().filter(|trace| lock(trace).is_waiting).count()
    }

    fn all_are_waiting(&self) -> bool {
        lock(&self.live).values().all(|trace| lock(trace).is_waiting)
    }

    /// Seconds after which a request that was turned away may find room. Clients and archives can make it sooner.
    pub fn retry_after(&self) -> u32 {
        self.store.next_expiry().map_or(1, |until| (until + 1).saturating_sub(crate::now()).clamp(1, 120) as u32)
    }

    fn refuse(&self) -> Error {
        self.refusals.add(1);
        Error::Busy(format!("the trace ring is full; try again in {} s", self.retry_after()))
    }

    /// Its own and its desk's metrics, in Prometheus' text format.
    pub fn metrics(&self) -> String {
        let (receipts, mut is_used) = self.store.promised();
        lock(&self.live).values().for_each(|trace| lock(trace).slots().for_each(|slot| is_used[slot.index] = true));
        let bytes = |slots: usize| slots * self.geometry.slot_bytes();
        let used = is_used.iter().filter(|&&is_used| is_used).count();

        let mut report = Report::default();
        report.gauge("ring_bytes", "The size of the trace ring.", bytes(is_used.len()));
        report.gauge("ring_used_bytes", "What open receipts and replies under way hold of it.", bytes(used));
        report.gauge("open_receipts", "Receipts that only the ring can open.", receipts);
        report.gauge("waiting_replies", "Replies that wait for room in the ring.", self.waiting());
        report.counter("refusals", "Requests that were turned away for want of room.", &self.refusals);
        report.gauge("commit_backlog", "Jobs that wait for the hashing thread.", self.committer.backlog());
        report.histogram("commit_lag", "From a reply's last token to its commitment.", &self.commit_lag);
        report.0 + &self.desk.metrics()
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What is recorded for each position.
    pub fn layout(&self) -> &Layout {
        &self.packing.layout
    }

    /// One line for an operator's log.
    pub fn summary(&self) -> String {
        let (tokens, window) = (self.store.capacity() * PAGE_POSITIONS, self.config.window.as_secs());
        format!(
            "model {}, profile {}, signer {}; the ring holds {tokens} tokens at {} bytes each, which sustains {} tokens/s \
             with a window of {window} s",
            hex::encode(self.language.description.identity),
            self.config.profile.name(),
            hex::encode(self.signing_key.verifying_key()),
            self.packing.kept.position_bytes(),
            tokens as u64 / window,
        )
    }
}
