//! Byte-pair and SentencePiece tokenizers that agree with llama.cpp's.

use super::splitter::Words;
use super::tables::{Ranks, Texts};
use crate::model::{Splitter, TokenKind, TokenizerModel, Vocabulary};
use crate::threads;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// How SentencePiece spells a space.
const SPACE: &str = "\u{2581}";

/// The characters in which byte-level vocabularies spell bytes: printable ones stand for themselves.
const BYTE_CHARS: [char; 256] = {
    let (mut chars, mut byte, mut spare) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let printable = matches!(byte, 33..=126 | 161..=172 | 174..=255);
        chars[byte as usize] = char::from_u32(if printable { byte } else { spare }).unwrap();
        spare += !printable as u32;
        byte += 1;
    }
    chars
};

/// Text to tokens and back.
pub struct Tokenizer {
    texts: Texts,
    kinds: Vec<TokenKind>,
    /// Tokens that are matched whole, longest first, and whether each swallows the white space after it.
    special: Vec<(u32, bool)>,
    algorithm: Algorithm,
    bos: (Option<u32>, bool),
    eos: (Option<u32>, bool),
}

enum Algorithm {
    Scored { scores: Vec<f32>, space_prefix: bool },
    Merged { splitter: Splitter, words: Words, ranks: Ranks },
}

/// The BOS or EOS token, as a template sees it.
pub(super) struct Marker<'a> {
    pub text: &'a str,
    /// Whether the tokenizer adds it to every prompt.
    pub added: bool,
}

#[derive(Clone, Copy)]
enum Fragment<'a> {
    Text(&'a str),
    Special(u32),
}

/// A run of a word that has been merged so far. It is dead when empty.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    id: Option<u32>,
    previous: Option<usize>,
    next: usize,
}

/// Buffers that one word leaves to the next.
#[derive(Default)]
struct Scratch {
    symbols: Vec<Symbol>,
    /// Candidate merges: priority, left symbol, and where the pair ends.
    queue: BinaryHeap<Reverse<(i64, usize, usize)>>,
}

impl Tokenizer {
    /// Builds the lookup tables.
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let (texts, algorithm) = match &vocabulary.model {
            TokenizerModel::Scored { scores, space_prefix } => {
                (Texts::new(vocabulary), Algorithm::Scored { scores: scores.clone(), space_prefix: *space_prefix })
            }
            TokenizerModel::Merged { splitter, merges } => {
                let ranks = || Ranks::new(merges.clone());
                let ((texts, words), ranks) = threads::both(|| (Texts::new(vocabulary), Words::new(*splitter)), ranks);
                (texts, Algorithm::Merged { splitter: *splitter, words, ranks })
            }
        };
        let is_special = |&id: &u32| {
            matches!(vocabulary.kinds[id as usize], TokenKind::Control | TokenKind::UserDefined)
                && !texts.of(id).is_empty()
        };
        let mut special: Vec<_> = (0..vocabulary.kinds.len() as u32)
            .filter(is_special)
            .map(|id| (id, vocabulary.trimming.binary_search(&id).is_ok()))
            .collect();
        special.sort_by_key(|&(id, _)| Reverse(texts.of(id).len()));
        Self {
            texts,
            kinds: vocabulary.kinds.clone(),
            special,
            algorithm,
            bos: (vocabulary.bos, vocabulary.add_bos),
            eos: (vocabulary.eos, vocabulary.add_eos),
        }
    }

    pub(super) fn markers(&self) -> (Marker<'_>, Marker<'_>) {
        let marker = |(id, added): (Option<u32>, bool)| Marker { text: id.map_or("", |id| self.texts.of(id)), added };
        (marker(self.bos), marker(self.eos))
    }

    /// [`Self::encode`], with the BOS and EOS that the model asks for.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        let added = |(id, added): (Option<u32>, bool)| id.filter(|_| added);
        added(self.bos).into_iter().chain(self.encode(text)).chain(added(self.eos)).collect()
    }

    /// Tokenises text. Special tokens in it are recognised, as llama-server does in prompts.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let (mut tokens, mut scratch, mut spelled) = (Vec::new(), Scratch::default(), String::new());
        for fragment in self.fragments(text) {
            match (fragment, &self.algorithm) {
                (Fragment::Special(id), _) => tokens.push(id),
                (Fragment::Text(text), Algorithm::Scored { space_prefix, .. }) => {
                    let prefix = if *space_prefix { SPACE } else { "" };
                    self.merge(&format!("{prefix}{}", text.replace(' ', SPACE)), &mut scratch, &mut tokens);
                }
                (Fragment::Text(text), Algorithm::Merged { splitter, words, .. }) => words.for_each(text, |word| {
                    spelled.clear();
                    match splitter {
                        Splitter::Gemma4 => spelled.push_str(&word.replace(' ', SPACE)),
                        _ => spelled.extend(word.bytes().map(|byte| BYTE_CHARS[usize::from(byte)])),
                    }
                    let whole = matches!(splitter, Splitter::Llama3 | Splitter::Tekken)
                        || (*splitter == Splitter::Gemma4 && word.starts_with('\n'));
                    match whole.then(|| self.texts.find(&spelled)).flatten() {
                        Some(id) => tokens.push(id),
                        None => self.merge(&spelled, &mut scratch, &mut tokens),
                    }
                }),
            }
        }
        tokens
    }

    /// Cuts out the special tokens, one after another.
    fn fragments<'a>(&self, text: &'a str) -> Vec<Fragment<'a>> {
        let mut fragments = Vec::from_iter((!text.is_empty()).then_some(Fragment::Text(text)));
        for &(id, trims) in &self.special {
            let needle = self.texts.of(id);
            if !text.contains(needle) {
                continue;
            }
            for fragment in std::mem::take(&mut fragments) {
                let Fragment::Text(text) = fragment else {
                    fragments.push(fragment);
                    continue;
                };
                for (index, mut part) in text.split(needle).enumerate() {
                    if index > 0 {
                        fragments.push(Fragment::Special(id));
                        part = part.trim_start_matches(|c| trims && matches!(c, ' ' | '\t'..='\r'));
                    }
                    fragments.extend((!part.is_empty()).then_some(Fragment::Text(part)));
                }
            }
        }
        fragments
    }

    /// How soon two neighbours merge, lowest first, if they do.
    fn priority(&self, word: &str, left: Symbol, right: Symbol) -> Option<i64> {
        match &self.algorithm {
            Algorithm::Merged { ranks, .. } => ranks.find([left.id?, right.id?]).map(i64::from),
            Algorithm::Scored { scores, .. } => {
                let score = scores[self.texts.find(&word[left.start..right.end])? as usize];
                // The magnitudes of floats order as their bits do.
                let magnitude = i64::from(score.abs().to_bits());
                Some(if score < 0.0 { magnitude } else { -magnitude })
            }
        }
    }

    fn merge(&self, word: &str, Scratch { symbols, queue }: &mut Scratch, tokens: &mut Vec<u32>) {
        let id_of = |start: usize, end: usize| self.texts.find(&word[start..end]);
        let offer = |symbols: &[Symbol], left: usize| {
            let right = *symbols.get(symbols[left].next)?;
            Some(Reverse((self.priority(word, symbols[left], right)?, left, right.end)))
        };
        symbols.clear();
        symbols.extend(word.char_indices().enumerate().map(|(index, (start, c))| {
            let end = start + c.len_utf8();
            Symbol { start, end, id: id_of(start, end), previous: index.checked_sub(1), next: index + 1 }
        }));
        queue.extend((0..symbols.len()).filter_map(|left| offer(symbols, left)));

        while let Some(Reverse((_, at, end))) = queue.pop() {
            let left = symbols[at];
            let Some(&right) = symbols.get(left.next).filter(|right| left.start < left.end && right.end == end) else {
                continue;
            };
            symbols[at] = Symbol { end, id: id_of(left.start, end), next: right.next, ..left };
            symbols[left.next].start = end;
            if let Some(after) = symbols.get_mut(right.next) {
                after.previous = Some(at);
            }
            queue.extend(left.previous.into_iter().chain([at]).filter_map(|left| offer(symbols, left)));
        }

        for symbol in symbols.iter().filter(|symbol| symbol.start < symbol.end) {
            match symbol.id {
                Some(id) => tokens.push(id),
                None => tokens.extend(word[symbol.start..symbol.end].bytes().filter_map(|byte| self.byte_token(byte))),
            }
        }
    }

    fn is_byte_level(&self) -> bool {
        matches!(self.algorithm, Algorithm::Merged { splitter, .. } if splitter != Splitter::Gemma4)
    }

    /// The fallback for a byte of text that makes no token. Without one the byte is dropped, as in llama.cpp.
    fn byte_token(&self, byte: u8) -> Option<u32> {
        let spelled = (!self.is_byte_level()).then(|| self.texts.find(&format!("<0x{byte:02X}>"))).flatten();
        spelled.or_else(|| self.texts.find(str::from_utf8(&[byte]).ok()?))
    }

    /// The number of tokens.
    pub fn size(&self) -> usize {
        self.kinds.len()
    }

    /// Appends the bytes that a token adds to a reply. With `markers`, the control tokens that mark reasoning and tool
    /// calls add their text.
    pub fn append_piece(&self, token: u32, markers: bool, bytes: &mut Vec<u8>) {
        let text = self.texts.of(token);
        match self.kinds[token as usize] {
            TokenKind::Control if markers && super::syntax::is_marker(text) => bytes.extend(text.as_bytes()),
            TokenKind::Control | TokenKind::Unused => {}
            TokenKind::UserDefined => bytes.extend(text.as_bytes()),
            TokenKind::Byte => bytes.extend(text.get(3..5).and_then(|digits| u8::from_str_radix(digits, 16).ok())),
            TokenKind::Normal if self.is_byte_level() => {
                bytes.extend(
                    text.chars().filter_map(|c| BYTE_CHARS.iter().position(|&known| known == c)).map(|byte| byte as u8),
                );
            }
            TokenKind::Normal => bytes.extend(text.replace(SPACE, " ").as_bytes()),
        }
    }
}
