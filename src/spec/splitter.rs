//! Splits text into the words within which byte-pair encoding merges.

use crate::model::Splitter;
use regex::{Regex, RegexBuilder};

/// llama.cpp's tables are of this version. A later character is neither letter nor number, whatever `regex` knows.
const UNICODE: &str = "15.1";

const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+";

const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";

/// The family of patterns that began with Llama 3, given what counts as a letter and as a number.
fn llama3_family(letters: &str, number: &str) -> String {
    format!(r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+")
}

/// The patterns that end a word where lower case gives way to upper. llama.cpp knows the case of ASCII letters only.
fn cased_family(ending: &str, number: &str) -> String {
    let [upper, lower] = ["a-z", "A-Z"].map(|other| format!(r"[[\p{{L}}\p{{M}}]--[{other}]]"));
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}{ending}");
    let words = [word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*"))].join("|");
    format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+")
}

/// The patterns of one [`Splitter`], compiled.
pub struct Words {
    splitter: Splitter,
    /// Cuts the text before `main` sees it.
    first: Option<Regex>,
    main: Regex,
}

impl Words {
    pub fn new(splitter: Splitter) -> Self {
        let main = match splitter {
            Splitter::Gpt2 | Splitter::SmolLm => GPT2.into(),
            Splitter::Llama3 | Splitter::Dbrx => llama3_family(r"\p{L}", r"\p{N}{1,3}"),
            Splitter::Qwen2 => llama3_family(r"\p{L}", r"\p{N}"),
            Splitter::Qwen35 => llama3_family(r"\p{L}\p{M}", r"\p{N}"),
            Splitter::Tekken => cased_family("", r"\p{N}"),
            Splitter::Gpt4o => cased_family(&format!("(?:{CONTRACTION})?"), r"\p{N}{1,3}"),
            Splitter::Gemma4 => r"[^\n]+|\n+".into(),
        };
        let compile = |pattern: &str| {
            let pinned = ["L", "M", "N"].into_iter().fold(pattern.to_owned(), |pattern, class| {
                pattern.replace(&format!(r"\p{{{class}}}"), &format!(r"[\p{{{class}}}&&\p{{Age:{UNICODE}}}]"))
            });
            // The automaton for all letters outgrows the default cache on text in many scripts.
            RegexBuilder::new(&pinned).dfa_size_limit(32 << 20).build().expect("the patterns are fixed")
        };
        Self {
            splitter,
            first: (splitter == Splitter::SmolLm).then(|| compile(r"\p{N}")),
            main: compile(&format!("^(?:{main})")),
        }
    }

    pub fn for_each(&self, text: &str, mut visit: impl FnMut(&str)) {
        let mut start = 0;
        for cut in self.first.iter().flat_map(|first| first.find_iter(text)) {
            self.split(&text[start..cut.start()], &mut visit);
            visit(cut.as_str());
            start = cut.end();
        }
        self.split(&text[start..], &mut visit);
    }

    /// Every character is matched by some branch, so words follow each other without gaps.
    fn split(&self, mut text: &str, visit: &mut impl FnMut(&str)) {
        while let Some(found) = self.main.find(text) {
            let mut word = &text[..found.end()];
            if word.len() < text.len() && self.leaves_last_space(word) {
                word = word.char_indices().next_back().filter(|&(at, _)| at > 0).map_or(word, |(at, _)| &word[..at]);
            }
            visit(word);
            text = &text[word.len()..];
        }
    }

    /// The published patterns end in `\s+(?!\S)`: a run of white space leaves its last character to the next word.
    /// Doing that here keeps matching linear in time.
    fn leaves_last_space(&self, word: &str) -> bool {
        let applies = match self.splitter {
            Splitter::Gpt2 | Splitter::SmolLm => true,
            Splitter::Gemma4 => false,
            _ => !word.ends_with(['\r', '\n']),
        };
        applies && word.chars().rev().all(char::is_whitespace)
    }
}
