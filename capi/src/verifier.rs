//! `cl_verifier`: the client's side.

use crate::ffi::{self, Failure, cl_bytes, cl_status};
use protocol::model::Model;
use protocol::spec::Route;
use protocol::verifier::{Key, Outcome, Policy, Verdict, Verifier};
use protocol::wire::{Challenge, Exchange, Level};
use std::ffi::{c_char, c_void};
use std::io::Read;
use std::sync::Arc;

/// `/v1/chat/completions`
pub const CL_ROUTE_CHAT: u32 = 1;
/// `/v1/completions`
pub const CL_ROUTE_COMPLETION: u32 = 2;

pub(crate) fn route_of(route: u32) -> ffi::Result<Route> {
    match route {
        CL_ROUTE_CHAT => Ok(Route::Chat),
        CL_ROUTE_COMPLETION => Ok(Route::Completion),
        _ => Err(Failure::argument("`route` is no CL_ROUTE_ constant")),
    }
}

/// The most keys that one pass makes. All are in memory at once.
pub const CL_MAX_KEYS: usize = 500;

/// A random cell in every segment, with one KV head a layer, and one tail.
pub const CL_AUDIT_ROUTINE: u32 = 1;
/// The same with every head, and one producing position through all segments.
pub const CL_AUDIT_FULL: u32 = 2;
/// Every cell in a range of positions.
pub const CL_AUDIT_DEEP: u32 = 3;

pub(crate) fn level_of(level: u32, start: u32, end: u32) -> ffi::Result<Level> {
    match level {
        CL_AUDIT_ROUTINE => Ok(Level::Routine),
        CL_AUDIT_FULL => Ok(Level::Full),
        CL_AUDIT_DEEP => Ok(Level::Deep { start, end: if end == 0 { u32::MAX } else { end } }),
        _ => Err(Failure::argument("`level` is no CL_AUDIT_ constant")),
    }
}

/// Checks the responses of one model.
pub struct cl_verifier(pub(crate) Arc<Verifier>);

/// What a client demands of a provider, beyond a right answer.
#[repr(C)]
pub struct cl_policy {
    /// sizeof(cl_policy).
    pub size: usize,
    /// The 32 bytes of the only signing key to accept. Default: any.
    pub signer: *const u8,
    /// A provider's own chat template to expect, as Jinja source. Default: the model's.
    pub chat_template: *const c_char,
    /// A numerics profile to accept beside "ggml-cpu", such as "ggml-cuda". Default: none.
    pub allow_profile: *const c_char,
    /// The least time for which a receipt must stay open. Default: 30.
    pub min_window_seconds: u32,
    /// The smallest context that may end a reply early. Default: only the model's own.
    pub min_context: u32,
    /// The coarsest KV cache to accept: "bf16", "q8_0" or "q4_0". Default: only "f16" and "f32".
    pub allow_kv_type: *const c_char,
}

/// A request and its response, as the client saw them.
#[repr(C)]
pub struct cl_exchange {
    /// sizeof(cl_exchange).
    pub size: usize,
    /// A CL_ROUTE_ constant.
    pub route: u32,
    /// The body that was sent.
    pub request: *const u8,
    /// Its size.
    pub request_size: usize,
    /// The whole body that came back, streamed or not.
    pub response: *const u8,
    /// Its size.
    pub response_size: usize,
    /// When it had all come, in Unix seconds.
    pub received_at: u64,
}

/// A verdict in a word.
#[repr(C)]
pub enum cl_outcome {
    /// What a zeroed cl_verdict holds. No call gives it.
    #[allow(dead_code, reason = "it is for C")]
    CL_NO_VERDICT = 0,
    /// The receipt holds, and so does all that the audit opened.
    CL_VERIFIED = 1,
    /// The provider did not do what it claims, or did not show it.
    CL_REJECTED = 2,
    /// The response uses something that this verifier does not accept.
    CL_UNSUPPORTED = 3,
    /// The receipt holds, which says nothing about the weights.
    CL_UNAUDITED = 4,
}

/// What a check or an audit found.
#[repr(C)]
pub struct cl_verdict {
    /// In a word.
    pub outcome: cl_outcome,
    /// In full: the object that `commitllm verify --json` prints.
    pub json: cl_bytes,
}

/// Fills `buffer` with up to `size` bytes and returns how many: 0 at the end, less on an error.
pub type cl_reader = Option<unsafe extern "C" fn(user_data: *mut c_void, buffer: *mut u8, size: usize) -> isize>;

impl From<Verdict> for cl_verdict {
    fn from(verdict: Verdict) -> Self {
        let outcome = match verdict.verdict {
            Outcome::Verified => cl_outcome::CL_VERIFIED,
            Outcome::Rejected => cl_outcome::CL_REJECTED,
            Outcome::Unsupported => cl_outcome::CL_UNSUPPORTED,
            Outcome::Unaudited => cl_outcome::CL_UNAUDITED,
        };
        Self { outcome, json: cl_bytes::new(serde_json::to_vec(&verdict).expect("a verdict always encodes")) }
    }
}

unsafe fn exchange_of(exchange: *const cl_exchange) -> ffi::Result<Exchange> {
    // SAFETY: the caller's contract.
    unsafe {
        let given = ffi::sized(exchange, &[], "exchange")?;
        Ok(Exchange {
            route: route_of(given.route)?,
            request: ffi::slice(given.request, given.request_size, "request")?.into(),
            response: ffi::slice(given.response, given.response_size, "response")?.into(),
            received_at: given.received_at,
        })
    }
}

unsafe fn with_policy(mut verifier: Verifier, policy: *const cl_policy) -> ffi::Result<*mut cl_verifier> {
    if !policy.is_null() {
        // SAFETY: the caller's contract.
        let (given, defaults) = (
            unsafe { ffi::sized(policy, &[std::mem::offset_of!(cl_policy, allow_kv_type)], "policy") }?,
            Policy::default(),
        );
        // SAFETY: the caller's contract.
        if let Some(source) = unsafe { ffi::optional_text(given.chat_template, "chat_template") }? {
            verifier.pin_template(source)?;
        }
        // SAFETY: the caller's contract.
        let allowed = unsafe { ffi::optional_text(given.allow_profile, "allow_profile") }?;
        // SAFETY: the caller's contract.
        let kv_type = unsafe { ffi::optional_text(given.allow_kv_type, "allow_kv_type") }?;
        verifier.policy = Policy {
            allowed_kv_type: kv_type.map_or(Ok(defaults.allowed_kv_type), str::parse)?,
            allowed_profile: allowed.map_or(Ok(defaults.allowed_profile), str::parse)?,
            // SAFETY: the caller's contract.
            signer: unsafe { given.signer.cast::<[u8; 32]>().as_ref() }.copied(),
            min_window: if given.min_window_seconds == 0 {
                defaults.min_window
            } else {
                given.min_window_seconds.into()
            },
            min_context: if given.min_context == 0 { defaults.min_context } else { given.min_context },
        };
    }
    Ok(ffi::handle(cl_verifier(verifier.into())))
}

/// Makes a verifier key for a GGUF file, on all cores. Keep it secret: a provider who has it can forge openings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_keygen(model_path: *const c_char, key: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { cl_keygen_many(model_path, 1, key) }
}

/// Makes `count` keys, each with a secret of its own, in one pass over the weights. `keys` has room for that many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_keygen_many(model_path: *const c_char, count: usize, keys: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe {
        ffi::output(keys)?;
        if !(1..=CL_MAX_KEYS).contains(&count) {
            return Err(Failure::argument(format!("`count` must be from 1 to {}", CL_MAX_KEYS)));
        }
        let model = Model::stream(ffi::path(model_path, "model_path")?, &|_, _| {})?;
        for (index, key) in Key::generate_many(&model, count, &|_, _| {})?.into_iter().enumerate() {
            keys.add(index).write(cl_bytes::new(&key.encode()[..]));
        }
        Ok(())
    })
}

/// Makes a verifier from the bytes of a key. `policy` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_verifier_from_key(
    key: *const u8,
    key_size: usize,
    policy: *const cl_policy,
    verifier: *mut *mut cl_verifier,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(verifier, || {
            with_policy(Verifier::from_key(Key::decode(ffi::slice(key, key_size, "key")?)?)?, policy)
        })
    }
}

/// Makes a verifier that computes products from the weights, and needs no secret. `policy` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_verifier_from_model(
    model_path: *const c_char,
    policy: *const cl_policy,
    verifier: *mut *mut cl_verifier,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(verifier, || {
            with_policy(Verifier::from_model(Model::open(ffi::path(model_path, "model_path")?, &|_, _| {})?), policy)
        })
    }
}

/// Frees a verifier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_verifier_free(verifier: *mut cl_verifier) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(verifier) }
}

/// Completes an OpenAI-style request body with a fresh nonce and every setting that it leaves open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_prepare(
    verifier: *const cl_verifier,
    route: u32,
    body: *const u8,
    body_size: usize,
    request: *mut cl_bytes,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(request, || {
            Ok(cl_bytes::new(
                ffi::shared(verifier, "verifier")?.0.prepare(route_of(route)?, ffi::slice(body, body_size, "body")?)?,
            ))
        })
    }
}

/// Checks a response against its receipt alone. At best that gives CL_UNAUDITED, and only then is it worth a challenge.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_check(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    verdict: *mut cl_verdict,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(verdict, || Ok(ffi::shared(verifier, "verifier")?.0.check(&exchange_of(exchange)?)?.into()))
    }
}

/// Draws a challenge: the JSON body to send to `/v1/commitllm/open`. `level` is a CL_AUDIT_ constant. A deep audit
/// covers the positions from `start` up to `end`, where an `end` of 0 means all the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_challenge(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    level: u32,
    start: u32,
    end: u32,
    challenge: *mut cl_bytes,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(challenge, || {
            let level = level_of(level, start, end)?;
            Ok(cl_bytes::new(ffi::shared(verifier, "verifier")?.0.challenge(&exchange_of(exchange)?, level)?.1))
        })
    }
}

/// The most bytes that the opening for a challenge can have, which lies within a few percent of its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_opening_size(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    challenge: *const u8,
    challenge_size: usize,
    size: *mut u64,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(size, || {
            let (challenge, _) = Challenge::from_body(ffi::slice(challenge, challenge_size, "challenge")?)?;
            Ok(ffi::shared(verifier, "verifier")?.0.opening_limit(&exchange_of(exchange)?, &challenge)?)
        })
    }
}

unsafe fn verify(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    challenge: &[u8],
    opening: impl Read,
) -> ffi::Result<cl_verdict> {
    // SAFETY: the caller's contract.
    let (verifier, exchange) = unsafe { (&ffi::shared(verifier, "verifier")?.0, exchange_of(exchange)?) };
    Ok(verifier.verify(&exchange, &Challenge::from_body(challenge)?.0, opening, &|_, _| {})?.into())
}

/// Checks a response and the opening that a challenge asked for, without any I/O. If the audit request failed, pass an
/// empty opening. Whatever the provider did wrong gives CL_OK and a verdict: errors are the caller's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_verify(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    challenge: *const u8,
    challenge_size: usize,
    opening: *const u8,
    opening_size: usize,
    verdict: *mut cl_verdict,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(verdict, || {
            verify(
                verifier,
                exchange,
                ffi::slice(challenge, challenge_size, "challenge")?,
                ffi::slice(opening, opening_size, "opening")?,
            )
        })
    }
}

struct Callback<F>(F);

impl<F: FnMut(&mut [u8]) -> isize> Read for Callback<F> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = usize::try_from(self.0(buffer)).ok().filter(|&count| count <= buffer.len());
        count.ok_or_else(|| std::io::Error::other("reading it failed"))
    }
}

pub(crate) unsafe fn reader_of(read: cl_reader, user_data: *mut c_void) -> ffi::Result<impl Read> {
    let read = read.ok_or_else(|| Failure::argument("`read` is null"))?;
    // SAFETY: the caller's contract.
    Ok(Callback(move |buffer: &mut [u8]| unsafe { read(user_data, buffer.as_mut_ptr(), buffer.len()) }))
}

/// cl_verify for an opening too large to hold, which `read` supplies on the calling thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_verify_stream(
    verifier: *const cl_verifier,
    exchange: *const cl_exchange,
    challenge: *const u8,
    challenge_size: usize,
    read: cl_reader,
    user_data: *mut c_void,
    verdict: *mut cl_verdict,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(verdict, || {
            let opening = reader_of(read, user_data)?;
            verify(verifier, exchange, ffi::slice(challenge, challenge_size, "challenge")?, opening)
        })
    }
}
