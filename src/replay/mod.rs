//! The one forward pass, over a source of exact products.
//!
//! The opener runs it to learn each matmul's input and sends the products. The verifier runs it to check them, and
//! to hold every committed value to its bound.

mod attention;
pub mod bridge;
mod cache;
mod ceiling;
mod cell;
mod experts;
mod heads;
mod layout;
mod products;
mod profile;
mod record;
mod rope;
pub mod rounding;
mod tail;

pub use bridge::Bounded;
pub use cache::{Cache, CacheType};
pub use ceiling::is_below_ceiling;
pub use cell::{Cell, Replay};
pub use experts::Routing;
pub use heads::{Heads, KvContext};
pub use layout::{Layout, PAGE_POSITIONS, Setup, Site, Stack};
pub use products::Products;
pub use profile::{Errors, Profile};
pub use record::{Format, Rounding};
pub use rope::check_system_rope;
pub use tail::check_tail;

use crate::math::float;
use crate::math::grid::GridInput;

/// A comparison between the replay and what the engine committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// A matmul input's record is a valid rounding of the replayed value.
    Rounding,
    /// The experts that ran are the router's best.
    Routing,
    /// The K and V rows of one head.
    Kv,
    /// The attention output of the query heads that share one KV head.
    Attention,
    /// The residual at the end of a segment.
    Residual,
}

/// Supplies a replay with products, and hears how its comparisons came out.
pub trait Witness {
    /// What ends a replay early.
    type Stop;

    /// Fills `products` with the exact product of a stack and its input.
    fn multiply(&mut self, stack: &Stack, input: &GridInput, products: &mut [i64]) -> Result<(), Self::Stop>;

    /// Hears that `count` comparisons of one kind used at most `share` of their bounds. They hold only if
    /// `share <= 1.0`, which NaN is not.
    fn judge(&mut self, bound: Bound, layer: usize, count: usize, share: f64) -> Result<(), Self::Stop>;
}

/// Engines flush or underflow below this, and it keeps a bound from being zero.
const FLOOR: f64 = 1e-30;

/// How much of `bound` is used by a value that lies `excess` beyond what rounding explains. NaN if either is NaN or
/// the bound is infinite.
#[inline(always)]
fn share(excess: f64, bound: f64) -> f64 {
    float::larger(excess / (bound + FLOOR) + bound * 0.0, 0.0)
}
