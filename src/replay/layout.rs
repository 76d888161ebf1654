//! What is recorded for one position, and where.

use super::{Format, Profile};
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
            Self::GateUp => &[Role::Gate, Role::Up],
            Self::Down => &[Role::Down],
            Self::Head => &[Role::Head],
        }
    }
}

/// The matrices of one site that have the same weight type. They share a record, a grid and one Freivalds check.
/// Unlike types get their own, since their kernels may round the same input differently.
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
    /// Their type.
    pub kind: WeightType,
    /// Every row's norm on the weight grid is below 2^this.
    pub weight_bits: i64,
    /// The form of the input's record. The attention output's holds whole codes, so that a cell can be replayed
    /// without opening every head.
    pub format: Format,
    /// Where the input's record lies in a position's row.
    pub record: Range<usize>,
}

/// The row of records that each position has. It is cut into two leaves for each segment: the records of the
/// segment's layers, then its checkpoint. The very last leaf, the *closing* one, holds all that only a producing
/// position has: what follows K and V in the last layer, the last checkpoint, and the LM head's input.
pub struct Layout {
    /// The model's shape.
    pub shape: Shape,
    /// The profile.
    pub profile: Profile,
    /// All stacks, in the order of the forward pass.
    pub stacks: Vec<Stack>,
    /// The residual after each segment.
    pub checkpoints: Vec<Range<usize>>,
    /// The leaves.
    pub leaves: Vec<Range<usize>>,
    /// The stack that each matrix is in, by [`Matrix::index`].
    homes: Vec<usize>,
}

impl Layout {
    /// Lays out a model's records under a profile.
    pub fn new(model: &Description, profile: Profile) -> Self {
        let shape = model.shape;
        let mut layout = Self {
            shape,
            profile,
            stacks: Vec::new(),
            checkpoints: Vec::new(),
            leaves: Vec::new(),
            homes: vec![0; model.matrices.len()],
        };
        let (mut end, mut cuts) = (0, vec![0]);
        for segment in 0..layout.segments() {
            for layer in layout.layers_of(segment) {
                for site in [Site::Qkv, Site::Out, Site::GateUp, Site::Down] {
                    if site == Site::Out && layer + 1 == shape.layers {
                        cuts.push(end);
                    }
                    end = layout.add_site(model, layer, site, end);
                }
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
        let info = |matrix: &Matrix| &model.matrices[matrix.index()];
        let mut rest: Vec<_> = site.roles().iter().map(|&role| Matrix { layer, role }).collect();
        while let Some(kind) = rest.first().map(|matrix| info(matrix).kind) {
            let matrices: Vec<_> = rest.extract_if(.., |matrix| info(matrix).kind == kind).collect();
            let columns = self.shape.size_of(matrices[0].role).1;
            let format = Format { roundings: self.profile.roundings(kind), columns, whole: site == Site::Out };
            let record = offset..offset + format.bytes();
            offset = record.end;
            matrices.iter().for_each(|matrix| self.homes[matrix.index()] = self.stacks.len());
            self.stacks.push(Stack {
                index: self.stacks.len(),
                layer,
                site,
                rows: matrices.iter().map(|matrix| self.shape.size_of(matrix.role).0).sum(),
                kind,
                weight_bits: matrices.iter().map(|matrix| info(matrix).norms.bits()).fold(0, i64::max),
                matrices,
                format,
                record,
            });
        }
        offset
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
        Some(&self.stacks[*self.homes.get(matrix.index())?]).filter(|stack| stack.matrices.contains(&matrix))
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

    /// Bytes in one row of a stream: K, then V, as `f16`.
    pub fn kv_row_bytes(&self) -> usize {
        4 * self.shape.head_size
    }

    /// Bytes kept for each position.
    pub fn position_bytes(&self) -> usize {
        self.row_bytes() + self.streams() * self.kv_row_bytes()
    }
}
