//! The files beside a ring, through which its writer and any number of readers agree on what stays.
//!
//! Each receipt has a manifest, and the folder that it is in says what is owed. A reader holds a shared lock on the
//! manifest. The writer reuses a receipt's slots only after it has removed the manifest under an exclusive lock.

use super::manifest::{Block, Manifest};
use super::shelf::{Blocks, Held, Shelf};
use crate::files::{create_private, entries, found};
use crate::hash::Domain;
use crate::wire::ReceiptId;
use crate::{Error, Result};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Manifests move only to a later state, so a search in this order misses none.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// It is being written.
    Draft,
    /// It stays for its window.
    Open,
    /// An archive has it, so it stays only until its slots are needed.
    Archived,
    /// Its client will not audit it.
    Released,
}

const STATES: [(State, &str); 4] =
    [(State::Draft, "drafts"), (State::Open, "open"), (State::Archived, "archived"), (State::Released, "released")];

/// The directory of one ring.
#[derive(Clone)]
pub struct Folder(PathBuf);

/// For a file that only its owner may read.
pub(super) fn private() -> std::fs::OpenOptions {
    File::options().read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).clone()
}

impl Folder {
    /// Makes the folder of a directory's own ring, or of a named one within it.
    pub(super) fn create(directory: &Path, name: Option<&str>) -> Result<Self> {
        let folder = Self(name.map_or(directory.into(), |name| {
            let plain: String = name.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
            directory.join("models").join(format!("{plain}-{}", hex::encode(&Domain::DATA.hash(name.as_bytes())[..6])))
        }));
        STATES.iter().try_for_each(|&(state, _)| create_private(&folder.of(state))).map(|()| folder)
    }

    /// The rings of a server's directory: its own, and those of a router's models.
    pub fn all(directory: &Path) -> Result<Vec<Self>> {
        let named = entries(&directory.join("models"))?.into_iter();
        Ok(named.filter(|path| path.is_dir()).chain([directory.into()]).map(Self).collect())
    }

    pub(super) fn ring(&self) -> PathBuf {
        self.0.join("ring")
    }

    fn of(&self, state: State) -> PathBuf {
        self.0.join("receipts").join(STATES[state as usize].1)
    }

    fn path(&self, state: State, id: ReceiptId) -> PathBuf {
        self.of(state).join(id.to_string())
    }

    pub(super) fn list(&self, state: State) -> Result<Vec<ReceiptId>> {
        Ok(entries(&self.of(state))?.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
    }

    /// The receipts that no archive has.
    pub fn unarchived(&self) -> Result<Vec<ReceiptId>> {
        self.list(State::Open)
    }

    pub(super) fn write(&self, id: ReceiptId, manifest: &[u8]) -> Result<()> {
        let draft = self.path(State::Draft, id);
        let written = private().open(&draft).and_then(|mut file| file.write_all(manifest));
        written.and_then(|()| std::fs::rename(&draft, self.path(State::Open, id))).map_err(|error| {
            std::fs::remove_file(&draft).ok();
            Error::Failed(format!("the receipt cannot be kept: {error}"))
        })
    }

    fn open(&self, states: &[State], id: ReceiptId) -> Result<Option<File>> {
        let mut paths = states.iter().map(|&state| self.path(state, id));
        paths.find_map(|path| found(File::open(&path), &path).transpose()).transpose()
    }

    /// Keeps the writer from removing a manifest, unless it already has.
    pub(super) fn lock(&self, states: &[State], id: ReceiptId) -> Result<Option<File>> {
        let Some(file) = self.open(states, id)? else { return Ok(None) };
        let links = file.lock_shared().and_then(|()| file.metadata()).map_err(Error::io(&self.0))?.nlink();
        Ok((links > 0).then_some(file))
    }

    /// Removes a manifest, unless it is being read.
    pub(super) fn remove(&self, id: ReceiptId) -> bool {
        let states = STATES.map(|(state, _)| state);
        let remove = |path: PathBuf| found(std::fs::remove_file(&path), &path).is_ok();
        self.open(&states, id).is_ok_and(|file| {
            file.is_none_or(|file| file.try_lock().is_ok() && states.iter().all(|&state| remove(self.path(state, id))))
        })
    }

    fn advance(&self, id: ReceiptId, from: &[State], to: State) -> Result<()> {
        let _lock = self.lock(from, id)?;
        let mut paths = from.iter().map(|&state| self.path(state, id));
        paths.try_for_each(|path| found(std::fs::rename(&path, self.path(to, id)), &path).map(drop))
    }

    /// Tells the writer that an archive now keeps a receipt's promise.
    pub fn mark_archived(&self, id: ReceiptId) -> Result<()> {
        self.advance(id, &[State::Open], State::Archived)
    }

    pub(super) fn hold(&self, states: &[State], id: ReceiptId) -> Result<Option<Held>> {
        let (Some(mut lock), mut bytes) = (self.lock(states, id)?, Vec::new()) else { return Ok(None) };
        lock.read_to_end(&mut bytes).map_err(Error::io(&self.0))?;
        let (manifest, ring) = (Manifest::decode(&bytes)?, File::open(self.ring()).map_err(Error::io(&self.ring()))?);
        let blocks = RingBlocks { ring, slot_bytes: manifest.contents.geometry.slot_bytes() as u64, _lock: lock };
        Ok(Some(Held { manifest, blocks: Box::new(blocks) }))
    }
}

impl Shelf for Folder {
    fn find(&self, id: ReceiptId) -> Result<Option<Held>> {
        self.hold(&[State::Open, State::Archived], id)
    }

    fn release(&self, id: ReceiptId) -> Result<()> {
        self.advance(id, &[State::Open, State::Archived], State::Released)
    }
}

/// [All the rings](Folder::all) of a server's directory, as they come and go.
pub(super) struct Directory(pub PathBuf);

impl Shelf for Directory {
    fn find(&self, id: ReceiptId) -> Result<Option<Held>> {
        Folder::all(&self.0)?.iter().find_map(|folder| folder.find(id).transpose()).transpose()
    }

    fn release(&self, id: ReceiptId) -> Result<()> {
        Folder::all(&self.0)?.iter().try_for_each(|folder| folder.release(id))
    }
}

/// Reads with system calls, so that a disk that fails gives an error and not a signal.
struct RingBlocks {
    ring: File,
    slot_bytes: u64,
    _lock: File,
}

impl Blocks for RingBlocks {
    fn read(&self, wanted: &[(Block, Range<usize>)]) -> Result<Vec<Vec<u8>>> {
        let read = |(block, range): &(Block, Range<usize>)| {
            let mut bytes = vec![0; range.len()];
            let at = block.slot.saturating_mul(self.slot_bytes).saturating_add(range.start as u64);
            self.ring.read_exact_at(&mut bytes, at).map(|()| bytes)
        };
        let read = wanted.iter().map(read).collect::<std::io::Result<_>>();
        read.map_err(|error| Error::Failed(format!("the trace ring is damaged: {error}")))
    }
}
