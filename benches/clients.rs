//! `make bench`: what the bindings add to an audit, and the proxy to a response.

#[path = "../tests/support/mod.rs"]
mod support;

use commitllm::spec::Route;
use commitllm::verifier::{Key, Outcome, Verifier};
use commitllm::wire::{Challenge, Exchange, Level};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use support::*;

/// A program of `benches/callers`, as something that verifies once and gives its time.
fn caller(mut command: Command, vector: &Path) -> impl FnMut() -> f64 {
    #[allow(clippy::zombie_processes, reason = "it ends with its input, and this program soon after")]
    let mut child = command.arg(vector).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    move || {
        writeln!(child.stdin.as_mut().unwrap()).unwrap();
        lines.next().unwrap().unwrap().strip_prefix("verified ").unwrap().parse().unwrap()
    }
}

/// The same in Rust. It is a process of its own too, since a heap that has been used takes fewer page faults.
fn call(vector: &Path) {
    let read = |name| std::fs::read(vector.join(name)).unwrap();
    let received_at = String::from_utf8(read("received_at")).unwrap().parse().unwrap();
    let verifier = Verifier::from_key(Key::decode(&read("key")).unwrap()).unwrap();
    let exchange = Exchange { route: Route::Chat, request: read("request"), response: read("response"), received_at };
    let (challenge, opening) = (Challenge::from_body(&read("challenge")).unwrap().0, read("opening"));
    for _ in std::io::stdin().lines() {
        let (time, verdict) = timed(|| verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap());
        assert_eq!(verdict.verdict, Outcome::Verified);
        println!("verified {time}");
    }
}

fn build_callers(folder: &Path) {
    let bindings = std::path::absolute("ffi-bindings").unwrap();
    std::fs::create_dir(folder.join("Sources")).unwrap();
    std::fs::copy("benches/callers/main.go", folder.join("main.go")).unwrap();
    std::fs::copy("benches/callers/main.swift", folder.join("Sources/main.swift")).unwrap();
    let module =
        format!("module caller\ngo 1.24\nrequire commitllm v0.1.0\nreplace commitllm => {:?}\n", bindings.join("go"));
    std::fs::write(folder.join("go.mod"), module).unwrap();
    let manifest = examples("clients", "swift")[0].replace("../libcommitllm/ffi-bindings", bindings.to_str().unwrap());
    std::fs::write(folder.join("Package.swift"), manifest).unwrap();
    output_of(go(&["build"]).current_dir(folder));
    output_of(swift(&["build", "-c", "release"]).current_dir(folder));
}

fn bindings(folder: &Path) {
    let model = smollm2("q8_0");
    let (key, server) = (Key::generate(&weights(&model), &quiet).unwrap().encode(), Server::traced(&model, &[]));
    let verifier = Verifier::from_key(Key::decode(&key).unwrap()).unwrap();
    for words in [1, 640] {
        let exchange = server.ask(&verifier, &chat(&prose(words, 1), json!({"max_tokens": 32, "ignore_eos": true})));
        let (challenge, opening) = server.open(&verifier, &exchange, Level::Routine);
        let vector = write_vector(&folder.join("vector"), &key, &exchange, &challenge, &opening);
        let mut in_swift = swift(&["run", "-c", "release", "--skip-build", "app"]);
        in_swift.current_dir(folder);
        let mut in_rust = Command::new(std::env::current_exe().unwrap());
        in_rust.arg("caller");
        let mut callers =
            [in_rust, Command::new(folder.join("caller")), in_swift].map(|command| caller(command, &vector));
        // Each is timed on its third call in a row, with its own data in the caches.
        let times = Vec::from_iter((0..100).map(|_| callers.each_mut().map(|caller| [(); 3].map(|()| caller())[2])));
        let base = 1e3 * median(times.iter().map(|round| round[0]));
        println!("routine audit of SmolLM2 at {} positions: Rust {base:.2} ms", extent_of(&exchange).positions());
        for (index, name) in [(1, "Go"), (2, "Swift")] {
            let [low, middle, high] = quartiles(times.iter().map(|round| 100.0 * (round[index] / round[0] - 1.0)));
            println!("  {name:<6}{middle:+.1}% (quartiles {low:+.1}% to {high:+.1}%)");
        }
    }
}

/// The model is tiny and its prompt cached, so that the engine's own noise does not drown the difference.
fn proxy(folder: &Path) {
    let model = synthetic("tiny-q8_0");
    let (server, verifier) =
        (Server::traced(&model, &["--threads", "1", "--commitllm-ring", "1024"]), verifier(&model));
    write_key(&model, &folder.join("key"));
    let (proxy, connections) = (Proxy::start(folder, &server.url, &["--key", "key", "--audit-rate", "0"]), agent());
    for (words, stream) in [(755, false), (755, true), (5000, false)] {
        let body = chat(&prose(words, 2), json!({"max_tokens": 8, "ignore_eos": true, "seed": 1, "stream": stream}));
        let post = |url: &str, body: &[u8]| {
            let time = timed(|| {
                connections
                    .post(format!("{url}{}", path_of(Route::Chat)))
                    .send(body)
                    .unwrap()
                    .body_mut()
                    .read_to_vec()
                    .unwrap()
            })
            .0;
            std::thread::sleep(std::time::Duration::from_millis(2));
            time
        };
        let (tokens, body) = (extent_of(&server.ask(&verifier, &body)).prompt, body.to_string().into_bytes());
        let pairs = Vec::from_iter(
            (0..300)
                .map(|_| [post(&server.url, &verifier.prepare(Route::Chat, &body).unwrap()), post(&proxy.url, &body)]),
        );
        let [low, middle, high] = quartiles(pairs.iter().map(|[direct, through]| 1e3 * (through - direct)));
        let (direct, kind) =
            (1e3 * median(pairs.iter().map(|pair| pair[0])), if stream { "streamed" } else { "whole" });
        println!(
            "proxy, {tokens} prompt tokens, {kind}: {middle:+.2} ms (quartiles {low:+.2} to {high:+.2}) on {direct:.1} ms"
        );
    }
    assert_eq!(proxy.count("unaudited"), 900.0);
}

fn main() {
    if let [_, mode, vector] = &Vec::from_iter(std::env::args())[..]
        && mode == "caller"
    {
        return call(vector.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    build_callers(folder.path());
    bindings(folder.path());
    proxy(folder.path());
}
