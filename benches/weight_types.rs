//! `make bench`: the time that an opener's exact products take for each weight, by type.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::math::Isa;
use commitllm::math::grid::{GridInput, Operand};
use commitllm::model::quant::WeightType;
use commitllm::model::{Matrix, Role, WeightMatrix};
use commitllm::replay::{Profile, Rounding};
use std::hint::black_box;
use std::path::PathBuf;
use support::*;

const COLUMNS: usize = 4096;
const ROWS: usize = 1 << 14;

fn input(rounding: Rounding) -> GridInput {
    let mut random = Random(1);
    let codes = Vec::from_iter((0..COLUMNS).map(|_| (random.below(255) as i32 - 127) as i8));
    let scales = vec![0.01; COLUMNS / rounding.block(COLUMNS)];
    let operand = match rounding {
        Rounding::Float | Rounding::Brain => Operand::Float(codes.into_iter().map(f64::from).collect()),
        Rounding::Row => Operand::Row { codes, scale: 0.01 },
        _ => Operand::Blocks {
            codes,
            sums: if rounding.has_sums() { scales.clone() } else { Vec::new() },
            scales,
            half_weights: false,
        },
    };
    GridInput::new(operand, 34)
}

/// The rows of a small model's matrix, repeated.
fn large_matrix(path: PathBuf) -> (WeightType, Vec<u8>) {
    let model = weights(&path);
    let small = model.weights(Matrix::new(0, Role::Up));
    (small.kind, small.bytes.repeat(ROWS * small.kind.row_bytes(COLUMNS) / small.bytes.len()))
}

/// Touches each cache line of some bytes, and asks for the lines ahead as the products do. No pass can be faster.
fn read(bytes: &[u8]) -> u8 {
    bytes.as_chunks::<64>().0.iter().fold(0, |all, line| {
        commitllm::math::fetch_ahead(line);
        all ^ line[0]
    })
}

/// Prints each type's time, and that of reading its bytes.
fn table(matrices: &[(WeightType, Vec<u8>)]) {
    let multiply = |&(kind, ref bytes): &(WeightType, Vec<u8>)| {
        let (input, mut products) = (input(Profile::GgmlCpu.roundings(kind)[0]), vec![0; ROWS]);
        timed(|| WeightMatrix { kind, columns: COLUMNS, bytes }.multiply(&input, &mut products)).0
    };
    // The types take turns, so that each comes from memory, as when a cell of a large model is opened.
    let rounds = Vec::from_iter((0..41).map(|_| {
        let products = Vec::from_iter(matrices.iter().map(multiply));
        [products, Vec::from_iter(matrices.iter().map(|(_, bytes)| timed(|| black_box(read(bytes))).0))]
    }));
    let [products, reads] = [0, 1].map(|pass| {
        Vec::from_iter((0..matrices.len()).map(|index| median(rounds.iter().map(|round| round[pass][index]))))
    });
    let best = products.iter().copied().fold(f64::INFINITY, f64::min);

    println!("Exact products, {ROWS} × {COLUMNS} weights, {:?}, one thread", Isa::current());
    for (((kind, bytes), seconds), reading) in matrices.iter().zip(products).zip(reads) {
        let (name, picoseconds) = (format!("{kind:?}"), seconds * 1e12 / (ROWS * COLUMNS) as f64);
        let (to_best, to_reading, rate) = (seconds / best, seconds / reading, bytes.len() as f64 / seconds / 1e9);
        println!(
            "  {name:<8}{picoseconds:>6.1} ps a weight  {to_best:.2}× the best  {to_reading:.2}× reading  {rate:>5.1} GB/s"
        );
    }
}

fn main() {
    let matrices = Vec::from_iter(gguf_types().map(seeded_in).chain([built("families/w8a8-seeded")]).map(large_matrix));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    // The portable path counts only where there is no other.
    for isa in Isa::available().skip(usize::from(Isa::current() > Isa::Portable)) {
        isa.limit_to();
        pool.install(|| table(&matrices));
    }
}
