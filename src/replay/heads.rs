//! One layer's attention at one position: from the products Q, K and V to the cache's rows and the output.

use super::attention::{Scoring, attend};
use super::rope::{self, Turn};
use super::{Bounded, Layout, Profile, bridge, cache};
use crate::math::float::largest;
use crate::model::Description;
use std::ops::Range;

/// The opened KV heads of one layer.
#[derive(Clone, Default)]
pub struct KvContext {
    /// Which they are.
    pub heads: Range<usize>,
    /// For each, its rows from position 0 on: K, then V, as the cache holds them.
    pub rows: Vec<Vec<u16>>,
}

/// The steps that each head takes.
pub struct Heads<'a> {
    model: &'a Description,
    layout: &'a Layout,
    layer: usize,
    position: usize,
    turns: Vec<Turn>,
}

impl<'a> Heads<'a> {
    /// Those of a layer at a position.
    pub fn new(model: &'a Description, layout: &'a Layout, layer: usize, position: usize) -> Self {
        Self { model, layout, layer, position, turns: rope::turns(model, layout, layer, position) }
    }

    fn head_of(&self, product: &Bounded, head: usize) -> Bounded {
        let size = self.model.shape.head_size;
        product.part(head * size..(head + 1) * size)
    }

    /// A head of Q or of K, with the weights of its norm, as the two meet.
    fn prepared(&self, product: &Bounded, head: usize, norm: &[f32]) -> Bounded {
        let (shape, mut head) = (&self.model.shape, self.head_of(product, head));
        if !norm.is_empty() {
            head = bridge::rms_norm(&head, norm, shape.epsilon, self.layout.profile.errors());
        }
        rope::turn(&mut head, self.model.features.pairing, &self.turns);
        cache::rotate(&mut head, self.layout.setup.cache.rotations(shape.head_size)[0]);
        head
    }

    /// K and V of one head, as they go into the cache.
    pub fn cached(&self, k: &Bounded, v: &Bounded, head: usize) -> [Bounded; 2] {
        let mut value = self.head_of(v, head);
        cache::rotate(&mut value, self.layout.setup.cache.rotations(self.model.shape.head_size)[1]);
        [self.prepared(k, head, &self.model.features.layers[self.layer].head_norms[1]), value]
    }

    /// The share of their bounds that this position's row of a head's stream uses.
    pub fn share_of_row(&self, k: &Bounded, v: &Bounded, head: usize, rows: &[u16]) -> f64 {
        let (cache, quantiser) = (self.layout.setup.cache, self.layout.profile.errors().quantiser);
        let (key_words, words) = cache.row_words(self.model.shape.head_size);
        let ([key, value], row) = (self.cached(k, v, head), &rows[self.position * words..][..words]);
        let of_key = cache.keys.share_of(&key, &row[..key_words], quantiser);
        let of_value = cache.values.share_of(&value, &row[key_words..], quantiser);
        largest([of_key, of_value].into_iter())
    }

    /// What Q is multiplied by, if anything, and how its scores are then weighed.
    fn scoring(&self) -> (Option<f64>, Scoring) {
        let (size, features) = (self.model.shape.head_size, &self.model.features);
        let sharpening = features.temperature.map(|temperature| {
            1.0 + f64::from(temperature.scale) * libm::log((1 + self.position / temperature.period as usize) as f64)
        });
        let scale = features.score_scale.map_or(1.0 / (size as f64).sqrt(), f64::from);
        let (of_queries, scale) = if features.scales_queries { (Some(scale), 1.0) } else { (None, scale) };
        let factor =
            of_queries.into_iter().chain(sharpening).reduce(|a, b| a * b).map(|factor| f64::from(factor as f32));
        let (cap, in_halves) = (features.score_cap.map(f64::from), self.layout.profile == Profile::GgmlCuda);
        (factor, Scoring { size, scale, cap, cache: self.layout.setup.cache, in_halves })
    }

    /// The output of all query heads that read the opened KV heads.
    pub fn attend(&self, q: &Bounded, context: &KvContext) -> Bounded {
        let (shape, features, (factor, scoring)) = (&self.model.shape, &self.model.features, self.scoring());
        let (group, words) = (shape.heads / shape.kv_heads, scoring.cache.row_words(shape.head_size).1);
        let end = self.position + 1;
        let start = features.window_of(self.layer).map_or(0, |window| end.saturating_sub(window.length as usize));
        let outputs = context.heads.clone().zip(&context.rows).map(|(head, rows)| {
            let norm = &features.layers[self.layer].head_norms[0];
            let mut queries: Bounded =
                (head * group..(head + 1) * group).map(|own| self.prepared(q, own, norm)).collect();
            if let Some(factor) = factor {
                bridge::scale(&mut queries, factor, 0.0);
            }
            scoring.cache.keys.round_queries(&mut queries, self.layout.profile.errors().quantiser);
            attend(scoring, &queries, &rows[start * words..end * words])
        });
        outputs.collect()
    }
}
