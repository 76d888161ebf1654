//! `cl_provider`: one model's traces and receipts.

use crate::ffi::{self, cl_bytes, cl_status};
use protocol::Error;
use protocol::provider::{Config, Provider};
use protocol::replay::Rounding;
use std::ffi::c_char;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

/// No row that a hook takes has more elements than this.
pub const CL_MAX_WIDTH: usize = 65536;
const _: () = assert!(CL_MAX_WIDTH == protocol::model::MAX_WIDTH);

/// The query projection.
pub const CL_MATRIX_Q: u32 = 1;
/// The key projection.
pub const CL_MATRIX_K: u32 = 2;
/// The value projection.
pub const CL_MATRIX_V: u32 = 3;
/// The attention output projection.
pub const CL_MATRIX_OUT: u32 = 4;
/// The FFN's gate projection.
pub const CL_MATRIX_GATE: u32 = 5;
/// The FFN's up projection.
pub const CL_MATRIX_UP: u32 = 6;
/// The FFN's down projection.
pub const CL_MATRIX_DOWN: u32 = 7;
/// The LM head. Its layer is the number of layers.
pub const CL_MATRIX_HEAD: u32 = 8;
/// The router of a mixture of experts.
pub const CL_MATRIX_ROUTER: u32 = 9;

/// In the order of `Role::ALL`.
pub(crate) const MATRICES: [u32; 9] = [
    CL_MATRIX_Q,
    CL_MATRIX_K,
    CL_MATRIX_V,
    CL_MATRIX_OUT,
    CL_MATRIX_GATE,
    CL_MATRIX_UP,
    CL_MATRIX_DOWN,
    CL_MATRIX_HEAD,
    CL_MATRIX_ROUTER,
];

/// Floats.
pub const CL_INPUT_F32: u32 = 1;
/// Blocks of 34 bytes: an f16 scale and 32 int8 codes.
pub const CL_INPUT_Q8_0: u32 = 2;
/// Blocks of 292 bytes: an f32 scale, 256 int8 codes, and 32 bytes that are ignored.
pub const CL_INPUT_Q8_K: u32 = 3;
/// Blocks of 36 bytes: an f16 scale, the f16 of the block's sum, and 32 int8 codes.
pub const CL_INPUT_Q8_1: u32 = 4;
/// The bits of bfloat16 values.
pub const CL_INPUT_BF16: u32 = 5;
/// For each row an f32 scale, then its int8 codes.
pub const CL_INPUT_I8: u32 = 6;

/// One model's traces and receipts.
pub struct cl_provider(pub(crate) Arc<Provider>);

/// How a provider is set up.
#[repr(C)]
pub struct cl_provider_config {
    /// sizeof(cl_provider_config).
    pub size: usize,
    /// The GGUF file that the engine runs, or any part of it. Required.
    pub model_path: *const c_char,
    /// What responses call the model. Default: the file's name.
    pub model_name: *const c_char,
    /// The operator's own chat template, as Jinja source. Clients have to pin it. Default: the model's.
    pub chat_template: *const c_char,
    /// The numerics profile: "ggml-cpu" or "ggml-cuda". Default: the first.
    pub profile: *const c_char,
    /// Holds the ring and the signing key, and is created if need be. Required.
    pub directory: *const c_char,
    /// The size of the ring. Default: 4 GiB.
    pub ring_bytes: u64,
    /// How long a receipt can be opened: at least 30. Default: 120.
    pub window_seconds: u32,
    /// Positions of a response that deep audits may open. Default: 1024.
    pub deep_positions: u32,
    /// The most tokens that the engine fits in one sequence. Default: the model's context length.
    pub context: u32,
    /// Threads that compute openings. Default: a quarter of the cores.
    pub threads: u32,
    /// Sets this ring apart from those of other providers, with which it shares the directory and its key. Default:
    /// the directory has one ring.
    pub ring_name: *const c_char,
    /// The type of the KV cache: "f16", "f32", "bf16", "q8_0" or "q4_0", or K's and V's as in "q8_0/q4_0". Default: "f16".
    pub kv_type: *const c_char,
    /// Not 0: keep only the low bits of the attention outputs' codes, where the profile, the cache and the context allow
    /// it. A token then takes about a fifth less, and an engine that computes something else gets no opening at all.
    pub compact: u64,
}

/// What the hooks want of one matmul.
#[repr(C)]
pub struct cl_matmul {
    /// Its layer.
    pub layer: u32,
    /// A CL_MATRIX_ constant.
    pub matrix: u32,
    /// The first matrix that reads the same input with the same weight type. Only its hook is needed.
    pub first: u32,
    /// A CL_INPUT_ constant: the form in which cl_trace_matmul takes its input.
    pub input: u32,
    /// Bytes in one row's record, as cl_trace_records takes it.
    pub record_size: u32,
    /// Whether cl_trace_residual wants the residual from which this matmul's input is normed.
    pub wants_residual: bool,
}

/// Reads the model, in one pass on all cores, and takes the directory. What cannot be verified is refused by name.
/// Receipts that an earlier provider gave there stay open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_provider_new(
    config: *const cl_provider_config,
    provider: *mut *mut cl_provider,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(provider, || {
            let given = ffi::sized(
                config,
                &[offset_of!(cl_provider_config, ring_name), offset_of!(cl_provider_config, compact)],
                "config",
            )?;
            let defaults = Config::new(
                ffi::path(given.model_path, "model_path")?.into(),
                ffi::path(given.directory, "directory")?.into(),
            );
            let set = |value: u32| (value != 0).then_some(value);
            let config = Config {
                compact: given.compact != 0,
                model_name: ffi::optional_text(given.model_name, "model_name")?
                    .map_or(defaults.model_name, String::from),
                chat_template: ffi::optional_text(given.chat_template, "chat_template")?.map(String::from),
                profile: ffi::optional_text(given.profile, "profile")?.map_or(Ok(defaults.profile), str::parse)?,
                cache: ffi::optional_text(given.kv_type, "kv_type")?.map_or(Ok(defaults.cache), str::parse)?,
                ring_bytes: if given.ring_bytes == 0 { defaults.ring_bytes } else { given.ring_bytes },
                window: set(given.window_seconds)
                    .map_or(defaults.window, |seconds| Duration::from_secs(seconds.into())),
                deep_positions: set(given.deep_positions).unwrap_or(defaults.deep_positions),
                context: set(given.context).unwrap_or(defaults.context),
                threads: set(given.threads).map_or(defaults.threads, |threads| threads as usize),
                ring_name: ffi::optional_text(given.ring_name, "ring_name")?.map(String::from),
                ..defaults
            };
            Ok(ffi::handle(cl_provider(Provider::new(config)?)))
        })
    }
}

/// Frees a provider. Its requests, batches and openings stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_provider_free(provider: *mut cl_provider) {
    // SAFETY: the caller's contract.
    unsafe { ffi::free(provider) }
}

/// One line for the log: model identity, profile, public key, and what the ring holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_provider_describe(provider: *const cl_provider, text: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(text, || Ok(cl_bytes::new(ffi::shared(provider, "provider")?.0.summary()))) }
}

/// Its metrics, those of its desk included, in Prometheus' text format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_provider_metrics(provider: *const cl_provider, text: *mut cl_bytes) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(text, || Ok(cl_bytes::new(ffi::shared(provider, "provider")?.0.metrics()))) }
}

/// The value of `Retry-After` for a request that got CL_ERROR_BUSY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_provider_retry_after(provider: *const cl_provider, seconds: *mut u32) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe { ffi::guard_into(seconds, || Ok(ffi::shared(provider, "provider")?.0.retry_after())) }
}

/// Looks up a weight tensor by its name in the model file. Any other name gives CL_ERROR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cl_find_matmul(
    provider: *const cl_provider,
    tensor: *const c_char,
    matmul: *mut cl_matmul,
) -> cl_status {
    // SAFETY: the caller's contract.
    unsafe {
        ffi::guard_into(matmul, || {
            let (provider, tensor) = (&ffi::shared(provider, "provider")?.0, ffi::text(tensor, "tensor")?);
            let matrix = provider
                .model()
                .find_matrix(tensor)
                .ok_or_else(|| Error::NotFound(format!("no matrix is named {tensor:?}")))?;
            let layout = provider.layout();
            let stack = layout.stack_of(matrix).expect("every matrix is in a stack");
            Ok(cl_matmul {
                layer: matrix.layer as u32,
                matrix: MATRICES[matrix.role as usize],
                first: MATRICES[stack.matrices[0].role as usize],
                input: match stack.format.roundings[0] {
                    Rounding::Float => CL_INPUT_F32,
                    Rounding::Q8K => CL_INPUT_Q8_K,
                    Rounding::Summed => CL_INPUT_Q8_1,
                    Rounding::Brain => CL_INPUT_BF16,
                    Rounding::Row => CL_INPUT_I8,
                    _ => CL_INPUT_Q8_0,
                },
                record_size: stack.record.len() as u32,
                wants_residual: layout.stacks_of(matrix.layer)[0].matrices[0] == matrix
                    && layout.checkpoint_before(matrix.layer).is_some(),
            })
        })
    }
}
