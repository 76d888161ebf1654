//! `cl_desk`: the routes under `/v1/commitllm/`.

use crate::ffi::{self, cl_bytes, cl_status};
use crate::opening::cl_opening;
use crate::provider::cl_provider;
use protocol::provider::{Answer, Desk};
use std::ffi::c_char;
use std::sync::Arc;

/// Answers audits. It needs no engine, so it goes on while a model sleeps or is unloaded.
pub struct cl_desk(Arc<Desk>);

/// An HTTP response.
#[repr(C)]
pub struct cl_answer {
    /// Its status.
    pub status: u32,
    /// Its body, of type `application/json`, unless there is an opening.
    pub json: cl_bytes,
    /// Null, or the body, of type `application/octet-stream`.
    pub opening: *mut cl_opening,
}

/// Gives the desk for a provider's own receipts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_desk_from_provider(provider: *const cl_provider, desk: *mut *mut cl_desk) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(desk, || Ok(ffi::handle(cl_desk(ffi::shared(provider, "provider")?.0.desk().clone())))) }
}

/// Makes a desk for all rings in a directory, whether or not their providers run. It reads each model from where its
/// provider had it, at the first audit. The directory and its signing key are created if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_desk_from_directory(directory: *const c_char, desk: *mut *mut cl_desk) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(desk, || Ok(ffi::handle(cl_desk(Desk::for_router(ffi::path(directory, "directory")?)?.into()))))
    }
}

/// Frees a desk. Its openings stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_desk_free(desk: *mut cl_desk) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(desk) }
}

/// Answers a request whose path has `/v1/commitllm/` in it. One that is wrong gives CL_OK and an error for the client.
/// Call it off the engine's threads, and behind the server's API key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_desk_answer(
    desk: *const cl_desk,
    method: *const c_char,
    path: *const c_char,
    body: *const u8,
    body_size: usize,
    answer: *mut cl_answer,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(answer, || {
            let (method, path) = (ffi::text(method, "method")?, ffi::path(path, "path")?.to_string_lossy());
            let (status, json, opening) =
                match ffi::shared(desk, "desk")?.0.answer(method, &path, ffi::slice(body, body_size, "body")?) {
                    Answer::Json(status, json) => (status, json, std::ptr::null_mut()),
                    Answer::Opening(opening) => (200, Vec::new(), ffi::handle(cl_opening(*opening))),
                };
            Ok(cl_answer { status: status.into(), json: cl_bytes::new(json), opening })
        })
    }
}

/// Its metrics, in Prometheus' text format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_desk_metrics(desk: *const cl_desk, text: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(text, || Ok(cl_bytes::new(ffi::shared(desk, "desk")?.0.metrics()))) }
}
