//! A model with its weights: checks the tensors, and measures them once.

use super::gguf::{Gguf, Value};
use super::quant::{WeightType, type_name};
use super::{Description, Matrix, MatrixInfo, Role, RowNorms, Shape, Vocabulary, WeightMatrix, identity, llama};
use crate::error::{refuse, require};
use crate::hash::{Digest, MerkleTree};
use crate::math::grid::GridInput;
use crate::{Error, Progress, Result};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// A GGUF model, mapped and measured.
pub struct Model {
    gguf: Gguf,
    description: Arc<Description>,
    embedding_tree: MerkleTree,
    matrix_names: Vec<String>,
    pool: rayon::ThreadPool,
}

/// Hands out each tensor as the type and shape that the architecture expects, and remembers which.
struct Tensors<'a> {
    gguf: &'a Gguf,
    used: BTreeMap<String, &'a [u8]>,
}

impl<'a> Tensors<'a> {
    fn ggml_type(&self, name: &str, dimensions: &[usize]) -> Result<u32> {
        let tensor = self.gguf.tensors().get(name);
        let tensor = tensor.ok_or_else(|| Error::Invalid(format!("the model lacks the tensor `{name}`")))?;
        let fits = tensor.dimensions.iter().copied().eq(dimensions.iter().map(|&size| size as u64));
        require!(
            fits,
            "tensor `{name}` has the shape {:?}, but the metadata implies {dimensions:?}",
            tensor.dimensions
        );
        Ok(tensor.ggml_type)
    }

    fn take(&mut self, name: &str, size: usize) -> Result<&'a [u8]> {
        let bytes = self.gguf.data(&self.gguf.tensors()[name], size);
        let bytes = bytes.ok_or_else(|| {
            Error::Invalid(format!("the model ends inside tensor `{name}`; is the download complete?"))
        })?;
        self.used.insert(name.into(), bytes);
        Ok(bytes)
    }

    fn matrix(&mut self, name: &str, (rows, columns): (usize, usize)) -> Result<WeightMatrix<'a>> {
        let ggml_type = self.ggml_type(name, &[columns, rows])?;
        let Some(kind) = WeightType::from_ggml(ggml_type) else {
            refuse!("weights of type {} (tensor `{name}`)", type_name(ggml_type));
        };
        require!(columns.is_multiple_of(kind.block().0), "the rows of `{name}` are not whole {kind:?} blocks");
        Ok(WeightMatrix { kind, columns, bytes: self.take(name, rows * kind.row_bytes(columns))? })
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        match self.ggml_type(name, &[length])? {
            0 => Ok(self.take(name, 4 * length)?.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect()),
            other => refuse!("a vector of type {} (tensor `{name}`)", type_name(other)),
        }
    }
}

fn pool(threads: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("commitllm-{i}"));
    builder.build().map_err(|error| Error::Failed(format!("cannot start threads: {error}")))
}

fn refuse_unknown_tensors(gguf: &Gguf, shape: &Shape, matrix_names: &[String]) -> Result<()> {
    let others = llama::norm_names(shape).chain([llama::EMBEDDING.into(), llama::ROPE_FACTORS.into()]);
    let known: std::collections::HashSet<_> = others.chain(matrix_names.iter().cloned()).collect();
    match gguf.tensors().keys().find(|&name| !known.contains(name)) {
        Some(name) => refuse!("the tensor `{name}`"),
        None => Ok(()),
    }
}

fn measure(name: &str, matrix: WeightMatrix) -> Result<MatrixInfo> {
    let norms = matrix.row_norms();
    if let Some(row) = norms.iter().position(|&norm| norm >= RowNorms::LIMIT) {
        refuse!("weights that are not finite or have a norm of {} or more (row {row} of `{name}`)", RowNorms::LIMIT);
    }
    Ok(MatrixInfo { kind: matrix.kind, norms: RowNorms::new(&norms) })
}

impl Model {
    /// Reads a model and computes its identity, in one pass over the weights on all cores. Progress is in bytes.
    pub fn open(path: &Path, progress: Progress) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        llama::check_architecture(&gguf)?;
        let vocabulary = Vocabulary::read(&gguf)?;
        let shape = llama::shape(&gguf, vocabulary.kinds.len())?;
        let matrix_names: Vec<_> = shape.matrices().map(|matrix| llama::matrix_name(&gguf, matrix)).collect();
        refuse_unknown_tensors(&gguf, &shape, &matrix_names)?;

        let mut tensors = Tensors { gguf: &gguf, used: BTreeMap::new() };
        let embedding = tensors.matrix(llama::EMBEDDING, shape.size_of(Role::Head))?;
        let norms = llama::norm_names(&shape).map(|name| tensors.vector(&name, shape.width)).collect::<Result<_>>()?;
        let rope_factors = match gguf.tensors().contains_key(llama::ROPE_FACTORS) {
            true => tensors.vector(llama::ROPE_FACTORS, shape.head_size / 2)?,
            false => vec![1.0; shape.head_size / 2],
        };
        let mut matrices = BTreeMap::new();
        for (matrix, name) in shape.matrices().zip(&matrix_names) {
            matrices.insert(name, tensors.matrix(name, shape.size_of(matrix.role))?);
        }

        // Otherwise a small file could take any time to read.
        let (mut done, total) = (0, tensors.used.values().map(|bytes| bytes.len() as u64).sum());
        require!(total <= gguf.size(), "the model's tensors overlap");

        let pool = pool(0)?;
        let embedding_tree = pool.install(|| identity::data_tree(embedding.bytes, embedding.row_bytes()));
        let (mut leaves, mut infos) = (Vec::new(), BTreeMap::new());
        for (name, bytes) in &tensors.used {
            let root = match name.as_str() {
                llama::EMBEDDING => embedding_tree.root(),
                _ => pool.install(|| identity::data_tree(bytes, identity::LEAF_BYTES).root()),
            };
            leaves.push(identity::tensor_leaf(name, &gguf.tensors()[name], root));
            if let Some(&matrix) = matrices.get(name) {
                infos.insert(name, pool.install(|| measure(name, matrix))?);
            }
            done += bytes.len() as u64;
            progress(done, total);
        }

        let description = Description {
            identity: identity::identity(&gguf, leaves.into_iter()),
            name: gguf.optional("general.name", Value::text)?.unwrap_or_default().into(),
            shape,
            vocabulary,
            defaults: llama::sampling_defaults(&gguf)?,
            embedding_type: embedding.kind,
            embedding_root: embedding_tree.root(),
            rope_factors,
            norms,
            matrices: matrix_names.iter().filter_map(|name| infos.remove(name)).collect(),
        };
        description.validate()?;
        Ok(Self { gguf, description: Arc::new(description), embedding_tree, matrix_names, pool })
    }

    /// Bounds the threads of all later work.
    pub fn limit_threads(&mut self, threads: usize) -> Result<()> {
        self.pool = pool(threads)?;
        Ok(())
    }

    /// Runs work on this model's own threads.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.pool.install(work)
    }

    /// Everything but the matrices.
    pub fn description(&self) -> &Arc<Description> {
        &self.description
    }

    /// The matrix that a tensor holds, if any.
    pub fn find_matrix(&self, tensor: &str) -> Option<Matrix> {
        self.description
            .shape
            .matrices()
            .zip(&self.matrix_names)
            .find_map(|(matrix, name)| (name == tensor).then_some(matrix))
    }

    fn tensor(&self, name: &str, kind: WeightType, role: Role) -> WeightMatrix<'_> {
        let (rows, columns) = self.description.shape.size_of(role);
        let bytes = self.gguf.data(&self.gguf.tensors()[name], rows * kind.row_bytes(columns));
        WeightMatrix { kind, columns, bytes: bytes.expect("checked when the model was opened") }
    }

    /// The weights of a matrix.
    pub fn weights(&self, matrix: Matrix) -> WeightMatrix<'_> {
        self.tensor(&self.matrix_names[matrix.index()], self.description.matrices[matrix.index()].kind, matrix.role)
    }

    /// The exact products of several matrices with one input, end to end.
    pub fn multiply(&self, matrices: &[Matrix], input: &GridInput, products: &mut [i64]) {
        self.install(|| {
            let mut rest = products;
            for &matrix in matrices {
                let own;
                (own, rest) = rest.split_at_mut(self.description.shape.size_of(matrix.role).0);
                self.weights(matrix).multiply(input, own);
            }
        });
    }

    /// A token's embedding as stored, and its Merkle path.
    pub fn embedding(&self, token: usize) -> (&[u8], Vec<Digest>) {
        let table = self.tensor(llama::EMBEDDING, self.description.embedding_type, Role::Head);
        (table.row(token), self.embedding_tree.path(token))
    }
}
