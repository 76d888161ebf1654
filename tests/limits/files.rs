//! Models, keys and bundles.

use crate::caps::Caps;
use commitllm::model::{Description, Model};
use commitllm::verifier::Key;
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Bundle, Exchange};
use commitllm_fuzz::model::{File, array, count, float, open, text};
use commitllm_fuzz::quiet;
use commitllm_fuzz::sample::{HONEST, MODEL};

/// An array of zeros, or of empty strings, with the size of one element.
fn zeros(tag: u32, size: usize, count: usize) -> Vec<u8> {
    [&9_u32.to_le_bytes()[..], &tag.to_le_bytes(), &(count as u64).to_le_bytes(), &vec![0; size * count]].concat()
}

fn with_many(count: usize, value: &[u8]) -> File {
    let mut file = File::scored();
    file.metadata.extend((0..count).map(|index| (format!("general.{index}"), value.into())));
    file
}

#[test]
fn a_header_past_a_limit_is_refused() {
    let (caps, one) = (Caps::mebibytes(64), |key, value| File::scored().with(key, value));
    for (file, cause) in [
        (with_many(17, &zeros(0, 1, 1 << 22)), "the header has more than 67108864 bytes"),
        (with_many(3, &zeros(8, 8, 1 << 22)), "the header has more than 67108864 bytes"),
        (with_many(1, &zeros(0, 1, (1 << 22) + 1)), "an array of 4194305 values"),
        (with_many(1, &array([zeros(0, 1, 1)])), "an array of arrays"),
        (with_many(1 << 16, &count(0)), "65536"),
        (one("tokenizer.chat_template", text(&"a".repeat((1 << 20) + 1))), "has 1048577 bytes"),
        (one("tokenizer.ggml.tokens", zeros(8, 8, (1 << 20) + 1)), "vocabulary size is 1048577"),
        (one("llama.block_count", count(u32::MAX)), "layer count is 4294967295"),
        (one("llama.feed_forward_length", count(65_537)), "FFN width is 65537"),
        (one("llama.context_length", count((1 << 24) + 1)), "context length is 16777217"),
        (one("split.count", count(4097)), "4097 parts"),
    ] {
        let bytes = file.bytes();
        caps.refuses(cause, || open(&bytes));
    }
}

#[test]
fn a_header_just_within_the_limits_is_read() {
    let caps = Caps::mebibytes(64);
    for file in [with_many(15, &zeros(0, 1, 1 << 22)), with_many(65_000, &count(0))] {
        let bytes = file.bytes();
        assert_eq!(caps.run(|| open(&bytes)).unwrap().description().shape.layers, 1);
    }
}

#[test]
fn tensors_cannot_share_their_bytes() {
    let (caps, mut bytes) = (Caps::mebibytes(1), File::merged().bytes());
    let ends = Vec::from_iter(memchr::memmem::find_iter(&bytes, ".weight").map(|at| at + ".weight".len()));
    for end in ends {
        let offset = end + 4 + 8 * usize::from(bytes[end]) + 4;
        bytes[offset..offset + 8].fill(0);
    }
    caps.refuses("tensors overlap", || open(&bytes[..bytes.len() - 3500]));
}

#[test]
fn every_truncation_of_a_model_is_named() {
    let (caps, bytes) = (Caps::mebibytes(1), File::scored().bytes());
    for length in 4..bytes.len() {
        caps.refuses("is the download complete?", || open(&bytes[..length]));
    }
}

#[test]
fn metadata_that_is_nan_is_named() {
    let scores = array((0..10).map(|_| float(f32::NAN)));
    for (key, value) in [("general.sampling.temp", float(f32::NAN)), ("tokenizer.ggml.scores", scores)] {
        Caps::mebibytes(1).refuses(key, || open(&File::scored().with(key, value.clone()).bytes()));
    }
}

#[test]
fn what_is_no_model_is_named() {
    let caps = Caps::mebibytes(1);
    for (bytes, kind) in [
        (&b""[..], "empty"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"{\"error\": \"not found\"}", "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"\x98\x76\0\0\0\0\0\0{\"__metadata__\"", "a safetensors file"),
        (b"PK\x03\x04", "a zip archive"),
    ] {
        caps.refuses(&format!("not a GGUF file; it is {kind}"), || open(bytes));
        caps.refuses(&format!("expected a verifier key, but this is {kind}"), || Key::decode(bytes));
    }
    caps.refuses("a pipe or a device", || Model::open("/dev/zero".as_ref(), &quiet));
}

#[test]
fn a_key_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(4);
    let key = |alter: fn(&mut Description), folds: u32| {
        let mut model = (**MODEL).clone();
        alter(&mut model);
        Kind::Key.encode_file(&(model, [0_u8; 32], folds, u32::MAX))
    };
    let mut large = vec![0; (512 << 20) + 1];
    large[..8].copy_from_slice(b"CLLMVKEY");
    for (file, cause) in [
        (large, "has 536870913 bytes"),
        (key(|model| model.norms = vec![Vec::new(); 1 << 20], 0), "the limit is 2049"),
        (key(|model| model.vocabulary.ending = vec![2; 65], 0), "the limit is 64"),
        (key(|_| {}, u32::MAX), "the limit is 7169"),
        // Its one fold claims 32 GiB.
        (key(|_| {}, 1), "malformed"),
    ] {
        caps.refuses(cause, || Key::decode(&file));
    }
}

#[test]
fn a_bundle_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(8);
    let start = ([0_u8; 32], HONEST.exchange.route);
    let crowded = Exchange { request: b"[0,".repeat(1 << 20), ..HONEST.exchange.clone() };
    for (file, cause) in [
        (Kind::Bundle.encode_file(&(start, u32::MAX)), "the limit is 16777216"),
        (Kind::Bundle.encode_file(&(start, 0_u32, u32::MAX)), "the limit is 268435457"),
        (Kind::Bundle.encode_file(&(start, 0_u32, 1_u32 << 28)), "malformed"),
        (Kind::Bundle.encode_file(&(start.0, crowded, false)), "JSON values in the bundle's request"),
    ] {
        caps.refuses(cause, || Bundle::decode(&file));
    }
}
