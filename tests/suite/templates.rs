//! Chat templates, held to `/apply-template`.

use crate::support::*;
use commitllm::spec::{Request, Route};
use commitllm::verifier::{Code, Outcome};
use commitllm::wire::Level;
use serde_json::{Value, json};

fn conversations() -> Vec<(&'static str, Value)> {
    let [user, again] =
        ["What is 2 + 2? <b>é</b> & \"so\"", " And now?\n"].map(|text| json!({"role": "user", "content": text}));
    let answer =
        json!({"role": "assistant", "content": "Four.", "tool_calls": null, "refusal": null, "annotations": []});
    let thought = json!({"role": "assistant", "content": "Four.", "reasoning_content": "Two and two."});
    let call = |id: &str, city: &str| json!({"id": id, "type": "function", "function": {"name": "get_weather", "arguments": format!(r#"{{"city":"{city}","days":1.5}}"#)}});
    let called = |calls: &[Value]| json!({"role": "assistant", "content": null, "tool_calls": calls});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "name": "get_weather", "content": "{\"sky\": \"clear\"}"});
    let parts = json!({"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]});
    let (first, second) = ("abcDEF123", "xyzXYZ789");
    vec![
        ("plain", json!({"messages": [user]})),
        ("history", json!({"messages": [{"role": "system", "content": "Be brief. "}, user, answer, again]})),
        ("developer", json!({"messages": [{"role": "developer", "content": "Be brief."}, user]})),
        ("parts", json!({"messages": [parts]})),
        ("no generation prompt", json!({"messages": [user], "add_generation_prompt": false})),
        ("earlier reasoning", json!({"messages": [user, thought, again]})),
        ("prefill", json!({"messages": [user, {"role": "assistant", "content": "It is "}]})),
        ("prefill with reasoning", json!({"messages": [user, thought]})),
        (
            "prefill of reasoning",
            json!({"messages": [user, {"role": "assistant", "content": "", "reasoning_content": "Let me"}]}),
        ),
        (
            "arguments",
            json!({"messages": [user], "chat_template_kwargs": {"enable_thinking": false, "date_string": "1 May 2020"}}),
        ),
        ("no effort", json!({"messages": [user], "reasoning_effort": "none"})),
        ("tools that stay unused", json!({"messages": [user], "tools": tools(false), "tool_choice": "none"})),
        ("tools", json!({"messages": [user], "tools": tools(true)})),
        (
            "a result",
            json!({"messages": [user, called(&[call(first, "Zürich")]), result(first)], "tools": tools(false)}),
        ),
        (
            "two results",
            json!({"messages": [user, called(&[call(first, "A"), call(second, "B")]), result(first), result(second), answer, again], "tools": tools(false)}),
        ),
    ]
}

#[test]
fn prompts_are_the_servers() {
    let mut failures = Vec::new();
    // The last says whether calls can be read back.
    for (model, name, has_calls) in [
        ("smollm2", "", false),
        ("smollm2", "HuggingFaceTB-SmolLM3-3B", false),
        ("smollm2", "Qwen-Qwen2.5-7B-Instruct", true),
        ("smollm2", "Qwen-Qwen3-0.6B", true),
        ("smollm2", "Qwen3.5-4B", false),
        ("smollm2", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use", true),
        ("smollm2", "microsoft-Phi-3.5-mini-instruct", false),
        ("mixed", "google-gemma-2-2b-it", false),
        ("mixed", "google-gemma-4-31B-it", false),
        ("mixed", "", true),
        ("mixed", "Mistral-Small-3.2-24B-Instruct-2506", true),
        ("mixed", "mistralai-Ministral-3-14B-Reasoning-2512", true),
        ("wide-q4_k_m", "", true),
        ("mixed", "meta-llama-Llama-3.2-3B-Instruct", true),
        ("mixed", "meta-llama-Llama-3.3-70B-Instruct", true),
    ] {
        let path = if model == "smollm2" { smollm2("q8_0") } else { synthetic(model) };
        let (verifier, server) =
            if name.is_empty() { (verifier(&path), Server::traced(&path, &[])) } else { with_template(&path, name) };
        for (case, body) in conversations() {
            let before = commitllm::now();
            let (status, mut rendered) = server.post_json("/apply-template", &body);
            if name.contains("Phi") {
                // The server garbles the turn that a prefill continues, where this template would write EOS.
                rendered["prompt"] =
                    rendered["prompt"].as_str().unwrap().replace("<|im_end|>assistant|>", "<|assistant|>").into();
            }
            let expected =
                server.post_json("/tokenize", &json!({"content": rendered["prompt"], "add_special": true})).1["tokens"]
                    .take();

            let body = verifier.prepare(Route::Chat, body.to_string().as_bytes()).unwrap();
            let request = Request::parse(Route::Chat, &body, verifier.description()).unwrap();
            // Midnight may have passed.
            let jobs = [before, commitllm::now()]
                .map(|time| verifier.language().resolve(&request, commitllm::spec::date_of(time)));
            let agrees = jobs.iter().any(|job| match job {
                Err(error) if !has_calls && ["tools", "a result", "two results"].contains(&case) => {
                    error.to_string().contains("not supported: `tools`")
                }
                Err(_) => status != 200,
                Ok(job) => json!(job.prompt) == expected,
            });
            if !agrees {
                let ours = jobs[0]
                    .as_ref()
                    .map(|job| server.post_json("/detokenize", &json!({"tokens": job.prompt})).1["content"].take());
                failures.push(format!("{model} {name}, {case}:\n  ours   {ours:?}\n  theirs {rendered}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn an_operators_template_verifies_only_where_it_is_pinned() {
    let (pinned, server) = with_template(&smollm2("q8_0"), "Qwen-Qwen2.5-7B-Instruct");
    let (body, mut other) = (chat("Hi", json!({"max_tokens": 2})), verifier(&smollm2("q8_0")));
    let exchange = server.ask(&pinned, &body);
    server.assert_verifies(&pinned, &exchange, Level::Routine);

    let verdict = other.check(&exchange).unwrap();
    assert_eq!((verdict.verdict, verdict.code), (Outcome::Unsupported, Code::Template));
    server.assert_verifies(&other, &server.ask(&other, &json!({"prompt": "Hi", "max_tokens": 2})), Level::Routine);
    other.pin_template("chatml").unwrap();
    assert_eq!(other.check(&exchange).unwrap().code, Code::Template);
    let source = std::fs::read_to_string(template("Qwen-Qwen2.5-7B-Instruct")).unwrap();
    for saved in [source.replace('\n', "\r\n"), source.trim_end().into(), format!("\u{feff}{source}")] {
        other.pin_template(&saved).unwrap();
        assert_eq!(other.check(&exchange).unwrap().verdict, Outcome::Unaudited);
    }
    assert!(other.pin_template("{% if %}").is_err() && other.pin_template("llama3").is_err());
}

#[test]
fn a_date_is_the_clients_or_else_today_somewhere() {
    let (verifier, server) = with_template(&synthetic("mixed"), "meta-llama-Llama-3.2-3B-Instruct");
    let own = server.ask(&verifier, &chat("Hi", json!({"max_tokens": 1, "commitllm": {"date": "2030-12-31"}})));
    server.assert_verifies(&verifier, &own, Level::Routine);

    let mut open = server.send(
        Route::Chat,
        chat("Hi", json!({"max_tokens": 1, "commitllm": {"nonce": "00".repeat(32)}})).to_string().into(),
    );
    // By the client's clock it is still yesterday, and then the day before that.
    open.received_at -= 86_400 - 60;
    server.assert_verifies(&verifier, &open, Level::Routine);
    open.received_at -= 2 * 86_400;
    assert_eq!(verifier.check(&open).unwrap().code, Code::Prompt);
}
