//! Renders a conversation as llama-server does. What a template can take is found by trying it.

use super::Tokenizer;
use super::conversation::{Content, Conversation, Message, Part, ToolChoice};
use super::jinja::Program;
use super::syntax::{CallSyntax, Calls, Form, REASONING_TAGS, ReasoningTags};
use crate::error::{refuse, require};
use crate::hash::{Digest, Domain};
use crate::{Error, Result};
use jiff::civil::Date;
use serde_json::{Map, Value, json};
use std::sync::OnceLock;

/// Stands for the template of a model that has none.
pub const CHATML_NAME: &str = "chatml";
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const MAX_SOURCE: usize = 1 << 20;

pub struct Template {
    source: String,
    pub digest: Digest,
    /// A template that does not compile fails only the requests that need it.
    compiled: OnceLock<Result<Compiled, String>>,
}

struct Compiled {
    program: Program,
    takes_text: bool,
    takes_parts: bool,
    takes_system: bool,
    /// Whether earlier reasoning goes in as a part of the content.
    takes_thinking_parts: bool,
    /// Whether it says how reasoning is laid out.
    pads_reasoning: bool,
    /// Whether a call's arguments go in as an object, and not as a string.
    takes_objects: bool,
    takes_parallel_calls: bool,
    calls: Option<CallSyntax>,
    reasoning: Option<&'static ReasoningTags>,
}

/// The variables that llama-server sets, unless `arguments` does.
fn variables(
    messages: Value,
    tools: Vec<Value>,
    arguments: &Map<String, Value>,
    tokenizer: &Tokenizer,
) -> Map<String, Value> {
    let mut variables =
        Map::from_iter([("enable_thinking".into(), true.into()), ("preserve_reasoning".into(), true.into())]);
    variables.extend(arguments.clone());
    if let Some(preserve) = variables["preserve_reasoning"].as_bool() {
        variables.insert("preserve_thinking".into(), preserve.into());
        variables.extend(
            ["clear_thinking", "truncate_history_thinking", "drop_thinking"]
                .map(|name| (name.into(), (!preserve).into())),
        );
    }
    variables.extend(arguments.get("reasoning_effort").map(|effort| ("reasoning_strength".into(), effort.clone())));
    variables.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
    let (bos, eos) = tokenizer.markers();
    variables.extend([
        ("messages".into(), messages),
        ("bos_token".into(), bos.text.into()),
        ("eos_token".into(), eos.text.into()),
    ]);
    variables
}

fn tool(name: &str, description: &str, parameters: &Value) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

impl Compiled {
    fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self, minijinja::Error> {
        let program = Program::compile(source)?;
        let show = |messages, tools| {
            program.render(&variables(messages, tools, &Map::new(), tokenizer), Date::ZERO).unwrap_or_default()
        };
        let with_content = |content: Value| show(json!([{"role": "user", "content": content}]), Vec::new());
        let takes_text = with_content("PROBE".into()).contains("PROBE");
        // A template that merely prints the list shows the extra field.
        let as_parts = with_content(json!([{"type": "text", "text": "PROBE", "extra": "PRINTED"}]));
        let content = |text: &str| if takes_text { json!(text) } else { json!([{"type": "text", "text": text}]) };
        let user = json!({"role": "user", "content": content("Hello")});

        let with_calls = |arguments: &[Value]| {
            let call = |arguments| json!({"type": "function", "function": {"name": "probe", "arguments": arguments}, "id": "call00001"});
            let called = json!({"role": "assistant", "content": content(""), "tool_calls": Vec::from_iter(arguments.iter().map(call))});
            let result = json!({"role": "tool", "content": content("Done"), "tool_call_id": "call00001"});
            let schema = json!({"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]});
            show(json!([user, called, result]), vec![tool("probe", "A tool", &schema)])
        };
        let takes_objects = with_calls(&[json!({"x": "FIRST"})]).contains("FIRST");
        let arguments = ["FIRST", "SECOND"]
            .map(|x| if takes_objects { json!({"x": x}) } else { json!({"x": x}).to_string().into() });
        let calls = CallSyntax::seen_in(&with_calls(&arguments[..1]), "probe");
        let thought =
            json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "PROBE", "extra": "PRINTED"}]});
        let thought = show(json!([user, thought, user]), Vec::new());
        Ok(Self {
            takes_thinking_parts: thought.contains("PROBE") && !thought.contains("PRINTED"),
            pads_reasoning: source.contains("reasoning_content"),
            takes_text,
            takes_parts: as_parts.contains("PROBE") && !as_parts.contains("PRINTED"),
            takes_system: show(json!([{"role": "system", "content": content("PROBE")}, user]), Vec::new())
                .contains("PROBE"),
            takes_objects,
            takes_parallel_calls: with_calls(&arguments).contains("SECOND"),
            // A call that has no marker of its own can only be the whole reply.
            reasoning: REASONING_TAGS
                .iter()
                .find(|tags| calls != Some(CallSyntax::Llama3) && source.contains(tags.close)),
            calls,
            program,
        })
    }

    /// Puts messages in the form that the template takes.
    fn adapt(&self, messages: &[Message]) -> Result<Vec<Message>> {
        let mut messages = messages.to_vec();
        if !self.takes_system && messages[0].role == "system" {
            let system = messages.remove(0).content.joined();
            require!(!messages.is_empty(), "the chat template has no system role, so it needs a message of the user's");
            messages[0].content = Content::Text(format!("{system}\n{}", messages[0].content.joined()));
        }
        for message in &mut messages {
            if self.takes_thinking_parts && !message.reasoning_content.is_empty() {
                let thinking = std::mem::take(&mut message.reasoning_content);
                message.content =
                    Content::Parts(vec![Part::Thinking { thinking }, Part::Text { text: message.content.joined() }]);
            }
            match &message.content {
                Content::Parts(_) if !self.takes_parts => message.content = Content::Text(message.content.joined()),
                Content::Text(text) if self.takes_parts && !self.takes_text => {
                    message.content = Content::Parts(vec![Part::Text { text: text.clone() }])
                }
                _ => {}
            }
            for call in message.tool_calls.iter_mut().filter(|_| self.takes_objects) {
                let arguments = &mut call["function"]["arguments"];
                let parsed = serde_json::from_str(arguments.as_str().unwrap_or_default());
                *arguments = parsed
                    .map_err(|error| Error::Invalid(format!("the `arguments` of a tool call are not JSON: {error}")))?;
            }
        }
        Ok(messages)
    }

    fn calls(&self, conversation: &Conversation) -> Result<Option<Calls>> {
        let offered = conversation.tools.iter().map(|tool| tool.name.clone());
        let (names, single) = match &conversation.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Function(name) => (vec![name.clone()], true),
            ToolChoice::Auto | ToolChoice::Required => (offered.collect(), false),
        };
        let Some(syntax) = self.calls else {
            refuse!("`tools` with this chat template, which writes no calls in the Hermes, Llama 3 or Mistral format");
        };
        let parallel = !single
            && syntax != CallSyntax::Llama3
            && conversation.parallel_tool_calls.unwrap_or(self.takes_parallel_calls);
        Ok(Some(Calls { syntax, names, parallel }))
    }

    /// Ends a prompt with the start of the assistant's turn. `turn` is where the generation prompt begins.
    fn continue_turn(&self, prompt: &mut String, turn: usize, prefill: &Message) {
        let content = prefill.content.joined();
        if content.is_empty() && prefill.reasoning_content.is_empty() {
            return;
        }
        if let Some(tags) = self.reasoning {
            let padding = if self.pads_reasoning { tags.padding } else { [""; 3] };
            prompt.truncate(prompt[turn..].find(tags.open).map_or(prompt.len(), |at| turn + at));
            prompt.extend([tags.open, padding[0], &prefill.reasoning_content]);
            if !content.is_empty() {
                prompt.extend([padding[1], tags.close, padding[2]]);
            }
        }
        prompt.push_str(&content);
    }
}

impl Template {
    pub fn new(source: &str) -> Self {
        // How an editor saved the file does not count. Jinja itself ignores the style of line ends, and a last one.
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let source = source.strip_suffix('\n').unwrap_or(&source);
        let source = if source == CHATML_NAME { CHATML } else { source };
        Self { source: source.into(), digest: Domain::TEMPLATE.hash(source.as_bytes()), compiled: OnceLock::new() }
    }

    fn compiled(&self, tokenizer: &Tokenizer) -> Result<&Compiled> {
        require!(self.source.len() <= MAX_SOURCE, "the chat template has more than {MAX_SOURCE} bytes");
        let compiled =
            self.compiled.get_or_init(|| Compiled::new(&self.source, tokenizer).map_err(|error| error.to_string()));
        compiled.as_ref().map_err(|cause| Error::Unsupported(format!("this chat template: {cause}")))
    }

    /// Checks that it compiles, and is a template at all.
    pub fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        let compiled = self.compiled(tokenizer)?;
        require!(
            compiled.takes_text || compiled.takes_parts,
            "the chat template does not show a user's message; is it Jinja source?"
        );
        Ok(())
    }

    /// The prompt, and the form that its reply takes.
    pub fn render(&self, conversation: &Conversation, tokenizer: &Tokenizer, date: Date) -> Result<(String, Form)> {
        let compiled = self.compiled(tokenizer)?;
        let calls = compiled.calls(conversation)?;
        let tools =
            conversation.tools.iter().map(|offered| tool(&offered.name, &offered.description, &offered.parameters));
        let mut variables = variables(
            json!(compiled.adapt(&conversation.messages)?),
            tools.collect(),
            &conversation.arguments,
            tokenizer,
        );
        let mut render = |add_generation_prompt: bool| {
            variables.extend(add_generation_prompt.then(|| ("add_generation_prompt".into(), true.into())));
            compiled
                .program
                .render(&variables, date)
                .map_err(|error| Error::Invalid(format!("the chat template failed: {error}")))
        };

        // Where the assistant's turn begins matters only if the prompt can open its reasoning.
        let before = compiled.reasoning.map(|_| render(false)).transpose()?;
        let mut prompt = render(conversation.add_generation_prompt)?;
        let common = |before: String| {
            prompt.chars().zip(before.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum()
        };
        let (turn, mut start) = (before.map_or(prompt.len(), common), prompt.len());
        if let Some(prefill) = &conversation.prefill {
            compiled.continue_turn(&mut prompt, turn, prefill);
        }
        start = compiled.reasoning.and_then(|tags| prompt[turn..].find(tags.open)).map_or(start, |at| turn + at);
        let form = Form {
            head: prompt[start..].into(),
            is_prefilled: conversation.prefill.as_ref().is_some_and(|prefill| !prefill.content.joined().is_empty()),
            reasoning: compiled.reasoning,
            splits_reasoning: conversation.split_reasoning,
            calls,
        };

        // What the tokenizer adds, the template must not add again.
        let (bos, eos) = tokenizer.markers();
        let text = prompt.strip_prefix(bos.text).filter(|_| bos.added).unwrap_or(&prompt);
        Ok((text.strip_suffix(eos.text).filter(|_| eos.added).unwrap_or(text).into(), form))
    }
}
