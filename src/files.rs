//! Private files and folders.

use crate::{Error, Result};
use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// A file that is not there is no error.
pub fn found<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(Error::io(path)),
    }
}

/// What is in a folder, if it exists.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    Ok(found(listed, folder)?.unwrap_or_default())
}

pub fn create_private(directory: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(Error::io(directory))
}

/// Writes a file of mode 0600 that appears only once it is whole and on disk. One that another made first stays.
pub fn keep_new(path: &Path, write: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
    let kept = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).and_then(|mut draft| {
        write(draft.as_file_mut())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist_noclobber(path)?)
    });
    kept.err().filter(|error| error.kind() != ErrorKind::AlreadyExists).map(Error::io(path)).map_or(Ok(()), Err)
}
