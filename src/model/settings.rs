//! An architecture's own metadata. A key that nothing has asked for is one that the replay does not model.

use super::gguf::{Gguf, Value};
use crate::{Error, Result};
use std::cell::RefCell;
use std::collections::HashSet;

/// Namespaces outside the architecture's own in which llama.cpp finds changes to the computation.
const REFUSED_PREFIXES: [&str; 3] = ["prism.", "adapter.", "general.tensor_extra."];

pub struct Settings<'a> {
    gguf: &'a Gguf,
    prefix: String,
    asked: RefCell<HashSet<String>>,
}

fn refusal(key: &str) -> Error {
    Error::Unsupported(format!("the model's metadata `{key}`"))
}

impl<'a> Settings<'a> {
    pub fn new(gguf: &'a Gguf, architecture: &str) -> Self {
        Self { gguf, prefix: format!("{architecture}."), asked: RefCell::default() }
    }

    fn ask(&self, name: &str) -> String {
        let key = format!("{}{name}", self.prefix);
        self.asked.borrow_mut().insert(key.clone());
        key
    }

    pub fn optional<T>(&self, name: &str, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<Option<T>> {
        self.gguf.optional(&self.ask(name), convert)
    }

    pub fn required<T>(&self, name: &str, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<T> {
        self.gguf.required(&self.ask(name), convert)
    }

    /// A number for which 0 means none.
    pub fn nonzero(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.optional(name, Value::float)?.filter(|&value| value != 0.0))
    }

    /// Accepts a key that llama.cpp does not compute with.
    pub fn ignore(&self, name: &str) {
        self.ask(name);
    }

    /// Accepts a key only with the value that the replay assumes.
    pub fn fixed<T: PartialEq>(&self, name: &str, convert: fn(Value<'a>) -> Result<T>, assumed: T) -> Result<()> {
        match self.optional(name, convert)? {
            Some(value) if value != assumed => Err(self.refusal(name)),
            _ => Ok(()),
        }
    }

    pub fn refusal(&self, name: &str) -> Error {
        refusal(&self.ask(name))
    }

    /// Refuses the first key that has not been asked for.
    pub fn finish(self) -> Result<()> {
        for (key, _) in self.gguf.metadata() {
            let is_unread = key.starts_with(&self.prefix) && !self.asked.borrow().contains(key);
            if is_unread || REFUSED_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) {
                return Err(refusal(key));
            }
        }
        Ok(())
    }
}
