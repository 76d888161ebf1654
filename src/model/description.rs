//! Everything about a model that a replay needs, apart from its matrices.

use super::Vocabulary;
use super::features::{Features, Projection};
use super::lists::at_most;
use super::quant::WeightType;
use crate::Result;
use crate::error::{refuse, require};
use crate::hash::Digest;
use crate::math::float;
use crate::math::grid::WEIGHT_EXPONENT;
use borsh::{BorshDeserialize, BorshSerialize};

/// The most columns that a matrix may have.
pub const MAX_WIDTH: usize = 1 << 16;
pub const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1024;
pub const MAX_MATRICES: usize = 7 * MAX_LAYERS + 1;

/// The public part of a key, which anyone with the weights can recompute. Its Borsh form is that of version 1 of the
/// key; version 2 appends the fields that this skips.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Description {
    /// `R_W`.
    pub identity: Digest,
    /// `general.name`, for display.
    pub name: String,
    /// The architecture.
    pub shape: Shape,
    /// The tokenizer and chat template.
    pub vocabulary: Vocabulary,
    /// What a request gets where it sets nothing.
    pub defaults: SamplingDefaults,
    /// How the embedding table is stored.
    pub embedding_type: WeightType,
    /// The Merkle root over its rows.
    pub embedding_root: Digest,
    /// What divides the angle of each RoPE pair.
    pub rope_factors: Vec<f32>,
    /// RMS norm weights: attention and FFN for each layer, then the final norm.
    #[borsh(deserialize_with = "at_most::<{ 2 * MAX_LAYERS + 1 }, _>")]
    pub norms: Vec<Vec<f32>>,
    /// In the order of [`Shape::matrices`].
    #[borsh(deserialize_with = "at_most::<MAX_MATRICES, _>")]
    pub matrices: Vec<MatrixInfo>,
    /// What its architecture adds to the shared steps.
    #[borsh(skip)]
    pub features: Features,
}

/// The sizes and constants that every architecture has.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize, serde::Serialize)]
pub struct Shape {
    /// Transformer layers.
    pub layers: usize,
    /// Width of the residual.
    pub width: usize,
    /// Width of the FFN, or of one expert.
    pub ffn: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of a head.
    pub head_size: usize,
    /// Tokens in the vocabulary.
    pub tokens: usize,
    /// The context length that the model was trained for.
    pub context: usize,
    /// RMS norm epsilon.
    pub epsilon: f32,
    /// RoPE base.
    pub rope_base: f32,
    /// Set if each FFN is a mixture of experts.
    #[borsh(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<Experts>,
}

/// A mixture of experts: a softmax router picks the best few, and their weights are scaled to add up to 1.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize, serde::Serialize)]
pub struct Experts {
    /// How many a layer has.
    pub count: usize,
    /// How many a position uses.
    pub used: usize,
}

/// Sampler settings from the file, or else llama.cpp's own.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
#[allow(missing_docs, reason = "each is the request field of the same name")]
pub struct SamplingDefaults {
    pub temperature: f32,
    pub top_k: i64,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub repeat_last_n: i64,
}

/// What a matrix does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Role {
    Q,
    K,
    V,
    Out,
    Gate,
    Up,
    Down,
    Head,
    Router,
}

impl Role {
    /// Those that every layer has, in order, then the LM head and the router.
    pub const ALL: [Self; 9] =
        [Self::Q, Self::K, Self::V, Self::Out, Self::Gate, Self::Up, Self::Down, Self::Head, Self::Router];
}

/// One matrix of the model. The LM head counts as the layer after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Its layer.
    pub layer: usize,
    /// What it does there.
    pub role: Role,
    /// Which expert's it is, or else 0.
    pub expert: usize,
}

impl Matrix {
    /// The only matrix in this role, or the first expert's.
    pub fn new(layer: usize, role: Role) -> Self {
        Self { layer, role, expert: 0 }
    }
}

/// What a key holds of a matrix in public.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct MatrixInfo {
    /// How it is stored.
    pub kind: WeightType,
    /// Upper bounds on its row norms.
    pub norms: RowNorms,
}

/// Row norms rounded up to floats with three fraction bits, a byte each.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct RowNorms {
    /// The top 15 bits of the `f64` that code 0 stands for. Code 255 covers the largest row.
    base: u16,
    /// One for each row, expert after expert.
    pub codes: Vec<u8>,
}

impl RowNorms {
    /// Norms must stay below this, which leaves an input 24 bits of its grid.
    pub const LIMIT: f64 = 1024.0;
    /// The largest norm counts as at least this, which keeps an input's grid within what `f64` rounds exactly.
    const FLOOR: f64 = 1.0 / 256.0;

    fn round_up(norm: f64) -> u16 {
        norm.to_bits().div_ceil(1 << 49) as u16
    }

    pub(super) fn new(norms: &[f64]) -> Self {
        let base = Self::round_up(float::largest(norms.iter().copied()).max(Self::FLOOR)) - 255;
        Self { base, codes: norms.iter().map(|&norm| Self::round_up(norm).saturating_sub(base) as u8).collect() }
    }

    /// The bound that a code stands for.
    #[inline(always)]
    pub fn value(&self, code: u8) -> f64 {
        f64::from_bits((u64::from(self.base) + u64::from(code)) << 49)
    }

    /// Every row's norm on the weight grid is below 2^this.
    pub fn bits(&self) -> i64 {
        float::bit_length(self.value(255)) + WEIGHT_EXPONENT
    }
}

impl Shape {
    /// The seven matrices of each layer, the LM head, and then each layer's router. The first expert stands for all.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> + use<> {
        let layers =
            (0..self.layers).flat_map(|layer| Role::ALL[..7].iter().map(move |&role| Matrix::new(layer, role)));
        let routers = (0..self.experts.map_or(0, |_| self.layers)).map(|layer| Matrix::new(layer, Role::Router));
        layers.chain([Matrix::new(self.layers, Role::Head)]).chain(routers)
    }

    /// The place of a matrix in [`Self::matrices`].
    pub fn index_of(&self, matrix: Matrix) -> usize {
        match matrix.role {
            Role::Router => 7 * self.layers + 1 + matrix.layer,
            role => 7 * matrix.layer + role as usize % 7,
        }
    }

    /// How many matrices a layer has in this role.
    pub fn copies_of(&self, role: Role) -> usize {
        self.experts.filter(|_| matches!(role, Role::Gate | Role::Up | Role::Down)).map_or(1, |experts| experts.count)
    }

    /// Rows and columns.
    pub fn size_of(&self, role: Role) -> (usize, usize) {
        match role {
            Role::Q => (self.heads * self.head_size, self.width),
            Role::K | Role::V => (self.kv_heads * self.head_size, self.width),
            Role::Out => (self.width, self.heads * self.head_size),
            Role::Gate | Role::Up => (self.ffn, self.width),
            Role::Down => (self.width, self.ffn),
            Role::Head => (self.tokens, self.width),
            Role::Router => (self.experts.map_or(0, |experts| experts.count), self.width),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let limits = [
            ("layer count", self.layers, MAX_LAYERS),
            ("width", self.width, MAX_WIDTH),
            ("FFN width", self.ffn, MAX_WIDTH),
            ("head size", self.head_size, 1024),
            ("head count", self.heads, MAX_WIDTH / self.head_size.max(1)),
            ("KV head count", self.kv_heads, self.heads),
            ("vocabulary size", self.tokens, Vocabulary::MAX_TOKENS),
            ("context length", self.context, 1 << 24),
        ];
        let of_experts = self.experts.into_iter().flat_map(|Experts { count, used }| {
            [
                ("layer count", self.layers, MAX_MATRICES / 8),
                ("expert count", count, MAX_EXPERTS),
                ("count of used experts", used, count.min(MAX_WIDTH / self.ffn.max(1))),
            ]
        });
        for (what, value, limit) in limits.into_iter().chain(of_experts) {
            require!((1..=limit).contains(&value), "the model's {what} is {value}; it must be from 1 to {limit}");
        }
        require!(self.heads.is_multiple_of(self.kv_heads), "the KV heads do not divide the query heads");
        require!(self.head_size.is_multiple_of(2), "the head size is odd");
        require!(self.epsilon > 0.0 && self.epsilon.is_finite(), "the norm epsilon is {}", self.epsilon);
        require!(self.rope_base >= 1.0 && self.rope_base.is_finite(), "the RoPE base is {}", self.rope_base);
        Ok(())
    }
}

impl Description {
    /// The type and row norms of a matrix.
    pub fn info(&self, matrix: Matrix) -> &MatrixInfo {
        &self.matrices[self.shape.index_of(matrix)]
    }

    /// What follows its product.
    pub fn projection(&self, matrix: Matrix) -> &Projection {
        &self.features.projections[self.shape.index_of(matrix)]
    }

    /// Checks that the parts fit together, so that no later index can miss.
    pub fn validate(&self) -> Result<()> {
        let shape = &self.shape;
        shape.validate()?;
        self.vocabulary.validate(shape.tokens)?;
        let sound = |values: &[f32], length| values.len() == length && values.iter().all(|value| value.is_finite());
        require!(
            self.norms.len() == 2 * shape.layers + 1 && self.norms.iter().all(|norm| sound(norm, shape.width)),
            "a norm's weights are missing or not finite"
        );
        let fits = |(matrix, info): (Matrix, &MatrixInfo)| {
            let (rows, columns) = shape.size_of(matrix.role);
            info.norms.codes.len() == rows * shape.copies_of(matrix.role)
                && columns.is_multiple_of(info.kind.block().0)
                && (RowNorms::FLOOR..=RowNorms::LIMIT).contains(&info.norms.value(255))
        };
        require!(
            self.matrices.len() == shape.matrices().count()
                && shape.matrices().zip(&self.matrices).all(fits)
                && shape.width.is_multiple_of(self.embedding_type.block().0),
            "the matrices do not fit the model's shape"
        );
        if self.embedding_type == WeightType::I8 {
            refuse!("an embedding table of type I8");
        }
        self.features.validate(self)
    }
}
