//! Every instruction set gives the bytes of the portable path, and the fast kernels those of plain arithmetic.

use crate::support::*;
use commitllm::math::field::{self, P};
use commitllm::math::grid::{GridInput, Operand};
use commitllm::math::{Isa, float};
use commitllm::model::Model;
use commitllm::replay::{CacheType, Format, Layout, Profile, Rounding};
use commitllm::spec::{Language, Request, Route, Sampler};
use commitllm::verifier::{Key, Outcome, Verifier};
use commitllm::wire::Level;
use serde_json::json;

/// Runs `work` on each instruction set that this CPU has, and returns the one result.
fn same_on_each<T: PartialEq>(mut work: impl FnMut() -> T) -> T {
    let mut results = Isa::available().map(|isa| {
        isa.limit_to();
        assert_eq!(Isa::current(), isa);
        (isa, work())
    });
    let (_, portable) = results.next().unwrap();
    results.for_each(|(isa, result)| assert!(result == portable, "{isa:?} differs from the portable path"));
    portable
}

#[test]
fn keys_and_whole_audits() {
    let model = synthetic("mixed");
    let key = same_on_each(|| Key::from_seed(&Model::open(&model, &quiet).unwrap(), [7; 32], &quiet).encode());
    let (with_key, with_weights) = (
        Verifier::from_key(Key::decode(&key).unwrap()).unwrap(),
        Verifier::from_model(Model::open(&model, &quiet).unwrap()),
    );
    let server = Server::traced(&model, &[]);
    let exchange = server.ask(&with_key, &chat(&prose(30, 5), json!({"max_tokens": 4})));
    for level in [Level::Routine, Level::EVERYTHING] {
        let (challenge, opening) = server.open(&with_key, &exchange, level);
        // With the weights, each product must equal the one that the server computed.
        same_on_each(|| {
            [&with_key, &with_weights].map(|verifier| {
                let verdict = verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap();
                assert_eq!(verdict.verdict, Outcome::Verified);
                serde_json::to_string(&verdict).unwrap()
            })
        });
    }
}

#[test]
fn keys_and_whole_audits_of_other_architectures() {
    for (name, options) in
        [("gemma2-f32", &[][..]), ("qwen3moe-q4_k_m", &["--cache-type-k", "q8_0", "--cache-type-v", "q4_0"])]
    {
        let key = same_on_each(|| Key::from_seed(&weights(&seeded(name)), [7; 32], &quiet).encode());
        let (mut verifier, server) =
            (Verifier::from_key(Key::decode(&key).unwrap()).unwrap(), Server::traced(&seeded(name), options));
        verifier.policy.allowed_kv_type = CacheType::Q4_0;
        let exchange = server.ask(&verifier, &seeded_prompt(30));
        let (challenge, opening) = server.open(&verifier, &exchange, Level::EVERYTHING);
        same_on_each(|| {
            let verdict = verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap();
            assert_eq!(verdict.verdict, Outcome::Verified);
            serde_json::to_string(&verdict).unwrap()
        });
    }
}

#[test]
fn exact_products_at_the_ends_of_their_range() {
    for path in gguf_types().map(seeded_in).chain([synthetic("mixed")]) {
        exact_products_of(&Model::open(&path, &quiet).unwrap());
    }
}

fn exact_products_of(model: &Model) {
    let mut random = Random(6);
    for stack in Layout::new(model.description(), Profile::GgmlCpu).stacks.iter().filter(|stack| stack.layer % 3 == 0) {
        let weights = model.weights(stack.matrices[0]);
        // An input that lines up with the first row gives the largest product.
        let mut codes = Vec::new();
        weights.for_each_row(|row, weights| {
            codes.extend(weights.iter().filter(|_| row == 0).map(|&weight| if weight < 0 { -128_i8 } else { 127 }))
        });
        let scales: Vec<_> = (0..stack.format.columns / stack.format.roundings[0].block(stack.columns))
            .map(|_| 1e20 * (1.0 + random.below(1000) as f64 / 999.0))
            .collect();
        let (input, products) = same_on_each(|| {
            let operand = match stack.format.roundings[0] {
                Rounding::Float | Rounding::Brain => {
                    Operand::Float(codes.iter().zip(&scales).map(|(&code, scale)| f64::from(code) * scale).collect())
                }
                _ => Operand::Blocks {
                    codes: codes.clone(),
                    scales: scales.clone(),
                    sums: Vec::new(),
                    half_weights: false,
                },
            };
            let (input, mut products) =
                (GridInput::new(operand, stack.weight_bits), vec![0; weights.bytes.len() / weights.row_bytes()]);
            weights.multiply(&input, &mut products);
            (input.values, products)
        });
        assert!(field::in_range(&products));
        weights.for_each_row(|row, weights| {
            assert_eq!(
                weights.iter().zip(&input).map(|(&w, &x)| i128::from(w) * i128::from(x)).sum::<i128>(),
                products[row].into()
            );
        });
    }
}

#[test]
fn field_dot_products() {
    let (mut random, most) = (Random(7), field::PRODUCT_LIMIT as i64 - 1);
    for length in [0, 1, 7, 8, 9, 65, 32_767, 32_768, 32_777, 128_256] {
        let drawn = (0..length).map(|_| (random.next() % P, random.next() as i64 % most)).unzip();
        for (elements, values) in
            [drawn, (vec![P - 1; length], vec![-1; length]), (vec![P - 1; length], vec![most; length])]
        {
            let plain = elements
                .iter()
                .zip(&values)
                .fold(0, |sum, (&e, &v)| (sum + i128::from(e) * i128::from(v)).rem_euclid(P.into()));
            assert_eq!(i128::from(same_on_each(|| field::dot(&elements, &values))), plain, "length {length}");
        }
    }
    for (value, expected) in [(most, true), (-most, true), (most + 1, false), (-most - 1, false), (i64::MIN, false)] {
        assert_eq!(same_on_each(|| field::in_range(&[value; 9])), expected);
    }
}

#[test]
fn capture() {
    let mut random = Random(8);
    for (roundings, scale, block) in [(&[Rounding::Q8_0], 2, 34), (&[Rounding::Q8K], 4, 292)] {
        let formats = [false, true].map(|whole| Format { roundings, columns: 768, whole });
        let row: Vec<u8> = (0..formats[0].engine_bytes()).map(|_| random.next() as u8).collect();
        let [bits, _] = formats.map(|format| {
            same_on_each(|| {
                let mut record = vec![0; format.bytes()];
                format.encode(&row, &mut record);
                record
            })
        });
        for (index, code) in row.chunks(block).flat_map(|block| &block[scale..][..roundings[0].block(768)]).enumerate()
        {
            assert_eq!(bits[bits.len() - 96 + index / 8] >> (index % 8) & 1, code & 1);
        }
    }
}

#[test]
fn draws() {
    let (model, mut random) = (Model::open(&synthetic("mixed"), &quiet).unwrap(), Random(9));
    let language = Language::new(model.description().clone());
    // Coarse, so that many tie.
    let logits: Vec<_> = (0..32_000).map(|_| random.below(2000) as f32 / 64.0 - 20.0).collect();
    let mut order = Vec::from_iter(0..32_000_u32);
    order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    for top_k in [1, 40, 5000, 0] {
        let body = json!({"prompt": "a", "top_k": top_k, "commitllm": {"nonce": "00".repeat(32)}}).to_string();
        let job = language
            .resolve(
                &Request::parse(Route::Completion, body.as_bytes(), model.description()).unwrap(),
                jiff::civil::Date::ZERO,
            )
            .unwrap();
        let mut sampler = Sampler::new(&job, model.description(), 0);
        let step = sampler.step().unwrap();
        let draw = same_on_each(|| step.record(&mut logits.clone()).unwrap());
        assert!(step.is_well_formed(&draw) && (top_k == 0 || draw.candidates.len() == top_k));
        assert!(draw.candidates.iter().zip(&order).all(|(candidate, &token)| candidate.token == token));
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        assert!(draw.log_total.map_or(top_k > 0, |recorded| (recorded - total).abs() < 1e-9));
    }
}

#[test]
fn pinned_functions_are_accurate() {
    for x in (-70_000..70_000).map(|step| f64::from(step) / 100.0) {
        assert!((float::exp(x) / x.exp() - 1.0).abs() < 1e-11, "{x}");
        assert!((float::sigmoid(x) * (1.0 + (-x).exp()) - 1.0).abs() < 1e-11, "{x}");
    }
    for x in (-20_000..20_000).map(|step| (f64::from(step) + 0.5) / 1000.0).chain([1e-300, 1e300]) {
        assert!((float::tanh(x) / x.tanh() - 1.0).abs() < 1e-10, "{x}");
    }
    let mut random = Random(10);
    let integers = (0..6400).map(|index| random.next() as i64 >> (index % 64));
    for integer in integers.chain([i64::MIN, i64::MAX, (1 << 53) + 1, -(1 << 53) - 3]) {
        assert_eq!(float::from_int(integer), integer as f64);
    }
    assert_eq!([&[][..], &[-3.0, f64::NAN, -2.0], &[-3.0, 2.0]].map(float::highest), [f64::NEG_INFINITY, -2.0, 2.0]);
    assert!((0x7c00..0x8000).all(|bits| float::widen_f16(bits).is_nan()));
    assert!(float::exp(f64::NEG_INFINITY) == 0.0 && float::exp(f64::NAN).is_nan());
    for bits in 0..0x7c00 {
        let (value, next) = (float::widen_f16(bits), float::widen_f16(bits + 1));
        let (middle, even) = ((value + next) / 2.0, if bits % 2 == 0 { value } else { next });
        let rounded = [middle.next_down(), middle, middle.next_up()].map(float::round_to_f16);
        assert!(next.is_nan() || rounded == [value, even, next], "{bits}");
        assert_eq!(value * f64::from(1 << 24), commitllm::model::quant::half_on_grid(bits.to_le_bytes()) as f64);
        assert!(
            float::widen_f16(bits | 0x8000) == -value
                && (next.is_nan() || next - value == 2.0 * float::half_ulp_f16(value))
        );
    }
}
