//! Expands a challenge into the parts of its opening.

use super::commitment::Index;
use super::{Challenge, Choice, Level};
use crate::Result;
use crate::error::require;
use crate::hash::Domain;
use crate::replay::{Layout, PAGE_POSITIONS};
use crate::spec::Draw;
use std::ops::Range;

/// The size of a trace. The receipt's counts alone decide which positions produce tokens.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Prompt tokens: at least one.
    pub prompt: usize,
    /// Generated tokens: at least one.
    pub generated: usize,
}

impl Extent {
    /// Positions in the trace. The last token is never evaluated.
    pub fn positions(self) -> usize {
        self.prompt + self.generated - 1
    }

    /// The positions whose logits give a token.
    pub fn producing(self) -> Range<usize> {
        self.prompt - 1..self.positions()
    }

    /// The positions that a deep audit from `start` to before `end` opens.
    pub(crate) fn within(self, start: u32, end: u32) -> Range<usize> {
        start as usize..self.positions().min(end as usize)
    }

    /// Pages in the trace.
    pub fn pages(self) -> usize {
        self.positions().div_ceil(PAGE_POSITIONS)
    }

    /// Positions in one of them.
    pub fn page_length(self, page: usize) -> usize {
        PAGE_POSITIONS.min(self.positions() - page * PAGE_POSITIONS)
    }
}

/// A run of frames in an opening, after the index and the draws.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// The start of some KV streams of a layer, for the cells of its segment that follow.
    Kv {
        /// The layer.
        layer: usize,
        /// Its KV heads.
        heads: Range<usize>,
        /// How many pages of each.
        pages: usize,
    },
    /// One cell.
    Cell {
        /// Its segment.
        segment: usize,
        /// Its position.
        position: usize,
    },
}

/// All that an opening holds of one choice, in order.
pub struct Plan {
    /// The size of the trace.
    pub extent: Extent,
    /// Segment by segment: the KV of each layer, then the cells.
    pub parts: Vec<Part>,
}

struct Dice(blake3::OutputReader);

impl Dice {
    fn pick(&mut self, range: Range<usize>) -> usize {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        range.start + ((u128::from(u64::from_le_bytes(bytes)) * range.len() as u128) >> 64) as usize
    }
}

impl Plan {
    /// The most cells that a full audit opens of a choice.
    pub fn full_cells(layout: &Layout) -> u64 {
        2 * layout.segments() as u64 + 1
    }

    /// Expands a challenge: a plan for each choice.
    pub fn for_choices(
        challenge: &Challenge,
        layout: &Layout,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Vec<Self>> {
        let mut dice = Dice(Domain::CHALLENGE.hasher().update(&challenge.seed).finalize_xof());
        let plans: Vec<_> = extents.map(|extent| Self::new(challenge, layout, extent, &mut dice)).collect();
        require!(plans.iter().any(|plan| !plan.parts.is_empty()), "the audit names none of the response's positions");
        Ok(plans)
    }

    fn new(challenge: &Challenge, layout: &Layout, extent: Extent, dice: &mut Dice) -> Self {
        let through = dice.pick(extent.producing());
        let mut parts = Vec::new();
        for segment in 0..layout.segments() {
            let mut positions = match challenge.level {
                Level::Deep { start, end } => Vec::from_iter(extent.within(start, end)),
                _ if segment + 1 < layout.segments() => {
                    let among = if dice.pick(0..2) == 0 { extent.producing() } else { 0..extent.positions() };
                    vec![dice.pick(among)]
                }
                // The last segment always has a tail, so its other cells get a draw of their own.
                _ => [extent.producing(), 0..extent.prompt - 1]
                    .into_iter()
                    .filter(|among| !among.is_empty())
                    .map(|among| dice.pick(among))
                    .collect(),
            };
            positions.extend((challenge.level == Level::Full).then_some(through));
            positions.sort_unstable();
            positions.dedup();
            let Some(pages) = positions.last().map(|last| last / PAGE_POSITIONS + 1) else { continue };
            for layer in layout.layers_of(segment) {
                let mut heads = 0..layout.shape.kv_heads;
                if challenge.level == Level::Routine {
                    heads.start = dice.pick(heads.clone());
                    heads.end = heads.start + 1;
                }
                parts.push(Part::Kv { layer, heads, pages });
            }
            parts.extend(positions.into_iter().map(|position| Part::Cell { segment, position }));
        }
        Self { extent, parts }
    }

    /// How many cells it opens.
    pub fn cells(&self) -> u64 {
        self.parts.iter().filter(|part| matches!(part, Part::Cell { .. })).count() as u64
    }

    /// No honest opening is larger than this.
    pub fn size_limit(&self, layout: &Layout, choice: &Choice) -> u64 {
        let stack_bytes = |layer| {
            layout.stacks_of(layer).iter().map(|stack| (8 * stack.rows + 4) * layout.runs_of(stack.site)).sum::<usize>()
        };
        let proof = 32 * (PAGE_POSITIONS + layout.leaves.len() + 64) + 4 * layout.shape.width;
        let parts = self.parts.iter().map(|part| match *part {
            Part::Kv { ref heads, pages, .. } => {
                heads.len() * (pages * PAGE_POSITIONS * layout.kv_row_bytes() + 36 * self.extent.pages() + 4)
            }
            Part::Cell { segment, .. } => {
                let tail = (segment + 1 == layout.segments()).then_some(layout.shape.layers);
                let records = layout.leaves[2 * segment + 1].end - layout.leaves[2 * segment].start;
                proof + records + layout.layers_of(segment).chain(tail).map(stack_bytes).sum::<usize>()
            }
        });
        let draws = choice.draw_bytes.min(self.extent.generated as u64 * Draw::largest(layout.shape.tokens) as u64);
        parts.map(|bytes| bytes as u64).sum::<u64>()
            + draws
            + 36 * Index::length(self.extent, layout.streams()) as u64
            + 128
    }
}
