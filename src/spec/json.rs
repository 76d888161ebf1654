//! Bounds what JSON from outside takes in memory, which is up to a hundred times its size.

use crate::Result;
use crate::error::require;

const MAX_VALUES: usize = 1 << 20;

/// Counts the values in some texts before they are parsed. An empty list or object counts twice.
pub fn check_size<'a>(what: &str, texts: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
    let mut count = 0;
    for text in texts {
        let (mut bytes, mut quoted) = (text.iter(), false);
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => quoted = !quoted,
                b'\\' => _ = bytes.next(),
                b',' | b'[' | b'{' if !quoted => count += 1,
                _ => {}
            }
        }
    }
    require!(count <= MAX_VALUES, "there are {count} JSON values in {what}; the limit is {MAX_VALUES}");
    Ok(())
}
