//! `ggml-decode TYPE FILE` prints, as `f32`, the weights that ggml finds in a file of blocks. TYPE is ggml's number.

use std::io::Write;

#[allow(non_camel_case_types, non_upper_case_globals, dead_code)]
mod ggml {
    include!(concat!(env!("OUT_DIR"), "/ggml.rs"));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, kind, path] = Vec::from_iter(std::env::args()).try_into().map_err(|_| "usage: ggml-decode TYPE FILE")?;
    let (kind, blocks) = (kind.parse()?, std::fs::read(path)?);
    if kind == ggml::ggml_type_GGML_TYPE_F32 {
        return Ok(std::io::stdout().write_all(&blocks)?);
    }
    // SAFETY: ggml aborts on a type that it lacks, and otherwise points into its own table.
    let traits = unsafe { &*ggml::ggml_get_type_traits(kind) };
    let mut weights = vec![0_f32; blocks.len() / traits.type_size * traits.blck_size as usize];
    // SAFETY: both buffers hold that many weights.
    unsafe { traits.to_float.ok_or("no decoder")?(blocks.as_ptr().cast(), weights.as_mut_ptr(), weights.len() as i64) };
    Ok(std::io::stdout().write_all(&Vec::from_iter(weights.into_iter().flat_map(f32::to_le_bytes)))?)
}
