//! `make bench`: what a trace of 1,000 positions takes to keep, open and verify, through the real server.
//! Arguments, if any, pick the models whose names contain them.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::math::Isa;
use commitllm::replay::{Layout, Profile, Site};
use commitllm::spec::Route;
use commitllm::verifier::{Key, Outcome, Verifier};
use commitllm::wire::{Challenge, Exchange, Level};
use serde_json::{Value, json};
use std::path::Path;
use support::*;

struct Bench {
    name: &'static str,
    /// It decodes on one thread, as the other opens, and prefills on all.
    stock: Server,
    traced: Server,
    verifier: Verifier,
    exchange: Exchange,
    text: Vec<u32>,
    /// The stock server's time for the same text.
    prefill: f64,
}

/// The weights that a routine audit multiplies by, for each that a token does: the last segment has a second cell.
fn routine_work(layout: &Layout) -> f64 {
    let (last, layers) = (layout.layers_of(layout.segments() - 1), layout.shape.layers);
    let cells = |layer, site| 1 + usize::from(last.contains(&layer) && (layer + 1 < layers || site == Site::Qkv));
    let opened = layout.stacks.iter().map(|stack| stack.rows * stack.columns * cells(stack.layer, stack.site));
    opened.sum::<usize>() as f64 / layout.stacks.iter().map(|stack| stack.rows * stack.columns).sum::<usize>() as f64
}

impl Bench {
    fn new(name: &'static str, path: &Path) -> Self {
        let key = Key::generate(&weights(path), &quiet).unwrap();
        keep(name, "key", key.encode().len() as f64 / 1e6);
        keep(name, "weights", path.metadata().unwrap().len() as f64 / 1e6);
        let mut verifier = Verifier::from_key(key).unwrap();
        verifier.policy.allowed_profile = if has_gpu() { Profile::GgmlCuda } else { Profile::GgmlCpu };

        let cores = std::thread::available_parallelism().unwrap().to_string();
        let start = |own: &[&str], traced: bool| {
            let options = [&["--ctx-size", "2048", "--parallel", "1", "--cache-ram", "0"], own].concat();
            if traced { Server::traced(path, &options) } else { Server::stock(path, &options) }
        };
        let stock = start(&["--threads", "1", "--threads-batch", &cores], false);
        let traced = start(&["--commitllm-ring", "1024", "--commitllm-window", "900", "--metrics"], true);
        let text = text_tokens(verifier.language(), "prose", 1000, 99);
        let (prefill, _) =
            timed(|| stock.post_json(path_of(Route::Completion), &json!({"prompt": text, "max_tokens": 1})));
        let exchange = traced.ask(&verifier, &json!({"prompt": text[..969], "max_tokens": 32, "ignore_eos": true}));
        Self { name, stock, traced, verifier, exchange, text, prefill }
    }

    /// The ring's pages, with K and V, digests and the last page's slack, and a draw.
    fn size(&self) {
        let (extent, draws) = (extent_of(&self.exchange), receipt_of(&self.exchange).receipt.choices[0].draw_bytes);
        let pages = self.traced.metric("commitllm_ring_used_bytes") / extent.positions() as f64;
        let kibibytes = (pages + draws as f64 / extent.generated as f64) / 1024.0;
        println!("  kept per generated token: {kibibytes:.1} KiB");
        keep(self.name, "kept", kibibytes);
    }

    /// The stock server's seconds for one token after the text, on one thread.
    fn decode(&self) -> f64 {
        let body = json!({"prompt": self.text, "max_tokens": 4, "ignore_eos": true});
        let timings: Value = self.stock.post_json(path_of(Route::Completion), &body).1["timings"].take();
        // The first token comes with the prompt.
        timings["predicted_ms"].as_f64().unwrap() / 3e3
    }

    fn verify(&self, (challenge, opening): &(Challenge, Vec<u8>)) -> f64 {
        let (time, verdict) = timed(|| self.verifier.verify(&self.exchange, challenge, &opening[..], &quiet).unwrap());
        assert_eq!(verdict.verdict, Outcome::Verified, "{verdict:#?}");
        time
    }

    fn audits(&self, label: &str, level: Level, rounds: usize) {
        let mut openings = Vec::new();
        let times = in_turns::<2>(rounds, |_, side| match side {
            0 => self.decode(),
            _ => timed(|| openings.push(self.traced.open(&self.verifier, &self.exchange, level))).0,
        });
        let size = median(openings.iter().map(|(_, bytes)| bytes.len() as f64 / 1e6));
        println!("  {label}: {size:.1} MB, opened in {}", spread(times.iter().map(|round| 1e3 * round[1]), " ms"));

        let mut best = 0.0;
        for isa in Isa::available() {
            isa.limit_to();
            let times = Vec::from_iter(openings.iter().map(|opening| 1e3 * self.verify(opening)));
            best = median(times.iter().copied());
            println!(
                "    verified with {isa:?} in {}: {:.0}x the prefill",
                spread(times, " ms"),
                1e3 * self.prefill / best
            );
        }
        if level == Level::Routine {
            let work = routine_work(self.verifier.layout_of(&receipt_of(&self.exchange).receipt));
            let ratios = spread(times.iter().map(|[decode, open]| open / work / decode), "x");
            println!(
                "    opening a layer takes {ratios} the engine's decode; a token takes {:.1} ms",
                1e3 * median(times.iter().map(|round| round[0]))
            );
            keep(self.name, "verify", best);
            keep(self.name, "recompute", 1e3 * self.prefill);
        }
    }
}

fn main() {
    let subjects: [(_, fn() -> _); 3] = [
        ("SmolLM2 Q8_0", || smollm2("q8_0")),
        ("1B Q4_K_M", || synthetic("1b-whole")),
        ("8B Q4_K_M", || synthetic("8b-q4_k_m")),
    ];
    for (name, path) in subjects.into_iter().filter(|(name, _)| is_wanted(name)) {
        let bench = Bench::new(name, &path());
        println!("{name} at 1,000 positions, whose stock prefill takes {:.2} s", bench.prefill);
        bench.size();
        bench.audits("routine", Level::Routine, 15);
        bench.audits("full", Level::Full, 5);
        bench.audits("deep, 8 positions", Level::Deep { start: 980, end: 988 }, 1);
    }
}
