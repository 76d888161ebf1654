//! A bundle that verifies shows the reply that was signed, under the challenge that was answered.

use crate::Target;
use crate::sample::{self, BUNDLE, CHALLENGE, HONEST, VERDICT, VERIFIER};
use commitllm::verifier::Outcome;
use commitllm::wire::{Bundle, BundleWriter};
use std::io::Write;

/// The input is all that precedes the opening.
pub const TARGET: Target = Target { name: "bundle", run, seeds: || vec![head().into()] };

/// All that precedes the honest bundle's opening.
pub fn head() -> &'static [u8] {
    &BUNDLE[..sample::unsealed(BUNDLE).len() - HONEST.opening.len()]
}

fn run(input: &[u8]) -> bool {
    // Without the opening too, so that the file can end anywhere.
    _ = Bundle::decode(&sample::sealed(input));
    let file = sample::sealed(&[input, HONEST.opening].concat());
    let Ok(Bundle { model, exchange, challenge, opening }) = Bundle::decode(&file) else { return false };
    let Some(challenge) = challenge else {
        assert!(!VERIFIER.check(&exchange).is_ok_and(|verdict| verdict.verdict == Outcome::Verified));
        return false;
    };
    let verdict = sample::verify(&exchange, &challenge, opening).ok();
    let Some(verdict) = verdict.filter(|verdict| verdict.verdict == Outcome::Verified) else { return false };
    assert_eq!((&verdict.response, &challenge, opening), (&VERDICT.response, &*CHALLENGE, HONEST.opening));

    let mut writer = BundleWriter::new(Vec::new(), &model, &exchange, Some(&challenge)).unwrap();
    writer.write_all(opening).unwrap();
    assert_eq!(Bundle::decode(&writer.finish().unwrap()).unwrap().opening, opening);
    true
}
