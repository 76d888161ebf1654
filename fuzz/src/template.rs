//! A chat template ends, and gives the same prompt each time.

use crate::Target;
use crate::sample::{self, MODEL};
use commitllm::spec::{Language, Route};
use serde_json::{Value, json};
use std::sync::LazyLock;

/// The input is the source.
pub const TARGET: Target = Target { name: "template", run, seeds };

/// How a template writes the call `c`, in each syntax.
const CALLS: [&str; 4] = [
    r#"<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</tool_call>"#,
    r#"<|end_header_id|>{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}"#,
    "[TOOL_CALLS][{{ c | tojson }}]",
    "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
];

/// Much of the dialect, for a fuzzer to recombine.
const DIALECT: &str = r#"{% set ns = namespace(text='', list=[], n=0) %}
{% macro show(v, depth=0) %}{% if v is mapping %}{% for k, x in v | dictsort %}{{ k ~ show(x, depth + 1) }}{% endfor %}
{% else %}{{ v | string | trim | upper | indent(2) }}{% endif %}{% endmacro %}
{% for m in messages[::-1] if m.role in ('user', 'tool') %}{% set ns.text = ns.text + m.content.strip() * 2 %}
{% set ns.list = ns.list + [m, loop.index0] %}{% if loop.last %}{% break %}{% endif %}{% endfor %}
{% for i in range(3) %}{% set ns.n = (ns.n + i ** 2) // 1 % 7 %}{% endfor %}{% set block %}{{ ns.n }}{% endset %}
{% generation %}{{ ns.text.replace('a', 'b').split(' ') | join(',') }}{% endgeneration %}{{ show(messages[0]) }}
{{ ns.list | tojson(indent=2, sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}{{ strftime_now('%d %b') }}
{{ '{:>4}'.format(block) }}{{ '%3d' | format(1) }}{{ '-'.join(messages | map(attribute='role') | unique | list) }}
{{ bos_token if messages | length > 0 else raise_exception('none') }}"#;

/// A template with reasoning and with calls in one of the four syntaxes.
pub fn source(syntax: usize) -> String {
    let head = "{{ tools | default([]) | tojson }}{% for m in messages %}<{{ m.role }}>\
        {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
        {% for c in m.tool_calls | default([]) | map(attribute='function') %}";
    [head, CALLS[syntax], "{% endfor %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"].concat()
}

fn pinned(source: &str) -> commitllm::Result<Language> {
    let mut language = Language::new(MODEL.clone());
    language.pin_template(source).map(|()| language)
}

/// The sample model under a template with reasoning, for each syntax of calls.
pub static LANGUAGES: LazyLock<[Language; 4]> =
    LazyLock::new(|| std::array::from_fn(|syntax| pinned(&source(syntax)).unwrap()));

/// A request with each kind of message, and the tool `f`.
pub fn conversation() -> Value {
    let parameters = json!({"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]});
    let call = json!({"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": r#"{"x": true}"#}});
    json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "é a"}]},
            {"role": "assistant", "content": null, "reasoning_content": "So", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "abcdefghi", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "F", "parameters": parameters}}],
        "chat_template_kwargs": {"enable_thinking": true},
    })
}

fn seeds() -> Vec<Vec<u8>> {
    (0..CALLS.len()).map(source).chain([DIALECT.into()]).map(String::into_bytes).collect()
}

fn run(input: &[u8]) -> bool {
    let Ok(language) = pinned(&String::from_utf8_lossy(input)) else { return false };
    let prompt = |body: &Value| Some(sample::resolve(&language, Route::Chat, body.to_string().as_bytes()).ok()?.prompt);
    let mut body = conversation();
    body["tool_choice"] = "none".into();
    assert_eq!(prompt(&body), prompt(&body));
    prompt(&json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It"}]})).is_some()
}
