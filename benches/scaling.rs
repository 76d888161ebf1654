//! `make bench`: the time from the last token to the receipt, and how time and memory grow at ten times the usual
//! context, reply length and number of live receipts. Arguments, if any, pick the parts whose names contain them.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::verifier::{Outcome, Verifier};
use commitllm::wire::{Exchange, Level};
use serde_json::json;
use std::path::Path;
use support::*;

struct Traced {
    server: Server,
    verifier: Verifier,
}

/// A response, with the milliseconds that it took, and those from its last token to its receipt.
struct Asked {
    exchange: Exchange,
    time: f64,
    lag: f64,
}

impl Traced {
    fn start(path: &Path, ring: &str) -> Self {
        let options = ["--ctx-size", "8192", "--parallel", "1", "--cache-ram", "0", "--metrics"];
        let own = ["--commitllm-window", "900", "--commitllm-ring", ring];
        Self { verifier: verifier(path), server: Server::traced(path, &[&options[..], &own].concat()) }
    }

    fn ask(&self, prompt: &[u32], reply: usize) -> Asked {
        let lags = || 1e3 * self.server.metric("commitllm_commit_lag_seconds_sum");
        let (before, body) = (lags(), json!({"prompt": prompt, "max_tokens": reply, "ignore_eos": true}));
        let (time, exchange) = timed(|| self.server.ask(&self.verifier, &body));
        Asked { exchange, time: 1e3 * time, lag: lags() - before }
    }

    fn text(&self, tokens: usize) -> Vec<u32> {
        text_tokens(self.verifier.language(), "code", tokens, 7)
    }

    /// Prints the costs of some responses, and of routine audits of the last.
    fn report(&self, label: String, asked: &[Asked], audits: usize) {
        let (time, lag) = (median(asked.iter().map(|one| one.time)), spread(asked.iter().map(|one| one.lag), " ms"));
        println!("  {label}: requests of {time:.1} ms, receipt after {lag}");
        let exchange = &asked[asked.len() - 1].exchange;
        let audit = |_| {
            let (open, (challenge, opening)) = timed(|| self.server.open(&self.verifier, exchange, Level::Routine));
            let (verify, verdict) = timed(|| self.verifier.verify(exchange, &challenge, &opening[..], &quiet).unwrap());
            assert_eq!(verdict.verdict, Outcome::Verified);
            [opening.len() as f64 / 1e6, 1e3 * open, 1e3 * verify]
        };
        let memory = self.server.private_kib() / 1024;
        let audits = Vec::from_iter((0..audits).map(audit));
        let [size, open, verify] = [0, 1, 2].map(|index| median(audits.iter().map(|audit| audit[index])));
        println!(
            "    audit of {size:.1} MB: open {open:.1} ms, verify {verify:.1} ms; the server's private memory was {memory} MiB"
        );
    }
}

/// The prompts end all over a page, since what is left to hash depends on that.
fn context(name: &str, path: &Path, ring: &str, lengths: &[usize], rounds: usize) {
    println!("{name}, replies of 32 tokens");
    let traced = Traced::start(path, ring);
    let text = traced.text(8000);
    for &length in lengths {
        let asked = Vec::from_iter((0..rounds).map(|round| traced.ask(&text[..length - 47 + 32 * round / rounds], 32)));
        traced.report(format!("about {length} positions"), &asked, 7);
    }
}

fn replies() {
    println!("SmolLM2 Q8_0, prompts of 30 tokens");
    let traced = Traced::start(&smollm2("q8_0"), "1024");
    for length in [100, 1000] {
        let asked = Vec::from_iter((0..3).map(|_| traced.ask(&traced.text(30), length)));
        traced.report(format!("replies of {length} tokens"), &asked, 7);
    }
}

fn receipts() {
    println!("A tiny model, with one page for each receipt");
    let (traced, mut live) = (Traced::start(&synthetic("tiny-q8_0"), "2048"), 0);
    for wanted in [500, 5000] {
        let prompt = |number: u32| [1000 + number, 7, 8, 9];
        let fill = |number| json!({"prompt": prompt(number), "max_tokens": 1});
        (live..wanted - 100).for_each(|number| _ = traced.server.ask(&traced.verifier, &fill(number)));
        let asked = Vec::from_iter((wanted - 100..wanted).map(|number| traced.ask(&prompt(number), 2)));
        live = traced.server.metric("commitllm_open_receipts") as u32;
        traced.report(format!("{live} live receipts"), &asked, 15);
    }
}

fn main() {
    is_wanted("SmolLM2").then(|| context("SmolLM2 Q8_0", &smollm2("q8_0"), "1024", &[100, 800, 8000], 16));
    is_wanted("1B").then(|| context("1B Q4_K_M", &synthetic("1b-whole"), "1536", &[100, 800, 8000], 8));
    is_wanted("8B").then(|| context("8B Q4_K_M", &synthetic("8b-q4_k_m"), "1024", &[100], 8));
    is_wanted("replies").then(replies);
    is_wanted("receipts").then(receipts);
}
