//! No other opening than the honest one verifies, and the replay comes to a verdict on any trace that is committed.

use crate::sample::{self, CHALLENGE, HONEST, RECEIPT, SIGNING_KEY, VERIFIER};
use crate::{Target, tagged};
use commitllm::hash::{Digest, Domain};
use commitllm::replay::{Layout, PAGE_POSITIONS, Profile, Site};
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::commitment::{self, Index};
use commitllm::wire::{Challenge, Extent, FrameReader, FrameWriter, Part, Plan, SignedReceipt};
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// The input is a byte that says how far the provider goes to cover up, and then edits of the honest opening. It
/// does nothing, signs the opening, or also commits to it in a new receipt.
pub const TARGET: Target = Target { name: "opening", run, seeds };

/// An edit is a frame, an offset (`u16`), a number of repeats, and four bytes to write there.
const EDIT: usize = 8;

/// The frames of the honest opening.
pub static FRAMES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let (mut reader, mut frames) = (FrameReader::new(&CHALLENGE, HONEST.opening), Vec::new());
    while let Some(length) = reader.peek().ok().filter(|&length| length != u32::MAX as usize) {
        let mut frame = vec![0; length];
        reader.frame(&mut frame).unwrap();
        frames.push(frame);
    }
    frames
});

/// Edits that write what is there already.
fn seeds() -> Vec<Vec<u8>> {
    let edits = FRAMES.iter().zip(0..).filter_map(|(frame, at)| Some([&[at, 0, 0, 0], frame.get(..4)?].concat()));
    let edits = Vec::from_iter(edits);
    let mut seeds = Vec::from_iter(edits.chunks(4).map(|edits| tagged(2, edits.concat())));
    seeds.extend([tagged(0, [0, 4, 0, 0]).into_iter().chain(FRAMES[0][..4].to_vec()).collect(), tagged(1, &edits[1])]);
    seeds
}

fn overwrite(bytes: &mut [u8], offset: usize, edit: &[u8; EDIT]) {
    let (start, pattern) = (offset % bytes.len().max(1), edit[4..].repeat(1 + usize::from(edit[3])));
    bytes[start..].iter_mut().zip(pattern).for_each(|(byte, new)| *byte = new);
}

/// Signs frames as the answer to a challenge.
pub fn signed(challenge: &Challenge, frames: &[Vec<u8>]) -> Vec<u8> {
    let mut writer = FrameWriter::new(challenge);
    frames.iter().for_each(|frame| _ = writer.frame(frame));
    writer.sign(&SIGNING_KEY);
    writer.bytes
}

/// Makes the digests in the frames agree with the leaves in them, and returns the index.
fn commit(frames: &mut [Vec<u8>], extent: Extent) -> Index {
    let layout = Layout::new(VERIFIER.description(), Profile::GgmlCpu);
    let digests = |frame: &[u8]| -> Vec<Digest> { frame.as_chunks().0.to_vec() };
    let hash = |frame: &Vec<u8>| Domain::DATA.hash(frame);
    let mut index = Index::from_digests(digests(&frames[0]), extent);
    index.draws = frames[1..=extent.generated].iter().map(hash).collect();

    let (mut at, mut cells, mut leaves) = (1 + extent.generated, Vec::new(), BTreeMap::new());
    for part in Plan::for_choices(&CHALLENGE, &layout, [extent].into_iter()).unwrap().remove(0).parts {
        match part {
            Part::Kv { layer, heads, pages } => {
                for stream in heads.map(|head| layer * layout.shape.kv_heads + head) {
                    let all = frames[at..at + pages].iter().map(hash).chain(digests(&frames[at + pages]));
                    let start = commitment::kv_start(stream);
                    index.streams[stream] = all.fold(start, |link, leaf| commitment::kv_link(link, &leaf));
                    at += pages + 1;
                }
            }
            Part::Cell { segment, position } => {
                let step = position.checked_sub(extent.producing().start);
                let own = leaves.entry(position).or_insert_with(|| digests(&frames[at + 1]));
                cells.push((at, position));
                at += if segment == 0 { 4 } else { 2 };
                for leaf in (2 * segment).saturating_sub(1)..layout.leaves_of(segment, step.is_some()).end {
                    *own.get_mut(leaf).unwrap_or_else(|| &mut index.closings[step.unwrap()]) = hash(&frames[at]);
                    at += 1;
                }
                let last = layout.shape.layers - 1;
                let replayed = layout.stacks.iter().filter(|stack| {
                    layout.layers_of(segment).contains(&stack.layer.min(last))
                        && (step.is_some() || stack.layer < last || stack.site == Site::Qkv)
                });
                at += replayed.count();
            }
        }
    }

    let mut pages = BTreeMap::new();
    for &(at, position) in &cells {
        let page = pages.entry(position / PAGE_POSITIONS).or_insert_with(|| digests(&frames[at]));
        page[position % PAGE_POSITIONS] = commitment::position_digest(position, &leaves[&position]);
    }
    for (at, position) in cells {
        let page = position / PAGE_POSITIONS;
        (frames[at], frames[at + 1]) = (pages[&page].concat(), leaves[&position].concat());
        index.pages[page] = commitment::page_digest(&pages[&page]);
    }
    frames[0] = index.digests().concat();
    index
}

fn is_honest(opening: &[u8]) -> bool {
    let outcome = sample::verify(&HONEST.exchange, &CHALLENGE, opening).unwrap().verdict;
    assert_eq!(outcome, if opening == HONEST.opening { Outcome::Verified } else { Outcome::Rejected });
    outcome == Outcome::Verified
}

fn run(input: &[u8]) -> bool {
    let Some((&tag, rest)) = input.split_first() else { return false };
    let (edits, extra) = rest.as_chunks::<EDIT>();
    let offset = |edit: &[u8; EDIT]| usize::from(u16::from_le_bytes([edit[1], edit[2]]));
    if tag % 3 == 0 {
        let mut opening = HONEST.opening.to_vec();
        edits.iter().for_each(|edit| overwrite(&mut opening, usize::from(edit[0]) << 16 | offset(edit), edit));
        if let &[low, middle, high, ..] = extra {
            opening.resize(u32::from_le_bytes([low, middle, high % 4, 0]) as usize, 0);
        }
        return is_honest(&opening);
    }

    let mut frames = FRAMES.clone();
    edits.iter().for_each(|edit| overwrite(&mut frames[usize::from(edit[0]) % FRAMES.len()], offset(edit), edit));
    if tag % 3 == 1 {
        if let &[frame, length, ..] = extra {
            frames[usize::from(frame) % FRAMES.len()].resize(length.into(), 0);
        }
        return is_honest(&signed(&CHALLENGE, &frames));
    }

    let mut receipt = SignedReceipt::decode(&RECEIPT).unwrap().receipt;
    let index = commit(&mut frames, receipt.extent(&receipt.choices[0]));
    (receipt.choices[0].trace_root, receipt.choices[0].kv_root) = (index.trace_root(), index.kv_root());
    let (exchange, challenge) = sample::with_receipt(&receipt.sign(&SIGNING_KEY).1);
    let verdict = sample::verify(&exchange, &challenge, &signed(&challenge, &frames)).unwrap();
    // An edit within the error bounds, or of what the audit does not open, is a trace like any other.
    assert!(verdict.code == Code::Ok || (verdict.verdict == Outcome::Rejected && verdict.evidence), "{verdict:?}");
    verdict.code == Code::Ok
}
