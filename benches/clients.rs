//! `make bench`: what C, Go and Swift add to each step of an audit.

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

const STEPS: [&str; 4] = ["load", "prepare", "check", "verify"];

/// A program of `benches/callers`, as something that takes one of the [`STEPS`] and gives its time.
fn caller(mut command: Command, vector: &Path) -> impl FnMut(&str) -> f64 {
    #[allow(clippy::zombie_processes, reason = "it ends with its input, and this program soon after")]
    let mut child = command.arg(vector).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    move |step| {
        writeln!(child.stdin.as_mut().unwrap(), "{step}").unwrap();
        lines.next().unwrap().unwrap().parse().unwrap()
    }
}

/// The same in Rust. It is a process of its own too, since a heap that has been used takes fewer page faults.
fn call(vector: &Path) {
    let read = |name| std::fs::read(vector.join(name)).unwrap();
    let received_at = String::from_utf8(read("received_at")).unwrap().parse().unwrap();
    let (key, body) = (read("key"), read("body"));
    let load = || Verifier::from_key(Key::decode(&key).unwrap()).unwrap();
    let verifier = load();
    let exchange = Exchange { route: Route::Chat, request: read("request"), response: read("response"), received_at };
    let (challenge, opening) = (Challenge::from_body(&read("challenge")).unwrap().0, read("opening"));
    for step in std::io::stdin().lines() {
        let (time, ()) = timed(|| match step.unwrap().as_str() {
            "load" => drop(load()),
            "prepare" => drop(verifier.prepare(Route::Chat, &body).unwrap()),
            "check" => assert_eq!(verifier.check(&exchange).unwrap().verdict, Outcome::Unaudited),
            _ => {
                let verdict = verifier.verify(&exchange, &challenge, &opening[..], &quiet).unwrap();
                assert_eq!(verdict.verdict, Outcome::Verified);
            }
        });
        println!("{time}");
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
    compile("benches/callers/main.c".as_ref(), &folder.join("c-caller"), &[&built("prefix/lib/libcommitllm.a")]);
    output_of(go(&["build"]).current_dir(folder));
    output_of(swift(&["build", "-c", "release"]).current_dir(folder));
}

fn bindings(folder: &Path) {
    let model = smollm2("q8_0");
    let (key, server) = (Key::generate(&weights(&model), &quiet).unwrap().encode(), Server::traced(&model, &[]));
    let verifier = Verifier::from_key(Key::decode(&key).unwrap()).unwrap();
    for words in [1, 640] {
        let body = chat(&prose(words, 1), json!({"max_tokens": 32, "ignore_eos": true}));
        let exchange = server.ask(&verifier, &body);
        let (challenge, opening) = server.open(&verifier, &exchange, Level::Routine);
        let vector = write_vector(&folder.join("vector"), &key, &exchange, &challenge, &opening);
        std::fs::write(vector.join("body"), body.to_string()).unwrap();
        let mut in_swift = swift(&["run", "-c", "release", "--skip-build", "app"]);
        in_swift.current_dir(folder);
        let mut in_rust = Command::new(std::env::current_exe().unwrap());
        in_rust.arg("caller");
        let [in_c, in_go] = ["c-caller", "caller"].map(|program| Command::new(folder.join(program)));
        let mut callers = [in_rust, in_c, in_go, in_swift].map(|command| caller(command, &vector));
        println!("SmolLM2 Q8_0 at {} positions", extent_of(&exchange).positions());
        for step in STEPS {
            // Each is timed on its third call in a row, with its own data in the caches.
            let times = in_turns::<4>(if step == "load" { 20 } else { 100 }, |_, side| {
                [(); 3].map(|()| callers[side](step))[2]
            });
            let (base, [c, go, swift]) =
                (1e3 * median(times.iter().map(|round| round[0])), [1, 2, 3].map(|side| extra(&times, side)));
            println!("  {step:<8}Rust {base:.3} ms; C {c}; Go {go}; Swift {swift}");
        }
    }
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
}
