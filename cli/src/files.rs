//! Reading and writing the command's files.

use crate::report::Bar;
use anyhow::{Context, Result, ensure};
use commitllm::model::Model;
use commitllm::wire::envelope::Kind;
use memmap2::Mmap;
use std::io::Write;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub fn map(path: &Path) -> Result<Mmap> {
    ensure!(!path.is_dir(), "{} is a folder", path.display());
    // SAFETY: the command's inputs must not change while it runs.
    std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).with_context(|| path.display().to_string())
}

pub fn model(path: &Path) -> Result<Model> {
    let bar = Bar::new("Reading the model");
    Ok(Model::open(path, &|done, total| bar.set(done, total))?)
}

/// A file of mode 0600 that gets its name only once it is whole.
pub struct Draft {
    file: NamedTempFile,
    path: PathBuf,
    replace: bool,
}

impl Draft {
    /// Fails before any work is done if the file could not be kept. Only a file of the same kind is ever replaced.
    pub fn new(path: &Path, kind: Kind, replace: bool) -> Result<Self> {
        let name = || path.display().to_string();
        if path.try_exists().with_context(name)? {
            let existing = map(path)?;
            ensure!(
                existing.is_empty() || Kind::of(&existing) == Some(kind),
                "{} exists and is not a {}; choose another name",
                name(),
                kind.name()
            );
            ensure!(replace, "{} exists; pass --force to replace it", name());
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self {
            file: NamedTempFile::new_in(folder).with_context(|| format!("cannot write {}", name()))?,
            path: path.into(),
            replace,
        })
    }

    pub fn keep(self) -> Result<()> {
        let name = || self.path.display().to_string();
        self.file.as_file().sync_all().with_context(name)?;
        let kept = if self.replace { self.file.persist(&self.path) } else { self.file.persist_noclobber(&self.path) };
        kept.map(drop).with_context(name)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.file.flush()
    }
}
