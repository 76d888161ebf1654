//! No frozen sample verifies once a byte of it is changed, removed or added.
//!
//! In the bulk of the long ones a run takes every 61st byte. With `EVERY_BYTE=1` it takes all, in some minutes.

use commitllm::Error;
use commitllm::verifier::{Code, Key, Outcome};
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Bundle, Challenge};
use commitllm_fuzz::opening::FRAMES;
use commitllm_fuzz::sample::{self, BUNDLE, CHALLENGE, HONEST, KEY, RECEIPT, VERDICT, VERIFIER};
use std::collections::BTreeSet;

/// The given places in some bytes, and a spread of the others.
fn places(bytes: &[u8], always: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
    let step = if std::env::var_os("EVERY_BYTE").is_some() { 1 } else { 61 };
    (0..bytes.len()).step_by(step).chain(always).collect()
}

/// Tries a flipped bit at each place, an end at every eighth, and one byte more.
fn refuses_changes(honest: &[u8], places: impl IntoIterator<Item = usize>, is_refused: impl Fn(&[u8]) -> bool) {
    assert!(!is_refused(honest));
    let mut bytes = honest.to_vec();
    for (count, at) in places.into_iter().enumerate() {
        bytes[at] ^= 1 << (count / 3 % 8);
        assert!(is_refused(&bytes), "byte {at} was changed");
        bytes[at] = honest[at];
        assert!(count % 8 != 0 || is_refused(&honest[..at]), "it ended before byte {at}");
    }
    assert!(is_refused(&honest[..honest.len() - 1]) && is_refused(&[honest, &[0]].concat()));
}

#[test]
fn receipt() {
    refuses_changes(&RECEIPT, 0..RECEIPT.len(), |receipt| {
        // Another version is no accusation.
        matches!(VERIFIER.check(&sample::with_receipt(receipt).0).unwrap().code, Code::Receipt | Code::Feature)
    });
}

#[test]
fn receipt_signed_again() {
    let content = &RECEIPT[..RECEIPT.len() - 64];
    refuses_changes(content, 0..content.len(), |content| {
        let (exchange, challenge) = sample::with_receipt(&sample::signed(content));
        sample::verify(&exchange, &challenge, HONEST.opening).unwrap().verdict != Outcome::Verified
    });
}

#[test]
fn challenge() {
    let honest = Kind::Challenge.encode(&*CHALLENGE);
    refuses_changes(&honest, 0..honest.len(), |bytes| {
        let verify = |challenge: Challenge| sample::verify(&HONEST.exchange, &challenge, HONEST.opening);
        !Kind::Challenge.decode(bytes).and_then(verify).is_ok_and(|verdict| verdict.verdict == Outcome::Verified)
    });
}

#[test]
fn opening() {
    // Each frame's length, first byte and last byte, and then the end with its signature.
    let (mut edges, mut at) = (Vec::new(), 0);
    for frame in &*FRAMES {
        edges.extend((at..at + 5).chain([at + 3 + frame.len()]));
        at += 4 + frame.len();
    }
    assert_eq!(at + 4 + 64, HONEST.opening.len());
    edges.extend(at..HONEST.opening.len());
    refuses_changes(HONEST.opening, places(HONEST.opening, edges), |opening| {
        let verdict = sample::verify(&HONEST.exchange, &CHALLENGE, opening).unwrap();
        verdict.verdict == Outcome::Rejected && !verdict.evidence
    });
}

#[test]
fn a_damaged_bundle_is_a_local_error() {
    assert_eq!(VERDICT.verdict, Outcome::Verified);
    let always = (0..commitllm_fuzz::bundle::head().len()).chain(BUNDLE.len() - 100..BUNDLE.len());
    refuses_changes(BUNDLE, places(BUNDLE, always), |file| matches!(Bundle::decode(file), Err(Error::Invalid(_))));
}

#[test]
fn a_damaged_key_is_a_local_error() {
    let always = (0..1000).chain(KEY.len() - 100..KEY.len());
    refuses_changes(KEY, places(KEY, always), |file| matches!(Key::decode(file), Err(Error::Invalid(_))));
}
