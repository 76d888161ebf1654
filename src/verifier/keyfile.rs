//! The versions of the key file. Version 1 has only a plain `llama`. Version 2 adds what other models need, and is smaller.

use crate::error::require;
use crate::math::field::P;
use crate::model::lists::at_most;
use crate::model::{Description, MAX_MATRICES, features::Features};
use crate::replay::Profile;
use crate::wire::envelope::Kind;
use crate::{Error, Result};
use borsh::BorshDeserialize;
use zeroize::Zeroizing;

/// The most bytes that a description may unpack to.
const MAX_DESCRIPTION: usize = 512 << 20;
const ELEMENT_BITS: u32 = 61;

/// What a key file holds.
pub struct Stored {
    pub description: Description,
    pub seed: Zeroizing<[u8; 32]>,
    /// The profile with the most kernels that it has folds for.
    pub widest: Profile,
    /// The folds of all stacks, end to end.
    pub folds: Zeroizing<Vec<u64>>,
}

#[derive(BorshDeserialize)]
struct Version1 {
    description: Description,
    seed: [u8; 32],
    #[borsh(deserialize_with = "at_most::<MAX_MATRICES, _>")]
    folds: Vec<Vec<u64>>,
}

/// Field elements as a string of bits, lowest first.
fn pack(elements: &[u64]) -> Zeroizing<Vec<u8>> {
    let mut bytes = Zeroizing::new(vec![0; (elements.len() * ELEMENT_BITS as usize).div_ceil(8)]);
    for (eight, bytes) in elements.chunks(8).zip(bytes.chunks_mut(ELEMENT_BITS as usize)) {
        let (mut elements, mut pending, mut held) = (eight.iter(), 0_u128, 0);
        for byte in bytes {
            if held < 8 {
                (pending, held) = (pending | u128::from(*elements.next().unwrap_or(&0)) << held, held + ELEMENT_BITS);
            }
            (*byte, pending, held) = (pending as u8, pending >> 8, held - 8);
        }
    }
    bytes
}

fn unpack(bytes: &[u8]) -> Zeroizing<Vec<u64>> {
    let element = |index: usize| {
        let (bit, mut window) = (index * ELEMENT_BITS as usize, [0; 16]);
        window.iter_mut().zip(&bytes[bit / 8..]).for_each(|(own, &byte)| *own = byte);
        (u128::from_le_bytes(window) >> (bit % 8)) as u64 & P
    };
    Zeroizing::new((0..8 * bytes.len() / ELEMENT_BITS as usize).map(element).collect())
}

/// A file in the latest version.
pub fn encode(model: &Description, seed: &[u8; 32], widest: Profile, folds: &[u64]) -> Zeroizing<Vec<u8>> {
    let public = borsh::to_vec(&(model, model.shape.experts, &model.features)).expect("a description has no NaN");
    let deflated = miniz_oxide::deflate::compress_to_vec(&public, 6);
    Kind::Key.encode_latest_file(&(deflated, seed, widest == Profile::GgmlCuda, &*pack(folds))).into()
}

fn from_version_1(content: &[u8]) -> Result<Stored> {
    let Version1 { mut description, seed, folds } = Kind::Key.decode(content)?;
    description.shape.validate()?;
    description.features = Features::plain(&description.shape);
    let folds = Zeroizing::new(folds).concat().into();
    Ok(Stored { description, seed: seed.into(), widest: Profile::GgmlCuda, folds })
}

fn from_version_2(content: &[u8]) -> Result<Stored> {
    let ((deflated, seed, serves_cuda, length), packed): ((Vec<u8>, [u8; 32], bool, u32), _) =
        Kind::Key.decode_start(content)?;
    require!(packed.len() == length as usize, "the verifier key is malformed: its folds have the wrong size");
    let malformed = |cause: String| Error::Invalid(format!("the verifier key is malformed: {cause}"));
    let public = miniz_oxide::inflate::decompress_to_vec_with_limit(&deflated, MAX_DESCRIPTION)
        .map_err(|error| malformed(error.to_string()))?;
    let mut description: Description;
    let (experts, features);
    (description, experts, features) = borsh::from_slice(&public).map_err(|error| malformed(error.to_string()))?;
    (description.shape.experts, description.features) = (experts, features);
    let widest = if serves_cuda { Profile::GgmlCuda } else { Profile::GgmlCpu };
    Ok(Stored { description, seed: seed.into(), widest, folds: unpack(packed) })
}

/// Reads a file of any version.
pub fn decode(bytes: &[u8]) -> Result<Stored> {
    let content = Kind::Key.check_file(bytes)?;
    let stored = if Kind::version_of(content) == Some(1) { from_version_1(content) } else { from_version_2(content) }?;
    stored.description.validate()?;
    Ok(stored)
}
