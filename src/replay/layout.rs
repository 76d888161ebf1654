//! What is recorded for one position, and where.

use super::{Cache, Format, Profile};
use crate::Result;
use crate::model::quant::WeightType;
use crate::model::{Description, Matrix, Role, Shape};
use std::ops::Range;

/// Positions in a page, and so in a leaf of K and V rows.
pub const PAGE_POSITIONS: usize = 32;

/// A place in a layer where matrices read one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named after the matrices")]
pub enum Site {
    Qkv,
    Out,
    Router,
    GateUp,
    Down,
    Head,
}

impl Site {
    /// The matrices that read it.
    pub fn roles(self) -> &'static [Role] {
        match self {
            Self::Qkv => &[Role::Q, Role::K, Role::V],
            Self::Out => &[Role::Out],
            Self::Router => &[Role::Router],
            Self::GateUp => &[Role::Gate, Role::Up],
            Self::Down => &[Role::Down],
            Self::Head => &[Role::Head],
        }
    }
}

/// The matrices of one site that have the same weight type. They share a record, a grid and one Freivalds check.
/// Unlike types get their own, since their kernels may round the same input differently.
#[derive(Clone)]
pub struct Stack {
    /// Its place among all stacks.
    pub index: usize,
    /// Its layer.
    pub layer: usize,
    /// Its site.
    pub site: Site,
    /// Its matrices, top to bottom.
    pub matrices: Vec<Matrix>,
    /// Their rows together.
    pub rows: usize,
    /// The length of each row.
    pub columns: usize,
    /// Their type.
    pub kind: WeightType,
    /// Every row's norm on the weight grid is below 2^this.
    pub weight_bits: i64,
    /// The form of the input's record. The attention output's holds whole codes, so that a cell can be replayed
    /// without opening every head. At a mixture's Down site it spans the inputs of all the experts that ran.
    pub format: Format,
    /// Where the input's record lies in a position's row.
    pub record: Range<usize>,
}

impl Stack {
    /// The same stack in one expert.
    pub fn of_expert(&self, expert: usize) -> Self {
        Self { matrices: self.matrices.iter().map(|&matrix| Matrix { expert, ..matrix }).collect(), ..self.clone() }
    }
}

/// What an operator's settings decide about attention.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    /// The types of K and V.
    pub cache: Cache,
    /// Whether LongRoPE's long factors apply.
    pub long_rope: bool,
}

impl Setup {
    /// That of an engine which fits `context` tokens in a sequence.
    pub fn new(model: &Description, cache: Cache, context: u32) -> Result<Self> {
        cache.admit(&model.shape)?;
        Ok(Self {
            cache,
            long_rope: model.features.long_rope.as_ref().is_some_and(|long| context > long.original_context),
        })
    }
}

/// The row of records that each position has. It is cut into two leaves for each segment: the records of the
/// segment's layers, then its checkpoint. The very last leaf, the *closing* one, holds all that only a producing
/// position has: what follows K and V in the last layer, the last checkpoint, and the LM head's input.
#[derive(Clone)]
pub struct Layout {
    /// The model's shape.
    pub shape: Shape,
    /// The profile.
    pub profile: Profile,
    /// The engine's settings. No record's place depends on them.
    pub setup: Setup,
    /// Whether it is [compacted](Self::compacted).
    pub is_compact: bool,
    /// All stacks, in the order of the forward pass.
    pub stacks: Vec<Stack>,
    /// The residual after each segment.
    pub checkpoints: Vec<Range<usize>>,
    /// In a mixture of experts, those that each layer chose.
    pub routes: Vec<Range<usize>>,
    /// The leaves.
    pub leaves: Vec<Range<usize>>,
}

impl Layout {
    /// Lays out a model's records under a profile, with an F16 cache.
    pub fn new(model: &Description, profile: Profile) -> Self {
        Self::arrange(model, profile, false)
    }

    /// The same with only the low bits of the attention outputs' codes. A provider may keep that, but never commits to
    /// it: a verifier has too few heads to find the rest.
    pub fn compacted(&self, model: &Description) -> Self {
        Self { setup: self.setup, ..Self::arrange(model, self.profile, true) }
    }

    fn arrange(model: &Description, profile: Profile, is_compact: bool) -> Self {
        let shape = model.shape;
        let mut layout = Self {
            shape,
            profile,
            is_compact,
            stacks: Vec::new(),
            checkpoints: Vec::new(),
            leaves: Vec::new(),
            routes: Vec::new(),
            setup: Setup::default(),
        };
        let (mut end, mut cuts) = (0, vec![0]);
        for segment in 0..layout.segments() {
            for layer in layout.layers_of(segment) {
                end = layout.add_site(model, layer, Site::Qkv, end);
                cuts.extend((layer + 1 == shape.layers).then_some(end));
                end = layout.add_site(model, layer, Site::Out, end);
                if let Some(experts) = shape.experts {
                    let start = layout.add_site(model, layer, Site::Router, end);
                    end = start + 4 * experts.used;
                    layout.routes.push(start..end);
                }
                end = layout.add_site(model, layer, Site::GateUp, end);
                end = layout.add_site(model, layer, Site::Down, end);
            }
            layout.checkpoints.push(end..end + 4 * shape.width);
            if segment + 1 < layout.segments() {
                cuts.extend([end, end + 4 * shape.width]);
            }
            end += 4 * shape.width;
        }
        cuts.push(layout.add_site(model, shape.layers, Site::Head, end));
        layout.leaves = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        layout
    }

    /// Adds a site's stacks with their records from `offset` on, and returns where those end.
    fn add_site(&mut self, model: &Description, layer: usize, site: Site, mut offset: usize) -> usize {
        let info = |matrix: &Matrix| model.info(*matrix);
        let mut rest: Vec<_> = site.roles().iter().map(|&role| Matrix::new(layer, role)).collect();
        while let Some(kind) = rest.first().map(|matrix| info(matrix).kind) {
            let matrices: Vec<_> = rest.extract_if(.., |matrix| info(matrix).kind == kind).collect();
            let columns = self.shape.size_of(matrices[0].role).1;
            let recorded = columns * if site == Site::Down { self.runs_of(site) } else { 1 };
            let whole = site == Site::Out && !self.is_compact;
            let format = Format { roundings: self.profile.roundings(kind), columns: recorded, whole };
            let record = offset..offset + format.bytes();
            offset = record.end;
            self.stacks.push(Stack {
                index: self.stacks.len(),
                layer,
                site,
                rows: matrices.iter().map(|matrix| self.shape.size_of(matrix.role).0).sum(),
                columns,
                kind,
                weight_bits: matrices.iter().map(|matrix| info(matrix).norms.bits()).fold(0, i64::max),
                matrices,
                format,
                record,
            });
        }
        offset
    }

    /// How many products a position has with each stack of a site: one for each expert that it uses.
    pub fn runs_of(&self, site: Site) -> usize {
        self.shape.experts.filter(|_| matches!(site, Site::GateUp | Site::Down)).map_or(1, |experts| experts.used)
    }

    /// The number of segments.
    pub fn segments(&self) -> usize {
        self.shape.layers.div_ceil(self.profile.segment_layers())
    }

    /// The layers of a segment.
    pub fn layers_of(&self, segment: usize) -> Range<usize> {
        let length = self.profile.segment_layers();
        segment * length..self.shape.layers.min((segment + 1) * length)
    }

    /// The checkpoint that `layer` reads, if it reads one. The LM head reads the last.
    pub fn checkpoint_before(&self, layer: usize) -> Option<usize> {
        let length = self.profile.segment_layers();
        let reads_one =
            layer == self.shape.layers || (layer > 0 && layer < self.shape.layers && layer.is_multiple_of(length));
        reads_one.then(|| (layer - 1) / length)
    }

    /// The stacks of one layer.
    pub fn stacks_of(&self, layer: usize) -> &[Stack] {
        let rest = &self.stacks[self.stacks.partition_point(|stack| stack.layer < layer)..];
        &rest[..rest.partition_point(|stack| stack.layer == layer)]
    }

    /// The stack that a matrix is in, if the model has it.
    pub fn stack_of(&self, matrix: Matrix) -> Option<&Stack> {
        self.stacks_of(matrix.layer).iter().find(|stack| stack.matrices.contains(&matrix))
    }

    /// The closing leaf.
    pub fn closing(&self) -> Range<usize> {
        self.leaves[self.leaves.len() - 1].clone()
    }

    /// The leaves of a cell: its records and, unless it ends at the last layer's K and V, what follows them.
    pub fn leaves_of(&self, segment: usize, producing: bool) -> Range<usize> {
        2 * segment..2 * segment + if producing || segment + 1 < self.segments() { 2 } else { 1 }
    }

    /// Bytes in a position's row.
    pub fn row_bytes(&self) -> usize {
        self.closing().end
    }

    /// The number of (layer, KV head) pairs. Each is a *stream* of rows, numbered layer by layer.
    pub fn streams(&self) -> usize {
        self.shape.layers * self.shape.kv_heads
    }

    /// Bytes in one row of a stream: K, then V, as the cache holds them.
    pub fn kv_row_bytes(&self) -> usize {
        2 * self.setup.cache.row_words(self.shape.head_size).1
    }

    /// Bytes kept for each position.
    pub fn position_bytes(&self) -> usize {
        self.row_bytes() + self.streams() * self.kv_row_bytes()
    }
}
