//! `make bench`: one layer against its bare Freivalds check, and `commitllm verify` from start to exit.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::hash::Domain;
use commitllm::math::field::{self, P};
use commitllm::math::grid::{GridInput, Operand};
use commitllm::math::{Isa, float};
use commitllm::model::{Description, Role, Shape};
use commitllm::replay::{
    Bound, Bounded, Cell, Layout, Products, Profile, Replay, Rounding, Site, Stack, Witness, bridge,
};
use commitllm::verifier::{self, Key, Verifier};
use commitllm::wire::{BundleWriter, Level};
use serde_json::json;
use std::convert::Infallible;
use std::hint::black_box;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use support::*;
use zerocopy::IntoBytes;

/// It starts from a checkpoint, and has no tail.
const SEGMENT: usize = 1;

/// One cell, as an opening has it.
struct Opened {
    before: Vec<u8>,
    records: Vec<u8>,
    /// For each stack.
    products: Vec<Vec<i64>>,
}

fn seeded_words(length: usize, seed: usize) -> Vec<u64> {
    let mut words = vec![0; length];
    Domain::SEED.hasher().update(seed.as_bytes()).finalize_xof().fill(words.as_mut_bytes());
    words
}

fn stacks(layout: &Layout) -> impl Iterator<Item = &Stack> {
    layout.layers_of(SEGMENT).flat_map(|layer| layout.stacks_of(layer))
}

/// The cell in a routine opening. No earlier one has its records between two checkpoints.
fn cell_in(mut opening: &[u8], layout: &Layout) -> Opened {
    let frames = Vec::from_iter(std::iter::from_fn(|| {
        let (length, rest) = opening.split_first_chunk()?;
        let frame;
        (frame, opening) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(frame)
    }));
    let lengths = layout.leaves[2 * SEGMENT - 1..][..3].iter().map(|leaf| leaf.len());
    let start = frames.windows(3).position(|three| three.iter().map(|frame| frame.len()).eq(lengths.clone())).unwrap();
    let integers = |frame: &&[u8]| frame.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
    Opened {
        before: frames[start].into(),
        records: frames[start + 1..][..2].concat(),
        products: frames[start + 3..][..stacks(layout).count()].iter().map(integers).collect(),
    }
}

/// A model with other widths, whose norms repeat this one's.
fn widened(model: &Description, [width, ffn, heads]: [usize; 3]) -> Description {
    fn repeat<T: Copy>(items: &mut Vec<T>, length: usize) {
        *items = items.iter().copied().cycle().take(length).collect();
    }
    let mut model = Description { shape: Shape { width, ffn, heads, ..model.shape }, ..model.clone() };
    model.norms.iter_mut().for_each(|norm| repeat(norm, width));
    for (matrix, info) in model.shape.matrices().zip(&mut model.matrices) {
        repeat(&mut info.norms.codes, model.shape.size_of(matrix.role).0);
    }
    model.validate().unwrap();
    model
}

/// Rounds an input as the engine does, and adds its record.
fn round(stack: &Stack, input: &Bounded, records: &mut Vec<u8>) -> Operand {
    assert_eq!(stack.format.roundings, [Rounding::Q8K]);
    let (mut row, mut codes, mut scales) = (Vec::<u8>::new(), Vec::new(), Vec::new());
    for block in input.values.chunks(256) {
        let scale = float::largest(block.iter().copied()) as f32 / 127.0;
        let own = Vec::from_iter(block.iter().map(|&value| (value as f32 / scale).round() as i8));
        row.extend([scale.as_bytes(), own.as_bytes(), &[0; 32]].concat());
        codes.extend(own);
        scales.push(scale.into());
    }
    let start = records.len();
    records.resize(start + stack.format.bytes(), 0);
    stack.format.encode(&row, &mut records[start..]);
    Operand::Blocks { codes, scales, sums: Vec::new(), half_weights: false }
}

/// A cell whose products are seeded, and whose records and checkpoint honestly follow from them.
fn seeded_cell(model: &Description, layout: &Layout) -> Opened {
    let reals = |length, seed| seeded_words(length, seed).into_iter().map(|word| word as i64 as f64 / 2e18);
    let checkpoint = |values: &[f64]| Vec::from_iter(values.iter().flat_map(|&value| (value as f32).to_le_bytes()));
    let before = checkpoint(&Vec::from_iter(reals(model.shape.width, 0)));
    let (mut residual, errors) = (Bounded::checkpoint(&before), layout.profile.errors());
    let mut cell = Opened { before, records: Vec::new(), products: Vec::new() };
    let mut project = |layer, site, input: &Bounded| {
        let mut products = Products::new(model);
        for stack in layout.stacks_of(layer).iter().filter(|stack| stack.site == site) {
            let input = GridInput::new(round(stack, input, &mut cell.records), stack.weight_bits);
            let exact =
                Vec::from_iter(reals(stack.rows, stack.index).map(|real| (real / float::U / input.unit) as i64));
            products.push(stack, &input, 0.0).copy_from_slice(&exact);
            cell.products.push(exact);
        }
        products
    };
    for layer in layout.layers_of(SEGMENT) {
        let normed = |residual: &_, norm: usize| {
            bridge::rms_norm(residual, &model.norms[2 * layer + norm], model.shape.epsilon, errors)
        };
        let attended = project(layer, Site::Qkv, &normed(&residual, 0)).all(Role::Q);
        bridge::add(&mut residual, &project(layer, Site::Out, &attended).all(Role::Out));
        let both = project(layer, Site::GateUp, &normed(&residual, 1));
        let mut gate = both.all(Role::Gate);
        bridge::swiglu(&mut gate, &both.all(Role::Up), errors);
        bridge::add(&mut residual, &project(layer, Site::Down, &gate).all(Role::Down));
    }
    cell.records.extend(checkpoint(&residual.values));
    cell
}

/// Does what a verifier with a key does, but for hashing. The folds are seeded, so Freivalds' check fails, which takes
/// as long as passing. Every other check must hold.
struct Checker<'a> {
    r: &'a [u64],
    stacks: std::iter::Zip<std::slice::Iter<'a, Vec<u64>>, std::slice::Iter<'a, Vec<i64>>>,
    /// Where to keep each input.
    inputs: Option<&'a mut Vec<Vec<i64>>>,
}

impl Witness for Checker<'_> {
    type Stop = Infallible;

    fn multiply(&mut self, _: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Infallible> {
        let (fold, sent) = self.stacks.next().unwrap();
        products.copy_from_slice(sent);
        assert!(!verifier::freivalds(self.r, fold, input, products));
        self.inputs.iter_mut().for_each(|inputs| inputs.push(elements_of(input)));
        Ok(())
    }

    fn judge(&mut self, bound: Bound, _: usize, _: usize, share: f64) -> Result<(), Infallible> {
        assert!(share <= 1.0, "{bound:?} uses {share} of its bound");
        Ok(())
    }
}

/// The baseline: one 64-bit multiplication for each term, and a reduction for every 64. Both sides are residues already.
fn plain_dot(a: &[u64], b: &[u64]) -> u64 {
    a.as_chunks::<64>().0.iter().zip(b.as_chunks::<64>().0).fold(0, |sum, (a, b)| {
        field::reduce(a.iter().zip(b).map(|(&a, &b)| u128::from(a) * u128::from(b)).sum::<u128>() + u128::from(sum))
    })
}

fn layer(label: &str, model: &Description, layout: &Layout, cell: &Opened) {
    let elements = |length, seed| Vec::from_iter(seeded_words(length, seed).into_iter().map(|word| word % P));
    let r = elements(2 * model.shape.ffn, 0);
    let folds = Vec::from_iter(stacks(layout).map(|stack| elements(stack.columns, stack.index)));
    let verify = |inputs: Option<&mut Vec<_>>| {
        let witness = &mut Checker { r: &r, stacks: folds.iter().zip(&cell.products), inputs };
        let own = Cell { position: 0, segment: SEGMENT, producing: true, records: &cell.records, context: &[] };
        let Ok(_) = Replay { model, layout, cell: own, witness }.run(Bounded::checkpoint(&cell.before));
    };
    let mut inputs = Vec::new();
    verify(Some(&mut inputs));
    let lifted = |values: &Vec<i64>| Vec::from_iter(values.iter().map(|&value| field::lift(value)));
    let [products, inputs] = [&cell.products, &inputs].map(|lists| Vec::from_iter(lists.iter().map(lifted)));
    let dots = || {
        for ((products, fold), input) in products.iter().zip(&folds).zip(&inputs) {
            black_box([plain_dot(&r, black_box(products)), plain_dot(fold, black_box(input))]);
        }
    };
    let hash = || {
        let frames = cell.products.iter().map(|products| products.as_bytes()).chain([&cell.before[..], &cell.records]);
        frames.for_each(|frame| _ = black_box(Domain::DATA.hash(frame)));
    };

    let micros = 1e6 / layout.layers_of(SEGMENT).len() as f64;
    for isa in Isa::available() {
        isa.limit_to();
        let rounds = Vec::from_iter((0..150).map(|_| [timed(dots).0, timed(|| verify(None)).0, timed(hash).0]));
        let [plain, whole, hashing] = [0, 1, 2].map(|kind| micros * median(rounds.iter().map(|round| round[kind])));
        let [low, middle, high] = quartiles(rounds.iter().map(|[plain, whole, _]| whole / plain));
        println!(
            "  {label:<16}{:<10}{whole:6.1} µs, dot products {plain:5.1} µs: {middle:.2}x (quartiles {low:.2} to {high:.2}); \
             hashing {hashing:.1} µs",
            format!("{isa:?}")
        );
    }
}

fn layers(model: &Description, opening: &[u8]) {
    println!("One layer apart from attention, against its dot products in scalar code; one thread");
    let layout = Layout::new(model, Profile::GgmlCpu);
    layer("8B, from engine", model, &layout, &cell_in(opening, &layout));
    for (name, widths) in [("8B", [4096, 14336, 32]), ("70B", [8192, 28672, 64]), ("405B", [16384, 53248, 128])] {
        let model = widened(model, widths);
        let layout = Layout::new(&model, Profile::GgmlCpu);
        layer(&format!("{name}, seeded"), &model, &layout, &seeded_cell(&model, &layout));
    }
}

/// Times the command on routine audits of a text, and returns the verifier and one of the openings.
fn command(name: &str, model: &Path) -> (Verifier, Vec<u8>) {
    let folder = scratch();
    let key = write_key(model, &folder.path().join("key"));
    let verifier = Verifier::from_key(Key::decode(&std::fs::read(&key).unwrap()).unwrap()).unwrap();
    let server = Server::traced(model, &["--ctx-size", "2048", "--parallel", "1", "--commitllm-ring", "1024"]);
    let (tokenizer, mut text) = (&verifier.language().tokenizer, Vec::new());
    tokenizer.encode(&prose(1000, 99))[..968].iter().for_each(|&token| tokenizer.append_piece(token, false, &mut text));
    let body = json!({"prompt": String::from_utf8_lossy(&text), "max_tokens": 32, "ignore_eos": true});
    let exchange = server.ask(&verifier, &body);
    let mut audits = Vec::from_iter((0..3).map(|index| {
        let ((challenge, opening), path) =
            (server.open(&verifier, &exchange, Level::Routine), folder.path().join(index.to_string()));
        let (file, identity) = (std::fs::File::create(&path).unwrap(), &verifier.description().identity);
        let mut bundle = BundleWriter::new(file, identity, &exchange, Some(&challenge)).unwrap();
        bundle.write_all(&opening).unwrap();
        bundle.finish().unwrap().sync_all().unwrap();
        (path, opening)
    }));
    drop(server);

    let program = built("bin/commitllm");
    let run = |command: &mut Command| 1e3 * timed(|| assert!(command.output().unwrap().status.success())).0;
    let rounds = Vec::from_iter(audits.iter().cycle().take(21).map(|(bundle, _)| {
        [
            run(Command::new(&program).arg("--version")),
            run(Command::new(&program).arg("verify").arg(bundle).arg("--key").arg(&key)),
        ]
    }));
    let [low, middle, high] = quartiles(rounds.iter().map(|round| round[1]));
    let megabytes = |path: &Path| path.metadata().unwrap().len() as f64 / 1e6;
    println!(
        "  {name:<16}{} positions, bundle {:.1} MB, key {:.1} MB: {middle:.1} ms (quartiles {low:.1} to {high:.1}); \
         `--version` {:.1} ms",
        extent_of(&exchange).positions(),
        median(audits.iter().map(|(path, _)| megabytes(path))),
        megabytes(&key),
        median(rounds.iter().map(|round| round[0]))
    );
    (verifier, audits.remove(0).1)
}

fn main() {
    println!("`commitllm verify` on a routine audit, from start to exit");
    command("SmolLM2 Q8_0", &smollm2("q8_0"));
    let (verifier, opening) = command("8B Q4_K_M", &synthetic("8b-q4_k_m"));
    layers(verifier.description(), &opening);
}
