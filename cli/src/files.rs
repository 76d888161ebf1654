//! Reading and writing the command's files.

use crate::report::Bar;
use anyhow::{Context, Result, ensure};
use commitllm::model::Model;
use commitllm::spec::Request;
use commitllm::wire::envelope::Kind;
use memmap2::Mmap;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub fn map(path: &Path) -> Result<Mmap> {
    let kind = path.metadata().with_context(|| path.display().to_string())?;
    ensure!(!kind.is_dir(), "{} is a folder", path.display());
    ensure!(kind.is_file(), "{} is a pipe or a device; name a file", path.display());
    // SAFETY: the command's inputs must not change while it runs.
    std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).with_context(|| path.display().to_string())
}

/// Reads a prompt or a template, neither of which can be larger than a request.
pub fn text(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(Request::LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= Request::LIMIT, "it has more than {} bytes", Request::LIMIT);
    Ok(str::from_utf8(&bytes).context("it is not UTF-8 text")?.trim_start_matches('\u{feff}').into())
}

pub fn model(path: &Path, open: fn(&Path, commitllm::Progress) -> commitllm::Result<Model>) -> Result<Model> {
    let bar = Bar::new("Reading the model");
    Ok(open(path, &|done, total| bar.set(done, total))?)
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

    pub fn folder(&self) -> &Path {
        self.file.path().parent().expect("it was made in a folder")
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
