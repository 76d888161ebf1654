//! The promise that a receipt makes, and the ring that keeps it.

use crate::support::*;
use commitllm::model::{Matrix, Role};
use commitllm::spec::Route;
use commitllm::verifier::{Code, Verifier};
use commitllm::wire::{Exchange, Level, ReceiptId};
use serde_json::{Value, json};
use std::io::Read;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

/// Its ring has 21 pages of 32 positions.
fn small_ring(options: &[&str]) -> (Verifier, Server) {
    let model = synthetic("tiny-q8_0");
    (
        verifier(&model),
        Server::traced(&model, &[&["--metrics", "--commitllm-ring", "4", "--ctx-size", "4096"], options].concat()),
    )
}

fn body(token: u32, prompt: usize, reply: usize) -> Value {
    json!({"prompt": vec![token; prompt], "max_tokens": reply, "ignore_eos": true})
}

fn prepared(verifier: &Verifier, body: &Value) -> Vec<u8> {
    verifier.prepare(Route::Completion, body.to_string().as_bytes()).unwrap()
}

fn id_of(exchange: &Exchange) -> ReceiptId {
    ReceiptId::from_token(&exchange.ticket().unwrap().0)
}

#[test]
fn a_receipt_is_found_by_its_header_and_the_server_says_what_it_runs() {
    let (verifier, server) = small_ring(&["--commitllm-window", "45"]);
    for stream in [false, true] {
        let request = prepared(&verifier, &merged(body(500, 9, 2), json!({"stream": stream})));
        let mut response = agent().post(server.url.clone() + path_of(Route::Completion)).send(&request).unwrap();
        let id = response.headers()["x-receipt-id"].to_str().unwrap().to_owned();
        let exchange = Exchange {
            route: Route::Completion,
            request,
            response: response.body_mut().read_to_vec().unwrap(),
            received_at: 0,
        };
        let (ticket, found) =
            (json!(exchange.response().unwrap().ticket), server.get_json(&format!("/v1/commitllm/receipts/{id}")).1);
        assert!(
            found["receipt"] == ticket["receipt"] && !found.to_string().contains(ticket["token"].as_str().unwrap())
        );

        let (info, receipt) = (server.get_json("/v1/commitllm/info").1, receipt_of(&exchange).receipt);
        let expected =
            json!([hex::encode(verifier.description().identity), "ggml-cpu", hex::encode(receipt.signer), 45]);
        assert_eq!(json!([info["model"], info["profile"], info["signer"], info["window"]]), expected);
        assert_eq!(found["open_until"], receipt.issued_at + 45);
    }
    assert_eq!(
        ["00".repeat(16), "..".into()].map(|id| server.get_json(&format!("/v1/commitllm/receipts/x{id}")).0),
        [400; 2]
    );
    assert_eq!(server.get_json(&format!("/v1/commitllm/receipts/{}", "00".repeat(16))).0, 404);

    let guarded = small_ring(&["--api-key", "secret"]).1;
    assert_eq!([OPEN, RELEASE].map(|path| guarded.post(path, b"{}").0), [401; 2]);
    assert_eq!(["info", "receipts/0"].map(|path| guarded.get_json(&format!("/v1/commitllm/{path}")).0), [401; 2]);
}

#[test]
fn a_full_ring_answers_503_until_a_client_releases_its_receipt() {
    let (verifier, server) = small_ring(&[]);
    let first = server.ask(&verifier, &body(500, 400, 2));
    for settings in
        [json!({}), json!({"stream": true}), json!({"prompt": [5], "n": 4, "max_tokens": 96, "stream": true})]
    {
        let request = prepared(&verifier, &merged(body(501, 400, 2), settings));
        let response = agent().post(server.url.clone() + path_of(Route::Completion)).send(&request).unwrap();
        let seconds: u32 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!(response.status() == 503 && (90..=120).contains(&seconds));
    }
    assert_eq!(["commitllm_refusals_total", "commitllm_open_receipts"].map(|name| server.metric(name)), [3.0, 1.0]);
    assert_eq!(server.post_json(RELEASE, &json!({"token": "00".repeat(32)})).0, 404);
    server.assert_verifies(&verifier, &first, Level::Full);

    server.release(&first);
    assert_eq!(server.post(OPEN, &verifier.challenge(&first, Level::Routine).unwrap().1).0, 404);
    server.assert_verifies(&verifier, &server.ask(&verifier, &body(501, 400, 2)), Level::Full);
    assert_eq!(
        ["commitllm_commit_lag_seconds_count", "commitllm_opening_seconds_count"].map(|name| server.metric(name)),
        [2.0; 2]
    );
}

#[test]
fn a_reply_waits_for_room_while_the_other_slots_go_on() {
    let (verifier, server) = small_ring(&[]);
    let first = server.ask(&verifier, &body(500, 200, 2));
    let long = std::thread::scope(|scope| {
        let long = scope.spawn(|| server.ask(&verifier, &body(501, 9, 450)));
        eventually(|| server.metric("commitllm_waiting_replies") == 1.0);
        assert_eq!(server.post_json(path_of(Route::Completion), &body(502, 9, 20)).1["usage"]["completion_tokens"], 20);
        server.assert_verifies(&verifier, &first, Level::Full);
        server.release(&first);
        long.join().unwrap()
    });
    assert_eq!(server.assert_verifies(&verifier, &long, Level::EVERYTHING).usage.unwrap().completion_tokens, 450);

    // One that the whole ring cannot hold is told so, and not cut.
    server.release(&long);
    let (status, error) = server.post(path_of(Route::Completion), &prepared(&verifier, &body(503, 9, 900)));
    assert!(status == 503 && String::from_utf8(error).unwrap().contains("have filled the trace ring"));
}

#[test]
fn an_accepted_challenge_is_served_to_its_end() {
    let (verifier, server) = small_ring(&[]);
    let exchange = server.ask(&verifier, &body(500, 400, 100));
    // The opening is far larger than the socket's buffers.
    let (challenge, mut start) = (verifier.challenge(&exchange, Level::EVERYTHING).unwrap().0, [0; 100]);
    let mut opening = server.answer(&exchange, &challenge);
    opening.read_exact(&mut start).unwrap();
    server.release(&exchange);
    let next = || server.post(path_of(Route::Completion), &prepared(&verifier, &body(501, 400, 2))).0;
    assert_eq!(next(), 503);
    assert_honest(&verifier.verify(&exchange, &challenge, start.chain(opening), &quiet).unwrap());
    eventually(|| next() == 200);
}

#[test]
fn receipts_open_after_a_kill_even_with_another_model_and_a_smaller_ring() {
    let (verifier, server) = small_ring(&[]);
    let untruncated = json!({"top_k": 0, "top_p": 1, "min_p": 0, "n": 2});
    let exchanges = [body(500, 100, 9), body(500, 120, 9), merged(body(501, 5, 2), untruncated)]
        .map(|body| server.ask(&verifier, &body));
    let server = server.restart(&synthetic("tiny-q8_0"), &["--commitllm-ring", "4"]);
    let flood = |server: &Server, verifier: &Verifier| {
        for token in 600..640 {
            server.release(&server.ask(verifier, &body(token, 20, 2)));
        }
    };
    flood(&server, &verifier);
    exchanges.iter().for_each(|exchange| _ = server.assert_verifies(&verifier, exchange, Level::EVERYTHING));

    server.release(&exchanges[0]);
    server.release(&exchanges[1]);
    let server = server.restart(&synthetic("tiny-q4_k_m"), &["--commitllm-ring", "2"]);
    flood(&server, &crate::support::verifier(&synthetic("tiny-q4_k_m")));
    server.assert_verifies(&verifier, &exchanges[2], Level::EVERYTHING);
}

#[test]
fn a_directory_of_the_first_release_keeps_its_signing_key() {
    let state = scratch();
    std::fs::copy("tests/samples/v1/signing.key", state.path().join("signing.key")).unwrap();
    std::fs::write(state.path().join("ring"), vec![7; 1 << 20]).unwrap();
    let (model, options) =
        (synthetic("tiny-q8_0"), ["--commitllm", state.path().to_str().unwrap(), "--commitllm-ring", "4"]);
    let (verifier, server) =
        (verifier(&model), Server::start(Command::new(built("bin/llama-server")), &model, &options, false).unwrap());
    let verdict = server.assert_verifies(&verifier, &server.ask(&verifier, &body(500, 9, 2)), Level::Full);
    assert_eq!(verdict.signer, Some(hex::encode(commitllm_fuzz::sample::SIGNING_KEY.verifying_key())));
}

#[test]
fn rings_in_version_1_open() {
    ["tests/samples/v1/ring/.", "tests/samples/v1/compact-ring/."].into_iter().for_each(opens_when_copied);
}

/// The ring is frozen, with a window of decades. The server here never had its model's first path.
fn opens_when_copied(ring: &str) {
    let (state, model) = (scratch(), synthetic("blank-q8_0"));
    output_of(Command::new("cp").args(["-r", ring, "tests/samples/v1/signing.key"]).arg(state.path()));
    let read = |name| std::fs::read(state.path().join(name)).unwrap();
    let exchange = Exchange {
        route: Route::Completion,
        request: read("request"),
        response: read("response"),
        received_at: commitllm::now(),
    };
    let options = ["--commitllm", state.path().to_str().unwrap(), "--commitllm-ring", "1"];
    let (verifier, server) =
        (verifier(&model), Server::start(Command::new(built("bin/llama-server")), &model, &options, false).unwrap());
    (600..610).for_each(|token| server.release(&server.ask(&verifier, &body(token, 9, 2))));
    server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
}

#[test]
fn the_directory_is_private_and_damage_is_named_and_never_signed() {
    let (verifier, server) = small_ring(&[]);
    let (state, exchange) = (server.folder.path().join("state"), server.ask(&verifier, &body(500, 9, 2)));
    let manifest = format!("receipts/open/{}", id_of(&exchange));
    for (name, mode) in [("", 0o700), ("receipts", 0o700), ("ring", 0o600), ("signing.key", 0o600), (&manifest, 0o600)]
    {
        assert_eq!(state.join(name).metadata().unwrap().permissions().mode() & 0o777, mode, "{name}");
    }
    let options = ["--commitllm", state.to_str().unwrap()];
    let second = Server::start(Command::new(built("bin/llama-server")), &synthetic("tiny-q8_0"), &options, false);
    assert!(second.err().unwrap().contains("in use by another process"));

    let layout = verifier.layout_of(&receipt_of(&exchange).receipt).compacted(verifier.description());
    let low_bits = layout.stack_of(Matrix::new(1, Role::Out)).unwrap().record.end as u64 - 1;
    let [kv, digests] = [layout.row_bytes(), layout.position_bytes()].map(|bytes| 32 * bytes as u64);
    for (name, at) in [("ring", 0), ("ring", low_bits), ("ring", kv), ("ring", digests), (&manifest, 100)] {
        let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(state.join(name)).unwrap(), [0]);
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[!byte[0]], at).unwrap();
        let (challenge, body) = verifier.challenge(&exchange, Level::EVERYTHING).unwrap();
        let told = match server.post(OPEN, &body) {
            (500, error) => String::from_utf8(error).unwrap(),
            (_, opening) => {
                let verdict = verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap();
                assert_eq!((verdict.code, verdict.evidence), (Code::NoOpening, false));
                verdict.message
            }
        };
        assert!(told.contains("damaged"), "{name} at {at}: {told}");
        file.write_all_at(&byte, at).unwrap();
    }
    assert!(server.log().contains("damaged") && server.metric("commitllm_failed_openings_total") == 5.0);
    server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
}
