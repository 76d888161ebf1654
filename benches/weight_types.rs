//! `make bench`: the time that an opener's exact products take for each weight, by type.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::math::Isa;
use commitllm::math::grid::{GridInput, Operand};
use commitllm::model::{Matrix, Role, WeightMatrix};
use commitllm::replay::{Profile, Rounding};
use support::*;

const COLUMNS: usize = 4096;
/// More than any cache holds, as when a cell of a large model is opened.
const ROWS: usize = 1 << 15;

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

fn main() {
    let measure = |path: std::path::PathBuf| {
        let model = weights(&path);
        let small = model.weights(Matrix::new(0, Role::Up));
        let bytes = small.bytes.repeat(ROWS * small.kind.row_bytes(COLUMNS) / small.bytes.len());
        let matrix = WeightMatrix { kind: small.kind, columns: COLUMNS, bytes: &bytes };
        let (input, mut products) = (input(Profile::GgmlCpu.roundings(matrix.kind)[0]), vec![0; ROWS]);
        let seconds = median((0..15).map(|_| timed(|| model.install(|| matrix.multiply(&input, &mut products))).0));
        (matrix.kind, seconds, bytes.len() as f64)
    };
    let results = Vec::from_iter(gguf_types().map(seeded_in).chain([built("families/w8a8-seeded")]).map(measure));
    let best = results.iter().map(|&(_, seconds, _)| seconds).fold(f64::INFINITY, f64::min);

    println!("Exact products, {ROWS} × {COLUMNS} weights, {:?}, all cores", Isa::current());
    for (kind, seconds, bytes) in results {
        let (name, picoseconds) = (format!("{kind:?}"), seconds * 1e12 / (ROWS * COLUMNS) as f64);
        println!(
            "  {name:<8}{picoseconds:>6.1} ps a weight  {:.2}× the best  {:>5.1} GB/s",
            seconds / best,
            bytes / seconds / 1e9
        );
    }
}
