//! The verifier as a replay's witness: where its products come from, and how it judges.

use super::key::Secret;
use super::verdict::{Check, Code, Fault, Verdict};
use crate::math::grid::GridInput;
use crate::model::Model;
use crate::replay::{Bound, Profile, Stack, Witness};
use crate::wire::FrameReader;
use std::io::Read;
use zerocopy::IntoBytes;

/// What a verifier knows of the weights.
pub enum Basis {
    Key(Secret),
    Weights(Box<Model>),
}

impl Basis {
    /// Whether it can check the products of a profile's kernels.
    pub fn serves(&self, profile: Profile) -> bool {
        match self {
            Self::Key(secret) => profile == Profile::GgmlCpu || secret.widest == profile,
            Self::Weights(_) => true,
        }
    }
}

pub(super) struct Judge<'a, R> {
    pub basis: &'a Basis,
    pub frames: &'a mut FrameReader<R>,
    /// Whether the opening holds products.
    pub products: bool,
    pub verdict: &'a mut Verdict,
}

impl<R: Read> Witness for Judge<'_, R> {
    type Stop = Fault;

    fn multiply(&mut self, stack: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Fault> {
        let holds = match self.basis {
            Basis::Key(secret) => {
                self.frames.frame(products.as_mut_bytes())?;
                secret.accepts(stack, input, products)
            }
            Basis::Weights(model) => {
                model.multiply(&stack.matrices, input, products);
                !self.products || {
                    let mut sent = vec![0_i64; products.len()];
                    self.frames.frame(sent.as_mut_bytes())?;
                    sent == products
                }
            }
        };
        if !holds {
            let message = format!("the products at {:?} are not those of the model's weights", stack.site);
            return Err(Fault::new(Code::CellProduct, message).in_layer(stack.layer));
        }
        self.verdict.passed(Check::Products, stack.matrices.len());
        Ok(())
    }

    fn judge(&mut self, bound: Bound, layer: usize, count: usize, share: f64) -> Result<(), Fault> {
        let (check, code, what) = match bound {
            Bound::Rounding => (Check::Rounding, Code::CellRounding, "a matmul's input"),
            Bound::Routing => (Check::Rounding, Code::CellRounding, "the choice of experts"),
            Bound::Kv => (Check::Kv, Code::CellKv, "K or V"),
            Bound::Attention => (Check::Attention, Code::CellAttention, "the attention output"),
            Bound::Residual => (Check::Residual, Code::CellResidual, "the residual"),
        };
        self.verdict.bounded(check, count, share, code, what).map_err(|fault| fault.in_layer(layer))
    }
}
