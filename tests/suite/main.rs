//! The tests that need what `make test` builds: the real engine is their oracle.

#[path = "../support/mod.rs"]
mod support;

mod abi;
mod cheats;
mod command;
mod cuda;
mod detection;
mod draws;
mod honest;
mod hooks;
mod models;
mod replies;
mod serving;
mod simd;
mod soak;
mod splices;
mod tampering;
mod templates;
mod text;
mod tolerance;
