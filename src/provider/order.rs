//! What the choices of one request share: its job, its response, and in the end its receipt.

use super::Provider;
use super::manifest::Contents;
use super::ring::Slot;
use super::store::Entry;
use super::sync::{Mutex, lock};
use super::trace::Sealed;
use crate::Result;
use crate::error::require;
use crate::hash::Domain;
use crate::replay::PAGE_POSITIONS;
use crate::spec::{self, Job, Output, Request, Route};
use crate::wire::{Choice, ModelSpec, Plan, Receipt, ReceiptId, ResponseWriter, Specs, Ticket, Usage};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

/// Full audits that every receipt allows, besides its deep positions.
const FULL_AUDITS: u64 = 16;

pub struct Order {
    pub provider: Arc<Provider>,
    pub job: Job,
    pub stream: bool,
    pub reuse_prefix: bool,
    pub id: ReceiptId,
    token: [u8; 32],
    state: Mutex<State>,
}

struct State {
    writer: ResponseWriter,
    claimed: BTreeSet<usize>,
    /// For the choices that have not begun.
    spare: Vec<Slot>,
    /// How many have had their share.
    forks: usize,
    finished: BTreeMap<usize, (Sealed, Output)>,
}

impl Order {
    pub fn new(provider: &Arc<Provider>, route: Route, body: &[u8]) -> Result<Self> {
        let (Provider { language, config, store, .. }, now) = (&**provider, crate::now());
        let request = Request::parse(route, body, &language.description)?;
        let job = language.resolve(&request, request.date.unwrap_or(spec::date_of(now)))?;
        let (length, context, ring) = (job.prompt.len(), config.context as usize, store.capacity() * PAGE_POSITIONS);
        require!(length < context, "the prompt has {length} tokens, and the server's context holds {context}");
        require!(length <= ring, "the prompt has {length} tokens, and the server's trace ring holds {ring}");

        let token = crate::random()?;
        let (id, Request { stream, reuse_prefix, .. }) = (ReceiptId::from_token(&token), request);
        let writer = ResponseWriter::new(route, stream, &id.0, &config.model_name, now);
        let state = Mutex::new(State {
            writer,
            claimed: BTreeSet::new(),
            spare: Vec::new(),
            forks: 0,
            finished: BTreeMap::new(),
        });
        Ok(Self { provider: provider.clone(), job, stream, reuse_prefix, id, token, state })
    }

    pub fn set_aside(&self, slots: Vec<Slot>) {
        lock(&self.state).spare.extend(slots);
    }

    /// Up to `most` of the slots that were set aside, and no more than one choice's share.
    pub fn take_share(&self, most: usize) -> Vec<Slot> {
        let mut state = lock(&self.state);
        state.forks += 1;
        let share = state.spare.len() / (self.job.output.choices as usize).saturating_sub(state.forks).max(1);
        state.spare.drain(..share.min(most)).collect()
    }

    pub fn claim(&self, choice: usize) -> Result<()> {
        let is_free = choice < self.job.output.choices as usize && lock(&self.state).claimed.insert(choice);
        require!(is_free, "the request has no choice {choice}, or it is taken");
        Ok(())
    }

    pub fn chunk(&self, choice: usize, added: &Output) -> String {
        lock(&self.state).writer.chunk(choice, added)
    }

    /// Takes a finished choice, and returns what to send for it. The last one brings the receipt.
    pub fn finish(&self, choice: usize, sealed: Sealed, output: Output, extra: Map<String, Value>) -> Result<String> {
        let (mut state, ending) = (lock(&self.state), output.ending());
        state.finished.insert(choice, (sealed, output));
        if state.finished.len() < self.job.output.choices as usize {
            return Ok(state.writer.chunk(choice, &ending));
        }
        let (traces, outputs): (Vec<_>, Vec<_>) = std::mem::take(&mut state.finished).into_values().unzip();
        let usage = Usage::new(self.job.prompt.len(), traces.iter().map(|trace| trace.kept.draws.ends.len()).sum());
        let ticket = self.sign(traces, &outputs)?;
        Ok(state.writer.end(&outputs, choice, usage, &ticket, extra))
    }

    /// Signs the receipt, and writes down where its traces are before anyone can hold it.
    fn sign(&self, traces: Vec<Sealed>, outputs: &[Output]) -> Result<Ticket> {
        let (Provider { config, store, signing_key, language, .. }, job) = (&*self.provider, &self.job);
        let layout = self.provider.layout();
        let model = ModelSpec::new(&language.description, layout);
        let specs = Specs { input: job.input.clone(), model, decode: job.decode.clone(), output: job.output.clone() };
        let choices = traces.iter().zip(outputs).map(|(trace, output)| Choice {
            tokens: trace.reusable.tokens[job.prompt.len()..].to_vec(),
            output: output.digest(),
            trace_root: trace.trace_root,
            kv_root: trace.kv_root,
            draw_bytes: trace.kept.draws.size() as u64,
        });
        let budget =
            FULL_AUDITS * Plan::full_cells(layout) + u64::from(config.deep_positions) * layout.segments() as u64;
        let issued_at = crate::now();
        let receipt = Receipt {
            nonce: job.nonce,
            specs: serde_json::to_string(&specs).expect("specs always encode"),
            prompt_tokens: job.prompt.len() as u32,
            prompt: Receipt::prompt_digest(&job.prompt),
            context: config.context,
            choices: choices.collect(),
            issued_at,
            open_until: issued_at + config.window.as_secs(),
            budget: budget * traces.len() as u64,
            signer: signing_key.verifying_key().to_bytes(),
        };
        let mut contents = Contents {
            token: Domain::TOKEN.hash(&self.token),
            receipt: receipt.sign(signing_key).1,
            geometry: self.provider.geometry,
            model_path: Some(config.model_path.as_os_str().as_bytes().into()),
            prompt: job.prompt.clone(),
            choices: Vec::new(),
        };
        let mut entry = Entry { id: self.id, slots: Vec::new(), traces: Vec::new() };
        for Sealed { reusable, slots, kept, .. } in traces {
            contents.choices.push(kept);
            entry.slots.extend(slots);
            entry.traces.push(reusable);
        }
        store.insert(entry, receipt.open_until, &contents.encode())?;
        Ok(Ticket { receipt: contents.receipt, token: self.token })
    }
}
