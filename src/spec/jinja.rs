//! The dialect of Jinja in which chat templates are written.

use super::{fuel, metering};
use jiff::civil::Date;
use minijinja::machinery::{Token, eval, get_compiled_template, make_string_output, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use serde_json::{Map, Value as Json};

/// Compiling an expression takes time in the square of its operators.
const MAX_OPERATORS: usize = 256;

/// MiniJinja recurses as deep as an expression is long, and as deep as values nest when it drops them. It gets a stack
/// of its own, which is only address space until it is used.
fn on_own_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(1 << 30, work)
}

pub struct Program(Environment<'static>);

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Bounds what compiling takes, which no fuel pays for.
fn bounded(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    use Token::{BlockStart, Comma, Div, FloorDiv, Ident, Minus, Mod, Mul, ParenOpen, Plus, Pow, Tilde, VariableStart};
    let (mut bounded, mut copied, mut operators, mut starts_argument) = (String::new(), 0, 0, false);
    // The parser reports what the lexer cannot read.
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        match token {
            VariableStart | BlockStart => operators = 0,
            Plus | Minus | Mul | Div | FloorDiv | Pow | Mod | Tilde | Ident("and" | "or" | "not") => operators += 1,
            _ => {}
        }
        if operators > MAX_OPERATORS {
            return Err(failure(format_args!("a tag has more than {MAX_OPERATORS} operators")));
        }
        // The compiler works out constant expressions, and a repeated list can have any size. A filter is no constant.
        if matches!(token, Mul) && !starts_argument {
            bounded.extend([&source[copied..span.end_offset as usize], "(1|int)*"]);
            copied = span.end_offset as usize;
        }
        starts_argument = matches!(token, ParenOpen | Comma);
    }
    Ok(bounded + &source[copied..])
}

impl Program {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?,
        );
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            fuel::pay_for_method(state, value, method, arguments)?;
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        });
        metering::add_filters(&mut environment);
        environment.remove_global("debug");
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_filter("tojson", to_json);

        // `{% generation %}` marks text for training, and renders its body.
        let marks = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is fixed");
        let source = marks.replace_all(source, |tag: &regex::Captures| {
            format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
        });
        let source = bounded(&source, environment.syntax())?;
        on_own_stack(|| environment.add_template_owned("chat", source))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, Json>, date: Date) -> Result<String, Error> {
        let format = move |format: &str| jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(failure);
        let dates = [
            (
                "strftime_now",
                Value::from_function(move |state: &State, pattern: &str| {
                    // A directive can ask for a width of 255.
                    state.consume_fuel(pattern.len() as u64).and_then(|()| format(pattern))
                }),
            ),
            ("date_string", format("%d %b %Y")?.into()),
            ("datetime", format("%b %d %Y")?.into()),
        ];
        let all = dates.into_iter().chain(variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        let mut environment = self.0.clone();
        // Otherwise the template could include itself, without its payments.
        environment.clear_templates();
        environment.set_fuel(Some(fuel::budget(serde_json::to_vec(variables).map_err(failure)?.len())));
        let all = Value::from(all.collect::<std::collections::BTreeMap<_, _>>());

        let template = self.0.get_template("chat")?;
        let compiled = get_compiled_template(&template);
        let blocks = compiled.blocks.iter().map(|(&name, block)| (name, metering::metered(block))).collect();
        let (program, mut text) = (metering::metered(&compiled.instructions), String::new());
        on_own_stack(|| {
            eval(&environment, &program, all, &blocks, &mut make_string_output(&mut text), AutoEscape::None).map(drop)
        })?;
        Ok(text)
    }
}

/// The options of Python's `json.dumps`, with non-ASCII text left as it is by default.
struct Style {
    indent: Option<usize>,
    separators: [String; 2],
    sort_keys: bool,
}

fn to_json(state: &State, value: Value, options: Kwargs) -> Result<String, Error> {
    fuel::pay_for_writing(state, &value)?;
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(16));
    let separator = |pair: &Value, index| {
        let text = pair.get_item_by_index(index)?;
        let text = text.as_str().filter(|text| text.len() <= 16).map(String::from);
        text.ok_or_else(|| failure("`separators` must be two texts of at most 16 bytes"))
    };
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => [separator(&pair, 0)?, separator(&pair, 1)?],
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let style = Style { indent, separators, sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) };
    let mut text = String::new();
    style.write(&serde_json::to_value(&value).map_err(failure)?, 0, &mut text);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        text = text
            .encode_utf16()
            .map(|unit| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") })
            .collect();
    }
    Ok(text)
}

impl Style {
    fn write(&self, value: &Json, depth: usize, text: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Json::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Json::Object(entries) if !entries.is_empty() => {
                (['{', '}'], entries.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            _ => return text.push_str(&value.to_string()),
        };
        if self.sort_keys {
            items.sort_by_key(|&(key, _)| key);
        }
        let new_line = |depth: usize| self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth)));
        text.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            text.extend((index > 0).then_some(self.separators[0].as_str()));
            text.extend(new_line(depth + 1));
            text.extend(key.map(|key| format!("{}{}", Json::from(key.as_str()), self.separators[1])));
            self.write(item, depth + 1, text);
        }
        text.extend(new_line(depth));
        text.push(brackets[1]);
    }
}
