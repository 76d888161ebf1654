//! A trace while it is being recorded.

use super::Provider;
use super::page::Page;
use super::ring::Slot;
use super::store::Sealed;
use crate::replay::PAGE_POSITIONS;
use crate::wire::Extent;
use crate::wire::commitment::Index;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

/// The committer is woken for no less than this. On a machine whose every core runs the engine, waking it for each
/// token of a small model costs more than the hashing does; much more would delay the receipt.
const HASH_BYTES: usize = 1 << 18;

#[derive(Default)]
pub struct Trace {
    /// The prompt, and the reply so far.
    pub tokens: Vec<u32>,
    pub pages: Vec<Arc<Page>>,
    /// Set aside for pages to come.
    reserve: Vec<Slot>,
    /// Positions that are recorded whole.
    finished: usize,
    /// Positions that are finished or in a batch under way.
    claimed: usize,
    /// The length of the prompt. From its last position on, each needs its closing leaf.
    prompt: usize,
    /// For each finished row that the committer has not been given, whether it has a closing leaf.
    unhashed: Vec<bool>,
    /// Sticks, so that a trace with a gap can never yield a receipt.
    broken: Option<String>,
}

impl Trace {
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt: prompt.len(), tokens: prompt, ..Self::default() }
    }

    /// Takes slots for the pages to come, and the first `count` positions of other pages. With `closed`, the last of
    /// those positions produces this trace's first token.
    pub fn begin(&mut self, provider: &Provider, reserve: Vec<Slot>, pages: &[Arc<Page>], count: usize, closed: bool) {
        let (whole, rows) = (count / PAGE_POSITIONS, count % PAGE_POSITIONS);
        (self.reserve, self.pages) = (reserve, pages[..whole].to_vec());
        (self.finished, self.claimed) = (count, count);
        if rows > 0 {
            let slot = self.reserve.pop().expect("the reserve covers the prompt");
            self.pages.push(Arc::new(Page::branch(slot, &pages[whole], rows, closed)));
            self.unhashed = (1..=rows).map(|row| closed && row == rows).collect();
            self.hash(provider);
        }
    }

    pub fn fail(&mut self, cause: impl ToString) {
        self.broken.get_or_insert_with(|| cause.to_string());
    }

    /// Hands the next position to a batch, and returns its page.
    pub fn claim(&mut self, provider: &Provider, position: usize, token: u32) -> Option<Arc<Page>> {
        if position != self.claimed {
            self.fail(format!("the engine computed position {position} where {} was next", self.claimed));
        } else if self.tokens.get(position) != Some(&token) {
            self.fail(format!("the engine put another token at position {position} than the request has there"));
        } else if self.broken.is_none() && position == self.pages.len() * PAGE_POSITIONS {
            match self.reserve.pop().map_or_else(|| provider.store.wait_for_slot(), Ok) {
                Ok(slot) => self.pages.push(Arc::new(Page::new(slot, &provider.layout, position))),
                Err(error) => self.fail(error),
            }
        }
        self.claimed += 1;
        self.broken.is_none().then(|| self.pages[position / PAGE_POSITIONS].clone())
    }

    /// Declares the next positions recorded, and has them hashed. `closed` says of each whether it has a closing leaf.
    pub fn finish(&mut self, provider: &Provider, start: usize, mut closed: &[bool]) {
        if start != self.finished {
            self.fail("the engine ended its batches out of order");
        } else if closed.iter().skip((self.prompt - 1).saturating_sub(start)).any(|closed| !closed) {
            self.fail("the engine has not reported a producing position's logits");
        }
        while self.broken.is_none() && !closed.is_empty() {
            let (index, row) = (self.finished / PAGE_POSITIONS, self.finished % PAGE_POSITIONS);
            let own;
            (own, closed) = closed.split_at(closed.len().min(PAGE_POSITIONS - row));
            self.finished += own.len();

            self.pages[index].finish(row + own.len());
            self.unhashed.extend(own);
            if row + own.len() == PAGE_POSITIONS || self.unhashed.len() * provider.layout.row_bytes() >= HASH_BYTES {
                self.hash(provider);
            }
        }
    }

    /// Gives the committer the finished rows that it has not had, which lie in one page.
    fn hash(&mut self, provider: &Provider) {
        let (rows, is_full) = (std::mem::take(&mut self.unhashed), self.finished.is_multiple_of(PAGE_POSITIONS));
        let (page, before) =
            self.pages[..self.finished.div_ceil(PAGE_POSITIONS)].split_last().expect("a finished row has a page");
        let (page, previous) = (page.clone(), before.last().cloned());
        provider.committer.run(move || {
            page.hash_rows(&rows);
            if is_full {
                page.seal(previous.as_deref());
            }
        });
    }

    /// Checks that the position which gives the next token has been in a batch. Unless `ended`, that may be under way.
    pub fn check_ready(&self, ended: bool) -> Result<()> {
        let gap = match (self.claimed == self.tokens.len(), !ended || self.finished == self.claimed) {
            (false, _) => Some("the engine has not computed the last position"),
            (true, false) => Some("a batch has not ended"),
            (true, true) => None,
        };
        match self.broken.as_deref().or(gap) {
            Some(cause) => Err(Error::Failed(format!("no receipt can be given: {cause}"))),
            None => Ok(()),
        }
    }

    /// Ends a trace whose every token was drawn after [`Self::check_ready`].
    pub fn seal(&mut self, provider: &Provider, extent: Extent, draws: super::draws::DrawLog) -> Result<Sealed> {
        // Whatever the engine does with the sequence from here on, the trace no longer changes.
        let Self { tokens, pages, finished, claimed, unhashed, broken, .. } =
            std::mem::replace(self, Self { broken: Some("the request is over".into()), ..Self::default() });
        let overrun = (claimed != extent.positions()).then_some("the engine went on after the reply ended");
        if let Some(cause) = broken.as_deref().or(overrun).or((finished != claimed).then_some("a batch has not ended"))
        {
            return Err(Error::Failed(format!("no receipt can be given: {cause}")));
        }
        let id = provider.store.new_id();
        provider.committer.call(move || {
            let (last, before) = pages.split_last().expect("a trace has a position");
            if !finished.is_multiple_of(PAGE_POSITIONS) {
                last.hash_rows(&unhashed);
                last.seal(before.last().map(Arc::as_ref));
            }
            let index = Index {
                pages: pages.iter().map(|page| page.digests().page).collect(),
                closings: closings(&pages, extent.producing()),
                draws: draws.digests.clone(),
                streams: last.digests().kv_links.clone(),
            };
            Sealed { id, tokens, extent, pages, draws, index }
        })
    }
}

fn closings(pages: &[Arc<Page>], positions: Range<usize>) -> Vec<crate::hash::Digest> {
    let closing = |position: usize| pages[position / PAGE_POSITIONS].digests().closings[position % PAGE_POSITIONS];
    positions.map(|position| closing(position).expect("checked as each batch ended")).collect()
}
