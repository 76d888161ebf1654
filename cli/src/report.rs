//! All that the command prints.

use anyhow::Result;
use commitllm::verifier::{Outcome, Verdict};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use std::fmt::Write as _;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

/// A progress bar on standard error, if that is a terminal. It goes away when dropped.
pub struct Bar(ProgressBar);

impl Bar {
    fn styled(message: &'static str, template: &str) -> ProgressBar {
        let style = ProgressStyle::with_template(template).expect("the templates are fixed");
        ProgressBar::new(1).with_style(style).with_message(message).with_finish(ProgressFinish::AndClear)
    }

    pub fn new(message: &'static str) -> Self {
        Self(Self::styled(message, "{msg} {wide_bar} {percent:>3}% {eta:>4}"))
    }

    pub fn spinner(message: &'static str) -> Self {
        let bar = Self::styled(message, "{spinner} {msg} {elapsed}");
        bar.enable_steady_tick(Duration::from_millis(100));
        Self(bar)
    }

    pub fn say(&self, message: &'static str) {
        self.0.set_message(message);
    }

    pub fn set(&self, done: u64, total: u64) {
        self.0.set_length(total);
        self.0.set_position(done);
    }
}

/// Text from a model, a server or a file cannot steer the terminal: control characters are spelled out. The
/// spelling is JSON's, so JSON keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match reorders || (c.is_control() && c != '\n' && c != '\t') {
            true => drop(write!(safe, "\\u{:04x}", u32::from(c))),
            false => safe.push(c),
        }
    }
    safe
}

pub fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(printable(text).as_bytes()).and_then(|()| stdout.flush()) {
        // A reader that has seen enough does not change the verdict.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// A message may quote the provider, who must not be able to add a line of its own to the report.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', " ")
}

/// A line in the log of a command that keeps running.
pub fn log(message: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "{:.0} {}", jiff::Timestamp::now(), one_line(&message.to_string())).ok();
}

fn describe(verdict: &Verdict) -> String {
    let name = |value| serde_json::from_value::<String>(value).unwrap_or_default();
    let mut lines = vec![match verdict.verdict {
        Outcome::Verified => format!("VERIFIED by a {} audit", verdict.level.unwrap_or_default()),
        outcome => format!(
            "{} ({}): {}",
            name(json!(outcome)).to_uppercase(),
            name(json!(verdict.code)),
            one_line(&verdict.message)
        ),
    }];
    let mut fact =
        |label: &str, value: Option<String>| lines.extend(value.map(|value| format!("  {label:<12}{value}")));
    fact("choice", verdict.choice.filter(|&choice| choice > 0).map(|choice| choice.to_string()));
    fact("position", verdict.position.map(|position| position.to_string()));
    fact("layer", verdict.layer.map(|layer| layer.to_string()));
    fact(
        "evidence",
        verdict.evidence.then(|| "the provider signed this opening, so a saved bundle proves it to others".into()),
    );
    fact("model", Some(verdict.model.clone()));
    fact("profile", verdict.profile.map(String::from));
    fact("KV cache", verdict.kv_type.clone());
    fact("signer", verdict.signer.clone());
    for report in &verdict.checks {
        let bound = report.bound_used.map_or(String::new(), |used| match used <= 1.0 {
            true => format!(", {:.1}% of the bound used", 100.0 * used),
            false => ", then one out of bounds".into(),
        });
        let ran = report.covered > 0 || report.bound_used.is_some();
        fact(
            &name(json!(report.check)),
            Some(if ran { format!("{} {}{bound}", report.covered, report.unit) } else { "not checked".into() }),
        );
    }
    let percent = |chance: f64| format!("{:.*}%", if chance < 0.01 { 4 } else { 1 }, 100.0 * chance);
    let chances = verdict.chances.map(|c| {
        let [cell, tenth, head] = [c.one_cell, c.tenth_of_positions, c.one_head_everywhere].map(percent);
        format!("one bad cell: {cell}; a tenth of the positions bad: {tenth}; one head bad everywhere: {head}")
    });
    fact("catches", chances);
    lines.join("\n") + "\n"
}

/// Prints the reply and the verdict, and returns the exit status.
pub fn verdict(verdict: &Verdict, json: bool, text_is_shown: bool) -> Result<ExitCode> {
    match json {
        true => print(&(serde_json::to_string(verdict)? + "\n"))?,
        false => print(&format!("{}\n\n{}", if text_is_shown { "" } else { &verdict.text }, describe(verdict)))?,
    }
    Ok(ExitCode::from(match verdict.verdict {
        Outcome::Verified => 0,
        Outcome::Rejected => 1,
        Outcome::Unsupported | Outcome::Unaudited => 3,
    }))
}

/// Prints an error, and returns the exit status.
pub fn error(error: &anyhow::Error, json: bool) -> ExitCode {
    let (unsupported, message) =
        (matches!(error.downcast_ref(), Some(commitllm::Error::Unsupported(_))), format!("{error:#}"));
    eprintln!("commitllm: {}", one_line(&message));
    if json {
        let object = match unsupported {
            true => {
                json!({"verdict": Outcome::Unsupported, "code": commitllm::verifier::Code::Feature, "message": message, "text": ""})
            }
            false => json!({"error": message}),
        };
        print(&format!("{object}\n")).ok();
    }
    ExitCode::from(if unsupported { 3 } else { 2 })
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn text_cannot_steer_the_terminal() {
        assert_eq!(printable("a\x1b[2J\u{9b}1m\r\u{202e}é\t\r\n"), "a\\u001b[2J\\u009b1m\\u000d\\u202eé\t\n");
    }
}
