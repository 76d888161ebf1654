//! Writes GGUF files of a few kilobytes.

use crate::quiet;
use commitllm::model::Model;
use commitllm::model::quant::WeightType;
use std::io::Write;

/// A metadata string, type tag first.
pub fn text(text: &str) -> Vec<u8> {
    [&8_u32.to_le_bytes()[..], &(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A metadata `u32`.
pub fn count(count: u32) -> Vec<u8> {
    [4, count].map(u32::to_le_bytes).concat()
}

/// A float, as stored.
pub fn float(value: f32) -> Vec<u8> {
    [6, value.to_bits()].map(u32::to_le_bytes).concat()
}

/// A metadata array of at least one value.
pub fn array(values: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let values = Vec::from_iter(values);
    let mut bytes = [&9_u32.to_le_bytes(), &values[0][..4], &(values.len() as u64).to_le_bytes()].concat();
    values.iter().for_each(|value| bytes.extend(&value[4..]));
    bytes
}

/// The content of a GGUF file.
pub struct File {
    /// Keys, with their values as stored.
    pub metadata: Vec<(String, Vec<u8>)>,
    /// Names, with their type, dimensions and data.
    tensors: Vec<(String, u32, Vec<u32>, Vec<u8>)>,
}

impl File {
    fn one_layer(kind: WeightType, width: u32, tokens: &[&str], kinds: &[u32]) -> Self {
        let matrix = |name: &str, rows: u32| {
            // No `f16` in these bytes reaches 2^-7.
            let data = (0..rows as usize * kind.row_bytes(width as usize)).map(|at| (at * 7 % 31) as u8);
            (format!("{name}.weight"), kind as u32, vec![width, rows], data.collect())
        };
        let norm = |name| (format!("{name}.weight"), 0, vec![width], 1_f32.to_le_bytes().repeat(width as usize));
        let square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
        let mut tensors = vec![matrix("token_embd", tokens.len() as u32)];
        tensors.extend(square.map(|name| matrix(&format!("blk.0.{name}"), width)));
        tensors.extend(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"].map(norm));
        Self { metadata: Vec::new(), tensors }
            .with("general.architecture", text("llama"))
            .with("general.name", text("Phi-3"))
            .with("general.alignment", count(8))
            .with("general.sampling.temp", float(0.7))
            .with("llama.block_count", count(1))
            .with("llama.context_length", count(256))
            .with("llama.embedding_length", count(width))
            .with("llama.feed_forward_length", count(width))
            .with("llama.attention.head_count", count(2))
            .with("llama.attention.layer_norm_rms_epsilon", float(1e-5))
            .with("llama.rope.freq_base", float(1e4))
            .with("tokenizer.ggml.tokens", array(tokens.iter().map(|token| text(token))))
            .with("tokenizer.ggml.token_type", array(kinds.iter().map(|&kind| count(kind))))
            .with("tokenizer.ggml.eos_token_id", count(2))
    }

    /// A model in F16 with a SentencePiece vocabulary.
    pub fn scored() -> Self {
        let tokens = ["<unk>", "<s>", "</s>", "<0x7B>", "<0x7D>", "\u{2581}", "a", "b", "ab", "<think>"];
        Self::one_layer(WeightType::F16, 4, &tokens, &[2, 3, 3, 6, 6, 1, 1, 1, 1, 4])
            .with("tokenizer.ggml.model", text("llama"))
            .with("tokenizer.ggml.scores", array((0..10).map(|rank| float(-rank as f32))))
            .with("tokenizer.chat_template", text("{{ messages[0].content }}"))
    }

    /// A model in Q4_0 with a byte-pair vocabulary.
    pub fn merged() -> Self {
        Self::one_layer(WeightType::Q4_0, 32, &["a", "b", "<|im_end|>", "ab", "{", "}"], &[1, 1, 3, 1, 1, 1])
            .with("tokenizer.ggml.model", text("gpt2"))
            .with("tokenizer.ggml.pre", text("llama-bpe"))
            .with("tokenizer.ggml.merges", array([text("a b")]))
    }

    /// Sets a key.
    pub fn with(mut self, key: &str, value: Vec<u8>) -> Self {
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.into(), value));
        self
    }

    /// The file.
    pub fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
        header.extend([self.tensors.len() as u64, self.metadata.len() as u64].map(u64::to_le_bytes).concat());
        for (key, value) in &self.metadata {
            header.extend([&text(key)[4..], value].concat());
        }
        for (name, kind, dimensions, content) in &self.tensors {
            header.extend([&text(name)[4..], &(dimensions.len() as u32).to_le_bytes()].concat());
            header.extend(dimensions.iter().flat_map(|&size| u64::from(size).to_le_bytes()));
            header.extend([&kind.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
            data.extend_from_slice(content);
        }
        header.resize(header.len().next_multiple_of(8), 0);
        [header, data].concat()
    }
}

/// Opens some bytes as a model file.
pub fn open(bytes: &[u8]) -> commitllm::Result<Model> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Model::open(file.path(), &quiet)
}
