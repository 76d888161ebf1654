//! How often audits catch a cheat that they may miss, beside the chances that the verdict states.

use crate::support::*;
use commitllm::replay::{Layout, Profile};
use commitllm::verifier::{Chances, Code, Outcome};
use commitllm::wire::{Challenge, Exchange, Extent, Level, Part, Plan};
use serde_json::json;
use std::collections::HashMap;
use std::ops::Range;

/// Whether a plan holds the attention of a KV head in a layer at one of some positions.
fn opens(plan: &Plan, positions: Range<usize>, layer: usize, head: usize) -> bool {
    let has_head =
        |part: &Part| matches!(part, Part::Kv { layer: own, heads, .. } if *own == layer && heads.contains(&head));
    plan.parts.iter().any(has_head)
        && cells(plan).any(|(segment, position)| segment == layer / 4 && positions.contains(&position))
}

fn cells(plan: &Plan) -> impl Iterator<Item = (usize, usize)> {
    plan.parts.iter().filter_map(|part| match *part {
        Part::Cell { segment, position } => Some((segment, position)),
        Part::Kv { .. } => None,
    })
}

/// How many standard deviations a count lies above what a chance predicts.
fn deviations(count: usize, trials: u64, chance: f64) -> f64 {
    (count as f64 - trials as f64 * chance) / (trials as f64 * chance * (1.0 - chance)).sqrt()
}

fn plan(layout: &Layout, extent: Extent, challenge: &Challenge) -> Plan {
    Plan::for_choices(challenge, layout, [extent].into_iter()).unwrap().remove(0)
}

#[test]
fn routine_audits_catch_cheats_as_often_as_the_verdict_states() {
    let Forger { server, verifier, .. } = &Forger::cheating(&smollm2("q8_0"), &["--commitllm-window", "900"]);
    let layout = Layout::new(verifier.description(), Profile::GgmlCpu);
    let measure = |cheat: &str,
                   exchange: &Exchange,
                   code,
                   trials,
                   stated: fn(Chances) -> f64,
                   shows: &dyn Fn(&Plan) -> bool| {
        let (mut caught, mut chance) = (0, f64::NAN);
        for challenge in (0..trials).map(|seed| seeded_challenge(exchange, Level::Routine, seed)) {
            let verdict = server.audit_with(verifier, exchange, &challenge);
            let is_opened = shows(&plan(&layout, extent_of(exchange), &challenge));
            assert_eq!(verdict.code, if is_opened { code } else { Code::Ok }, "{cheat}");
            caught += usize::from(verdict.verdict == Outcome::Rejected);
            chance = verdict.chances.map_or(chance, stated);
        }
        figure(
            json!({"detection": cheat, "audits": trials, "caught": caught as f64 / trials as f64, "stated": chance}),
        );
        assert!(deviations(caught, trials, chance).abs() < 3.0, "{cheat}");
    };
    let body = |prompt: u32, reply: u32| json!({"prompt": Vec::from_iter(1000..1000 + prompt), "max_tokens": reply, "ignore_eos": true});

    // Query head 4 of 9 reads KV head 1 of 3.
    let head = json!({"scale": "kqv_out-5", "first": 256, "count": 64, "by": "0.5"});
    let exchange =
        server.ask_cheating(verifier, &body(4, 2), &json!([merged(head.clone(), json!({"positions": [2, 3]}))]));
    measure("one cell", &exchange, Code::CellAttention, sized(100, 3000), |c| c.one_cell, &|plan| {
        opens(plan, 2..3, 5, 1)
    });

    let exchange = server.ask_cheating(verifier, &body(33, 8), &json!([head]));
    let shows = |plan: &Plan| opens(plan, 0..40, 5, 1);
    measure("one head everywhere", &exchange, Code::CellAttention, sized(60, 1000), |c| c.one_head_everywhere, &shows);

    // A prefix that other weights computed is reused by a request that is otherwise honest.
    server.ask_cheating(verifier, &body(4, 1), &json!([{"weights": smollm2("q4_k_m")}]));
    server.cheat(&json!([]));
    let exchange = server.ask(verifier, &body(33, 8));
    assert_eq!(body_of(&exchange)["timings"]["cache_n"], 4);
    let shows = |plan: &Plan| cells(plan).any(|(_, position)| position < 4);
    measure("a tenth of the positions", &exchange, Code::CellKv, sized(60, 1000), |c| c.tenth_of_positions, &shows);
}

/// An audit catches what it opens, as the test above shows, so challenges alone can try every placement of a cheat.
#[test]
fn no_cell_and_no_tenth_is_opened_less_often_than_stated() {
    const TRIALS: u64 = 40_000;
    let layout = Layout::new(weights(&smollm2("q8_0")).description(), Profile::GgmlCpu);
    for (prompt, generated) in [(1, 1), (1, 20), (18, 3), (3, 18), (11, 10)] {
        for level in [Level::Routine, Level::Full] {
            let extent = Extent { prompt, generated };
            let (stated, bad) = (Chances::new(level, &layout, extent), extent.positions().div_ceil(10));
            let (mut heads, mut runs) = (HashMap::new(), vec![0; extent.positions() + 1 - bad]);
            for seed in 0..TRIALS {
                let seed = blake3::hash(&seed.to_le_bytes()).into();
                let plan = plan(&layout, extent, &Challenge { receipt: [0; 32], level, seed, products: true });
                for (segment, position) in cells(&plan) {
                    let layer = layout.layers_of(segment).end - 1;
                    *heads.entry((segment, position)).or_insert(0) +=
                        usize::from(opens(&plan, 0..usize::MAX, layer, 2));
                }
                for (start, run) in runs.iter_mut().enumerate() {
                    *run += usize::from(cells(&plan).any(|(_, position)| (start..start + bad).contains(&position)));
                }
            }
            assert_eq!(heads.len(), layout.segments() * extent.positions());
            assert!(deviations(heads.into_values().min().unwrap(), TRIALS, stated.one_cell) > -4.5, "{extent:?}");
            let rarest = runs.into_iter().min().unwrap();
            match stated.tenth_of_positions {
                1.0 => assert_eq!(rarest as u64, TRIALS),
                chance => assert!(deviations(rarest, TRIALS, chance).abs() < 4.5, "{extent:?} {level:?}: {rarest}"),
            }
        }
    }
}

#[test]
fn dropped_context_at_8000_positions() {
    let forger = Forger::cheating(&smollm2("q8_0"), &["--commitllm-ring", "640", "--commitllm-window", "900"]);
    let [half, few] = dropped_context(&forger, &weights(&smollm2("q8_0")), 8000);
    assert!(half > 0.85 && few > 0.16);
}
