//! Audits on more than one machine.

mod archive;
mod bucket;
mod desk;

pub use archive::{Options as ArchiveOptions, run as archive};
pub use desk::{Options as ServeOptions, run as serve};
