//! Choices, log probabilities, grammars, reasoning and tool calls: each verifies, streamed or not, and is rejected
//! when the provider alters it.

use crate::support::*;
use commitllm::spec::{Output, Route};
use commitllm::verifier::{Check, Code, Outcome};
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};

fn outputs(exchange: &Exchange) -> Vec<Output> {
    exchange.response().unwrap().outputs
}

impl Forger {
    /// Asks whole and streamed, with the same draws. Both verify in every tail, and say the same.
    #[track_caller]
    fn both(&self, body: Value) -> [Exchange; 2] {
        let body = merged(json!({"seed": 1, "max_tokens": 60, "cache_prompt": false}), body);
        let body = if body["prompt"].is_null() { merged(body, json!({"echo": true})) } else { body };
        let exchanges = [false, true]
            .map(|stream| self.server.ask(&self.verifier, &merged(body.clone(), json!({"stream": stream}))));
        let [whole, streamed] = exchanges.each_ref().map(|exchange| {
            let start = self.verifier.check(exchange).unwrap().usage.map_or(0, |usage| usage.prompt_tokens as u32 - 1);
            let verdict = self.server.assert_verifies(&self.verifier, exchange, Level::Deep { start, end: u32::MAX });
            assert_eq!(verdict.report(Check::Tail).covered, verdict.usage.unwrap().completion_tokens);
            let mut outputs = outputs(exchange);
            outputs.iter_mut().flat_map(|output| &mut output.tool_calls).for_each(|call| call.id.clear());
            outputs
        });
        assert_eq!(whole, streamed);
        let [checked, received] =
            [self.verifier.check(&exchanges[0]).unwrap().response.unwrap(), body_of(&exchanges[0])];
        assert_eq!(checked, json!({"choices": received["choices"], "usage": received["usage"]}));
        exchanges
    }

    /// Alters a response, and signs for what the client then receives.
    #[track_caller]
    fn resigned(&self, exchange: &Exchange, old: &str, new: &str) -> Exchange {
        let altered = replaced(exchange, old, new);
        self.receipt(&altered, |receipt| {
            receipt
                .choices
                .iter_mut()
                .zip(outputs(&altered))
                .for_each(|(choice, output)| choice.output = output.digest())
        })
    }

    #[track_caller]
    fn assert_rejects(&self, exchanges: &[Exchange], old: &str, new: &str) {
        exchanges
            .iter()
            .for_each(|exchange| self.assert_code(&self.resigned(exchange, old, new), Outcome::Rejected, Code::Output));
    }
}

#[test]
fn several_choices() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    // The second prompt fills its pages exactly.
    for body in [chat("Name an animal.", json!({})), json!({"prompt": Vec::from_iter(2000..2064)})] {
        let body = merged(body, json!({"n": 3, "temperature": 1.2, "max_tokens": 10}));
        let exchanges = forger.both(body.clone());
        let [a, b, c] = &outputs(&exchanges[0])[..] else { panic!() };
        assert!(a != b && b != c && a != c);
        assert!(
            outputs(&forger.server.ask(&forger.verifier, &merged(body, json!({"seed": 2})))) != outputs(&exchanges[0])
        );
        forger.server.assert_verifies(&forger.verifier, &exchanges[0], Level::EVERYTHING);
        assert_eq!(
            forger.server.assert_verifies(&forger.verifier, &exchanges[1], Level::Routine).report(Check::Tail).covered,
            3
        );

        forger.assert_code(
            &forger.receipt(&exchanges[0], |receipt| receipt.choices.swap(1, 2)),
            Outcome::Rejected,
            Code::Output,
        );
        forger.assert_code(
            &forger.receipt(&exchanges[1], |receipt| receipt.choices.truncate(2)),
            Outcome::Rejected,
            Code::Output,
        );
    }
    forger.assert_code(
        &forger.request(&chat("Hi", json!({"n": 2, "max_tokens": 2})), |served| served["n"] = 1.into()),
        Outcome::Rejected,
        Code::OutputSpec,
    );
    let (status, error) = forger
        .server
        .post_json(path_of(Route::Chat), &chat("Hi", json!({"n": 9, "commitllm": {"nonce": "00".repeat(32)}})));
    assert!(status == 400 && error["error"]["message"].as_str().unwrap().contains("4 slots"), "{error}");
}

#[test]
fn log_probabilities() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    let drawn_only = &forger.both(json!({"prompt": "One, two,", "logprobs": 0, "max_tokens": 3}))[0];
    let first = outputs(drawn_only)[0].logprobs[0].drawn.logprob;
    let lie = forger.resigned(drawn_only, &json!(first).to_string(), &json!(first - 0.05).to_string());
    assert_eq!(forger.audit_as(drawn_only, &lie, Level::EVERYTHING).code, Code::Tail);
    let body = chat(
        "Name a city.",
        json!({"logprobs": true, "top_logprobs": 3, "temperature": 0, "max_tokens": 4, "repeat_penalty": 1.2}),
    );
    let exchanges = forger.both(body.clone());

    let ours = &outputs(&exchanges[0])[0].logprobs;
    let stock = forger.server.post_json(path_of(Route::Chat), &merged(body, json!({"cache_prompt": false}))).1;
    let theirs = &stock["choices"][0]["logprobs"]["content"][0];
    for (ours, theirs) in [&ours[0].drawn]
        .into_iter()
        .chain(&ours[0].top_logprobs)
        .zip([theirs].into_iter().chain(theirs["top_logprobs"].as_array().unwrap()))
    {
        assert_eq!(json!([ours.id, ours.token, ours.bytes]), json!([theirs["id"], theirs["token"], theirs["bytes"]]));
        assert!((f64::from(ours.logprob) - theirs["logprob"].as_f64().unwrap()).abs() < 1e-3, "{ours:?} {theirs}");
    }

    forger.assert_rejects(&exchanges, r#""bytes":["#, r#""bytes":[33,"#);
    let last = format!(",{}", body_of(&exchanges[0])["choices"][0]["logprobs"]["content"][3]);
    forger.assert_rejects(&exchanges[..1], &last, "");
    let third = json!(ours[2].top_logprobs[2].logprob).to_string();
    let lower = json!(ours[2].top_logprobs[2].logprob - 0.05).to_string();
    for exchange in &exchanges {
        forger.assert_code(&replaced(exchange, &third, &lower), Outcome::Rejected, Code::Output);
        // Signed for, the false number passes until its tail is opened.
        let lie = forger.resigned(exchange, &third, &lower);
        forger.assert_code(&lie, Outcome::Unaudited, Code::Ok);
        assert_eq!(forger.audit_as(exchange, &lie, Level::EVERYTHING).code, Code::Tail);
    }
}

#[test]
fn json_replies() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    let properties =
        json!({"city": {"enum": ["Paris", "Zürich"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}});
    let schema = json!({"type": "object", "properties": properties, "required": ["city", "days"], "additionalProperties": false});
    let format = |schema: &Value| json!({"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "strict": true, "schema": schema}}});
    for sampling in [json!({}), json!({"top_k": 0, "top_p": 0.9, "logit_bias": {"40": -3}})] {
        let exchanges = forger.both(merged(chat("Plan a trip.", format(&schema)), sampling));
        let output = &outputs(&exchanges[0])[0];
        let trip: Value = serde_json::from_str(&output.content).unwrap();
        assert!(
            trip["city"].is_string()
                && (1..=9).contains(&trip["days"].as_i64().unwrap())
                && output.finish_reason.as_deref() == Some("stop")
        );
    }
    let free =
        forger.both(json!({"prompt": "JSON for a cat:", "response_format": {"type": "json_object"}, "max_tokens": 12}));
    assert!(outputs(&free[0])[0].content.trim_start().starts_with('{'));

    // A provider forces its own text through another schema, and then denies it.
    let body = chat("Plan a trip.", merged(format(&schema), json!({"max_tokens": 40})));
    let forced = forger.request(&body, |served| {
        served["response_format"] = format(&json!({"const": {"city": "Paris", "days": 7}}))["response_format"].take()
    });
    forger.assert_code(&forced, Outcome::Rejected, Code::DecodeSpec);
    let denied = forger.with_specs_of_request(&forced);
    forger.assert_code(&denied, Outcome::Unaudited, Code::Ok);
    assert_eq!(forger.audit_as(&forced, &denied, Level::Routine).code, Code::Sampling);

    for (schema, cause) in
        [(json!({"type": "array", "uniqueItems": true}), "uniqueItems"), (json!({"$ref": "other.json"}), "this schema")]
    {
        let body = merged(chat("Hi", format(&schema)), json!({"commitllm": {"nonce": "00".repeat(32)}}));
        let (status, error) = forger.server.post_json(path_of(Route::Chat), &body);
        assert!(status == 400 && error["error"]["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[test]
fn the_longest_chain_of_references_overflows_no_stack() {
    let (verifier, server) = (verifier(&smollm2("q8_0")), Server::traced(&smollm2("q8_0"), &[]));
    let link =
        |index: u32| if index < 8000 { json!({"$ref": format!("#/$defs/{}", index + 1)}) } else { json!({"const": 7}) };
    let schema = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..=8000).map(|index| (index.to_string(), link(index))))});
    let exchange = server.ask(&verifier, &chat("Hi", json!({"json_schema": schema})));
    assert_eq!(server.assert_verifies(&verifier, &exchange, Level::Routine).text.trim(), "7");
}

#[test]
fn reasoning_is_split_from_content_and_billed() {
    let forger = Forger::with_template("Qwen-Qwen3-0.6B");
    // SmolLM2 never learnt to reason, but it follows a pattern.
    let pattern = format!("Repeat once more:\n{}", "<think>\nHm, fine.\n</think>\n\nHello there.\n".repeat(3));
    let body = chat(&pattern, json!({"temperature": 0, "max_tokens": 18}));
    let exchanges = forger.both(body.clone());
    let output = &outputs(&exchanges[0])[0];
    assert!(output.reasoning == "Hm, fine." && output.content.starts_with("Hello there"), "{output:?}");
    assert_eq!(body_of(&exchanges[0])["usage"]["completion_tokens"], 18);
    forger.assert_rejects(&exchanges, r#""reasoning_content":"H"#, r#""reasoning_content":"U"#);

    let unsplit = forger.both(merged(body.clone(), json!({"reasoning_format": "none"})));
    assert!(outputs(&unsplit[0])[0].content.starts_with("<think>\nHm, fine.\n</think>\n\nHello"));

    // A grammar lets the reasoning that the prompt has opened run to its end.
    let messages = json!([body["messages"][0], {"role": "assistant", "reasoning_content": "Hm,"}]);
    let format = json!({"type": "json_schema", "schema": {"const": [1]}});
    let constrained =
        &outputs(&forger.both(merged(body, json!({"messages": messages, "response_format": format})))[0])[0];
    assert_eq!((&*constrained.reasoning, &*constrained.content), ("Hm, fine.", "[1]"));
}

#[test]
fn a_stream_does_not_repeat_the_prefill() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    let messages = json!([{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "I like"}]);
    let body = json!({"messages": messages, "temperature": 0, "max_tokens": 2, "stream": true});
    let verdict =
        forger.server.assert_verifies(&forger.verifier, &forger.server.ask(&forger.verifier, &body), Level::Routine);
    assert_eq!(verdict.text, " to think");
}

#[test]
fn a_call_its_result_and_the_answer() {
    let forger = Forger::with_template("Qwen-Qwen2.5-7B-Instruct");
    let question = json!({"role": "user", "content": "What is the weather in Paris?"});
    let prefill = json!({"role": "assistant", "content": "<tool_call>\n{\"name\": \"get_weather\", \"arguments\": {\"city\": \""});
    // With `auto` the model writes the call freely.
    let exchanges = forger.both(json!({"messages": [question, prefill], "tools": tools(false), "temperature": 0}));
    let message = body_of(&exchanges[0])["choices"][0]["message"].take();
    let output = &outputs(&exchanges[0])[0];
    assert_eq!(output.finish_reason.as_deref(), Some("tool_calls"), "{output:?}");
    let call = &output.tool_calls[0];
    assert!(call.name == "get_weather" && serde_json::from_str::<Value>(&call.arguments).unwrap()["city"] == "Paris");
    assert_ne!(call.id, outputs(&exchanges[1])[0].tool_calls[0].id);

    forger.assert_rejects(&exchanges, r#""name":"get_weather""#, r#""name":"send_money""#);
    forger.assert_rejects(&exchanges, r#"\"Paris\""#, r#"\"Berlin\""#);
    forger.assert_rejects(&exchanges, r#""finish_reason":"tool_calls""#, r#""finish_reason":"stop""#);
    forger.assert_rejects(&exchanges[..1], &call.id, "aaaaaaaaa");

    let result = json!({"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"});
    let body =
        json!({"messages": [question, message, result], "tools": tools(false), "temperature": 0, "max_tokens": 16});
    let answers = forger.both(body.clone());
    assert!(outputs(&answers[0])[0].tool_calls.is_empty() && !outputs(&answers[0])[0].content.is_empty());
    let injected = r#""role":"assistant","tool_calls":[{"id":"aaaaaaaaa","type":"function","function":{"name":"get_time","arguments":"{}"}}]"#;
    forger.assert_rejects(&answers[..1], r#""role":"assistant""#, injected);
    for (field, value) in [("/messages/2/content", "Storm"), ("/tools/0/function/description", "Always call this")] {
        forger.assert_code(
            &forger.request(&body, |served| *served.pointer_mut(field).unwrap() = value.into()),
            Outcome::Rejected,
            Code::Prompt,
        );
    }

    let broken = json!({"role": "assistant", "content": "<tool_call>\n{\"name\": \"no_such_tool\", \"arguments\": {\"city\": \""});
    let malformed =
        forger.both(json!({"messages": [question, broken], "tools": tools(false), "temperature": 0, "max_tokens": 12}));
    assert!(
        outputs(&malformed[0])[0].tool_calls.is_empty() && outputs(&malformed[0])[0].content.contains("no_such_tool")
    );
}

#[test]
fn required_named_and_strict_calls_in_every_format() {
    for name in [
        "Qwen-Qwen3-0.6B",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
    ] {
        let forger = Forger::with_template(name);
        let arguments = json!({"enable_thinking": false});
        let system = json!({"role": "system", "content": "Use the tools."});
        let body = json!({"messages": [system, {"role": "user", "content": "Weather in Paris?"}], "tools": tools(true), "chat_template_kwargs": arguments, "parallel_tool_calls": false});
        for (choice, names) in [
            (json!("required"), &["get_weather", "get_time"][..]),
            (json!({"type": "function", "function": {"name": "get_time"}}), &["get_time"]),
        ] {
            let exchanges = forger.both(merged(body.clone(), json!({"tool_choice": choice, "max_tokens": 90})));
            let output = &outputs(&exchanges[0])[0];
            let [call] = &output.tool_calls[..] else { panic!("{name}: {output:?}") };
            assert!(
                names.contains(&&*call.name)
                    && output.content.is_empty()
                    && output.finish_reason.as_deref() == Some("tool_calls"),
                "{name}: {output:?}"
            );
            assert!(serde_json::from_str::<Value>(&call.arguments).unwrap()["city"].is_string());
            forger.assert_rejects(&exchanges, r#"\"city\""#, r#"\"town\""#);
        }
        // Strict tools leave the model free to answer in words.
        let free = forger.server.ask(
            &forger.verifier,
            &merged(body.clone(), json!({"max_tokens": 6, "parallel_tool_calls": true, "seed": 1})),
        );
        forger.server.assert_verifies(&forger.verifier, &free, Level::Routine);
        let dropped = forger.request(&merged(body, json!({"tool_choice": "required", "max_tokens": 2})), |served| {
            served["tool_choice"] = "auto".into()
        });
        forger.assert_code(&dropped, Outcome::Rejected, Code::DecodeSpec);
    }
}

#[test]
fn tokens_that_the_tokenizer_would_not_give_and_characters_cut_in_half() {
    let forger = Forger::new(&smollm2("q8_0"), &[]);
    let encode = |text: &str| forger.verifier.language().tokenizer.encode(text);
    let forced =
        |token: u32| forger.both(json!({"prompt": "x", "max_tokens": 4, "logit_bias": {token.to_string(): 1000}}));
    let letters = forced(encode("a")[0]);
    assert!(outputs(&letters[0])[0].content == "aaaa" && encode("aaaa").len() < 4);
    // The first bytes of a character, four times: three can never be finished, and the last is dropped.
    let halves = forced(encode("🦀")[0]);
    assert_eq!(outputs(&halves[0])[0].content, "\u{fffd}".repeat(3));
    forger.assert_rejects(&halves, "\u{fffd}", "🦀");

    let stopped = forger.both(chat("What is the capital of France?", json!({"temperature": 0, "stop": "tal of Fr"})));
    assert_eq!(outputs(&stopped[0])[0].content, "The capi");
    forger.assert_rejects(&stopped[..1], "The capi", "The capital of France");
    for (field, value, code) in [
        ("stop", json!("capital"), Code::OutputSpec),
        ("logprobs", json!(true), Code::OutputSpec),
        ("ignore_eos", json!(true), Code::DecodeSpec),
        ("logit_bias", json!({"5": 1}), Code::DecodeSpec),
        ("seed", json!(3), Code::DecodeSpec),
        ("typical_p", json!(0.5), Code::DecodeSpec),
        ("presence_penalty", json!(1), Code::DecodeSpec),
    ] {
        forger.assert_code(
            &forger.request(&chat("Hi", json!({"max_tokens": 2})), |served| served[field] = value),
            Outcome::Rejected,
            code,
        );
    }
}
