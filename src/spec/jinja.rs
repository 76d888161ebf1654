//! The dialect of Jinja in which chat templates are written.

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::{Map, Value as Json};

/// Instructions that one rendering may execute.
const FUEL: u64 = 20_000_000;

pub struct Program(Environment<'static>);

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

impl Program {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build()?,
        );
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_filter("tojson", to_json);

        // `{% generation %}` marks text for training, and renders its body.
        let marks = regex::Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})").expect("the pattern is fixed");
        let source = marks.replace_all(source, |tag: &regex::Captures| {
            format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
        });
        environment.add_template_owned("chat", source.into_owned())?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, Json>, date: Date) -> Result<String, Error> {
        let format = move |format: &str| jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(failure);
        let dates = [
            ("strftime_now", Value::from_function(move |pattern: String| format(&pattern))),
            ("date_string", format("%d %b %Y")?.into()),
            ("datetime", format("%b %d %Y")?.into()),
        ];
        let all = dates.into_iter().chain(variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into())));
        self.0.get_template("chat")?.render(Value::from(all.collect::<std::collections::BTreeMap<_, _>>()))
    }
}

/// The options of Python's `json.dumps`, with non-ASCII text left as it is by default.
struct Style {
    indent: Option<usize>,
    separators: [String; 2],
    sort_keys: bool,
}

fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(16));
    let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
    let style = Style {
        indent,
        separators: separators.unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }.into(), ": ".into()]),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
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
