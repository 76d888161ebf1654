//! One request with a nonce, from its prompt to its receipt.

use super::draws::DrawLog;
use super::store::{Budget, Committed};
use super::trace::Trace;
use super::{Provider, lock};
use crate::error::require;
use crate::hash::Domain;
use crate::replay::PAGE_POSITIONS;
use crate::spec::{self, InputSpec, Reply, Request, Route, Sampler};
use crate::wire::{Choice, Extent, ModelSpec, Output, Plan, Receipt, ResponseWriter, Specs, Ticket, Usage};
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// Reply tokens that get their room before a request is let in. A longer reply takes more as it grows.
const RESERVED_REPLY: usize = 256;

/// Full audits that every receipt allows, besides its deep positions.
const FULL_AUDITS: u64 = 16;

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

/// A request that gets a receipt. Its sequence is traced from [`Self::start`] until it is dropped.
pub struct Session {
    provider: Arc<Provider>,
    request: Request,
    input: InputSpec,
    prompt: Vec<u32>,
    sampler: Sampler,
    reply: Reply,
    writer: ResponseWriter,
    trace: Arc<Mutex<Trace>>,
    sequence: Option<i32>,
    draws: DrawLog,
    logits: Vec<f32>,
}

impl Provider {
    /// Takes on a request if it asks for a receipt.
    pub fn accept(self: &Arc<Self>, route: Route, body: &[u8]) -> Result<Option<Session>> {
        if !Request::is_in(body) {
            return Ok(None);
        }
        let (description, now) = (&self.language.description, crate::now());
        let request = Request::parse(route, body, description)?;
        let (prompt, input) = self.language.prompt(&request, request.date.unwrap_or(spec::date_of(now)))?;
        let (context, ring) = (self.config.context as usize, self.store.capacity() * PAGE_POSITIONS);
        require!(
            prompt.len() < context,
            "the prompt has {} tokens, and the server's context holds {context}",
            prompt.len()
        );
        require!(
            prompt.len() <= ring,
            "the prompt has {} tokens, and the server's trace ring holds {ring}",
            prompt.len()
        );
        Ok(Some(Session {
            sampler: Sampler::new(&request, description, 0)?,
            reply: Reply::new(&request.output, context - prompt.len()),
            writer: ResponseWriter::new(route, request.stream, &crate::random()?[..16], &self.config.model_name, now),
            trace: Arc::new(Mutex::new(Trace::new(prompt.clone()))),
            provider: self.clone(),
            request,
            input,
            prompt,
            sequence: None,
            draws: DrawLog::default(),
            logits: Vec::new(),
        }))
    }
}

impl Session {
    /// The parsed request.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// The tokens to evaluate.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Reserves room in the ring and starts to trace a sequence. Returns how many positions of the prefix the engine
    /// may keep; it must compute all later ones.
    pub fn start(&mut self, sequence: i32, prefix: Prefix) -> Result<usize> {
        require!(self.sequence.is_none(), "the request has already started");
        let store = &self.provider.store;
        let earlier = store.find_trace(prefix.trace);
        let reused = earlier.as_ref().map_or(0, |earlier| {
            let common = earlier.tokens.iter().zip(&self.prompt).take_while(|(a, b)| a == b).count();
            common.min(prefix.positions).min(earlier.extent.positions()).min(self.prompt.len() - 1)
        });

        let positions = self.prompt.len() + RESERVED_REPLY.min(self.request.output.max_tokens as usize) - 1;
        let pages = positions.min(self.provider.config.context as usize).div_ceil(PAGE_POSITIONS).min(store.capacity());
        let earlier = earlier.filter(|_| reused > 0);
        let (reserve, earlier, reused) = match store.try_take(pages - reused / PAGE_POSITIONS) {
            Ok(reserve) => (reserve, earlier, reused),
            // The earlier trace may be all that is in the way, and holding it keeps its pages.
            Err(_) => {
                drop(earlier);
                let reserve = store.try_take(pages).map_err(|wait| {
                    Error::Busy(format!(
                        "the trace ring is full; try again in {} s",
                        wait.map_or(1, |wait| wait.as_secs() + 1)
                    ))
                })?;
                (reserve, None, 0)
            }
        };

        let mut live = lock(&self.provider.live);
        require!(!live.contains_key(&sequence), "sequence {sequence} is in use by another request");
        lock(&self.trace).begin(&self.provider, reserve, earlier.as_deref(), reused);
        live.insert(sequence, self.trace.clone());
        self.sequence = Some(sequence);
        Ok(reused)
    }

    /// Draws the next token from the logits of the last position.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Step> {
        let (provider, mut trace) = (&self.provider, lock(&self.trace));
        let tokens = provider.layout.shape.tokens;
        require!(logits.len() == tokens, "got {} logits for a vocabulary of {tokens}", logits.len());
        require!(self.reply.finish().is_none(), "the reply is over");
        trace.check_ready()?;

        logits.clone_into(&mut self.logits);
        let draw = self.sampler.record(&mut self.logits, &trace.tokens)?;
        self.draws.push(&draw, &provider.store).inspect_err(|error| trace.fail(error))?;
        let token = self.sampler.pick(&draw, (trace.tokens.len() - self.prompt.len()) as u32);
        trace.tokens.push(token);
        let chunk = self.writer.chunk(self.reply.push(token, &provider.language));
        Ok(Step { token, done: self.reply.finish().is_some(), chunk })
    }

    /// Signs the receipt of a finished reply. Returns the trace's id for [`Prefix`], and the rest of the response,
    /// with `extra` among its top-level fields.
    pub fn commit(&mut self, extra: Map<String, Value>) -> Result<(u64, String)> {
        let Provider { config, layout, store, signing_key, language, .. } = &*self.provider;
        let finish = self.reply.finish().ok_or_else(|| Error::Invalid("the reply is not over".into()))?;
        require!(!self.draws.digests.is_empty(), "the request is already committed");
        let extent = Extent { prompt: self.prompt.len(), generated: self.draws.digests.len() };
        let sealed = lock(&self.trace).seal(&self.provider, extent, std::mem::take(&mut self.draws))?;

        let output = Output { content: self.reply.text().into(), finish_reason: Some(finish.reason().into()) };
        let specs = Specs {
            input: self.input.clone(),
            model: ModelSpec { identity: language.description.identity, profile: layout.profile.name().into() },
            decode: self.request.decode.clone(),
            output: self.request.output.clone(),
        };
        let (issued_at, deadline) = (crate::now(), Instant::now() + config.window);
        let receipt = Receipt {
            nonce: self.request.nonce,
            specs: serde_json::to_string(&specs).expect("specs always encode"),
            prompt_tokens: extent.prompt as u32,
            prompt: Receipt::prompt_digest(&self.prompt),
            context: config.context,
            choices: vec![Choice {
                tokens: sealed.tokens[extent.prompt..].to_vec(),
                output: output.digest(),
                trace_root: sealed.index.trace_root(),
                kv_root: sealed.index.kv_root(),
                draw_bytes: sealed.draws.size() as u64,
            }],
            issued_at,
            open_until: issued_at + config.window.as_secs(),
            budget: FULL_AUDITS * Plan::full_cells(layout)
                + u64::from(config.deep_positions) * layout.segments() as u64,
            signer: signing_key.verifying_key().to_bytes(),
        };
        let ((id, signed), token, trace) = (receipt.sign(signing_key), crate::random()?, sealed.id);
        store.insert(Committed {
            receipt: id,
            token: Domain::TOKEN.hash(&token).into(),
            choices: vec![Arc::new(sealed)],
            deadline,
            budget: Mutex::new(Budget { left: receipt.budget, paid: Default::default() }),
        });
        let usage = Usage::new(extent.prompt, extent.generated);
        Ok((trace, self.writer.end(&output, usage, &Ticket { receipt: signed, token }, extra)))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(sequence) = self.sequence {
            lock(&self.provider.live).remove(&sequence);
        }
    }
}
