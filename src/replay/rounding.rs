//! Recovers the input that a kernel saw from its record, and checks that it is a valid rounding of the replay's.

use super::record::{self, Blocks, Format};
use super::{Bounded, Rounding, share};
use crate::math::codes::pack_low_bits;
use crate::math::float::{self, largest};
use crate::math::grid::{Operand, code_sum, with_block};
use crate::math::vectorised;
use zerocopy::{IntoBytes, transmute_ref};

/// What is known of the step between a block's codes, before the kernel stored it as the scale.
#[derive(Clone, Copy)]
struct Step {
    size: f64,
    /// How far storing may have moved it.
    slack: f64,
    /// The bound on its error apart from that.
    error: f64,
}

impl Step {
    /// From the largest magnitude among a whole block's replayed values.
    #[inline(always)]
    fn replayed(values: &[f64], errors: &[f64], quantiser: f64) -> Self {
        let (peak, error) = Bounded::peak(values, errors, quantiser);
        Self { size: peak / 127.0, slack: 0.0, error: error / 127.0 }
    }

    #[inline(always)]
    fn recorded(rounding: Rounding, scale: f64, quantiser: f64) -> Self {
        let slack = if rounding.has_half_scales() { float::half_ulp_f16(scale) } else { 0.0 };
        Self { size: scale, slack, error: quantiser * scale.abs() }
    }

    /// What turns a value into steps.
    #[inline(always)]
    fn per_unit(self) -> f64 {
        if self.size > 0.0 { 1.0 / self.size } else { 0.0 }
    }

    /// The share of its bound that the recorded step uses.
    #[inline(always)]
    fn scale_share(self, recorded: Self) -> f64 {
        share((recorded.size - self.size).abs() - recorded.slack, self.error)
    }

    /// The share of its bound that a code uses, past the half step that rounding explains.
    #[inline(always)]
    fn code_share(self, code: f64, value: f64, error: f64) -> f64 {
        let steps = code.abs() + 0.5;
        share((value - code * self.size).abs() - 0.5 * self.size - steps * self.slack, error + steps * self.error)
    }

    /// The share of its bound that a block's sum uses, given that of its codes.
    #[inline(always)]
    fn sum_share(self, sum: f64, codes: f64) -> f64 {
        // A scale that underflowed leaves the codes unknown.
        let steps = if self.size == 0.0 { 127.0 * 32.0 } else { codes.abs() };
        share((sum - codes * self.size).abs() - float::half_ulp_f16(sum) - steps * self.slack, steps * self.error)
    }
}

/// A matmul's input, as its record gives it.
pub struct Input {
    /// How the kernel rounded it.
    pub rounding: Rounding,
    /// What the kernel made of it.
    pub operand: Operand,
    /// The share of their bounds that its checks have used.
    pub share: f64,
}

impl Input {
    fn of(Blocks { rounding, scales, sums, .. }: Blocks, codes: Vec<i8>, share: f64) -> Self {
        let operand = match rounding {
            Rounding::Row => Operand::Row { codes, scale: scales[0] },
            _ => Operand::Blocks { codes, scales, sums, half_weights: rounding == Rounding::Tiled },
        };
        Self { rounding, operand, share }
    }

    /// Reads a record that holds its input whole, and checks only that the sums fit the codes.
    pub fn whole(format: Format, record: &[u8], quantiser: f64) -> Self {
        let floats = |rounding, values| Self { rounding, operand: Operand::Float(values), share: 0.0 };
        let brain = |&bytes: &[u8; 2]| float::widen_bf16(u16::from_le_bytes(bytes));
        match format.roundings[0] {
            Rounding::Float => return floats(Rounding::Float, float::widen_f32(record)),
            Rounding::Brain => return floats(Rounding::Brain, record.as_chunks().0.iter().map(brain).collect()),
            _ => {}
        }
        let blocks = record::split(format, record);
        let codes: &[i8] = transmute_ref!(blocks.codes);
        let shares = blocks.sums.iter().zip(&blocks.scales).zip(codes.chunks(32)).map(|((&sum, &scale), codes)| {
            let recorded = Step::recorded(blocks.rounding, scale, quantiser);
            recorded.sum_share(sum, code_sum(codes))
        });
        let share = largest(shares);
        Self::of(blocks, codes.to_vec(), share)
    }

    /// Finds the codes behind low bits, those under a scale that underflowed too, and checks nothing: an opener holds
    /// them to their digest.
    pub fn complete(format: Format, record: &[u8], replayed: &Bounded) -> Self {
        let (blocks, mut codes) = (record::split(format, record), Codes::new(format));
        // Unless a block is all zeros, it has the odd code 127.
        let stand_in = |bits: &[u8]| f64::from(bits.iter().any(|&byte| byte != 0));
        let scales = blocks.codes.chunks(blocks.codes.len() / blocks.scales.len()).map(stand_in).collect();
        recover_codes(&Blocks { scales, sums: Vec::new(), ..blocks }, 0, replayed, 0.0, &mut codes);
        Self::of(blocks, codes.all, f64::NAN)
    }
}

/// Finds the input behind a record with the help of the replayed one, and holds it to that. The replayed one may come
/// in runs, each of whole blocks.
pub(super) struct Recovery<'a> {
    record: Record<'a>,
    quantiser: f64,
    /// The elements that have been seen.
    done: usize,
    share: f64,
}

enum Record<'a> {
    Floats(Input),
    LowBits(Blocks<'a>, Codes),
}

/// The codes of an input, and buffers that one run leaves to the next.
struct Codes {
    all: Vec<i8>,
    steps: Vec<Step>,
    nearest_bits: Vec<u8>,
}

impl Codes {
    fn new(format: Format) -> Self {
        Self { all: vec![0; format.columns], steps: Vec::new(), nearest_bits: Vec::new() }
    }
}

impl<'a> Recovery<'a> {
    pub fn new(format: Format, record: &'a [u8], quantiser: f64) -> Self {
        let record = match format.roundings[0].has_codes() {
            true => Record::LowBits(record::split(format, record), Codes::new(format)),
            false => Record::Floats(Input::whole(format, record, quantiser)),
        };
        Self { record, quantiser, done: 0, share: 0.0 }
    }

    /// Takes the next run.
    pub fn feed(&mut self, replayed: &Bounded) {
        let share = match &mut self.record {
            Record::Floats(input) => check_whole(input, self.done, replayed, self.quantiser),
            Record::LowBits(blocks, codes) => recover_codes(blocks, self.done, replayed, self.quantiser, codes),
        };
        self.share = largest([self.share, share].into_iter());
        self.done += replayed.values.len();
    }

    /// The input, after the last run.
    pub fn finish(self) -> Input {
        match self.record {
            Record::Floats(input) => Input { share: self.share, ..input },
            Record::LowBits(blocks, codes) => Input::of(blocks, codes.all, self.share),
        }
    }
}

vectorised! {
    /// Fills in the codes from `offset` on, as far as `replayed` goes, and returns the share of their bounds that they use.
    fn recover_codes(record: &Blocks, offset: usize, replayed: &Bounded, quantiser: f64, codes: &mut Codes) -> f64 {
        let Codes { all: codes, steps, nearest_bits } = codes;
        with_block(codes.len() / record.scales.len(), #[inline(always)] |size| {
            let (codes, bits) = (&mut codes[offset..][..replayed.values.len()], &record.codes[offset / 8..]);
            let blocks = || replayed.values.chunks_exact(size).zip(replayed.errors.chunks_exact(size));
            steps.clear();
            for (values, errors) in blocks() {
                steps.push(Step::replayed(values, errors, quantiser));
            }

            // The nearest code lies within half a step, and so uses nothing of its bound.
            for ((codes, (values, _)), step) in codes.chunks_exact_mut(size).zip(blocks()).zip(&*steps) {
                let per_unit = step.per_unit();
                for (code, value) in codes.iter_mut().zip(values) {
                    *code = float::round_to_int(value * per_unit) as i8;
                }
            }
            // Only near a tie does an honest record have the other low bit.
            nearest_bits.resize(codes.len() / 8, 0);
            pack_low_bits(codes.as_bytes().as_chunks().0.iter(), nearest_bits);
            let (scales, mut worst) = (&record.scales[offset / size..], 0.0);
            let all_bits = nearest_bits.chunks_exact(size / 8).zip(bits.chunks_exact(size / 8));
            let known = codes.chunks_exact_mut(size).zip(all_bits).zip(steps.iter().zip(scales));
            for (block, ((values, errors), ((codes, (nearest_bits, bits)), (&step, &scale)))) in blocks().zip(known).enumerate() {
                let recorded = Step::recorded(record.rounding, scale, quantiser);
                worst = largest([worst, step.scale_share(recorded)].into_iter());
                if scale == 0.0 {
                    codes.fill(0);
                } else if nearest_bits != bits {
                    worst = largest([worst, follow_bits(step, bits, values, errors, codes)].into_iter());
                }
                if let Some(&sum) = record.sums.get(offset / size + block) {
                    let known = if scale == 0.0 { recorded } else { step };
                    worst = largest([worst, known.sum_share(sum, code_sum(codes))].into_iter());
                }
            }
            worst
        })
    }
}

vectorised! {
    /// Gives each element of a block the nearest code with its low bit, and returns the share of their bounds that they use.
    fn follow_bits(step: Step, bits: &[u8], values: &[f64], errors: &[f64], codes: &mut [i8]) -> f64 {
        let (per_unit, mut worst) = (step.per_unit(), 0.0);
        for (run, (codes, &bits)) in codes.chunks_exact_mut(32).zip(bits.as_chunks().0).enumerate() {
            let bits = u32::from_le_bytes(bits);
            let elements = codes.iter_mut().zip(&values[32 * run..]).zip(&errors[32 * run..]).enumerate();
            let shares = elements.map(|(i, ((code, &value), &error))| {
                let low_bit = f64::from((bits >> i & 1) as i32);
                let nearest = 2.0 * float::round((value * per_unit - low_bit) * 0.5) + low_bit;
                *code = float::round_to_int(nearest).clamp(-127, 127) as i8;
                step.code_share(nearest, value, error)
            });
            worst = largest([worst, largest(shares)].into_iter());
        }
        worst
    }
}

vectorised! {
    /// The share of their bounds that the elements of a whole input use, from `offset` on, as far as `replayed` goes.
    pub fn check_whole(input: &Input, offset: usize, replayed: &Bounded, quantiser: f64) -> f64 {
        let (codes, scales) = match &input.operand {
            Operand::Float(recorded) if input.rounding == Rounding::Brain => {
                let pairs = replayed.iter().zip(&recorded[offset..]);
                return largest(pairs.map(|((value, error), &kept)| share((value - kept).abs() - float::half_ulp_bf16(kept), error)));
            }
            Operand::Float(recorded) => return replayed.share_of(&recorded[offset..]),
            Operand::Blocks { codes, scales, .. } => (codes, &scales[..]),
            Operand::Row { codes, scale } => (codes, std::slice::from_ref(scale)),
        };
        let (size, end, mut worst) = (codes.len() / scales.len(), offset + replayed.values.len(), 0.0);
        for block in offset / size..end.div_ceil(size) {
            let (first, last) = (offset.max(block * size), end.min((block + 1) * size));
            let (values, errors) = (&replayed.values[first - offset..last - offset], &replayed.errors[first - offset..last - offset]);
            let of_codes = |step: Step| {
                largest(codes[first..last].iter().zip(values).zip(errors).map(|((&code, &value), &error)| step.code_share(code.into(), value, error)))
            };
            let recorded = Step::recorded(input.rounding, scales[block], quantiser);
            // A coarser scale than its codes need would excuse anything.
            let top = codes[block * size..][..size].iter().map(|code| code.unsigned_abs()).max();
            let is_fine = recorded.size == 0.0 || top == Some(127);
            worst = largest([worst, if is_fine { of_codes(recorded) } else { f64::NAN }].into_iter());
            // A half scale is coarser than the replayed step, unless the attention bound is wide.
            if last - first == size && recorded.size != 0.0 {
                let step = Step::replayed(values, errors, quantiser);
                worst = largest([worst, step.scale_share(recorded), of_codes(step)].into_iter());
            }
        }
        worst
    }
}
