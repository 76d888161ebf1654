//! The limits of `docs/limits.md`. Each input is handled under a cap on the heap and one on CPU time.

mod caps;
mod files;
mod requests;
mod responses;
mod schemas;
mod templates;
