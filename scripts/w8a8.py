"""W8A8 checkpoints in the compressed-tensors layout, rounded to nearest with a scale for each row.

w8a8.py smollm2 FOLDER      SmolLM2-135M-Instruct
w8a8.py seeded FOLDER       a small one in Llama 3's form: in two parts, with its own head and scaled RoPE
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import families
import ml_dtypes
import numpy as np
import numpy.typing as npt
from convert_smollm2 import REPOSITORY
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

Tensors = dict[str, npt.NDArray[Any]]
SCHEME = {"type": "int", "num_bits": 8, "symmetric": True, "group_size": None, "block_structure": None}
QUANTISATION = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "kv_cache_scheme": None,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**SCHEME, "strategy": "channel", "dynamic": False},
            "input_activations": {**SCHEME, "strategy": "token", "dynamic": True},
            "output_activations": None,
        }
    },
}
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def quantised(tensors: Tensors) -> Tensors:
    result: Tensors = {}
    for name, stored in tensors.items():
        if name.endswith("_proj.weight"):
            weight = stored.astype(np.float32)
            scales = (np.abs(weight).max(axis=1, keepdims=True) / 127.5).astype(ml_dtypes.bfloat16)
            result[name] = np.clip(np.rint(weight / scales.astype(np.float32)), -128, 127).astype(np.int8)
            result[f"{name}_scale"] = scales
        else:
            result[name] = stored.astype(ml_dtypes.bfloat16)
    return result


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value), "utf-8")


def download() -> Path:
    return Path(snapshot_download(REPOSITORY, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]))


def smollm2(folder: Path) -> None:
    source = download()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_bytes())
    write_json(folder / "config.json", {**config, "quantization_config": QUANTISATION})
    save_file(quantised(load_file(source / "model.safetensors")), folder / "model.safetensors")


def seeded_tokenizer(folder: Path) -> None:
    """SmolLM2's first tokens and merges, with Llama 3's other stages."""
    tokenizer = json.loads((download() / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    kept = {text: number for text, number in model["vocab"].items() if number < len(families.TOKENS) - 2}
    pairs = [merge.split(" ") for merge in model["merges"] if merge.replace(" ", "") in kept]
    model |= {"vocab": kept, "merges": pairs, "ignore_merges": True}
    split = {"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}, "behavior": "Isolated", "invert": False}
    in_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {"id": "A"}}],
    }
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, in_bytes]}
    tokenizer["post_processor"] = {"type": "Sequence", "processors": [in_bytes, template]}
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"bos_token": {"content": "<|endoftext|>"}, "eos_token": "<|im_end|>"})
    (folder / "chat_template.jinja").write_text(families.TEMPLATE, "utf-8")


def seeded(folder: Path) -> None:
    seeded_tokenizer(folder)
    family, tensors = families.FAMILIES["llama"], {}
    for name, weight in families.weights(family, 8):
        *layer, module, _ = name.split(".")
        prefix = f"model.layers.{layer[1]}." if layer else ""
        tensors[f"{prefix}{MODULES[module]}.weight"] = weight
    tensors = quantised(tensors)
    parts = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for part in set(parts.values()):
        save_file({name: tensors[name] for name in parts if parts[name] == part}, folder / part)
    write_json(folder / "model.safetensors.index.json", {"weight_map": parts})
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    config = {
        "model_type": "llama",
        "hidden_act": "silu",
        "num_hidden_layers": family.layers,
        "max_position_embeddings": 4096,
        "hidden_size": families.WIDTH,
        "intermediate_size": families.FFN,
        "num_attention_heads": families.HEADS,
        "num_key_value_heads": families.KV_HEADS,
        "vocab_size": len(families.TOKENS),
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", **scaling},
        "eos_token_id": [1, 2],
        "tie_word_embeddings": False,
        "quantization_config": QUANTISATION,
    }
    write_json(folder / "config.json", config)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["smollm2" | "seeded" as name, output]:
            Path(output).mkdir(parents=True, exist_ok=True)
            {"smollm2": smollm2, "seeded": seeded}[name](Path(output))
        case _:
            sys.exit(__doc__)
