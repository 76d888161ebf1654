//! The memory-mapped file that holds traces: a pool of equal slots.

use super::sync::{Mutex, lock};
use crate::error::require;
use crate::{Error, Result};
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::fs::{File, TryLockError};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

pub struct Ring {
    map: MmapRaw,
    /// Holds the lock that keeps other writers out.
    _file: File,
    pub slot_bytes: usize,
    pub capacity: usize,
    free: Mutex<Vec<usize>>,
}

/// Sole use of one slot, which goes back to the pool when this is dropped.
pub struct Slot {
    ring: Arc<Ring>,
    pub index: usize,
}

impl Ring {
    /// Opens a ring's file as its only writer.
    pub fn lock(path: &Path) -> Result<File> {
        let file = super::folder::private().open(path).map_err(Error::io(path))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => {
                Err(Error::Failed(format!("{} is in use by another process", path.display())))
            }
            Err(TryLockError::Error(error)) => Err(Error::io(path)(error)),
        }
    }

    /// Gives the file its size, and leaves its first `kept` bytes as they are. The space is allocated now, so that a
    /// full disk is an error here and not a signal later.
    pub fn new(file: File, path: &Path, bytes: u64, slot_bytes: usize, kept: u64) -> Result<Arc<Self>> {
        let capacity = (bytes / slot_bytes as u64) as usize;
        require!(capacity >= 2, "the ring needs at least {} MiB for this model", (2 * slot_bytes).div_ceil(1 << 20));

        let kept = kept.min(file.metadata().map_err(Error::io(path))?.len());
        file.set_len(kept).map_err(Error::io(path))?;
        let length = i64::try_from(capacity * slot_bytes).unwrap_or(i64::MAX);
        // SAFETY: the descriptor is open.
        let status = unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, length) };
        if status != 0 {
            file.set_len(kept).map_err(Error::io(path))?;
            let cause = std::io::Error::from_raw_os_error(status);
            return Err(Error::Failed(format!("cannot allocate {} MiB for {}: {cause}", length >> 20, path.display())));
        }
        let map = MmapOptions::new().len(capacity * slot_bytes).map_raw(&file).map_err(Error::io(path))?;
        // Only advice. Huge pages make dirtying a slot ten times cheaper, and memory that is found now need not be
        // found while a request waits.
        let _ = map.advise(Advice::HugePage);
        let _ = map.advise(Advice::PopulateRead);
        Ok(Arc::new(Self { map, _file: file, slot_bytes, capacity, free: Mutex::new((0..capacity).collect()) }))
    }

    /// Takes `count` slots, or none.
    pub fn take(self: &Arc<Self>, count: usize) -> Option<Vec<Slot>> {
        let mut free = lock(&self.free);
        let start = free.len().checked_sub(count)?;
        Some(free.drain(start..).map(|index| Slot { ring: self.clone(), index }).collect())
    }
}

impl Slot {
    /// The start of the slot's [`Ring::slot_bytes`] bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        self.ring.map.as_mut_ptr().wrapping_add(self.index * self.ring.slot_bytes)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the slot lies in the map, and nobody else has it.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.ring.slot_bytes) }
    }

    /// Takes the slot's page faults now, in one call, so that the hooks take none.
    pub fn prefault(&self) {
        // It is only advice.
        let _ =
            self.ring.map.advise_range(Advice::PopulateWrite, self.index * self.ring.slot_bytes, self.ring.slot_bytes);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.ring.free).push(self.index);
    }
}
