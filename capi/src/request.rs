//! `cl_request`: the prompt, sampler and reply of one request with a nonce.

use crate::ffi::{self, Failure, cl_bytes, cl_status};
use crate::provider::cl_provider;
use crate::verifier::route_of;
use protocol::provider::{Prefix, Session};
use protocol::spec::{Job, Request};
use std::ffi::c_char;

/// One choice of a request that gets a receipt: cl_request_start or cl_request_fork, cl_sample until it is done, then cl_commit.
pub struct cl_request(Session);

/// What an engine needs to know of a request.
#[repr(C)]
pub struct cl_request_info {
    /// The tokens to evaluate, valid as long as the request.
    pub prompt: *const u32,
    /// How many there are.
    pub prompt_length: usize,
    /// How many choices the request has. cl_request_new gives the first, and cl_request_choice the others.
    pub choices: u32,
    /// Whether the response is `text/event-stream`, and not `application/json`.
    pub stream: bool,
    /// Whether the client allows a cached prefix.
    pub reuse_prefix: bool,
}

/// What came of one set of logits.
#[repr(C)]
pub struct cl_step {
    /// The token to evaluate next.
    pub token: u32,
    /// Whether the reply is over. Then the token is not evaluated.
    pub done: bool,
    /// Bytes to send to the client now: none unless the response is streamed.
    pub chunk: cl_bytes,
}

/// Whether a request body asks for a receipt. An engine refuses such a request on any route that cannot give one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_wants_receipt(body: *const u8, body_size: usize, wants: *mut bool) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(wants, || Ok(Request::is_in(ffi::slice(body, body_size, "body")?))) }
}

/// Parses a request body, and renders and tokenises its prompt. `*request` is null if it asks for no receipt, and the
/// engine then serves it as usual.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_new(
    provider: *const cl_provider,
    route: u32,
    body: *const u8,
    body_size: usize,
    request: *mut *mut cl_request,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(request, || {
            let session =
                ffi::shared(provider, "provider")?.0.accept(route_of(route)?, ffi::slice(body, body_size, "body")?)?;
            Ok(session.map_or(std::ptr::null_mut(), |session| ffi::handle(cl_request(session))))
        })
    }
}

/// Gives another choice of the same request. The receipt needs each of them, once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_choice(
    request: *const cl_request,
    index: u32,
    choice: *mut *mut cl_request,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(choice, || {
            Ok(ffi::handle(cl_request(ffi::shared(request, "request")?.0.choice(index as usize)?)))
        })
    }
}

/// Frees a request, and stops tracing its sequence. A receipt that it gave can still be opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_free(request: *mut cl_request) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(request) }
}

/// Gives the prompt, and how the response is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_describe(request: *const cl_request, info: *mut cl_request_info) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(info, || {
            let session = &ffi::shared(request, "request")?.0;
            let Job { prompt, output, .. } = session.job();
            Ok(cl_request_info {
                prompt: prompt.as_ptr(),
                prompt_length: prompt.len(),
                choices: output.choices,
                stream: session.is_streamed(),
                reuse_prefix: session.may_reuse_prefix(),
            })
        })
    }
}

/// Gives the id that the receipt will have, for the response's `x-receipt-id` header.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_receipt_id(request: *const cl_request, id: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(id, || Ok(cl_bytes::new(ffi::shared(request, "request")?.0.receipt_id().to_string()))) }
}

/// Reserves room in the ring, and starts to trace a sequence. If its cache still holds the first `cached_positions`
/// of an earlier request, pass the id that cl_commit gave for that one; otherwise pass zeros. The engine keeps
/// `*reused_positions` of them and computes all later ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_start(
    request: *mut cl_request,
    sequence: i32,
    cached_trace: u64,
    cached_positions: u32,
    reused_positions: *mut u32,
) -> cl_status {
    let prefix = Prefix { trace: cached_trace, positions: cached_positions as usize };
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(reused_positions, || Ok(ffi::exclusive(request, "request")?.0.start(sequence, prefix)? as u32))
    }
}

/// In place of cl_request_start, for a sequence that the engine copied from another choice's. That one's prompt has
/// been evaluated and not yet sampled from, and its logits serve both.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_fork(
    request: *mut cl_request,
    sequence: i32,
    from: *const cl_request,
) -> cl_status {
    if std::ptr::eq(request, from) {
        return ffi::guard(|| Err(Failure::argument("`request` and `from` are the same")));
    }
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe { Ok(ffi::exclusive(request, "request")?.0.fork(sequence, &ffi::shared(from, "from")?.0)?) })
}

/// Before each batch of a reply: makes room for up to `wanted` more positions, without waiting. If `*granted` is 0,
/// leave the sequence out of the batch and ask again. Without this call, cl_batch_begin waits for room. It gives
/// CL_ERROR_BUSY only if the ring is filled by replies that all wait; ending this one lets the others go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_request_reserve(request: *mut cl_request, wanted: u32, granted: *mut u32) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(granted, || Ok(ffi::exclusive(request, "request")?.0.reserve(wanted as usize)? as u32)) }
}

/// Draws the next token from the last position's logits, in place of the engine's own sampler. A batch may hold draft
/// tokens after that position, and must then have ended. While the drawn token equals the next draft, call this again
/// with that draft's logits. Otherwise the remaining drafts are dropped, and their positions come again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_sample(
    request: *mut cl_request,
    logits: *const f32,
    count: usize,
    step: *mut cl_step,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(step, || {
            let step = ffi::exclusive(request, "request")?.0.sample(ffi::slice(logits, count, "logits")?)?;
            Ok(cl_step { token: step.token, done: step.done, chunk: cl_bytes::new(step.chunk) })
        })
    }
}

/// Seals the trace of a finished reply, and gives its id and more bytes to send. For the last choice to end, those
/// complete the response, with the signed receipt. `extra` is null, or a JSON object of top-level fields to add, such as
/// timings; clients do not check those.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_commit(
    request: *mut cl_request,
    extra: *const c_char,
    trace: *mut u64,
    response: *mut cl_bytes,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(response, || {
            let extra = ffi::optional_text(extra, "extra")?.unwrap_or("{}");
            let extra = serde_json::from_str(extra)
                .map_err(|error| Failure::argument(format!("`extra` is no JSON object: {error}")))?;
            let trace = ffi::output(trace)?;
            let (id, rest) = ffi::exclusive(request, "request")?.0.commit(extra)?;
            trace.write(id);
            Ok(cl_bytes::new(rest))
        })
    }
}
