//! What the server does around receipts.

use crate::support::*;
use commitllm::spec::Route;
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::{Challenge, Exchange, Level};
use serde_json::{Value, json};
use std::process::Command;

fn cached(exchange: &Exchange) -> u64 {
    body_of(exchange)["timings"]["cache_n"].as_u64().unwrap()
}

#[test]
fn a_request_without_a_nonce_is_served_as_before() {
    let (traced, stock) = (Server::traced(&smollm2("q8_0"), &[]), Server::stock(&smollm2("q8_0"), &[]));
    let common = json!({"max_tokens": 20, "seed": 5, "metadata": {"commitllm": 1}});
    for (path, body) in [
        ("/v1/chat/completions", chat("What is \"commitllm\"?", json!({"logprobs": true, "commitllm": null}))),
        ("/v1/chat/completions", chat("Tell a story.", json!({"n": 2, "mirostat": 2}))),
        ("/v1/completions", json!({"prompt": prose(600, 1), "grammar": "root ::= [a-z ]+"})),
    ] {
        let [with, without] =
            [&traced, &stock].map(|server| server.post_json(path, &merged(body.clone(), common.clone())).1);
        assert!(with["commitllm"].is_null() && with["choices"].is_array());
        assert_eq!([&with["choices"], &with["usage"]], [&without["choices"], &without["usage"]]);
    }
    let plain = Server::start(Command::new(built("bin/llama-server")), &smollm2("q8_0"), &[], false).unwrap();
    assert_eq!(plain.post(OPEN, b"{}").0, 501);
}

#[test]
fn a_bare_nonce_is_enough_and_the_receipt_is_in_the_last_chunk() {
    let (verifier, server) =
        (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &["--temp", "0.1", "--top-k", "3"]));
    let body = chat(
        "Say hello.",
        json!({"commitllm": {"nonce": "aB".repeat(32)}, "stream": true, "tools": null, "n": 1, "user": "x"}),
    );
    let exchange = server.send(Route::Chat, format!("\u{feff}{body:#}\r\n").into());
    let events: Vec<_> =
        str::from_utf8(&exchange.response).unwrap().lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    let [.., before, last, "[DONE]"] = events[..] else { panic!("{events:?}") };
    assert!(
        !before.contains("commitllm")
            && serde_json::from_str::<Value>(last).unwrap()["commitllm"]["receipt"].is_string()
    );
    server.assert_verifies(&verifier, &exchange, Level::Routine);
}

#[test]
fn a_bad_or_unsupported_request_is_refused_by_name() {
    let server = Server::traced(&smollm2("q8_0"), &["--ctx-size", "512"]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (settings, cause) in [
        (json!({"commitllm": {"nonce": "abc"}}), "64 hex digits"),
        (json!({"commitllm": {}}), "`nonce` is missing"),
        (json!({"commitllm": true}), "`commitllm` must be an object"),
        (json!({"temperature": "hot"}), "`temperature`"),
        (json!({"top_p": 7}), "`top_p` is 7"),
        (json!({"max_tokens": 0}), "`max_tokens` is 0"),
        (json!({"logit_bias": {"99999": 1}}), "`logit_bias` is 99999"),
        (json!({"messages": []}), "`messages`"),
        (json!({"messages": [{"role": "user", "content": prose(600, 1)}]}), "the server's context holds 512"),
        (json!({"tools": tools(false)}), "not supported: `tools` with this chat template"),
        (json!({"tool_choice": "required"}), "`tool_choice` needs `tools`"),
        (
            json!({"ignore_eos": true, "response_format": {"type": "json_object"}}),
            "`ignore_eos` together with a grammar",
        ),
        (json!({"messages": [{"role": "user", "content": "a".repeat(1 << 21)}]}), "more than the model's context"),
        (json!({"json_schema": {"const": "a".repeat(1 << 18)}}), "schemas have more than"),
        (json!({"mirostat": 2}), "not supported: the request field `mirostat`"),
        (json!({"dry_multiplier": 0.8}), "`dry_multiplier`"),
        (json!({"xtc_probability": 0.5}), "`xtc_probability`"),
        (json!({"grammar": "root ::= \"a\"", "stream": true}), "`grammar`"),
        (json!({"messages": image}), "\"image_url\""),
    ] {
        let (status, body) = server.post_json(
            path_of(Route::Chat),
            &merged(chat("Hi", json!({"commitllm": {"nonce": "00".repeat(32)}})), settings),
        );
        assert!(status == 400 && body["error"]["message"].as_str().unwrap().contains(cause), "{status} {body}");
    }
}

#[test]
fn the_other_routes_that_generate_refuse_a_nonce() {
    let server = Server::traced(&smollm2("q8_0"), &[]);
    let body =
        chat("Hi", json!({"prompt": "Hi", "input": "Hi", "max_tokens": 2, "commitllm": {"nonce": "00".repeat(32)}}));
    for path in ["/completion", "/completions", "/v1/responses", "/responses", "/v1/messages", "/infill"] {
        let (status, error) = server.post_json(path, &body);
        assert!(
            status == 400 && error.to_string().contains(&format!("receipts on the route {path}")),
            "{path}: {error}"
        );
    }
}

#[test]
fn the_same_prompt_many_times_at_once_and_with_a_draft_model() {
    let (verifier, draft) = (verifier(&smollm2("q8_0")), smollm2("q4_k_m"));
    let server = Server::traced(
        &smollm2("q8_0"),
        &[
            "--parallel",
            "8",
            "--ctx-size",
            "4096",
            "--spec-type",
            "draft-simple",
            "--model-draft",
            draft.to_str().unwrap(),
        ],
    );
    let body = chat(&prose(120, 8), json!({"temperature": 0, "max_tokens": 12}));
    for _ in 0..3 {
        let exchanges = std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(server.post_json(path_of(Route::Chat), &body).1["timings"]["draft_n"].as_u64() > Some(0))
            });
            [(); 8].map(|()| scope.spawn(|| server.ask(&verifier, &body))).map(|thread| thread.join().unwrap())
        });
        exchanges.iter().for_each(|exchange| _ = server.assert_verifies(&verifier, exchange, Level::Full));
    }
}

#[test]
fn an_option_that_changes_the_computation_stops_the_server() {
    for (options, cause) in [
        (&["--cache-type-k", "q5_1"][..], "a KV cache of type \"q5_1\""),
        (&["--rope-freq-base", "5000"], "--rope-freq-base"),
        (&["--rope-scale", "2"], "--rope-scale"),
        (&["--commitllm-window", "1"], "less than 30 seconds"),
        (&["--commitllm-ring", "1"], "the ring needs at least"),
        (&["--commitllm-ring", "2000000000"], "cannot allocate"),
    ] {
        let log =
            Server::start(Command::new(built("bin/llama-server")), &smollm2("q8_0"), options, true).err().expect(cause);
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
fn a_server_whose_model_is_overridden_refuses_each_receipt() {
    let server =
        Server::traced(&smollm2("q8_0"), &["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.001"]);
    let (status, error) =
        server.post_json(path_of(Route::Chat), &chat("Hi", json!({"commitllm": {"nonce": "00".repeat(32)}})));
    assert!(status == 400 && error["error"]["message"] == "not supported: --override-kv", "{error}");
    assert_eq!(server.post_json(path_of(Route::Chat), &chat("Hi", json!({"max_tokens": 2}))).0, 200);
}

#[test]
fn a_template_that_no_client_could_pin_gives_way_to_the_models() {
    let (verifier, server) =
        (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &["--no-jinja", "--chat-template", "llama3"]));
    assert!(server.log().contains("get the model's own chat template"));
    server.assert_verifies(&verifier, &server.ask(&verifier, &chat("Hi", json!({"max_tokens": 2}))), Level::Routine);
}

#[test]
fn requests_that_share_batches_all_verify() {
    let (verifier, server) =
        (verifier(&smollm2("q4_k_m")), Server::traced(&smollm2("q4_k_m"), &["--ubatch-size", "50"]));
    let exchanges = std::thread::scope(|scope| {
        let (server, verifier) = (&server, &verifier);
        let body = |index: u64| {
            chat(&prose(10 + 9 * (index as usize % 3), index % 3), json!({"max_tokens": 6 + index, "ignore_eos": true}))
        };
        scope.spawn(move || assert_eq!(server.post_json(path_of(Route::Chat), &body(9)).0, 200));
        let asked: Vec<_> = (0..6).map(|index| scope.spawn(move || server.ask(verifier, &body(index)))).collect();
        asked.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    for exchange in exchanges {
        server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
    }
}

#[test]
fn only_a_prefix_with_a_trace_is_reused() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    let body = |seed| json!({"prompt": prose(60, seed), "max_tokens": 2});
    let ask = |body: &Value| {
        let exchange = server.ask(&verifier, body);
        server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
        cached(&exchange)
    };
    assert_eq!(server.post_json(path_of(Route::Completion), &body(1)).0, 200);
    assert_eq!(ask(&body(1)), 0);
    assert!(ask(&body(1)) >= 60);

    // By now the first prompt has left its slot for the server's RAM cache.
    assert!(ask(&body(2)) < 10);
    assert!(ask(&body(1)) >= 60);
    assert_eq!(ask(&merged(body(1), json!({"cache_prompt": false}))), 0);

    // The same tokens, but K and V from an untraced run.
    assert_eq!(server.post_json(path_of(Route::Completion), &merged(body(1), json!({"cache_prompt": false}))).0, 200);
    assert_eq!(ask(&body(1)), 0);
}

#[test]
fn a_reply_that_the_servers_context_ends_verifies_only_where_the_client_allows_it() {
    let (mut verifier, server) =
        (verifier(&synthetic("mixed")), Server::traced(&synthetic("mixed"), &["--ctx-size", "256"]));
    let exchange = server.ask(&verifier, &json!({"prompt": vec![500; 240], "ignore_eos": true}));
    assert_eq!(body_of(&exchange)["usage"]["total_tokens"], 256);
    let verdict = verifier.check(&exchange).unwrap();
    assert_eq!((verdict.verdict, verdict.code), (Outcome::Unsupported, Code::Context));
    verifier.policy.min_context = 256;
    server.assert_verifies(&verifier, &exchange, Level::Full);
}

#[test]
fn a_full_ring_turns_requests_away_until_a_window_ends() {
    let (verifier, server) = (
        verifier(&smollm2("q8_0")),
        Server::traced(&smollm2("q8_0"), &["--commitllm-ring", "12", "--commitllm-window", "30"]),
    );
    let body = |token: u32| json!({"prompt": vec![token; 150], "max_tokens": 2});
    let first = server.ask(&verifier, &body(500));
    let (status, error) = server.post(
        path_of(Route::Completion),
        &verifier.prepare(Route::Completion, body(501).to_string().as_bytes()).unwrap(),
    );
    assert!(status == 503 && String::from_utf8(error).unwrap().contains("ring is full"));
    assert_eq!(server.post_json(path_of(Route::Completion), &body(501)).0, 200);
    server.assert_verifies(&verifier, &first, Level::Full);
    let (_, late) = verifier.challenge(&first, Level::Routine).unwrap();

    // This prompt fits the one page that is left, so its reply has to wait for the first request's window to end.
    let untruncated =
        json!({"prompt": "Once", "max_tokens": 12, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": true});
    server.assert_verifies(&verifier, &server.ask(&verifier, &untruncated), Level::EVERYTHING);
    assert_eq!(server.post(OPEN, &late).0, 404);
    assert!(verifier.challenge(&first, Level::Routine).unwrap_err().to_string().contains("window has passed"));
}

#[test]
fn an_opening_takes_the_token_and_stays_within_the_budget() {
    let (verifier, server) =
        (verifier(&synthetic("mixed")), Server::traced(&synthetic("mixed"), &["--commitllm-deep", "10"]));
    let exchange = server.ask(&verifier, &json!({"prompt": vec![500; 60], "max_tokens": 2}));
    let error = verifier.challenge(&exchange, Level::EVERYTHING).unwrap_err();
    assert!(error.to_string().contains("opens at most 50"), "{error}");

    let level = Level::Deep { start: 0, end: 40 };
    let (challenge, body) = verifier.challenge(&exchange, level).unwrap();
    assert_eq!(server.post(OPEN, &Challenge::to_body(&challenge, [0; 32])).0, 404);
    let (status, opening) = server.post(OPEN, &body);
    assert!(status == 200 && server.post(OPEN, &body) == (200, opening));
    assert_eq!(server.post(OPEN, &verifier.challenge(&exchange, level).unwrap().1).0, 400);
}
