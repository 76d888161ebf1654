//! The frozen bundles as loose files, for languages that read no bundle.

use super::quiet;
use commitllm::replay::Profile;
use commitllm::verifier::{Key, Verifier};
use commitllm::wire::{Bundle, Challenge, Exchange};
use std::path::{Path, PathBuf};

/// Writes an audit to a folder, with Rust's verdict on it.
pub fn write_vector(folder: &Path, key: &[u8], exchange: &Exchange, challenge: &Challenge, opening: &[u8]) -> PathBuf {
    let mut verifier = Verifier::from_key(Key::decode(key).unwrap()).unwrap();
    verifier.policy.allowed_profile = Profile::GgmlCuda;
    let verdict = serde_json::to_vec(&verifier.verify(exchange, challenge, opening, &quiet).unwrap()).unwrap();
    std::fs::create_dir_all(folder).unwrap();
    for (file, bytes) in [
        ("key", key),
        ("request", &exchange.request),
        ("response", &exchange.response),
        ("received_at", exchange.received_at.to_string().as_bytes()),
        ("challenge", &challenge.to_body([0; 32])),
        ("opening", opening),
        ("verdict", &verdict),
    ] {
        std::fs::write(folder.join(file), bytes).unwrap();
    }
    folder.into()
}

/// Writes a folder for each frozen bundle, and returns those.
pub fn write_vectors(folder: &Path) -> [PathBuf; 3] {
    [("honest", "verifier"), ("faked-attention", "verifier"), ("cuda", "cuda")].map(|(name, key)| {
        let read = |file| std::fs::read(format!("tests/samples/v1/{file}")).unwrap();
        let (key, bundle) = (read(format!("{key}.key")), read(format!("{name}.bundle")));
        let Bundle { exchange, challenge, opening, .. } = Bundle::decode(&bundle).unwrap();
        write_vector(&folder.join(name), &key, &exchange, &challenge.unwrap(), opening)
    })
}

/// Writes a new key for a model.
pub fn write_key(model: &Path, path: &Path) -> PathBuf {
    std::fs::write(path, &*Key::generate(&super::weights(model), &quiet).unwrap().encode()).unwrap();
    path.into()
}
