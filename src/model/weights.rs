//! A model with its weights: checks the tensors, and measures them once.

use super::architecture::{self, Architecture, EMBEDDING};
use super::gguf::{Gguf, Value};
use super::tensors::{Place, Tensors};
use super::{Description, Matrix, MatrixInfo, RowNorms, Vocabulary, WeightMatrix, checkpoint, identity};
use crate::error::{refuse, require};
use crate::hash::{Digest, MerkleTree};
use crate::math::grid::GridInput;
use crate::{Error, Progress, Result};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// A GGUF file or the folder of a W8A8 checkpoint, mapped and measured.
pub struct Model {
    gguf: Gguf,
    description: Arc<Description>,
    embedding_tree: MerkleTree,
    embedding: Place,
    /// In the order of [`super::Shape::matrices`].
    matrices: Vec<Place>,
    pool: rayon::ThreadPool,
}

fn pool(threads: usize) -> Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("commitllm-{i}"));
    builder.build().map_err(|error| Error::Failed(format!("cannot start threads: {error}")))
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
        Self::read(path, true, progress)
    }

    /// As [`Self::open`], but each tensor stays resident only while it is read: for making keys.
    pub fn stream(path: &Path, progress: Progress) -> Result<Self> {
        Self::read(path, false, progress)
    }

    fn read(path: &Path, stays_resident: bool, progress: Progress) -> Result<Self> {
        let gguf = if checkpoint::is_in(path) { checkpoint::open(path) } else { Gguf::open(path) }?;
        let family = architecture::family(&gguf)?;
        let (vocabulary, mut tensors) = (Vocabulary::read(&gguf)?, Tensors::new(&gguf));
        let Architecture { shape, mut features, rope_factors, norms, embedding, matrices } =
            Architecture::read(&gguf, &family, vocabulary.kinds.len(), &mut tensors)?;

        // Otherwise a small file could take any time to read.
        let (mut done, total) = (0, tensors.used.values().map(|bytes| bytes.len() as u64).sum());
        require!(total <= gguf.size(), "the model's tensors overlap");

        let mut held = BTreeMap::<_, Vec<_>>::new();
        for (index, (matrix, place)) in shape.matrices().zip(&matrices).enumerate() {
            held.entry(&place.tensor).or_default().push((index, place.weights(&gguf, shape.size_of(matrix.role).1)));
        }
        let (pool, table) = (pool(0)?, embedding.weights(&gguf, shape.width));
        let embedding_tree = pool.install(|| identity::data_tree(table.bytes, table.row_bytes()));
        let release = |name: &str, bytes| {
            if !stays_resident {
                gguf.release(&gguf.tensors()[name], bytes);
            }
        };
        release(EMBEDDING, table.bytes);
        let (mut leaves, mut infos) = (Vec::new(), BTreeMap::new());
        for (name, bytes) in &tensors.used {
            let root = match name.as_str() {
                EMBEDDING => embedding_tree.root(),
                _ => pool.install(|| identity::data_tree(bytes, identity::LEAF_BYTES).root()),
            };
            leaves.push(identity::tensor_leaf(name, &gguf.tensors()[name], root));
            for &(index, weights) in held.get(name).into_iter().flatten() {
                infos.insert(index, pool.install(|| measure(name, weights))?);
                features.projections[index].grid_error = pool.install(|| weights.grid_error());
            }
            release(name, bytes);
            done += bytes.len() as u64;
            progress(done, total);
        }

        let description = Description {
            identity: identity::identity(&gguf, leaves.into_iter()),
            name: gguf.optional("general.name", Value::text)?.unwrap_or_default().into(),
            shape,
            vocabulary,
            defaults: architecture::sampling_defaults(&gguf)?,
            embedding_type: embedding.kind,
            embedding_root: embedding_tree.root(),
            rope_factors,
            norms,
            matrices: infos.into_values().collect(),
            features,
        };
        description.validate()?;
        Ok(Self { gguf, description: Arc::new(description), embedding_tree, embedding, matrices, pool })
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

    /// The first matrix that a tensor holds, if any.
    pub fn find_matrix(&self, tensor: &str) -> Option<Matrix> {
        let mut placed = self.description.shape.matrices().zip(&self.matrices);
        placed.find_map(|(matrix, place)| (place.tensor == tensor).then_some(matrix))
    }

    /// The weights of a matrix.
    pub fn weights(&self, matrix: Matrix) -> WeightMatrix<'_> {
        let shape = &self.description.shape;
        let (rows, columns) = shape.size_of(matrix.role);
        let all = self.matrices[shape.index_of(matrix)].weights(&self.gguf, columns);
        WeightMatrix { bytes: &all.bytes[matrix.expert * rows * all.row_bytes()..][..rows * all.row_bytes()], ..all }
    }

    /// Lets a pass over all the weights move on from a matrix without keeping it resident.
    pub fn release(&self, matrix: Matrix) {
        let place = &self.matrices[self.description.shape.index_of(matrix)];
        self.gguf.release(&self.gguf.tensors()[&place.tensor], self.weights(matrix).bytes);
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
        let table = self.embedding.weights(&self.gguf, self.description.shape.width);
        (table.row(token), self.embedding_tree.path(token))
    }
}
