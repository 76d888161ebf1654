//! Requests, and the replies to them.

use crate::caps::Caps;
use commitllm::spec::{Job, Language, Reply, Route};
use commitllm_fuzz::model::{File, array, count, open, text};
use commitllm_fuzz::sample::{self, MODEL};
use commitllm_fuzz::template;
use serde_json::{Value, json};

/// The sample model with a context of two million tokens.
pub fn language(template: &str) -> commitllm::Result<Language> {
    let mut model = (**MODEL).clone();
    model.shape.context = 1 << 21;
    let mut language = Language::new(model.into());
    language.pin_template(template).map(|()| language)
}

/// A chat of one message, with further fields.
pub fn chat(mut fields: Value) -> Vec<u8> {
    if fields["messages"].is_null() {
        fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    }
    fields.to_string().into()
}

/// Resolves a chat under a template that takes tools.
pub fn resolve(body: &[u8]) -> commitllm::Result<Job> {
    sample::resolve(&language(&template::source(0))?, Route::Chat, body)
}

fn tools(count: usize) -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let tool = |index| json!({"function": {"name": format!("f{index}"), "parameters": parameters, "strict": true}});
    (0..count).map(tool).collect()
}

#[test]
fn a_request_past_a_limit_is_refused() {
    let caps = Caps::mebibytes(64);
    let call = json!({"function": {"name": "f", "arguments": format!("[{}0]", "0,".repeat(1 << 20))}});
    let called = json!([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": ""}]);
    for (body, cause) in [
        (vec![b' '; (16 << 20) + 1], "has 16777217 bytes"),
        (format!(r#"{{"a": [{}0]}}"#, "0,".repeat(8_000_000)).into(), "JSON values in the request"),
        (format!(r#"{{"a": {}"#, "[".repeat(100_000)).into(), "recursion limit"),
        (chat(json!({"messages": called})), "JSON values in the `arguments`"),
        (chat(json!({"tools": tools(257)})), "257 tools"),
        (chat(json!({"stop": vec!["a"; 65]})), "`stop`"),
        (chat(json!({"stop": "a".repeat(1025)})), "`stop`"),
        (chat(json!({"n": 65})), "`n` is 65"),
        (chat(json!({"logprobs": true, "top_logprobs": 101})), "is 101"),
        (chat(json!({"tool_choice": "a".repeat(1 << 20)})), "it must be auto, none"),
    ] {
        caps.refuses(cause, || resolve(&body));
    }
}

#[test]
fn a_prompt_that_cannot_fit_is_not_tokenised() {
    let (caps, body) = (Caps::mebibytes(128), json!({"prompt": "a".repeat(15 << 20)}).to_string());
    // The second model's longest token alone would let the text fit.
    let tokens = array((0..10).map(|id| text(&"a".repeat(1 + 20 * id))));
    let roomy = File::scored().with("tokenizer.ggml.tokens", tokens).with("llama.context_length", count(1 << 17));
    let roomy = roomy.with("tokenizer.ggml.token_type", array(vec![count(1); 10]));
    for (file, cause) in [(File::scored(), "context of 256 tokens"), (roomy, "the limit is 2097152")] {
        let language = Language::new(open(&file.bytes()).unwrap().description().clone());
        caps.refuses(cause, || sample::resolve(&language, Route::Completion, body.as_bytes()));
    }
}

#[test]
fn a_long_conversation_with_many_tools_is_accepted() {
    let caps = Caps::mebibytes(256);
    let message = |index: usize| json!({"role": (["user", "assistant"][index % 2]), "content": "the cat, ".repeat(12)});
    let body = chat(json!({"messages": Value::from_iter((0..10_001).map(message)), "tools": tools(256)}));
    assert!(caps.run(|| resolve(&body)).unwrap().prompt.len() > 1 << 17);
}

#[test]
fn a_long_reply_streams_in_linear_time() {
    let (caps, words) = (Caps::mebibytes(64), "so <tool ".repeat(100_000));
    let (language, body) = (language(&template::source(0)).unwrap(), chat(template::conversation()));
    let job = sample::resolve(&language, Route::Chat, &body).unwrap();
    let (mut reply, mut sizes) = (Reply::new(&job, 0, language.description.shape.context), [0; 2]);
    caps.run(|| {
        for byte in format!("<think>{words}.</think>{words}.").bytes() {
            reply.push(sample::FIRST_BYTE + u32::from(byte), &language);
            let output = reply.take();
            sizes = [sizes[0] + output.reasoning.len(), sizes[1] + output.content.len()];
        }
    });
    assert_eq!(sizes, [words.len() + 1; 2]);
}
