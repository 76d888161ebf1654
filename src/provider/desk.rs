//! Answers audits. It needs the weights, the signing key and a shelf, but no engine, so it can be a process of its own.

use super::folder::Directory;
use super::geometry::Geometry;
use super::metrics::{Counter, Histogram, Report};
use super::opening::Opening;
use super::packing::Packing;
use super::shelf::{Held, Shelf};
use super::signing;
use super::sync::{Mutex, lock};
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::model::Model;
use crate::replay::{Layout, Setup};
use crate::wire::{Challenge, Plan, ReceiptId, SignedReceipt, Specs};
use crate::{Error, Result};
use ed25519_dalek::SigningKey;
use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// A quarter of the cores, so that an engine beside it keeps the rest.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4))
}

/// What has been opened of one receipt.
#[derive(Default)]
struct Spent {
    cells: u64,
    challenges: HashSet<Digest>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub openings: Histogram,
    pub opened_bytes: Counter,
    pub failures: Counter,
    pub refusals: Counter,
    releases: Counter,
}

/// Opens the receipts on some shelves. All its methods may be called from any thread.
pub struct Desk {
    /// Searched in order.
    shelves: Vec<Box<dyn Shelf>>,
    pub(super) signers: Vec<SigningKey>,
    pub(super) models: Vec<Arc<Model>>,
    /// Models that a ring named, each with the end of the last window that needed it.
    named_models: Mutex<Vec<(Arc<Model>, u64)>>,
    threads: usize,
    /// By the end of the window, and the receipt.
    spent: Mutex<BTreeMap<(u64, Digest), Spent>>,
    pub(super) info: Option<serde_json::Value>,
    pub(super) counts: Counts,
}

fn not_found() -> Error {
    Error::NotFound("no open receipt has this id and token".into())
}

impl Desk {
    /// A desk without shelves, whose openings share some threads for each model. Zero means a quarter of the cores.
    pub fn new(threads: usize) -> Self {
        Self {
            shelves: Vec::new(),
            signers: Vec::new(),
            models: Vec::new(),
            named_models: Mutex::default(),
            threads: if threads == 0 { default_threads() } else { threads },
            spent: Mutex::default(),
            info: None,
            counts: Counts::default(),
        }
    }

    /// The desk of a router: for a directory that providers will share, which is created with its key if need be.
    pub fn for_router(directory: &Path) -> Result<Self> {
        signing::load_or_create(directory)?;
        let mut desk = Self::new(0);
        desk.add_directory(directory).map(|()| desk)
    }

    /// Adds the rings and the signing key in a server's directory.
    pub fn add_directory(&mut self, directory: &Path) -> Result<()> {
        self.add_signing_key(&signing::path_in(directory))?;
        self.add_shelf(Directory(directory.into()));
        Ok(())
    }

    /// Adds a shelf, to be searched after the others.
    pub fn add_shelf(&mut self, shelf: impl Shelf + 'static) {
        self.shelves.push(Box::new(shelf));
    }

    /// Adds the key in a file. An opening is signed with its receipt's key.
    pub fn add_signing_key(&mut self, path: &Path) -> Result<()> {
        signing::load(path).map(|key| self.signers.push(key))
    }

    /// Adds a model. One that a ring's receipt needs is otherwise read from where its engine had it.
    pub fn add_model(&mut self, mut model: Model) -> Result<()> {
        model.limit_threads(self.threads).map(|()| self.models.push(Arc::new(model)))
    }

    /// A receipt whose window has not passed. A shelf that fails matters only if no other has it.
    pub(super) fn find(&self, id: ReceiptId) -> Result<Held> {
        let mut error = not_found();
        for shelf in &self.shelves {
            match shelf.find(id) {
                Ok(Some(held)) if crate::now() <= held.manifest.open_until() => return Ok(held),
                Ok(_) => {}
                Err(cause) => error = cause,
            }
        }
        Err(error)
    }

    fn find_by_token(&self, token: &[u8; 32]) -> Result<Held> {
        let held = self.find(ReceiptId::from_token(token))?;
        (held.manifest.contents.token == Domain::TOKEN.hash(token)).then_some(held).ok_or_else(not_found)
    }

    fn model_for(&self, held: &Held, identity: Digest) -> Result<Arc<Model>> {
        let is_it = |model: &Model| model.description().identity == identity;
        if let Some(model) = self.models.iter().find(|model| is_it(model)) {
            return Ok(model.clone());
        }
        let (mut named, until) = (lock(&self.named_models), held.manifest.open_until());
        if let Some((model, needed_until)) = named.iter_mut().find(|(model, _)| is_it(model)) {
            *needed_until = until.max(*needed_until);
            return Ok(model.clone());
        }
        let path =
            held.manifest.contents.model_path.as_deref().map(|path| Path::new(std::ffi::OsStr::from_bytes(path)));
        let model = path.and_then(|path| Model::open(path, &|_, _| {}).ok()).filter(is_it);
        let mut model =
            model.ok_or_else(|| Error::Failed(format!("this node lacks the model {}", hex::encode(identity))))?;
        model.limit_threads(self.threads)?;
        named.retain(|&(_, needed_until)| crate::now() <= needed_until);
        named.push((Arc::new(model), until));
        Ok(named[named.len() - 1].0.clone())
    }

    /// Charges a challenge to its receipt's budget, unless it has been before.
    fn charge(
        &self,
        SignedReceipt { receipt, id, .. }: &SignedReceipt,
        challenge: &Challenge,
        cells: u64,
    ) -> Result<()> {
        let mut all = lock(&self.spent);
        *all = all.split_off(&(crate::now().min(receipt.open_until), Digest::default()));
        let spent = all.entry((receipt.open_until, *id)).or_default();
        if !spent.challenges.contains(&challenge.digest()) {
            let left = receipt.budget - spent.cells;
            require!(cells <= left, "the audit opens {cells} cells, and the receipt has {left} left");
            spent.cells += cells;
            spent.challenges.insert(challenge.digest());
        }
        Ok(())
    }

    /// Accepts the body of an audit request.
    pub fn open(self: &Arc<Self>, body: &[u8]) -> Result<Opening> {
        self.try_open(body).inspect_err(|error| match error.status() {
            500.. => self.counts.failures.add(1),
            _ => self.counts.refusals.add(1),
        })
    }

    fn try_open(self: &Arc<Self>, body: &[u8]) -> Result<Opening> {
        let (start, (challenge, token)) = (std::time::Instant::now(), Challenge::from_body(body)?);
        let held = self.find_by_token(&token)?;
        let signed @ SignedReceipt { receipt, .. } = &held.manifest.signed;
        if signed.id != challenge.receipt {
            return Err(not_found());
        }
        let signer = self.signers.iter().find(|key| key.verifying_key().as_bytes() == &receipt.signer);
        let signer = signer.ok_or_else(|| {
            Error::Failed(format!("this node lacks the signing key of {}", hex::encode(receipt.signer)))
        })?;
        let other_version = || Error::Failed("this node cannot read the trace: another version recorded it".into());
        let specs: Specs = serde_json::from_str(&receipt.specs).map_err(|_| other_version())?;
        let model = self.model_for(&held, specs.model.identity)?;
        let layout = Layout::new(model.description(), specs.model.profile.parse().map_err(|_| other_version())?);
        let cache = specs.model.kv_type.parse().map_err(|_| other_version())?;
        let layout = Layout { setup: Setup::new(model.description(), cache, receipt.context)?, ..layout };
        let geometry = held.manifest.contents.geometry;
        let compact = Geometry::new(&layout) != geometry;
        let packing = Packing::new(model.description(), layout, compact);
        if Geometry::new(&packing.kept) != geometry {
            return Err(other_version());
        }

        let extents = receipt.choices.iter().map(|choice| receipt.extent(choice));
        let plans = Plan::for_choices(&challenge, &packing.layout, extents)?;
        self.charge(signed, &challenge, plans.iter().map(Plan::cells).sum())?;
        Opening::new(self.clone(), (model, packing, signer.clone()), held, &challenge, plans, start)
    }

    /// Accepts the body with which a client says that it will not audit a receipt.
    pub fn release(&self, body: &[u8]) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Body {
            #[serde(with = "hex")]
            token: [u8; 32],
        }
        let Body { token } = serde_json::from_slice(body).map_err(|error| {
            Error::Invalid(format!("a release is a JSON object with the receipt's `token`: {error}"))
        })?;
        let id = self.find_by_token(&token)?.manifest.id();
        self.shelves.iter().try_for_each(|shelf| shelf.release(id)).map(|()| self.counts.releases.add(1))
    }

    /// Its metrics, in Prometheus' text format.
    pub fn metrics(&self) -> String {
        let (Counts { openings, opened_bytes, failures, refusals, releases }, mut report) =
            (&self.counts, Report::default());
        report.histogram("opening", "From a challenge to the last byte of its opening.", openings);
        report.counter("opened_bytes", "Bytes of openings.", opened_bytes);
        report.counter("failed_openings", "Challenges that met damage, or lacked a model, key or archive.", failures);
        report.counter("refused_openings", "Challenges that were malformed, unknown, late or over budget.", refusals);
        report.counter("releases", "Receipts that their clients let go.", releases);
        report.0
    }
}
