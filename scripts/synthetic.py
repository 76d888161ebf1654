"""Seeded GGUF files for the shapes and types that SmolLM2 lacks.

synthetic.py make tiny|blank|small|1b|wide|widest LLAMA_CPP_DIR OUTPUT
synthetic.py adapter OUTPUT                  a faint LoRA adapter for one matrix of SmolLM2
synthetic.py projector OUTPUT                an image encoder for SmolLM2
synthetic.py deepen INPUT LAYERS OUTPUT      repeat the layers of INPUT
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    vocabulary: str
    template: str
    scale: float = 1


SHAPES = {
    # For tests that count requests and not arithmetic.
    "tiny": Shape(5, 256, 512, 4, 2, "llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
    # Every activation of it is zero, so a test can call the hooks honestly without an engine.
    "blank": Shape(5, 256, 512, 4, 2, "llama-spm", "mistralai-Mistral-Nemo-Instruct-2407", 0),
    # One segment of Llama 3.2 1B, with its vocabulary.
    "1b": Shape(4, 2048, 8192, 32, 8, "llama-bpe", "meta-llama-Llama-3.2-3B-Instruct"),
    # A group of query heads spans 384 values, so it straddles the 256-value blocks of K-quant inputs.
    "small": Shape(6, 768, 2048, 6, 2, "llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
    # One segment of Llama 3.1 8B, with its vocabulary.
    "wide": Shape(4, 4096, 14336, 32, 8, "llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
    # One layer of Llama 3.1 70B.
    "widest": Shape(1, 8192, 28672, 64, 8, "llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
}
ROPE_BASE = 500000.0


def copy_metadata(reader: gguf.GGUFReader, writer: gguf.GGUFWriter, wanted: Callable[[str], bool]) -> None:
    for name, field in reader.fields.items():
        if wanted(name):
            element = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], element)


def write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama3_rope_factors(head_size: int) -> Floats:
    """Wavelengths above 8,192 stretch eightfold, those below 2,048 not at all."""
    wavelength = 2 * np.pi * ROPE_BASE ** (np.arange(0, head_size, 2) / head_size)
    kept = np.clip((8192 / wavelength - 1) / 3, 0, 1)
    return np.asarray(1 / ((1 - kept) / 8 + kept), dtype=np.float32)


def make(shape: Shape, engine: Path, output: str) -> None:
    rng = np.random.default_rng(2027)
    head_size = shape.width // shape.heads
    # As in trained models, a few residual channels are far larger than the rest.
    outliers = rng.choice(shape.width, 4, replace=False)

    def matrix(rows: int, columns: int, gain: float) -> Floats:
        weight = rng.standard_normal((rows, columns), dtype=np.float32)
        weight *= (gain / np.sqrt(columns) * rng.lognormal(0, 0.3, (rows, 1))).astype(np.float32)
        return weight

    def norm() -> Floats:
        weight = rng.lognormal(0.3, 0.3, shape.width).astype(np.float32)
        weight[outliers] *= 0.2
        return weight

    def add(name: str, weight: Floats) -> None:
        writer.add_tensor(f"{name}.weight", (shape.scale * weight).astype(np.float16) if weight.ndim == 2 else weight)

    vocabulary = gguf.GGUFReader(engine / "models" / f"ggml-vocab-{shape.vocabulary}.gguf")
    tokens = len(vocabulary.fields["tokenizer.ggml.tokens"].data)

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(1e-5)
    copy_metadata(vocabulary, writer, lambda name: name.startswith("tokenizer.ggml."))
    writer.add_chat_template((engine / "models" / "templates" / f"{shape.template}.jinja").read_text("utf-8"))

    embedding = matrix(tokens, shape.width, 0.3 * np.sqrt(shape.width))
    embedding[:, outliers] *= 10
    add("token_embd", embedding)
    add("output", matrix(tokens, shape.width, 1.5))
    add("output_norm", norm())
    add("rope_freqs", llama3_rope_factors(head_size))
    for layer in range(shape.layers):
        gate, up = matrix(shape.ffn, shape.width, 1), matrix(shape.ffn, shape.width, 1)
        down = matrix(shape.width, shape.ffn, 0.5)
        down[outliers] *= 20
        # One neuron reads the outlier channels and writes them back: its products align with their
        # inputs, which is where float accumulation errs most.
        gate[0, outliers] = up[0, outliers] = 0.5
        down[outliers, 0] = 1
        for name, weight in {
            "attn_norm": norm(),
            "attn_q": matrix(shape.width, shape.width, 1.5),
            "attn_k": matrix(shape.kv_heads * head_size, shape.width, 1.5),
            "attn_v": matrix(shape.kv_heads * head_size, shape.width, 0.7),
            "attn_output": matrix(shape.width, shape.width, 0.5),
            "ffn_norm": norm(),
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_down": down,
        }.items():
            add(f"blk.{layer}.{name}", weight)
    write(writer)


def adapter(output: str) -> None:
    rng = np.random.default_rng(2027)
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for name, shape in {"a": (4, 576), "b": (576, 4)}.items():
        writer.add_tensor(f"blk.9.attn_output.weight.lora_{name}", rng.normal(0, 0.01, shape).astype(np.float32))
    write(writer)


def projector(output: str) -> None:
    rng = np.random.default_rng(2027)
    width, patch, image = 32, 8, 32
    writer = gguf.GGUFWriter(output, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(image)
    writer.add_vision_patch_size(patch)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(2 * width)
    writer.add_vision_projection_dim(576)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {
        "v.patch_embd": (width, 3, patch, patch),
        "v.position_embd": ((image // patch) ** 2, width),
        **{f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")},
        **{f"v.blk.0.{name}": (width,) for name in ("ln1", "ln2")},
        "v.blk.0.ffn_up": (2 * width, width),
        "v.blk.0.ffn_down": (width, 2 * width),
        "mm.soft_emb_norm": (width,),
        "mm.input_projection": (width, 576),
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.1, shape).astype(np.float32))
    write(writer)


def deepen(source: str, layers: int, output: str) -> None:
    reader = gguf.GGUFReader(source)
    period: int = reader.fields["llama.block_count"].contents()
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_block_count(layers)
    copy_metadata(
        reader,
        writer,
        lambda name: not name.startswith("GGUF.") and name not in ("general.architecture", "llama.block_count"),
    )
    for tensor in reader.tensors:
        names = [tensor.name]
        if tensor.name.startswith("blk."):
            _, first, kind = tensor.name.split(".", 2)
            names = [f"blk.{layer}.{kind}" for layer in range(int(first), layers, period)]
        for name in names:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    write(writer)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", name, engine, output]:
            make(SHAPES[name], Path(engine), output)
        case ["adapter", output]:
            adapter(output)
        case ["projector", output]:
            projector(output)
        case ["deepen", source, layers, output]:
            deepen(source, int(layers), output)
        case _:
            sys.exit(__doc__)
