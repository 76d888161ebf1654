//! The thread that hashes pages while the engine goes on. Jobs run in the order in which they came.
//!
//! A large job is spread over all cores: where the engine has them all, its threads wait for any one that is held up.

use crate::{Error, Result};
use crossbeam::channel::{Sender, bounded};
use std::thread::JoinHandle;

/// Jobs that may wait before the engine has to, between two batches.
const BACKLOG: usize = 256;

pub struct Committer {
    jobs: Option<Sender<Box<dyn FnOnce() + Send>>>,
    thread: Option<JoinHandle<()>>,
}

impl Committer {
    pub fn start() -> Result<Self> {
        let (jobs, queue) = bounded::<Box<dyn FnOnce() + Send>>(BACKLOG);
        let failed = |error: &dyn std::error::Error| Error::Failed(format!("cannot start a thread: {error}"));
        let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "commitllm-hash".into()).build();
        let pool = pool.map_err(|error| failed(&error))?;
        let thread =
            std::thread::Builder::new().spawn(move || pool.install(|| queue.into_iter().for_each(|job| job())));
        let thread = thread.map_err(|error| failed(&error))?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread) })
    }

    /// Queues a job. If the thread has died, the next [`Self::call`] reports that.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(Box::new(job)));
    }

    /// How many jobs wait.
    pub fn backlog(&self) -> usize {
        self.jobs.as_ref().map_or(0, Sender::len)
    }

    /// Queues a job and waits for its result.
    pub fn call<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, result) = bounded(1);
        self.run(move || drop(sender.send(job())));
        result.recv().map_err(|_| Error::Failed("the hashing thread has stopped".into()))
    }
}

impl Drop for Committer {
    /// Waits, so that the ring's lock is free once the provider is gone.
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
