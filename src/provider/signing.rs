//! The provider's signing key, kept beside the ring.

use crate::wire::envelope::Kind;
use crate::{Error, Result};
use ed25519_dalek::SigningKey;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use zeroize::Zeroizing;

/// The caller holds the directory's lock.
pub fn load_or_create(directory: &Path) -> Result<SigningKey> {
    let path = directory.join("signing.key");
    if !path.try_exists().map_err(Error::io(&path))? {
        let bytes = Zeroizing::new(Kind::SigningKey.encode_file(&crate::random()?));
        let draft = path.with_extension("new");
        let mut options = std::fs::File::options();
        options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let written = options.open(&draft).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()));
        written.and_then(|()| std::fs::rename(&draft, &path)).map_err(Error::io(&path))?;
    }
    let bytes = Zeroizing::new(std::fs::read(&path).map_err(Error::io(&path))?);
    let secret = Kind::SigningKey.check_file(&bytes).and_then(|content| Kind::SigningKey.decode(content));
    let secret = Zeroizing::new(secret.map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))?);
    Ok(SigningKey::from_bytes(&secret))
}
