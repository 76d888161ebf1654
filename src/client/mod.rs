//! Stands between an application and its providers: adds nonces, checks every receipt, audits some, and remembers who
//! was caught. It does no networking. The proxy and the bindings carry out the [`Action`]s of a [`Call`].

mod audit;
mod call;
mod delivery;
mod endpoint;
mod ledger;
mod relay;
mod watch;

pub use audit::{Attempt, Audit, PATIENCE};
pub use call::{Action, Call};
pub use delivery::{Delivery, Report, Tally, VERDICT};
pub use endpoint::Endpoint;
pub use ledger::{Ledger, Standing};

use crate::error::require;
use crate::verifier::Verifier;
use crate::wire::Level;
use crate::{Error, Result};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// How a client audits.
#[derive(Clone)]
pub struct Settings {
    /// Holds each provider's signing key and standing, and the bundles of rejections.
    pub directory: PathBuf,
    /// The share of responses to audit.
    pub audit_rate: f64,
    /// How much an audit opens. Where a receipt or the byte budget allows less, it opens the most that they do.
    pub level: Level,
    /// Whether streamed text waits for the verdict too.
    pub hold: bool,
    /// The largest opening to fetch. A response whose routine audit would be larger is unsupported.
    pub byte_budget: u64,
}

impl Settings {
    /// The defaults for a directory.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, audit_rate: 0.05, level: Level::Routine, hold: false, byte_budget: u64::MAX }
    }
}

/// Any number of calls, to any providers, may share it from any threads.
pub struct Client {
    settings: Settings,
    /// By the `model` that requests name.
    verifiers: Vec<(String, Arc<Verifier>)>,
    ledger: Ledger,
    /// For each audit under way, its provider and the time from which it is overdue.
    pending: Mutex<Vec<(String, Weak<AtomicU64>)>>,
}

impl Client {
    /// Takes a verifier for each model, under the name that requests give as `model`. One without a name serves all
    /// requests that name no other.
    pub fn new(settings: Settings, verifiers: Vec<(String, Arc<Verifier>)>) -> Result<Arc<Self>> {
        require!((0.0..=1.0).contains(&settings.audit_rate), "the audit rate must be from 0 to 1");
        require!(!verifiers.is_empty(), "a client needs a key");
        for (index, (name, _)) in verifiers.iter().enumerate() {
            require!(verifiers[..index].iter().all(|(other, _)| other != name), "two keys are for the model {name:?}");
        }
        let ledger = Ledger::open(&settings.directory)?;
        Ok(Arc::new(Self { settings, verifiers, ledger, pending: Mutex::default() }))
    }

    /// What it remembers of providers.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The request chooses the key. A provider that could would choose the cheapest model's.
    fn verifier_for(&self, model: &str) -> Result<Arc<Verifier>> {
        let named = |name: &str| self.verifiers.iter().find(|(own, _)| own == name);
        named(model).or(named("")).map(|(_, verifier)| verifier.clone()).ok_or_else(|| {
            let names: Vec<_> = self.verifiers.iter().map(|(name, _)| name).collect();
            Error::Invalid(format!("there is no key for the model {model:?}, only for {names:?}"))
        })
    }

    /// Decides whether to audit a response that has come whole. If so, the audit keeps what this returns, and sets it
    /// to zero when an attempt fails. While one audit of a provider is overdue, all its responses are audited, or it
    /// could stall each audit until the application asks again.
    fn draw_audit(&self, provider: &str) -> Result<Option<Arc<AtomicU64>>> {
        let chance = (u64::from_le_bytes(crate::random()?.as_chunks().0[0]) >> 11) as f64 / (1_u64 << 53) as f64;
        let (mut pending, now) = (self.pending.lock().unwrap_or_else(PoisonError::into_inner), crate::now());
        pending.retain(|(_, due)| due.strong_count() > 0);
        let mut own = pending.iter().filter(|(other, _)| other == provider).filter_map(|(_, due)| due.upgrade());
        let due = match chance < self.settings.audit_rate {
            true => now + PATIENCE.as_secs(),
            // Otherwise a slow link would keep itself fully audited.
            false if own.any(|due| due.load(Ordering::Relaxed) <= now) => u64::MAX,
            false => return Ok(None),
        };
        let due = Arc::new(AtomicU64::new(due));
        pending.push((provider.into(), Arc::downgrade(&due)));
        Ok(Some(due))
    }
}
