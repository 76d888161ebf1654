//! Work on two cores, with no pool left behind in the caller's process.

/// The results of two jobs, which run at the same time if a thread can be had.
pub fn both<A, B: Send>(here: impl FnOnce() -> A, beside: impl Fn() -> B + Sync) -> (A, B) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, &beside);
        let first = here();
        let joined = thread.map_or_else(|_| Ok(beside()), |thread| thread.join());
        (first, joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
