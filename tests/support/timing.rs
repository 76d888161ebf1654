//! Timing, for the benchmarks.

use serde_json::json;
use std::io::Write;
use std::time::Instant;

pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64(), result)
}

/// The lower quartile, median and upper quartile.
pub fn quartiles(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[((values.len() - 1) * quarter + 2) / 4])
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quartiles(values)[1]
}

/// A median with its unit, and the quartiles.
pub fn spread(values: impl IntoIterator<Item = f64>, unit: &str) -> String {
    let [low, middle, high] = quartiles(values);
    format!("{middle:.2}{unit} ({low:.2} to {high:.2})")
}

/// How much longer one side of some rounds took than the first.
pub fn extra<const N: usize>(rounds: &[[f64; N]], side: usize) -> String {
    let [low, middle, high] = quartiles(rounds.iter().map(|round| 100.0 * (round[side] / round[0] - 1.0)));
    format!("{middle:+.1}% ({low:+.1} to {high:+.1})")
}

/// Measures each side once in each round, and lets another go first each time. `measure` gets the round and the side.
pub fn in_turns<const N: usize>(rounds: usize, mut measure: impl FnMut(usize, usize) -> f64) -> Vec<[f64; N]> {
    let round = |round: usize| {
        let mut figures = [0.0; N];
        (round..round + N).for_each(|turn| figures[turn % N] = measure(round, turn % N));
        figures
    };
    (0..rounds).map(round).collect()
}

/// Whether the arguments, if there are any, pick a subject by part of its name.
pub fn is_wanted(name: &str) -> bool {
    let parts = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    parts.is_empty() || parts.iter().any(|part| name.contains(part))
}

/// Keeps a figure for the plot against the peers.
pub fn keep(subject: &str, measure: &str, value: f64) {
    let mut file = std::fs::File::options().append(true).create(true).open("build/bench.jsonl").unwrap();
    writeln!(file, "{}", json!({"subject": subject, "measure": measure, "value": value})).unwrap();
}

/// Whether `make gpu-test` runs this.
pub fn has_gpu() -> bool {
    std::env::var_os("GPU").is_some()
}
