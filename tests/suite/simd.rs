//! Every instruction set gives the bytes of the portable path, and the fast kernels those of plain arithmetic.

use crate::support::*;
use commitllm::math::field::{self, P};
use commitllm::math::grid::{GridInput, Operand};
use commitllm::math::{Isa, float};
use commitllm::model::quant::{Fold, WeightType};
use commitllm::model::{Model, WeightMatrix};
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
            (elements_of(&input), products)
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

/// Every type, in rows that end within a strip of 256 weights if its blocks allow that, and in rows that do not.
fn shapes() -> impl Iterator<Item = (WeightType, usize)> {
    let all = gguf_types().chain([WeightType::I8]).flat_map(|kind| [24, 32, 576, 768].map(|columns| (kind, columns)));
    all.filter(|(kind, columns)| columns % kind.block().0 == 0)
}

/// Rows of random blocks, each with a norm below the limit. They fill more than one reduction of a fold.
fn noise(kind: WeightType, columns: usize, limit: f64, random: &mut Random) -> Vec<u8> {
    let (weights, size) = kind.block();
    let blocks = std::iter::repeat_with(|| Vec::from_iter((0..size).map(|_| random.next() as u8)));
    let fitting = blocks.filter(|bytes| WeightMatrix { kind, columns: weights, bytes }.row_norms()[0] < limit);
    let pool = Vec::from_iter(fitting.take(500));
    (0..301 * columns / weights).flat_map(|_| pool[random.below(500)].clone()).collect()
}

fn decoded(matrix: WeightMatrix) -> Vec<Vec<i64>> {
    same_on_each(|| {
        let mut rows = Vec::new();
        matrix.for_each_row(|_, weights| rows.push(weights.to_vec()));
        rows
    })
}

/// An input with codes at both ends of their range. Its blocks have sums if `half_weights` is given.
fn noisy_input(matrix: WeightMatrix, half_weights: Option<bool>, bits: i64, random: &mut Random) -> GridInput {
    // Only the finest grid gets codes of −128, since inputs without any take a way of their own.
    let least = if bits == 17 { -128 } else { -127 };
    let codes = Vec::from_iter((0..matrix.columns).map(|i| [least, least.max(random.next() as i8), 127][i / 16 % 3]));
    let mut numbers = |count| Vec::from_iter((0..count).map(|_| random.below(2001) as f64 - 1000.0));
    let operand = if matrix.kind.float_format().is_some() {
        Operand::Float(numbers(matrix.columns).into_iter().map(|value| value.powi(9)).collect())
    } else {
        let (scales, sums) = (numbers(codes.len() / 32), numbers(half_weights.map_or(0, |_| codes.len() / 32)));
        Operand::Blocks { codes, scales, sums, half_weights: half_weights == Some(true) }
    };
    GridInput::new(operand, bits)
}

/// Checks a matrix's products modulo 2^64, and its fold, against rows of entries that are given in full.
fn assert_multiplies_and_folds(matrix: WeightMatrix, rows: &[Vec<i64>], input: &GridInput, random: &mut Random) {
    let products = same_on_each(|| {
        let mut products = vec![0; rows.len()];
        matrix.multiply(input, &mut products);
        products
    });
    let values = elements_of(input);
    let elements = || values.iter().chain(&input.excess);
    let plain = |row: &Vec<i64>| row.iter().zip(elements()).fold(0, |sum, (w, x)| w.wrapping_mul(*x).wrapping_add(sum));
    assert!(rows.iter().map(plain).eq(products), "{:?} × {}", matrix.kind, matrix.columns);

    let fold = Fold { columns: matrix.columns, offsets: !input.excess.is_empty(), halves: input.half_weights };
    let r = Vec::from_iter((0..rows.len()).map(|row| if row % 2 == 0 { P - 1 } else { random.next() % P }));
    let folded = same_on_each(|| {
        let mut total = vec![0; fold.length()];
        matrix.fold_into(fold, &r, &mut total);
        total
    });
    for (column, &entry) in folded[fold.length() - fold.part_length()..].iter().enumerate() {
        let plain: i128 = rows.iter().zip(&r).map(|(row, &r)| i128::from(row[column]) * i128::from(r)).sum();
        assert_eq!(plain.rem_euclid(P.into()), entry.into(), "{:?}, column {column}", matrix.kind);
    }
}

#[test]
fn products_norms_and_folds_of_noise() {
    let mut random = Random(10);
    // Floats below 128 and inputs below 2^31 take shorter ways.
    for ((kind, columns), limit) in shapes().flat_map(|shape| [(shape, 100.0), (shape, 1024.0)]) {
        let matrix = WeightMatrix { kind, columns, bytes: &noise(kind, columns, limit, &mut random) };
        let rows = decoded(matrix);
        for bits in [17, 26, 34] {
            assert_multiplies_and_folds(matrix, &rows, &noisy_input(matrix, None, bits, &mut random), &mut random);
        }
        let norm = |row: &Vec<i64>| float::sum_of(row, row, |w, _| w as f64 * w as f64).sqrt() / f64::from(1 << 24);
        assert!(rows.iter().map(norm).eq(same_on_each(|| matrix.row_norms())), "{kind:?} × {columns}");
    }
}

#[test]
fn products_and_folds_with_block_sums_and_rounded_factors() {
    use WeightType::*;
    let mut random = Random(11);
    // Each type with the bytes of a block that come before its codes.
    for (kind, header) in [(Q4_0, 2), (Q5_0, 2), (Q4_1, 4), (Q5_1, 4), (Q4_K, 16), (Q5_K, 16)] {
        let (columns, size) = (if header == 16 { 768 } else { 576 }, kind.block().1);
        let matrix = WeightMatrix { kind, columns, bytes: &noise(kind, columns, 1024.0, &mut random) };
        // Codes that are all zero show the offsets, and codes that are all ones then show the scales.
        let [zeros, ones] = [0, 0xff].map(|fill| {
            let bytes = matrix.bytes.iter().enumerate().map(|(i, &byte)| if i % size < header { byte } else { fill });
            decoded(WeightMatrix { bytes: &Vec::from_iter(bytes), ..matrix })
        });
        let top = if matches!(kind, Q4_0 | Q4_1 | Q4_K) { 15 } else { 31 };
        for half_weights in [false, true] {
            let round = |factor: i64| {
                let step = 1 << (64 - factor.abs().leading_zeros()).saturating_sub(if half_weights { 11 } else { 64 });
                (factor as f64 / step as f64).round_ties_even() as i64 * step
            };
            let rows = Vec::from_iter(decoded(matrix).iter().zip(&zeros).zip(&ones).map(|((row, zeros), ones)| {
                let weights = row.iter().zip(zeros).zip(ones).map(|((&weight, &zero), &one)| {
                    let scale = (one - zero) / top;
                    round(scale) * (weight - zero).checked_div(scale).unwrap_or(0) + round(zero)
                });
                Vec::from_iter(weights.chain(zeros.iter().step_by(32).map(|&zero| round(zero))))
            }));
            let input = noisy_input(matrix, Some(half_weights), 26, &mut random);
            assert_multiplies_and_folds(matrix, &rows, &input, &mut random);
        }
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
