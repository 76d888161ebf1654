//! Files in each format that has been written. They are frozen: every later version must open them.
//!
//! They come from the real server and a seeded five-layer model with all seven weight types. The keys guard nothing.

use commitllm::verifier::{Code, Key, Verifier};
use commitllm::wire::Bundle;
use commitllm::wire::envelope::Kind;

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
