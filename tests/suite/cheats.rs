//! The real engine computes something else than it claims, and commits to that consistently. Unless a test says
//! otherwise it opens with the claimed weights, so that its products pass.

use crate::support::*;
use commitllm::model::{Matrix, Role};
use commitllm::verifier::{Code, Outcome, Verdict};
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};

fn question() -> Value {
    let prompt = "The Danube rises in the Black Forest and flows east through ten";
    json!({"prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": true})
}

/// Asks without a cheat, and verifies all of it.
fn honest_twin(Forger { server, verifier, .. }: &Forger, body: &Value) -> Exchange {
    let exchange = server.ask_cheating(verifier, body, &json!([]));
    server.assert_verifies(verifier, &exchange, Level::EVERYTHING);
    exchange
}

/// The verdict of an audit, on a response whose receipt alone shows nothing.
fn audit(Forger { server, verifier, .. }: &Forger, body: &Value, cheats: &Value, level: Level) -> Verdict {
    let exchange = server.ask_cheating(verifier, body, cheats);
    assert_eq!(verifier.check(&exchange).unwrap().verdict, Outcome::Unaudited);
    server.audit(verifier, &exchange, level)
}

/// Records how far outside its bound the first value that failed lay, and returns that.
fn note(cheat: &str, verdict: &Verdict) -> f64 {
    let share = verdict.checks.iter().filter_map(|report| report.bound_used).fold(0.0, f64::max);
    figure(json!({"cheat": cheat, "share": share as f32, "code": verdict.code}));
    share
}

#[test]
fn every_quantisation_run_as_every_other() {
    let names = ["small-f16", "pure-q8_0", "pure-q6_k", "pure-q5_k", "pure-q5_0", "pure-q4_k", "pure-q4_0"];
    let body = merged(question(), json!({"max_tokens": 1}));
    for (index, claimed) in names.into_iter().enumerate() {
        let forger = Forger::cheating(&synthetic(claimed), &[]);
        for (other, run) in names.into_iter().enumerate() {
            // So the other weights serve only some of the requests.
            if other == index {
                honest_twin(&forger, &body);
                continue;
            }
            let verdict = audit(&forger, &body, &json!([{"weights": synthetic(run)}]), Level::Routine);
            assert_caught(&verdict, Code::CellKv, Some(0), &format!("{run} as {claimed}"));
            if index.abs_diff(other) == 1 {
                note("the neighbouring quantisation", &verdict);
            }
        }
    }
}

#[test]
fn the_mildest_swap_lies_ten_times_outside_its_bound() {
    let pairs = [("SmolLM2", smollm2("q8_0"), smollm2("f16")), ("8B", synthetic("wide-q8_0"), synthetic("wide-f16"))];
    let widest = sized(None, Some(())).map(|()| ("70B", synthetic("70b-q8_0"), synthetic("70b-f16")));
    for (name, claimed, run) in pairs.into_iter().chain(widest) {
        let forger = Forger::cheating(&claimed, &[]);
        for level in [Level::Routine, Level::Full, Level::EVERYTHING] {
            let verdict = audit(&forger, &question(), &json!([{"weights": run}]), level);
            assert_caught(&verdict, Code::CellKv, Some(0), name);
            assert!(note(&format!("F16 run as Q8_0, {name}"), &verdict) > 10.0);
        }
    }
}

#[test]
fn one_changed_block_in_each_kind_of_matrix() {
    let (path, folder) = (synthetic("mixed"), scratch());
    let (forger, model, file) = (Forger::cheating(&path, &[]), weights(&path), std::fs::read(&path).unwrap());
    let first_token = receipt_of(&honest_twin(&forger, &question())).receipt.choices[0].tokens[0] as usize;
    for (role, layer, code) in [
        (Role::Q, 1, Code::CellAttention),
        (Role::K, 2, Code::CellKv),
        (Role::V, 3, Code::CellKv),
        (Role::Out, 4, Code::CellRounding),
        (Role::Gate, 0, Code::CellRounding),
        (Role::Up, 4, Code::CellRounding),
        (Role::Down, 1, Code::CellRounding),
        (Role::Head, 6, Code::Tail),
    ] {
        // A logit that is far from the best has no part in the response, right or wrong.
        let matrix = model.weights(Matrix::new(layer, role));
        let row = matrix.row(if role == Role::Head { first_token } else { 77 });
        let (mut bytes, changed) = (file.clone(), folder.path().join(format!("{role:?}.gguf")));
        let at = memchr::memmem::find(&bytes, row).unwrap();
        bytes[at..at + matrix.kind.row_bytes(matrix.kind.block().0.max(32))].fill(0);
        std::fs::write(&changed, bytes).unwrap();

        let exchange = forger.server.ask_cheating(&forger.verifier, &question(), &json!([{"weights": changed}]));
        let verdict = forger.server.audit(&forger.verifier, &exchange, Level::EVERYTHING);
        // A code that is wrong by two has the right low bit, and shows only at the next input.
        let is_late = code == Code::CellRounding && verdict.layer == Some(layer + 1);
        assert_caught(&verdict, code, Some(layer + usize::from(is_late)), &format!("{role:?}"));
        note("one block of one matrix", &verdict);

        // With the weights that it ran, all that it committed fits, and the products give it away.
        let ran = weights(&changed);
        let verdict = Trace::of(&forger, &ran, &exchange).audit(&forger, &exchange, Level::Full);
        assert_caught(&verdict, Code::CellProduct, Some(layer), &format!("{role:?}"));
    }
}

#[test]
fn another_computation_on_the_right_weights() {
    let forger = Forger::cheating(&smollm2("q8_0"), &[]);
    let scaled = |name: &str, count: usize, by: &str| json!({"scale": name, "count": count, "by": by});
    let swapped = |name: &str| json!({"swap": name, "with": 192, "count": 64});
    let skipped = ["attn_output", "ffn_down"].map(|name| scaled(&format!("blk.10.{name}.weight"), 576, "0"));
    let everywhere = [
        ("a skipped layer", json!(skipped), Code::CellRounding, 10),
        ("an undeclared LoRA", json!([{"lora": synthetic("adapter")}]), Code::CellRounding, 9),
        ("an undeclared control vector", json!([{"control": 0.01}]), Code::CellRounding, 2),
        ("a wrong RoPE base", json!([{"rope_base": 130_000}]), Code::CellKv, 0),
        ("Q one position off K", json!([{"late_q": true}]), Code::CellAttention, 0),
        ("a wrong head mapping", json!([swapped("Qcur-6"), swapped("kqv_out-6")]), Code::CellAttention, 6),
        ("a sliding window", json!([{"window": 8}]), Code::CellAttention, 0),
        ("evicted K and V", json!([{"hide": [4, 5]}]), Code::CellAttention, 0),
        ("faked attention in one head", json!([scaled("kqv_out-13", 64, "0.5")]), Code::CellAttention, 13),
        ("a false embedding", json!([scaled("token_embd.weight", 32, "1.01")]), Code::CellRounding, 0),
        ("a forged checkpoint", json!([scaled("l_out-7", 8, "1.01")]), Code::CellResidual, 7),
        ("a forged last checkpoint", json!([scaled("l_out-29", 8, "1.01")]), Code::CellResidual, 29),
        ("a head that reads another residual", json!([scaled("result_norm", 32, "1.01")]), Code::CellRounding, 30),
    ];
    let in_the_prompt = [
        ("a mask that shows the next token", json!([{"peek": true}]), Code::CellAttention, 0),
        ("the output token's embedding", json!([{"next_token": true}]), Code::CellRounding, 0),
    ];
    for (cheat, cheats, code, layer) in &everywhere {
        // At position 1 the adapter changes no code before layer 11, so the positions must not be left to chance.
        let exchange = forger.server.ask_cheating(&forger.verifier, &question(), cheats);
        let verdict =
            forger.server.audit_with(&forger.verifier, &exchange, &seeded_challenge(&exchange, Level::Full, 1));
        assert_caught(&verdict, *code, Some(*layer), cheat);
    }
    for (cheat, cheats, code, layer) in everywhere.iter().chain(&in_the_prompt) {
        let verdict = audit(&forger, &question(), cheats, Level::EVERYTHING);
        assert_caught(&verdict, *code, Some(*layer), cheat);
        note(cheat, &verdict);
    }
    honest_twin(&forger, &question());
}

#[test]
fn a_faked_attention_output_with_all_after_it_recomputed() {
    for (model, layer) in [(smollm2("f16"), 0), (smollm2("q4_k_m"), 29), (synthetic("wide-q4_k_m"), 2)] {
        let (forger, cheats) =
            (Forger::cheating(&model, &[]), json!([{"scale": format!("kqv_out-{layer}"), "by": "0.5"}]));
        for level in [Level::Routine, Level::Full, Level::EVERYTHING] {
            assert_caught(&audit(&forger, &question(), &cheats, level), Code::CellAttention, Some(layer), "halved");
        }
    }
}

#[test]
fn logits_that_the_model_did_not_give() {
    let forger = Forger::cheating(&smollm2("q8_0"), &[]);
    let body = merged(question(), json!({"ignore_eos": false, "temperature": 0.8, "top_p": 0}));
    let honest = honest_twin(&forger, &body);
    let (second, position) = (receipt_of(&honest).receipt.choices[0].tokens[1], extent_of(&honest).prompt);
    let end = forger.verifier.description().vocabulary.eos;
    for (cheat, token, logit) in
        [("a swapped token", Some(4242), 30), ("an omitted candidate", Some(second), -30), ("an early stop", end, 30)]
    {
        let cheats = json!([{"token": token, "logit": logit, "positions": [position, position + 1]}]);
        let verdict = audit(&forger, &body, &cheats, Level::EVERYTHING);
        assert_caught(&verdict, Code::Tail, Some(30), cheat);
        assert!(verdict.position == Some(position) && verdict.text != body_of(&honest)["choices"][0]["text"]);
        note(cheat, &verdict);
    }
}

#[test]
fn a_cheap_model_writes_the_text_and_the_real_one_traces_it() {
    let (forger, model) = (Forger::cheating(&smollm2("q8_0"), &[]), weights(&smollm2("q8_0")));
    let Forger { server, verifier, .. } = &forger;
    let body = merged(question(), json!({"max_tokens": 24, "temperature": 1.2, "seed": 3}));
    let cheap = server.ask_cheating(verifier, &body, &json!([{"weights": smollm2("q4_k_m")}]));
    let cheap = Trace::of(&forger, &model, &cheap);
    let forced = |position: usize| json!({"token": cheap.tokens[position + 1], "logit": 99, "positions": [position, position + 1]});
    let exchange = server.ask_cheating(verifier, &body, &cheap.extent.producing().map(forced).collect());
    let mut trace = Trace::of(&forger, &model, &exchange);
    assert_eq!(trace.tokens, cheap.tokens);

    // The cheap model's draws give the tokens, and are not the real logits.
    trace.draws = cheap.draws;
    assert_caught(&trace.audit(&forger, &exchange, Level::Routine), Code::Tail, Some(30), "the cheap draws");
    // The real draws give another token, from where the two replies part.
    trace.draws = Trace::of(&forger, &model, &honest_twin(&forger, &body)).draws;
    assert_caught(&trace.audit(&forger, &exchange, Level::Routine), Code::Sampling, None, "the real draws");
}
