//! One choice of a request with a nonce, from its prompt to its sealed trace.

use super::Provider;
use super::order::Order;
use super::page::Page;
use super::ring::Slot;
use super::sync::{Mutex, lock};
use super::trace::{RING_IS_FILLED, Trace};
use crate::error::require;
use crate::replay::PAGE_POSITIONS;
use crate::spec::{Draw, Job, Output, Reply, Request, Route, Sampler, TokenLogprobs};
use crate::wire::ReceiptId;
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::sync::Arc;
use std::time::Instant;

/// Reply tokens that get their room before a request is let in. A longer reply takes more as it grows.
const RESERVED_REPLY: usize = 256;

/// Cached K and V that the engine would like to reuse.
#[derive(Clone, Copy, Default)]
pub struct Prefix {
    /// What [`Session::commit`] returned for the request that computed them.
    pub trace: u64,
    /// How many positions of that request the cache still holds unchanged.
    pub positions: usize,
}

/// What came of one set of logits.
pub struct Step {
    /// The token to go on with.
    pub token: u32,
    /// Whether the reply is over, so that [`Session::commit`] is next.
    pub done: bool,
    /// Bytes to send to the client now.
    pub chunk: String,
}

/// One choice of a request that gets a receipt. Its sequence is traced from when it starts until it is dropped.
pub struct Session {
    order: Arc<Order>,
    choice: usize,
    sampler: Sampler,
    reply: Reply,
    /// What has been taken from the reply.
    output: Output,
    trace: Arc<Mutex<Trace>>,
    sequence: Option<i32>,
    logits: Vec<f32>,
}

impl Provider {
    /// Takes on a request if it asks for a receipt, and gives its first choice.
    pub fn accept(self: &Arc<Self>, route: Route, body: &[u8]) -> Result<Option<Session>> {
        if !Request::is_in(body) {
            return Ok(None);
        }
        let mut session = Session::new(Arc::new(Order::new(self, route, body)?), 0)?;
        // A request that allows no first token is turned down before it costs anything.
        session.sampler.step()?;
        Ok(Some(session))
    }
}

impl Session {
    fn new(order: Arc<Order>, choice: usize) -> Result<Self> {
        order.claim(choice)?;
        let (job, provider) = (&order.job, &order.provider);
        Ok(Self {
            sampler: Sampler::new(job, &provider.language.description, choice as u32),
            reply: Reply::new(job, choice as u32, provider.config.context as usize),
            output: Output::default(),
            trace: Arc::new(Mutex::new(Trace::new(job.prompt.clone()))),
            sequence: None,
            logits: Vec::new(),
            order,
            choice,
        })
    }

    /// Another choice of the same request. The receipt needs each of them, once.
    pub fn choice(&self, index: usize) -> Result<Self> {
        Self::new(self.order.clone(), index)
    }

    /// The prompt and the specs.
    pub fn job(&self) -> &Job {
        &self.order.job
    }

    /// The id that the receipt will have.
    pub fn receipt_id(&self) -> ReceiptId {
        self.order.id
    }

    /// Whether the response is streamed.
    pub fn is_streamed(&self) -> bool {
        self.order.stream
    }

    /// Whether the client allows a cached prefix.
    pub fn may_reuse_prefix(&self) -> bool {
        self.order.reuse_prefix
    }

    /// The slots that a choice gets before it begins, if it shares its first `shared` positions.
    fn slots_needed(&self, shared: usize) -> usize {
        let (job, Provider { store, config, .. }) = (self.job(), &*self.order.provider);
        let positions = job.prompt.len() + RESERVED_REPLY.min(job.output.max_tokens as usize) - 1;
        positions.min(config.context as usize).div_ceil(PAGE_POSITIONS).min(store.capacity()) - shared / PAGE_POSITIONS
    }

    /// Lets a choice in, unless replies under way are waiting for room themselves. The first choice also takes slots
    /// for the others, so that a request is never turned away once it has begun.
    fn admit(&self, shared: usize) -> Option<Vec<Slot>> {
        let (provider, own) = (&self.order.provider, self.slots_needed(shared));
        let prompt = self.job().prompt.len();
        let others = if self.choice == 0 { self.job().output.choices as usize - 1 } else { 0 };
        let room = provider.store.capacity().saturating_sub(own + shared / PAGE_POSITIONS);
        let spare = others * self.slots_needed(prompt).min(room / others.max(1));
        let mut slots = (provider.waiting() == 0).then(|| provider.store.take(own + spare))??;
        self.order.set_aside(slots.split_off(own));
        Some(slots)
    }

    fn begin(&mut self, sequence: i32, reserve: Vec<Slot>, pages: &[Arc<Page>], shared: usize) -> Result<usize> {
        require!(self.sequence.is_none(), "the request has already started");
        let provider = &self.order.provider;
        let mut live = lock(&provider.live);
        require!(!live.contains_key(&sequence), "sequence {sequence} is in use by another request");
        lock(&self.trace).begin(provider, reserve, pages, shared, shared == self.job().prompt.len());
        live.insert(sequence, self.trace.clone());
        self.sequence = Some(sequence);
        Ok(shared)
    }

    /// Reserves room in the ring and starts to trace a sequence. Returns how many positions of the prefix the engine
    /// may keep; it must compute all later ones.
    pub fn start(&mut self, sequence: i32, prefix: Prefix) -> Result<usize> {
        if self.choice > 0 {
            // What was set aside for it is of the size for a fork.
            drop(self.order.take_share(usize::MAX));
        }
        if let Some(earlier) = self.order.provider.store.find_trace(prefix.trace) {
            let prompt = &self.job().prompt;
            let common = earlier.tokens.iter().zip(prompt).take_while(|(a, b)| a == b).count();
            let shared = common.min(prefix.positions).min(earlier.tokens.len() - 1).min(prompt.len() - 1);
            // Otherwise the earlier trace may be all that is in the way, since holding it keeps its pages.
            if let Some(reserve) = self.admit(shared) {
                return self.begin(sequence, reserve, &earlier.pages, shared);
            }
        }
        let reserve = self.admit(0).ok_or_else(|| self.order.provider.refuse())?;
        self.begin(sequence, reserve, &[], 0)
    }

    /// Starts a sequence that is a copy of another choice's, whose prompt has been evaluated and not yet sampled from.
    pub fn fork(&mut self, sequence: i32, from: &Self) -> Result<()> {
        require!(
            Arc::ptr_eq(&self.order, &from.order) && from.sampler.drawn() == 0,
            "a fork needs a choice of the same request that has drawn no token"
        );
        let pages = {
            let mut trace = lock(&from.trace);
            trace.check_ready(true)?;
            trace.hash(&self.order.provider);
            trace.pages.clone()
        };
        let (prompt, provider) = (self.job().prompt.len(), &self.order.provider);
        let mut reserve = self.order.take_share(self.slots_needed(prompt));
        if reserve.is_empty() && !prompt.is_multiple_of(PAGE_POSITIONS) {
            reserve = provider.store.take(1).ok_or_else(|| provider.refuse())?;
        }
        self.begin(sequence, reserve, &pages, prompt).map(drop)
    }

    /// Makes room for up to `wanted` more positions without waiting, and returns how many have it. With none, the
    /// engine leaves the sequence out of its next batch and asks again. It fails only if no room can ever come.
    pub fn reserve(&mut self, wanted: usize) -> Result<usize> {
        require!(
            self.sequence.is_some() && wanted > 0,
            "room is reserved for a request that has started, and for one position at least"
        );
        let provider = &*self.order.provider;
        let attempt = || {
            let mut trace = lock(&self.trace);
            let room = trace.make_room(provider, wanted);
            trace.is_waiting = room == 0;
            room
        };
        match attempt() {
            0 if provider.store.next_expiry().is_none() && provider.all_are_waiting() => {
                // The committer may be all that still holds the pages of a request that is over.
                provider.committer.call(|| ())?;
                Some(attempt()).filter(|&room| room > 0).ok_or_else(|| Error::Busy(RING_IS_FILLED.into()))
            }
            room => Ok(room),
        }
    }

    /// Draws the next token from the logits of the last position, whose batch need not have ended unless it holds
    /// drafts. If the token is the next draft, the logits of that draft's position are next.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Step> {
        let (tokens, trace) = (self.order.provider.layout().shape.tokens, self.trace.clone());
        require!(logits.len() == tokens, "got {} logits for a vocabulary of {tokens}", logits.len());
        require!(self.reply.finish().is_none(), "the reply is over");
        let mut trace = lock(&trace);
        trace.check_ready(false)?;
        let (draw, token) = self.draw(logits).inspect_err(|error| trace.fail(error))?;

        let language = &self.order.provider.language;
        self.reply.push(token, language);
        let done = self.reply.finish().is_some();
        trace.push(&self.order.provider, &draw, token, done);
        let mut added = if self.order.stream || done { self.reply.take() } else { Output::default() };
        added.logprobs.extend(
            self.job()
                .output
                .logprobs
                .map(|count| TokenLogprobs::new(logits, token, count as usize, &language.tokenizer)),
        );
        // The reason comes with the commitment.
        let finish_reason = added.finish_reason.take();
        let chunk = self.order.chunk(self.choice, &added);
        self.output.append(Output { finish_reason, ..added });
        Ok(Step { token, done, chunk })
    }

    fn draw(&mut self, logits: &[f32]) -> Result<(Draw, u32)> {
        logits.clone_into(&mut self.logits);
        let step = self.sampler.step()?;
        let draw = step.record(&mut self.logits)?;
        let token = step.pick(&draw);
        self.sampler.advance(token).map(|()| (draw, token))
    }

    /// Seals the trace of a finished reply. Returns the trace's id for [`Prefix`], and more bytes to send. For the last
    /// choice to end, those complete the response, with the receipt and with `extra` among the top-level fields.
    pub fn commit(&mut self, extra: Map<String, Value>) -> Result<(u64, String)> {
        require!(self.reply.finish().is_some(), "the reply is not over");
        require!(self.output.finish_reason.is_some(), "the request is already committed");
        let (provider, output, start) = (&self.order.provider, std::mem::take(&mut self.output), Instant::now());
        let sealed = lock(&self.trace).seal(provider)?;
        let committed = (sealed.reusable.id, self.order.finish(self.choice, sealed, output, extra)?);
        provider.commit_lag.observe(start.elapsed());
        Ok(committed)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(sequence) = self.sequence {
            lock(&self.order.provider.live).remove(&sequence);
        }
    }
}
