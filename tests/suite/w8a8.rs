//! W8A8 checkpoints, through `tests/engine/w8a8-engine.cpp`.

use crate::support::*;
use commitllm::Error;
use commitllm::math::grid::{GridInput, Operand};
use commitllm::model::{Matrix, Model, Role};
use commitllm::replay::{Layout, Profile};
use commitllm::spec::Tokenizer;
use commitllm::verifier::{Chances, Code, Verifier};
use commitllm::wire::{Extent, Level};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

fn checkpoint(name: &str) -> PathBuf {
    built(&format!("families/w8a8-{name}"))
}

/// The shell drops the options that are meant for llama-server.
fn engine(run: &Path, claimed: &Path) -> Server {
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" "$1" state 0 "$2""#]).arg(built("test-bin/w8a8-engine")).args([run, claimed]);
    Server::start(command, run, &[], false).unwrap_or_else(|log| panic!("{log}"))
}

/// A copy of the seeded checkpoint, with one file changed.
fn altered(name: &str, alter: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let folder = scratch();
    for file in checkpoint("seeded").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let mut bytes = std::fs::read(folder.path().join(name)).unwrap();
    alter(&mut bytes);
    std::fs::write(folder.path().join(name), bytes).unwrap();
    folder
}

/// The same with one setting of a JSON file changed or added.
fn with_setting(name: &str, pointer: &str, value: Value) -> TempDir {
    altered(name, |bytes| {
        let (mut settings, (parent, key)) =
            (serde_json::from_slice::<Value>(bytes).unwrap(), pointer.rsplit_once('/').unwrap());
        settings.pointer_mut(parent).unwrap()[key] = value;
        *bytes = settings.to_string().into();
    })
}

#[test]
fn smollm2_answers_sensibly_and_verifies() {
    let model = checkpoint("smollm2");
    let (verifier, server) = (verifier(&model), engine(&model, &model));
    let exchange =
        server.ask(&verifier, &chat("What is the capital of France?", json!({"max_tokens": 12, "temperature": 0})));
    server.assert_verifies(&verifier, &exchange, Level::Routine);
    let verdict = server.assert_verifies(&verifier, &exchange, Level::EVERYTHING);
    assert!(verdict.text.contains("Paris") && verdict.kv_type.as_deref() == Some("f32"), "{}", verdict.text);
    println!("{:?}: {}", verdict.text, shares(&verdict));
    server.assert_verifies(&Verifier::from_model(weights(&model)), &exchange, Level::Full);

    // The tokenizer files say what the converted model's metadata does.
    let [ours, converted] = [model, smollm2("q8_0")].map(|path| weights(&path).description().vocabulary.clone());
    assert!(borsh::to_vec(&ours).unwrap() == borsh::to_vec(&converted).unwrap());
}

#[test]
fn a_checkpoint_in_llama_3s_form_verifies() {
    let model = checkpoint("seeded");
    let (verifier, server) = (verifier(&model), engine(&model, &model));
    for body in [seeded_prompt(150), chat("the rain in the north", json!({"max_tokens": 5, "n": 2, "stream": true}))] {
        let verdict = server.assert_verifies(&verifier, &server.ask(&verifier, &body), Level::EVERYTHING);
        println!("{}", shares(&verdict));
    }
    // Token 1 ends a reply by `config.json`, and 0 and 4 by their names.
    let vocabulary = &verifier.description().vocabulary;
    assert_eq!((Tokenizer::new(vocabulary).encode_prompt("a")[0], &vocabulary.ending[..]), (0, &[0, 1, 2, 4][..]));
}

#[test]
fn the_stated_chances_allow_for_heads_that_share_a_scale() {
    let chances = |path: &Path, level| {
        let layout = Layout::new(weights(path).description(), Profile::GgmlCpu);
        Chances::new(level, &layout, Extent { prompt: 1, generated: 10 }).tenth_of_positions
    };
    let close = |found: f64, in_a_cell: f64| (found - (1.0 - (1.0 - in_a_cell).powi(2))).abs() < 1e-12;
    // Two cells, each at a bad position one time in ten; and two KV heads.
    assert!(close(chances(&seeded("llama-q8_0"), Level::Routine), 0.1));
    assert!(close(chances(&checkpoint("seeded"), Level::Routine), 0.05));
    assert_eq!(chances(&checkpoint("seeded"), Level::Full), chances(&seeded("llama-q8_0"), Level::Full));
}

#[test]
fn products_are_the_integer_accumulators() {
    let (model, mut random) = (weights(&checkpoint("seeded")), Random(23));
    let (matrix, codes) =
        (model.weights(Matrix::new(2, Role::Down)), Vec::from_iter((0..512).map(|_| random.next() as i8)));
    let mut products = vec![0; 256];
    matrix.multiply(&GridInput::new(Operand::Row { codes: codes.clone(), scale: 0.37 }, 17), &mut products);
    for (row, product) in products.into_iter().enumerate() {
        let sum: i32 =
            matrix.row(row).iter().zip(&codes).map(|(&weight, &code)| i32::from(weight as i8) * i32::from(code)).sum();
        assert_eq!(product, i64::from(sum));
    }
}

#[test]
fn an_engine_that_runs_another_checkpoint_is_rejected() {
    // Changes the low bit of one element of a tensor.
    let nudged = |tensor: &str, element: usize| {
        let index: Value =
            serde_json::from_slice(&std::fs::read(checkpoint("seeded").join("model.safetensors.index.json")).unwrap())
                .unwrap();
        altered(index["weight_map"][tensor].as_str().unwrap(), |bytes| {
            let data = 8 + usize::from_le_bytes(bytes.as_chunks().0[0]);
            let table: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
            bytes[data + table[tensor]["data_offsets"][0].as_u64().unwrap() as usize + element] ^= 1;
        })
    };
    let verifier = verifier(&checkpoint("seeded"));
    for (cheat, run, code, layer) in [
        ("one code", nudged("model.layers.1.self_attn.v_proj.weight", 300), Code::CellKv, 1),
        ("one scale", nudged("model.layers.3.mlp.down_proj.weight_scale", 20), Code::CellResidual, 3),
        ("no RoPE scaling", with_setting("config.json", "/rope_scaling", Value::Null), Code::CellKv, 0),
    ] {
        let server = engine(run.path(), &checkpoint("seeded"));
        let exchange = server.ask(&verifier, &seeded_prompt(20));
        assert_caught(&server.audit(&verifier, &exchange, Level::EVERYTHING), code, Some(layer), cheat);
    }
}

#[test]
fn any_other_checkpoint_is_refused_by_name() {
    let group = |setting: &str| format!("/quantization_config/config_groups/group_0/{setting}");
    for (file, pointer, value, named) in [
        ("config.json", "/model_type".into(), json!("mamba"), "`model_type` is \"mamba\""),
        ("config.json", "/sliding_window".into(), json!(64), "`sliding_window`"),
        ("config.json", "/rope_scaling/rope_type".into(), json!("dynamic"), "`rope_type` is \"dynamic\""),
        ("config.json", "/quantization_config".into(), Value::Null, "`quant_method` is null"),
        ("config.json", "/quantization_config/kv_cache_scheme".into(), json!({}), "`kv_cache_scheme`"),
        ("config.json", group("weights/strategy"), json!("group"), "`strategy` is \"group\""),
        ("config.json", group("input_activations/dynamic"), json!(false), "`dynamic` is false"),
        ("config.json", group("input_activations/symmetric"), json!(false), "`symmetric` is false"),
        ("tokenizer.json", "/normalizer".into(), json!({"type": "NFC"}), "NFC"),
        ("tokenizer.json", "/pre_tokenizer".into(), json!({"type": "Metaspace"}), "Metaspace"),
        ("tokenizer.json", "/post_processor".into(), json!({"type": "BertProcessing"}), "BertProcessing"),
    ] {
        let error = Model::open(with_setting(file, &pointer, value).path(), &quiet).err().unwrap();
        assert!(matches!(&error, Error::Unsupported(feature) if feature.contains(named)), "{error}");
    }
    for (folder, cause) in [
        (altered("model-00002-of-00002.safetensors", |bytes| bytes.truncate(100_000)), "is the download complete?"),
        (altered("config.json", |bytes| bytes.truncate(100)), "config.json: EOF"),
        (with_setting("config.json", "/hidden_size", json!(-1)), "`hidden_size` is -1"),
        (with_setting("config.json", "/intermediate_size", json!(64)), "but the metadata implies"),
        (with_setting("model.safetensors.index.json", "/weight_map/x", json!("../x")), "not in its folder"),
    ] {
        let error = Model::open(folder.path(), &quiet).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
