//! Answers a challenge, piece by piece. Whatever is read from a shelf is held to the commitment before it is signed.

use super::Desk;
use super::geometry::PageDigests;
use super::manifest::{Block, Draws, Kept};
use super::shelf::{Held, damaged};
use crate::hash::Digest;
use crate::math::grid::GridInput;
use crate::model::Model;
use crate::replay::{Bound, Bounded, Cell, Layout, PAGE_POSITIONS, Replay, Stack, Witness};
use crate::wire::commitment::Index;
use crate::wire::{Challenge, Extent, FrameWriter, Part, Plan};
use crate::{Error, Result};
use ed25519_dalek::SigningKey;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use zerocopy::IntoBytes;

/// A piece is handed out once it has this many bytes.
const PIECE_BYTES: usize = 1 << 18;

/// An opening under way. It holds its trace, so it is served to its end whenever the window closes.
pub struct Opening {
    desk: Arc<Desk>,
    model: Arc<Model>,
    layout: Layout,
    signer: SigningKey,
    held: Held,
    products: bool,
    frames: FrameWriter,
    choice: Choice,
    /// The choices after it.
    later: std::iter::Enumerate<std::vec::IntoIter<Plan>>,
    start: Instant,
    over: bool,
    /// What ended it, once the client has been told.
    failure: Option<Error>,
}

/// The choice that is being opened, and what is left of it.
struct Choice {
    number: usize,
    extent: Extent,
    index: Index,
    pages: Vec<PageDigests>,
    draws: Range<usize>,
    parts: std::vec::IntoIter<Part>,
}

impl Choice {
    fn begin(held: &Held, (number, Plan { extent, parts }): (usize, Plan), frames: &mut FrameWriter) -> Result<Self> {
        let Kept { index, pages, .. } = &held.manifest.contents.choices[number];
        let pages: Vec<_> = pages.iter().enumerate().map(|(page, &block)| (block, extent.page_length(page))).collect();
        frames.frame(index.as_flattened());
        let (index, pages) = (Index::from_digests(index.clone(), extent), held.digests(&pages)?);
        Ok(Self { number, extent, index, pages, draws: 0..extent.generated, parts: parts.into_iter() })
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

/// Sends a leaf, unless the shelf no longer holds what was committed.
fn send_leaf(frames: &mut FrameWriter, bytes: &[u8], committed: Digest) -> Result<()> {
    let before = frames.bytes.len();
    if frames.frame(bytes) != committed {
        frames.bytes.truncate(before);
        return Err(damaged());
    }
    Ok(())
}

impl Opening {
    pub(super) fn new(
        desk: Arc<Desk>,
        (model, layout, signer): (Arc<Model>, Layout, SigningKey),
        held: Held,
        challenge: &Challenge,
        plans: Vec<Plan>,
        start: Instant,
    ) -> Result<Self> {
        let (mut frames, mut later) = (FrameWriter::new(challenge), plans.into_iter().enumerate());
        let choice = Choice::begin(&held, later.next().expect("a receipt has a choice"), &mut frames)?;
        let products = challenge.products;
        Ok(Self {
            desk,
            model,
            layout,
            signer,
            held,
            products,
            frames,
            choice,
            later,
            start,
            over: false,
            failure: None,
        })
    }

    fn kept(&self) -> &Kept {
        &self.held.manifest.contents.choices[self.choice.number]
    }

    fn write_draw(&mut self, draw: usize) -> Result<()> {
        let (Draws { blocks, rest, ends }, size) =
            (&self.kept().draws, self.held.manifest.contents.geometry.slot_bytes());
        let (start, end) = (draw.checked_sub(1).map_or(0, |before| ends[before]), ends[draw]);
        let within = |part: usize, length: usize| {
            let [start, end] = [start, end].map(|at| at.saturating_sub(part * size).min(length));
            start..end
        };
        let parts = start / size..end.div_ceil(size).min(blocks.len());
        let wanted: Vec<_> = parts.map(|part| (blocks[part], within(part, size))).collect();
        let mut bytes = self.held.blocks.read(&wanted)?.concat();
        bytes.extend(&rest[within(blocks.len(), rest.len())]);
        send_leaf(&mut self.frames, &bytes, self.choice.index.draws[draw])
    }

    fn write_stream(&mut self, stream: usize, pages: usize) -> Result<()> {
        let place = |(page, &block): (usize, &Block)| {
            let rows = self.choice.extent.page_length(page);
            (block, self.held.manifest.geometry(rows).kv(stream, 0..rows))
        };
        let wanted: Vec<_> = self.kept().pages[..pages].iter().enumerate().map(place).collect();
        let leaves: Vec<_> = self.choice.pages.iter().map(|page| page.streams[stream]).collect();
        for (bytes, &leaf) in self.held.blocks.read(&wanted)?.iter().zip(&leaves) {
            send_leaf(&mut self.frames, bytes, leaf)?;
        }
        self.frames.frame(leaves[pages..].as_flattened());
        Ok(())
    }

    fn token_at(&self, position: usize) -> u32 {
        let (manifest, prompt) = (&self.held.manifest, &self.held.manifest.contents.prompt);
        let reply = &manifest.signed.receipt.choices[self.choice.number].tokens;
        prompt.get(position).copied().unwrap_or_else(|| reply[position - prompt.len()])
    }

    fn write_cell(&mut self, segment: usize, position: usize) -> Result<()> {
        let (page, row, token) = (position / PAGE_POSITIONS, position % PAGE_POSITIONS, self.token_at(position));
        let (model, layout, extent) = (&*self.model, &self.layout, self.choice.extent);
        let producing = extent.producing().contains(&position);
        let own = layout.leaves_of(segment, producing);
        // The checkpoint that the cell reads lies right before its own leaves.
        let leaves = own.start.saturating_sub(1)..own.end;
        let span = layout.leaves[leaves.start].start..layout.leaves[leaves.end - 1].end;
        let geometry = self.held.manifest.geometry(extent.page_length(page));
        let bytes = self.held.read(self.kept().pages[page], geometry.records(row, span.clone()))?;
        let leaf = |leaf: usize| &bytes[layout.leaves[leaf].start - span.start..][..layout.leaves[leaf].len()];

        let (frames, digests) = (&mut self.frames, &self.choice.pages[page]);
        frames.frame(digests.positions.as_flattened());
        frames.frame(digests.leaves[row][..layout.leaves.len() - 1].as_flattened());
        let residual = if segment == 0 {
            let (embedding, path) = model.embedding(token as usize);
            frames.frame(embedding);
            frames.frame(path.as_flattened());
            Bounded::embedding(model.description(), embedding)
        } else {
            Bounded::checkpoint(leaf(leaves.start))
        };
        leaves.into_iter().try_for_each(|index| send_leaf(frames, leaf(index), digests.leaves[row][index]))?;

        if self.products {
            let records = &bytes[layout.leaves[own.start].start - span.start..];
            let cell = Cell { position, segment, producing, records, context: &[] };
            let replay = Replay { model: model.description(), layout, cell, witness: &mut Opener { model, frames } };
            let Ok(_) = replay.run(residual);
        }
        Ok(())
    }

    fn write_piece(&mut self) -> Result<()> {
        while !self.over && self.frames.bytes.len() < PIECE_BYTES {
            if let Some(draw) = self.choice.draws.next() {
                self.write_draw(draw)?;
                continue;
            }
            match self.choice.parts.next() {
                Some(Part::Kv { layer, mut heads, pages }) => {
                    heads.try_for_each(|head| self.write_stream(layer * self.layout.shape.kv_heads + head, pages))?;
                }
                // Only this needs the model's threads, so that waiting for an archive takes none of them for long.
                Some(Part::Cell { segment, position }) => {
                    self.model.clone().install(|| self.write_cell(segment, position))?
                }
                None => match self.later.next() {
                    Some(next) => self.choice = Choice::begin(&self.held, next, &mut self.frames)?,
                    None => {
                        self.frames.sign(&self.signer);
                        self.desk.counts.openings.observe(self.start.elapsed());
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

    /// The next piece. An error comes after the piece that tells the client of it, and nothing follows it.
    fn next(&mut self) -> Option<Self::Item> {
        if self.over {
            return self.failure.take().map(Err);
        }
        if let Err(error) = self.write_piece() {
            self.frames.fail(&error.to_string());
            self.desk.counts.failures.add(1);
            (self.over, self.failure) = (true, Some(error));
        }
        self.desk.counts.opened_bytes.add(self.frames.bytes.len() as u64);
        Some(Ok(std::mem::take(&mut self.frames.bytes)))
    }
}
