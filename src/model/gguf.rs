//! A bounded reader for GGUF files, whole or split.

use crate::error::{kind_of_file, refuse, require};
use crate::{Error, Result};
use memmap2::{Mmap, MmapMut, UncheckedAdvice};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use zerocopy::IntoBytes;

/// For the headers of all parts together.
const MAX_HEADER: usize = 64 << 20;
const MAX_TEXT: usize = 1 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_ARRAY: u64 = 1 << 22;
const MAX_FILES: u64 = 4096;

const UINT32: u32 = 4;
const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The files of one model, mapped.
pub struct Gguf {
    files: Vec<Mmap>,
    /// Where each value of the first file lies, from its type tag on.
    metadata: BTreeMap<String, Range<usize>>,
    tensors: BTreeMap<String, Tensor>,
    header_bytes: usize,
    /// If set, the first file is only in memory.
    is_checkpoint: bool,
}

/// An entry of the tensor table.
pub struct Tensor {
    /// ggml's number for the element type.
    pub ggml_type: u32,
    /// Fastest first, without trailing ones.
    pub dimensions: Vec<u64>,
    file: usize,
    offset: u64,
}

impl Tensor {
    /// One of a checkpoint's, at an offset from the start of its file.
    pub(super) fn new(ggml_type: u32, dimensions: Vec<u64>, offset: u64) -> Self {
        Self { ggml_type, dimensions, file: 0, offset }
    }
}

/// A metadata value that stands for a checkpoint's setting.
pub(super) enum Entry {
    Count(u32),
    Float(f32),
    Flag(bool),
    Text(String),
    Counts(Vec<u32>),
    Texts(Vec<String>),
}

fn stored(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Entry {
    fn stored(&self) -> Vec<u8> {
        let list = |tag: u32, items: Vec<Vec<u8>>| {
            (ARRAY, [&tag.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat())
        };
        let (tag, bytes) = match self {
            Self::Count(count) => (UINT32, count.to_le_bytes().into()),
            Self::Float(number) => (FLOAT32, number.to_le_bytes().into()),
            Self::Flag(flag) => (BOOL, vec![u8::from(*flag)]),
            Self::Text(text) => (STRING, stored(text)),
            Self::Counts(counts) => list(UINT32, counts.iter().map(|count| count.to_le_bytes().into()).collect()),
            Self::Texts(texts) => list(STRING, texts.iter().map(|text| stored(text)).collect()),
        };
        [&tag.to_le_bytes()[..], &bytes].concat()
    }
}

/// Maps a file of a model.
pub(super) fn map(path: &Path) -> Result<Mmap> {
    let kind = path.metadata().map_err(Error::io(path))?;
    require!(!kind.is_dir(), "{} is a folder; name the GGUF file", path.display());
    require!(kind.is_file(), "{} is a pipe or a device; name the GGUF file", path.display());
    let file = std::fs::File::open(path).map_err(Error::io(path))?;
    // SAFETY: as for the engine itself, a model file must not change while it is in use.
    unsafe { Mmap::map(&file) }.map_err(Error::io(path))
}

/// A metadata value.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    key: &'a str,
    tag: u32,
    bytes: &'a [u8],
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        require!(count <= (MAX_HEADER - self.at) as u64, "the header has more than {MAX_HEADER} bytes");
        let taken = self.bytes[self.at..].get(..count as usize);
        self.at += count as usize;
        taken.ok_or_else(|| Error::Invalid("the file ends inside its header; is the download complete?".into()))
    }

    fn number(&mut self, size: u64) -> Result<u64> {
        Ok(self.take(size)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.number(8)?;
        self.take(length)
    }

    fn name(&mut self) -> Result<String> {
        let name = self.string()?;
        let name = str::from_utf8(name).ok().filter(|name| name.len() <= 1024 && !name.contains(char::is_control));
        name.map(String::from).ok_or_else(|| Error::Invalid("the header holds a damaged name".into()))
    }

    /// Takes one value whose type tag is known.
    fn value(&mut self, tag: u32) -> Result<&'a [u8]> {
        let start = self.at;
        let (tag, count) = if tag == ARRAY { (self.number(4)? as u32, self.number(8)?) } else { (tag, 1) };
        require!(count <= MAX_ARRAY, "the header holds an array of {count} values; the limit is {MAX_ARRAY}");
        match tag {
            0 | 1 | BOOL => self.take(count).map(drop)?,
            2 | 3 => self.take(2 * count).map(drop)?,
            UINT32 | 5 | FLOAT32 => self.take(4 * count).map(drop)?,
            10..=12 => self.take(8 * count).map(drop)?,
            STRING => (0..count).try_for_each(|_| self.string().map(drop))?,
            ARRAY => return Err(Error::Invalid("the header holds an array of arrays".into())),
            _ => return Err(Error::Invalid(format!("the header holds a value of unknown type {tag}"))),
        }
        Ok(&self.bytes[start..self.at])
    }
}

impl<'a> Value<'a> {
    fn mismatch(self, expected: &str) -> Error {
        Error::Invalid(format!("metadata `{}` is not {expected}", self.key))
    }

    /// Any integer type.
    pub fn integer(self) -> Result<i64> {
        let signed = match self.tag {
            0 | 2 | 4 | 10 => false,
            1 | 3 | 5 | 11 => true,
            _ => return Err(self.mismatch("an integer")),
        };
        let unused = if signed { 64 - 8 * self.bytes.len() } else { 0 };
        Ok((Cursor::new(self.bytes).number(self.bytes.len() as u64)? as i64) << unused >> unused)
    }

    /// An integer that fits a `u32`.
    pub fn count(self) -> Result<u32> {
        self.integer()?.try_into().map_err(|_| self.mismatch("a count"))
    }

    /// A 32-bit float, or an integer.
    pub fn float(self) -> Result<f32> {
        match self.tag {
            FLOAT32 => Some(f32::from_bits(Cursor::new(self.bytes).number(4)? as u32))
                .filter(|value| !value.is_nan())
                .ok_or_else(|| self.mismatch("a number")),
            _ => self.integer().map(|value| value as f32).map_err(|_| self.mismatch("a number")),
        }
    }

    /// A boolean.
    pub fn flag(self) -> Result<bool> {
        if self.tag == BOOL { Ok(self.bytes[0] != 0) } else { Err(self.mismatch("a boolean")) }
    }

    /// A UTF-8 string.
    pub fn text(self) -> Result<&'a str> {
        let text = (self.tag == STRING).then(|| str::from_utf8(&self.bytes[8..]).ok()).flatten();
        let text = text.ok_or_else(|| self.mismatch("UTF-8 text"))?;
        require!(text.len() <= MAX_TEXT, "metadata `{}` has {} bytes; the limit is {MAX_TEXT}", self.key, text.len());
        Ok(text)
    }

    /// An array, with each element converted.
    pub fn list<T>(self, convert: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        if self.tag != ARRAY {
            return Err(self.mismatch("an array"));
        }
        let mut cursor = Cursor::new(self.bytes);
        let (tag, count) = (cursor.number(4)? as u32, cursor.number(8)?);
        (0..count).map(|_| convert(Self { tag, bytes: cursor.value(tag)?, ..self })).collect()
    }
}

impl Gguf {
    /// Maps a file, and its siblings if it is one part of a split model.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Self::open_one(path)?;
        let count = given.optional("split.count", Value::count)?.unwrap_or(0);
        if count <= 1 {
            return Ok(given);
        }
        require!(u64::from(count) <= MAX_FILES, "the model has {count} parts; the limit is {MAX_FILES}");

        let suffix = |part: u32| format!("-{:05}-of-{count:05}.gguf", part + 1);
        let own = suffix(given.required("split.no", Value::count)?.min(count));
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&own));
        let stem = name.ok_or_else(|| {
            Error::Invalid(format!("{} is one of {count} parts, so its name must end in {own}", path.display()))
        })?;

        let part = |index: u32| Self::open_one(&path.with_file_name(format!("{stem}{}", suffix(index))));
        let mut whole = part(0)?;
        for index in 1..count {
            let mut next = part(index)?;
            whole.header_bytes += next.header_bytes;
            require!(whole.header_bytes <= MAX_HEADER, "the headers of the parts have more than {MAX_HEADER} bytes");
            whole.attach(next.files.remove(0), next.tensors)?;
        }
        Ok(whole)
    }

    /// Metadata and RoPE factors, if any, to which a checkpoint's files are then attached.
    pub(super) fn for_checkpoint(entries: &[(String, Entry)], rope_factors: &[f32]) -> Result<Self> {
        let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(entries.len() as u64).to_le_bytes()].concat();
        bytes.extend(entries.iter().flat_map(|(key, entry)| [stored(key), entry.stored()].concat()));
        let factors = Tensor::new(0, vec![rope_factors.len() as u64], bytes.len() as u64);
        bytes.extend(rope_factors.as_bytes());

        let filled = MmapMut::map_anon(bytes.len()).and_then(|mut memory| {
            memory.copy_from_slice(&bytes);
            memory.make_read_only()
        });
        let mut gguf = Self::parse(filled.map_err(|error| Error::Failed(format!("out of memory: {error}")))?)?;
        gguf.tensors.extend((!rope_factors.is_empty()).then(|| ("rope_freqs.weight".into(), factors)));
        Ok(Self { is_checkpoint: true, ..gguf })
    }

    /// Adds a further file, and its tensors.
    pub(super) fn attach(&mut self, file: Mmap, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Result<()> {
        for (name, tensor) in tensors {
            require!(!self.tensors.contains_key(&name), "tensor `{name}` is in two parts of the model");
            self.tensors.insert(name, Tensor { file: self.files.len(), ..tensor });
        }
        self.files.push(file);
        require!(self.tensors.len() as u64 <= MAX_ENTRIES, "the parts have more than {MAX_ENTRIES} tensors");
        Ok(())
    }

    fn open_one(path: &Path) -> Result<Self> {
        Self::parse(map(path)?).map_err(|error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("{}: {cause}", path.display())),
            other => other,
        })
    }

    fn parse(map: Mmap) -> Result<Self> {
        let found = || kind_of_file(&map).map_or(String::new(), |kind| format!("; it is {kind}"));
        let hint = if map.get(8..10) == Some(b"{\"") { ". For a W8A8 checkpoint, name its folder" } else { "" };
        require!(map.starts_with(b"GGUF"), "this is not a GGUF file{}{hint}", found());
        let mut cursor = Cursor { bytes: &map, at: 4 };
        match cursor.number(4)? as u32 {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => refuse!("big-endian GGUF"),
            version => refuse!("GGUF version {version}"),
        }
        let (tensor_count, value_count) = (cursor.number(8)?, cursor.number(8)?);
        require!(tensor_count.max(value_count) <= MAX_ENTRIES, "the header has more than {MAX_ENTRIES} entries");

        let mut metadata = BTreeMap::new();
        for _ in 0..value_count {
            let (key, start) = (cursor.name()?, cursor.at);
            let tag = cursor.number(4)? as u32;
            cursor.value(tag)?;
            require!(!metadata.contains_key(&key), "metadata `{key}` appears twice");
            metadata.insert(key, start..cursor.at);
        }

        let mut tensors = BTreeMap::new();
        for _ in 0..tensor_count {
            let (name, rank) = (cursor.name()?, cursor.number(4)?);
            require!(rank <= 4, "tensor `{name}` has {rank} dimensions");
            let mut dimensions = (0..rank).map(|_| cursor.number(8)).collect::<Result<Vec<_>>>()?;
            while dimensions.len() > 1 && dimensions.last() == Some(&1) {
                dimensions.pop();
            }
            let tensor = Tensor { dimensions, ggml_type: cursor.number(4)? as u32, offset: cursor.number(8)?, file: 0 };
            require!(!tensors.contains_key(&name), "tensor `{name}` appears twice");
            tensors.insert(name, tensor);
        }

        let header_bytes = cursor.at;
        let mut gguf = Self { files: vec![map], metadata, tensors, header_bytes, is_checkpoint: false };
        let alignment = gguf.optional("general.alignment", Value::count)?.unwrap_or(32);
        require!(alignment.is_power_of_two(), "the alignment, {alignment}, is not a power of two");
        for tensor in gguf.tensors.values_mut() {
            tensor.offset = tensor.offset.saturating_add((header_bytes as u64).next_multiple_of(alignment.into()));
        }
        Ok(gguf)
    }

    /// Each key in byte order, with its value as stored, type tag first.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.metadata.iter().map(|(key, range)| (key.as_str(), &self.files[0][range.clone()]))
    }

    /// A value, converted, if the file has it.
    pub fn optional<'a, T>(&'a self, key: &str, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<Option<T>> {
        let Some((key, range)) = self.metadata.get_key_value(key) else { return Ok(None) };
        let stored = &self.files[0][range.clone()];
        convert(Value { key, tag: Cursor::new(stored).number(4)? as u32, bytes: &stored[4..] }).map(Some)
    }

    /// A value, converted, that the file must have.
    pub fn required<'a, T>(&'a self, key: &str, convert: impl FnOnce(Value<'a>) -> Result<T>) -> Result<T> {
        self.optional(key, convert)?.ok_or_else(|| Error::Invalid(format!("the model lacks the metadata `{key}`")))
    }

    /// The tensor table, in byte order of the names.
    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }

    /// Whether it stands for a safetensors checkpoint.
    pub fn is_checkpoint(&self) -> bool {
        self.is_checkpoint
    }

    /// Bytes in all its files.
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.len() as u64).sum()
    }

    /// Takes the pages of some of a tensor's data out of this process's resident set. They stay in the system's cache.
    pub fn release(&self, tensor: &Tensor, data: &[u8]) {
        if self.is_checkpoint && tensor.file == 0 {
            return;
        }
        let file = &self.files[tensor.file];
        let offset = data.as_ptr().addr() - file.as_ptr().addr();
        // SAFETY: this is a read-only mapping of a file, so a page that is read again comes back the same.
        _ = unsafe { file.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, data.len()) };
    }

    /// The first `size` bytes of a tensor, unless the file ends before them.
    pub fn data(&self, tensor: &Tensor, size: usize) -> Option<&[u8]> {
        self.files[tensor.file].get(usize::try_from(tensor.offset).ok()?..)?.get(..size)
    }
}
