//! A challenge expands to parts that the trace has, and an opening answers no challenge but its own.

use crate::sample::{self, CHALLENGE, HONEST, VERIFIER};
use crate::{Target, tagged};
use commitllm::replay::{Layout, Profile};
use commitllm::verifier::Outcome;
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Challenge, Extent, Level, Part, Plan};

/// The input is a byte that says what follows: the JSON body, or the challenge within it.
pub const TARGET: Target = Target { name: "challenge", run, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let encoded = |level| tagged(1, Kind::Challenge.encode(&Challenge { level, ..CHALLENGE.clone() }));
    vec![tagged(0, CHALLENGE.to_body([9; 32])), encoded(Level::Full), encoded(Level::Deep { start: 30, end: 40 })]
}

fn run(input: &[u8]) -> bool {
    let Some((&tag, rest)) = input.split_first() else { return false };
    let parsed = match tag % 2 {
        0 => Challenge::from_body(rest),
        _ => Kind::Challenge.decode(rest).map(|challenge| (challenge, [9; 32])),
    };
    let Ok((challenge, token)) = parsed else { return false };
    assert_eq!(Challenge::from_body(&challenge.to_body(token)).unwrap(), (challenge.clone(), token));

    let verdict = sample::verify(&HONEST.exchange, &challenge, HONEST.opening);
    assert_eq!(verdict.is_ok_and(|verdict| verdict.verdict == Outcome::Verified), challenge == *CHALLENGE);

    let layout = Layout::new(VERIFIER.description(), Profile::GgmlCpu);
    let extents = [(1, 1), (32, 1), (2, 64)].map(|(prompt, generated)| Extent { prompt, generated });
    let Ok(plans) = Plan::for_choices(&challenge, &layout, extents.into_iter()) else { return false };
    for Plan { extent, parts } in plans {
        assert!(parts.into_iter().all(|part| match part {
            Part::Kv { layer, heads, pages } =>
                layer < layout.shape.layers && heads.end <= layout.shape.kv_heads && pages <= extent.pages(),
            Part::Cell { segment, position } => segment < layout.segments() && position < extent.positions(),
        }));
    }
    true
}
