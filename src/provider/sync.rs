//! The locks and atomics that the ring is built on. Unit tests get loom's, and run them through every interleaving.

#[cfg(test)]
pub use loom::sync::{Mutex, MutexGuard, atomic::AtomicUsize};
#[cfg(not(test))]
pub use std::sync::{Mutex, MutexGuard, atomic::AtomicUsize};

/// A panic elsewhere must not stop the provider: a trace that it left incomplete fails its own checks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
