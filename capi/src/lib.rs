//! libcommitllm's C ABI. `capi/preamble.h` states the rules that hold for every function.

#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(clippy::missing_safety_doc, reason = "the preamble states the contract once")]

mod batch;
mod desk;
mod ffi;
mod opening;
mod provider;
mod request;
mod verifier;
