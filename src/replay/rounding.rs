//! Recovers the input that a kernel saw from its record, and checks that it is a valid rounding of the replay's.

use super::{Bounded, Rounding, Stack, record, share};
use crate::math::float::{self, U, largest};
use crate::math::grid::Operand;
use crate::math::vectorised;
use zerocopy::transmute_ref;

/// The largest magnitude that the engine may have found in a block.
#[derive(Clone, Copy)]
struct Peak {
    value: f64,
    error: f64,
}

impl Peak {
    #[inline(always)]
    fn of(values: &[f64], errors: &[f64]) -> Self {
        let value = largest(values.iter().copied());
        // The peak can fall by no more than the error of its own element, and that element's rise is in here too.
        let highest = largest(values.iter().zip(errors).map(|(value, error)| value.abs() + error));
        Self { value, error: highest - value }
    }

    /// What the kernel multiplies by before it rounds.
    #[inline(always)]
    fn steps_per_unit(self) -> f64 {
        if self.value > 0.0 { 127.0 / self.value } else { 0.0 }
    }

    /// The share that a recorded scale uses of its bound, given how far storing it may have moved it.
    #[inline(always)]
    fn scale_share(self, scale: f64, slack: f64) -> f64 {
        share(127.0 * ((scale - self.value / 127.0).abs() - slack), self.error + 4.0 * U * self.value)
    }

    /// The share that a code uses of its bound, past the half step that rounding explains.
    #[inline(always)]
    fn code_share(self, code: f64, value: f64, error: f64) -> f64 {
        let per_unit = self.steps_per_unit();
        let (steps, relative) = (value * per_unit, self.error * per_unit * (1.0 / 127.0) + 4.0 * U);
        share((steps - code).abs() - 0.5, error * per_unit + steps.abs() * relative)
    }
}

#[inline(always)]
fn scale_slack(rounding: Rounding, scale: f64) -> f64 {
    if rounding == Rounding::Q8_0 { float::half_ulp_f16(scale) } else { 0.0 }
}

/// The input behind a record that holds it whole.
pub fn read_whole(stack: &Stack, record: &[u8]) -> Operand {
    if stack.rounding == Rounding::Float {
        return Operand::Float(float::widen_f32(record));
    }
    let (scales, codes) = record::split(stack.rounding, stack.columns, record);
    let codes: &[i8] = transmute_ref!(codes);
    Operand::Blocks { codes: codes.to_vec(), scales }
}

/// The input behind a record, found with the help of the replayed one, and the share of their bounds that they use.
pub fn recover(stack: &Stack, record: &[u8], replayed: &Bounded) -> (Operand, f64) {
    if stack.rounding == Rounding::Float {
        let operand = read_whole(stack, record);
        let share = check_whole(stack.rounding, &operand, 0, replayed);
        return (operand, share);
    }
    let (scales, bits) = record::split(stack.rounding, stack.columns, record);
    let mut codes = vec![0; stack.columns];
    let share = recover_codes(stack.rounding, &scales, bits, replayed, &mut codes);
    (Operand::Blocks { codes, scales }, share)
}

vectorised! {
    fn recover_codes(rounding: Rounding, scales: &[f64], bits: &[u8], replayed: &Bounded, codes: &mut [i8]) -> f64 {
        let (size, mut worst) = (rounding.block(), 0.0);
        let blocks = replayed.values.chunks_exact(size).zip(replayed.errors.chunks_exact(size));
        let records = codes.chunks_exact_mut(size).zip(bits.chunks_exact(size / 8)).zip(scales);
        for ((values, errors), ((codes, bits), &scale)) in blocks.zip(records) {
            let peak = Peak::of(values, errors);
            worst = largest([worst, peak.scale_share(scale, scale_slack(rounding, scale))].into_iter());
            if scale == 0.0 {
                continue;
            }
            let per_unit = peak.steps_per_unit();
            for (run, (codes, &bits)) in codes.chunks_exact_mut(32).zip(bits.as_chunks().0).enumerate() {
                let bits = u32::from_le_bytes(bits);
                let elements = codes.iter_mut().zip(&values[32 * run..]).zip(&errors[32 * run..]).enumerate();
                let shares = elements.map(|(i, ((code, &value), &error))| {
                    let low_bit = f64::from((bits >> i & 1) as i32);
                    let nearest = 2.0 * float::round((value * per_unit - low_bit) * 0.5) + low_bit;
                    *code = float::round_to_int(nearest).clamp(-127, 127) as i8;
                    peak.code_share(nearest, value, error)
                });
                worst = largest([worst, largest(shares)].into_iter());
            }
        }
        worst
    }
}

vectorised! {
    /// The share of their bounds that the elements of a whole input use, from `offset` on, as far as `replayed` goes.
    pub fn check_whole(rounding: Rounding, operand: &Operand, offset: usize, replayed: &Bounded) -> f64 {
        let (codes, scales) = match operand {
            Operand::Float(recorded) => return replayed.share_of(&recorded[offset..]),
            Operand::Blocks { codes, scales } => (codes, scales),
        };
        let (size, end, mut worst) = (rounding.block(), offset + replayed.values.len(), 0.0);
        for block in offset / size..end.div_ceil(size) {
            let (first, last) = (offset.max(block * size), end.min((block + 1) * size));
            let (values, errors) = (&replayed.values[first - offset..last - offset], &replayed.errors[first - offset..last - offset]);
            let (scale, slack) = (scales[block], scale_slack(rounding, scales[block]));
            let seen = Peak::of(values, errors);

            let peak = if last - first == size {
                seen
            } else {
                // The peak may lie in the part that is not replayed. The scale stands in for it, and must at least
                // be the scale of the block's own codes.
                let top = codes[block * size..][..size].iter().map(|code| code.unsigned_abs()).max();
                let error = if scale == 0.0 || top == Some(127) { seen.error + 254.0 * slack } else { f64::NAN };
                Peak { value: float::larger(seen.value, 127.0 * scale), error }
            };
            let shares = codes[first..last].iter().zip(values).zip(errors).map(|((&code, &value), &error)| peak.code_share(code.into(), value, error));
            let of_codes = if scale == 0.0 { 0.0 } else { largest(shares) };
            worst = largest([worst, peak.scale_share(scale, slack), of_codes].into_iter());
        }
        worst
    }
}
