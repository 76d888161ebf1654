//! JSON schemas.

use crate::caps::Caps;
use crate::requests::{chat, resolve};
use commitllm::spec::Sampler;
use commitllm_fuzz::sample::MODEL;
use serde_json::{Value, json};

/// Builds the grammar, and finds the first tokens that it allows.
fn first_step(schema: &Value) -> commitllm::Result<()> {
    let job = resolve(&chat(json!({"json_schema": schema})))?;
    Sampler::new(&job, &MODEL, 0).step().map(drop)
}

fn named(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|index| (format!("p{index}"), value(index))).collect()
}

fn properties(count: usize) -> Value {
    named(count, |_| json!({"type": "null"}))
}

/// Definitions that each hold the next one twice.
fn doubling(keyword: &str) -> Value {
    let next = |index| json!({"$ref": format!("#/$defs/p{}", index + 1)});
    let link = |index| if index < 60 { json!({keyword: [next(index), next(index)]}) } else { json!({"type": "null"}) };
    json!({"$ref": "#/$defs/p0", "$defs": named(61, link)})
}

#[test]
fn a_schema_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(256);
    let halves = (0..40).map(|index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": ["b"]}]}));
    for (schema, cause) in [
        (json!({"properties": properties(8000)}), "names 8000 different properties"),
        (json!({"const": named(2049, |_| json!(0))}), "names 2049 different properties"),
        (json!({"properties": properties(129), "minProperties": 1}), "the limit is 128"),
        (json!({"patternProperties": properties(17)}), "17 `patternProperties`"),
        (json!({"description": "a".repeat(1 << 18)}), "more than 262144 bytes"),
        (json!({"type": "object", "allOf": Value::from_iter(halves)}), "schema too large"),
    ] {
        caps.refuses(cause, || first_step(&schema));
    }
}

#[test]
fn a_large_schema_is_accepted() {
    let caps = Caps::mebibytes(256);
    let names = |count| Value::from_iter((0..count).map(|index| format!("p{index}")));
    for schema in [
        json!({"type": "object", "properties": properties(2048), "required": names(2048), "additionalProperties": false}),
        json!({"enum": names(10_000)}),
        json!({"type": "array", "items": {"type": "string", "maxLength": 100_000}, "maxItems": 10_000}),
        doubling("anyOf"),
        doubling("allOf"),
    ] {
        caps.run(|| first_step(&schema)).unwrap();
    }
}
