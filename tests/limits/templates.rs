//! Chat templates.

use crate::caps::Caps;
use crate::requests::{chat, language};
use commitllm::spec::{Job, Route};
use commitllm_fuzz::sample;
use serde_json::json;

/// Renders a message under a template that runs `code` for it, and not for the messages that probe a template.
fn render(code: &str, padding: usize) -> commitllm::Result<Job> {
    let source = ["{{ messages[0].content }}{% if go %}{% set ns = namespace(v='ab') %}", code, "{% endif %}"].concat();
    let body = chat(json!({"chat_template_kwargs": {"go": true, "padding": " ".repeat(padding)}}));
    sample::resolve(&language(&source)?, Route::Chat, &body)
}

fn repeated(times: usize, value: &str, then: &str) -> String {
    format!("{{% for i in range({times}) %}}{{% set ns.v = {value} %}}{{% endfor %}}{then}")
}

#[test]
fn a_template_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(256);
    let (shared, nested) = (|then| repeated(60, "[ns.v, ns.v]", then), |then| repeated(50_000, "[ns.v]", then));
    for (code, cause) in [
        (" ".repeat(1 << 20), "more than 1048576 bytes"),
        (format!("{{{{ 1{} }}}}", " + 1".repeat(257)), "more than 256 operators"),
        (format!("{{{{ {}1{} }}}}", "(".repeat(1000), ")".repeat(1000)), "recursion"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".into(), "fuel"),
        (repeated(60, "ns.v ~ ns.v", ""), "fuel"),
        (repeated(60, "ns.v.replace('a', ns.v ~ 'a')", ""), "fuel"),
        ("{{ ns.v * 40000000 }}".into(), "fuel"),
        ("{{ (ns.v * 10000000).split('a') | length }}".into(), "fuel"),
        ("{{ (ns.v * 500000).join(range(99999)) }}".into(), "fuel"),
        ("{{ '{:>9999999999}'.format(1) }}".into(), "fuel"),
        ("{{ strftime_now('%255d' * 2000000) }}".into(), "fuel"),
        (shared("{{ ns.v }}"), "fuel"),
        (shared("{{ ns.v | tojson }}"), "fuel"),
        (shared("{{ ns.v | string }}"), "fuel"),
        (shared("{{ raise_exception(ns.v) }}"), "fuel"),
        (nested("{{ ns.v | tojson(indent=16) }}"), "nests more than 256 deep"),
        ("{{ range(99999) | list | tojson(separators=(ns.v * 99999, ':')) }}".into(), "`separators`"),
    ] {
        caps.refuses(cause, || render(&code, 0));
    }
}

#[test]
fn a_large_request_earns_bounded_fuel() {
    Caps::mebibytes(2048).refuses("fuel", || render(&repeated(60, "ns.v ~ ns.v", ""), 1 << 20));
}
