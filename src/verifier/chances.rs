//! How likely an audit is to catch a cheat, wherever the provider has put it.

use crate::replay::{Layout, Site};
use crate::wire::{Extent, Level};
use serde::Serialize;

/// The least probability that an audit of this kind catches a cheat. Where a deep audit is not certain to, the figure
/// is the share of all positions that it covered.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Chances {
    /// A single wrong (position, layer, KV head).
    pub one_cell: f64,
    /// A tenth of the positions, rounded up, wrong in every layer and head.
    pub tenth_of_positions: f64,
    /// One KV head of one layer, wrong at every position.
    pub one_head_everywhere: f64,
}

/// The least probability that a routine cell notices attention which is wrong in every head. Where heads share the
/// scale of a block of codes, a false peak in one of them makes zeros right for the others.
fn noticing(layout: &Layout) -> f64 {
    let shape = &layout.shape;
    let group = shape.heads / shape.kv_heads * shape.head_size;
    let formats = layout.stacks.iter().filter(|stack| stack.site == Site::Out).map(|stack| stack.format);
    let block = formats
        .flat_map(|format| format.roundings.iter().map(move |rounding| rounding.block(format.columns)))
        .fold(1, usize::max);
    // A head that straddles two blocks can serve both.
    let covered =
        if block <= group { 1 } else { block.div_ceil(group) * if block.is_multiple_of(group) { 1 } else { 2 } };
    1.0 / covered.min(shape.kv_heads) as f64
}

/// The probability that a sampled audit catches none of `bad` positions, of which `late` are producing, if a cell
/// there does so with the probability `noticing`.
fn miss(level: Level, (segments, noticing): (usize, f64), extent: Extent, bad: usize, late: usize) -> f64 {
    let among = |count: usize, all: usize| noticing * count as f64 / all.max(1) as f64;
    let (of_late, of_early) = (among(late, extent.generated), among(bad - late, extent.prompt - 1));
    let in_a_segment = (of_late + among(bad, extent.positions())) / 2.0;
    let through = if level == Level::Full { 1.0 - of_late } else { 1.0 };
    (1.0 - in_a_segment).powi(segments as i32 - 1) * (1.0 - of_late) * (1.0 - of_early) * through
}

impl Chances {
    /// Those of one choice.
    pub fn new(level: Level, layout: &Layout, extent: Extent) -> Self {
        let (positions, bad) = (extent.positions(), extent.positions().div_ceil(10));
        if let Level::Deep { start, end } = level {
            let opened = extent.within(start, end);
            let covered = opened.len() as f64 / positions as f64;
            return Self {
                one_cell: covered,
                tenth_of_positions: if opened.len() + bad > positions { 1.0 } else { covered },
                // Only a producing position has attention in the last layer.
                one_head_everywhere: (!opened.is_empty() && opened.end > extent.producing().start).into(),
            };
        }
        let of_head = if level == Level::Routine { 1.0 / layout.shape.kv_heads as f64 } else { 1.0 };
        let placements = bad.saturating_sub(extent.prompt - 1)..=bad.min(extent.generated);
        let cells = (layout.segments(), if level == Level::Routine { noticing(layout) } else { 1.0 });
        let misses = placements.map(|late| miss(level, cells, extent, bad, late));
        Self {
            // A prompt position is drawn only in the half of the audits that draw from all positions.
            one_cell: 0.5 / positions as f64 * of_head,
            tenth_of_positions: 1.0 - misses.fold(0.0, f64::max),
            one_head_everywhere: of_head,
        }
    }

    /// Those of two choices together.
    pub(super) fn least(self, other: Self) -> Self {
        Self {
            one_cell: self.one_cell.min(other.one_cell),
            tenth_of_positions: self.tenth_of_positions.min(other.tenth_of_positions),
            one_head_everywhere: self.one_head_everywhere.min(other.one_head_everywhere),
        }
    }
}
