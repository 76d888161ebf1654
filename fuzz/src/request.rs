//! A request that is accepted can be answered, and each draw of that answer is one that a verifier accepts.

use crate::sample::{self, MODEL};
use crate::template::{self, LANGUAGES};
use crate::{Target, tagged};
use commitllm::spec::{Language, Reply, Request, Route, Sampler, TokenLogprobs, date_of};
use serde_json::{Value, json};

/// The input is a byte that chooses the template, or else a completion, and then the body.
pub const TARGET: Target = Target { name: "request", run, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let schema = json!({
        "type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {
            "a": {"type": "string", "pattern": "^[a-c]{2,5}$", "maxLength": 9},
            "b": {"type": "array", "items": {"$ref": "#/$defs/b"}, "minItems": 1, "maxItems": 3},
            "c": {"allOf": [{"enum": ["x", 1, null]}, {"const": 1}]},
            "d": {"type": "string", "format": "date"},
        },
        "$defs": {"b": {"anyOf": [{"type": "integer", "minimum": -5, "maximum": 70, "multipleOf": 5}, {"$ref": "#"}]}},
    });
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": true}});
    let completion = json!({
        "prompt": [1, 5, 9], "n": 2, "seed": 4, "stop": ["ab", "é"], "logprobs": 3, "logit_bias": {"5": -2.5, "6": false},
        "temperature": 1.5, "top_k": 0, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "repeat_penalty": 1.1,
        "repeat_last_n": -1, "presence_penalty": 0.5, "frequency_penalty": 0.5, "ignore_eos": true, "max_tokens": 4,
    });
    let mut bodies = vec![
        (4, completion),
        (4, json!({"prompt": "the cat", "json_schema": {"oneOf": [{"type": "number"}, {"type": "null"}]}})),
        (0, json!({"messages": messages, "response_format": format, "commitllm": {"date": "2030-01-31"}})),
        (0, json!({"messages": [messages[0], {"role": "assistant", "content": "It", "reasoning_content": "So"}]})),
    ];
    for (syntax, choice) in [json!("required"), json!("auto"), json!({"function": {"name": "f"}})].iter().enumerate() {
        let mut body = template::conversation();
        (body["tool_choice"], body["tools"][0]["function"]["strict"]) = (choice.clone(), true.into());
        bodies.push((syntax as u8, body));
    }
    bodies.iter().map(|(tag, body): &(u8, Value)| tagged(*tag, body.to_string())).collect()
}

fn run(input: &[u8]) -> bool {
    let Some((&tag, body)) = input.split_first() else { return false };
    let language = LANGUAGES.get(usize::from(tag) % (LANGUAGES.len() + 1));
    let route = language.map_or(Route::Completion, |_| Route::Chat);
    let prepare = |body| Request::prepare(route, body, &MODEL, [7; 32], date_of(0));
    let Ok(prepared) = prepare(body) else { return false };
    assert!(Request::is_in(&prepared));
    assert_eq!(prepare(&prepared).unwrap(), prepared);
    answer(language.unwrap_or(&LANGUAGES[0]), route, body)
}

/// Generates the first tokens of a reply from made-up logits.
pub(crate) fn answer(language: &Language, route: Route, body: &[u8]) -> bool {
    let Ok(job) = sample::resolve(language, route, body) else { return false };
    let shape = language.description.shape;
    assert!(job.prompt.len() < shape.context && job.prompt.iter().all(|&token| (token as usize) < shape.tokens));

    let (mut sampler, mut reply) = (Sampler::new(&job, &language.description, 0), Reply::new(&job, 0, shape.context));
    while reply.finish().is_none() && sampler.drawn() < 12 {
        let offset = body.len() + 7 * sampler.drawn();
        let logits = Vec::from_iter((0..shape.tokens).map(|token| ((token * 37 + offset) % 101) as f32 / 8.0));
        let Ok(step) = sampler.step() else { return false };
        let draw = step.record(&mut logits.clone()).unwrap();
        assert!(step.is_well_formed(&draw), "{draw:?}");
        let token = step.pick(&draw);
        if let Some(count) = job.output.logprobs {
            let reported = TokenLogprobs::new(&logits, token, count as usize, &language.tokenizer);
            assert!(reported.is_well_formed(token, count as usize, &language.tokenizer));
        }
        if sampler.advance(token).is_err() {
            return false;
        }
        reply.push(token, language);
        reply.take();
    }
    true
}
