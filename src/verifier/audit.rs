//! Checks an opening as it streams in. The plan alone says what comes next, and every commitment is the receipt's.

use super::products::Judge;
use super::receipt::Claim;
use super::verdict::{Check, Code, Fault, Verdict};
use super::{Chances, Verifier};
use crate::Progress;
use crate::hash::{Digest, MerkleTree};
use crate::replay::{self, Bounded, Cell, KvContext, Layout, PAGE_POSITIONS, Replay};
use crate::spec::{Draw, Sampler, Step, TokenLogprobs};
use crate::wire::commitment::{self, Index};
use crate::wire::{Challenge, Choice, Extent, FrameReader, Part, Plan};
use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use zerocopy::IntoBytes;

/// Proof that an opening was checked to its end. Only this module can make one.
pub struct Audited(Chances);

impl Audited {
    pub fn chances(&self) -> Chances {
        self.0
    }
}

/// The audit of one choice.
struct Audit<'a, R> {
    verifier: &'a Verifier,
    layout: &'a Layout,
    frames: &'a mut FrameReader<R>,
    verdict: &'a mut Verdict,
    products: bool,
    extent: Extent,
    /// Prompt and reply.
    tokens: Vec<u32>,
    /// Follows the tails, which come in order.
    sampler: Sampler,
    logprobs: &'a [TokenLogprobs],
    index: Index,
    /// The draws whose tails are opened, by position.
    draws: HashMap<usize, Draw>,
    /// The opened heads of the current segment's layers.
    context: Vec<KvContext>,
}

impl Verifier {
    pub(super) fn audit(
        &self,
        claim: &Claim,
        challenge: &Challenge,
        plans: &[Plan],
        opening: impl Read,
        verdict: &mut Verdict,
        progress: Progress,
    ) -> Result<Audited, Fault> {
        let mut frames = FrameReader::new(challenge, opening.take(self.size_limit(&claim.signed, plans)));
        let (mut done, total) = (0, plans.iter().map(Plan::cells).sum());
        verdict.level = Some(challenge.level.name());

        let checked = plans.iter().enumerate().try_for_each(|(index, plan)| {
            let checked =
                Audit::begin(self, claim, index, challenge.products, &mut frames, verdict).and_then(|mut audit| {
                    audit.check_draws(&claim.signed.receipt.choices[index], plan)?;
                    plan.parts.iter().try_for_each(|part| {
                        done += u64::from(matches!(part, Part::Cell { .. }));
                        audit.check_part(part).inspect(|()| progress(done, total))
                    })
                });
            checked.inspect_err(|_| verdict.choice = Some(index))
        });
        if let Err(fault) = checked.and_then(|()| Ok(frames.expect_end()?)) {
            verdict.evidence =
                fault.code != Code::NoOpening && frames.skip_rest().and_then(|()| frames.finish(&claim.signed)).is_ok();
            return Err(fault);
        }
        frames.finish(&claim.signed)?;
        let layout = self.layout_of(&claim.signed.receipt);
        let chances = plans.iter().map(|plan| Chances::new(challenge.level, layout, plan.extent));
        Ok(Audited(chances.reduce(Chances::least).expect("a receipt has a choice")))
    }
}

/// The request's own grammar or bias can leave no token, or exceed a limit. That is not the provider's doing.
fn unsupported(error: crate::Error) -> Fault {
    Fault::new(Code::Feature, error)
}

fn check_draw(step: &Step, bytes: &[u8], token: u32) -> Result<Draw, Fault> {
    let message = "a token's candidates are not those that the sampler keeps";
    let draw = borsh::from_slice(bytes).map_err(|_| Fault::new(Code::Sampling, message))?;
    Fault::unless(step.is_well_formed(&draw), Code::Sampling, message)?;
    Fault::unless(step.pick(&draw) == token, Code::Sampling, "a token is not the one that the sampler draws")?;
    Ok(draw)
}

impl<'a, R: Read> Audit<'a, R> {
    /// Reads the index of a choice.
    fn begin(
        verifier: &'a Verifier,
        claim: &'a Claim,
        number: usize,
        products: bool,
        frames: &'a mut FrameReader<R>,
        verdict: &'a mut Verdict,
    ) -> Result<Self, Fault> {
        let (choice, layout) = (&claim.signed.receipt.choices[number], verifier.layout_of(&claim.signed.receipt));
        let extent = claim.signed.receipt.extent(choice);
        let index = Index::from_digests(frames.digests(Index::length(extent, layout.streams()))?, extent);
        let is_committed = index.trace_root() == choice.trace_root && index.kv_root() == choice.kv_root;
        Fault::unless(is_committed, Code::Commitment, "the opening is not of the trace that the receipt commits to")?;
        Ok(Self {
            verifier,
            layout,
            frames,
            verdict,
            products,
            extent,
            tokens: [&claim.job.prompt[..], &choice.tokens].concat(),
            sampler: Sampler::new(&claim.job, verifier.description(), number as u32),
            logprobs: &claim.outputs[number].logprobs,
            index,
            draws: HashMap::new(),
            context: layout.layers_of(0).map(|_| KvContext::default()).collect(),
        })
    }

    fn check_part(&mut self, part: &Part) -> Result<(), Fault> {
        match *part {
            Part::Kv { layer, ref heads, pages } => {
                self.read_kv(layer, heads.clone(), pages).map_err(|fault| fault.in_layer(layer))
            }
            Part::Cell { segment, position } => {
                let first = self.layout.layers_of(segment).start;
                self.check_cell(segment, position).map_err(|fault| fault.at(position).in_layer(first))
            }
        }
    }

    fn require_committed(&mut self, found: Digest, committed: Digest, leaves: usize, what: &str) -> Result<(), Fault> {
        Fault::unless(
            found == committed,
            Code::Commitment,
            format_args!("{what} in the opening is not the one that was committed"),
        )?;
        self.verdict.passed(Check::Commitments, leaves);
        Ok(())
    }

    /// Replays the draw of every generated token.
    fn check_draws(&mut self, choice: &Choice, plan: &Plan) -> Result<(), Fault> {
        let last = self.layout.segments() - 1;
        let mut tails = plan.parts.iter().filter_map(|part| match *part {
            Part::Cell { segment, position } if segment == last && position >= plan.extent.producing().start => {
                Some(position)
            }
            _ => None,
        });
        let (mut next_tail, mut size, mut sampler) = (tails.next(), 0, self.sampler.clone());
        for (index, position) in self.extent.producing().enumerate() {
            let mut bytes = vec![0; self.frames.peek()?.min(Draw::largest(self.layout.shape.tokens))];
            let digest = self.frames.frame(&mut bytes)?;
            self.require_committed(digest, self.index.draws[index], 1, "a draw").map_err(|fault| fault.at(position))?;
            size += bytes.len() as u64;

            let step = sampler.step().map_err(unsupported)?;
            let draw = check_draw(&step, &bytes, choice.tokens[index]).map_err(|fault| fault.at(position))?;
            sampler.advance(choice.tokens[index]).map_err(unsupported)?;
            self.verdict.passed(Check::Sampling, 1);
            if next_tail == Some(position) {
                self.draws.insert(position, draw);
                next_tail = tails.next();
            }
        }
        Fault::unless(
            size == choice.draw_bytes,
            Code::Opening,
            "the draws do not have the size that the receipt states",
        )
    }

    fn read_kv(&mut self, layer: usize, heads: Range<usize>, pages: usize) -> Result<(), Fault> {
        let layout = self.layout;
        let (slot, row_length) = (layer % layout.profile.segment_layers(), layout.kv_row_bytes() / 2);
        // The buffers of the segment before are used again.
        let mut streams = std::mem::take(&mut self.context[slot].rows);
        streams.resize(heads.len(), Vec::new());
        for (head, rows) in heads.clone().zip(&mut streams) {
            let stream = layer * layout.shape.kv_heads + head;
            rows.resize(self.extent.positions().min(pages * PAGE_POSITIONS) * row_length, 0);
            let mut link = commitment::kv_start(stream);
            for page in rows.chunks_mut(PAGE_POSITIONS * row_length) {
                link = commitment::kv_link(link, &self.frames.frame(page.as_mut_bytes())?);
            }
            link = self.frames.digests(self.extent.pages() - pages)?.iter().fold(link, commitment::kv_link);
            self.require_committed(link, self.index.streams[stream], pages, "a head's K and V")?;
            Fault::unless(
                replay::is_below_ceiling(self.verifier.description(), layout.setup.cache, layer, head, rows),
                Code::CellKv,
                "K or V is larger at some position than the model's weights can make it",
            )?;
        }
        self.context[slot] = KvContext { heads, rows: streams };
        Ok(())
    }

    /// The committed digest of each leaf that a position has.
    fn read_leaf_digests(&mut self, position: usize) -> Result<Vec<Digest>, Fault> {
        let (page, row) = (position / PAGE_POSITIONS, position % PAGE_POSITIONS);
        let positions = self.frames.digests(self.extent.page_length(page))?;
        self.require_committed(commitment::page_digest(&positions), self.index.pages[page], 0, "a page")?;
        let mut leaves = self.frames.digests(self.layout.leaves.len() - 1)?;
        self.require_committed(commitment::position_digest(position, &leaves), positions[row], 0, "a position")?;
        leaves.extend(position.checked_sub(self.extent.producing().start).map(|index| self.index.closings[index]));
        Ok(leaves)
    }

    /// The embedding of a position's own input token.
    fn read_embedding(&mut self, position: usize) -> Result<Bounded, Fault> {
        let (model, token) = (self.verifier.description(), self.tokens[position] as usize);
        let mut row = vec![0; model.embedding_type.row_bytes(model.shape.width)];
        let leaf = self.frames.frame(&mut row)?;
        let path = self.frames.digests(MerkleTree::path_length(token, model.shape.tokens))?;
        let root = MerkleTree::root_from_path(leaf, token, model.shape.tokens, &path);
        Fault::unless(
            root == model.embedding_root,
            Code::CellEmbedding,
            "the embedding is not the model's for this token",
        )?;
        self.verdict.passed(Check::Embedding, 1);
        Ok(Bounded::embedding(model, &row))
    }

    /// Consecutive leaves of a position, end to end.
    fn read_leaves(&mut self, leaves: Range<usize>, digests: &[Digest]) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        for leaf in leaves {
            let start = bytes.len();
            bytes.resize(start + self.layout.leaves[leaf].len(), 0);
            let digest = self.frames.frame(&mut bytes[start..])?;
            self.require_committed(digest, digests[leaf], 1, "a record")?;
        }
        Ok(bytes)
    }

    fn check_cell(&mut self, segment: usize, position: usize) -> Result<(), Fault> {
        let (Verifier { basis, language, .. }, layout) = (self.verifier, self.layout);
        let producing = self.extent.producing().contains(&position);
        let digests = self.read_leaf_digests(position)?;
        let residual = match segment {
            0 => self.read_embedding(position)?,
            _ => Bounded::checkpoint(&self.read_leaves(2 * segment - 1..2 * segment, &digests)?),
        };
        let records = self.read_leaves(layout.leaves_of(segment, producing), &digests)?;

        let cell = Cell { position, segment, producing, records: &records, context: &self.context };
        let witness = &mut Judge { basis, frames: self.frames, products: self.products, verdict: self.verdict };
        let Some(logits) = (Replay { model: &language.description, layout, cell, witness }).run(residual)? else {
            return Ok(());
        };
        for &token in &self.tokens[self.extent.prompt + self.sampler.drawn()..position + 1] {
            self.sampler.advance(token).map_err(unsupported)?;
        }
        let reported = self.logprobs.get(self.sampler.drawn());
        let share =
            replay::check_tail(logits, &self.sampler.step().map_err(unsupported)?, &self.draws[&position], reported);
        let checked =
            self.verdict.bounded(Check::Tail, 1, share, Code::Tail, "a token's candidates or log probability");
        checked.map_err(|fault| fault.in_layer(layout.shape.layers))
    }
}
