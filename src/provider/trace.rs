//! A trace while it is being recorded.

use super::Provider;
use super::draws::DrawLog;
use super::manifest::Kept;
use super::page::{Page, Recorded};
use super::ring::Slot;
use super::store::Reusable;
use crate::hash::Digest;
use crate::replay::PAGE_POSITIONS;
use crate::spec::Draw;
use crate::wire::commitment::Index;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::sync::Arc;

/// The committer is woken for no less than this. On a machine whose every core runs the engine, waking it for each
/// token of a small model costs more than the hashing does; much more would delay the receipt.
const HASH_BYTES: usize = 1 << 18;

pub const RING_IS_FILLED: &str = "the replies under way have filled the trace ring";

#[derive(Default)]
pub struct Trace {
    /// The prompt, and the reply so far.
    tokens: Vec<u32>,
    /// What the engine has put at the positions after those, before they were drawn.
    drafts: VecDeque<u32>,
    pub pages: Vec<Arc<Page>>,
    draws: DrawLog,
    /// Set aside for pages and draws to come.
    reserve: Vec<Slot>,
    /// Whether it found no room for its next position.
    pub is_waiting: bool,
    /// Positions that are recorded whole, and whose tokens stand.
    finished: usize,
    /// The later positions whose batches have ended.
    recorded: Vec<Recorded>,
    /// Positions that have been in a batch, or are in one.
    claimed: usize,
    /// The length of the prompt. From its last position on, each needs its closing leaf.
    prompt: usize,
    /// The finished rows that the committer has not been given.
    unhashed: Vec<Recorded>,
    /// Sticks, so that a trace with a gap can never yield a receipt.
    broken: Option<String>,
}

/// The trace of one choice, complete.
pub struct Sealed {
    pub reusable: Arc<Reusable>,
    /// Its pages' and its draws'.
    pub slots: Vec<Arc<Slot>>,
    pub kept: Kept,
    pub trace_root: Digest,
    pub kv_root: Digest,
}

impl Trace {
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt: prompt.len(), tokens: prompt, ..Self::default() }
    }

    /// Takes slots for the pages to come, and the first `count` positions of other pages, which the committer has
    /// been given. With `closed`, the last of those positions produces this trace's first token.
    pub fn begin(&mut self, provider: &Provider, reserve: Vec<Slot>, pages: &[Arc<Page>], count: usize, closed: bool) {
        let (whole, rows) = (count / PAGE_POSITIONS, count % PAGE_POSITIONS);
        (self.reserve, self.pages) = (reserve, pages[..whole].to_vec());
        (self.finished, self.claimed) = (count, count);
        if rows > 0 {
            let slot = self.reserve.pop().expect("the reserve covers the prompt");
            let (page, from) = (Arc::new(Page::branch(slot, &pages[whole], rows, closed)), pages[whole].clone());
            self.pages.push(page.clone());
            provider.committer.run(move || page.adopt(&from, rows, closed));
        }
    }

    pub fn fail(&mut self, cause: impl ToString) {
        self.broken.get_or_insert_with(|| cause.to_string());
    }

    /// Takes slots for the draws so far and for up to `wanted` more positions. Returns how many of those have room.
    pub fn make_room(&mut self, provider: &Provider, wanted: usize) -> usize {
        let take = || provider.store.take(1)?.pop();
        if !self.draws.spill(provider.geometry.slot_bytes(), take) {
            return 0;
        }
        let pages = (self.claimed + wanted).div_ceil(PAGE_POSITIONS).saturating_sub(self.pages.len());
        self.reserve.extend(std::iter::from_fn(take).take(pages.saturating_sub(self.reserve.len())));
        wanted.min((self.pages.len() + self.reserve.len()) * PAGE_POSITIONS - self.claimed)
    }

    /// The slots that it holds.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.pages.iter().map(|page| &page.slot).chain(&self.draws.slots).map(Arc::as_ref).chain(&self.reserve)
    }

    /// Hands the next position to a batch, and returns its page. It waits for room that the engine did not reserve.
    pub fn claim(&mut self, provider: &Provider, position: usize, token: u32) -> Option<Arc<Page>> {
        if position != self.claimed {
            self.fail(format!("the engine computed position {position} where {} was next", self.claimed));
        } else if self.tokens.get(position).is_some_and(|&own| own != token) {
            self.fail(format!("the engine put another token at position {position} than the request has there"));
        }
        while self.broken.is_none() && self.make_room(provider, 1) == 0 {
            match provider.store.next_expiry() {
                Some(_) => std::thread::sleep(std::time::Duration::from_millis(10)),
                None => self.fail(RING_IS_FILLED),
            }
        }
        if self.broken.is_some() {
            return None;
        }
        if position == self.pages.len() * PAGE_POSITIONS {
            let slot = self.reserve.pop().expect("there is room");
            self.pages.push(Arc::new(Page::new(slot, provider.geometry, position)));
        }
        self.drafts.extend((position >= self.tokens.len()).then_some(token));
        self.claimed += 1;
        Some(self.pages[position / PAGE_POSITIONS].clone())
    }

    /// Declares the next positions recorded.
    pub fn finish(&mut self, provider: &Provider, start: usize, rows: Vec<Recorded>) {
        if start != self.finished + self.recorded.len() {
            self.fail("the engine ended its batches out of order");
        } else if rows.iter().skip(self.prompt.saturating_sub(start + 1)).any(|row| !row.closed) {
            self.fail("the engine has not reported a producing position's logits");
        }
        self.recorded.extend(rows);
        self.settle(provider);
    }

    /// Adds a token that was drawn. A draft stands if it is that token and the reply goes on. Otherwise all are dropped.
    pub fn push(&mut self, provider: &Provider, draw: &Draw, token: u32, is_last: bool) {
        self.draws.push(draw);
        if !is_last && self.drafts.front() == Some(&token) {
            self.drafts.pop_front();
        } else if !self.drafts.is_empty() {
            // Their rows are about to be written again.
            if self.finished + self.recorded.len() != self.claimed {
                self.fail("a batch with rejected drafts has not ended");
            }
            self.claimed = self.tokens.len();
            self.recorded.clear();
            self.drafts.clear();
        }
        self.tokens.push(token);
        self.settle(provider);
    }

    /// Finishes the recorded positions that are no drafts, and has them hashed.
    fn settle(&mut self, provider: &Provider) {
        while self.broken.is_none() {
            let (index, row) = (self.finished / PAGE_POSITIONS, self.finished % PAGE_POSITIONS);
            let count = self.recorded.len().min(self.tokens.len() - self.finished).min(PAGE_POSITIONS - row);
            if count == 0 {
                break;
            }
            self.finished += count;
            self.pages[index].finish(row + count);
            self.unhashed.extend(self.recorded.drain(..count));
            if row + count == PAGE_POSITIONS || self.unhashed.len() * provider.layout().row_bytes() >= HASH_BYTES {
                self.hash(provider);
            }
        }
    }

    /// Gives the committer the finished rows that it has not had, which lie in one page.
    pub fn hash(&mut self, provider: &Provider) {
        if self.unhashed.is_empty() {
            return;
        }
        let (rows, is_full) = (std::mem::take(&mut self.unhashed), self.finished.is_multiple_of(PAGE_POSITIONS));
        let (page, before) =
            self.pages[..self.finished.div_ceil(PAGE_POSITIONS)].split_last().expect("a finished row has a page");
        let (page, previous, packing) = (page.clone(), before.last().cloned(), provider.packing.clone());
        provider.committer.run(move || {
            page.hash_rows(&packing, rows);
            if is_full {
                page.seal(previous.as_deref());
            }
        });
    }

    /// Checks that the engine has put this many of the tokens in a batch. Unless `ended`, that may be under way.
    fn check(&self, tokens: usize, ended: bool) -> Result<()> {
        let gap = match self.claimed - self.drafts.len() {
            claimed if claimed < tokens => Some("the engine has not computed the last position"),
            claimed if claimed > tokens => Some("the engine went on after the reply ended"),
            _ => (ended && self.finished != tokens).then_some("a batch has not ended"),
        };
        match self.broken.as_deref().or(gap) {
            Some(cause) => Err(Error::Failed(format!("no receipt can be given: {cause}"))),
            None => Ok(()),
        }
    }

    /// Checks that the position which gives the next token has been in a batch. Unless `ended`, that may be under way.
    pub fn check_ready(&self, ended: bool) -> Result<()> {
        self.check(self.tokens.len(), ended)
    }

    /// Ends a trace whose every token was drawn after [`Self::check_ready`].
    pub fn seal(&mut self, provider: &Provider) -> Result<Sealed> {
        // Whatever the engine does with the sequence from here on, the trace no longer changes.
        let trace = std::mem::replace(self, Self { broken: Some("the request is over".into()), ..Self::default() });
        trace.check(trace.tokens.len().saturating_sub(1), true)?;
        let Self { tokens, mut pages, draws, finished, prompt, unhashed, .. } = trace;
        pages.truncate(finished.div_ceil(PAGE_POSITIONS));
        let (id, packing) = (provider.store.new_trace_id(), provider.packing.clone());
        provider.committer.call(move || {
            let (last, before) = pages.split_last().expect("a trace has a position");
            last.hash_rows(&packing, unhashed);
            last.seal(before.last().map(Arc::as_ref));
            let closing =
                |position: usize| pages[position / PAGE_POSITIONS].sealed().closings[position % PAGE_POSITIONS];
            let index = Index {
                pages: pages.iter().map(|page| page.sealed().digest).collect(),
                closings: (prompt - 1..finished).map(|at| closing(at).expect("checked as each batch ended")).collect(),
                draws: draws.digests,
                streams: last.sealed().kv_links.clone(),
            };
            let blocks = pages.iter().map(|page| page.sealed().block).collect();
            Sealed {
                slots: pages.iter().map(|page| page.slot.clone()).chain(draws.slots).collect(),
                kept: Kept { index: index.digests(), pages: blocks, draws: draws.kept },
                trace_root: index.trace_root(),
                kv_root: index.kv_root(),
                reusable: Arc::new(Reusable { id, tokens, pages }),
            }
        })
    }
}
