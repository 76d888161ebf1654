//! What a provider can do to the logits while it stays within every bound, beside what batch width does to an honest one.

use crate::support::*;
use commitllm::provider::{Config, Prefix, Provider, Row};
use commitllm::spec::Route;
use commitllm::verifier::{Check, Outcome, Verdict, Verifier};
use commitllm::wire::{Exchange, Level};
use serde_json::{Map, json};
use std::path::Path;
use std::sync::Arc;

/// A row for each position.
type Logits = Vec<Vec<f32>>;

fn honest_logits(model: &Path, tokens: &[u32], batch: usize) -> Logits {
    let mut oracle = std::process::Command::new(built("test-bin/logits-oracle"));
    let output = oracle.arg(model).arg(batch.to_string()).args(tokens.iter().map(u32::to_string)).output().unwrap();
    assert!(output.status.success());
    let rows = output.stdout.chunks(output.stdout.len() / tokens.len());
    rows.map(|row| row.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()).collect()
}

fn leaning_run(
    provider: &Arc<Provider>,
    verifier: &Verifier,
    tokens: &[u32],
    reach: Reach,
    seed: u64,
    level: Level,
) -> (Logits, Verdict) {
    let body = json!({"prompt": tokens, "max_tokens": 1}).to_string();
    let request = verifier.prepare(Route::Completion, body.as_bytes()).unwrap();
    let mut session = provider.accept(Route::Completion, &request).unwrap().unwrap();
    session.start(0, Prefix::default()).unwrap();
    let mut engine = LeaningEngine::new(provider, reach, seed);
    let logits = tokens.iter().zip(0..).map(|(&token, position)| {
        let row = Row { sequence: 0, position, token };
        let batch = provider.begin_batch(&[row]).unwrap();
        let logits = engine.forward(&batch, row);
        batch.end(true);
        logits
    });
    let logits: Logits = logits.collect();
    session.sample(logits.last().unwrap()).unwrap();
    let response = session.commit(Map::new()).unwrap().1.into();

    let exchange = Exchange { route: Route::Completion, request, response, received_at: commitllm::now() };
    let (challenge, body) = verifier.challenge(&exchange, level).unwrap();
    let opening: Vec<_> = provider.open(&body).unwrap().map(Result::unwrap).collect();
    (logits, verifier.verify(&exchange, &challenge, &opening.concat()[..], &quiet).unwrap())
}

/// The tokens that a default sampler would choose among, best first.
fn best(logits: &[f32]) -> Vec<usize> {
    let (mut tokens, order) =
        (Vec::from_iter(0..logits.len()), |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]));
    tokens.select_nth_unstable_by(40, order);
    tokens.truncate(40);
    tokens.sort_by(order);
    tokens
}

/// The most that any of some runs has done to each position.
struct Reached {
    /// The furthest that one of the best logits moved.
    moved: Vec<f64>,
    /// How far the greedy token lay behind the honest run's, by the honest logits.
    overturned: Vec<f32>,
}

impl Reached {
    fn new(positions: usize) -> Self {
        Self { moved: vec![0.0; positions], overturned: vec![0.0; positions] }
    }

    fn add(&mut self, honest: &Logits, other: &Logits) -> &Self {
        for (position, (honest, other)) in honest.iter().zip(other).enumerate() {
            let tokens = best(honest);
            let moved = tokens.iter().map(|&token| f64::from((honest[token] - other[token]).abs()));
            self.moved[position] = moved.fold(self.moved[position], f64::max);
            self.overturned[position] = self.overturned[position].max(honest[tokens[0]] - honest[best(other)[0]]);
        }
        self
    }

    /// Returns the median move.
    fn report(&self, kind: &str, provider: &str) -> f64 {
        let changed = self.overturned.iter().filter(|&&gap| gap > 0.0).count() as f64 / self.moved.len() as f64;
        let (typical, most) = (median(self.moved.clone()), self.moved.iter().copied().fold(0.0, f64::max));
        figure(json!({
            "tolerance": provider, "model": kind, "positions": self.moved.len(), "median move": typical as f32,
            "largest move": most as f32, "tokens changed": changed, "largest gap": self.overturned.iter().copied().fold(0.0, f32::max),
        }));
        typical
    }
}

#[test]
fn a_provider_that_leans_on_every_bound() {
    for kind in ["q8_0", "f16"] {
        let (folder, verifier) = (scratch(), verifier(&smollm2(kind)));
        let defaults = Config::new(smollm2(kind), folder.path().into());
        let provider = Provider::new(Config { ring_bytes: sized(256 << 20, 3 << 30), threads: 2, ..defaults }).unwrap();
        let tokens = text_tokens(verifier.language(), "prose", sized(24, 400), 2);
        let run =
            |ties, floats, seed, level| leaning_run(&provider, &verifier, &tokens, Reach { ties, floats }, seed, level);
        let honest = honest_logits(&smollm2(kind), &tokens, 512);
        Reached::new(tokens.len())
            .add(&honest, &honest_logits(&smollm2(kind), &tokens, 1))
            .report(kind, "honest, one row a batch");

        let (logits, verdict) = run(0.999, 0.999, 0, Level::EVERYTHING);
        assert_eq!(verdict.verdict, Outcome::Verified, "{verdict:#?}");
        for check in [Check::Rounding, Check::Kv, Check::Attention, Check::Residual, Check::Tail] {
            assert!(verdict.report(check).bound_used > Some(0.9), "{verdict:#?}");
        }
        // It is the same model still.
        assert!(Reached::new(tokens.len()).add(&honest, &logits).report(kind, "at the edge of every bound") < 1.0);
        for (ties, floats) in [(1.1, 0.0), (0.0, 1.1)] {
            assert_eq!(run(ties, floats, 0, Level::Deep { start: 0, end: 24 }).1.verdict, Outcome::Rejected);
        }

        let mut reached = Reached::new(tokens.len());
        for count in 1..=sized(1, if kind == "f16" { 8 } else { 32 }) {
            let (logits, verdict) = run(0.999, 0.0, count, Level::Full);
            assert_eq!(verdict.verdict, Outcome::Verified, "{verdict:#?}");
            reached.add(&honest, &logits);
            if [1, 8, 32].contains(&count) {
                reached.report(kind, &format!("near-ties flipped, best of {count}"));
            }
        }
    }
}
