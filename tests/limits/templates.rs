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
        (repeated(60, "ns.v + ns.v", "").replace("{% for", "{% set ns.v = [1] %}{% for"), "fuel"),
        ("{{ [[1] * 9999999] * 9999999 ~ '' }}".into(), "fuel"),
        ("{{ [ns.v * 99999] * 99999 ~ '' }}".into(), "fuel"),
        ("{% set a, b = [1] * 99999999 %}".into(), "fuel"),
        (repeated(50_000, "[ns.v]", "{{ ns.v | tojson(indent=16) }}"), "nests more than 256 deep"),
        ("{% set ns.v = ns %}{{ ns ~ '' }}".into(), "nests more than 256 deep"),
        ("{% include 'chat' %}".into(), "not found"),
        ("{{ range(99999) | list | tojson(separators=(ns.v * 99999, ':')) }}".into(), "`separators`"),
    ] {
        caps.refuses(cause, || render(&code, 0));
    }
}

#[test]
fn a_list_that_holds_another_twice_is_paid_for_in_full() {
    let caps = Caps::mebibytes(64);
    let build = |name| repeated(60, "[ns.v, ns.v]", &format!("{{% set {name} = ns.v %}}{{% set ns.v = 'ab' %}}"));
    let printed = [
        "a",
        "a ~ ''",
        "'' ~ a",
        "a == b",
        "a < b < a",
        "a in 'x'",
        "a in [b]",
        "a is eq(b)",
        "a is lower",
        "a | string",
        "a | tojson",
        "a | pprint",
        "[a, b] | unique",
        "'x' | replace('x', a)",
        "'x' | replace(*['x', a])",
        "'{x}'.format(x=a)",
        "{a: 1} | length",
        "messages[0][a]",
        "raise_exception(a)",
    ];
    let in_block = "{% block body %}{{ ns.w | upper }}{% endblock %}";
    for code in printed.map(|value| format!("{{{{ {value} }}}}")).into_iter().chain([in_block.into()]) {
        caps.refuses("fuel", || render(&[&build("a"), &build("b"), "{% set ns.w = a %}", &code].concat(), 0));
    }
}

#[test]
fn payments_change_no_result() {
    let _caps = Caps::mebibytes(64);
    let code = "{% macro f(a, b, c=3) %}{{ a - b }}{{ c }}{% endmacro %}{{ f(5, 1) }}{{ f(*[9, 2], c='x') }}{{ 7 // 2 * 3 }}\
        {% for i in [[1, [2]], 3] recursive %}{{ loop(i) if i is iterable else i ~ '-' * 2 }}{% endfor %}\
        {% set a, b = [1] + [2] %}{{ {'a': a, 'b': b} | tojson }}{{ 'y' if 1 < b < 3 and a in [1] or x else 'n' }}";
    let text = r#"437x91--2--3--{"a": 1, "b": 2}y"#;
    assert_eq!(render(code, 0).unwrap().prompt, render(text, 0).unwrap().prompt);
}

#[test]
fn a_large_request_earns_bounded_fuel() {
    Caps::mebibytes(2048).refuses("fuel", || render(&repeated(60, "ns.v ~ ns.v", ""), 1 << 20));
}
