//! An honest server is never accused, whatever the text, the context, the threads and the batches.

use crate::support::*;
use commitllm::replay::{Layout, Profile};
use commitllm::verifier::Check;
use commitllm::wire::Level;
use serde_json::json;
use std::path::Path;

/// Threads, batch width and flash attention. Their number is prime to those of the models and the texts.
const ENGINES: [(&str, &str, &str); 7] = [
    ("2", "512", "on"),
    ("1", "32", "off"),
    ("2", "7", "on"),
    ("3", "128", "on"),
    ("2", "1", "off"),
    ("4", "512", "off"),
    ("1", "64", "on"),
];

/// Generates a tenth of the last `audited` of some positions, and audits all of those. Returns how many pairs of a
/// position and a layer that covered.
fn run(name: &str, model: &Path, text: &str, positions: usize, audited: usize, number: usize) -> usize {
    let (verifier, (threads, batch, flash)) = (verifier(model), ENGINES[number % ENGINES.len()]);
    let kept = Layout::new(verifier.description(), Profile::GgmlCpu).position_bytes();
    let ring = (((positions + 256) * kept) >> 20).to_string();
    let options = format!(
        "--threads {threads} --ubatch-size {batch} --flash-attn {flash} --ctx-size 8192 --commitllm-ring {ring} \
         --commitllm-deep {audited}"
    );
    let server = Server::traced(model, &Vec::from_iter(options.split(' ')));
    let generated = audited.div_ceil(10);
    let prompt = text_tokens(verifier.language(), text, positions + 1 - generated, number as u64);
    let exchange =
        server.ask(&verifier, &json!({"prompt": prompt, "max_tokens": generated, "ignore_eos": true, "seed": number}));

    let verdict =
        server.audit(&verifier, &exchange, Level::Deep { start: (positions - audited) as u32, end: u32::MAX });
    let checks = verdict.report(Check::Kv).covered / verifier.description().shape.kv_heads;
    figure(json!({
        "honest": name, "text": text, "positions": positions, "checks": checks, "shares": shares(&verdict),
        "threads": threads, "batch": batch, "flash": flash,
    }));
    assert_honest(&verdict);
    checks
}

#[test]
fn smollm2_on_every_kind_of_text() {
    let (kinds, mut checks) = (["q8_0", "f16", "q4_k_m"], 0);
    let on = |kind: &str, text, positions, audited, number| {
        run(&format!("SmolLM2 {kind}"), &smollm2(kind), text, positions, audited, number)
    };
    for number in 0..sized(7, 15) {
        checks += on(kinds[number % 3], TEXTS[number % 5], sized(100, 1900), sized(100, 1900), number);
    }
    // Floats show an error in attention that codes would round away, and repeated tokens make the largest.
    let long = [
        ("f16", "repeated", 0),
        ("f16", "prose", 6),
        ("q8_0", "code", 0),
        ("q4_k_m", "scripts", 1),
        ("q8_0", "random", 3),
        ("q8_0", "repeated", 5),
    ];
    for (kind, text, number) in long.into_iter().take(sized(1, 6)) {
        checks += on(kind, text, sized(2000, 8000), sized(40, 850), number);
    }
    assert!(checks >= sized(20_000, 1_000_000), "{checks}");
}

#[test]
fn the_layer_widths_of_llama_8b_and_70b() {
    let mut checks = 0;
    for (number, kind) in ["q4_k_m", "q8_0", "f16"].into_iter().enumerate().take(sized(1, 3)) {
        let on = |name: &str, file: &str, text: usize, positions, audited, number| {
            run(
                &format!("{name} width {kind}"),
                &synthetic(&format!("{file}-{kind}")),
                TEXTS[text],
                positions,
                audited,
                number,
            )
        };
        checks += on("8B", "wide", number, sized(20, 200), sized(20, 200), number);
        if sized(false, true) {
            checks +=
                on("8B", "wide", 2 + number, 8000, 60, 7 * number) + on("70B", "70b", 4 - number, 60, 60, 3 * number);
        }
    }
    assert!(checks >= sized(80, 3000), "{checks}");
}
