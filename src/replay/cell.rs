//! One position through one segment of a `llama` model.

use super::attention::attend;
use super::bridge::{self, Turn};
use super::rounding::{Input, check_whole};
use super::{Bound, Bounded, KvContext, Layout, Site, Stack, Witness};
use crate::math::float::largest;
use crate::math::grid::GridInput;
use crate::model::Description;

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
    /// The opened heads of each of the segment's layers. The opener needs none.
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
        let (shape, Cell { position, segment, producing, context, .. }) = (&self.model.shape, &self.cell);
        let (layers, segment, producing, context) = (self.layout.layers_of(*segment), *segment, *producing, *context);
        let (profile, errors) = (self.layout.profile, self.layout.profile.errors());
        let turns = bridge::rope_turns(self.model, profile, *position);

        for (index, layer) in layers.clone().enumerate() {
            let [mut q, mut k, v] = self.project(layer, Site::Qkv, &self.normed(&residual, 2 * layer))?;
            let context = context.get(index);
            if let Some(context) = context {
                self.check_kv(layer, context, &turns, &mut k, &v)?;
            }
            if layer + 1 == shape.layers && !producing {
                return Ok(None);
            }

            let stack = self.stacks(layer, Site::Out).next().expect("every layer has an output projection");
            let attended = Input::whole(stack.format, self.record(stack.record.clone()), errors.quantiser);
            if let Some(context) = context {
                let group = shape.heads / shape.kv_heads * shape.head_size;
                let span = context.heads.start * group..context.heads.end * group;
                bridge::rope(&mut q, span.clone(), &turns);
                let replayed = attend(shape, profile, &q, context, self.cell.position);
                let share = check_whole(&attended, span.start, &replayed, errors.quantiser);
                self.witness.judge(Bound::Attention, layer, context.heads.len(), share)?;
            }
            self.witness.judge(Bound::Rounding, layer, 0, attended.share)?;
            bridge::add(&mut residual, &self.multiply(stack, attended)?[0]);

            let [mut gate, up] = self.project(layer, Site::GateUp, &self.normed(&residual, 2 * layer + 1))?;
            bridge::swiglu(&mut gate, &up, errors);
            let [down] = self.project(layer, Site::Down, &gate)?;
            bridge::add(&mut residual, &down);
        }

        let checkpoint = self.record(self.layout.checkpoints[segment].clone());
        self.witness.judge(Bound::Residual, layers.end - 1, 1, bridge::share_of_checkpoint(&residual, checkpoint))?;
        if layers.end < shape.layers {
            return Ok(None);
        }
        let normed = self.normed(&Bounded::checkpoint(checkpoint), 2 * shape.layers);
        let [logits] = self.project(shape.layers, Site::Head, &normed)?;
        Ok(Some(logits))
    }

    /// A range of the position's row that lies in this cell.
    fn record(&self, range: std::ops::Range<usize>) -> &'a [u8] {
        let base = self.layout.leaves[2 * self.cell.segment].start;
        &self.cell.records[range.start - base..range.end - base]
    }

    fn stacks(&self, layer: usize, site: Site) -> impl Iterator<Item = &'a Stack> + use<'a, W> {
        self.layout.stacks_of(layer).iter().filter(move |stack| stack.site == site)
    }

    fn normed(&self, residual: &Bounded, norm: usize) -> Bounded {
        bridge::rms_norm(residual, &self.model.norms[norm], self.model.shape.epsilon, self.layout.profile.errors())
    }

    /// The outputs of a site's matrices. The records pin the input, so its errors end here.
    fn project<const N: usize>(&mut self, layer: usize, site: Site, input: &Bounded) -> Result<[Bounded; N], W::Stop> {
        let mut outputs = std::array::from_fn(|_| Bounded::zeros(0));
        for stack in self.stacks(layer, site) {
            let record = self.record(stack.record.clone());
            let input = Input::recover(stack.format, record, input, self.layout.profile.errors().quantiser);
            self.witness.judge(Bound::Rounding, layer, 1, input.share)?;
            for (matrix, output) in stack.matrices.iter().zip(self.multiply(stack, input)?) {
                outputs[matrix.role as usize - site.roles()[0] as usize] = output;
            }
        }
        Ok(outputs)
    }

    /// The output of each matrix of a stack.
    fn multiply(&mut self, stack: &Stack, Input { rounding, operand, .. }: Input) -> Result<Vec<Bounded>, W::Stop> {
        let input = GridInput::new(operand, stack.weight_bits);
        if !input.norm.is_finite() {
            self.witness.judge(Bound::Rounding, stack.layer, 1, f64::NAN)?;
        }
        let mut products = vec![0; stack.rows];
        self.witness.multiply(stack, &input, &mut products)?;

        let (relative, mut rest) = (self.layout.profile.product_error(rounding, stack.format.columns), &products[..]);
        let outputs = stack.matrices.iter().map(|matrix| {
            let (norms, own);
            norms = &self.model.matrices[matrix.index()].norms;
            (own, rest) = rest.split_at(norms.codes.len());
            bridge::scale_products(own, &input, norms, relative)
        });
        Ok(outputs.collect())
    }

    /// Holds this position's rows of the opened heads to the replayed K and V.
    fn check_kv(
        &mut self,
        layer: usize,
        context: &KvContext,
        turns: &[Turn],
        k: &mut Bounded,
        v: &Bounded,
    ) -> Result<(), W::Stop> {
        let size = self.model.shape.head_size;
        bridge::rope(k, context.heads.start * size..context.heads.end * size, turns);
        for (head, rows) in context.heads.clone().zip(&context.rows) {
            let (own, row) = (head * size..(head + 1) * size, &rows[self.cell.position * 2 * size..]);
            let shares = [bridge::share_of_halves(k, own.clone(), row), bridge::share_of_halves(v, own, &row[size..])];
            self.witness.judge(Bound::Kv, layer, 1, largest(shares.into_iter()))?;
        }
        Ok(())
    }
}
