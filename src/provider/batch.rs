//! The hooks. Everything that can allocate or wait happens when a batch begins or ends; a hook only copies.

use super::Provider;
use super::packing::Packing;
use super::page::{Page, Recorded};
use super::sync::{Mutex, lock};
use super::trace::Trace;
use crate::model::Matrix;
use crate::replay::{PAGE_POSITIONS, Stack};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use zerocopy::IntoBytes;

/// What one row of a batch is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Row {
    /// The engine's sequence id.
    pub sequence: i32,
    /// The position in that sequence.
    pub position: u32,
    /// The token at that position.
    pub token: u32,
}

/// Where the hooks put one position.
struct Place {
    page: Arc<Page>,
    /// Its row in that page.
    row: usize,
    /// The records that the page keeps only in part, for the committer.
    whole: Mutex<Vec<u8>>,
}

impl Place {
    /// Lends out part of the row's records for writing.
    ///
    /// # Safety
    /// As for [`Page::write`].
    unsafe fn write(&self, range: &Range<usize>, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: the caller's contract.
        unsafe { self.page.write(self.page.record_range(self.row, range.clone()), fill) }
    }
}

/// The consecutive positions that one traced sequence has in a batch.
struct Run {
    sequence: i32,
    trace: Arc<Mutex<Trace>>,
    start: usize,
    places: Vec<Place>,
    /// For each position and field, whether a hook has taken it. Fields are the stacks' records, then the
    /// checkpoints, the routes, and each layer's K and V.
    taken: Vec<AtomicBool>,
}

/// One forward pass over some rows. Hooks may run on many threads at once, and pass over rows that are not traced.
/// Later batches may begin before it ends, and must end after it.
pub struct Batch {
    provider: Arc<Provider>,
    runs: Vec<Run>,
    fields: usize,
    misuse: OnceLock<&'static str>,
}

/// What a hook was given that does not fit. It breaks every trace of the batch.
pub type Misuse = &'static str;

impl Provider {
    /// Announces a forward pass, unless none of its rows is traced. It waits if the ring has to make room.
    pub fn begin_batch(self: &Arc<Self>, rows: &[Row]) -> Option<Batch> {
        let layout = self.layout();
        let fields = layout.stacks.len() + layout.segments() + layout.routes.len() + layout.shape.layers;
        let mut runs = Vec::<Run>::new();
        for row in rows {
            let known = runs.iter().rposition(|run| run.sequence == row.sequence);
            if known.is_none() {
                let Some(trace) = lock(&self.live).get(&row.sequence).cloned() else { continue };
                runs.push(Run {
                    sequence: row.sequence,
                    trace,
                    start: row.position as usize,
                    places: Vec::new(),
                    taken: Vec::new(),
                });
            }
            let index = known.unwrap_or(runs.len() - 1);
            let run = &mut runs[index];
            run.places.extend(lock(&run.trace).claim(self, row.position as usize, row.token).map(|page| Place {
                page,
                row: row.position as usize % PAGE_POSITIONS,
                whole: Mutex::new(vec![0; self.packing.whole_bytes]),
            }));
        }
        for run in &mut runs {
            run.taken.resize_with(run.places.len() * fields, AtomicBool::default);
        }
        (!runs.is_empty()).then(|| Batch { provider: self.clone(), runs, fields, misuse: OnceLock::new() })
    }
}

impl Batch {
    fn require(&self, holds: bool, misuse: Misuse) -> Result<(), Misuse> {
        if holds { Ok(()) } else { Err(self.fail(misuse)) }
    }

    /// Breaks every trace of the batch.
    pub fn fail(&self, misuse: Misuse) -> Misuse {
        self.misuse.get_or_init(|| misuse)
    }

    /// Calls `write` with the index and the place of each traced row. It is the only call that this
    /// field of that row ever gets.
    fn for_each_row(&self, field: usize, rows: &[Row], mut write: impl FnMut(usize, &Place)) -> Result<(), Misuse> {
        for (index, row) in rows.iter().enumerate() {
            let Some(run) = self.runs.iter().find(|run| run.sequence == row.sequence) else { continue };
            let offset = (row.position as usize).wrapping_sub(run.start);
            // A row without a place belongs to a trace that is broken, or was never announced and leaves a gap.
            let Some(place) = run.places.get(offset) else { continue };
            self.require(
                !run.taken[offset * self.fields + field].swap(true, Ordering::Relaxed),
                "a hook got the same row twice",
            )?;
            write(index, place);
        }
        Ok(())
    }

    /// The stack whose record a matrix's hook gives, unless that is left to the first matrix of the stack.
    fn stack_led_by(&self, matrix: Matrix) -> Result<Option<&Stack>, Misuse> {
        let stack = self.provider.layout().stack_of(matrix).ok_or_else(|| self.fail("the model has no such matrix"))?;
        Ok((stack.matrices[0] == matrix).then_some(stack))
    }

    /// Makes each row's record from its `size` bytes of `input`.
    fn write_records(
        &self,
        stack: &Stack,
        rows: &[Row],
        (input, size): (&[u8], usize),
        make: impl Fn(&[u8], &mut [u8]),
    ) -> Result<(), Misuse> {
        self.require(rows.len().checked_mul(size) == Some(input.len()), "a matmul's input has the wrong size")?;
        let packing = &self.provider.packing;
        self.for_each_row(stack.index, rows, |index, place| {
            let given = &input[index * size..][..size];
            let fill = |kept: &mut [u8]| match packing.whole_range(stack) {
                None => make(given, kept),
                Some(range) => {
                    let whole = &mut lock(&place.whole)[range];
                    make(given, whole);
                    Packing::cut(stack, whole, kept);
                }
            };
            // SAFETY: the row is claimed for this batch, and this field of it for this call.
            unsafe { place.write(&packing.kept.stacks[stack.index].record, fill) }
        })
    }

    /// Records a matmul's input: for each row, what the CPU kernel's own quantiser makes of it.
    pub fn matmul(&self, matrix: Matrix, rows: &[Row], input: &[u8]) -> Result<(), Misuse> {
        let Some(stack @ Stack { format, .. }) = self.stack_led_by(matrix)? else { return Ok(()) };
        self.write_records(stack, rows, (input, format.engine_bytes()), |row, record| format.encode(row, record))
    }

    /// Takes the finished records of a matmul's input, such as a device makes.
    pub fn records(&self, matrix: Matrix, rows: &[Row], records: &[u8]) -> Result<(), Misuse> {
        let Some(stack @ Stack { format, .. }) = self.stack_led_by(matrix)? else { return Ok(()) };
        let is_modelled = records.chunks_exact(format.bytes()).all(|record| format.rounding_of(record).is_some());
        self.require(is_modelled, "the engine used a matmul kernel that its numerics profile lacks")?;
        self.write_records(stack, rows, (records, format.bytes()), |given, record| record.copy_from_slice(given))
    }

    /// Records the residual that enters a layer, or the final norm.
    pub fn residual(&self, layer: usize, rows: &[Row], values: &[f32]) -> Result<(), Misuse> {
        let layout = &self.provider.packing.kept;
        let Some(segment) = layout.checkpoint_before(layer) else {
            return self.require(layer < layout.shape.layers, "the model has no such layer");
        };
        let width = layout.shape.width;
        self.require(rows.len().checked_mul(width) == Some(values.len()), "a residual has the wrong size")?;
        self.for_each_row(layout.stacks.len() + segment, rows, |index, place| {
            let copy = |checkpoint: &mut [u8]| checkpoint.copy_from_slice(values[index * width..][..width].as_bytes());
            // SAFETY: the row is claimed for this batch, and this field of it for this call.
            unsafe { place.write(&layout.checkpoints[segment], copy) }
        })
    }

    /// Records the experts that a layer's router chose for each row, in the order of their inputs to the Down matrices.
    pub fn experts(&self, layer: usize, rows: &[Row], experts: &[u32]) -> Result<(), Misuse> {
        let layout = &self.provider.packing.kept;
        let route = layout.routes.get(layer).ok_or_else(|| self.fail("the model has no experts in this layer"))?;
        let bytes = experts.as_bytes();
        self.require(
            rows.len().checked_mul(route.len()) == Some(bytes.len()),
            "a choice of experts has the wrong size",
        )?;
        self.for_each_row(layout.stacks.len() + layout.segments() + layer, rows, |index, place| {
            let copy = |record: &mut [u8]| record.copy_from_slice(&bytes[index * route.len()..][..route.len()]);
            // SAFETY: the row is claimed for this batch, and this field of it for this call.
            unsafe { place.write(route, copy) }
        })
    }

    /// [`Self::cache`], for types of 16 bits.
    pub fn attention(&self, layer: usize, rows: &[Row], keys: &[u16], values: &[u16]) -> Result<(), Misuse> {
        self.cache(layer, rows, keys.as_bytes(), values.as_bytes())
    }

    /// Records a layer's new K and V rows, head after head, as the cache holds them.
    pub fn cache(&self, layer: usize, rows: &[Row], keys: &[u8], values: &[u8]) -> Result<(), Misuse> {
        let layout = &self.provider.packing.kept;
        let (heads, cache) = (layout.shape.kv_heads, layout.setup.cache);
        let [key_size, value_size] = [cache.keys, cache.values].map(|kind| 2 * kind.words(layout.shape.head_size));
        self.require(layer < layout.shape.layers, "the model has no such layer")?;
        let fits = |bytes: &[u8], size: usize| rows.len().checked_mul(heads * size) == Some(bytes.len());
        self.require(fits(keys, key_size) && fits(values, value_size), "K or V has the wrong size")?;
        self.for_each_row(self.fields - layout.shape.layers + layer, rows, |index, &Place { ref page, row, .. }| {
            for head in 0..heads {
                let own = index * heads + head;
                let copy = |bytes: &mut [u8]| {
                    bytes[..key_size].copy_from_slice(&keys[own * key_size..][..key_size]);
                    bytes[key_size..].copy_from_slice(&values[own * value_size..][..value_size]);
                };
                // SAFETY: the row is claimed for this batch, and this field of it for this call.
                unsafe { page.write(page.kv_range(layer * heads + head, row..row + 1), copy) }
            }
        })
    }

    /// Ends the pass, after all its hooks have returned. If it was not `computed` to the end, its traces break.
    pub fn end(self, computed: bool) {
        let layout = &self.provider.packing.kept;
        let records = layout.stacks.iter().map(|stack| &stack.record).chain(&layout.checkpoints).chain(&layout.routes);
        let mut is_closing: Vec<_> = records.map(|range| range.start >= layout.closing().start).collect();
        is_closing.resize(self.fields, false);
        let has_all = |taken: &[AtomicBool], closing: bool| {
            taken
                .iter()
                .zip(&is_closing)
                .all(|(taken, &is_closing)| is_closing != closing || taken.load(Ordering::Relaxed))
        };

        for run in &self.runs {
            let (mut trace, rows) = (lock(&run.trace), run.taken.chunks(self.fields));
            if let Some(misuse) = self.misuse.get() {
                trace.fail(misuse);
            } else if !computed {
                trace.fail("the engine failed in a batch");
            } else if !rows.clone().all(|taken| has_all(taken, false)) {
                trace.fail("the engine left out a hook");
            }
            let recorded = rows.zip(&run.places).map(|(taken, place)| Recorded {
                closed: has_all(taken, true),
                whole: std::mem::take(&mut *lock(&place.whole)),
            });
            trace.finish(&self.provider, run.start, recorded.collect());
        }
    }
}
