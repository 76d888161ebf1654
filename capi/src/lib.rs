//! libcommitllm's C ABI. `capi/preamble.h` states the rules that hold for every function.

#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(clippy::missing_safety_doc, reason = "the preamble states the contract once")]

#[cfg(feature = "provider")]
mod batch;
mod client;
#[cfg(feature = "provider")]
mod desk;
mod ffi;
#[cfg(feature = "provider")]
mod opening;
#[cfg(feature = "provider")]
mod provider;
#[cfg(feature = "provider")]
mod request;
mod verifier;
