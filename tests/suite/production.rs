//! llama-server's own features, with receipts.

use crate::support::*;
use commitllm::spec::Route;
use commitllm::verifier::Verifier;
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};
use std::io::Read;

fn timing(exchange: &Exchange, name: &str) -> u64 {
    body_of(exchange)["timings"][name].as_u64().unwrap_or(0)
}

fn tiny() -> (Verifier, std::path::PathBuf) {
    (verifier(&synthetic("tiny-q8_0")), synthetic("tiny-q8_0"))
}

fn tokens(first: u32, count: u32, settings: Value) -> Value {
    merged(json!({"prompt": Vec::from_iter(first..first + count), "max_tokens": 2, "ignore_eos": true}), settings)
}

#[test]
fn a_draft_counts_only_where_the_library_draws_it() {
    let (verifier, draft) = (verifier(&smollm2("q8_0")), smollm2("q4_k_m"));
    let options = ["--spec-type", "draft-simple", "--model-draft", draft.to_str().unwrap(), "--spec-draft-n-max", "6"];
    let server = Server::traced(&smollm2("q8_0"), &options);
    let (mut drafted, mut accepted) = (0, 0);
    for settings in [
        json!({"temperature": 0, "max_tokens": 40}),
        json!({"temperature": 1, "seed": 3, "max_tokens": 30, "logprobs": true}),
        json!({"temperature": 0, "stop": ["5"]}),
        json!({"seed": 4, "n": 2, "max_tokens": 11}),
    ] {
        let exchange = server.ask(&verifier, &chat("Count: 1, 2, 3. Go on to 20.", settings));
        server.assert_verifies(
            &verifier,
            &exchange,
            Level::Deep { start: extent_of(&exchange).prompt as u32 - 2, end: 200 },
        );
        (drafted, accepted) =
            (drafted + timing(&exchange, "draft_n"), accepted + timing(&exchange, "draft_n_accepted"));
    }
    assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted}");
}

#[test]
fn a_conversation_shares_its_pages_and_a_lost_trace_is_computed_again() {
    let (verifier, model) = tiny();
    let server = Server::traced(&model, &["--metrics", "--commitllm-ring", "8", "--parallel", "2"]);
    let first = server.ask(&verifier, &tokens(500, 320, json!({})));
    let used = server.metric("commitllm_ring_used_bytes");
    let second = server.ask(&verifier, &tokens(500, 330, json!({})));
    assert!(timing(&second, "cache_n") == 320 && server.metric("commitllm_ring_used_bytes") == used / 11.0 * 12.0);
    server.assert_verifies(&verifier, &second, Level::EVERYTHING);

    // The engine's RAM cache still has the prompt when the ring has gone round.
    [first, second].iter().for_each(|exchange| server.release(exchange));
    (0..4).for_each(|round| server.release(&server.ask(&verifier, &tokens(1000 * (round + 1), 320, json!({})))));
    let again = server.ask(&verifier, &tokens(500, 330, json!({})));
    assert_eq!(timing(&again, "cache_n"), 0);
    server.assert_verifies(&verifier, &again, Level::EVERYTHING);
}

#[test]
fn a_client_that_leaves_frees_its_room_and_spoils_nothing() {
    let (mut verifier, model) = tiny();
    let server = Server::traced(&model, &["--metrics", "--ctx-size", "2048", "--parallel", "2"]);
    let body = tokens(500, 50, json!({"stream": true, "max_tokens": null, "n": 2}));
    let request = verifier.prepare(Route::Completion, body.to_string().as_bytes()).unwrap();
    server.request(path_of(Route::Completion), Some(&request)).1.read_exact(&mut [0; 2000]).unwrap();
    eventually(|| server.metric("commitllm_ring_used_bytes") == 0.0);

    verifier.policy.min_context = 1024;
    let filling = server.ask(&verifier, &tokens(500, 50, json!({"max_tokens": null})));
    assert_eq!(body_of(&filling)["usage"]["total_tokens"], 1024);
    server.assert_verifies(&verifier, &filling, Level::Full);
}

#[test]
fn shifted_or_restored_kv_is_never_inherited() {
    let (mut verifier, model) = tiny();
    let options =
        ["--ctx-size", "256", "--parallel", "1", "--context-shift", "--cache-reuse", "8", "--slot-save-path", "."];
    let server = Server::traced(&model, &options);
    let plain = |body: Value| server.post_json(path_of(Route::Completion), &body).1;
    verifier.policy.min_context = 256;
    let cached = |body: Value| {
        let exchange = server.ask(&verifier, &body);
        server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
        timing(&exchange, "cache_n")
    };
    cached(tokens(500, 100, json!({})));
    let gapped = json!({"prompt": Vec::from_iter((500..520).chain(540..600)), "max_tokens": 2});
    assert!(plain(gapped.clone())["timings"]["cache_n"].as_u64() > Some(70), "the rest was shifted");
    assert_eq!(cached(gapped), 20);

    let shifting = plain(tokens(500, 200, json!({"max_tokens": 100, "n_keep": 50})));
    assert_eq!(shifting["usage"]["completion_tokens"], 100);
    assert_eq!(cached(tokens(500, 200, json!({"max_tokens": 100}))), 0);

    for action in ["save", "restore"] {
        assert_eq!(server.post_json(&format!("/slots/0?action={action}"), &json!({"filename": "slot"})).0, 200);
    }
    assert_eq!(cached(tokens(500, 200, json!({}))), 0);
    for (name, value) in [("n_keep", 5), ("n_discard", 5), ("n_cache_reuse", 8)] {
        let refusal = plain(tokens(500, 9, json!({name: value, "commitllm": {"nonce": "00".repeat(32)}})));
        assert!(refusal["error"]["message"].as_str().unwrap().contains(name), "{refusal}");
    }
}

#[test]
fn a_shift_in_the_first_choices_slot_does_not_move_the_second_choices_cells() {
    let (verifier, model) = tiny();
    let server = Server::traced(&model, &["--parallel", "2", "--kv-unified", "--ctx-size", "8192", "--cache-ram", "0"]);
    // With some seed and some bias for the end token, the first choice ends long before the second.
    let body = |seed: u32| {
        tokens(
            500,
            100,
            json!({"n": 2, "seed": seed, "max_tokens": 600, "ignore_eos": false, "logit_bias": {"2": f64::from(seed % 8) / 2.0}}),
        )
    };
    let lengths = |exchange: &Exchange| {
        Vec::from_iter(receipt_of(exchange).receipt.choices.iter().map(|choice| choice.tokens.len()))
    };
    let seed = (0..100).find(
        |&seed| matches!(lengths(&server.ask(&verifier, &body(seed)))[..], [first, second] if first + 150 < second),
    );
    let exchange = std::thread::scope(|scope| {
        let asked = scope.spawn(|| server.ask(&verifier, &body(seed.unwrap())));
        let slots = || serde_json::from_reader::<_, Value>(server.request("/slots", None).1).unwrap();
        while !asked.is_finished() && !slots().as_array().unwrap().iter().any(|slot| slot["is_processing"] == true) {}
        let gapped = json!({"prompt": Vec::from_iter((500..520).chain(540..600)), "max_tokens": 1, "n_cache_reuse": 8});
        assert_eq!(server.post_json(path_of(Route::Completion), &gapped).0, 200);
        asked.join().unwrap()
    });
    server.assert_verifies(&verifier, &exchange, Level::Deep { start: 100, end: 700 });
}

#[test]
fn adapters_images_and_embeddings_go_on_beside_receipts() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let (verifier, [adapter, projector]) = (verifier(&smollm2("q8_0")), ["adapter", "projector"].map(synthetic));
    let options = [
        "--lora",
        adapter.to_str().unwrap(),
        "--mmproj",
        projector.to_str().unwrap(),
        "--embeddings",
        "--pooling",
        "mean",
    ];
    let server = Server::traced(&smollm2("q8_0"), &options);
    let image = format!(
        "data:image/x-portable-pixmap;base64,{}",
        BASE64_STANDARD.encode([&b"P6 32 32 255\n"[..], &[90; 3072]].concat())
    );
    let content =
        json!([{"type": "text", "text": "Name a river."}, {"type": "image_url", "image_url": {"url": image}}]);
    let (text, pictured) = (
        chat("Name a river.", json!({"max_tokens": 3})),
        json!({"messages": [{"role": "user", "content": content}], "max_tokens": 3}),
    );
    let without_adapter = json!({"lora": [{"id": 0, "scale": 0}]});
    for (path, untraced) in [
        (path_of(Route::Chat), text.clone()),
        (path_of(Route::Chat), merged(pictured.clone(), without_adapter)),
        ("/v1/embeddings", json!({"input": "Name a river."})),
    ] {
        let (status, answer) = server.post_json(path, &untraced);
        assert_eq!(status, 200, "{answer}");
        server.assert_verifies(&verifier, &server.ask(&verifier, &text), Level::EVERYTHING);
    }
    for (body, name) in
        [(merged(text, json!({"lora": [{"id": 0, "scale": 1}]})), "`lora`"), (pictured, "\"image_url\"")]
    {
        let (status, error) =
            server.post_json(path_of(Route::Chat), &merged(body, json!({"commitllm": {"nonce": "00".repeat(32)}})));
        assert!(status == 400 && error["error"]["message"].as_str().unwrap().contains(name), "{error}");
    }
}

#[test]
fn a_sleeping_server_opens_without_waking() {
    let (verifier, model) = tiny();
    let server = Server::traced(&model, &["--sleep-idle-seconds", "1"]);
    let exchange = server.ask(&verifier, &tokens(500, 40, json!({})));
    let is_asleep = || server.get_json("/props").1["is_sleeping"] == true;
    eventually(is_asleep);
    server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
    assert!(is_asleep());
    server.assert_verifies(&verifier, &server.ask(&verifier, &tokens(500, 50, json!({}))), Level::EVERYTHING);
}

#[test]
fn a_router_has_a_ring_for_each_model_and_opens_for_those_that_it_has_unloaded() {
    let (folder, names) = (scratch(), ["tiny-q8_0", "tiny-q4_k_m"]);
    let presets = names.map(|name| format!("[{name}]\nmodel = {}\n", synthetic(name).display())).concat();
    let odd = format!("[odd]\nmodel = {}\nrope-freq-base = 5000\n", synthetic(names[0]).display());
    std::fs::write(folder.path().join("presets.ini"), presets + &odd).unwrap();
    let presets = folder.path().join("presets.ini");
    let options =
        ["--models-preset", presets.to_str().unwrap(), "--models-max", "1", "--metrics", "--commitllm-ring", "8"];
    let (router, verifiers) = (Server::traced("".as_ref(), &options), names.map(|name| verifier(&synthetic(name))));
    let exchanges = [0, 1].map(|index| router.ask(&verifiers[index], &tokens(500, 40, json!({"model": names[index]}))));
    assert_eq!(router.get_json("/v1/commitllm/info?model=tiny-q4_k_m").1["name"], names[1]);

    let plain = tokens(500, 9, json!({"model": "odd"}));
    assert_eq!(router.post_json(path_of(Route::Completion), &plain).0, 200);
    let (status, error) =
        router.post_json(path_of(Route::Completion), &merged(plain, json!({"commitllm": {"nonce": "00".repeat(32)}})));
    assert!(status == 400 && error.to_string().contains("not supported: --rope-freq-base"), "{error}");

    let signers =
        [0, 1].map(|index| router.assert_verifies(&verifiers[index], &exchanges[index], Level::EVERYTHING).signer);
    assert_eq!((&signers[0], router.metric("commitllm_opening_seconds_count")), (&signers[1], 2.0));
    let models = router.get_json("/models").1;
    let loaded = models["data"].as_array().unwrap().iter().filter(|model| model["status"]["value"] != "unloaded");
    assert_eq!(Vec::from_iter(loaded.map(|model| &model["id"])), ["odd"]);

    // An unloaded model's ring keeps its receipts when the model comes back.
    router.assert_verifies(
        &verifiers[0],
        &router.ask(&verifiers[0], &tokens(900, 40, json!({"model": names[0]}))),
        Level::Full,
    );
    router.assert_verifies(&verifiers[0], &exchanges[0], Level::EVERYTHING);
}
