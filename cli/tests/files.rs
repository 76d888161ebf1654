//! What the command makes of files that are wrong, damaged or hostile. No engine is needed.

use base64::prelude::{BASE64_STANDARD, Engine};
use commitllm::verifier::Key;
use commitllm::wire::{BundleWriter, Exchange};
use commitllm_fuzz::model::{self, File};
use commitllm_fuzz::quiet;
use commitllm_fuzz::sample::{BUNDLE, HONEST, KEY, RECEIPT};
use serde_json::json;
use std::process::Command;

/// Runs the command beside `key`, `bundle` and a `file`, and returns its exit status and all that it printed.
fn run(arguments: &str, file: &[u8]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in [("key", KEY), ("bundle", BUNDLE), ("file", file)] {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_commitllm"));
    let output = command.current_dir(&folder).args(arguments.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn bundle(exchange: &Exchange) -> Vec<u8> {
    BundleWriter::new(Vec::new(), &HONEST.model, exchange, None).unwrap().finish().unwrap()
}

#[test]
fn a_wrong_file_is_a_local_error_that_names_the_cause() {
    let gguf = File::scored().bytes();
    let other_key = Key::from_seed(&model::open(&gguf).unwrap(), [1; 32], &quiet).encode();
    assert_eq!(run("verify bundle --key file", KEY).0, 0);
    for (arguments, file, cause) in [
        ("verify bundle --key file", &other_key[..], "this key is for another"),
        ("verify bundle --key file", &KEY[..KEY.len() / 2], "file: the verifier key is damaged or incomplete"),
        ("verify bundle --key file", b"", "this is empty"),
        ("verify bundle --key bundle", b"", "expected a verifier key, but this is a bundle"),
        ("verify bundle --key /dev/zero", b"", "a pipe or a device"),
        ("verify bundle --key .", b"", "a folder"),
        ("verify file --key key", &BUNDLE[..BUNDLE.len() - 1], "file: the bundle is damaged or incomplete"),
        ("verify file --key key", &HONEST.exchange.response, "expected a bundle, but this is JSON"),
        ("verify bundle --key key --chat-template /dev/zero", b"", "more than 16777216 bytes"),
        ("verify bundle --key key --chat-template file", b"\xff\xfe{\0{\0", "not UTF-8"),
        ("keygen file -o new", &gguf[..gguf.len() - 1], "is the download complete?"),
        ("inspect file", &HONEST.exchange.response[..500], "the response is malformed: EOF"),
        ("inspect file", b"{}", "the response has no receipt"),
        ("inspect file", b"\n", "the file is empty"),
        ("inspect file", b"text", "this is not a GGUF model, a key"),
        ("keygen file -o new", b"<html>", "it is a web page"),
    ] {
        let (status, printed) = run(arguments, file);
        assert!(status == 2 && printed.contains(cause), "{arguments} gave {status}: {printed}");
    }
}

#[test]
fn no_text_from_a_file_steers_the_terminal() {
    let text = "\x1b]0;title\x07\u{9b}2J\r\x7f\u{202e}";
    let choice = json!({"index": 0, "finish_reason": "stop", "message": {"content": text}});
    let response = json!({"choices": [choice], "error": {"message": text}}).to_string().into();
    let reply = bundle(&Exchange { response, ..HONEST.exchange.clone() });
    let request = bundle(&Exchange { request: json!({text: text}).to_string().into(), ..HONEST.exchange.clone() });
    let named = File::scored().with("general.name", model::text(text)).bytes();
    let foreign = File::scored().with("general.architecture", model::text(text)).bytes();
    for (arguments, file) in [
        ("verify file --key key", reply),
        ("inspect file", request),
        ("inspect file", named),
        ("inspect file", foreign),
    ] {
        for option in ["", " --json"] {
            let (_, printed) = run(&format!("{arguments}{option}"), &file);
            let steers = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
            assert!(printed.contains("0;title") && !printed.contains(steers), "{printed:?}");
        }
    }
}

#[test]
fn a_receipt_is_found_however_it_was_saved() {
    let response = str::from_utf8(&HONEST.exchange.response).unwrap();
    let (bare, base64) = (run("inspect file", &RECEIPT), BASE64_STANDARD.encode(&*RECEIPT));
    assert_eq!(bare.0, 0);
    for saved in [response.into(), format!("\u{feff}{response}\r\n"), format!("{base64}\n")] {
        assert_eq!(run("inspect file", saved.as_bytes()), bare);
    }
}

#[test]
fn an_outline_does_not_repeat_a_long_name() {
    let request = json!({"a".repeat(10_000): vec![json!({}); 1000]}).to_string().into();
    let (status, printed) = run("inspect file", &bundle(&Exchange { request, ..HONEST.exchange.clone() }));
    assert!(status == 0 && (10_000..20_000).contains(&printed.len()), "{status}, {} bytes", printed.len());
}
