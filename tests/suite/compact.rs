//! A compact ring, which has only the low bits of the attention outputs' codes, opens as a whole one does.

use crate::support::*;
use commitllm::model::{Matrix, Role};
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::Level;
use serde_json::json;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What the server logs that it keeps for a token.
fn token_bytes(server: &Server) -> usize {
    server.log().split_once(" tokens at ").unwrap().1.split_once(' ').unwrap().0.parse().unwrap()
}

#[test]
fn it_is_the_default_where_attention_is_exact() {
    let path = seeded("qwen3-q4_k_m");
    let shape = weights(&path).description().shape;
    let saved = |options: &[&str]| {
        let [default, whole] =
            [&[][..], &["--commitllm-whole"]].map(|own| Server::traced(&path, &[options, own].concat()));
        token_bytes(&whole) - token_bytes(&default)
    };
    assert_eq!(saved(&[]), shape.layers * shape.heads * shape.head_size / 8 * 7);
    assert_eq!(saved(&["--cache-type-k", "q8_0"]), 0);
}

#[test]
fn receipts_of_either_kind_open_after_a_restart_with_the_other() {
    let (path, whole) = (synthetic("mixed"), ["--commitllm-whole"]);
    let (verifier, mut server) = (verifier(&path), Server::traced(&path, &whole));
    let mut exchanges = Vec::new();
    for options in [&[][..], &whole] {
        exchanges.push(server.ask(&verifier, &seeded_prompt(40)));
        server = server.restart(&path, options);
        exchanges.iter().for_each(|exchange| _ = server.assert_verifies(&verifier, exchange, Level::EVERYTHING));
    }
}

/// A copy of the tiny model, with the bytes from some place on changed.
fn altered(folder: &Path, place: &[u8], change: impl FnOnce(&mut [u8])) -> PathBuf {
    let (mut bytes, path) = (std::fs::read(synthetic("tiny-q8_0")).unwrap(), folder.join("altered.gguf"));
    let at = memchr::memmem::find(&bytes, place).unwrap();
    change(&mut bytes[at..]);
    std::fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn codes_under_a_scale_that_underflowed_are_found() {
    let (folder, model) = (scratch(), weights(&synthetic("tiny-q8_0")));
    let values = model.weights(Matrix::new(1, Role::V)).bytes;
    // One head's V is a few of the smallest `f16`, and the other's is zero.
    let path = altered(folder.path(), values, |bytes| {
        bytes[..values.len()].fill(0);
        for (index, block) in bytes[..values.len() / 2].chunks_mut(34).enumerate() {
            (block[0], block[2 + index % 31]) = (1, 1);
        }
    });
    let (verifier, server) = (verifier(&path), Server::traced(&path, &["--ctx-size", "512"]));
    server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(200)), Level::EVERYTHING);
}

#[test]
fn codes_are_found_up_to_the_longest_context_that_it_is_used_for() {
    let (folder, key) = (scratch(), b"llama.context_length");
    let path =
        altered(folder.path(), key, |bytes| bytes[key.len() + 4..][..4].copy_from_slice(&65_536_u32.to_le_bytes()));
    let start = |context| Server::traced(&path, &["--ctx-size", context, "--parallel", "1", "--commitllm-ring", "512"]);
    let (verifier, server) = (verifier(&path), start("32768"));
    assert!(token_bytes(&server) < token_bytes(&start("33024")));
    for kind in ["repeated", "random"] {
        let length = sized(4000, 32_760);
        let prompt = text_tokens(verifier.language(), kind, length as usize, 1);
        let exchange = server.ask(&verifier, &json!({"prompt": prompt, "max_tokens": 4, "ignore_eos": true}));
        server.assert_verifies(&verifier, &exchange, Level::Deep { start: length - 64, end: u32::MAX });
    }
}

#[test]
fn an_engine_that_cheats_gets_no_opening() {
    let (path, mut command) = (smollm2("q8_0"), Command::new(built("test-bin/cheating-server")));
    command.env("CHEATS", "cheats.json");
    let (verifier, server) = (verifier(&path), Server::start(command, &path, &["--parallel", "1"], true).unwrap());
    for cheat in [json!({"weights": smollm2("q4_k_m")}), json!({"scale": "kqv_out-3", "by": "-1.5"})] {
        let exchange = server.ask_cheating(&verifier, &chat("Hello.", json!({"max_tokens": 4})), &json!([cheat]));
        let verdict = server.audit(&verifier, &exchange, Level::Routine);
        assert_eq!((verdict.verdict, verdict.code), (Outcome::Rejected, Code::NoOpening), "{cheat}");
        assert!(verdict.message.contains("did not compute this model"), "{}", verdict.message);
    }
}
