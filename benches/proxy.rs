//! `make bench`: what the proxy and `commitllm chat` add to a response, against the same steps in the library.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::spec::Route;
use commitllm::verifier::Verifier;
use commitllm::wire::Level;
use serde_json::{Value, json};
use std::path::Path;
use support::*;

fn question(words: usize, stream: bool) -> Value {
    chat(&prose(words, 2), json!({"max_tokens": 8, "ignore_eos": true, "seed": 1, "stream": stream}))
}

/// Gives what the request before has left to do the time to end.
fn after_a_pause<T>(work: impl FnOnce() -> T) -> f64 {
    std::thread::sleep(std::time::Duration::from_millis(2));
    timed(work).0
}

fn report(label: String, pairs: &[[f64; 2]]) {
    let added = spread(pairs.iter().map(|[direct, through]| 1e3 * (through - direct)), " ms");
    println!("{label}: {added} more than {:.1} ms", 1e3 * median(pairs.iter().map(|pair| pair[0])));
}

/// Against the same request, sent directly with a ready nonce.
fn unaudited(folder: &Path, server: &Server, verifier: &Verifier) {
    let (proxy, connections) = (Proxy::start(folder, &server.url, &["--key", "key", "--audit-rate", "0"]), agent());
    for (words, stream) in [(755, false), (755, true), (5000, false)] {
        let tokens = extent_of(&server.ask(verifier, &question(words, stream))).prompt;
        let plain = question(words, stream).to_string().into_bytes();
        let pairs = in_turns(200, |_, side| {
            let (url, body) = match side {
                0 => (&server.url, verifier.prepare(Route::Chat, &plain).unwrap()),
                _ => (&proxy.url, plain.clone()),
            };
            let request = connections.post(format!("{url}{}", path_of(Route::Chat)));
            after_a_pause(|| request.send(&body).unwrap().body_mut().read_to_vec().unwrap())
        });
        report(format!("proxy, {tokens} prompt tokens, {}", if stream { "streamed" } else { "whole" }), &pairs);
    }
    assert_eq!(proxy.count("unaudited"), 600.0);
}

/// Against a request and its routine audit, by a verifier that is ready.
fn audited(folder: &Path, server: &Server, verifier: &Verifier) {
    let proxy = Proxy::start(folder, &server.url, &["--key", "key", "--audit-rate", "1"]);
    for words in [755, 5000] {
        let body = question(words, false);
        let tokens = extent_of(&server.ask(verifier, &body)).prompt;
        let mut command =
            commitllm(&["chat", "--key", "key", "--max-tokens", "8", "--url", &server.url, &prose(words, 2)]);
        command.current_dir(folder);
        let rounds = in_turns::<3>(30, |_, side| match side {
            0 => after_a_pause(|| server.assert_verifies(verifier, &server.ask(verifier, &body), Level::Routine)),
            1 => after_a_pause(|| proxy.post_json(path_of(Route::Chat), &body)),
            _ => after_a_pause(|| output_of(&mut command)),
        });
        for (side, name) in [(1, "proxy"), (2, "chat from its start")] {
            report(
                format!("{name}, {tokens} prompt tokens, audited"),
                &Vec::from_iter(rounds.iter().map(|round| [round[0], round[side]])),
            );
        }
    }
    assert_eq!(proxy.count("verified"), 60.0);
}

/// The model is tiny and its prompt cached, so that the engine's own noise does not drown the difference.
fn main() {
    let (folder, model) = (scratch(), synthetic("tiny-q8_0"));
    let (server, verifier) =
        (Server::traced(&model, &["--threads", "1", "--commitllm-ring", "1024"]), verifier(&model));
    write_key(&model, &folder.path().join("key"));
    unaudited(folder.path(), &server, &verifier);
    audited(folder.path(), &server, &verifier);
}
