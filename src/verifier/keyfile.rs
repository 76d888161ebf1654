//! The versions of the key file. Version 1 has only a plain `llama`. Version 2 adds what other models need, and is smaller.

use crate::error::require;
use crate::hash::Digest;
use crate::math::field::P;
use crate::model::lists::at_most;
use crate::model::{Description, MAX_MATRICES, features::Features};
use crate::replay::Profile;
use crate::wire::envelope::Kind;
use crate::{Error, Result, threads};
use borsh::BorshDeserialize;
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use std::io::{BufReader, Read};
use zeroize::Zeroizing;

/// The most bytes that a description may unpack to.
const MAX_DESCRIPTION: u64 = 512 << 20;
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
    let eight = |bytes: &[u8; ELEMENT_BITS as usize]| {
        std::array::from_fn::<_, 8, _>(|index| {
            let bit = index * ELEMENT_BITS as usize;
            let start = (bit / 8).min(bytes.len() - 16);
            (u128::from_le_bytes(bytes[start..].as_chunks().0[0]) >> (bit - 8 * start)) as u64 & P
        })
    };
    let ((whole, rest), mut last) = (bytes.as_chunks(), Zeroizing::new([0; ELEMENT_BITS as usize]));
    last[..rest.len()].copy_from_slice(rest);
    let mut elements = Vec::from_iter(whole.iter().chain([&*last]).map(eight)).into_flattened();
    elements.truncate(8 * bytes.len() / ELEMENT_BITS as usize);
    elements.into()
}

/// A file in the latest version.
pub fn encode(model: &Description, seed: &[u8; 32], widest: Profile, folds: &[u64]) -> Zeroizing<Vec<u8>> {
    let public = borsh::to_vec(&(model, model.shape.experts, &model.features)).expect("a description has no NaN");
    let mut deflated = Vec::new();
    DeflateEncoder::new(&public[..], Compression::default()).read_to_end(&mut deflated).expect("both are in memory");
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
    let malformed = |cause: String| Error::Invalid(format!("the verifier key is malformed: {cause}"));
    let (length, rest) = Kind::Key.decode_start::<u32>(content)?;
    let (deflated, mut packed) =
        rest.split_at_checked(length as usize).ok_or_else(|| malformed("it ends too soon".into()))?;
    let (seed, serves_cuda, length) =
        <([u8; 32], bool, u32)>::deserialize(&mut packed).map_err(|error| malformed(error.to_string()))?;
    require!(packed.len() == length as usize, "the verifier key is malformed: its folds have the wrong size");
    let mut inflated = BufReader::with_capacity(1 << 18, DeflateDecoder::new(deflated).take(MAX_DESCRIPTION));
    let (public, folds) = threads::both(|| borsh::from_reader(&mut inflated), || unpack(packed));
    let mut description: Description;
    let (experts, features);
    (description, experts, features) = public.map_err(|error| malformed(error.to_string()))?;
    (description.shape.experts, description.features) = (experts, features);
    let widest = if serves_cuda { Profile::GgmlCuda } else { Profile::GgmlCpu };
    Ok(Stored { description, seed: seed.into(), widest, folds })
}

/// Reads a file of any version.
pub fn decode(bytes: &[u8]) -> Result<Stored> {
    let content = &bytes[..bytes.len().saturating_sub(size_of::<Digest>())];
    let read = if Kind::version_of(content) == Some(1) { from_version_1 } else { from_version_2 };
    let (stored, checked) = threads::both(|| read(content), || Kind::Key.check_file(bytes));
    let stored = checked.and(stored)?;
    stored.description.validate()?;
    Ok(stored)
}
