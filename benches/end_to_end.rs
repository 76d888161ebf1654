//! `make bench`: traced against stock generation, and keygen, open and verify, through the real server.
//! Arguments, if any, pick the models whose names contain them. `make gpu-test` sets `GPU`, for longer runs.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::math::Isa;
use commitllm::model::Model;
use commitllm::replay::{PAGE_POSITIONS, Profile};
use commitllm::spec::Route;
use commitllm::verifier::{Key, Outcome, Verifier};
use commitllm::wire::{Exchange, Level, SignedReceipt};
use serde_json::{Value, json};
use std::path::PathBuf;
use support::*;

struct Subject {
    name: &'static str,
    path: PathBuf,
    /// How often the servers are started.
    starts: usize,
    /// Rounds after each start, and tokens in each.
    decode: (usize, usize),
    prefill: (usize, usize),
}

fn on_gpu() -> bool {
    std::env::var_os("GPU").is_some()
}

fn row(label: &str, figures: String) {
    println!("  {label:<34}{figures}");
}

fn prompt(verifier: &Verifier, tokens: usize, seed: u64) -> Vec<u32> {
    verifier.language().tokenizer.encode(&prose(tokens, seed))[..tokens].into()
}

fn keygen(subject: &Subject) -> Verifier {
    // The first pass brings the file into memory.
    Model::open(&subject.path, &quiet).unwrap();
    let (reading, model) = timed(|| Model::open(&subject.path, &quiet).unwrap());
    let (folding, key) = timed(|| Key::generate(&model, &quiet).unwrap().encode());
    let (loading, mut verifier) = timed(|| Verifier::from_key(Key::decode(&key).unwrap()).unwrap());
    row("keygen, all cores", format!("{:.2} s ({reading:.2} s of it identity and norms)", reading + folding));
    row("key", format!("{:.1} MB, loads in {:.0} ms", key.len() as f64 / 1e6, 1e3 * loading));
    verifier.policy.allowed_profile = if on_gpu() { Profile::GgmlCuda } else { Profile::GgmlCpu };
    verifier
}

/// A stock server, and a traced one.
fn servers(subject: &Subject) -> [Server; 2] {
    let options = ["--ctx-size", "4096", "--cache-ram", "0"];
    [
        Server::stock(&subject.path, &options),
        Server::traced(
            &subject.path,
            &[&options[..], &["--commitllm-ring", if on_gpu() { "12288" } else { "1536" }]].concat(),
        ),
    ]
}

/// Times whole requests on both servers, from the first byte sent to the last received, in alternating order and
/// after one round to warm up.
fn race(servers: &[Server; 2], verifier: &Verifier, rounds: usize, body: impl Fn(u64) -> Value) -> Vec<[f64; 2]> {
    let round = |round: usize| {
        let plain =
            merged(body(round as u64), json!({"ignore_eos": true, "cache_prompt": false})).to_string().into_bytes();
        let (bodies, mut times) = ([plain.clone(), verifier.prepare(Route::Completion, &plain).unwrap()], [0.0; 2]);
        for side in [round % 2, 1 - round % 2] {
            times[side] = timed(|| servers[side].send(Route::Completion, bodies[side].clone())).0;
        }
        times
    };
    (0..=rounds).map(round).collect::<Vec<_>>().split_off(1)
}

fn generation(subject: &Subject, verifier: &Verifier) {
    let (mut decode, mut prefill) = (Vec::new(), Vec::new());
    // Two processes of one program differ by a few percent for as long as they run, so both are started afresh.
    for _ in 0..subject.starts {
        let (servers, (rounds, tokens)) = (servers(subject), subject.decode);
        decode.extend(race(
            &servers,
            verifier,
            rounds,
            |seed| json!({"prompt": prompt(verifier, 1, seed), "max_tokens": tokens}),
        ));
        let (rounds, tokens) = subject.prefill;
        prefill.extend(race(
            &servers,
            verifier,
            rounds,
            |seed| json!({"prompt": prompt(verifier, tokens, seed), "max_tokens": 1}),
        ));
    }
    for (label, times, tokens) in [("decode", decode, subject.decode.1), ("prefill", prefill, subject.prefill.1)] {
        let [stock, traced] = [0, 1].map(|side| tokens as f64 / median(times.iter().map(|pair| pair[side])));
        let [low, middle, high] = quartiles(times.iter().map(|[stock, traced]| 100.0 * (traced / stock - 1.0)));
        row(
            &format!("{label}, {} x {tokens} tokens", times.len()),
            format!(
                "stock {stock:.1}/s, traced {traced:.1}/s: {middle:+.1}% time (quartiles {low:+.1}% to {high:+.1}%)"
            ),
        );
    }
}

fn audits(server: &Server, verifier: &Verifier, exchange: &Exchange, prefill: f64) {
    for (label, level, rounds) in [
        ("routine", Level::Routine, 15),
        ("full", Level::Full, 5),
        ("deep, 8 positions", Level::Deep { start: 980, end: 988 }, 1),
    ] {
        let openings: Vec<_> = (0..rounds).map(|_| timed(|| server.open(verifier, exchange, level))).collect();
        let verify_times = |isa: Isa| {
            isa.limit_to();
            median(openings.iter().map(|(_, (challenge, opening))| {
                let (time, verdict) = timed(|| verifier.verify(exchange, challenge, &opening[..], &quiet).unwrap());
                assert_eq!(verdict.verdict, Outcome::Verified, "{verdict:#?}");
                time
            }))
        };
        let by_isa: Vec<_> = Isa::available().map(|isa| (isa, verify_times(isa))).collect();
        let (open, size) = (
            median(openings.iter().map(|(time, _)| *time)),
            median(openings.iter().map(|(_, (_, bytes))| bytes.len() as f64)),
        );
        let best = by_isa[by_isa.len() - 1].1;
        row(
            label,
            format!(
                "{:.1} MB, open {:.0} ms, verify {:.1} ms ({:.0}x faster than the prefill)",
                size / 1e6,
                1e3 * open,
                1e3 * best,
                prefill / best
            ),
        );
        row(
            "",
            by_isa.iter().map(|(isa, time)| format!("{isa:?} {:.1} ms", 1e3 * time)).collect::<Vec<_>>().join(", "),
        );
    }
}

fn run(subject: &Subject) {
    println!("{}", subject.name);
    let verifier = keygen(subject);
    generation(subject, &verifier);

    let servers = servers(subject);
    let text = prompt(&verifier, 1000, 99);
    let (prefill, _) =
        timed(|| servers[0].send(Route::Completion, json!({"prompt": text, "max_tokens": 1}).to_string().into()));
    let exchange = servers[1].ask(&verifier, &json!({"prompt": text[..969], "max_tokens": 32, "ignore_eos": true}));
    let receipt = SignedReceipt::decode(&exchange.response().unwrap().ticket.unwrap().receipt).unwrap().receipt;
    let (extent, layout) = (receipt.extent(&receipt.choices[0]), verifier.layout_of(&receipt));
    let pages = (extent.pages() * PAGE_POSITIONS * layout.position_bytes()) as f64 / extent.positions() as f64;
    let draws = receipt.choices[0].draw_bytes as f64 / extent.generated as f64;
    println!(
        "  at {} positions, whose stock prefill takes {prefill:.2} s; verifying uses one thread:",
        extent.positions()
    );
    row(
        "kept per generated token",
        format!("{:.1} KiB, with KV, its draw and the last page's slack", (pages + draws) / 1024.0),
    );
    audits(&servers[1], &verifier, &exchange, prefill);
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let small = |name, kind| Subject { name, path: smollm2(kind), starts: 6, decode: (10, 64), prefill: (2, 512) };
    let large = Subject {
        name: "8B shape Q4_K_M",
        path: synthetic("8b-q4_k_m"),
        starts: 2,
        decode: if on_gpu() { (6, 256) } else { (6, 16) },
        prefill: if on_gpu() { (5, 2048) } else { (2, 128) },
    };
    for subject in
        [small("SmolLM2 Q8_0", "q8_0"), small("SmolLM2 Q4_K_M", "q4_k_m"), small("SmolLM2 F16", "f16"), large]
    {
        if wanted.is_empty() || wanted.iter().any(|part| subject.name.contains(part)) {
            run(&subject);
        }
    }
}
