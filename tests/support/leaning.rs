//! The strongest provider that the bounds allow. It computes what the verifier will, and commits values that lie as far
//! from that as will pass, each in a random direction. It runs SmolLM2 in F16 or Q8_0, through the hooks.

use super::Random;
use commitllm::math::float::{U, largest, widen_f16};
use commitllm::math::grid::{GridInput, Operand};
use commitllm::provider::{Batch, Provider, Row};
use commitllm::replay::{Bounded, Heads, KvContext, Products, Rounding, Site, bridge};
use zerocopy::IntoBytes;

/// How much of its bound each kind of value takes.
#[derive(Clone, Copy)]
pub struct Reach {
    /// Values that are then rounded to codes or halves, where all that can change is a near-tie.
    pub ties: f64,
    /// Values that are committed as floats.
    pub floats: f64,
}

pub struct LeaningEngine<'a> {
    provider: &'a Provider,
    reach: Reach,
    directions: u64,
    cache: Vec<KvContext>,
    /// Every finite `f16` that is not negative, in the order of its bits.
    halves: Vec<f64>,
}

impl<'a> LeaningEngine<'a> {
    pub fn new(provider: &'a Provider, reach: Reach, seed: u64) -> Self {
        let shape = provider.layout().shape;
        let cache = vec![KvContext { heads: 0..shape.kv_heads, rows: vec![Vec::new(); shape.kv_heads] }; shape.layers];
        Self { provider, reach, directions: Random(seed).next(), cache, halves: (0..0x7c00).map(widen_f16).collect() }
    }

    fn pushed(&mut self, value: f64, by: f64) -> f64 {
        self.directions = self.directions.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if self.directions >> 63 == 0 { value + by } else { value - by }
    }

    fn floats(&mut self, replayed: &Bounded) -> Vec<f32> {
        // Rounding to `f32` takes up to u of the room.
        let pairs = replayed.values.iter().zip(&replayed.errors);
        pairs.map(|(&x, error)| self.pushed(x, (self.reach.floats * error - U * x.abs()).max(0.0)) as f32).collect()
    }

    fn half(&mut self, value: f64, error: f64) -> u16 {
        let value = self.pushed(value, self.reach.ties * error);
        let above = self.halves.partition_point(|&half| half < value.abs()).max(1);
        let is_nearer = self.halves[above] - value.abs() < value.abs() - self.halves[above - 1];
        (above - usize::from(!is_nearer)) as u16 | u16::from(value < 0.0) << 15
    }

    /// A matmul's input, and its bytes for the hook.
    fn round(&mut self, rounding: Rounding, replayed: &Bounded) -> (Operand, Vec<u8>) {
        if rounding == Rounding::Float {
            let floats = self.floats(replayed);
            return (Operand::Float(floats.iter().map(|&x| x.into()).collect()), floats.as_bytes().into());
        }
        let (mut codes, mut scales, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        for (values, errors) in replayed.values.chunks(32).zip(replayed.errors.chunks(32)) {
            let peak = largest(values.iter().copied());
            let top = values.iter().position(|x| x.abs() == peak).unwrap();
            let step = self.pushed(peak, self.reach.ties * errors[top]) / 127.0;
            let scale = self.half(step, 0.0);
            scales.push(widen_f16(scale));
            for (index, (&x, error)) in values.iter().zip(errors).enumerate() {
                let steps =
                    if index == top { 127.0_f64.copysign(x) } else { self.pushed(x, self.reach.ties * error) / step };
                codes.push(steps.round().clamp(-127.0, 127.0) as i8);
            }
            bytes.extend([scale.as_bytes(), codes[codes.len() - 32..].as_bytes()].concat());
        }
        (Operand::Blocks { codes, scales, sums: Vec::new(), half_weights: false }, bytes)
    }

    fn project<const N: usize>(
        &mut self,
        batch: &Batch,
        row: Row,
        layer: usize,
        site: Site,
        input: &Bounded,
    ) -> [Bounded; N] {
        let (model, layout) = (self.provider.model(), self.provider.layout());
        let stack = layout.stacks_of(layer).iter().find(|stack| stack.site == site).unwrap();
        let (operand, bytes) = self.round(stack.format.roundings[0], input);
        batch.matmul(stack.matrices[0], &[row], &bytes).unwrap();
        let (input, relative) = (
            GridInput::new(operand, stack.weight_bits),
            layout.profile.product_error(stack.format.roundings[0], stack.format.columns),
        );
        let mut products = Products::new(model.description());
        model.multiply(&stack.matrices, &input, products.push(stack, &input, relative));
        std::array::from_fn(|index| products.all(stack.matrices[index].role))
    }

    /// Runs the next position, and returns its logits.
    pub fn forward(&mut self, batch: &Batch, row: Row) -> Vec<f32> {
        let (model, layout) = (self.provider.model().description(), self.provider.layout());
        let (shape, errors) = (&model.shape, layout.profile.errors());
        let normed =
            |residual: &Bounded, norm: usize| bridge::rms_norm(residual, &model.norms[norm], shape.epsilon, errors);
        let mut residual = Bounded::embedding(model, self.provider.model().embedding(row.token as usize).0);
        for layer in 0..shape.layers {
            let [q, k, v] = self.project(batch, row, layer, Site::Qkv, &normed(&residual, 2 * layer));
            let heads = Heads::new(model, layout, layer, row.position as usize);
            let (k, v): (Vec<_>, Vec<_>) = (0..shape.kv_heads).map(|head| heads.cached(&k, &v, head).into()).unzip();
            let [k, v] = [k, v].map(Bounded::from_iter);
            let [k, v] = [k, v].map(|x| Vec::from_iter(x.values.iter().zip(&x.errors).map(|(&x, &e)| self.half(x, e))));
            batch.attention(layer, &[row], &k, &v).unwrap();
            for ((rows, k), v) in
                self.cache[layer].rows.iter_mut().zip(k.chunks(shape.head_size)).zip(v.chunks(shape.head_size))
            {
                rows.extend([k, v].concat());
            }
            let attended = heads.attend(&q, &self.cache[layer]);
            let [out] = self.project(batch, row, layer, Site::Out, &attended);
            bridge::add(&mut residual, &out);

            let [mut gate, up] = self.project(batch, row, layer, Site::GateUp, &normed(&residual, 2 * layer + 1));
            bridge::swiglu(&mut gate, &up, errors);
            let [down] = self.project(batch, row, layer, Site::Down, &gate);
            bridge::add(&mut residual, &down);
            if layout.checkpoint_before(layer + 1).is_some() {
                let checkpoint = self.floats(&residual);
                batch.residual(layer + 1, &[row], &checkpoint).unwrap();
                residual = Bounded::checkpoint(checkpoint.as_bytes());
            }
        }
        let [logits] = self.project(batch, row, shape.layers, Site::Head, &normed(&residual, 2 * shape.layers));
        self.floats(&logits)
    }
}
