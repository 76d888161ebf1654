//! `cl_batch`: the hooks of one forward pass.

use crate::ffi::{self, Failure, cl_status};
use crate::provider::{MATRICES, cl_provider};
use protocol::model::{Matrix, Role};
use protocol::provider::{Batch, Row};
use std::ffi::c_void;
use std::mem::offset_of;

/// One forward pass. Its hooks neither allocate, wait nor hash, and pass over rows that are not traced. A hook that
/// is left out or given wrong data breaks the batch's traces, which the next cl_sample or cl_commit reports.
pub struct cl_batch(Batch);

/// What one row of a batch is.
#[repr(C)]
pub struct cl_row {
    /// The engine's sequence id.
    pub sequence: i32,
    /// The position in that sequence. A sequence's positions come in order, each once unless it held a dropped draft.
    pub position: u32,
    /// The token at that position.
    pub token: u32,
}

const _: () = assert!(
    size_of::<cl_row>() == size_of::<Row>()
        && offset_of!(cl_row, position) == offset_of!(Row, position)
        && offset_of!(cl_row, token) == offset_of!(Row, token)
);

fn matrix_of(layer: u32, matrix: u32) -> ffi::Result<Matrix> {
    let role = MATRICES.iter().position(|&known| known == matrix);
    let role = role.ok_or_else(|| Failure::argument("`matrix` is no CL_MATRIX_ constant"))?;
    Ok(Matrix::new(layer as usize, Role::ALL[role]))
}

/// Announces a forward pass. `*batch` is null if no row is traced. It may wait, for the hashing thread or the ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_batch_begin(
    provider: *const cl_provider,
    rows: *const cl_row,
    row_count: usize,
    batch: *mut *mut cl_batch,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(batch, || {
            let begun = ffi::shared(provider, "provider")?.0.begin_batch(ffi::slice(rows.cast(), row_count, "rows")?);
            Ok(begun.map_or(std::ptr::null_mut(), |batch| ffi::handle(cl_batch(batch))))
        })
    }
}

/// Ends and frees a batch once all its hooks have returned. `computed` is false if the pass failed. Batches end in
/// the order in which they began. Until then the engine may begin others and call cl_sample, but not cl_commit or
/// cl_request_fork for their sequences.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_batch_end(batch: *mut cl_batch, computed: bool) -> cl_status {
    ffi::guard(|| {
        // SAFETY: the caller's contract.
        if let Some(batch) = unsafe { ffi::reclaim(batch) } {
            batch.0.end(computed);
        }
        Ok(())
    })
}

/// Records a matmul's input. `input` holds `input_size` bytes: row after row as the kernel's own quantiser makes it,
/// in the form that cl_find_matmul names. After the last layer's K and V, only rows that yield logits are needed.
/// In a mixture of experts, a row for CL_MATRIX_DOWN holds the inputs of all the experts that ran, end to end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_matmul(
    batch: *const cl_batch,
    layer: u32,
    matrix: u32,
    rows: *const cl_row,
    row_count: usize,
    input: *const c_void,
    input_size: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, input) =
            (ffi::slice(rows.cast(), row_count, "rows")?, ffi::slice(input.cast(), input_size, "input")?);
        ffi::shared(batch, "batch")?.0.matmul(matrix_of(layer, matrix)?, rows, input).map_err(Failure::argument)
    })
}

/// In place of cl_trace_matmul, takes finished records, such as a device makes: `records_size` bytes in host memory,
/// row after row, in the form that the protocol gives for the provider's profile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_records(
    batch: *const cl_batch,
    layer: u32,
    matrix: u32,
    rows: *const cl_row,
    row_count: usize,
    records: *const c_void,
    records_size: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, records) =
            (ffi::slice(rows.cast(), row_count, "rows")?, ffi::slice(records.cast(), records_size, "records")?);
        ffi::shared(batch, "batch")?.0.records(matrix_of(layer, matrix)?, rows, records).map_err(Failure::argument)
    })
}

/// Records an attention block's new K (after RoPE) and V, as the f16 bits that the cache holds. Each array has `count`
/// elements: row after row, head after head.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_attention(
    batch: *const cl_batch,
    layer: u32,
    rows: *const cl_row,
    row_count: usize,
    keys: *const u16,
    values: *const u16,
    count: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, keys, values) = (
            ffi::slice(rows.cast(), row_count, "rows")?,
            ffi::slice(keys, count, "keys")?,
            ffi::slice(values, count, "values")?,
        );
        ffi::shared(batch, "batch")?.0.attention(layer as usize, rows, keys, values).map_err(Failure::argument)
    })
}

/// In place of cl_trace_attention, takes K and V of any of the cache's types: `keys_size` and `values_size` bytes, row
/// after row, head after head.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_cache(
    batch: *const cl_batch,
    layer: u32,
    rows: *const cl_row,
    row_count: usize,
    keys: *const c_void,
    keys_size: usize,
    values: *const c_void,
    values_size: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, keys, values) = (
            ffi::slice(rows.cast(), row_count, "rows")?,
            ffi::slice(keys.cast(), keys_size, "keys")?,
            ffi::slice(values.cast(), values_size, "values")?,
        );
        ffi::shared(batch, "batch")?.0.cache(layer as usize, rows, keys, values).map_err(Failure::argument)
    })
}

/// Records the experts that a layer's router chose: `count` numbers, row after row, each row's in the order of their
/// inputs to CL_MATRIX_DOWN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_experts(
    batch: *const cl_batch,
    layer: u32,
    rows: *const cl_row,
    row_count: usize,
    experts: *const u32,
    count: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, experts) = (ffi::slice(rows.cast(), row_count, "rows")?, ffi::slice(experts, count, "experts")?);
        ffi::shared(batch, "batch")?.0.experts(layer as usize, rows, experts).map_err(Failure::argument)
    })
}

/// Records the residual that enters a layer, or the final norm: `count` floats, row after row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_trace_residual(
    batch: *const cl_batch,
    layer: u32,
    rows: *const cl_row,
    row_count: usize,
    values: *const f32,
    count: usize,
) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        let (rows, values) = (ffi::slice(rows.cast(), row_count, "rows")?, ffi::slice(values, count, "values")?);
        ffi::shared(batch, "batch")?.0.residual(layer as usize, rows, values).map_err(Failure::argument)
    })
}
