//! A checkpoint's tokenizer files, as the `tokenizer.*` metadata of a GGUF file.

use super::Vocabulary;
use super::checkpoint::{expect, read_json, read_text};
use super::gguf::Entry;
use crate::error::{refuse, require};
use crate::{Error, Result};
use serde_json::{Value, json};
use std::path::Path;

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

// llama.cpp's numbers for kinds of tokens.
const NORMAL: u32 = 1;
const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;
const UNUSED: u32 = 5;

fn malformed(what: &str) -> Error {
    Error::Invalid(format!("the checkpoint's tokenizer has a malformed {what}"))
}

/// The steps of a stage, which is one step or a sequence.
fn steps<'a>(stage: &'a Value, list: &str) -> &'a [Value] {
    stage[list].as_array().map_or(if stage.is_null() { &[] } else { std::slice::from_ref(stage) }, |steps| steps)
}

/// llama.cpp's name for the pre-tokenizer.
fn splitter(tokenizer: &Value) -> Result<&'static str> {
    let bytes = |splits| json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": splits});
    let split = json!({"type": "Split", "pattern": {"Regex": LLAMA_3}, "behavior": "Isolated", "invert": false});
    let known = [
        ("smollm", false, vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)]),
        ("llama-bpe", true, vec![split, bytes(false)]),
    ];
    let given = steps(&tokenizer["pre_tokenizer"], "pretokenizers");
    for (name, takes_whole_words, own) in known {
        if given.len() == own.len() && given.iter().zip(own).all(|(given, own)| expect(given, "", own).is_ok()) {
            let model =
                json!({"type": "BPE", "dropout": null, "byte_fallback": false, "ignore_merges": takes_whole_words});
            return expect(&tokenizer["model"], "a tokenizer", model).map(|()| name);
        }
    }
    refuse!("the pre-tokenizer {}", tokenizer["pre_tokenizer"])
}

/// Whether a text gets BOS before it.
fn adds_bos(tokenizer: &Value, bos: Option<&str>) -> Result<bool> {
    let mut others =
        steps(&tokenizer["post_processor"], "processors").iter().filter(|step| step["type"] != "ByteLevel");
    let Some(step) = others.next() else { return Ok(false) };
    match step["single"].as_array().map(|pieces| &pieces[..]) {
        Some([first, text])
            if bos.is_some_and(|bos| first["SpecialToken"]["id"] == bos)
                && text["Sequence"].is_object()
                && others.next().is_none() =>
        {
            Ok(true)
        }
        _ => refuse!("the post-processor {}", tokenizer["post_processor"]),
    }
}

/// The text and kind of each token. Rows of the embedding that have no token are padding.
fn tokens(tokenizer: &Value, count: usize) -> Result<(Vec<String>, Vec<u32>)> {
    let (mut texts, mut kinds): (Vec<_>, Vec<_>) = (0..count).map(|id| (format!("[PAD{id}]"), UNUSED)).unzip();
    let mut set = |id: &Value, text: Option<&str>, kind| {
        let id = id.as_u64().map(|id| id as usize).filter(|&id| id < count);
        let (id, text) = id.zip(text).ok_or_else(|| malformed("token"))?;
        (texts[id], kinds[id]) = (text.into(), kind);
        Ok(())
    };
    for (text, id) in tokenizer["model"]["vocab"].as_object().ok_or_else(|| malformed("vocabulary"))? {
        set(id, Some(text), NORMAL)?;
    }
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        expect(added, "an added token", json!({"single_word": false, "lstrip": false, "rstrip": false}))?;
        set(&added["id"], added["content"].as_str(), if added["special"] == true { CONTROL } else { USER_DEFINED })?;
    }
    Ok((texts, kinds))
}

fn merges(tokenizer: &Value) -> Option<Vec<String>> {
    let spelled = |merge: &Value| match merge.as_array().map(|pair| &pair[..]) {
        Some([first, second]) => Some(format!("{} {}", first.as_str()?, second.as_str()?)),
        _ => merge.as_str().map(String::from),
    };
    tokenizer["model"]["merges"].as_array()?.iter().map(spelled).collect()
}

pub fn read(folder: &Path, config: &Value) -> Result<Vec<(String, Entry)>> {
    let (tokenizer, settings) =
        (read_json(&folder.join("tokenizer.json"))?, read_json(&folder.join("tokenizer_config.json"))?);
    expect(&tokenizer, "a tokenizer", json!({"normalizer": null}))?;
    let (count, limit) = (config["vocab_size"].as_u64().unwrap_or(0) as usize, Vocabulary::MAX_TOKENS);
    require!((1..=limit).contains(&count), "the model's vocabulary size is {count}; it must be from 1 to {limit}");
    let (texts, kinds) = tokens(&tokenizer, count)?;

    let text_of = |role: &str| settings[role].as_str().or(settings[role]["content"].as_str());
    let id_of = |role: &str| texts.iter().position(|text| Some(text.as_str()) == text_of(role)).map(|id| id as u32);
    let listed = config["eos_token_id"].as_array().map_or(std::slice::from_ref(&config["eos_token_id"]), |ids| ids);
    let mut ending = vec![id_of("eos_token").ok_or_else(|| malformed("`eos_token`"))?];
    let eos = ending[0];
    ending.extend(listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).filter(|&id| id != eos));
    if ending.len() > 3 {
        refuse!("a checkpoint with more than three tokens that end a reply");
    }

    let ids = ["eos_token_id", "eot_token_id", "eom_token_id"]
        .into_iter()
        .zip(ending)
        .chain(id_of("bos_token").map(|id| ("bos_token_id", id)));
    let mut entries = Vec::from_iter(ids.map(|(key, id)| (key, Entry::Count(id))));
    entries.extend([
        ("model", Entry::Text("gpt2".into())),
        ("pre", Entry::Text(splitter(&tokenizer)?.into())),
        ("add_bos_token", Entry::Flag(adds_bos(&tokenizer, text_of("bos_token"))?)),
        ("merges", Entry::Texts(merges(&tokenizer).ok_or_else(|| malformed("merge"))?)),
        ("token_type", Entry::Counts(kinds)),
        ("tokens", Entry::Texts(texts)),
    ]);
    let template = match (folder.join("chat_template.jinja"), &settings["chat_template"]) {
        (file, _) if file.exists() => Some(read_text(&file)?),
        (_, Value::Array(_)) => refuse!("a checkpoint with a list of chat templates"),
        (_, template) => template.as_str().map(String::from),
    };
    let entries = entries.into_iter().map(|(key, entry)| (format!("tokenizer.ggml.{key}"), entry));
    Ok(entries.chain(template.map(|source| ("tokenizer.chat_template".into(), Entry::Text(source)))).collect())
}
