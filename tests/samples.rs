//! Files in each format that has been written. They are frozen: every later version must open them.
//!
//! Those of version 1 come from the real server and a seeded five-layer model with all seven weight types, or on the emulated
//! GPU all but F16. The keys guard nothing.

use commitllm::Error;
use commitllm::replay::{CacheType, Profile};
use commitllm::verifier::{Code, Key, Verdict, Verifier};
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Bundle, Challenge, Level, SignedReceipt};
use commitllm_fuzz::sample::{self, BUNDLE, HONEST, KEY, SIGNING_KEY};

/// That of a client who allows every profile and cache.
fn verdict(key: &[u8], bundle: &[u8]) -> Verdict {
    let mut verifier = Verifier::from_key(Key::decode(key).unwrap()).unwrap();
    (verifier.policy.allowed_profile, verifier.policy.allowed_kv_type) = (Profile::GgmlCuda, CacheType::Q4_0);
    let Bundle { exchange, challenge, opening, .. } = Bundle::decode(bundle).unwrap();
    verifier.verify(&exchange, &challenge.unwrap(), opening, &|_, _| {}).unwrap()
}

#[test]
fn version_1() {
    let verifier = Verifier::from_key(Key::decode(include_bytes!("samples/v1/verifier.key")).unwrap()).unwrap();
    let secret =
        Kind::SigningKey.decode(Kind::SigningKey.check_file(include_bytes!("samples/v1/signing.key")).unwrap());
    let signer = hex::encode(ed25519_dalek::SigningKey::from_bytes(&secret.unwrap()).verifying_key());

    let verify = |bytes: &[u8]| {
        let Bundle { exchange, challenge, opening, .. } = Bundle::decode(bytes).unwrap();
        verifier.verify(&exchange, &challenge.unwrap(), opening, &|_, _| {}).unwrap()
    };
    let honest = verify(include_bytes!("samples/v1/honest.bundle"));
    assert_eq!((honest.code, honest.level, honest.signer), (Code::Ok, Some("routine"), Some(signer)));
    let faked = verify(include_bytes!("samples/v1/faked-attention.bundle"));
    assert_eq!((faked.code, faked.layer, faked.evidence), (Code::CellAttention, Some(2), true));
}

#[test]
fn version_1_on_cuda() {
    let verdict = verdict(include_bytes!("samples/v1/cuda.key"), include_bytes!("samples/v1/cuda.bundle"));
    assert_eq!((verdict.code, verdict.level, verdict.profile), (Code::Ok, Some("routine"), Some("ggml-cuda")));
}

#[test]
fn a_version_1_key_is_written_as_version_2_and_verifies_the_same() {
    let old = include_bytes!("samples/v1/cuda.key");
    let new = Key::decode(old).unwrap().encode();
    assert_eq!((Kind::version_of(old), Kind::version_of(&new)), (Some(1), Some(2)));
    let [before, after] = [&old[..], &new].map(|key| verdict(key, include_bytes!("samples/v1/cuda.bundle")));
    assert_eq!((before.code, serde_json::to_value(&before).unwrap()), (Code::Ok, serde_json::to_value(after).unwrap()));
}

/// From the models of `scripts/families.py` and `scripts/w8a8.py`.
#[test]
fn version_2_keys() {
    macro_rules! sample {
        ($name:literal) => {
            verdict(
                include_bytes!(concat!("samples/v2/", $name, ".key")),
                include_bytes!(concat!("samples/v2/", $name, ".bundle")),
            )
        };
    }
    for (verdict, kv_type) in [(sample!("gemma3"), "q8_0/q4_0"), (sample!("experts"), "bf16"), (sample!("w8a8"), "f32")]
    {
        assert_eq!(
            (verdict.code, verdict.level, verdict.kv_type.as_deref()),
            (Code::Ok, Some("routine"), Some(kv_type))
        );
    }
}

#[test]
fn version_1_receipt_and_challenge() {
    let bytes = include_bytes!("samples/v1/honest.receipt");
    let SignedReceipt { receipt, id, .. } = SignedReceipt::decode(bytes).unwrap();
    assert_eq!((receipt.prompt_tokens, receipt.choices.len(), receipt.choices[0].tokens.len()), (57, 1, 8));
    assert_eq!(receipt.sign(&SIGNING_KEY), (id, bytes.into()));

    let encoded = include_bytes!("samples/v1/honest.challenge");
    let challenge: Challenge = Kind::Challenge.decode(encoded).unwrap();
    assert_eq!((challenge.receipt, challenge.level, challenge.products), (id, Level::Routine, true));
    assert_eq!(Kind::Challenge.encode(&challenge), encoded);
    assert_eq!(sample::verify(&sample::with_receipt(bytes).0, &challenge, HONEST.opening).unwrap().code, Code::Ok);
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let later = |bytes: &[u8]| [&bytes[..8], &[3], &bytes[9..]].concat();
    let later_file = |file| sample::sealed(&later(sample::unsealed(file)));
    for error in [
        Key::decode(&later_file(KEY)).err(),
        Bundle::decode(&later_file(BUNDLE)).err(),
        SignedReceipt::decode(&later(include_bytes!("samples/v1/honest.receipt"))).err(),
        Kind::Challenge.decode::<Challenge>(&later(include_bytes!("samples/v1/honest.challenge"))).err(),
    ] {
        assert!(matches!(&error, Some(Error::Unsupported(cause)) if cause.starts_with("version 3 ")), "{error:?}");
    }
}
