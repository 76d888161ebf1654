//! The tests that need what `make test` builds: the real engine is their oracle.

#[path = "../support/mod.rs"]
mod support;

mod abi;
mod bindings;
mod caches;
mod cheats;
mod command;
mod compact;
mod crowd;
mod cuda;
mod detection;
mod draws;
mod families;
mod fleet;
mod honest;
mod hooks;
mod keys;
mod models;
mod production;
mod proxy;
mod replies;
mod sdks;
mod serving;
mod simd;
mod soak;
mod splices;
mod tampering;
mod templates;
mod text;
mod tolerance;
mod w8a8;
mod weight_types;
mod window;
