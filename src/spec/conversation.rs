//! The messages and tools of a chat request, in the form in which llama-server hands them to a template.

use super::fields::{Fields, is_empty};
use crate::error::{refuse, require};
use crate::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value, json};

const MAX_TOOLS: usize = 256;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    Text {
        text: String,
    },
    /// Only for a template that takes reasoning in this form.
    Thinking {
        thinking: String,
    },
}

impl Content {
    pub fn joined(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Parts(parts) => {
                let texts = parts.iter().map(|(Part::Text { text } | Part::Thinking { thinking: text })| text.as_str());
                texts.skip_while(|text| text.is_empty()).collect::<Vec<_>>().join("\n")
            }
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Message {
    pub role: String,
    pub content: Content,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    tool_call_id: String,
    /// Each with its arguments as a string.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
}

#[derive(Serialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub parameters: Value,
    pub strict: bool,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Function(String),
}

#[derive(Serialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The start of the assistant's turn, which the reply continues.
    pub prefill: Option<Message>,
    pub add_generation_prompt: bool,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: Option<bool>,
    /// Further variables for the template.
    pub arguments: Map<String, Value>,
    pub split_reasoning: bool,
}

fn list<'a>(fields: Fields<'a>, name: &str) -> Result<&'a [Value]> {
    let items = fields.value(name).map_or(Some(&[][..]), |value| value.as_array().map(Vec::as_slice));
    items.ok_or_else(|| Error::Invalid(format!("`{name}` must be a list")))
}

/// The `function` of a tool, a call or a choice.
fn function_of<'a>(value: &'a Value, what: &str) -> Result<Fields<'a>> {
    let fields = Fields::of(value, what)?;
    match fields.get("type")?.unwrap_or("function") {
        "function" => {
            Fields::of(fields.value("function").unwrap_or(&Value::Null), &format!("the `function` of {what}"))
        }
        other => refuse!("{what} of type {other:?}"),
    }
}

fn read_call(call: &Value) -> Result<Value> {
    let function = function_of(call, "a tool call")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if !text.trim().is_empty() => text.clone(),
        Some(Value::String(_)) | None => "{}".into(),
        Some(other) => other.to_string(),
    };
    let mut normal =
        json!({"type": "function", "function": {"name": function.required::<&str>("name")?, "arguments": arguments}});
    if let Some(id) = Fields::of(call, "a tool call")?.get::<&str>("id")?.filter(|id| !id.is_empty()) {
        normal["id"] = id.into();
    }
    Ok(normal)
}

pub fn read_message(message: &Value) -> Result<Message> {
    let message = Fields::of(message, "each of `messages`")?;
    if let Some(name) =
        ["audio", "function_call"].into_iter().find(|name| message.value(name).is_some_and(|value| !is_empty(value)))
    {
        refuse!("the message field `{name}`");
    }
    let read_part = |part| {
        let part = Fields::of(part, "each content part")?;
        match part.required("type")? {
            "text" => Ok(Part::Text { text: part.required("text")? }),
            other => refuse!("content of type {other:?}"),
        }
    };
    let text = |name| message.get(name).map(Option::unwrap_or_default);
    let role = message.required("role").map(|role| if role == "developer" { "system" } else { role })?;
    require!(role == "assistant" || message.0.contains_key("content"), "a message of role {role:?} has no `content`");
    Ok(Message {
        role: role.into(),
        content: match message.value("content") {
            Some(Value::Array(parts)) if parts.is_empty() => Content::Text(String::new()),
            Some(Value::Array(parts)) => Content::Parts(parts.iter().map(read_part).collect::<Result<_>>()?),
            _ => Content::Text(text("content")?),
        },
        reasoning_content: text("reasoning_content")?,
        name: text("name")?,
        tool_call_id: text("tool_call_id")?,
        tool_calls: list(message, "tool_calls")?.iter().map(read_call).collect::<Result<_>>()?,
    })
}

fn read_tool(tool: &Value) -> Result<Tool> {
    let function = function_of(tool, "a tool")?;
    if function.get("defer_loading")? == Some(true) || tool["defer_loading"] == true {
        refuse!("the tool field `defer_loading`");
    }
    let name: String = function.required("name")?;
    require!(!name.is_empty(), "a tool's `name` is empty");
    Ok(Tool {
        name,
        description: function.get("description")?.unwrap_or_default(),
        parameters: Value::Object(function.get("parameters")?.unwrap_or_default()),
        strict: function.get("strict")?.unwrap_or(false),
    })
}

fn read_tool_choice(fields: Fields, tools: &[Tool]) -> Result<ToolChoice> {
    let choice = match fields.value("tool_choice") {
        Some(named @ Value::Object(_)) => ToolChoice::Function(function_of(named, "`tool_choice`")?.required("name")?),
        _ => match fields.get("tool_choice")?.unwrap_or("auto") {
            "auto" if !tools.is_empty() => ToolChoice::Auto,
            "auto" | "none" => ToolChoice::None,
            "required" => ToolChoice::Required,
            other => {
                return Err(Error::Invalid(format!(
                    "`tool_choice` is {other:?}; it must be auto, none, required or a function"
                )));
            }
        },
    };
    match &choice {
        ToolChoice::Function(name) => require!(
            tools.iter().any(|tool| tool.name == *name),
            "`tool_choice` names {name:?}, which is not in `tools`"
        ),
        choice => require!(*choice == ToolChoice::None || !tools.is_empty(), "`tool_choice` needs `tools`"),
    }
    Ok(choice)
}

fn read_arguments(fields: Fields) -> Result<Map<String, Value>> {
    let mut arguments: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    arguments.retain(|_, value| !value.is_null());
    if let Some(name) =
        ["messages", "tools", "add_generation_prompt"].into_iter().find(|&name| arguments.contains_key(name))
    {
        refuse!("`{name}` in `chat_template_kwargs`");
    }
    Fields(&arguments).get::<bool>("enable_thinking")?;
    match fields.get("reasoning_effort")?.unwrap_or("") {
        "" => {}
        "none" => _ = arguments.entry("enable_thinking").or_insert(false.into()),
        effort => _ = arguments.insert("reasoning_effort".into(), effort.into()),
    }
    Ok(arguments)
}

impl Conversation {
    pub fn read(fields: Fields) -> Result<Self> {
        let mut messages = list(fields, "messages")?.iter().map(read_message).collect::<Result<Vec<_>>>()?;
        let calls = messages.iter().flat_map(|message| &message.tool_calls);
        let arguments = calls.filter_map(|call| call["function"]["arguments"].as_str());
        super::json::check_size("the `arguments` of the tool calls", arguments.map(str::as_bytes))?;
        let prefill = messages.pop_if(|last| last.role == "assistant");
        require!(!messages.is_empty(), "`messages` needs a message that is not the assistant's");
        if let Some(prefill) = &prefill {
            require!(
                prefill.tool_calls.is_empty(),
                "the last message is the assistant's and has tool calls, but no results follow"
            );
            require!(
                messages.last().is_some_and(|last| last.role != "assistant"),
                "`messages` ends in two of the assistant's"
            );
        }
        if fields
            .value("continue_final_message")
            .is_some_and(|value| !is_empty(value) && (prefill.is_none() || *value != true))
        {
            refuse!("`continue_final_message`, except as true after a message of the assistant's");
        }

        let tools = list(fields, "tools")?;
        require!(tools.len() <= MAX_TOOLS, "the request has {} tools; the limit is {MAX_TOOLS}", tools.len());
        let tools = tools.iter().map(read_tool).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            add_generation_prompt: prefill.is_some() || fields.get("add_generation_prompt")?.unwrap_or(true),
            tool_choice: read_tool_choice(fields, &tools)?,
            parallel_tool_calls: fields.get("parallel_tool_calls")?,
            arguments: read_arguments(fields)?,
            split_reasoning: match fields.get("reasoning_format")?.unwrap_or("auto") {
                "auto" | "deepseek" => true,
                "none" => false,
                other => refuse!("the `reasoning_format` {other:?}"),
            },
            messages,
            prefill,
            tools,
        })
    }
}
