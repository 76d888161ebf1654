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

/// Pays for writing a value out, indented and escaped. One that holds a list twice, or itself, can be of any size.
pub fn pay_for_writing(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("a value nests more than {MAX_DEPTH} deep")));
    }
    state.consume_fuel((2 + depth / 2 + value.as_str().map_or(0, str::len) / 8) as u64)?;
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        for item in value.try_iter()? {
            pay_for_writing(state, &item, depth + 1)?;
            if value.kind() == ValueKind::Map {
                pay_for_writing(state, &value.get_item(&item)?, depth + 1)?;
            }
        }
    }
    Ok(())
}

/// Pays for those of Python's string methods whose work can far exceed the length of their string.
pub fn pay_for_method(state: &State, value: &Value, method: &str, arguments: &[Value]) -> Result<(), Error> {
    let Some(text) = value.as_str() else { return Ok(()) };
    let pay_for_arguments = || arguments.iter().try_for_each(|argument| pay_for_writing(state, argument, 0));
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
