//! What the choices of one request share: its job, its response, and in the end its receipt.

use super::store::{Budget, Committed, Sealed};
use super::{Provider, lock};
use crate::Result;
use crate::error::require;
use crate::hash::Domain;
use crate::replay::PAGE_POSITIONS;
use crate::spec::{self, Job, Output, Request, Route};
use crate::wire::{Choice, ModelSpec, Plan, Receipt, ResponseWriter, Specs, Ticket, Usage};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// Full audits that every receipt allows, besides its deep positions.
const FULL_AUDITS: u64 = 16;

pub struct Order {
    pub provider: Arc<Provider>,
    pub job: Job,
    pub stream: bool,
    pub reuse_prefix: bool,
    state: Mutex<State>,
}

struct State {
    writer: ResponseWriter,
    claimed: BTreeSet<usize>,
    finished: BTreeMap<usize, (Arc<Sealed>, Output)>,
}

impl Order {
    pub fn new(provider: &Arc<Provider>, route: Route, body: &[u8]) -> Result<Self> {
        let (Provider { language, config, store, .. }, now) = (&**provider, crate::now());
        let request = Request::parse(route, body, &language.description)?;
        let job = language.resolve(&request, request.date.unwrap_or(spec::date_of(now)))?;
        let (length, context, ring) = (job.prompt.len(), config.context as usize, store.capacity() * PAGE_POSITIONS);
        require!(length < context, "the prompt has {length} tokens, and the server's context holds {context}");
        require!(length <= ring, "the prompt has {length} tokens, and the server's trace ring holds {ring}");

        let writer = ResponseWriter::new(route, request.stream, &crate::random()?[..16], &config.model_name, now);
        let state = Mutex::new(State { writer, claimed: BTreeSet::new(), finished: BTreeMap::new() });
        Ok(Self { provider: provider.clone(), job, stream: request.stream, reuse_prefix: request.reuse_prefix, state })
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
        state.finished.insert(choice, (Arc::new(sealed), output));
        if state.finished.len() < self.job.output.choices as usize {
            return Ok(state.writer.chunk(choice, &ending));
        }
        let (traces, outputs): (Vec<_>, Vec<_>) = std::mem::take(&mut state.finished).into_values().unzip();
        let usage = Usage::new(self.job.prompt.len(), traces.iter().map(|trace| trace.extent.generated).sum());
        let ticket = self.sign(traces, &outputs)?;
        Ok(state.writer.end(&outputs, choice, usage, &ticket, extra))
    }

    /// Signs the receipt, and keeps its traces for its window.
    fn sign(&self, traces: Vec<Arc<Sealed>>, outputs: &[Output]) -> Result<Ticket> {
        let (Provider { config, layout, store, signing_key, language, .. }, job) = (&*self.provider, &self.job);
        let model = ModelSpec::new(&language.description, layout.profile);
        let specs = Specs { input: job.input.clone(), model, decode: job.decode.clone(), output: job.output.clone() };
        let choices = traces.iter().zip(outputs).map(|(trace, output)| Choice {
            tokens: trace.tokens[job.prompt.len()..].to_vec(),
            output: output.digest(),
            trace_root: trace.index.trace_root(),
            kv_root: trace.index.kv_root(),
            draw_bytes: trace.draws.size() as u64,
        });
        let budget =
            FULL_AUDITS * Plan::full_cells(layout) + u64::from(config.deep_positions) * layout.segments() as u64;
        let (issued_at, deadline) = (crate::now(), Instant::now() + config.window);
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
        let ((id, signed), token) = (receipt.sign(signing_key), crate::random()?);
        let budget = Mutex::new(Budget { left: receipt.budget, paid: Default::default() });
        store.insert(Committed {
            receipt: id,
            token: Domain::TOKEN.hash(&token).into(),
            choices: traces,
            deadline,
            budget,
        });
        Ok(Ticket { receipt: signed, token })
    }
}
