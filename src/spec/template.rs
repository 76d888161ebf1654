//! Renders a model's Jinja chat template as llama-server does.

use super::Tokenizer;
use super::request::Message;
use crate::{Error, Result};
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};

/// For a model that has no template.
pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Instructions that one rendering may execute.
const FUEL: u64 = 20_000_000;

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

pub fn render(source: &str, messages: &[Message], tokenizer: &Tokenizer, date: Date) -> Result<String> {
    let midnight = date.at(0, 0, 0, 0);
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, midnight).map_err(failure)
    });

    let (bos, eos) = tokenizer.markers();
    let variables = context! {
        messages => Serde(messages),
        add_generation_prompt => true,
        bos_token => bos.text,
        eos_token => eos.text,
        date_string => midnight.strftime("%d %b %Y").to_string(),
        datetime => midnight.strftime("%b %d %Y").to_string(),
    };
    let text = environment
        .render_str(source, variables)
        .map_err(|error| Error::Invalid(format!("the chat template failed: {error}")))?;

    // What the tokenizer adds, the template must not add again.
    let text = text.strip_prefix(bos.text).filter(|_| bos.added).unwrap_or(&text);
    Ok(text.strip_suffix(eos.text).filter(|_| eos.added).unwrap_or(text).into())
}
