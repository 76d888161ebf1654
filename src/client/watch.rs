//! Notices when this process is held up, as by a laptop's or a phone's sleep. From outside, that looks the same as a
//! provider that stalls.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// Seconds between two ticks that count as being held up.
const GAP: u64 = 5;

/// One thread ticks for all who hold this, and ends soon after the last has let go.
pub struct Watch {
    last_tick: AtomicU64,
    last_resumed: AtomicU64,
}

impl Watch {
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Watch>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        running.upgrade().unwrap_or_else(|| {
            let watch = Arc::new(Self { last_tick: crate::now().into(), last_resumed: 0.into() });
            let own = watch.clone();
            *running = Arc::downgrade(&watch);
            std::thread::spawn(move || {
                let mut own = Some(own);
                while let Some(watch) = own {
                    std::thread::sleep(Duration::from_secs(1));
                    watch.tick();
                    let weak = Arc::downgrade(&watch);
                    drop(watch);
                    own = weak.upgrade();
                }
            });
            watch
        })
    }

    fn tick(&self) {
        let now = crate::now();
        if now > self.last_tick.load(SeqCst) + GAP {
            self.last_resumed.store(now, SeqCst);
        }
        self.last_tick.store(now, SeqCst);
    }

    /// Whether the process has been held up at any point after a Unix time.
    pub fn was_held_up(&self, since: u64) -> bool {
        self.tick();
        self.last_resumed.load(SeqCst) > since
    }
}
