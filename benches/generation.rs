//! `make bench`: decode and prefill through the real server: stock, patched with tracing off, and traced.
//! Arguments, if any, pick the models whose names contain them. `make gpu-test` sets `GPU`, for longer runs.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::spec::Route;
use commitllm::verifier::Verifier;
use serde_json::json;
use std::path::PathBuf;
use std::process::Command;
use support::*;

const TRACED: usize = 2;

struct Subject {
    name: &'static str,
    path: PathBuf,
    /// How often the servers are started.
    starts: usize,
    /// Rounds after each start, and tokens in each.
    decode: (usize, usize),
    prefill: (usize, usize),
}

fn servers(subject: &Subject) -> [Server; 3] {
    let options = ["--ctx-size", "4096", "--cache-ram", "0"];
    let ring = ["--commitllm-ring", if has_gpu() { "12288" } else { "1536" }];
    [
        Server::stock(&subject.path, &options),
        Server::start(Command::new(built("bin/llama-server")), &subject.path, &options, false).unwrap(),
        Server::traced(&subject.path, &[&options[..], &ring].concat()),
    ]
}

/// Times a whole request, from the first byte sent to the last received.
fn time(servers: &[Server; 3], verifier: &Verifier, side: usize, [prompt, reply]: [usize; 2], seed: usize) -> f64 {
    let prompt = text_tokens(verifier.language(), "prose", prompt, seed as u64);
    let plain = json!({"prompt": prompt, "max_tokens": reply, "ignore_eos": true, "cache_prompt": false}).to_string();
    let body =
        if side == TRACED { verifier.prepare(Route::Completion, plain.as_bytes()).unwrap() } else { plain.into() };
    timed(|| servers[side].send(Route::Completion, body)).0
}

fn run(subject: &Subject) {
    let (verifier, mut decode, mut prefill) = (verifier(&subject.path), Vec::new(), Vec::new());
    // Two processes of one program differ by a few percent for as long as they run, so all are started afresh.
    for start in 0..subject.starts {
        let servers = servers(subject);
        let race = |rounds: usize, sizes| {
            in_turns::<3>(rounds, |round, side| time(&servers, &verifier, side, sizes, start * rounds + round))
        };
        // The first request of a size pays for its buffers.
        race(1, [subject.prefill.1, 2]);
        decode.extend(race(subject.decode.0, [1, subject.decode.1]));
        prefill.extend(race(subject.prefill.0, [subject.prefill.1, 1]));
    }
    println!("{}", subject.name);
    for (label, rounds, tokens) in [("decode", decode, subject.decode.1), ("prefill", prefill, subject.prefill.1)] {
        println!(
            "  {label}, {} x {tokens} tokens: stock {:.1}/s; tracing off {}; traced {}",
            rounds.len(),
            tokens as f64 / median(rounds.iter().map(|round| round[0])),
            extra(&rounds, 1),
            extra(&rounds, TRACED)
        );
        keep(subject.name, label, median(rounds.iter().map(|round| 100.0 * (round[TRACED] / round[0] - 1.0))));
    }
}

fn main() {
    let small = |name, kind| Subject { name, path: smollm2(kind), starts: 5, decode: (6, 48), prefill: (3, 400) };
    let medium =
        || Subject { name: "1B Q4_K_M", path: synthetic("1b-whole"), starts: 5, decode: (6, 32), prefill: (3, 160) };
    let large = || Subject {
        name: "8B Q4_K_M",
        path: synthetic("8b-q4_k_m"),
        starts: 3,
        decode: if has_gpu() { (6, 256) } else { (6, 12) },
        prefill: if has_gpu() { (6, 2048) } else { (3, 64) },
    };
    for (name, kind) in [("SmolLM2 Q8_0", "q8_0"), ("SmolLM2 Q4_K_M", "q4_k_m"), ("SmolLM2 F16", "f16")] {
        is_wanted(name).then(|| run(&small(name, kind)));
    }
    is_wanted("1B Q4_K_M").then(|| run(&medium()));
    is_wanted("8B Q4_K_M").then(|| run(&large()));
}
