//! Pointers, errors and panics: all that stands between C and safe Rust.

use protocol::Error;
use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum cl_status {
    /// It succeeded.
    CL_OK = 0,
    /// The caller broke a rule of the ABI.
    CL_ERROR_ARGUMENT = 1,
    /// A file, request or call is malformed or out of order. HTTP 400.
    CL_ERROR_INVALID = 2,
    /// The input uses a feature that cannot be verified. HTTP 400.
    CL_ERROR_UNSUPPORTED = 3,
    /// The trace ring has no room now. HTTP 503.
    CL_ERROR_BUSY = 4,
    /// No such receipt or matrix, or the audit window has passed. HTTP 404.
    CL_ERROR_NOT_FOUND = 5,
    /// The system, the engine or the library failed. HTTP 500.
    CL_ERROR_FAILED = 6,
}

/// Bytes that the library allocated. Text in them is not NUL-terminated.
#[repr(C)]
pub struct cl_bytes {
    /// The first byte.
    pub data: *mut u8,
    /// How many there are.
    pub size: usize,
}

impl cl_bytes {
    pub(crate) fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = Box::into_raw(bytes.into().into_boxed_slice());
        Self { data: bytes.cast(), size: bytes.len() }
    }
}

/// Frees the bytes, and empties the struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_bytes_free(bytes: *mut cl_bytes) {
    // SAFETY: the caller's contract.
    let Ok(bytes) = (unsafe { exclusive(bytes, "bytes") }) else { return };
    if !bytes.data.is_null() {
        // SAFETY: `cl_bytes::new` made it from this box.
        drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(bytes.data, bytes.size)) });
    }
    *bytes = cl_bytes { data: std::ptr::null_mut(), size: 0 };
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last error, valid until its next one.
#[unsafe(no_mangle)]
pub extern "C" fn cl_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) struct Failure(cl_status, String);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub fn argument(message: impl ToString) -> Self {
        Self(cl_status::CL_ERROR_ARGUMENT, message.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => cl_status::CL_ERROR_INVALID,
            Error::Unsupported(_) => cl_status::CL_ERROR_UNSUPPORTED,
            Error::Busy(_) => cl_status::CL_ERROR_BUSY,
            Error::NotFound(_) => cl_status::CL_ERROR_NOT_FOUND,
            Error::Failed(_) => cl_status::CL_ERROR_FAILED,
        };
        Self(status, error.to_string())
    }
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> cl_status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return cl_status::CL_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Failure(cl_status::CL_ERROR_FAILED, format!("a bug in libcommitllm: {}", cause.unwrap_or("a panic")))
        }
    };
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

/// Runs the body of an exported function that has one output.
pub(crate) unsafe fn guard_into<T>(output: *mut T, body: impl FnOnce() -> Result<T>) -> cl_status {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe { self::output(output) }?.write(body()?);
        Ok(())
    })
}

fn check<T>(pointer: *const T, name: &str) -> Result {
    match (pointer.is_null(), pointer.is_aligned()) {
        (true, _) => Err(Failure::argument(format!("`{name}` is null"))),
        (_, false) => Err(Failure::argument(format!("`{name}` is misaligned"))),
        _ => Ok(()),
    }
}

pub(crate) unsafe fn shared<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's contract, and the check.
    check(pointer, name).map(|()| unsafe { &*pointer })
}

pub(crate) unsafe fn exclusive<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's contract, and the check.
    check(pointer, name).map(|()| unsafe { &mut *pointer })
}

pub(crate) unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's contract.
    unsafe { exclusive(pointer.cast(), "the output") }
}

pub(crate) unsafe fn slice<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::argument(format!("the size of `{name}` is impossible")));
    }
    // SAFETY: the caller's contract, and the checks.
    check(pointer, name).map(|()| unsafe { std::slice::from_raw_parts(pointer, count) })
}

pub(crate) unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    // SAFETY: the caller's contract, and the check.
    check(pointer, name).map(|()| Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes())))
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's contract.
    unsafe { path(pointer, name) }?.to_str().ok_or_else(|| Failure::argument(format!("`{name}` is not UTF-8")))
}

pub(crate) unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's contract.
    (!pointer.is_null()).then(|| unsafe { text(pointer, name) }).transpose()
}

/// For a message that may quote a provider.
pub(crate) unsafe fn lossy_text<'a>(pointer: *const c_char) -> Option<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller's contract.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

/// A struct that starts with its own size. `older` lists the sizes that it has had, whose missing fields are zero.
pub(crate) unsafe fn sized<T>(pointer: *const T, older: &[usize], name: &str) -> Result<T> {
    // SAFETY: the caller's contract: at least the size is there.
    let size = *unsafe { shared(pointer.cast::<usize>(), name) }?;
    if size != size_of::<T>() && !older.contains(&size) {
        return Err(Failure::argument(format!("`{name}.size` is {size}, and this library expects {}", size_of::<T>())));
    }
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: that many bytes are there, and every field of such a struct may be zero.
    unsafe {
        pointer.cast::<u8>().copy_to_nonoverlapping(value.as_mut_ptr().cast(), size);
        Ok(value.assume_init())
    }
}

pub(crate) fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Takes back a handle, unless it is null.
pub(crate) unsafe fn reclaim<T>(handle: *mut T) -> Option<Box<T>> {
    // SAFETY: the caller's contract: `handle` made it.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })
}

pub(crate) unsafe fn free<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's contract.
        drop(unsafe { reclaim(handle) });
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        assert!(matches!(guard(|| panic!("on purpose")), cl_status::CL_ERROR_FAILED));
        // SAFETY: the message lives until the next error.
        assert_eq!(unsafe { CStr::from_ptr(cl_last_error()) }, c"a bug in libcommitllm: on purpose");
    }
}
