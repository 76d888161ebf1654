//! Answers a challenge, piece by piece. Whatever is read from a shelf is held to the commitment before it is signed.

use super::Desk;
use super::geometry::PageDigests;
use super::manifest::{Draws, Kept};
use super::packing::Packing;
use super::shelf::{Held, damaged};
use crate::hash::Digest;
use crate::math::grid::GridInput;
use crate::model::Model;
use crate::replay::{Bound, Bounded, Cell, KvContext, PAGE_POSITIONS, Replay, Stack, Witness};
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
    packing: Packing,
    signer: SigningKey,
    held: Held,
    products: bool,
    frames: FrameWriter,
    /// For a compact trace, every head of the current segment's layers.
    context: Vec<KvContext>,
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

/// Computes products from the weights, and restores the records that were kept in part. Judging is the verifier's business.
struct Opener<'a> {
    model: &'a Model,
    packing: &'a Packing,
    /// The cell's records, and where they start in a kept row.
    kept: (&'a [u8], usize),
    whole: Vec<u8>,
    products: Vec<Vec<i64>>,
}

impl Witness for Opener<'_> {
    type Stop = Infallible;

    fn multiply(&mut self, stack: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Infallible> {
        if let Some(range) = self.packing.whole_range(stack) {
            let (records, start) = self.kept;
            Packing::restore(&records[stack.record.start - start..], input.codes.as_bytes(), &mut self.whole[range]);
        }
        self.model.multiply(&stack.matrices, input, products);
        self.products.push(products.into());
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
        (model, packing, signer): (Arc<Model>, Packing, SigningKey),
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
            context: packing.kept.layers_of(0).map(|_| KvContext::default()).collect(),
            packing,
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

    fn write_streams(&mut self, layer: usize, heads: Range<usize>, pages: usize) -> Result<()> {
        let (layout, extent) = (&self.packing.kept, self.choice.extent);
        let (first, attends) = (layer * layout.shape.kv_heads, self.packing.whole_bytes > 0);
        let read = if attends { 0..layout.shape.kv_heads } else { heads.clone() };
        let place = |page: usize, head: usize| {
            let rows = extent.page_length(page);
            self.held.manifest.geometry(rows).kv(first + head, 0..rows)
        };
        // The streams of a layer lie side by side, so a page takes one read.
        let span = |page: usize| place(page, read.start).start..place(page, read.end - 1).end;
        let wanted: Vec<_> = (0..pages).map(|page| (self.kept().pages[page], span(page))).collect();
        let bytes = self.held.blocks.read(&wanted)?;
        let leaf = |page: usize, head: usize| {
            &bytes[page][place(page, head).start - wanted[page].1.start..][..place(page, head).len()]
        };

        for head in heads {
            let digests: Vec<_> = self.choice.pages.iter().map(|page| page.streams[first + head]).collect();
            (0..pages).try_for_each(|page| send_leaf(&mut self.frames, leaf(page, head), digests[page]))?;
            self.frames.frame(digests[pages..].as_flattened());
        }
        if attends {
            let context = &mut self.context[layer % layout.profile.segment_layers()];
            context.rows.resize(read.len(), Vec::new());
            for (head, rows) in context.rows.iter_mut().enumerate() {
                rows.resize(extent.positions().min(pages * PAGE_POSITIONS) * layout.kv_row_bytes() / 2, 0);
                let places = rows.as_mut_bytes().chunks_mut(PAGE_POSITIONS * layout.kv_row_bytes());
                places.enumerate().for_each(|(page, place)| place.copy_from_slice(leaf(page, head)));
            }
            context.heads = read;
        }
        Ok(())
    }

    fn token_at(&self, position: usize) -> u32 {
        let (manifest, prompt) = (&self.held.manifest, &self.held.manifest.contents.prompt);
        let reply = &manifest.signed.receipt.choices[self.choice.number].tokens;
        prompt.get(position).copied().unwrap_or_else(|| reply[position - prompt.len()])
    }

    fn write_cell(&mut self, segment: usize, position: usize) -> Result<()> {
        let (page, row, token) = (position / PAGE_POSITIONS, position % PAGE_POSITIONS, self.token_at(position));
        let (model, packing, extent) = (&*self.model, &self.packing, self.choice.extent);
        let layout = &packing.kept;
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

        let start = layout.leaves[own.start].start;
        let (records, whole) = (&bytes[start - span.start..], vec![0; packing.whole_bytes]);
        let mut opener = Opener { model, packing, kept: (records, start), whole, products: Vec::new() };
        if self.products || packing.whole_bytes > 0 {
            let context = if packing.whole_bytes > 0 { &self.context[..] } else { &[] };
            let cell = Cell { position, segment, producing, records, context };
            let Ok(_) = Replay { model: model.description(), layout, cell, witness: &mut opener }.run(residual);
        }
        let mut scratch = Vec::new();
        for index in leaves {
            let committed = packing.committed(index, leaf(index), &opener.whole, &mut scratch);
            send_leaf(frames, committed, digests.leaves[row][index]).map_err(|error| match packing.whole_bytes {
                0 => error,
                _ => Error::Failed(format!("{error}, or the engine did not compute this model")),
            })?;
        }
        if self.products {
            opener.products.iter().for_each(|products| _ = frames.frame(products.as_bytes()));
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
                Some(Part::Kv { layer, heads, pages }) => self.write_streams(layer, heads, pages)?,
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
