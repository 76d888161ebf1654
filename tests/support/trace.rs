//! A trace as plain data, which a cheating provider can edit before or after it commits. Committing and opening are
//! written here a second time, slowly, from the protocol page.

use super::*;
use commitllm::hash::{Digest, Domain};
use commitllm::math::grid::GridInput;
use commitllm::replay::{Bound, Bounded, Cell, KvContext, Layout, PAGE_POSITIONS, Replay, Stack, Witness};
use commitllm::spec::Request;
use commitllm::verifier::Verdict;
use commitllm::wire::commitment::{self, Index};
use commitllm::wire::{Challenge, Exchange, Extent, Level, Part, Plan};
use std::convert::Infallible;
use std::io::Read;
use std::ops::Range;
use std::rc::Rc;
use zerocopy::IntoBytes;

#[derive(Clone)]
pub struct Trace<'a> {
    /// The weights that it is opened with.
    pub model: &'a Model,
    pub layout: Rc<Layout>,
    pub extent: Extent,
    pub tokens: Vec<u32>,
    /// The records of each position that was fetched.
    pub rows: Vec<Vec<u8>>,
    /// K and V, for each layer with all its heads.
    pub layers: Vec<KvContext>,
    pub draws: Vec<Vec<u8>>,
}

/// What a replay computed and found. Nothing stops it.
pub struct Findings<'a> {
    model: &'a Model,
    pub products: Vec<Vec<u8>>,
    /// Each comparison, with its layer and the share of its bound.
    pub shares: Vec<(Bound, usize, f64)>,
}

impl Witness for Findings<'_> {
    type Stop = Infallible;

    fn multiply(&mut self, stack: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Infallible> {
        self.model.multiply(&stack.matrices, input, products);
        self.products.push(products.as_bytes().into());
        Ok(())
    }

    fn judge(&mut self, bound: Bound, layer: usize, _: usize, share: f64) -> Result<(), Infallible> {
        self.shares.push((bound, layer, share));
        Ok(())
    }
}

impl<'a> Trace<'a> {
    /// The whole trace of a response's first choice.
    pub fn of(forger: &Forger, model: &'a Model, exchange: &Exchange) -> Self {
        Self::within(forger, model, exchange, Level::EVERYTHING)
    }

    /// What a deep audit shows of it.
    pub fn within(forger: &Forger, model: &'a Model, exchange: &Exchange, level: Level) -> Self {
        let (challenge, mut opening) =
            (Challenge { products: false, ..seeded_challenge(exchange, level, 0) }, Vec::new());
        forger.server.answer(exchange, &challenge).read_to_end(&mut opening).unwrap();
        let request = Request::parse(exchange.route, &exchange.request, model.description()).unwrap();
        let prompt = forger.verifier.language().resolve(&request, request.date.unwrap()).unwrap().prompt;
        let (extent, mut frames) = (extent_of(exchange), frames_of(&opening).into_iter().skip(1));
        let served = forger.verifier.layout_of(&receipt_of(exchange).receipt);
        let mut trace = Self {
            model,
            layout: Rc::new(Layout { setup: served.setup, ..Layout::new(model.description(), served.profile) }),
            extent,
            tokens: [prompt, receipt_of(exchange).receipt.choices.remove(0).tokens].concat(),
            rows: vec![Vec::new(); extent.positions()],
            layers: Vec::new(),
            draws: frames.by_ref().take(extent.generated).collect(),
        };
        for part in trace.plan(&challenge).parts {
            match part {
                Part::Kv { heads, pages, .. } => {
                    let rows = heads.clone().map(|_| {
                        let bytes = frames.by_ref().take(pages + 1).collect::<Vec<_>>()[..pages].concat();
                        bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half)).collect()
                    });
                    trace.layers.push(KvContext { rows: rows.collect(), heads });
                }
                Part::Cell { segment, position } => {
                    let (before, leaves) = (if segment == 0 { 4 } else { 3 }, trace.leaves_of(segment, position).len());
                    trace.rows[position].extend(frames.by_ref().skip(before).take(leaves).flatten());
                }
            }
        }
        trace
    }

    pub fn plan(&self, challenge: &Challenge) -> Plan {
        Plan::for_choices(challenge, &self.layout, [self.extent].into_iter()).unwrap().remove(0)
    }

    fn leaves_of(&self, segment: usize, position: usize) -> Range<usize> {
        self.layout.leaves_of(segment, self.extent.producing().contains(&position))
    }

    fn leaf(&self, position: usize, leaf: usize) -> &[u8] {
        &self.rows[position][self.layout.leaves[leaf].clone()]
    }

    /// K and then V of one head at one position.
    pub fn kv(&mut self, layer: usize, head: usize, position: usize) -> &mut [u16] {
        let length = self.layout.kv_row_bytes() / 2;
        &mut self.layers[layer].rows[head][position * length..][..length]
    }

    fn leaf_digests(&self, position: usize) -> Vec<Digest> {
        (0..self.layout.leaves.len() - 1).map(|leaf| Domain::DATA.hash(self.leaf(position, leaf))).collect()
    }

    fn position_digests(&self, page: usize) -> Vec<Digest> {
        let positions = (0..self.extent.page_length(page)).map(|row| page * PAGE_POSITIONS + row);
        positions.map(|position| commitment::position_digest(position, &self.leaf_digests(position))).collect()
    }

    fn kv_leaves(&self, layer: usize, head: usize) -> impl Iterator<Item = &[u8]> {
        self.layers[layer].rows[head].as_bytes().chunks(PAGE_POSITIONS * self.layout.kv_row_bytes())
    }

    pub fn index(&self) -> Index {
        let (heads, closing) = (self.layout.shape.kv_heads, self.layout.leaves.len() - 1);
        let chain = |stream| {
            let leaves = self.kv_leaves(stream / heads, stream % heads).map(|leaf| Domain::DATA.hash(leaf));
            leaves.fold(commitment::kv_start(stream), |link, leaf| commitment::kv_link(link, &leaf))
        };
        Index {
            pages: (0..self.extent.pages()).map(|page| commitment::page_digest(&self.position_digests(page))).collect(),
            closings: self.extent.producing().map(|position| Domain::DATA.hash(self.leaf(position, closing))).collect(),
            draws: self.draws.iter().map(|draw| Domain::DATA.hash(draw)).collect(),
            streams: (0..self.layout.streams()).map(chain).collect(),
        }
    }

    /// A response whose receipt commits to this trace.
    pub fn commit(&self, forger: &Forger, exchange: &Exchange) -> Exchange {
        forger.receipt(exchange, |receipt| {
            let (index, choice) = (self.index(), &mut receipt.choices[0]);
            (choice.trace_root, choice.kv_root) = (index.trace_root(), index.kv_root());
            choice.draw_bytes = self.draws.concat().len() as u64;
        })
    }

    /// Replays a cell with some opened heads for each of its layers, or with none.
    pub fn replay(&self, segment: usize, position: usize, context: &[KvContext]) -> Findings<'a> {
        let (model, layout, leaves) = (self.model.description(), &*self.layout, self.leaves_of(segment, position));
        let residual = match segment {
            0 => Bounded::embedding(model, self.model.embedding(self.tokens[position] as usize).0),
            _ => Bounded::checkpoint(self.leaf(position, 2 * segment - 1)),
        };
        let records = &self.rows[position][layout.leaves[leaves.start].start..layout.leaves[leaves.end - 1].end];
        let cell = Cell { position, segment, producing: self.extent.producing().contains(&position), records, context };
        let mut findings = Findings { model: self.model, products: Vec::new(), shares: Vec::new() };
        let Ok(_) = Replay { model, layout, cell, witness: &mut findings }.run(residual);
        findings
    }

    /// The frames that open some parts.
    pub fn frames(&self, parts: &[Part]) -> Vec<Vec<u8>> {
        let mut frames = [vec![self.index().digests().concat()], self.draws.clone()].concat();
        for part in parts {
            match *part {
                Part::Kv { layer, ref heads, pages } => {
                    for head in heads.clone() {
                        frames.extend(self.kv_leaves(layer, head).take(pages).map(Vec::from));
                        let later = self.kv_leaves(layer, head).skip(pages);
                        frames.push(later.flat_map(|leaf| Domain::DATA.hash(leaf)).collect());
                    }
                }
                Part::Cell { segment, position } => {
                    frames.push(self.position_digests(position / PAGE_POSITIONS).concat());
                    frames.push(self.leaf_digests(position).concat());
                    let leaves = self.leaves_of(segment, position);
                    if segment == 0 {
                        let (row, path) = self.model.embedding(self.tokens[position] as usize);
                        frames.extend([row.into(), path.concat()]);
                    }
                    let from_checkpoint = leaves.start.saturating_sub(1)..leaves.end;
                    frames.extend(from_checkpoint.map(|leaf| self.leaf(position, leaf).into()));
                    frames.extend(self.replay(segment, position, &[]).products);
                }
            }
        }
        frames
    }

    /// The first seeded routine challenge whose parts suit a test.
    pub fn challenge_where(&self, exchange: &Exchange, suits: impl Fn(&[Part]) -> bool) -> Challenge {
        let mut challenges = (0..10_000).map(|seed| seeded_challenge(exchange, Level::Routine, seed));
        challenges.find(|challenge| suits(&self.plan(challenge).parts)).unwrap()
    }

    /// Opens this trace for a response, whatever that commits to.
    pub fn answer(&self, forger: &Forger, exchange: &Exchange, challenge: &Challenge) -> Verdict {
        forger.verdict(exchange, challenge, &self.frames(&self.plan(challenge).parts))
    }

    /// Commits to this trace, and opens it.
    pub fn audit(&self, forger: &Forger, exchange: &Exchange, level: Level) -> Verdict {
        let committed = self.commit(forger, exchange);
        self.answer(forger, &committed, &seeded_challenge(&committed, level, 0))
    }
}
