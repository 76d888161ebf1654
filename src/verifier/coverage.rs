//! What a challenge opens, by position and layer.

use crate::replay::{Layout, PAGE_POSITIONS};
use crate::wire::{Part, Plan};
use serde::Serialize;
use std::ops::Range;

/// A rectangle of a trace. The LM head counts as the layer after the last.
#[derive(Clone, Serialize)]
#[allow(missing_docs, reason = "named after its axes")]
pub struct Area {
    pub positions: Range<usize>,
    pub layers: Range<usize>,
}

/// What is opened of one choice.
#[derive(Clone, Serialize)]
pub struct ChoiceCoverage {
    /// The positions of its trace.
    pub positions: usize,
    /// The first that produces a token.
    pub first_producing: usize,
    /// What is replayed.
    pub replayed: Vec<Area>,
    /// The K and V rows that the replay attends to.
    pub context: Vec<Area>,
}

/// What an audit opens.
#[derive(Clone, Serialize)]
pub struct Coverage {
    /// The model's layers.
    pub layers: usize,
    /// Each choice.
    pub choices: Vec<ChoiceCoverage>,
}

/// Adds a rectangle, or lengthens the one that it continues.
fn add(areas: &mut Vec<Area>, position: usize, layers: Range<usize>) {
    match areas.iter_mut().rev().take(2).find(|area| area.layers == layers && area.positions.end == position) {
        Some(area) => area.positions.end += 1,
        None => areas.push(Area { positions: position..position + 1, layers }),
    }
}

impl Coverage {
    pub(super) fn new(layout: &Layout, plans: &[Plan]) -> Self {
        let layers = layout.shape.layers;
        let choice = |Plan { extent, parts }: &Plan| {
            let (positions, producing) = (extent.positions(), extent.producing());
            let (mut replayed, mut context) = (Vec::new(), Vec::new());
            for part in parts {
                match *part {
                    Part::Kv { layer, pages, .. } => {
                        context.push(Area {
                            positions: 0..positions.min(pages * PAGE_POSITIONS),
                            layers: layer..layer + 1,
                        });
                    }
                    Part::Cell { segment, position } => {
                        add(&mut replayed, position, layout.layers_of(segment));
                        if segment + 1 == layout.segments() && producing.contains(&position) {
                            add(&mut replayed, position, layers..layers + 1);
                        }
                    }
                }
            }
            ChoiceCoverage { positions, first_producing: producing.start, replayed, context }
        };
        Self { layers, choices: plans.iter().map(choice).collect() }
    }
}
