//! What a model does beyond the steps that all architectures share. The replay reads this, never an architecture's name.

use super::description::{MAX_LAYERS, MAX_MATRICES};
use super::lists::at_most;
use super::quant::WeightType;
use super::{Description, Matrix, Shape};
use crate::Result;
use crate::error::require;
use borsh::{BorshDeserialize, BorshSerialize};

/// How a model departs from a plain `llama`. An empty list or `None` leaves its step out.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Features {
    /// `general.architecture`, for display.
    pub architecture: String,
    /// What the FFN's gate goes through.
    pub activation: Activation,
    /// Multiplies the embedding.
    pub embedding_scale: Option<f32>,
    /// Multiplies all that is added to the residual.
    pub residual_scale: Option<f32>,
    /// Multiplies attention scores, in place of 1/√d.
    pub score_scale: Option<f32>,
    /// Whether that scale goes into Q first, which shows where a kernel rounds Q.
    pub scales_queries: bool,
    /// Sharpens the scores at late positions, through Q.
    pub temperature: Option<Temperature>,
    /// The c of `c·tanh(x/c)` on attention scores.
    pub score_cap: Option<f32>,
    /// Multiplies the logits.
    pub logit_scale: Option<f32>,
    /// The c of `c·tanh(x/c)` on the logits.
    pub logit_cap: Option<f32>,
    /// Which elements of a head RoPE turns together.
    pub pairing: Pairing,
    /// The angles of layers that see the whole context.
    pub rope: Rope,
    /// LongRoPE's second set of factors.
    pub long_rope: Option<LongRope>,
    /// What the layers that slide see.
    pub window: Option<Window>,
    /// One for each layer.
    #[borsh(deserialize_with = "at_most::<MAX_LAYERS, _>")]
    pub layers: Vec<Layer>,
    /// In the order of [`Shape::matrices`].
    #[borsh(deserialize_with = "at_most::<MAX_MATRICES, _>")]
    pub projections: Vec<Projection>,
}

/// The function on an FFN's gate.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Activation {
    /// `x·σ(x)`.
    #[default]
    Silu,
    /// GELU by its tanh formula, from a table of `f16` values.
    Gelu,
}

/// Which elements of a head form a RoPE pair. Those beyond the last pair are not turned.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Pairing {
    /// 2i and 2i + 1.
    #[default]
    Neighbours,
    /// i and i + the number of pairs.
    Halves,
}

impl Pairing {
    /// The elements of pair `index` among `count`.
    #[inline(always)]
    pub fn pair(self, index: usize, count: usize) -> [usize; 2] {
        match self {
            Self::Neighbours => [2 * index, 2 * index + 1],
            Self::Halves => [index, index + count],
        }
    }
}

/// The angles of RoPE.
#[derive(Clone, Copy, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Rope {
    /// Sets the frequencies.
    pub base: f32,
    /// Multiplies each angle.
    pub scale: f32,
    /// YaRN: pairs up to the first of these keep their angle, and those from the second on are scaled in full.
    pub ramp: Option<[f32; 2]>,
    /// Multiplies each turned element.
    pub magnitude: f32,
}

impl Rope {
    /// With no scaling.
    pub fn plain(base: f32) -> Self {
        Self { base, scale: 1.0, ramp: None, magnitude: 1.0 }
    }
}

/// The RoPE factors of an engine that is set up for more than a model's original context.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct LongRope {
    /// That context.
    pub original_context: u32,
    /// In place of [`Description::rope_factors`].
    pub factors: Vec<f32>,
}

/// A sliding window.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Window {
    /// How many positions a query sees, its own among them.
    pub length: u32,
    /// The angles of the layers that slide.
    pub rope: Rope,
}

/// Q is multiplied by `1 + scale·ln(1 + ⌊position/period⌋)`.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
#[allow(missing_docs, reason = "see the formula")]
pub struct Temperature {
    pub scale: f32,
    pub period: u32,
}

/// What differs from layer to layer.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Layer {
    /// Whether it goes without RoPE.
    pub skips_rope: bool,
    /// Whether it attends within the [`Window`].
    pub slides: bool,
    /// Weights of the RMS norms on each head of Q and of K.
    pub head_norms: [Vec<f32>; 2],
    /// Weights of the RMS norms on the outputs of attention and of the FFN.
    pub post_norms: [Vec<f32>; 2],
}

/// What follows a matrix's exact product.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Projection {
    /// What each row of `I8` codes is multiplied by.
    pub row_scales: Vec<f32>,
    /// Added to each row.
    pub bias: Vec<f32>,
    /// No row moves further than this when its weights are rounded to their grid.
    pub grid_error: f32,
}

impl Features {
    /// Those of a `llama` model that has none.
    pub fn plain(shape: &Shape) -> Self {
        Self {
            architecture: "llama".into(),
            rope: Rope::plain(shape.rope_base),
            layers: vec![Layer::default(); shape.layers],
            projections: vec![Projection::default(); shape.matrices().count()],
            ..Self::default()
        }
    }

    /// The window of a layer, if it slides.
    pub fn window_of(&self, layer: usize) -> Option<Window> {
        self.window.filter(|_| self.layers[layer].slides)
    }

    /// The angles of a layer, if it has RoPE.
    pub fn rope_of(&self, layer: usize) -> Option<Rope> {
        (!self.layers[layer].skips_rope).then(|| self.window_of(layer).map_or(self.rope, |window| window.rope))
    }

    fn validate_constants(&self) -> Result<()> {
        let ropes = || [self.rope].into_iter().chain(self.window.map(|window| window.rope));
        let named = [
            ("embedding scale", self.embedding_scale),
            ("residual scale", self.residual_scale),
            ("attention scale", self.score_scale),
            ("attention temperature", self.temperature.map(|temperature| temperature.scale)),
            ("attention temperature's period", self.temperature.map(|temperature| temperature.period as f32)),
            ("attention soft cap", self.score_cap),
            ("logit scale", self.logit_scale),
            ("logit soft cap", self.logit_cap),
            ("sliding window", self.window.map(|window| window.length as f32)),
        ];
        let of_ropes = ropes().flat_map(|rope| {
            [("RoPE base", rope.base), ("RoPE scale", rope.scale), ("RoPE attention factor", rope.magnitude)]
        });
        for (what, value) in named.into_iter().filter_map(|(what, value)| Some((what, value?))).chain(of_ropes) {
            require!(value > 0.0 && value.is_finite(), "the model's {what} is {value}");
        }
        require!(ropes().flat_map(|rope| rope.ramp).flatten().all(f32::is_finite), "YaRN's settings give no ramp");
        Ok(())
    }

    pub(super) fn validate(&self, model: &Description) -> Result<()> {
        self.validate_constants()?;
        let shape = &model.shape;
        let sound = |values: &[f32], length| {
            (values.is_empty() || values.len() == length) && values.iter().all(|value| value.is_finite())
        };
        let pairs = model.rope_factors.len();
        let are_factors = |factors: &[f32]| {
            factors.len() == pairs && factors.iter().all(|&factor| factor > 0.0 && factor.is_finite())
        };
        require!(
            (1..=shape.head_size / 2).contains(&pairs)
                && are_factors(&model.rope_factors)
                && self.long_rope.iter().all(|long| are_factors(&long.factors)),
            "the RoPE factors are not all positive"
        );
        let has_norms = |layer: &Layer| {
            layer.head_norms.iter().all(|norm| sound(norm, shape.head_size))
                && layer.post_norms.iter().all(|norm| sound(norm, shape.width))
        };
        require!(
            self.layers.len() == shape.layers && self.layers.iter().all(has_norms),
            "a norm's weights are missing or not finite"
        );
        let fits = |(matrix, projection): (Matrix, &Projection)| {
            let rows = shape.size_of(matrix.role).0;
            sound(&projection.bias, rows)
                && sound(&projection.row_scales, rows)
                && projection.row_scales.is_empty() == (model.info(matrix).kind != WeightType::I8)
                && (projection.row_scales.is_empty() || shape.experts.is_none())
                && (0.0..1.0).contains(&projection.grid_error)
        };
        require!(
            self.projections.len() == model.matrices.len() && shape.matrices().zip(&self.projections).all(fits),
            "a matrix's bias or scales are missing or not finite"
        );
        Ok(())
    }
}
