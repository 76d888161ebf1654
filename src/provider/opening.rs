//! Answers a challenge, piece by piece.

use super::store::Sealed;
use super::{Provider, lock};
use crate::error::require;
use crate::hash::{Digest, Domain};
use crate::math::grid::GridInput;
use crate::model::Model;
use crate::replay::{Bound, Bounded, Cell, PAGE_POSITIONS, Replay, Stack, Witness};
use crate::wire::{Challenge, FrameWriter, Part, Plan};
use crate::{Error, Result};
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use zerocopy::IntoBytes;

/// A piece is handed out once it has this many bytes.
const PIECE_BYTES: usize = 1 << 18;

/// An opening under way. It holds its trace, so it is served to its end whenever the window closes.
pub struct Opening {
    provider: Arc<Provider>,
    products: bool,
    frames: FrameWriter,
    /// The choice that is being opened, and what is left of it.
    trace: Arc<Sealed>,
    draws: Range<usize>,
    parts: std::vec::IntoIter<Part>,
    /// The choices after it.
    later: std::iter::Zip<std::vec::IntoIter<Arc<Sealed>>, std::vec::IntoIter<Plan>>,
    over: bool,
}

impl Provider {
    /// Accepts the body of an audit request.
    pub fn open(self: &Arc<Self>, body: &[u8]) -> Result<Opening> {
        let (challenge, token) = Challenge::from_body(body)?;
        let committed = self.store.find_receipt(&challenge.receipt);
        let committed = committed
            .filter(|committed| committed.token == Domain::TOKEN.hash(&token) && Instant::now() <= committed.deadline)
            .ok_or_else(|| Error::NotFound("no open receipt has this id and token".into()))?;
        let plans = Plan::for_choices(&challenge, &self.layout, committed.choices.iter().map(|trace| trace.extent))?;
        let cells = plans.iter().map(Plan::cells).sum::<u64>();

        let mut budget = lock(&committed.budget);
        if !budget.paid.contains(&challenge.digest()) {
            require!(cells <= budget.left, "the audit opens {cells} cells, and the receipt has {} left", budget.left);
            budget.left -= cells;
            budget.paid.insert(challenge.digest());
        }

        Ok(Opening {
            provider: self.clone(),
            products: challenge.products,
            frames: FrameWriter::new(&challenge),
            trace: committed.choices[0].clone(),
            draws: 0..0,
            parts: Vec::new().into_iter(),
            later: committed.choices.clone().into_iter().zip(plans),
            over: false,
        })
    }
}

/// Computes products from the weights and sends them. Judging is the verifier's business.
struct Opener<'a> {
    model: &'a Model,
    frames: &'a mut FrameWriter,
}

impl Witness for Opener<'_> {
    type Stop = Infallible;

    fn multiply(&mut self, stack: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Infallible> {
        self.model.multiply(&stack.matrices, input, products);
        self.frames.frame(products.as_bytes());
        Ok(())
    }

    fn judge(&mut self, _: Bound, _: usize, _: usize, _: f64) -> Result<(), Infallible> {
        Ok(())
    }
}

/// Sends a leaf, unless the ring no longer holds what was committed.
fn send_leaf(frames: &mut FrameWriter, bytes: &[u8], committed: Digest) -> Result<()> {
    if frames.frame(bytes) == committed {
        Ok(())
    } else {
        Err(Error::Failed("a page of the trace ring is damaged".into()))
    }
}

impl Opening {
    fn write_stream(&mut self, stream: usize, pages: usize) -> Result<()> {
        let leaves: Vec<_> = self.trace.pages.iter().map(|page| page.digests().kv_leaves[stream]).collect();
        for (page, &leaf) in self.trace.pages[..pages].iter().zip(&leaves) {
            send_leaf(&mut self.frames, page.kv_leaf(stream), leaf)?;
        }
        self.frames.frame(leaves[pages..].as_flattened());
        Ok(())
    }

    fn write_cell(&mut self, segment: usize, position: usize) -> Result<()> {
        let (Provider { model, layout, .. }, trace, frames) = (&*self.provider, &self.trace, &mut self.frames);
        let (page, row) = (&trace.pages[position / PAGE_POSITIONS], position % PAGE_POSITIONS);
        let producing = trace.extent.producing().contains(&position);
        let mut leaves = page.digests().leaves[row].clone();
        frames.frame(page.digests().positions.as_flattened());
        frames.frame(leaves.as_flattened());
        leaves.extend(page.digests().closings[row]);

        let residual = if segment == 0 {
            let (embedding, path) = model.embedding(trace.tokens[position] as usize);
            frames.frame(embedding);
            frames.frame(path.as_flattened());
            Bounded::embedding(model.description(), embedding)
        } else {
            let checkpoint = page.records(row, layout.leaves[2 * segment - 1].clone());
            send_leaf(frames, checkpoint, leaves[2 * segment - 1])?;
            Bounded::checkpoint(checkpoint)
        };
        let own = layout.leaves_of(segment, producing);
        for leaf in own.clone() {
            send_leaf(frames, page.records(row, layout.leaves[leaf].clone()), leaves[leaf])?;
        }

        if self.products {
            let records = page.records(row, layout.leaves[own.start].start..layout.leaves[own.end - 1].end);
            let cell = Cell { position, segment, producing, records, context: &[] };
            let replay = Replay { model: model.description(), layout, cell, witness: &mut Opener { model, frames } };
            let Ok(_) = replay.run(residual);
        }
        Ok(())
    }

    fn write_piece(&mut self) -> Result<()> {
        while !self.over && self.frames.bytes.len() < PIECE_BYTES {
            if let Some(draw) = self.draws.next() {
                send_leaf(&mut self.frames, &self.trace.draws.get(draw), self.trace.index.draws[draw])?;
                continue;
            }
            match self.parts.next() {
                Some(Part::Kv { layer, mut heads, pages }) => {
                    heads.try_for_each(|head| {
                        self.write_stream(layer * self.provider.layout.shape.kv_heads + head, pages)
                    })?;
                }
                Some(Part::Cell { segment, position }) => self.write_cell(segment, position)?,
                None => match self.later.next() {
                    Some((trace, plan)) => {
                        self.frames.frame(trace.index.digests().as_flattened());
                        (self.draws, self.parts, self.trace) =
                            (0..trace.extent.generated, plan.parts.into_iter(), trace);
                    }
                    None => {
                        self.frames.sign(&self.provider.signing_key);
                        self.over = true;
                    }
                },
            }
        }
        Ok(())
    }
}

impl Iterator for Opening {
    type Item = Result<Vec<u8>>;

    /// The next piece, computed on the provider's own threads. Nothing follows an error.
    fn next(&mut self) -> Option<Self::Item> {
        if self.over {
            return None;
        }
        let written = self.provider.clone().model.install(|| self.write_piece());
        self.over |= written.is_err();
        Some(written.map(|()| std::mem::take(&mut self.frames.bytes)))
    }
}
