//! A provider edits a real trace before it commits, and opens what it committed; or commits, and opens something else.

use crate::support::*;
use commitllm::math::grid::Operand;
use commitllm::model::Model;
use commitllm::replay::rounding::{Input, check_whole};
use commitllm::replay::{Bounded, Profile, Rounding, Site};
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::{Exchange, Level, Part};
use serde_json::json;
use std::io::Read;

const PROMPT: [u32; 8] = [1, 900, 901, 902, 700, 700, 903, 904];

fn provider() -> (Forger, Model) {
    (Forger::cheating(&synthetic("mixed"), &[]), weights(&synthetic("mixed")))
}

/// A response and its trace, which verifies as it is.
fn honest<'a>(forger: &Forger, model: &'a Model, prompt: &[u32]) -> (Exchange, Trace<'a>) {
    let body = json!({"prompt": prompt, "max_tokens": 2, "ignore_eos": true, "seed": 1});
    let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([]));
    let trace = Trace::of(forger, model, &exchange);
    assert_eq!(trace.audit(forger, &exchange, Level::EVERYTHING).verdict, Outcome::Verified);
    (exchange, trace)
}

fn cell(segment: usize, position: usize) -> Part {
    Part::Cell { segment, position }
}

#[test]
fn a_second_opener_gives_the_same_bytes() {
    let (forger, model) = provider();
    let (exchange, trace) = honest(&forger, &model, &Vec::from_iter(500..570));
    for level in [Level::Routine, Level::Full, Level::Deep { start: 30, end: 34 }] {
        let (challenge, mut opening) = (seeded_challenge(&exchange, level, 1), Vec::new());
        forger.server.answer(&exchange, &challenge).read_to_end(&mut opening).unwrap();
        assert!(forger.opening(&challenge, &trace.frames(&trace.plan(&challenge).parts)) == opening);
    }
}

#[test]
fn parts_of_other_requests_positions_and_layers() {
    let (forger, model) = provider();
    let ((exchange, trace), (_, other)) = (
        honest(&forger, &model, &PROMPT),
        honest(&forger, &model, &PROMPT.map(|token| if token == 901 { 77 } else { token })),
    );
    let layout = trace.layout.clone();
    let check = |cheat: &str, code, position, layer, edit: &dyn Fn(&mut Trace)| {
        let mut edited = trace.clone();
        edit(&mut edited);
        let verdict = edited.audit(&forger, &exchange, Level::EVERYTHING);
        assert_caught(&verdict, code, Some(layer), cheat);
        assert_eq!(verdict.position, Some(position), "{cheat}");
    };
    check("another request's trace", Code::CellRounding, 2, 0, &|edited| {
        (edited.rows, edited.layers) = (other.rows.clone(), other.layers.clone());
    });
    check("another request's position", Code::CellAttention, 6, 0, &|edited| edited.rows[6] = other.rows[6].clone());
    check("another request's K and V", Code::CellKv, 2, 3, &|edited| edited.layers[3] = other.layers[3].clone());
    check("another request's last segment", Code::CellRounding, 2, 4, &|edited| {
        for (row, other) in edited.rows.iter_mut().zip(&other.rows) {
            row[layout.leaves[2].start..].copy_from_slice(&other[layout.leaves[2].start..]);
        }
    });
    // These two positions have the same token.
    check("exchanged positions", Code::CellAttention, 4, 0, &|edited| edited.rows.swap(4, 5));
    check("another position's K", Code::CellKv, 5, 0, &|edited| {
        let row = edited.kv(0, 1, 4).to_vec();
        edited.kv(0, 1, 5).copy_from_slice(&row);
    });
    check("exchanged layers of K and V", Code::CellKv, 0, 1, &|edited| edited.layers.swap(1, 2));
    check("exchanged heads", Code::CellKv, 0, 5, &|edited| edited.layers[5].rows.swap(0, 1));
    check("another layer's records", Code::CellRounding, 3, 2, &|edited| {
        let [from, to] = [1, 2].map(|layer| layout.stacks_of(layer)[0].record.start);
        edited.rows[3].copy_within(from..to, to);
    });
}

/// NaN, infinity, zero, the largest number and a negative one.
fn odd_numbers(half: bool) -> [Vec<u8>; 5] {
    match half {
        true => [0x7e00_u16, 0x7c00, 0, 0x7bff, 0xbc00].map(|bits| bits.to_le_bytes().into()),
        false => [f32::NAN, f32::INFINITY, 0.0, f32::MAX, -1.0].map(|value| value.to_le_bytes().into()),
    }
}

#[test]
fn scales_and_checkpoints_that_are_nan_infinite_zero_or_huge() {
    let (forger, model) = provider();
    let (exchange, trace) = honest(&forger, &model, &PROMPT);
    let audit = |at: usize, number: &[u8], suits: &dyn Fn(&[Part]) -> bool| {
        let mut edited = trace.clone();
        edited.rows[7][at..][..number.len()].copy_from_slice(number);
        let committed = edited.commit(&forger, &exchange);
        edited.answer(&forger, &committed, &edited.challenge_where(&committed, suits))
    };
    let opens_head = |layer, head, parts: &[Part]| {
        parts.contains(&cell(layer / 4, 7)) && parts.contains(&Part::Kv { layer, heads: head..head + 1, pages: 1 })
    };
    // Between them these layers have every kind of record at every site.
    for stack in [1, 3, 6].into_iter().flat_map(|layer| trace.layout.stacks_of(layer)) {
        let (at, layer, cheat) = (stack.record.start, stack.layer, format!("{:?}", stack.site));
        for number in odd_numbers(stack.format.roundings[0] == Rounding::Q8_0) {
            let code = if stack.site == Site::Out { Code::CellAttention } else { Code::CellRounding };
            assert_caught(&audit(at, &number, &|parts| opens_head(layer.min(5), 0, parts)), code, Some(layer), &cheat);
            if stack.site == Site::Out {
                // In a head that stays closed, the rest of the layer shows it.
                let verdict = audit(at, &number, &|parts| opens_head(layer, 1, parts));
                assert_caught(&verdict, Code::CellRounding, Some(layer), "a closed head");
            }
        }
    }
    for number in odd_numbers(false) {
        let at = trace.layout.checkpoints[0].start;
        assert_caught(&audit(at, &number, &|parts| parts.contains(&cell(0, 7))), Code::CellResidual, Some(3), "output");
        let only_read = |parts: &[Part]| parts.contains(&cell(1, 7)) && !parts.contains(&cell(0, 7));
        assert_caught(&audit(at, &number, &only_read), Code::CellRounding, Some(4), "input");
    }
}

#[test]
fn records_that_are_no_rounding() {
    let (forger, model) = provider();
    let (exchange, trace) = honest(&forger, &model, &PROMPT);
    let audit = |edit: &dyn Fn(&mut [u8]), suits: &dyn Fn(&[Part]) -> bool| {
        let mut edited = trace.clone();
        edit(&mut edited.rows[7]);
        let committed = edited.commit(&forger, &exchange);
        let suits = |parts: &[Part]| parts.contains(&cell(0, 7)) && suits(parts);
        edited.answer(&forger, &committed, &edited.challenge_where(&committed, suits))
    };
    // The other low bit, which names the second nearest code. The first layer's Q has rounded inputs.
    let bits = trace.layout.stacks[0].record.end - 1;
    let verdict = audit(&|row| row[bits] ^= 0xff, &|_| true);
    assert_caught(&verdict, Code::CellRounding, Some(0), "other codes");

    // The middle one of these three blocks straddles the two KV heads.
    let out = trace.layout.stacks_of(1).iter().find(|stack| stack.site == Site::Out).unwrap();
    let (scale, codes) = (out.record.start + 4, out.record.start + 12 + 256);
    let first_head = |parts: &[Part]| parts.contains(&Part::Kv { layer: 1, heads: 0..1, pages: 1 });
    let verdict = audit(&|row| row[codes] = row[codes].wrapping_add(2), &first_head);
    assert_caught(&verdict, Code::CellAttention, Some(1), "another code");
    // A huge scale would make zero the right code for every value that is replayed.
    let coarse = |row: &mut [u8]| {
        row[scale..][..4].copy_from_slice(&1e9_f32.to_le_bytes());
        row[codes..][..256].fill(0);
    };
    assert_caught(&audit(&coarse, &first_head), Code::CellAttention, Some(1), "a coarse block");
}

/// Each of these changes is too small for a half's slack to rule it out.
#[test]
fn an_attention_output_that_is_off_by_very_little() {
    let mut replayed = Bounded::zeros(32);
    replayed.values[..2].copy_from_slice(&[127.0, 100.52]);
    let passes = |scale: f64, code: i8| {
        let codes = [&[127, code][..], &[0; 30]].concat();
        let operand = Operand::Blocks { codes, scales: vec![scale], sums: Vec::new(), half_weights: false };
        let quantiser = Profile::GgmlCpu.errors().quantiser;
        check_whole(&Input { rounding: Rounding::Q8_0, operand, share: 0.0 }, 0, &replayed, quantiser) <= 1.0
    };
    assert!(passes(1.0, 101));
    assert!(!passes(1.0, 100), "the code beyond a near-tie");
    assert!(!passes(1.0 - 1.0 / 1024.0, 101), "a scale two halves lower");
}

/// Two rows with one K and opposite V cancel in every later output, and would swell its bound.
#[test]
fn rows_that_inflate_the_attention_bound() {
    let (forger, model) = provider();
    let (exchange, trace) = honest(&forger, &model, &PROMPT);
    for (element, bits) in [(128, 0x7bff), (0, 0x7bff), (128, 0x7c00), (0, 0x7e00)] {
        let mut edited = trace.clone();
        let mut row = edited.kv(2, 1, 0).to_vec();
        for (position, sign) in [(0, 0), (1, 0x8000)] {
            row[element] = bits | sign;
            edited.kv(2, 1, position).copy_from_slice(&row);
        }
        let verdict = edited.audit(&forger, &exchange, Level::Deep { start: 7, end: 8 });
        assert_caught(&verdict, Code::CellKv, Some(2), "a row that the weights cannot give");
    }
}

#[test]
fn an_opening_of_something_else_than_was_committed_or_asked_for() {
    let (forger, model) = provider();
    let (exchange, trace) = honest(&forger, &model, &PROMPT);
    let challenge = trace.challenge_where(&exchange, |parts| parts.contains(&cell(0, 4)));
    let parts = trace.plan(&challenge).parts;
    let opened = |cheat: &str, code, layer, frames: Vec<Vec<u8>>| {
        assert_caught(&forger.verdict(&exchange, &challenge, &frames), code, layer, cheat);
    };

    // It commits to a wrong trace, and opens the right one under either index.
    let edits: [(_, Edit<Trace>); 3] = [
        (Some(0), &|wrong| wrong.rows[4][0] ^= 1),
        (Some(0), &|wrong| (0..2).for_each(|head| wrong.kv(0, head, 0)[0] ^= 1)),
        (None, &|wrong| wrong.draws[0][9] ^= 1),
    ];
    for (layer, edit) in edits {
        let mut wrong = trace.clone();
        edit(&mut wrong);
        let committed = wrong.commit(&forger, &exchange);
        let challenge = trace.challenge_where(&committed, |parts| parts.contains(&cell(0, 4)));
        let mut frames = trace.frames(&parts);
        assert_caught(&forger.verdict(&committed, &challenge, &frames), Code::Commitment, None, "its own index");
        frames[0] = wrong.index().digests().concat();
        assert_caught(&forger.verdict(&committed, &challenge, &frames), Code::Commitment, layer, "the committed index");
    }

    let instead =
        |replace: &dyn Fn(&Part) -> Option<Part>| trace.frames(&Vec::from_iter(parts.iter().filter_map(replace)));
    let next = instead(&|part| Some(if *part == cell(0, 4) { cell(0, 5) } else { part.clone() }));
    opened("another position with the same token", Code::Commitment, Some(0), next);
    let other_head = instead(&|part| match part.clone() {
        Part::Kv { layer: 2, heads, pages } => {
            Some(Part::Kv { layer: 2, heads: 1 - heads.start..2 - heads.start, pages })
        }
        part => Some(part),
    });
    opened("another head", Code::Commitment, Some(2), other_head);
    opened(
        "no K and V",
        Code::Opening,
        Some(0),
        instead(&|part| matches!(part, Part::Cell { .. }).then(|| part.clone())),
    );
    opened("no tail", Code::Opening, Some(4), trace.frames(&parts[..parts.len() - 1]));
    opened("a frame too many", Code::Opening, None, [trace.frames(&parts), vec![Vec::new()]].concat());

    let mut shifted = trace.clone();
    shifted.tokens.rotate_left(2);
    opened("a later token's embedding, with its proof", Code::CellEmbedding, Some(0), shifted.frames(&parts));

    let understated = forger.receipt(&exchange, |receipt| receipt.choices[0].draw_bytes -= 1);
    let verdict = trace.answer(&forger, &understated, &seeded_challenge(&understated, Level::Routine, 0));
    assert_caught(&verdict, Code::Opening, None, "draws of another size");
}
