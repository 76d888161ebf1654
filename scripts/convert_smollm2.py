"""Download SmolLM2-135M-Instruct and write it as an F16 GGUF, without torch."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import numpy.typing as npt
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair_rope_rows(weight: npt.NDArray[np.float32], heads: int) -> npt.NDArray[np.float32]:
    """The checkpoint rotates row i with row i + d/2; llama.cpp rotates neighbours."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.__getitem__)
    merges = tokenizer["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_unk_token_id(ids[settings["unk_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def main(output: str) -> None:
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in sorted(load_file(folder / "model.safetensors").items()):
        weight = stored.astype(np.float32)
        if (kind := name.split(".")[-2]) in heads:
            weight = pair_rope_rows(weight, heads[kind])
        target = names.get_name(name, try_suffixes=[".weight"])
        if target is None:
            sys.exit(f"{REPOSITORY} has an unexpected tensor: {name}")
        writer.add_tensor(target, weight.astype(np.float16) if weight.ndim == 2 else weight)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
