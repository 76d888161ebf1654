//! The `commitllm` command.

use crate::support::*;
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use tempfile::TempDir;

/// The address of a server that closes its one connection unanswered.
fn hanging_up() -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || drop(listener.accept()));
    address
}

struct Shell(TempDir);

impl Shell {
    /// The exit status, and all that was printed.
    fn run(&self, arguments: &[&str]) -> (i32, String) {
        let output = Command::new(built("bin/commitllm")).current_dir(self.0.path()).args(arguments).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn expect(&self, arguments: &[&str], status: i32, text: &str) {
        let (found, printed) = self.run(arguments);
        assert!(found == status && printed.contains(text), "{arguments:?} gave {found}: {printed}");
    }

    #[track_caller]
    fn json(&self, arguments: &[&str], status: i32) -> Value {
        let (found, printed) = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(found, status, "{printed}");
        serde_json::Deserializer::from_str(&printed).into_iter().next().unwrap().unwrap()
    }

    fn with_key() -> Self {
        let shell = Self(scratch());
        shell.expect(&["keygen", smollm2("q8_0").to_str().unwrap(), "-o", "key"], 0, "Wrote key");
        shell
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }
}

#[test]
fn a_key_is_private_and_never_overwritten_unasked() {
    let (shell, model) = (Shell::with_key(), smollm2("q8_0"));
    let (model, first) = (model.to_str().unwrap(), shell.read("key"));
    assert_eq!(shell.0.path().join("key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    shell.expect(&["keygen", model, "-o", "key"], 2, "--force");
    shell.expect(&["keygen", "key", "-o", "key", "--force"], 2, "not a GGUF file");
    shell.expect(
        &["chat", "--url", &hanging_up(), "--key", "key", "--save", "key", "--force", "Hi"],
        2,
        "is not a bundle",
    );
    assert_eq!(shell.read("key"), first);
    shell.expect(&["keygen", model, "-o", "key", "--force"], 0, "Wrote key");
    assert_ne!(shell.read("key"), first);

    shell.expect(
        &["keygen", built("llama.cpp/models/ggml-vocab-gpt-2.gguf").to_str().unwrap(), "-o", "other"],
        3,
        "architecture \"gpt2\"",
    );
    assert_eq!(std::fs::read_dir(shell.0.path()).unwrap().count(), 1);
    assert_eq!(shell.json(&["inspect", "key"], 0)["model"], shell.json(&["inspect", model], 0)["model"]);
}

#[test]
fn each_of_many_keys_audits_and_chat_asks_again_for_an_opening() {
    let (shell, model) = (Shell(scratch()), synthetic("tiny-q8_0"));
    let keygen = ["keygen", model.to_str().unwrap(), "--count", "2", "-o", "keys"];
    shell.expect(&keygen, 0, "Wrote 2 keys");
    shell.expect(&keygen, 2, "--force");
    assert_ne!(shell.read("keys/001.key"), shell.read("keys/002.key"));

    let server = Server::traced(&model, &[]);
    let (link, url, requests) = (Meddler::new(&server.url), server.url.clone(), std::sync::atomic::AtomicUsize::new(0));
    link.set(move |asked| {
        match (requests.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 3, asked.pass_to(&url)) {
            (1, (status, opening)) => (status, opening[..1000].into()),
            (_, whole) => whole,
        }
    });
    for key in ["keys/001.key", "keys/002.key"] {
        shell.expect(
            &["chat", "--url", &link.url, "--key", key, "--max-tokens", "3", "--save", "bundle", "--force", "Hi"],
            0,
            "VERIFIED",
        );
        shell.expect(&["verify", "bundle", "--key", key], 0, "VERIFIED");
    }
    assert_eq!(link.asked("open").len(), 4);
}

#[test]
fn chat_save_verify_inspect() {
    let (shell, server) = (Shell::with_key(), Server::traced(&smollm2("q8_0"), &["--api-key", "secret"]));
    let model = smollm2("q8_0");
    let chat = ["chat", "--key", "key", "--max-tokens", "7", "--temperature", "0", "What is the capital of France?"];
    shell.expect(&[&chat[..], &["--url", &server.url]].concat(), 2, "HTTP 401");
    for (level, url) in [
        ("routine", server.url.clone()),
        ("full", format!("{}/v1", server.url)),
        ("deep", format!("{}/v1/", server.url)),
    ] {
        let live = shell
            .json(&[&chat[..], &["--url", &url, "--api-key", "secret", "--audit", level, "--save", level]].concat(), 0);
        assert_eq!(
            [&live["verdict"], &live["code"], &live["level"], &live["text"]],
            ["verified", "ok", level, "The capital of France is Paris."]
        );
        assert_eq!(shell.json(&["verify", level, "--key", "key"], 0), live);
        assert_eq!(shell.json(&["verify", level, "--model", model.to_str().unwrap()], 0), live);
    }
    drop(server);
    shell.expect(&["verify", "routine", "--key", "key"], 0, "Paris.\n\nVERIFIED by a routine audit");
    shell.expect(&["verify", "routine", "--key", "key", "--signer", &"11".repeat(32)], 1, "REJECTED (signer)");
    shell.expect(&["inspect", "routine"], 0, "receipt.specs.decode.top_k: 40");

    let bytes = shell.read("routine");
    let saved = commitllm::wire::Bundle::decode(&bytes).unwrap().exchange;
    assert_eq!(saved.response().unwrap().ticket.unwrap().token, [0; 32]);
    shell.write("response.json", &saved.response);
    shell.expect(&["inspect", "response.json"], 0, "receipt.prompt_tokens: 37");

    // Damage, or the wrong file, is the user's own trouble and accuses nobody.
    let mut flipped = bytes.clone();
    flipped[bytes.len() / 2] ^= 1;
    for damaged in [&flipped[..], &bytes[..bytes.len() / 2]] {
        shell.write("damaged", damaged);
        shell.expect(&["verify", "damaged", "--key", "key"], 2, "damaged or incomplete");
    }
    shell.expect(&["verify", "key", "--key", "routine"], 2, "expected a bundle, but this is a verifier key");
    shell.expect(&["verify", "routine", "--key", model.to_str().unwrap()], 2, "this is a GGUF model");
    shell.expect(&["verify", "routine", "--model", smollm2("f16").to_str().unwrap()], 2, "is for another");
    shell.expect(&["verify", "missing", "--key", "key"], 2, "missing: No such file");
}

#[test]
fn a_cheat_exits_with_1_and_its_bundle_convinces_a_third_party() {
    let (shell, server) = (Shell::with_key(), Server::cheating(&smollm2("q8_0"), &[]));
    server.cheat(&serde_json::json!([{"weights": smollm2("q4_k_m")}]));
    let live =
        shell.json(&["chat", "--url", &server.url, "--key", "key", "--max-tokens", "4", "--save", "bundle", "Hi"], 1);
    assert!(live["verdict"] == "rejected" && live["code"] == "cell_kv" && live["evidence"] == true, "{live}");
    assert_eq!(shell.json(&["verify", "bundle", "--model", smollm2("q8_0").to_str().unwrap()], 1), live);
}

#[test]
fn a_server_on_a_gpu_needs_its_profile_allowed() {
    let (shell, model) = (Shell(scratch()), synthetic("mixed-quantised"));
    let server = Server::on_gpu(&model, &[], false).unwrap();
    shell.expect(&["keygen", model.to_str().unwrap(), "-o", "key"], 0, "Wrote key");
    let chat = ["chat", "--url", &server.url, "--key", "key", "--max-tokens", "3", "Hi"];
    shell.expect(&chat, 3, "--allow-profile ggml-cuda");
    shell.expect(&[&chat[..], &["--allow-profile", "cuda"]].concat(), 2, "there are ggml-cpu and ggml-cuda");
    shell.expect(&[&chat[..], &["--allow-profile", "ggml-cuda", "--save", "bundle"]].concat(), 0, "VERIFIED");
    shell.expect(&["verify", "bundle", "--key", "key"], 3, "--allow-profile ggml-cuda");
    assert_eq!(
        shell.json(&["verify", "bundle", "--key", "key", "--allow-profile", "ggml-cuda"], 0)["profile"],
        "ggml-cuda"
    );
}

#[test]
fn other_servers() {
    let shell = Shell::with_key();
    let chat =
        |url: &str, status| shell.json(&["chat", "--url", url, "--key", "key", "--max-tokens", "2", "Hi"], status);
    assert_eq!(chat(&Server::traced(&smollm2("q4_k_m"), &[]).url, 1)["code"], "model");

    let plain = Server::start(Command::new(built("bin/llama-server")), &smollm2("q8_0"), &[], false).unwrap();
    assert_eq!(chat(&plain.url, 3)["code"], "no_receipt");
    assert!(chat(&hanging_up(), 2)["error"].as_str().unwrap().contains("cannot reach"));
}
