//! One position through one segment. Every architecture takes these steps, or leaves some out.

use super::bridge::{self, RUN};
use super::rounding::{Input, Recovery, check_whole};
use super::{Bound, Bounded, Heads, KvContext, Layout, Products, Rounding, Routing, Site, Stack, Witness};
use crate::math::grid::{GridInput, Operand};
use crate::model::features::Activation;
use crate::model::{Description, Role};
use std::ops::Range;

/// What was committed for one cell.
pub struct Cell<'a> {
    /// Its position.
    pub position: usize,
    /// Its segment.
    pub segment: usize,
    /// Whether the position produced a token. If not, it ends at the last layer's K and V.
    pub producing: bool,
    /// The cell's [leaves](Layout::leaves_of), end to end.
    pub records: &'a [u8],
    /// The opened heads of each of the segment's layers. The opener needs none, or for a compact layout all.
    pub context: &'a [KvContext],
}

/// The replay of one cell.
pub struct Replay<'a, W> {
    /// The model.
    pub model: &'a Description,
    /// Its layout.
    pub layout: &'a Layout,
    /// The cell.
    pub cell: Cell<'a>,
    /// The source of products.
    pub witness: &'a mut W,
}

/// Sets a buffer to some elements of a site's input, given the products of the site before.
trait Source: FnMut(&Products, Range<usize>, &mut Bounded) {}

impl<F: FnMut(&Products, Range<usize>, &mut Bounded)> Source for F {}

/// Cuts a vector into runs of whole blocks.
fn runs(length: usize, block: usize) -> impl Iterator<Item = Range<usize>> {
    let run = RUN.next_multiple_of(block.max(1));
    (0..length).step_by(run).map(move |start| start..length.min(start + run))
}

/// Sets `output` to some rows of an FFN's output, or of the weighted sum of its experts'.
fn weigh_experts(
    products: &Products,
    weights: Option<&Bounded>,
    width: usize,
    rows: Range<usize>,
    output: &mut Bounded,
) {
    let Some(weights) = weights else { return products.read(Role::Down, rows, output) };
    let mut own = Bounded::zeros(0);
    *output = Bounded::zeros(rows.len());
    for (slot, (weight, error)) in weights.iter().enumerate() {
        products.read(Role::Down, slot * width + rows.start..slot * width + rows.end, &mut own);
        bridge::scale(&mut own, weight, error);
        bridge::add(output, &own);
    }
}

impl<'a, W: Witness> Replay<'a, W> {
    /// Runs from the residual that enters the segment. Returns the logits where the cell has a tail.
    pub fn run(mut self, mut residual: Bounded) -> Result<Option<Bounded>, W::Stop> {
        let (Description { shape, features, norms, .. }, segment) = (self.model, self.cell.segment);
        let (layers, products) = (self.layout.layers_of(segment), &mut Products::new(self.model));
        for (index, layer) in layers.clone().enumerate() {
            self.project(layer, Site::Qkv, self.normed(&residual, &norms[2 * layer]), &[0], products)?;
            if !self.attention(layer, self.cell.context.get(index), products)? {
                return Ok(None);
            }
            let [after_attention, after_ffn] = &features.layers[layer].post_norms;
            self.add(&mut residual, |rows, output| products.read(Role::Out, rows, output), after_attention);

            let weights = self.feed_forward(layer, self.normed(&residual, &norms[2 * layer + 1]), products)?;
            self.add(
                &mut residual,
                |rows, output| weigh_experts(products, weights.as_ref(), shape.width, rows, output),
                after_ffn,
            );
        }

        let checkpoint = self.record(self.layout.checkpoints[segment].clone());
        self.witness.judge(Bound::Residual, layers.end - 1, 1, bridge::share_of_checkpoint(&residual, checkpoint))?;
        if layers.end < shape.layers {
            return Ok(None);
        }
        let last = Bounded::checkpoint(checkpoint);
        self.project(shape.layers, Site::Head, self.normed(&last, &norms[2 * shape.layers]), &[0], products)?;
        let mut logits = products.all(Role::Head);
        if let Some(factor) = features.logit_scale {
            bridge::scale(&mut logits, factor.into(), 0.0);
        }
        if let Some(cap) = features.logit_cap {
            bridge::soft_cap(&mut logits, cap.into());
        }
        Ok(Some(logits))
    }

    /// Goes from the products of Q, K and V to those of the output, and says whether it did: a position may end at
    /// this layer's K and V.
    fn attention(
        &mut self,
        layer: usize,
        opened: Option<&KvContext>,
        products: &mut Products,
    ) -> Result<bool, W::Stop> {
        let (shape, quantiser) = (&self.model.shape, self.layout.profile.errors().quantiser);
        let opened = opened.map(|context| (context, Heads::new(self.model, self.layout, layer, self.cell.position)));
        if let Some((context, heads)) = &opened {
            let [k, v] = [Role::K, Role::V].map(|role| products.all(role));
            for (head, rows) in context.heads.clone().zip(&context.rows) {
                self.witness.judge(Bound::Kv, layer, 1, heads.share_of_row(&k, &v, head, rows))?;
            }
        }
        if layer + 1 == shape.layers && !self.cell.producing {
            return Ok(false);
        }

        let stack = self.stacks(layer, Site::Out).next().expect("every layer has an output projection");
        let record = self.record(stack.record.clone());
        let replayed = opened.map(|(context, heads)| (&context.heads, heads.attend(&products.all(Role::Q), context)));
        let attended = if stack.format.has_low_bits() {
            let (_, replayed) = replayed.expect("a compact layout is replayed with every head");
            Input::complete(stack.format, record, &replayed)
        } else {
            let attended = Input::whole(stack.format, record, quantiser);
            if let Some((heads, replayed)) = replayed {
                let start = heads.start * (shape.heads / shape.kv_heads) * shape.head_size;
                let share = check_whole(&attended, start, &replayed, quantiser);
                self.witness.judge(Bound::Attention, layer, heads.len(), share)?;
            }
            self.witness.judge(Bound::Rounding, layer, 0, attended.share)?;
            attended
        };
        products.clear();
        self.multiply(stack, attended.rounding, attended.operand, products)?;
        Ok(true)
    }

    /// Sets `products` to those of the gated FFN's output. In a mixture that is one for each expert that ran, and their
    /// weights are returned.
    fn feed_forward(
        &mut self,
        layer: usize,
        input: impl Source + Copy,
        products: &mut Products,
    ) -> Result<Option<Bounded>, W::Stop> {
        let (mut experts, mut weights) = (vec![0], None);
        if let Some(route) = self.layout.routes.get(layer) {
            self.project(layer, Site::Router, input, &[0], products)?;
            let routing = Routing::new(&products.all(Role::Router), self.record(route.clone()));
            self.witness.judge(Bound::Routing, layer, 1, routing.share)?;
            (experts, weights) = (routing.experts, Some(routing.weights));
        }
        self.project(layer, Site::GateUp, input, &experts, products)?;

        let (activation, errors, mut up) =
            (self.model.features.activation, self.layout.profile.errors(), Bounded::zeros(0));
        let gated = |products: &Products, rows: Range<usize>, gate: &mut Bounded| {
            products.read(Role::Gate, rows.clone(), gate);
            products.read(Role::Up, rows, &mut up);
            match activation {
                Activation::Silu => bridge::swiglu(gate, &up, errors),
                Activation::Gelu => bridge::geglu(gate, &up),
            }
        };
        self.project(layer, Site::Down, gated, &experts, products)?;
        Ok(weights)
    }

    /// Adds a block's output to the residual, through its norm if it has one.
    fn add(&self, residual: &mut Bounded, read: impl Fn(Range<usize>, &mut Bounded), norm: &[f32]) {
        let (shape, mut update) = (&self.model.shape, Bounded::zeros(0));
        for rows in runs(shape.width, norm.len()) {
            read(rows.clone(), &mut update);
            if !norm.is_empty() {
                update = bridge::rms_norm(&update, norm, shape.epsilon, self.layout.profile.errors());
            }
            if let Some(factor) = self.model.features.residual_scale {
                bridge::scale(&mut update, factor.into(), 0.0);
            }
            bridge::add_at(residual, rows.start, &update);
        }
    }

    /// A range of the position's row that lies in this cell.
    fn record(&self, range: Range<usize>) -> &'a [u8] {
        let base = self.layout.leaves[2 * self.cell.segment].start;
        &self.cell.records[range.start - base..range.end - base]
    }

    fn stacks(&self, layer: usize, site: Site) -> impl Iterator<Item = &'a Stack> + use<'a, W> {
        self.layout.stacks_of(layer).iter().filter(move |stack| stack.site == site)
    }

    fn normed<'b>(&self, values: &'b Bounded, weights: &'b [f32]) -> impl Source + Copy + use<'b, W> {
        let normed = bridge::normed(values, weights, self.model.shape.epsilon, self.layout.profile.errors());
        move |_: &Products, rows: Range<usize>, output: &mut Bounded| bridge::read_normed(&normed, rows, output)
    }

    /// Sets `products` to those of a site's matrices, expert after expert. The records pin the input, so its errors
    /// end here.
    fn project(
        &mut self,
        layer: usize,
        site: Site,
        mut source: impl Source,
        experts: &[usize],
        products: &mut Products,
    ) -> Result<(), W::Stop> {
        let (stacks, quantiser) = (self.stacks(layer, site), self.layout.profile.errors().quantiser);
        let begun =
            |stack: &'a Stack| (stack, Recovery::new(stack.format, self.record(stack.record.clone()), quantiser));
        let (mut recoveries, mut run) = (Vec::from_iter(stacks.map(begun)), Bounded::zeros(0));
        let length = recoveries[0].0.format.columns;
        let blocks = recoveries.iter().map(|(stack, _)| stack.format.roundings[0].block(length));
        for rows in runs(length, blocks.fold(1, usize::max)) {
            source(products, rows, &mut run);
            recoveries.iter_mut().for_each(|(_, recovery)| recovery.feed(&run));
        }

        products.clear();
        for (stack, recovery) in recoveries {
            let input = recovery.finish();
            self.witness.judge(Bound::Rounding, layer, 1, input.share)?;
            // Experts share one input, or each has its own.
            let parts = length / stack.columns;
            for (slot, &expert) in experts.iter().enumerate() {
                self.multiply(
                    &stack.of_expert(expert),
                    input.rounding,
                    input.operand.part(slot % parts, parts),
                    products,
                )?;
            }
        }
        Ok(())
    }

    /// Adds the products of a stack.
    fn multiply(
        &mut self,
        stack: &Stack,
        rounding: Rounding,
        operand: Operand,
        products: &mut Products,
    ) -> Result<(), W::Stop> {
        let input = GridInput::new(operand, stack.weight_bits);
        if !input.norm.is_finite() {
            self.witness.judge(Bound::Rounding, stack.layer, 1, f64::NAN)?;
        }
        let relative = self.layout.profile.product_error(rounding, stack.columns);
        self.witness.multiply(stack, &input, products.push(stack, &input, relative))
    }
}
