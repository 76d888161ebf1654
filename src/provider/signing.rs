//! The provider's signing key, kept beside the ring.

use crate::files::{create_private, keep_new};
use crate::wire::envelope::Kind;
use crate::{Error, Result};
use ed25519_dalek::SigningKey;
use std::io::Write;
use std::path::{Path, PathBuf};
use zeroize::Zeroizing;

pub fn path_in(directory: &Path) -> PathBuf {
    directory.join("signing.key")
}

/// Of several processes that find no key, all get the one that the first made.
pub fn load_or_create(directory: &Path) -> Result<SigningKey> {
    let path = path_in(directory);
    if !path.try_exists().map_err(Error::io(&path))? {
        create_private(directory)?;
        let bytes = Zeroizing::new(Kind::SigningKey.encode_file(&crate::random()?));
        keep_new(&path, |file| file.write_all(&bytes))?;
    }
    load(&path)
}

pub fn load(path: &Path) -> Result<SigningKey> {
    let bytes = Zeroizing::new(std::fs::read(path).map_err(Error::io(path))?);
    let secret = Kind::SigningKey.check_file(&bytes).and_then(|content| Kind::SigningKey.decode(content));
    let secret = Zeroizing::new(secret.map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))?);
    Ok(SigningKey::from_bytes(&secret))
}
