//! `cl_client` and `cl_call`: all that the proxy does, short of the network.

use crate::ffi::{self, Failure, cl_bytes, cl_bytes_free, cl_status};
use crate::verifier::{cl_reader, cl_verifier, level_of, reader_of};
use protocol::client::{Action, Call, Client, Delivery, Settings};
use std::ffi::{c_char, c_void};
use std::sync::Arc;

/// Checks every response of any number of providers, audits some, and remembers who was caught.
pub struct cl_client(Arc<Client>);

/// One request of an application. Freeing it early accuses nobody.
pub struct cl_call(Call);

/// How a client audits.
#[repr(C)]
pub struct cl_client_config {
    /// sizeof(cl_client_config).
    pub size: usize,
    /// Holds providers' signing keys and standing, and the bundles of rejections. It is created if need be. Required.
    pub directory: *const c_char,
    /// The share of responses to audit, up to 1. Less than zero means none. Default: 0.05.
    pub audit_rate: f64,
    /// The largest opening to fetch. A response whose routine audit would be larger is unsupported. Default: any.
    pub byte_budget: u64,
    /// A CL_AUDIT_ constant. Where a receipt or the budget allows less, an audit opens the most that they do.
    /// Default: routine.
    pub level: u32,
    /// Whether streamed text waits for the verdict too.
    pub hold: bool,
}

/// The verifier for one model.
#[repr(C)]
pub struct cl_client_model {
    /// The `model` of its requests. An empty one serves all that name no other.
    pub name: *const c_char,
    /// The client keeps a share of it.
    pub verifier: *const cl_verifier,
}

/// What to do next. Each request carries the application's own headers, and follows no redirect.
#[repr(C)]
pub enum cl_action_kind {
    /// The request generates nothing: pass it on as it is. The call is over.
    CL_PASS = 1,
    /// POST `body` to the application's URL. Report with cl_call_head, cl_call_feed and cl_call_end.
    CL_SEND = 2,
    /// After `delay_ms`, POST `body` to `url`, and report with cl_call_opening. Go on even if the application has left:
    /// an audit that a provider can outwait catches nobody.
    CL_AUDIT = 3,
    /// Give the application `status`, `headers` and `body`, or only `body` once a stream has begun. Then POST `release`
    /// to `url`, unless that is empty; its answer does not matter. The call is over.
    CL_DELIVER = 4,
}

/// A step of a call. Fields that its kind does not name are empty.
#[repr(C)]
pub struct cl_action {
    /// What to do.
    pub kind: cl_action_kind,
    /// An HTTP status.
    pub status: u32,
    /// Where to POST.
    pub url: cl_bytes,
    /// What to send or deliver.
    pub body: cl_bytes,
    /// A JSON object of names and values.
    pub headers: cl_bytes,
    /// Lets the provider free the trace.
    pub release: cl_bytes,
    /// CL_DELIVER: a JSON object with `result`, `message`, `provider`, `time`, `verdict` and `bundle`.
    pub report: cl_bytes,
    /// How long to wait first.
    pub delay_ms: u64,
    /// CL_AUDIT: after how long to give up on the request and its answer.
    pub timeout_ms: u64,
    /// CL_AUDIT: the most bytes that the opening can have.
    pub opening_size: u64,
}

impl From<Action> for cl_action {
    fn from(action: Action) -> Self {
        use cl_action_kind::*;
        let [url, body, headers, release, report] = [(); 5].map(|()| cl_bytes::new([]));
        let empty = Self {
            kind: CL_PASS,
            status: 0,
            url,
            body,
            headers,
            release,
            report,
            delay_ms: 0,
            timeout_ms: 0,
            opening_size: 0,
        };
        match action {
            Action::Pass => empty,
            Action::Send(body) => Self { kind: CL_SEND, body: cl_bytes::new(body), ..empty },
            Action::Audit(url, attempt) => Self {
                kind: CL_AUDIT,
                url: cl_bytes::new(url),
                body: cl_bytes::new(attempt.body),
                delay_ms: attempt.delay.as_millis() as u64,
                timeout_ms: attempt.timeout.as_millis() as u64,
                opening_size: attempt.size,
                ..empty
            },
            Action::Deliver(delivery) => {
                let Delivery { status, headers, body, release, report } = *delivery;
                let (url, release) = release.unwrap_or_default();
                Self {
                    kind: CL_DELIVER,
                    status: status.into(),
                    url: cl_bytes::new(url),
                    body: cl_bytes::new(body),
                    headers: cl_bytes::new(serde_json::Value::from_iter(headers).to_string()),
                    release: cl_bytes::new(release),
                    report: cl_bytes::new(serde_json::to_vec(&report).expect("a report always encodes")),
                    ..empty
                }
            }
        }
    }
}

/// Frees an action's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_action_free(action: *mut cl_action) {
    // SAFETY: the caller's contract.
    unsafe {
        if let Ok(cl_action { url, body, headers, release, report, .. }) = ffi::exclusive(action, "action") {
            [url, body, headers, release, report].into_iter().for_each(|bytes| cl_bytes_free(bytes));
        }
    }
}

/// Makes a client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_client_new(
    config: *const cl_client_config,
    models: *const cl_client_model,
    model_count: usize,
    client: *mut *mut cl_client,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(client, || {
            let given = ffi::sized(config, &[], "config")?;
            let defaults = Settings::new(ffi::path(given.directory, "directory")?.into());
            let settings = Settings {
                audit_rate: if given.audit_rate == 0.0 {
                    defaults.audit_rate
                } else {
                    given.audit_rate.clamp(0.0, f64::MAX)
                },
                byte_budget: if given.byte_budget == 0 { defaults.byte_budget } else { given.byte_budget },
                level: if given.level == 0 { defaults.level } else { level_of(given.level, 0, 0)? },
                hold: given.hold,
                ..defaults
            };
            let verifiers = ffi::slice(models, model_count, "models")?.iter().map(|model| {
                Ok((ffi::text(model.name, "name")?.into(), ffi::shared(model.verifier, "verifier")?.0.clone()))
            });
            Ok(ffi::handle(cl_client(Client::new(settings, verifiers.collect::<ffi::Result<_>>()?)?)))
        })
    }
}

/// Frees a client. Its calls stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_client_free(client: *mut cl_client) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(client) }
}

/// Forgets a provider's refusal and its signing key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_client_clear(client: *const cl_client, url: *const c_char) -> cl_status {
    // SAFETY: the caller's contract.
    ffi::guard(|| unsafe { Ok(ffi::shared(client, "client")?.0.ledger().clear(ffi::text(url, "url")?)?) })
}

/// Begins a call with an application's request. `*call` is null unless the action is CL_SEND. A request that is wrong
/// gives CL_OK and an error to deliver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_new(
    client: *const cl_client,
    method: *const c_char,
    url: *const c_char,
    body: *const u8,
    body_size: usize,
    call: *mut *mut cl_call,
    action: *mut cl_action,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(action, || {
            let (client, call, body) =
                (&ffi::shared(client, "client")?.0, ffi::output(call)?, ffi::slice(body, body_size, "body")?);
            let (action, begun) = client.call(ffi::text(method, "method")?, ffi::text(url, "url")?, body);
            call.write(begun.map_or(std::ptr::null_mut(), |begun| ffi::handle(cl_call(begun))));
            Ok(action.into())
        })
    }
}

/// Frees a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_free(call: *mut cl_call) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(call) }
}

/// Takes the response's status. If `*begin_stream`, give the application status 200 and `text/event-stream` now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_head(call: *mut cl_call, status: u32, begin_stream: *mut bool) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(begin_stream, || {
            Ok(ffi::exclusive(call, "call")?
                .0
                .head(status.try_into().map_err(|_| Failure::argument("`status` is no HTTP status"))?))
        })
    }
}

/// Takes more of the response, and gives what to pass on now. Without `*wants_more`, go on to cl_call_end. Read the
/// response as fast as it comes, however slow the application is, since the window runs meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_feed(
    call: *mut cl_call,
    bytes: *const u8,
    size: usize,
    passed: *mut cl_bytes,
    wants_more: *mut bool,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(passed, || {
            let wants_more = ffi::output(wants_more)?;
            let passed = ffi::exclusive(call, "call")?.0.feed(ffi::slice(bytes, size, "bytes")?);
            wants_more.write(passed.is_some());
            Ok(cl_bytes::new(passed.unwrap_or_default()))
        })
    }
}

/// Takes the end of the response. `failure` is null, or says why it did not come or broke off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_end(call: *mut cl_call, failure: *const c_char, action: *mut cl_action) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(action, || Ok(ffi::exclusive(call, "call")?.0.end(ffi::lossy_text(failure).as_deref()).into()))
    }
}

/// Takes the answer to CL_AUDIT, which `read` supplies on the calling thread. If none came with status 200, `failure`
/// says why; otherwise it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_call_opening(
    call: *mut cl_call,
    read: cl_reader,
    user_data: *mut c_void,
    failure: *const c_char,
    action: *mut cl_action,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(action, || {
            let answer = match ffi::lossy_text(failure) {
                Some(cause) => Err(cause.into()),
                None => Ok(reader_of(read, user_data)?),
            };
            Ok(ffi::exclusive(call, "call")?.0.opening(answer).into())
        })
    }
}
