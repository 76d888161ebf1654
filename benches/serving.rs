//! `make bench`: a busy traced server against a stock one, on Llama 3.2 1B's shape.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::spec::Route;
use commitllm::verifier::Verifier;
use commitllm::wire::Level;
use serde_json::{Value, json};
use support::*;

const SLOTS: usize = 8;
const PROMPT: usize = 32;
const REPLY: usize = 48;

/// A stock server, and a traced one.
fn servers(options: &[&str]) -> [Server; 2] {
    let (model, traced) = (synthetic("1b-whole"), [options, &["--commitllm-ring", "2048", "--metrics"]].concat());
    [Server::stock(&model, options), Server::traced(&model, &traced)]
}

fn body(verifier: &Verifier, side: usize, prompt: &[u32], reply: usize) -> Vec<u8> {
    let plain: Value = json!({"prompt": prompt, "max_tokens": reply, "ignore_eos": true});
    let plain = plain.to_string().into_bytes();
    if side == 0 { plain } else { verifier.prepare(Route::Completion, &plain).unwrap() }
}

/// The clients run on the same cores. They check every receipt, audit every twentieth and release all.
fn throughput(verifier: &Verifier) {
    let mut times = Vec::new();
    for start in 0..2 {
        let servers = servers(&["--parallel", "8", "--ctx-size", "4096", "--cache-ram", "0"]);
        let ask = |side: usize, number: usize, reply: usize| {
            let prompt = text_tokens(verifier.language(), "random", PROMPT, number as u64);
            let exchange = servers[side].send(Route::Completion, body(verifier, side, &prompt, reply));
            if side == 1 {
                match number % 20 {
                    0 => _ = servers[1].assert_verifies(verifier, &exchange, Level::Routine),
                    _ => _ = verifier.check(&exchange).unwrap(),
                }
                servers[1].release(&exchange);
            }
        };
        (0..2).for_each(|side| ask(side, 999, 2));
        times.extend(in_turns::<2>(5, |round, side| {
            let first = SLOTS * (5 * start + round);
            let all = || {
                std::thread::scope(|scope| {
                    (first..first + SLOTS).for_each(|number| drop(scope.spawn(move || ask(side, number, REPLY))))
                })
            };
            timed(all).0
        }));
    }
    let [stock, traced] =
        [0, 1].map(|side| (times.len() * SLOTS * REPLY) as f64 / times.iter().map(|pair| pair[side]).sum::<f64>());
    let [low, _, high] = quartiles(times.iter().map(|[stock, traced]| 100.0 * stock / traced));
    println!(
        "{SLOTS} slots, 5% audited: stock {stock:.1} tokens/s, traced {traced:.1}: {:.1}% (quartiles of rounds {low:.1}% to {high:.1}%)",
        100.0 * traced / stock
    );
}

/// Each request ends with its first token, so the traced time has the commitment in it too.
fn first_token(verifier: &Verifier) {
    let servers = servers(&["--parallel", "1", "--ctx-size", "4608"]);
    for (cached, added) in [(4000, 1), (4000, 16), (4015, 16)] {
        let prefix = &text_tokens(verifier.language(), "prose", 4015, 1)[..cached];
        let time = |round: usize, side: usize| {
            let prompt = [prefix, &text_tokens(verifier.language(), "random", added, round as u64)].concat();
            let request = body(verifier, side, &prompt, 1);
            let (time, exchange) = timed(|| servers[side].send(Route::Completion, request));
            if side == 1 {
                servers[1].release(&exchange);
            }
            time
        };
        let times = in_turns::<2>(31, time).split_off(1);
        let stock = 1e3 * median(times.iter().map(|pair| pair[0]));
        println!("first token, {cached} cached and {added} new: stock {stock:.1} ms, traced {}", extra(&times, 1));
    }
}

fn main() {
    let verifier = verifier(&synthetic("1b-whole"));
    throughput(&verifier);
    first_token(&verifier);
}
