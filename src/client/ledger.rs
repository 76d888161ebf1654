//! What a client remembers of providers. It is read from its files each time, so processes can share it.

use super::Endpoint;
use crate::files::{create_private, entries, found, keep_new};
use crate::hash::Domain;
use crate::{Error, Result};
use serde::Serialize;
use serde_json::Value;
use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The providers that a client has met, and its bundles of rejections.
pub struct Ledger {
    directory: PathBuf,
    /// Refusals that could not be written, and so last until the process ends.
    unsaved: Mutex<HashMap<String, Value>>,
}

/// What is known of one provider.
#[derive(Serialize)]
pub struct Standing {
    /// Its URL.
    pub provider: String,
    /// The public key of its first receipt.
    pub signer: Option<String>,
    /// The report of the rejection for which it is refused.
    pub refusal: Option<Value>,
}

fn read(path: &Path) -> Result<Option<String>> {
    Ok(found(std::fs::read_to_string(path), path)?.map(|text| text.trim().into()))
}

impl Ledger {
    /// Opens a directory, and creates it if need be.
    pub fn open(directory: &Path) -> Result<Self> {
        let directory = std::path::absolute(directory).map_err(Error::io(directory))?;
        ["providers", "rejections"].iter().try_for_each(|name| create_private(&directory.join(name)))?;
        Ok(Self { directory, unsaved: Mutex::default() })
    }

    fn unsaved(&self) -> MutexGuard<'_, HashMap<String, Value>> {
        self.unsaved.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn folder(&self, provider: &str) -> PathBuf {
        self.directory.join("providers").join(hex::encode(&Domain::DATA.hash(provider.as_bytes())[..16]))
    }

    /// Writes a file of a provider's, unless it exists.
    fn note(&self, provider: &str, name: &str, text: &str) -> Result<()> {
        let folder = self.folder(provider);
        create_private(&folder)?;
        let write = |name, text: &str| keep_new(&folder.join(name), |file| writeln!(file, "{text}"));
        write("url", provider).and_then(|()| write(name, text))
    }

    /// The provider's signing key. That is this one, if none is known yet.
    pub(super) fn pin(&self, provider: &str, signer: &str) -> Result<String> {
        let path = self.folder(provider).join("signer");
        if let Some(known) = read(&path)? {
            return Ok(known);
        }
        self.note(provider, "signer", signer)?;
        Ok(read(&path)?.unwrap_or(signer.into()))
    }

    pub(super) fn refusal(&self, provider: &str) -> Result<Option<Value>> {
        // One that cannot be parsed still refuses.
        let saved = read(&self.folder(provider).join("refusal.json"))?
            .map(|text| serde_json::from_str(&text).unwrap_or_default());
        Ok(saved.or_else(|| self.unsaved().get(provider).cloned()))
    }

    pub(super) fn refuse(&self, provider: &str, report: Value) -> Result<()> {
        self.note(provider, "refusal.json", &report.to_string())
            .inspect_err(|_| drop(self.unsaved().insert(provider.into(), report)))
    }

    pub(super) fn rejections(&self) -> PathBuf {
        self.directory.join("rejections")
    }

    pub(super) fn save_bundle(&self, write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<PathBuf> {
        let path = self.rejections().join(format!("{}-{}.bundle", crate::now(), hex::encode(&crate::random()?[..4])));
        keep_new(&path, |file| write(&mut BufWriter::new(file))).map(|()| path)
    }

    /// Every provider that it knows.
    pub fn standings(&self) -> Result<Vec<Standing>> {
        let mut standings = Vec::new();
        for folder in entries(&self.directory.join("providers"))?.into_iter().filter(|path| path.is_dir()) {
            if let Some(provider) = read(&folder.join("url"))? {
                standings.push(Standing {
                    signer: read(&folder.join("signer"))?,
                    refusal: self.refusal(&provider)?,
                    provider,
                });
            }
        }
        standings.sort_by(|a, b| a.provider.cmp(&b.provider));
        Ok(standings)
    }

    /// Forgets a provider's refusal and its signing key. The bundles stay.
    pub fn clear(&self, url: &str) -> Result<()> {
        let provider = Endpoint::parse(url)?.base;
        let (folder, unsaved) = (self.folder(&provider), self.unsaved().remove(&provider));
        let cleared = found(std::fs::remove_dir_all(&folder), &folder)?.or(unsaved.map(drop));
        cleared.ok_or_else(|| Error::NotFound(format!("nothing is known of {provider}")))
    }
}
