//! One position through one segment. Every architecture takes these steps, or leaves some out.

use super::bridge;
use super::rounding::{Input, Recovery, check_whole};
use super::{Bound, Bounded, Heads, KvContext, Layout, Products, Rounding, Routing, Site, Stack, Witness};
use crate::math::grid::{GridInput, Operand};
use crate::model::features::Activation;
use crate::model::{Description, Role};

/// The elements of an FFN that go from products to codes together, so that they stay in the nearest cache.
const RUN: usize = 512;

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

impl<'a, W: Witness> Replay<'a, W> {
    /// Runs from the residual that enters the segment. Returns the logits where the cell has a tail.
    pub fn run(mut self, mut residual: Bounded) -> Result<Option<Bounded>, W::Stop> {
        let (Description { shape, features, norms, .. }, segment) = (self.model, self.cell.segment);
        let (layers, products) = (self.layout.layers_of(segment), &mut Products::new(self.model));
        for (index, layer) in layers.clone().enumerate() {
            let input = self.normed(&residual, &norms[2 * layer]);
            let opened = self.cell.context.get(index);
            let Some(attended) = self.attention(layer, &input, opened, products)? else { return Ok(None) };
            self.add(&mut residual, attended, &features.layers[layer].post_norms[0]);

            let fed = self.feed_forward(layer, &self.normed(&residual, &norms[2 * layer + 1]), products)?;
            self.add(&mut residual, fed, &features.layers[layer].post_norms[1]);
        }

        let checkpoint = self.record(self.layout.checkpoints[segment].clone());
        self.witness.judge(Bound::Residual, layers.end - 1, 1, bridge::share_of_checkpoint(&residual, checkpoint))?;
        if layers.end < shape.layers {
            return Ok(None);
        }
        let normed = self.normed(&Bounded::checkpoint(checkpoint), &norms[2 * shape.layers]);
        self.project(shape.layers, Site::Head, &normed, &[0], products)?;
        let mut logits = products.all(Role::Head);
        if let Some(factor) = features.logit_scale {
            bridge::scale(&mut logits, factor.into(), 0.0);
        }
        if let Some(cap) = features.logit_cap {
            bridge::soft_cap(&mut logits, cap.into());
        }
        Ok(Some(logits))
    }

    /// The projected output of attention, unless the position ends at this layer's K and V.
    fn attention(
        &mut self,
        layer: usize,
        input: &Bounded,
        opened: Option<&KvContext>,
        products: &mut Products,
    ) -> Result<Option<Bounded>, W::Stop> {
        let (shape, quantiser) = (&self.model.shape, self.layout.profile.errors().quantiser);
        self.project(layer, Site::Qkv, input, &[0], products)?;
        let opened = opened.map(|context| (context, Heads::new(self.model, self.layout, layer, self.cell.position)));
        if let Some((context, heads)) = &opened {
            let [k, v] = [Role::K, Role::V].map(|role| products.all(role));
            for (head, rows) in context.heads.clone().zip(&context.rows) {
                self.witness.judge(Bound::Kv, layer, 1, heads.share_of_row(&k, &v, head, rows))?;
            }
        }
        if layer + 1 == shape.layers && !self.cell.producing {
            return Ok(None);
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
        Ok(Some(products.all(Role::Out)))
    }

    /// The gated FFN, or the weighted sum of those of the experts that ran.
    fn feed_forward(&mut self, layer: usize, input: &Bounded, products: &mut Products) -> Result<Bounded, W::Stop> {
        let Some(route) = self.layout.routes.get(layer) else { return self.gated(layer, input, &[0], products) };
        self.project(layer, Site::Router, input, &[0], products)?;
        let Routing { experts, weights, share } = Routing::new(&products.all(Role::Router), self.record(route.clone()));
        self.witness.judge(Bound::Routing, layer, 1, share)?;

        let (outputs, width) = (self.gated(layer, input, &experts, products)?, self.model.shape.width);
        let mut sum = Bounded::zeros(width);
        for (slot, (weight, error)) in weights.iter().enumerate() {
            let mut output = outputs.part(slot * width..(slot + 1) * width);
            bridge::scale(&mut output, weight, error);
            bridge::add(&mut sum, &output);
        }
        Ok(sum)
    }

    /// The outputs of some experts' FFNs, end to end.
    fn gated(
        &mut self,
        layer: usize,
        input: &Bounded,
        experts: &[usize],
        products: &mut Products,
    ) -> Result<Bounded, W::Stop> {
        self.project(layer, Site::GateUp, input, experts, products)?;
        let stack = self.stacks(layer, Site::Down).next().expect("every layer has a down projection");
        let (mut recovery, [mut gate, mut up]) = (self.recovery(stack), [0, 0].map(Bounded::zeros));
        let length = stack.format.columns;
        let run = RUN.next_multiple_of(stack.format.roundings[0].block(length));
        for rows in (0..length).step_by(run).map(|start| start..length.min(start + run)) {
            products.read(Role::Gate, rows.clone(), &mut gate);
            products.read(Role::Up, rows, &mut up);
            match self.model.features.activation {
                Activation::Silu => bridge::swiglu(&mut gate, &up, self.layout.profile.errors()),
                Activation::Gelu => bridge::geglu(&mut gate, &up),
            }
            recovery.feed(&gate);
        }
        products.clear();
        self.multiply_recovered(stack, recovery.finish(), experts, products)?;
        Ok(products.all(Role::Down))
    }

    /// Adds a block's output to the residual, through its norm if it has one.
    fn add(&self, residual: &mut Bounded, mut update: Bounded, norm: &[f32]) {
        if !norm.is_empty() {
            update = self.normed(&update, norm);
        }
        if let Some(factor) = self.model.features.residual_scale {
            bridge::scale(&mut update, factor.into(), 0.0);
        }
        bridge::add(residual, &update);
    }

    /// A range of the position's row that lies in this cell.
    fn record(&self, range: std::ops::Range<usize>) -> &'a [u8] {
        let base = self.layout.leaves[2 * self.cell.segment].start;
        &self.cell.records[range.start - base..range.end - base]
    }

    fn stacks(&self, layer: usize, site: Site) -> impl Iterator<Item = &'a Stack> + use<'a, W> {
        self.layout.stacks_of(layer).iter().filter(move |stack| stack.site == site)
    }

    fn normed(&self, values: &Bounded, weights: &[f32]) -> Bounded {
        bridge::rms_norm(values, weights, self.model.shape.epsilon, self.layout.profile.errors())
    }

    fn recovery(&self, stack: &Stack) -> Recovery<'a> {
        Recovery::new(stack.format, self.record(stack.record.clone()), self.layout.profile.errors().quantiser)
    }

    /// Sets `products` to those of a site's matrices. The records pin the input, so its errors end here.
    fn project(
        &mut self,
        layer: usize,
        site: Site,
        input: &Bounded,
        experts: &[usize],
        products: &mut Products,
    ) -> Result<(), W::Stop> {
        products.clear();
        for stack in self.stacks(layer, site) {
            let mut recovery = self.recovery(stack);
            recovery.feed(input);
            self.multiply_recovered(stack, recovery.finish(), experts, products)?;
        }
        Ok(())
    }

    /// Judges an input, and adds its products with a stack in each of some experts.
    fn multiply_recovered(
        &mut self,
        stack: &Stack,
        input: Input,
        experts: &[usize],
        products: &mut Products,
    ) -> Result<(), W::Stop> {
        self.witness.judge(Bound::Rounding, stack.layer, 1, input.share)?;
        // Experts share one input, or each has its own.
        let parts = stack.format.columns / stack.columns;
        experts.iter().enumerate().try_for_each(|(slot, &expert)| {
            self.multiply(&stack.of_expert(expert), input.rounding, input.operand.part(slot % parts, parts), products)
        })
    }

    /// Adds the products of a stack.
    fn multiply(
        &mut self,
        stack: &Stack,
        rounding: Rounding,
        operand: Operand,
        products: &mut Products,
    ) -> Result<(), W::Stop> {
        let on_grid = if self.witness.reads_values() { GridInput::new } else { GridInput::in_blocks };
        let input = on_grid(operand, stack.weight_bits);
        if !input.norm.is_finite() {
            self.witness.judge(Bound::Rounding, stack.layer, 1, f64::NAN)?;
        }
        let relative = self.layout.profile.product_error(rounding, stack.columns);
        self.witness.multiply(stack, &input, products.push(stack, &input, relative))
    }
}
