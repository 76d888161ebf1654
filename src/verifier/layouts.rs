//! The layout for each way in which a provider can be set up, made when a receipt first names it.

use crate::model::Description;
use crate::replay::{CacheType, Layout, Profile, Setup};
use crate::wire::{Receipt, Specs};
use std::sync::OnceLock;

const TYPES: usize = CacheType::ALL.len();

/// By type of K, type of V, and RoPE factors.
type OfProfile = [[[OnceLock<Layout>; 2]; TYPES]; TYPES];

#[derive(Default)]
pub struct Layouts(Box<[OfProfile; Profile::ALL.len()]>);

impl Layouts {
    /// A profile or a cache that is unknown, or does not suit the model, counts as the strictest.
    pub fn of(&self, model: &Description, receipt: &Receipt) -> &Layout {
        let spec = serde_json::from_str::<Specs>(&receipt.specs).ok().map(|specs| specs.model);
        let profile = spec.as_ref().and_then(|spec| spec.profile.parse().ok()).unwrap_or(Profile::GgmlCpu);
        let setup = spec.and_then(|spec| Setup::new(model, spec.kv_type.parse().ok()?, receipt.context).ok());
        let setup @ Setup { cache, long_rope } = setup.unwrap_or_default();
        self.0[profile as usize][cache.keys as usize][cache.values as usize][usize::from(long_rope)]
            .get_or_init(|| Layout { setup, ..Layout::new(model, profile) })
    }
}
