//! Model files: their identity, and what is refused.

use crate::support::*;
use commitllm::Error;
use commitllm::model::Model;
use commitllm::model::gguf::Gguf;
use commitllm::wire::Level;
use serde_json::json;
use std::path::Path;
use std::process::Command;

fn identity(path: &Path) -> [u8; 32] {
    Model::open(path, &quiet).unwrap().description().identity
}

fn find(bytes: &[u8], text: &str) -> usize {
    memchr::memmem::find(bytes, text.as_bytes()).expect(text)
}

fn open_altered(alter: impl FnOnce(&mut Vec<u8>)) -> Result<[u8; 32], Error> {
    let (mut bytes, folder) = (std::fs::read(synthetic("mixed")).unwrap(), scratch());
    alter(&mut bytes);
    std::fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    Model::open(&folder.path().join("model.gguf"), &quiet).map(|model| model.description().identity)
}

fn rename(bytes: &mut [u8], old: &str, new: &str) {
    let at = find(bytes, old);
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
}

#[test]
fn a_split_model_is_the_same_model() {
    let folder = scratch();
    let split = Command::new(built("test-bin/llama-gguf-split"))
        .args(["--split-max-tensors", "25"])
        .arg(synthetic("mixed"))
        .arg(folder.path().join("m"))
        .output();
    assert!(split.unwrap().status.success());
    let part = |number: u32| folder.path().join(format!("m-0000{number}-of-00003.gguf"));
    assert_eq!([identity(&part(1)), identity(&part(3))], [identity(&synthetic("mixed")); 2]);

    let (verifier, server) = (verifier(&synthetic("mixed")), Server::traced(&part(1), &[]));
    server.assert_verifies(&verifier, &server.ask(&verifier, &chat("Hi", json!({"max_tokens": 2}))), Level::Full);

    std::fs::remove_file(part(2)).unwrap();
    assert!(Model::open(&part(1), &quiet).err().unwrap().to_string().contains("m-00002-of-00003.gguf"));
}

#[test]
fn another_alignment_is_the_same_model() {
    let (verifier, server) = (verifier(&seeded("llama-f32")), Server::traced(&seeded("llama-aligned"), &[]));
    server.assert_verifies(&verifier, &server.ask(&verifier, &seeded_prompt(8)), Level::Full);
}

#[test]
fn the_identity_follows_content_and_not_order() {
    let original = identity(&synthetic("mixed"));
    // Moves the first metadata entry behind all the others.
    let reordered = open_altered(|bytes| {
        let gguf = Gguf::open(&synthetic("mixed")).unwrap();
        let size = |(key, value): (&str, &[u8])| 8 + key.len() + value.len();
        let first = gguf.metadata().find(|(key, _)| *key == "general.architecture").map(size).unwrap();
        assert_eq!(find(bytes, "general.architecture"), 32);
        bytes[24..24 + gguf.metadata().map(size).sum::<usize>()].rotate_left(first);
    });
    assert_eq!(reordered.unwrap(), original);

    let weight = open_altered(|bytes| {
        let last = bytes.len() - 1;
        bytes[last] ^= 1;
    });
    assert_ne!(weight.unwrap(), original);
    assert_ne!(open_altered(|bytes| rename(bytes, "[INST]", "[inst]")).unwrap(), original);
}

#[test]
fn what_could_change_the_result_is_refused_by_name() {
    let refused = |alter: &dyn Fn(&mut Vec<u8>), name: &str| match open_altered(alter) {
        Err(Error::Unsupported(feature)) => assert!(feature.contains(name), "{feature}"),
        other => panic!("{name}: {other:?}"),
    };
    refused(&|bytes| rename(bytes, "llama", "mamba"), "\"mamba\"");
    refused(
        &|bytes| rename(bytes, "llama.rope.dimension_count", "llama.attention.clamp_kqv_"),
        "llama.attention.clamp_kqv_",
    );
    refused(&|bytes| rename(bytes, "llama.rope.freq_base", "llama.expert_count__"), "llama.expert_count__");
    refused(&|bytes| rename(bytes, "tokenizer.ggml.add_bos_token", "tokenizer.ggml.dna_auto_tags"), "dna_auto_tags");
    refused(&|bytes| rename(bytes, "rope_freqs.weight", "blk.0.attn_q.lora"), "blk.0.attn_q.lora");
    refused(
        &|bytes| {
            let at = find(bytes, "blk.1.attn_v.weight") + "blk.1.attn_v.weight".len() + 4 + 16;
            bytes[at] = 21;
        },
        "IQ3_S (tensor `blk.1.attn_v.weight`)",
    );
    refused(
        &|bytes| {
            let end = bytes.len();
            bytes[end - 1000..].fill(0xff);
        },
        "not finite",
    );
}

#[test]
fn a_damaged_file_gets_an_error_that_names_the_cause() {
    for (length, cause) in [
        (0, "not a GGUF file"),
        (20, "is the download complete?"),
        (100_000, "is the download complete?"),
        (30_000_000, "ends inside tensor"),
    ] {
        let error = open_altered(|bytes| bytes.truncate(length)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    // Whatever a byte of the header's start becomes, reading it ends without a panic, and never in the same model.
    let (original, mut random) = (identity(&synthetic("mixed")), Random(10));
    for _ in 0..100 {
        let (at, change) = (8 + random.below(700), 1 + random.below(255) as u8);
        assert_ne!(open_altered(|bytes| bytes[at] ^= change).ok(), Some(original), "byte {at}");
    }
}
