//! The tests that need what `make test` builds: the real engine is their oracle.

#[path = "../support/mod.rs"]
mod support;

mod abi;
mod cheats;
mod command;
mod honest;
mod hooks;
mod models;
mod replies;
mod serving;
mod simd;
mod tampering;
mod templates;
mod text;
