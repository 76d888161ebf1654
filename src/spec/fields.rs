//! Typed access to the fields of a JSON object, with errors that name the field. Null counts as absent.

use super::{Request, json};
use crate::error::require;
use crate::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::fmt::Display;
use std::ops::RangeInclusive;

#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Map<String, Value>);

pub fn check_size(body: &[u8]) -> Result<()> {
    require!(body.len() <= Request::LIMIT, "the request has {} bytes; the limit is {}", body.len(), Request::LIMIT);
    json::check_size("the request", [body])
}

/// Parses a request body.
pub fn parse_object(body: &[u8]) -> Result<Map<String, Value>> {
    check_size(body)?;
    serde_json::from_slice(without_bom(body))
        .map_err(|error| Error::Invalid(format!("the request is not a JSON object: {error}")))
}

pub fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

/// Whether a value is null, false or has nothing in it: how SDKs say that a feature is not used.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(_) => false,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

impl<'a> Fields<'a> {
    pub fn of(value: &'a Value, what: &str) -> Result<Self> {
        value.as_object().map(Self).ok_or_else(|| Error::Invalid(format!("{what} must be an object")))
    }

    pub fn value(self, name: &str) -> Option<&'a Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn get<T: Deserialize<'a>>(self, name: &str) -> Result<Option<T>> {
        let parsed = self.value(name).map(T::deserialize).transpose();
        parsed.map_err(|error| Error::Invalid(format!("`{name}`: {error}")))
    }

    pub fn required<T: Deserialize<'a>>(self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
    }

    /// A whole number, which some encoders write as `40.0`.
    pub fn integer(self, name: &str) -> Result<Option<i64>> {
        match self.value(name).and_then(Value::as_f64).filter(|number| number.fract() == 0.0 && number.abs() < 1e15) {
            Some(number) => Ok(Some(number as i64)),
            None => self.get(name),
        }
    }

    /// A number within a range.
    pub fn float(self, name: &str, default: f32, range: RangeInclusive<f32>) -> Result<f32> {
        within(name, self.get(name)?.unwrap_or(default), range)
    }
}

pub fn within<T: PartialOrd + Display>(name: &str, value: T, range: RangeInclusive<T>) -> Result<T> {
    require!(range.contains(&value), "`{name}` is {value}; it must be from {} to {}", range.start(), range.end());
    Ok(value)
}
