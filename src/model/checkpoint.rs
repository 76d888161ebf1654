//! A W8A8 checkpoint in the compressed-tensors layout, presented as the metadata and tensors of a GGUF file. All that
//! follows is then the same for both. A setting that is not known here is refused by name.

use super::gguf::{Entry, Gguf, Tensor, map};
use super::quant::WeightType;
use crate::error::{refuse, require};
use crate::{Error, Result};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;

const MAX_JSON: u64 = 64 << 20;

/// Settings of `config.json`, and the metadata that they become.
const SIZES: [(&str, &str); 9] = [
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rope_theta", "rope.freq_base"),
];

/// Those that are read elsewhere, that the tensors show, or that inference does not use.
const OTHER_SETTINGS: &str = "quantization_config rope_scaling vocab_size eos_token_id tie_word_embeddings attention_bias \
    mlp_bias architectures attention_dropout bos_token_id pad_token_id initializer_range is_llama_config pretraining_tp dtype \
    torch_dtype transformers_version transformers.js_config use_cache _name_or_path";

const MODULES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// Whether a folder looks like a checkpoint of any kind.
pub fn is_in(folder: &Path) -> bool {
    folder.join("config.json").exists()
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    require!(bytes.len() as u64 <= MAX_JSON, "{} has more than {MAX_JSON} bytes", path.display());
    String::from_utf8(bytes.to_vec()).map_err(|_| Error::Invalid(format!("{} is not UTF-8 text", path.display())))
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let object = serde_json::from_str(&read_text(path)?).map(Value::Object);
    object.map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))
}

/// Refuses an object unless it has each setting that is `expected`. One that it lacks counts as null, and null as false.
pub(super) fn expect(object: &Value, what: &str, expected: Value) -> Result<()> {
    let differs =
        |&(key, value): &(&String, &Value)| object[key] != *value && !(object[key].is_null() && *value == false);
    match expected.as_object().into_iter().flatten().find(differs) {
        Some((key, _)) => refuse!("{what} whose `{key}` is {}", object[key]),
        None => Ok(()),
    }
}

fn check_quantisation(settings: &Value) -> Result<()> {
    let expected = json!({"quant_method": "compressed-tensors", "format": "int-quantized", "kv_cache_scheme": null});
    expect(settings, "a checkpoint's `quantization_config`", expected)?;
    for key in ["sparsity_config", "transform_config"] {
        if settings[key].as_object().is_some_and(|config| !config.is_empty() && settings[key]["format"] != "dense") {
            refuse!("a checkpoint with a `{key}`");
        }
    }
    let groups = settings["config_groups"].as_object().filter(|groups| !groups.is_empty());
    for group in groups.ok_or_else(|| Error::Invalid("the checkpoint has no `config_groups`".into()))?.values() {
        let scheme = |strategy, dynamic| json!({"type": "int", "num_bits": 8, "symmetric": true, "strategy": strategy, "dynamic": dynamic});
        expect(&group["weights"], "quantised weights", scheme("channel", false))?;
        expect(&group["input_activations"], "quantised activations", scheme("token", true))?;
        expect(group, "a quantisation", json!({"output_activations": null}))?;
    }
    Ok(())
}

fn read_settings(config: &Value) -> Result<Vec<(String, Entry)>> {
    let fixed = json!({"model_type": "llama", "hidden_act": "silu", "rope_interleaved": false});
    expect(config, "a checkpoint", fixed.clone())?;
    let is_known = |key: &str| {
        fixed.get(key).is_some()
            || SIZES.iter().any(|&(own, _)| own == key)
            || OTHER_SETTINGS.split_whitespace().any(|own| own == key)
    };
    if let Some(key) = config.as_object().into_iter().flat_map(|config| config.keys()).find(|key| !is_known(key)) {
        refuse!("the checkpoint's setting `{key}`");
    }
    check_quantisation(&config["quantization_config"])?;

    let mut entries = vec![("general.architecture".into(), Entry::Text("llama".into()))];
    for (setting, key) in SIZES.into_iter().filter(|&(setting, _)| !config[setting].is_null()) {
        let entry = match setting {
            "rms_norm_eps" | "rope_theta" => config[setting].as_f64().map(|value| Entry::Float(value as f32)),
            _ => config[setting].as_u64().and_then(|value| value.try_into().ok()).map(Entry::Count),
        };
        let entry =
            entry.ok_or_else(|| Error::Invalid(format!("the checkpoint's `{setting}` is {}", config[setting])))?;
        entries.push((format!("llama.{key}"), entry));
    }
    Ok(entries)
}

/// Llama 3's RoPE factors: long waves are slowed in full, short ones not at all, and those between in part.
fn rope_factors(config: &Value) -> Result<Vec<f32>> {
    let scaling = &config["rope_scaling"];
    if scaling.is_null() {
        return Ok(Vec::new());
    }
    expect(scaling, "a checkpoint's `rope_scaling`", json!({"rope_type": "llama3"}))?;
    let number = |object: &Value, key: &str| {
        object[key].as_f64().ok_or_else(|| Error::Invalid(format!("the checkpoint's RoPE scaling needs `{key}`")))
    };
    let size = number(config, "head_dim")
        .or_else(|_| Ok(number(config, "hidden_size")? / number(config, "num_attention_heads")?))?;
    let (base, original) = (number(config, "rope_theta")?, number(scaling, "original_max_position_embeddings")?);
    let (factor, low, high) =
        (number(scaling, "factor")?, number(scaling, "low_freq_factor")?, number(scaling, "high_freq_factor")?);
    let of_pair = |pair: usize| {
        let turns = original / (std::f64::consts::TAU * libm::pow(base, 2.0 * pair as f64 / size));
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / ((1.0 - kept) / factor + kept)) as f32
    };
    Ok((0..(size as usize / 2).min(512)).map(of_pair).collect())
}

/// llama.cpp's name for a tensor.
fn renamed(name: &str) -> Option<String> {
    let (module, suffix) = name.rsplit_once('.')?;
    let suffix =
        ["weight", "bias"].into_iter().find(|&own| own == suffix).or((suffix == "weight_scale").then_some("scale"))?;
    let (prefix, module) = match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, module)) => (format!("blk.{layer}."), module),
        None => (String::new(), module),
    };
    MODULES.iter().find(|&&(own, _)| own == module).map(|(_, stem)| format!("{prefix}{stem}.{suffix}"))
}

fn attach(gguf: &mut Gguf, path: &Path) -> Result<()> {
    let file = map(path)?;
    let (header, table) = SafeTensors::read_metadata(&file)
        .map_err(|error| Error::Invalid(format!("{}: {error}; is the download complete?", path.display())))?;
    let mut tensors = Vec::new();
    for (name, info) in std::collections::BTreeMap::from_iter(table.tensors()) {
        let Some(own) = renamed(&name) else { refuse!("the tensor `{name}`") };
        let kind = match info.dtype {
            Dtype::F32 => WeightType::F32,
            Dtype::F16 => WeightType::F16,
            Dtype::BF16 => WeightType::BF16,
            Dtype::I8 => WeightType::I8,
            other => refuse!("weights of type {other} (tensor `{name}`)"),
        };
        // Scales are stored as a column.
        let shape = info.shape.strip_suffix(&[1]).filter(|_| own.ends_with(".scale")).unwrap_or(&info.shape);
        let dimensions = shape.iter().rev().map(|&size| size as u64).collect();
        tensors.push((own, Tensor::new(kind as u32, dimensions, (8 + header + info.data_offsets.0) as u64)));
    }
    gguf.attach(file, tensors)
}

/// Reads the folder of a checkpoint.
pub fn open(folder: &Path) -> Result<Gguf> {
    let config = read_json(&folder.join("config.json"))?;
    let mut entries = read_settings(&config)?;
    entries.extend(super::checkpoint_tokens::read(folder, &config)?);
    let mut gguf = Gguf::for_checkpoint(&entries, &rope_factors(&config)?)?;

    let (index, mut parts) =
        (folder.join("model.safetensors.index.json"), BTreeSet::from(["model.safetensors".to_owned()]));
    if index.exists() {
        let listed = read_json(&index)?["weight_map"].as_object().cloned().unwrap_or_default();
        parts = listed.values().filter_map(Value::as_str).map(String::from).collect();
    }
    for part in parts {
        require!(
            Path::new(&part).file_name() == Some(part.as_ref()),
            "the checkpoint's index names {part:?}, which is not in its folder"
        );
        attach(&mut gguf, &folder.join(part))?;
    }

    let has_codes = gguf.tensors().values().any(|tensor| tensor.ggml_type == WeightType::I8 as u32);
    require!(has_codes, "the checkpoint has no 8-bit weights");
    let has_head = gguf.tensors().contains_key("output.weight");
    require!(has_head || config["tie_word_embeddings"] == true, "the checkpoint lacks the tensor `lm_head.weight`");
    Ok(gguf)
}
