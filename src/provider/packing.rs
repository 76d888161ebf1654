//! How a position's records are kept. A compact ring has only the low bits of each attention output's codes, which are a
//! quarter of a trace. They are committed whole all the same, and an opener finds them again by attending.

use crate::math::codes::pack_low_bits;
use crate::model::Description;
use crate::replay::{CacheType, Layout, Profile, Site, Stack};
use std::ops::Range;

/// The longest context of a compact ring. A low bit pins a code that is less than half a step off, and `f32` sums over
/// this many positions lose at most a quarter step of a block's largest element. It also bounds an opener's memory.
const MAX_CONTEXT: u32 = 1 << 15;

/// A record that is kept in part.
struct Cut {
    /// Where that part lies in a kept row.
    kept: Range<usize>,
    /// Where the whole record lies among the row's [whole records](Packing::whole_bytes).
    whole: Range<usize>,
}

pub struct Packing {
    /// What is committed.
    pub layout: Layout,
    /// What the ring holds.
    pub kept: Layout,
    /// One for each stack, if it has one.
    cuts: Vec<Option<Cut>>,
    /// The size of the records of one row that are kept in part, end to end.
    pub whole_bytes: usize,
}

impl Packing {
    pub fn new(model: &Description, layout: Layout, compact: bool) -> Self {
        let kept = if compact { layout.compacted(model) } else { layout.clone() };
        let mut whole_bytes = 0;
        let cut = |(whole, kept): (&Stack, &Stack)| {
            (kept.site == Site::Out && kept.format.has_low_bits()).then(|| {
                whole_bytes += whole.record.len();
                Cut { kept: kept.record.clone(), whole: whole_bytes - whole.record.len()..whole_bytes }
            })
        };
        let cuts = layout.stacks.iter().zip(&kept.stacks).map(cut).collect();
        Self { layout, kept, cuts, whole_bytes }
    }

    /// Whether an engine attends so exactly that a ring can be compact. Half sums and a rounded Q are too coarse.
    pub fn can_be_compact(layout: &Layout, context: u32) -> bool {
        layout.profile == Profile::GgmlCpu && layout.setup.cache.keys <= CacheType::F16 && context <= MAX_CONTEXT
    }

    /// Where a stack's record lies among a row's whole records, if it is kept in part.
    pub fn whole_range(&self, stack: &Stack) -> Option<Range<usize>> {
        self.cuts[stack.index].as_ref().map(|cut| cut.whole.clone())
    }

    /// Makes the part that is kept of a stack's whole record.
    pub fn cut(stack: &Stack, whole: &[u8], kept: &mut [u8]) {
        let (scales, codes) = whole.split_at(whole.len() - stack.columns);
        kept[..scales.len()].copy_from_slice(scales);
        pack_low_bits(codes.as_chunks().0.iter(), &mut kept[scales.len()..]);
    }

    /// The reverse, given the codes.
    pub fn restore(kept: &[u8], codes: &[u8], whole: &mut [u8]) {
        let (scales, rest) = whole.split_at_mut(whole.len() - codes.len());
        scales.copy_from_slice(&kept[..scales.len()]);
        rest.copy_from_slice(codes);
    }

    /// A leaf as it is committed, from the same leaf as it is kept and the row's whole records.
    pub fn committed<'a>(&self, leaf: usize, kept: &'a [u8], whole: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if kept.len() == self.layout.leaves[leaf].len() {
            return kept;
        }
        let (range, mut done) = (&self.kept.leaves[leaf], 0);
        scratch.clear();
        for cut in self.cuts.iter().flatten().filter(|cut| range.contains(&cut.kept.start)) {
            scratch.extend_from_slice(&kept[done..cut.kept.start - range.start]);
            scratch.extend_from_slice(&whole[cut.whole.clone()]);
            done = cut.kept.end - range.start;
        }
        scratch.extend_from_slice(&kept[done..]);
        scratch
    }
}
