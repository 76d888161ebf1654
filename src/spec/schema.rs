//! Refuses the JSON schemas that llguidance would work on for long before any limit of its own applies.

use crate::Result;
use crate::error::require;
use serde_json::Value;
use std::collections::HashSet;

/// An object takes time in the square of its properties, and `allOf` can merge all that a schema names.
const MAX_NAMES: usize = 2048;
/// `minProperties` and `maxProperties` make that the cube.
const MAX_COUNTED_NAMES: usize = 128;
/// Each pair of them is tested for a name that both match.
const MAX_PATTERNS: usize = 16;

#[derive(Default)]
struct Census<'a> {
    names: HashSet<&'a str>,
    patterns: HashSet<&'a str>,
    counts_properties: bool,
}

impl<'a> Census<'a> {
    /// Visits everything, since a `$ref` can make a schema of any object. Within `const` and `enum`, every key is a name.
    fn visit(&mut self, value: &'a Value, is_literal: bool) {
        value.as_array().into_iter().flatten().for_each(|item| self.visit(item, is_literal));
        for (key, inner) in value.as_object().into_iter().flatten() {
            let keys = inner.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
            match key.as_str() {
                "properties" => self.names.extend(keys),
                "required" => self.names.extend(inner.as_array().into_iter().flatten().filter_map(Value::as_str)),
                "patternProperties" => self.patterns.extend(keys),
                "minProperties" | "maxProperties" => self.counts_properties = true,
                _ => {}
            }
            self.names.extend(is_literal.then_some(key.as_str()));
            self.visit(inner, is_literal || key == "const" || key == "enum");
        }
    }
}

pub fn check(schema: &Value) -> Result<()> {
    let mut census = Census::default();
    census.visit(schema, false);
    let (names, patterns) = (census.names.len(), census.patterns.len());
    require!(names <= MAX_NAMES, "a schema names {names} different properties; the limit is {MAX_NAMES}");
    require!(
        names <= MAX_COUNTED_NAMES || !census.counts_properties,
        "a schema with `minProperties` or `maxProperties` names {names} different properties; the limit is {MAX_COUNTED_NAMES}"
    );
    require!(patterns <= MAX_PATTERNS, "a schema has {patterns} `patternProperties`; the limit is {MAX_PATTERNS}");
    Ok(())
}
