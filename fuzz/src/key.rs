//! A key that is accepted is written as one that reads back the same, and a verifier can work with it.

use crate::model::{self, File};
use crate::sample::{self, CHALLENGE, HONEST};
use crate::{Target, quiet, request};
use commitllm::spec::Route;
use commitllm::verifier::{Key, Verifier};

/// The input is the file without its checksum.
pub const TARGET: Target = Target { name: "key", run, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let key = |file: File| Key::from_seed(&model::open(&file.bytes()).unwrap(), [1; 32], &quiet).encode();
    let with_features = include_bytes!("../../tests/samples/v2/gemma3.key");
    [&key(File::scored())[..], &key(File::merged()), sample::KEY, with_features]
        .map(|file| sample::unsealed(file).to_vec())
        .into()
}

fn run(input: &[u8]) -> bool {
    let file = sample::sealed(input);
    let Ok(key) = Key::decode(&file) else { return false };
    assert_eq!(Key::decode(&key.encode()).unwrap().encode(), key.encode());
    let Ok(verifier) = Verifier::from_key(key) else { return false };
    _ = verifier.verify(&HONEST.exchange, &CHALLENGE, HONEST.opening, &quiet);
    let body = br#"{"messages": [{"role": "user", "content": "ab b"}], "json_schema": {}, "max_tokens": 1}"#;
    request::answer(verifier.language(), Route::Chat, body)
}
