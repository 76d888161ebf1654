//! Runs work under caps. Exceeding one ends the process, with `memory allocation failed` or SIGXCPU.

use cap::Cap;
use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const CPU_SECONDS: u64 = 30;

/// The caps are those of the whole process, so one test has them at a time.
pub struct Caps {
    _turn: MutexGuard<'static, ()>,
    heap: usize,
}

/// Allows this much more CPU time, or without a number all that the process may have.
fn allow_cpu(seconds: Option<u64>) {
    let (mut used, mut limit) = (libc::timespec::default(), libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    // SAFETY: each call gets a valid structure of its type.
    unsafe {
        assert_eq!(libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut used), 0);
        assert_eq!(libc::getrlimit(libc::RLIMIT_CPU, &mut limit), 0);
        limit.rlim_cur = seconds.map_or(u64::MAX, |seconds| used.tv_sec as u64 + seconds).min(limit.rlim_max);
        assert_eq!(libc::setrlimit(libc::RLIMIT_CPU, &limit), 0);
    }
}

struct Lift;

impl Drop for Lift {
    fn drop(&mut self) {
        HEAP.set_limit(usize::MAX).unwrap();
        allow_cpu(None);
    }
}

impl Caps {
    /// Each piece of work may add this much to the heap.
    pub fn mebibytes(heap: usize) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner), heap: heap << 20 }
    }

    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let _lift = Lift;
        HEAP.set_limit(HEAP.allocated() + self.heap).unwrap();
        allow_cpu(Some(CPU_SECONDS));
        work()
    }

    /// The work must fail with a short message that holds `cause`.
    #[track_caller]
    pub fn refuses<T>(&self, cause: &str, work: impl FnOnce() -> commitllm::Result<T>) {
        let message = self.run(work).err().map_or("it was accepted".into(), |error| error.to_string());
        assert!(message.contains(cause) && message.len() < 1100, "expected {cause:?}, but: {message:.2000}");
    }
}
