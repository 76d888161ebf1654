//! The frozen samples, and the means to alter them as their provider could.

use crate::quiet;
use commitllm::hash::Domain;
use commitllm::model::Description;
use commitllm::spec::{Job, Language, Request, Route, date_of};
use commitllm::verifier::{Key, Verdict, Verifier};
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Bundle, Challenge, Exchange, SignedReceipt, Ticket};
use ed25519_dalek::{Signer, SigningKey};
use serde_json::{Value, json};
use std::sync::{Arc, LazyLock};

/// The verifier's key file.
pub const KEY: &[u8] = include_bytes!("../../tests/samples/v1/verifier.key");
/// The bundle of an honest provider.
pub const BUNDLE: &[u8] = include_bytes!("../../tests/samples/v1/honest.bundle");
/// The sample vocabulary's token for the byte 0. The other bytes follow it.
pub const FIRST_BYTE: u32 = 3;

/// The verifier of [`KEY`].
pub static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| Verifier::from_key(Key::decode(KEY).unwrap()).unwrap());
/// The content of [`BUNDLE`].
pub static HONEST: LazyLock<Bundle> = LazyLock::new(|| Bundle::decode(BUNDLE).unwrap());
/// Its challenge.
pub static CHALLENGE: LazyLock<Challenge> = LazyLock::new(|| HONEST.challenge.clone().unwrap());
/// Its signed receipt.
pub static RECEIPT: LazyLock<Vec<u8>> = LazyLock::new(|| HONEST.exchange.response().unwrap().ticket.unwrap().receipt);
/// Its verdict.
pub static VERDICT: LazyLock<Verdict> = LazyLock::new(|| verify(&HONEST.exchange, &CHALLENGE, HONEST.opening).unwrap());
/// The provider's key.
pub static SIGNING_KEY: LazyLock<SigningKey> = LazyLock::new(|| {
    let content = Kind::SigningKey.check_file(include_bytes!("../../tests/samples/v1/signing.key")).unwrap();
    SigningKey::from_bytes(&Kind::SigningKey.decode(content).unwrap())
});
/// The model, with a context that has room for tools.
pub static MODEL: LazyLock<Arc<Description>> = LazyLock::new(|| {
    let mut model = VERIFIER.description().clone();
    model.shape.context = 4096;
    Arc::new(model)
});

/// Audits with [`VERIFIER`].
pub fn verify(exchange: &Exchange, challenge: &Challenge, opening: &[u8]) -> commitllm::Result<Verdict> {
    VERIFIER.verify(exchange, challenge, opening, &quiet)
}

/// Takes a client's request as far as its job.
pub fn resolve(language: &Language, route: Route, body: &[u8]) -> commitllm::Result<Job> {
    let prepared = Request::prepare(route, body, &language.description, [7; 32], date_of(0))?;
    language.resolve(&Request::parse(route, &prepared, &language.description)?, date_of(0))
}

/// A file without its checksum.
pub fn unsealed(file: &[u8]) -> &[u8] {
    &file[..file.len() - 32]
}

/// Some bytes with the checksum that makes them a file.
pub fn sealed(content: &[u8]) -> Vec<u8> {
    [content, &Domain::FILE.hash(content)].concat()
}

/// Some bytes with the signature that makes them a receipt.
pub fn signed(content: &[u8]) -> Vec<u8> {
    [content, &SIGNING_KEY.sign(&Domain::RECEIPT.hash(content)).to_bytes()].concat()
}

/// The honest exchange with another receipt, and the honest challenge addressed to that.
pub fn with_receipt(receipt: &[u8]) -> (Exchange, Challenge) {
    let mut response: Value = serde_json::from_slice(&HONEST.exchange.response).unwrap();
    response["commitllm"] = json!(Ticket { receipt: receipt.into(), token: [0; 32] });
    let id = SignedReceipt::decode(receipt).map_or(CHALLENGE.receipt, |signed| signed.id);
    (
        Exchange { response: response.to_string().into(), ..HONEST.exchange.clone() },
        Challenge { receipt: id, ..CHALLENGE.clone() },
    )
}
