//! Lists in Borsh whose length is checked before their items are read.

use borsh::BorshDeserialize;
use std::io::{Error, Read, Result};

/// Reads a list of at most `LIMIT` items. An item can take far more room in memory than in a file.
pub fn at_most<const LIMIT: usize, T: BorshDeserialize>(reader: &mut impl Read) -> Result<Vec<T>> {
    let count = u32::deserialize_reader(reader)?;
    if count as usize > LIMIT {
        return Err(Error::other(format!("it holds a list of {count} items; the limit is {LIMIT}")));
    }
    Vec::deserialize_reader(&mut count.to_le_bytes().chain(reader))
}
