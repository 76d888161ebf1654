"""Small seeded GGUF files: one for each architecture, RoPE scaling and weight type.

families.py seeded LLAMA_QUANTIZE FOLDER
families.py gpt2 OUTPUT                     the real GPT-2, an architecture that must be refused
"""

import json
import subprocess
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

Floats = npt.NDArray[np.float32]
Setting = bool | int | float | str | list[bool]

WIDTH, FFN, HEADS, KV_HEADS, EXPERT_FFN = 256, 512, 4, 2, 256
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 93))]
TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}[assistant] "


@dataclass(frozen=True)
class Family:
    architecture: str
    settings: Mapping[str, Setting] = field(default_factory=dict)
    layers: int = 5
    head_size: int = WIDTH // HEADS
    biases: tuple[str, ...] = ()
    head_norms: bool = False
    post_norms: bool = False
    fused: bool = False
    tied: bool = False
    rope_factors: tuple[str, ...] = ()


def scaled(method: str, factor: float) -> dict[str, Setting]:
    """The original context is so short that a test's positions pass it."""
    return {"rope.scaling.type": method, "rope.scaling.factor": factor, "rope.scaling.original_context_length": 64}


QKV = ("attn_q", "attn_k", "attn_v")
LONG_ROPE = ("rope_factors_long", "rope_factors_short")
QWEN3 = Family("qwen3", {"rope.freq_base": 1e6}, head_size=128, head_norms=True, tied=True)
GEMMA2 = Family(
    "gemma2",
    {"attention.sliding_window": 24, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    head_size=128,
    post_norms=True,
    tied=True,
)
GEMMA3 = replace(
    GEMMA2,
    architecture="gemma3",
    settings={"attention.sliding_window": 24, "rope.freq_base": 1e6, **scaled("linear", 8.0)},
    layers=7,
    head_norms=True,
)
FAMILIES = {
    "llama": Family("llama"),
    "llama-biased": Family("llama", biases=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
    "llama-linear": Family("llama", scaled("linear", 3.0), rope_factors=("rope_freqs",)),
    "llama-experts": Family("llama", {"expert_count": 8, "expert_used_count": 2, "feed_forward_length": EXPERT_FFN}),
    "qwen2": Family("qwen2", {"rope.freq_base": 1e6}, biases=QKV),
    "qwen2-yarn": Family("qwen2", {"rope.freq_base": 1e6, **scaled("yarn", 4.0)}, biases=QKV),
    "qwen3": QWEN3,
    "qwen3moe": replace(
        QWEN3,
        architecture="qwen3moe",
        settings={"expert_count": 12, "expert_used_count": 4, "expert_feed_forward_length": EXPERT_FFN},
        tied=False,
    ),
    "gemma2": GEMMA2,
    "gemma2-27b": replace(GEMMA2, layers=46, head_size=32),
    "gemma3": GEMMA3,
    "gemma3-listed": replace(
        GEMMA3,
        layers=3,
        settings={
            "attention.sliding_window": 24,
            "attention.sliding_window_pattern": [False, True, True],
            "rope.freq_base_swa": 50000.0,
            "final_logit_softcapping": 30.0,
            **scaled("yarn", 4.0),
        },
    ),
    "phi3": Family(
        "phi3",
        {
            "rope.dimension_count": 48,
            "rope.scaling.original_context_length": 256,
            "rope.scaling.attn_factor": 1.19,
            "attention.sliding_window": 24,
        },
        fused=True,
        rope_factors=LONG_ROPE,
    ),
    "granite": Family(
        "granite",
        {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 0.015625, "logit_scale": 8.0},
        tied=True,
    ),
    "smollm3": Family("smollm3", {"rope.freq_base": 5e6}, tied=True),
    "mistral3": Family(
        "mistral3",
        {
            **scaled("yarn", 16.0),
            "rope.scaling.yarn_beta_fast": 4.0,
            "rope.scaling.yarn_beta_slow": 0.5,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.1,
        },
        head_size=128,
    ),
}
PURE_TYPES = ["q4_1", "q5_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs", "mxfp4", "bf16"]
PURE_TYPES += ["f16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]


def weights(family: Family, seed: int) -> Iterator[tuple[str, Floats]]:
    rng = np.random.default_rng(seed)
    # As in trained models, a few residual channels are far larger than the rest.
    outliers = rng.choice(WIDTH, 3, replace=False)
    experts = family.settings.get("expert_count")

    def matrix(*shape: int, gain: float = 1) -> Floats:
        row_sizes = gain / np.sqrt(shape[-1]) * rng.lognormal(0, 0.3, (*shape[:-1], 1))
        return np.asarray(rng.standard_normal(shape) * row_sizes, dtype=np.float32)

    def norm(length: int = WIDTH, at_outliers: float = 0.2) -> Floats:
        weight = rng.lognormal(0.2, 0.3, length).astype(np.float32)
        weight[outliers % length] *= at_outliers
        return weight

    embedding = matrix(len(TOKENS), WIDTH, gain=1 if family.tied else 5)
    embedding[:, outliers] *= 10
    yield "token_embd.weight", embedding
    yield "output_norm.weight", norm()
    if not family.tied:
        yield "output.weight", matrix(len(TOKENS), WIDTH, gain=1.5)
    pairs = family.settings.get("rope.dimension_count", family.head_size)
    assert isinstance(pairs, int)
    for name in family.rope_factors:
        yield f"{name}.weight", np.geomspace(1, rng.uniform(2, 40), pairs // 2, dtype=np.float32)

    stack, ffn = ((experts,), EXPERT_FFN) if isinstance(experts, int) else ((), FFN)
    for layer in range(family.layers):
        tensors = {
            "attn_norm": norm(),
            "attn_q": matrix(HEADS * family.head_size, WIDTH, gain=1.5),
            "attn_k": matrix(KV_HEADS * family.head_size, WIDTH, gain=1.5),
            "attn_v": matrix(KV_HEADS * family.head_size, WIDTH, gain=0.7),
            "attn_output": matrix(WIDTH, HEADS * family.head_size, gain=0.5),
            "ffn_norm": norm(),
            "ffn_gate": matrix(*stack, ffn, WIDTH),
            "ffn_up": matrix(*stack, ffn, WIDTH),
            "ffn_down": matrix(*stack, WIDTH, ffn, gain=0.5),
        }
        tensors["ffn_down"][..., outliers, :] *= 20
        for name in family.biases:
            bias = rng.normal(0, 0.3, len(tensors[name])).astype(np.float32)
            # Qwen2's K has a few biases in the hundreds.
            bias[outliers % len(bias)] *= 300 if name == "attn_k" else 10
            yield f"blk.{layer}.{name}.bias", bias
        if family.head_norms:
            tensors |= {f"attn_{name}_norm": norm(family.head_size, 3) for name in "qk"}
        if family.post_norms:
            tensors |= {f"post_{name}_norm": norm(WIDTH, 5) for name in ("attention", "ffw")}
        if family.fused:
            tensors["attn_qkv"] = np.concatenate([tensors.pop(name) for name in QKV])
            tensors["ffn_up"] = np.concatenate([tensors.pop("ffn_gate"), tensors["ffn_up"]])
        if stack:
            tensors |= {f"ffn_{name}_exps": tensors.pop(f"ffn_{name}") for name in ("gate", "up", "down")}
            router = tensors["ffn_gate_inp"] = matrix(*stack, WIDTH)
            # These two experts tie to within rounding at every position.
            router[1] = np.nextafter(router[0], rng.choice(np.array([-9, 9], np.float32), WIDTH))
        yield from ((f"blk.{layer}.{name}.weight", weight) for name, weight in tensors.items())


def write(writer: gguf.GGUFWriter, architecture: str, settings: Mapping[str, Setting]) -> None:
    for key, value in settings.items():
        if isinstance(value, list):
            writer.add_array(f"{architecture}.{key}", value)
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(name: str, family: Family, output: Path, alignment: int | None = None) -> None:
    writer = gguf.GGUFWriter(output, family.architecture)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(TOKENS) - len(kinds)))
    writer.add_chat_template(TEMPLATE)
    for tensor, weight in weights(family, zlib.crc32(name.encode())):
        writer.add_tensor(tensor, weight)
    settings: dict[str, Setting] = {
        "block_count": family.layers,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if family.head_size * HEADS != WIDTH:
        settings |= {"attention.key_length": family.head_size, "attention.value_length": family.head_size}
    write(writer, family.architecture, {**settings, **family.settings})


def seeded(program: str, folder: Path) -> None:
    def quantise(name: str, kind: str, *arguments: str) -> None:
        files = [folder / f"{name}-{suffix}.gguf" for suffix in ("f32", kind)]
        result = subprocess.run([program, *arguments[:-1], *files, arguments[-1]], capture_output=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr.decode(errors="replace"))

    folder.mkdir(parents=True, exist_ok=True)
    for name, family in FAMILIES.items():
        make(name, family, folder / f"{name}-f32.gguf")
        quantise(name, "q4_k_m", "Q4_K_M")
    make("llama", FAMILIES["llama"], folder / "llama-aligned.gguf", 4096)
    for kind in PURE_TYPES:
        options = ("--tensor-type", f"blk.*={kind}", "--token-embedding-type", kind, "--output-tensor-type", kind)
        quantise("llama", kind, *options, "Q8_0")


def gpt2(output: str) -> None:
    wanted = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=wanted))
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in wanted[:2])
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    writer = gguf.GGUFWriter(output, "gpt2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.__getitem__))
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, weight in load_file(folder / wanted[2]).items():
        # What has no name in llama.cpp is the causal mask.
        if target := names.get_name(name, try_suffixes=[".weight", ".bias"]):
            is_matrix = target.startswith("blk.") and weight.ndim == 2
            writer.add_tensor(target, np.ascontiguousarray(weight.T, np.float16) if is_matrix else weight)
    settings = {
        "block_count": config["n_layer"],
        "context_length": config["n_ctx"],
        "embedding_length": config["n_embd"],
        "feed_forward_length": 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
    }
    write(writer, "gpt2", settings)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["seeded", program, folder]:
            seeded(program, Path(folder))
        case ["gpt2", output]:
            gpt2(output)
        case _:
            sys.exit(__doc__)
