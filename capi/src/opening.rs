//! `cl_opening`: the answer to one challenge.

use crate::ffi::{self, cl_bytes, cl_status};
use crate::provider::cl_provider;
use protocol::provider::Opening;

/// An opening under way. It is served to its end, whenever its receipt's window closes.
pub struct cl_opening(pub(crate) Opening);

/// Accepts the body of an audit request, as cl_challenge made it. The work is done by cl_opening_next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_open(
    provider: *const cl_provider,
    body: *const u8,
    body_size: usize,
    opening: *mut *mut cl_opening,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(opening, || {
            Ok(ffi::handle(cl_opening(
                ffi::shared(provider, "provider")?.0.open(ffi::slice(body, body_size, "body")?)?,
            )))
        })
    }
}

/// Computes the next piece to send. An empty one marks the end. After an error, end the body too: the pieces
/// so far tell the client the cause. Call it off the engine's threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_opening_next(opening: *mut cl_opening, piece: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(piece, || {
            Ok(cl_bytes::new(ffi::exclusive(opening, "opening")?.0.next().transpose()?.unwrap_or_default()))
        })
    }
}

/// Frees an opening.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_opening_free(opening: *mut cl_opening) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(opening) }
}
