//! How often the attention check notices that part of a long context was left out.

use super::*;
use commitllm::replay::{Bound, KvContext};
use commitllm::wire::Level;
use serde_json::json;
use std::ops::Range;

/// For each head, the shares of their bounds that the attention outputs use in each cell.
fn attention_shares(trace: &Trace, positions: Range<usize>) -> Vec<Vec<Vec<f64>>> {
    let shares_of = |head: usize| {
        let alone = |layer: &KvContext| KvContext { heads: head..head + 1, rows: vec![layer.rows[head].clone()] };
        let context: Vec<_> = trace.layers.iter().map(alone).collect();
        // The last segment has fewer layers than the others.
        let cells = positions
            .clone()
            .flat_map(|position| (0..trace.layout.segments() - 1).map(move |segment| (segment, position)));
        let shares = cells.map(|(segment, position)| {
            let found = trace.replay(segment, position, &context[trace.layout.layers_of(segment)]).shares;
            found.into_iter().filter(|&(bound, ..)| bound == Bound::Attention).map(|(.., share)| share).collect()
        });
        shares.collect()
    };
    (0..trace.layout.shape.kv_heads).map(shares_of).collect()
}

/// The share of SmolLM2's routine cells that catch the older half of some prose dropped, and 64 tokens in its middle.
/// The positions before those that cheat must pass.
pub fn dropped_context(forger: &Forger, model: &Model, length: usize) -> [f64; 2] {
    // The first tokens draw much attention, so a provider that wants good text keeps them.
    let (drops, count) =
        ([("the older half", [4, length / 2]), ("64 tokens", [length / 2, length / 2 + 64])], sized(8, 64));
    let positions = |index: usize| length - (index + 1) * count..length - index * count;
    let cheat =
        |index: usize| json!({"hide": drops[index].1, "positions": [positions(index).start, positions(index).end]});
    let body = json!({"prompt": text_tokens(forger.verifier.language(), "prose", length, 1), "max_tokens": 1});
    let exchange = forger.server.ask_cheating(&forger.verifier, &body, &json!([cheat(0), cheat(1)]));
    let trace =
        Trace::within(forger, model, &exchange, Level::Deep { start: positions(2).start as u32, end: length as u32 });
    let honest = attention_shares(&trace, positions(2)).concat().concat().into_iter().fold(0.0, f64::max);
    assert!(honest <= 1.0, "{honest}");

    [0, 1].map(|index| {
        let shares = attention_shares(&trace, positions(index));
        // For each cell and layer, the share of its KV heads that catch it.
        let catching = |cell: usize, layer: usize| shares.iter().filter(|head| head[cell][layer] > 1.0).count() as f64 / 3.0;
        let mean = |of_cell: &dyn Fn(usize) -> f64| (0..shares[0].len()).map(of_cell).sum::<f64>() / shares[0].len() as f64;
        let one_head = mean(&|cell| 1.0 - (0..4).map(|layer| 1.0 - catching(cell, layer)).product::<f64>());
        let all_heads = mean(&|cell| (0..4).any(|layer| catching(cell, layer) > 0.0).into());
        let one_layer = mean(&|cell| (0..4).map(|layer| catching(cell, layer)).sum::<f64>() / 4.0);
        figure(json!({
            "dropped": drops[index].0, "of": length, "profile": trace.layout.profile.name(), "cells": shares[0].len(),
            "routine cell": one_head, "full cell": all_heads, "one head of one layer": one_layer, "honest share": honest,
        }));
        one_head
    })
}
