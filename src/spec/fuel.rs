//! What a chat template may spend. A unit of fuel pays for one instruction, or for 64 bytes that it makes. MiniJinja
//! charges for most work itself; what it would charge only afterwards, or not at all, is paid for here in advance.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

const BASE: usize = 1_000_000;
/// Some templates look at every message for each message.
const PER_BYTE: usize = 256;
const MOST: usize = 20_000_000;

/// A request's own JSON cannot nest as deep.
const MAX_DEPTH: usize = 256;

/// The fuel for one rendering of variables of this size.
pub fn budget(bytes: usize) -> u64 {
    (BASE + PER_BYTE * bytes).min(MOST) as u64
}

/// About how many bytes a value has when it is written out and indented. Pays for finding that out.
fn measure(state: &State, value: &Value, depth: usize) -> Result<u64, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("a value nests more than {MAX_DEPTH} deep")));
    }
    let length = value.as_str().map_or(0, str::len) as u64;
    state.consume_fuel(1 + length / 1024)?;
    let mut size = length + 4 * depth as u64;
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        for item in value.try_iter()? {
            size += measure(state, &item, depth + 1)?;
            if value.kind() == ValueKind::Map {
                size += measure(state, &value.get_item(&item)?, depth + 1)?;
            }
        }
    }
    Ok(size)
}

/// Pays for writing a value out, with room for escapes.
pub fn pay_for_writing(state: &State, value: &Value) -> Result<(), Error> {
    state.consume_fuel(measure(state, value, 0)? / 8)
}

/// Pays for a pass over a list or map, and fails unless enough is left to write it out.
pub fn pay_for_reading(state: &State, value: &Value) -> Result<(), Error> {
    let writing = if value.as_object().is_some() { measure(state, value, 0)? / 8 } else { 0 };
    let is_covered = state.fuel_levels().is_some_and(|(_, left)| writing < left);
    if is_covered { Ok(()) } else { Err(ErrorKind::OutOfFuel.into()) }
}

/// Pays for a copy of a list.
pub fn pay_for_length(state: &State, value: &Value) -> Result<(), Error> {
    match (value.as_object(), value.len()) {
        (Some(_), Some(length)) => state.consume_fuel(length as u64 / 2),
        _ => pay_for_reading(state, value),
    }
}

/// Pays for those of Python's string methods whose work can far exceed the length of their string.
pub fn pay_for_method(state: &State, value: &Value, method: &str, arguments: &[Value]) -> Result<(), Error> {
    let Some(text) = value.as_str() else { return Ok(()) };
    let pay_for_arguments = || arguments.iter().try_for_each(|argument| pay_for_writing(state, argument));
    let cost = match (method, arguments.first().and_then(Value::as_str)) {
        ("split", Some(separator)) => text.matches(separator).count(),
        ("split" | "splitlines", _) => text.matches(char::is_whitespace).count(),
        ("strip" | "lstrip" | "rstrip", Some(set)) => text.len().saturating_mul(set.len()) / 64,
        ("join", _) => return pay_for_arguments(),
        ("format", _) => {
            text.matches('{').try_for_each(|_| pay_for_arguments())?;
            // Any number in it may be a width.
            let widths = text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
            widths.fold(0, usize::saturating_add) / 8
        }
        _ => 0,
    };
    state.consume_fuel(cost as u64)
}
