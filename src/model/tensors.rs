//! Hands out each tensor as the type and shape that the architecture expects, and remembers which.

use super::WeightMatrix;
use super::gguf::Gguf;
use super::quant::{WeightType, type_name};
use crate::error::{refuse, require};
use crate::{Error, Result};
use std::collections::BTreeMap;

pub struct Tensors<'a> {
    gguf: &'a Gguf,
    pub used: BTreeMap<String, &'a [u8]>,
}

/// Where the weights of a matrix lie: in a tensor of their own, or among others' rows.
pub struct Place {
    pub tensor: String,
    pub kind: WeightType,
    pub bytes: std::ops::Range<usize>,
}

impl Place {
    /// The weights of all its experts.
    pub fn weights<'a>(&self, gguf: &'a Gguf, columns: usize) -> WeightMatrix<'a> {
        let bytes = gguf.data(&gguf.tensors()[&self.tensor], self.bytes.end).expect("checked when it was placed");
        WeightMatrix { kind: self.kind, columns, bytes: &bytes[self.bytes.start..] }
    }
}

impl<'a> Tensors<'a> {
    pub fn new(gguf: &'a Gguf) -> Self {
        Self { gguf, used: BTreeMap::new() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.gguf.tensors().contains_key(name)
    }

    /// The type and bytes of a tensor, whose `dimensions` come fastest first.
    fn take(&mut self, name: &str, dimensions: &[usize]) -> Result<(WeightType, &'a [u8])> {
        let tensor = self.gguf.tensors().get(name);
        let tensor = tensor.ok_or_else(|| Error::Invalid(format!("the model lacks the tensor `{name}`")))?;
        let dimensions = &dimensions[..=dimensions.iter().rposition(|&size| size != 1).unwrap_or(0)];
        let fits = tensor.dimensions.iter().copied().eq(dimensions.iter().map(|&size| size as u64));
        require!(
            fits,
            "tensor `{name}` has the shape {:?}, but the metadata implies {dimensions:?}",
            tensor.dimensions
        );
        // In a GGUF file these codes would have no scales.
        let kind = WeightType::from_ggml(tensor.ggml_type);
        let Some(kind) = kind.filter(|&kind| kind != WeightType::I8 || self.gguf.is_checkpoint()) else {
            refuse!("weights of type {} (tensor `{name}`)", type_name(tensor.ggml_type));
        };
        require!(dimensions[0].is_multiple_of(kind.block().0), "the rows of `{name}` are not whole {kind:?} blocks");
        let size = kind.row_bytes(dimensions[0]) * dimensions[1..].iter().product::<usize>();
        let bytes = self.gguf.data(tensor, size).ok_or_else(|| {
            Error::Invalid(format!("the model ends inside tensor `{name}`; is the download complete?"))
        })?;
        self.used.insert(name.into(), bytes);
        Ok((kind, bytes))
    }

    /// Some rows of a tensor with these columns, rows and experts.
    pub fn place(&mut self, name: String, dimensions: [usize; 3], rows: std::ops::Range<usize>) -> Result<Place> {
        let kind = self.take(&name, &dimensions)?.0;
        let row_bytes = kind.row_bytes(dimensions[0]);
        Ok(Place { tensor: name, kind, bytes: rows.start * row_bytes..rows.end * row_bytes })
    }

    /// llama.cpp's kernels take vectors only as F32.
    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        let (kind, bytes) = self.take(name, &[length])?;
        if kind != WeightType::F32 && !(kind.float_format().is_some() && self.gguf.is_checkpoint()) {
            refuse!("a vector of type {kind:?} (tensor `{name}`)");
        }
        Ok(WeightMatrix { kind, columns: length, bytes }.values(0).into_iter().map(|value| value as f32).collect())
    }

    /// A vector that is empty unless it is `wanted`.
    pub fn vector_if(&mut self, wanted: bool, name: &str, length: usize) -> Result<Vec<f32>> {
        if wanted { self.vector(name, length) } else { Ok(Vec::new()) }
    }

    /// Refuses the first tensor that has not been asked for.
    pub fn finish(&self) -> Result<()> {
        match self.gguf.tensors().keys().find(|&name| !self.used.contains_key(name)) {
            Some(name) => refuse!("the tensor `{name}`"),
            None => Ok(()),
        }
    }
}
