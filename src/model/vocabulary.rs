//! A model's tokens and chat template, with what llama.cpp infers about them from their names.

use super::gguf::{Gguf, Value};
use super::lists::at_most;
use crate::error::{refuse, require};
use crate::{Error, Result};
use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashMap;
use std::sync::Arc;

/// Everything that turns text into tokens and back.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Vocabulary {
    /// The texts of all tokens, end to end.
    texts: String,
    lengths: Vec<u16>,
    /// One for each token.
    pub kinds: Vec<TokenKind>,
    /// The algorithm.
    pub model: TokenizerModel,
    /// The BOS token.
    pub bos: Option<u32>,
    /// The EOS token.
    pub eos: Option<u32>,
    /// Whether a prompt starts with BOS.
    pub add_bos: bool,
    /// Whether a prompt ends with EOS.
    pub add_eos: bool,
    /// Special tokens that swallow the white space after them, ascending.
    pub trimming: Vec<u32>,
    /// Tokens that end a reply, ascending.
    #[borsh(deserialize_with = "at_most::<64, _>")]
    pub ending: Vec<u32>,
    /// Tokens that are never drawn.
    pub suppressed: Vec<u32>,
    /// The Jinja chat template.
    pub template: Option<String>,
    /// The template for requests with tools, where the model has a second one.
    pub tool_template: Option<String>,
}

/// How a token is matched and shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum TokenKind {
    /// Made by merging.
    Normal,
    /// Matched whole, and left out of a reply.
    Control,
    /// Matched whole, and shown as it is.
    UserDefined,
    /// `<0xXX>`: one byte.
    Byte,
    /// Left out of a reply.
    Unused,
}

/// A tokenizer algorithm, with its tables.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub enum TokenizerModel {
    /// SentencePiece: join the neighbours that make the token of highest score.
    Scored {
        /// One for each token.
        scores: Vec<f32>,
        /// Whether text gets a leading space, at the start and after a special token.
        space_prefix: bool,
    },
    /// Byte-pair encoding: split into words, then join the neighbours listed first.
    Merged {
        /// How text is split.
        splitter: Splitter,
        /// Pairs of tokens, in order of priority.
        merges: Arc<Vec<[u32; 2]>>,
    },
}

/// A pre-tokenizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[allow(missing_docs, reason = "named after the model that brought each in")]
pub enum Splitter {
    Gpt2,
    SmolLm,
    Llama3,
    Qwen2,
    Qwen35,
    Gemma4,
    Dbrx,
    Tekken,
    Gpt4o,
}

/// Names that end generation whatever the metadata says.
const ENDING_NAMES: &str = "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> </s> <eos> \
    <end_of_turn> <turn|> <|tool_response> <end_of_utterance> <｜end▁of▁sentence｜> <EOT> _<EOT> [EOT] [EOS] [e~[ <|ifm|im_end|>";

/// Roles that end generation. Where no metadata key names the token, a known name does.
const ENDING_ROLES: [(&str, &str); 5] = [
    ("eot_token_id", ""),
    ("eom_token_id", ""),
    ("fim_pad_token_id", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep_token_id", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep_token_id", "<|file_sep|>"),
];

/// Refuses the settings that change tokenising in ways that are not modelled.
fn check_metadata(gguf: &Gguf) -> Result<()> {
    for (key, _) in gguf.metadata() {
        let modelled = match key.strip_prefix("tokenizer.ggml.") {
            None => true,
            Some(name) if name.ends_with("_token_id") => true,
            Some(
                "model" | "pre" | "tokens" | "token_type" | "token_type_count" | "scores" | "merges" | "added_tokens"
                | "add_bos_token" | "add_eos_token" | "add_sep_token" | "add_space_prefix" | "suppress_tokens"
                // Only llama.cpp's other tokenizers, or its detokenising of whole texts, read these.
                | "remove_extra_whitespaces" | "precompiled_charsmap" | "clean_spaces",
            ) => true,
            Some("normalizer.nfc" | "normalizer.lowercase" | "normalizer.strip_accents") => !gguf.required(key, Value::flag)?,
            Some(_) => false,
        };
        if !modelled {
            refuse!("the model's metadata `{key}`");
        }
    }
    Ok(())
}

fn read_merges(gguf: &Gguf, ids: &HashMap<&str, u32>) -> Result<Vec<[u32; 2]>> {
    let pair = |merge: &str| {
        // The first part may itself be a space.
        let at = 1 + merge.bytes().skip(1).position(|byte| byte == b' ')?;
        Some([*ids.get(&merge[..at])?, *ids.get(&merge[at + 1..])?])
    };
    gguf.required("tokenizer.ggml.merges", |merges| {
        merges.list(|merge| {
            let merge = merge.text()?;
            pair(merge).ok_or_else(|| Error::Unsupported(format!("the merge {merge:?}, whose parts are not tokens")))
        })
    })
}

fn read_model(gguf: &Gguf, ids: &HashMap<&str, u32>) -> Result<TokenizerModel> {
    let splitter = match gguf.required("tokenizer.ggml.model", Value::text)? {
        "llama" => {
            let scores = gguf.optional("tokenizer.ggml.scores", |scores| scores.list(Value::float))?;
            return Ok(TokenizerModel::Scored {
                scores: scores.unwrap_or_else(|| vec![0.0; ids.len()]),
                space_prefix: gguf.optional("tokenizer.ggml.add_space_prefix", Value::flag)?.unwrap_or(true),
            });
        }
        "gemma4" => Splitter::Gemma4,
        "gpt2" => match gguf.optional("tokenizer.ggml.pre", Value::text)?.unwrap_or("default") {
            "gpt-2" | "phi-2" => Splitter::Gpt2,
            "smollm" | "refact" | "starcoder" => Splitter::SmolLm,
            "dbrx" | "smaug-bpe" => Splitter::Dbrx,
            "tekken" | "pixtral" => Splitter::Tekken,
            "gpt-4o" => Splitter::Gpt4o,
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => Splitter::Llama3,
            "qwen2" | "deepseek-r1-qwen" => Splitter::Qwen2,
            "qwen35" => Splitter::Qwen35,
            other => refuse!("the pre-tokenizer {other:?}"),
        },
        other => refuse!("the tokenizer {other:?}"),
    };
    Ok(TokenizerModel::Merged { splitter, merges: read_merges(gguf, ids)?.into() })
}

fn read_kind(value: Value) -> Result<TokenKind> {
    Ok(match value.integer()? {
        1 => TokenKind::Normal,
        2 | 3 => TokenKind::Control,
        4 => TokenKind::UserDefined,
        6 => TokenKind::Byte,
        _ => TokenKind::Unused,
    })
}

impl Vocabulary {
    pub(super) const MAX_TOKENS: usize = 1 << 20;

    /// Reads the `tokenizer.*` metadata.
    pub fn read(gguf: &Gguf) -> Result<Self> {
        check_metadata(gguf)?;
        let texts = gguf.required("tokenizer.ggml.tokens", |tokens| tokens.list(Value::text))?;
        let (count, limit) = (texts.len(), Self::MAX_TOKENS);
        require!(count <= limit, "the model's vocabulary size is {count}; it must be from 1 to {limit}");
        let ids: HashMap<&str, u32> = texts.iter().copied().zip(0..).collect();
        let lengths = texts.iter().map(|text| text.len().try_into()).collect::<Result<_, _>>();
        let model = read_model(gguf, &ids)?;
        let kinds = gguf.optional("tokenizer.ggml.token_type", |kinds| kinds.list(read_kind))?;
        let mut kinds = kinds.unwrap_or_else(|| vec![TokenKind::Normal; texts.len()]);
        require!(kinds.len() == texts.len(), "the model has {} tokens but {} token types", texts.len(), kinds.len());

        let valid = |id: i64| u32::try_from(id).ok().filter(|&id| (id as usize) < texts.len());
        let token = |key: &str| {
            Ok::<_, Error>(gguf.optional(&format!("tokenizer.ggml.{key}"), Value::integer)?.and_then(valid))
        };
        let flag = |key: &str| gguf.optional(&format!("tokenizer.ggml.{key}"), Value::flag);
        let named = |names: &'static str| names.split_whitespace().filter_map(|name| ids.get(name).copied());
        let (splitter, default_ids) = match model {
            TokenizerModel::Scored { .. } => (None, [1, 2]),
            TokenizerModel::Merged { splitter, .. } => (Some(splitter), [11, 11]),
        };
        let eos = token("eos_token_id")?.or(valid(default_ids[1]));

        let mut ending: Vec<_> = named(ENDING_NAMES).collect();
        if ids.contains_key("<|tool_response>") {
            // Gemma 4 has `</s>` only as HTML.
            ending.retain(|id| Some(id) != ids.get("</s>"));
            named("</s>").for_each(|id| kinds[id as usize] = TokenKind::Normal);
        }
        let mut by_role = Vec::from_iter(eos);
        for (key, names) in ENDING_ROLES {
            match token(key)? {
                Some(id) => by_role.push(id),
                None => ending.extend(named(names).next()),
            }
        }
        ending.iter().for_each(|&id| kinds[id as usize] = TokenKind::Control);
        ending.extend(by_role);
        ending.sort_unstable();
        ending.dedup();

        let name = gguf.optional("general.name", Value::text)?.unwrap_or_default().to_ascii_lowercase();
        let trims = |&id: &u32| {
            matches!(kinds[id as usize], TokenKind::Control | TokenKind::UserDefined)
                && !["<unk>", "<s>", "<|endoftext|>"].contains(&texts[id as usize])
        };
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let suppressed = gguf.optional("tokenizer.ggml.suppress_tokens", |ids| ids.list(Value::integer))?;
        let template = |key| gguf.optional(key, |text| text.text().map(String::from));
        Ok(Self {
            texts: texts.concat(),
            lengths: lengths.map_err(|_| Error::Invalid("a token is longer than 65,535 bytes".into()))?,
            model,
            bos: token("bos_token_id")?.or(valid(default_ids[0])),
            eos,
            add_bos: splitter == Some(Splitter::Gemma4)
                || flag("add_bos_token")?
                    .unwrap_or(matches!(splitter, None | Some(Splitter::Llama3 | Splitter::Tekken))),
            add_eos: flag("add_eos_token")?.unwrap_or(false),
            trimming: if is_phi3 { (0..texts.len() as u32).filter(trims).collect() } else { Vec::new() },
            ending,
            suppressed: suppressed.into_iter().flatten().filter_map(valid).collect(),
            template: template("tokenizer.chat_template")?,
            tool_template: template("tokenizer.chat_template.tool_use")?,
            kinds,
        })
    }

    /// The text of each token, as the file spells it.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.lengths.iter().scan(self.texts.as_str(), |rest, &length| {
            let text;
            (text, *rest) = rest.split_at_checked(length.into())?;
            Some(text)
        })
    }

    /// Bytes in the longest token.
    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().fold(0, u16::max).into()
    }

    pub(super) fn validate(&self, tokens: usize) -> Result<()> {
        let known = |id: &u32| (*id as usize) < tokens;
        let tables_fit = match &self.model {
            TokenizerModel::Scored { scores, .. } => scores.len() == tokens,
            TokenizerModel::Merged { merges, .. } => merges.as_flattened().iter().all(known),
        };
        let ids =
            [&self.trimming, &self.ending, &self.suppressed].into_iter().flatten().chain(&self.bos).chain(&self.eos);
        require!(
            tables_fit && self.kinds.len() == tokens && self.texts().count() == tokens && { ids }.all(known),
            "the tokenizer's tables do not fit its {tokens} tokens"
        );
        Ok(())
    }
}
