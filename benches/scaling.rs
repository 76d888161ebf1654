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

impl Traced {
    fn start(path: &Path, ring: &str) -> Self {
        let options = ["--ctx-size", "8192", "--parallel", "1", "--cache-ram", "0", "--metrics"];
        let own = ["--commitllm-window", "900", "--commitllm-ring", ring];
        Self { verifier: verifier(path), server: Server::traced(path, &[&options[..], &own].concat()) }
    }

    /// A response, and the milliseconds from its last token to its receipt.
    fn ask(&self, prompt: &[u32], reply: usize) -> (Exchange, f64) {
        let before = self.server.metric("commitllm_commit_lag_seconds_sum");
        let exchange =
            self.server.ask(&self.verifier, &json!({"prompt": prompt, "max_tokens": reply, "ignore_eos": true}));
        (exchange, 1e3 * (self.server.metric("commitllm_commit_lag_seconds_sum") - before))
    }

    fn text(&self, tokens: usize) -> Vec<u32> {
        text_tokens(self.verifier.language(), "code", tokens, 7)
    }

    /// Prints the costs of some responses, whose lags are given, and of routine audits of the last.
    fn report(&self, label: String, asked: &[(Exchange, f64)], audits: usize) {
        println!("  {label}: receipt after {}", spread(asked.iter().map(|&(_, lag)| lag), " ms"));
        let exchange = &asked[asked.len() - 1].0;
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

/// The prompts end all over a page, since the last page's K and V are hashed only when the reply ends.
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
        let ask = |number: u32| timed(|| traced.ask(&[1000 + number, 7, 8, 9], 2));
        (live..wanted - 200).for_each(|number| _ = ask(number));
        let (times, asked): (Vec<_>, Vec<_>) = (wanted - 200..wanted).map(ask).unzip();
        live = traced.server.metric("commitllm_open_receipts") as u32;
        traced.report(format!("{live} live receipts, requests of {:.2} ms", 1e3 * median(times)), &asked, 15);
    }
}

fn main() {
    is_wanted("SmolLM2").then(|| context("SmolLM2 Q8_0", &smollm2("q8_0"), "1024", &[100, 800, 8000], 16));
    is_wanted("1B").then(|| context("1B Q4_K_M", &synthetic("1b-whole"), "1536", &[100, 800, 8000], 8));
    is_wanted("8B").then(|| context("8B Q4_K_M", &synthetic("8b-q4_k_m"), "1024", &[100], 8));
    is_wanted("replies").then(replies);
    is_wanted("receipts").then(receipts);
}
