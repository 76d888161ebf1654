//! The CUDA profile and the capture on a device. They run on an emulated GPU, or under `make gpu-test` on a real one.

use crate::support::*;
use commitllm::replay::{Profile, Rounding, Site};
use commitllm::verifier::{Check, Code, Outcome, Verifier};
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;

const WIDTHS: [&str; 5] = ["1", "4", "8", "32", "512"];

fn question(verifier: &Verifier, prompt: usize, seed: u64) -> Value {
    let prompt = text_tokens(verifier.language(), "prose", prompt, seed);
    json!({"prompt": prompt, "max_tokens": 3, "ignore_eos": true, "seed": seed})
}

#[track_caller]
fn assert_verifies(Forger { server, verifier, .. }: &Forger, exchange: &Exchange, level: Level, case: &str) {
    let verdict = server.audit(verifier, exchange, level);
    figure(json!({"honest on CUDA": case, "shares": shares(&verdict)}));
    assert_eq!((verdict.verdict, verdict.profile), (Outcome::Verified, Some("ggml-cuda")), "{case}: {verdict:#?}");
}

/// Verifies all of one response, and returns each weight type with each way in which its inputs were rounded.
fn run(path: &Path, options: &[&str], prompt: usize) -> BTreeSet<String> {
    let (forger, model) = (Forger::on_gpu(path, options, false), weights(path));
    let exchange = forger.server.ask(&forger.verifier, &question(&forger.verifier, prompt, prompt as u64));
    assert_verifies(
        &forger,
        &exchange,
        Level::EVERYTHING,
        &format!("{:?} {}", path.file_stem().unwrap(), options.join(" ")),
    );
    let trace = Trace::of(&forger, &model, &exchange);
    let records = trace
        .rows
        .iter()
        .flat_map(|row| trace.layout.stacks.iter().filter_map(|stack| Some((stack, row.get(stack.record.clone())?))));
    records.map(|(stack, record)| format!("{:?} {:?}", stack.kind, stack.format.rounding_of(record).unwrap())).collect()
}

#[test]
fn every_weight_type_at_every_batch_width() {
    let mut seen = BTreeSet::new();
    for width in WIDTHS {
        seen.extend(run(&synthetic("mixed-quantised"), &["--ubatch-size", width], 37));
    }
    let expected = "Q4_0 Q8_0, Q4_0 Summed, Q4_K Q8_0, Q4_K Summed, Q4_K Tiled, Q5_0 Single, Q5_0 Summed, Q5_K Q8_0, \
        Q5_K Summed, Q5_K Tiled, Q6_K Q8_0, Q6_K Single, Q8_0 Q8_0, Q8_0 Single";
    // A real GPU has the few-row kernel only for rows as long as the 8B shape's.
    let is_reached = |case: &&str| std::env::var_os("GPU").is_none() || !case.ends_with("_K Summed");
    assert_eq!(Vec::from_iter(seen), Vec::from_iter(expected.split(", ").filter(is_reached)));
}

#[test]
fn the_layer_width_of_llama_8b() {
    for (kind, width) in ["q4_k_m", "q8_0"]
        .into_iter()
        .flat_map(|kind| WIDTHS.map(|width| (kind, width)))
        .skip(sized(4, 0))
        .take(sized(1, 10))
    {
        run(&synthetic(&format!("wide-{kind}")), &["--ubatch-size", width], 26);
    }
}

#[test]
fn layers_weights_and_the_cache_left_to_the_cpu() {
    let path = synthetic("mixed-quantised");
    // From 32 rows on, the GPU also multiplies by weights that it does not hold.
    for (options, prompt) in [
        ("--gpu-layers 3 --ubatch-size 32", 37),
        ("--gpu-layers 0 --no-repack", 37),
        ("--gpu-layers 4 --no-op-offload", 37),
        ("--override-tensor ffn_down=CPU", 9),
    ] {
        assert!(run(&path, &Vec::from_iter(options.split(' ')), prompt).contains("Q6_K Q8K"), "{options}");
    }
    run(&path, &["--no-kv-offload"], 9);
}

#[test]
fn requests_side_by_side_with_shared_prefixes_and_choices() {
    let forger = Forger::on_gpu(
        &synthetic("mixed-quantised"),
        &["--parallel", "4", "--kv-unified", "--ubatch-size", "12"],
        false,
    );
    let Forger { server, verifier, .. } = &forger;
    let ask = |prompt: usize, settings: Value| {
        merged(merged(question(verifier, prompt, 1), json!({"max_tokens": 12})), settings)
    };
    let exchanges = std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(server.post_json("/v1/completions", &ask(20, json!({}))).0, 200));
        let bodies = [ask(41, json!({})), ask(7, json!({"n": 2}))];
        bodies.map(|body| scope.spawn(move || server.ask(verifier, &body))).map(|thread| thread.join().unwrap())
    });
    let again = server.ask(verifier, &ask(41, json!({})));
    assert_eq!(body_of(&again)["timings"]["cache_n"], 40);
    for exchange in exchanges.iter().chain([&again]) {
        assert_verifies(&forger, exchange, Level::EVERYTHING, "side by side");
    }
}

#[test]
fn a_client_accepts_the_profile_only_where_it_allows_it() {
    let path = synthetic("mixed-quantised");
    let mut forger = Forger::on_gpu(&path, &[], false);
    let exchange = forger.server.ask(&forger.verifier, &question(&forger.verifier, 30, 1));
    let mut with_weights = Verifier::from_model(weights(&path));
    with_weights.policy.allowed_profile = Profile::GgmlCuda;
    assert_eq!(forger.server.audit(&with_weights, &exchange, Level::Full).verdict, Outcome::Verified);

    forger.verifier.policy.allowed_profile = Profile::GgmlCpu;
    let verdict = forger.server.audit(&forger.verifier, &exchange, Level::Routine);
    assert_eq!((verdict.verdict, verdict.code), (Outcome::Unsupported, Code::Profile));
    assert!(verdict.message.contains("--allow-profile ggml-cuda"), "{}", verdict.message);

    let relabelled =
        forger.receipt(&exchange, |receipt| receipt.specs = receipt.specs.replace("ggml-cuda", "ggml-cpu"));
    assert_eq!(forger.audit_as(&exchange, &relabelled, Level::Routine).verdict, Outcome::Rejected);
}

#[test]
fn what_the_profile_does_not_cover_stops_the_server() {
    for (model, options, cause) in [
        ("mixed", &[][..], "F16 matrices on CUDA"),
        ("mixed-quantised", &["--flash-attn", "off"], "without flash attention"),
        ("mixed-quantised", &["--override-tensor", "attn_q=CPU"], "--override-tensor"),
    ] {
        let log = Server::on_gpu(&synthetic(model), options, false).err().unwrap();
        assert!(log.contains("not supported") && log.contains(cause), "{log}");
    }
}

/// Asks with some cheats, and requires a full audit to find them.
#[track_caller]
fn assert_rejected(forger: &Forger, cheat: &str, cheats: Value, code: Code, layer: usize) {
    let exchange = forger.server.ask_cheating(&forger.verifier, &question(&forger.verifier, 26, 2), &cheats);
    let verdict = forger.server.audit(&forger.verifier, &exchange, Level::EVERYTHING);
    assert_caught(&verdict, code, Some(layer), cheat);
    figure(json!({"cheat on CUDA": cheat, "shares": shares(&verdict)}));
}

#[test]
fn each_neighbouring_quantisation() {
    let names = ["small-f16", "pure-q8_0", "pure-q6_k", "pure-q5_k", "pure-q5_0", "pure-q4_k", "pure-q4_0"];
    // Each kernel's form of the weights is as far from the neighbour's.
    for (index, width) in
        (1..names.len()).flat_map(|index| WIDTHS.map(|width| (index, width))).step_by(sized(6, 1)).chain([(6, "512")])
    {
        let forger = Forger::on_gpu(&synthetic(names[index]), &["--ubatch-size", width], true);
        for run in [names.get(index - 1), names.get(index + 1)].into_iter().flatten() {
            let cheat = format!("{run} as {}", names[index]);
            assert_rejected(&forger, &cheat, json!([{"weights": synthetic(run)}]), Code::CellKv, 0);
        }
    }
}

#[test]
fn faked_attention_and_other_computations() {
    for width in WIDTHS.into_iter().step_by(sized(4, 1)) {
        let forger = Forger::on_gpu(&synthetic("mixed-quantised"), &["--ubatch-size", width], true);
        for (cheat, cheats, code, layer) in [
            (
                "faked attention in one head",
                json!({"scale": "kqv_out-3", "count": 128, "by": "0.9"}),
                Code::CellAttention,
                3,
            ),
            ("a sliding window", json!({"window": 8}), Code::CellAttention, 0),
            ("a wrong RoPE base", json!({"rope_base": 510_000}), Code::CellKv, 0),
            ("a forged checkpoint", json!({"scale": "l_out-3", "count": 8, "by": "1.01"}), Code::CellResidual, 3),
        ] {
            assert_rejected(&forger, cheat, json!([cheats]), code, layer);
        }
    }
}

#[test]
fn records_with_another_tag_or_other_sums() {
    let (path, body) = (synthetic("mixed-quantised"), json!({"prompt": Vec::from_iter(900..930), "max_tokens": 1}));
    let (forger, model) = (Forger::on_gpu(&path, &[], true), weights(&path));
    let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([]));
    let trace = Trace::of(&forger, &model, &exchange);
    let [q, out] =
        [Site::Qkv, Site::Out].map(|site| trace.layout.stacks.iter().find(|stack| stack.site == site).unwrap());
    let audit = |edit: &dyn Fn(&mut [u8])| {
        let mut edited = trace.clone();
        edit(&mut edited.rows[5]);
        edited.audit(&forger, &exchange, Level::Deep { start: 5, end: 6 })
    };
    assert_eq!(audit(&|_| {}).verdict, Outcome::Verified);
    assert!([q, out].iter().all(|stack| trace.rows[5][stack.record.start] == Rounding::Tiled as u8));

    let (q, out) = (q.record.start, out.record.start);
    for tag in [Rounding::Float as u8, Rounding::Single as u8, 99] {
        assert_caught(&audit(&|row| row[q] = tag), Code::CellRounding, Some(0), "a kernel that this type lacks");
    }
    for tag in [Rounding::Q8_0, Rounding::Summed] {
        assert_caught(&audit(&|row| row[out] = tag as u8), Code::CellRounding, Some(0), "another kernel than ran");
    }
    for (record, sum) in [q, out].into_iter().flat_map(|record| [0x7e00_u16, 0x7bff].map(|sum| (record, sum))) {
        let verdict = audit(&|row| row[record + 6..][..2].copy_from_slice(&sum.to_le_bytes()));
        assert_caught(&verdict, Code::CellRounding, Some(0), "a sum that the codes do not have");
        assert!(verdict.report(Check::Products).covered <= 3, "the sum was used");
    }
}

/// The trained model is too large to carry to a machine without a network, so `make gpu-test` leaves these out.
mod trained {
    use super::*;

    #[test]
    fn smollm2_honest_and_cheating() {
        for (kind, width, swapped) in [("q8_0", "512", "f16"), ("q4_k_m", "26", "q8_0"), ("q4_0", "4", "q4_k_m")] {
            let forger = Forger::on_gpu(&smollm2(kind), &["--ubatch-size", width], true);
            for (text, seed) in TEXTS.into_iter().zip(0..).take(sized(1, 5)) {
                let prompt = text_tokens(forger.verifier.language(), text, sized(30, 200), seed);
                let body = json!({"prompt": prompt, "max_tokens": sized(2, 10), "ignore_eos": true});
                let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([]));
                assert_verifies(&forger, &exchange, Level::EVERYTHING, &format!("SmolLM2 {kind} {text}"));
            }
            let cheat = format!("SmolLM2 {swapped} as {kind}");
            assert_rejected(&forger, &cheat, json!([{"weights": smollm2(swapped)}]), Code::CellKv, 0);
            let faked = json!([{"scale": "kqv_out-13", "count": 64, "by": "0.5"}]);
            assert_rejected(&forger, "SmolLM2 with one head halved", faked, Code::CellAttention, 13);
        }
    }

    /// Emulated matmuls are slow, so here the CPU has the weights, and the GPU the cache and the attention.
    fn long_context() -> Forger {
        let options = "--override-tensor blk=CPU --no-op-offload --commitllm-ring 1024 --commitllm-window 900";
        Forger::on_gpu(&smollm2("q8_0"), &Vec::from_iter(options.split(' ')), true)
    }

    #[test]
    fn dropped_context_under_half_precision_sums() {
        let forger = long_context();
        for length in sized(&[500][..], &[1000, 8000]) {
            let [half, _] = dropped_context(&forger, &weights(&smollm2("q8_0")), *length);
            // In a long context the kernel itself can lose most of the terms.
            assert!(half > if *length <= 1000 { 0.5 } else { 0.0 });
        }
    }

    /// Equal terms all round the same way, which is the worst case for a sum of halves.
    #[test]
    fn repeated_tokens() {
        let (forger, length) = (long_context(), sized(500, 8000));
        let body = json!({"prompt": text_tokens(forger.verifier.language(), "repeated", length, 0), "max_tokens": 2});
        let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([]));
        assert_verifies(
            &forger,
            &exchange,
            Level::Deep { start: length as u32 - 16, end: u32::MAX },
            "repeated tokens",
        );
    }
}
