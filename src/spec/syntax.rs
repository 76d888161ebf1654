//! Finds the reasoning, the content and the tool calls in an assistant's turn.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::ops::Range;

pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What a prefill puts after the opening tag, before the closing one, and after that.
    pub padding: [&'static str; 3],
}

pub static REASONING_TAGS: [ReasoningTags; 3] = [
    ReasoningTags { open: "<think>", close: "</think>", padding: ["\n", "\n", "\n\n"] },
    ReasoningTags { open: "[THINK]", close: "[/THINK]", padding: ["", "", ""] },
    ReasoningTags { open: "<|channel>thought", close: "<channel|>", padding: ["\n", "", ""] },
];

pub const HERMES_OPEN: &str = "<tool_call>";
pub const HERMES_CLOSE: &str = "</tool_call>";
pub const LLAMA3_TAG: &str = "<|python_tag|>";
pub const MISTRAL_OPEN: &str = "[TOOL_CALLS]";
pub const MISTRAL_ID: &str = "[CALL_ID]";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";

/// Whether a control token is part of one of these syntaxes, and so has to be seen in a turn.
pub fn is_marker(token: &str) -> bool {
    [HERMES_OPEN, HERMES_CLOSE, LLAMA3_TAG, MISTRAL_OPEN, MISTRAL_ID, MISTRAL_ARGUMENTS, "<|channel>"].contains(&token)
        || REASONING_TAGS.iter().any(|tags| token == tags.open || token == tags.close)
}

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallSyntax {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, as Qwen does too.
    Hermes,
    /// `{"name": …, "parameters": {…}}` as the whole reply.
    Llama3,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}`
    MistralName,
}

impl CallSyntax {
    /// The syntax in which a rendered conversation calls a tool.
    pub(super) fn seen_in(rendered: &str, name: &str) -> Option<Self> {
        let dense: String = rendered.split_whitespace().collect();
        let starts = [
            (Self::Hermes, format!(r#"{HERMES_OPEN}{{"name":"{name}""#)),
            (Self::MistralList, format!(r#"{MISTRAL_OPEN}[{{"name":"{name}""#)),
            (Self::MistralName, format!("{MISTRAL_OPEN}{name}")),
            (Self::Llama3, format!(r#"<|end_header_id|>{{"name":"{name}","parameters":"#)),
        ];
        starts.into_iter().find_map(|(syntax, start)| dense.contains(&start).then_some(syntax))
    }

    /// What announces a call.
    pub(super) fn marker(self) -> &'static str {
        match self {
            Self::Hermes => HERMES_OPEN,
            Self::Llama3 => LLAMA3_TAG,
            Self::MistralList | Self::MistralName => MISTRAL_OPEN,
        }
    }
}

/// The calls that a reply may make.
#[derive(Clone)]
pub struct Calls {
    pub syntax: CallSyntax,
    pub names: Vec<String>,
    pub parallel: bool,
}

/// The form of an assistant's turn.
#[derive(Clone, Default)]
pub struct Form {
    /// The part of the turn that is in the prompt already.
    pub head: String,
    /// Whether that includes content.
    pub is_prefilled: bool,
    pub reasoning: Option<&'static ReasoningTags>,
    /// If not, the reasoning stays in the content, with its tags.
    pub splits_reasoning: bool,
    pub calls: Option<Calls>,
}

#[derive(Deserialize)]
pub struct Call<'a> {
    pub name: String,
    #[serde(borrow, alias = "parameters")]
    pub arguments: &'a RawValue,
}

/// Where the parts of a turn lie.
#[derive(Default)]
pub struct Parts<'a> {
    pub reasoning: Range<usize>,
    pub content: Vec<Range<usize>>,
    pub calls: Vec<Call<'a>>,
}

/// A search for one text in a turn that grows. It never passes over the same part twice.
#[derive(Default)]
struct Search(usize);

impl Search {
    /// The first place at or after `start`, which never falls.
    fn find(&mut self, turn: &str, start: usize, text: &str) -> Option<usize> {
        let from = self.0.max(start);
        let found = memchr::memmem::find(&turn.as_bytes()[from..], text.as_bytes()).map(|at| from + at);
        self.0 = found.unwrap_or(turn.len().saturating_sub(text.len()).max(from));
        found
    }
}

/// What [`Form::parse`] has learnt from the start of a turn.
#[derive(Default)]
pub struct Searches {
    closing_tag: Search,
    marker: Search,
}

/// The JSON value that some text starts with, and the text after it.
fn leading_json<'a, T: Deserialize<'a>>(text: &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

/// A call as a JSON object. Serde would take a list for one too.
fn leading_call(text: &str) -> Option<(Call<'_>, &str)> {
    leading_json(text).filter(|_| text.trim_start().starts_with('{'))
}

/// Some text without an ending that could grow into `marker`, or the white space before that.
fn settled<'a>(text: &'a str, marker: &str) -> &'a str {
    let started = (1..marker.len()).rev().find(|&length| text.ends_with(&marker[..length]));
    text[..text.len() - started.unwrap_or(0)].trim_end()
}

impl Calls {
    /// The calls that follow a marker, and the text after them, if they are well formed.
    fn read<'a>(&self, text: &'a str) -> Option<(Vec<Call<'a>>, &'a str)> {
        let (calls, rest) = match self.syntax {
            CallSyntax::Hermes => leading_call(text)
                .and_then(|(call, rest)| Some((vec![call], rest.trim_start().strip_prefix(HERMES_CLOSE)?)))?,
            CallSyntax::Llama3 => {
                leading_call(text).filter(|(_, rest)| rest.trim().is_empty()).map(|(call, rest)| (vec![call], rest))?
            }
            CallSyntax::MistralList => {
                let (items, rest): (Vec<&RawValue>, _) = leading_json(text)?;
                (items.into_iter().map(|item| Some(leading_call(item.get())?.0)).collect::<Option<_>>()?, rest)
            }
            CallSyntax::MistralName => {
                // Looking past the next marker would take time in the square of their number.
                let (name, _) = text.split(MISTRAL_OPEN).next()?.split_once(MISTRAL_ARGUMENTS)?;
                let (arguments, rest) = leading_json(&text[name.len() + MISTRAL_ARGUMENTS.len()..])?;
                (vec![Call { name: name.split(MISTRAL_ID).next()?.trim().into(), arguments }], rest)
            }
        };
        let is_offered = |call: &Call| self.names.contains(&call.name) && call.arguments.get().starts_with('{');
        (!calls.is_empty() && calls.iter().all(is_offered)).then_some((calls, rest))
    }

    /// Where the content from `start` on stops being certain, while the turn is not over.
    fn certain_until(&self, turn: &str, start: usize, search: &mut Search) -> usize {
        let (text, marker) = (&turn[start..], self.syntax.marker());
        if self.syntax != CallSyntax::Llama3 {
            let found = search.find(turn, start, marker);
            return start + found.map_or_else(|| settled(text, marker), |at| turn[start..at].trim_end()).len();
        }
        let text = text.trim_start();
        if text.starts_with('{') || text.starts_with(marker) || marker.starts_with(text) { start } else { turn.len() }
    }

    /// Takes the calls out of a finished turn, with the white space around them. All else stays content.
    fn extract<'a>(&self, turn: &'a str, mut start: usize, parts: &mut Parts<'a>) {
        let (from, marker) = (start, self.syntax.marker());
        let candidates: Vec<_> = match self.syntax {
            CallSyntax::Llama3 => vec![(from, turn[from..].trim_start().strip_prefix(marker).unwrap_or(&turn[from..]))],
            _ => turn[from..]
                .match_indices(marker)
                .map(|(at, _)| (from + at, &turn[from + at + marker.len()..]))
                .collect(),
        };
        for (at, after) in candidates {
            let found = (at >= start).then(|| self.read(after)).flatten();
            if let Some((calls, rest)) =
                found.filter(|(calls, _)| self.parallel || parts.calls.len() + calls.len() == 1)
            {
                parts.content.push(start..start + turn[start..at].trim_end().len());
                parts.calls.extend(calls);
                let next = rest.trim_start();
                start = turn.len() - if next.starts_with(marker) || next.is_empty() { next } else { rest }.len();
            }
        }
        parts.content.push(start..turn.len());
    }
}

impl Form {
    /// Whether the control tokens of the syntaxes are part of the turn's text.
    pub fn shows_markers(&self) -> bool {
        self.reasoning.is_some() || self.calls.is_some()
    }

    /// Takes a turn apart. Until it is `over`, this gives only what later text cannot change.
    pub fn parse<'a>(&self, turn: &'a str, over: bool, searches: &mut Searches) -> Parts<'a> {
        let (mut parts, mut start) = (Parts::default(), 0);
        let offset = |rest: &str| turn.len() - rest.len();
        if let Some(tags) = self.reasoning {
            match turn.trim_start().strip_prefix(tags.open).map(str::trim_start) {
                None if !over && tags.open.starts_with(turn.trim_start()) => return parts,
                None => {}
                Some(inside) => {
                    let closed = searches.closing_tag.find(turn, offset(inside), tags.close);
                    let closed = closed.map(|at| (&turn[offset(inside)..at], &turn[at + tags.close.len()..]));
                    let thought = closed.map_or_else(
                        || if over { inside } else { settled(inside, tags.close) },
                        |(thought, _)| thought,
                    );
                    start = closed.map_or(turn.len(), |(_, rest)| {
                        offset(if self.splits_reasoning { rest.trim_start() } else { rest })
                    });
                    match self.splits_reasoning {
                        true => parts.reasoning = offset(inside)..offset(inside) + thought.trim_end().len(),
                        false => parts.content.push(0..start),
                    }
                }
            }
        }
        match &self.calls {
            Some(calls) if over => calls.extract(turn, start, &mut parts),
            Some(calls) => parts.content.push(start..calls.certain_until(turn, start, &mut searches.marker)),
            None => parts.content.push(start..turn.len()),
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::CallSyntax::*;
    use super::*;

    /// The reasoning, the content and the calls. Each start of the turn must give a start of the first two.
    fn parse(syntax: CallSyntax, parallel: bool, turn: &str) -> [String; 3] {
        let calls = Some(Calls { syntax, names: vec!["f".into(), "g".into()], parallel });
        let form = Form {
            reasoning: (syntax != Llama3).then_some(&REASONING_TAGS[0]),
            splits_reasoning: true,
            calls,
            ..Form::default()
        };
        let mut searches = Searches::default();
        let mut texts = |turn: &str, over| {
            let parts = form.parse(turn, over, &mut searches);
            let calls: String = parts.calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect();
            [turn[parts.reasoning].into(), parts.content.into_iter().map(|range| &turn[range]).collect(), calls]
        };
        let mut before: [String; 3] = Default::default();
        for (end, over) in
            turn.char_indices().map(|(at, _)| (at, false)).chain([(turn.len(), false), (turn.len(), true)])
        {
            let now = texts(&turn[..end], over);
            assert!(now.iter().zip(&before).all(|(now, before)| now.starts_with(before)), "{before:?} became {now:?}");
            before = now;
        }
        before
    }

    #[test]
    fn calls_are_taken_out() {
        let (f, g) =
            (r#"{"name": "f", "arguments": {"a": "</tool_call><tool_call>"}}"#, r#"{"arguments": {}, "name": "g"}"#);
        let both = r#"f{"a": "</tool_call><tool_call>"}g{}"#;
        let hermes =
            format!("<think>\nHm é <\n</think>\n\nSure.\n<tool_call>\n{f}\n</tool_call>\n<tool_call>{g}</tool_call>\n");
        assert_eq!(parse(Hermes, true, &hermes), ["Hm é <", "Sure.", both]);
        assert_eq!(parse(Hermes, false, &hermes)[1], format!("Sure.<tool_call>{g}</tool_call>\n"));
        assert_eq!(parse(Hermes, true, &format!("A <tool_call>{g}</tool_call> b.")), ["", "A b.", "g{}"]);
        assert_eq!(parse(MistralList, true, &format!("[TOOL_CALLS] [{f}, {g}]")), ["", "", both]);
        assert_eq!(
            parse(MistralName, true, r#"Ok[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}"#),
            ["", "Ok", r#"f{"a": 1}g{}"#]
        );
        for tag in ["", " ", LLAMA3_TAG] {
            assert_eq!(
                parse(Llama3, false, &format!(r#"{tag}{{"type": "function", "name": "f", "parameters": {{}}}}"#)),
                ["", "", "f{}"]
            );
        }
    }

    #[test]
    fn a_malformed_call_stays_content() {
        for (syntax, turn) in [
            (Hermes, r#"So <tool_call>{"name": "h", "arguments": {}}</tool_call>"#),
            (Hermes, r#"<tool_call>{"name": "f", "arguments": []}</tool_call>"#),
            (Hermes, r#"<tool_call>["f", {}]</tool_call>"#),
            (Hermes, r#"<tool_call>{"name": "f", "name": "g", "arguments": {}}</tool_call>"#),
            (Hermes, r#"<tool_call>{"name": "f", "arguments": {}}"#),
            (Hermes, " <thin \n<tool_"),
            (Llama3, r#"{"name": "f", "parameters": {}} and more"#),
            (Llama3, r#"Try {"name": "f", "parameters": {}}"#),
            (MistralList, "[TOOL_CALLS][]"),
            (MistralName, "[TOOL_CALLS]f[ARGS]{"),
        ] {
            assert_eq!(parse(syntax, true, turn), ["", turn, ""]);
        }
    }

    #[test]
    fn a_call_within_reasoning_is_only_a_thought() {
        let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
        assert_eq!(parse(Hermes, true, &format!("<think>{call}</think>No.")), [call, "No.", ""]);
        assert_eq!(parse(Hermes, true, &format!("<think>{call}</thi")), [&format!("{call}</thi"), "", ""]);
    }
}
