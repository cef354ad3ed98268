//! NumPy's `.npy`: a Python dictionary that describes one array, then its elements.

use std::io::Write;

use bytes::Bytes;
use npyz::{Endianness, TypeChar, TypeStr, WriterBuilder};
use py_literal::Value;

use super::snapshot::Snapshot;
use super::source::Source;
use super::{cut_off, damaged, elements};
use crate::tensor::shape::{self, Dims};
use crate::{Array, DType, Error, Result};

const FORMAT: &str = ".npy file";

/// The longest dictionary that is parsed. NumPy has the same limit.
const MAX_DICTIONARY: usize = 10_000;

/// How much of a file's start always holds a header that can be read.
pub(super) const MAX_HEADER: usize = 12 + MAX_DICTIONARY;

/// NumPy's code for each element type that it has.
const CODES: [(DType, TypeChar); 12] = [
    (DType::BOOL, TypeChar::Bool),
    (DType::I8, TypeChar::Int),
    (DType::I16, TypeChar::Int),
    (DType::I32, TypeChar::Int),
    (DType::I64, TypeChar::Int),
    (DType::U8, TypeChar::Uint),
    (DType::U16, TypeChar::Uint),
    (DType::U32, TypeChar::Uint),
    (DType::U64, TypeChar::Uint),
    (DType::F16, TypeChar::Float),
    (DType::F32, TypeChar::Float),
    (DType::F64, TypeChar::Float),
];

/// What a file says of its array, checked against the file's size.
pub(super) struct Header {
    dtype: DType,
    shape: Dims,
    big_endian: bool,
    column_major: bool,
    start: usize,
    /// Where the elements end. NumPy ignores what follows.
    pub end: usize,
}

pub(super) fn read(source: &Source) -> Result<Array> {
    let header = Header::parse(source.head(), source.size())?;
    header.array(&source.read(&mut Snapshot::default(), 0..header.end)?)
}

impl Header {
    /// Parses the header of a file of `file_size` bytes, given at least its first [`MAX_HEADER`].
    ///
    /// npyz's reader is not used: it allocates and multiplies whatever a header claims.
    pub(super) fn parse(head: &[u8], file_size: usize) -> Result<Self> {
        let (offset, length) = match *head.get(6..).unwrap_or_default() {
            [1, 0, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
            [2 | 3, 0, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
            [major, minor, _, _, _, _, ..] => {
                return Err(damaged(FORMAT, format!("its version is {major}.{minor}, not 1 to 3")));
            }
            _ => return Err(cut_off("a .npy header", 12, file_size)),
        };
        let start = offset + length;
        if start > file_size {
            return Err(cut_off("its .npy header", start as u64, file_size));
        }
        let dictionary = dictionary(&head[offset..start.min(head.len())], length)?;
        let field = |name: &str| {
            let is_name = |key: &Value| key.as_string().is_some_and(|key| key == name);
            Some(&dictionary.as_dict()?.iter().find(|(key, _)| is_name(key))?.1)
        };
        let bad = |name: &str| damaged(FORMAT, format!("its header has no valid {name:?}"));
        let descr = field("descr").and_then(Value::as_string).ok_or_else(|| bad("descr"))?;
        let column_major = (field("fortran_order").and_then(Value::as_boolean))
            .ok_or_else(|| bad("fortran_order"))?;
        let shape: Dims = (field("shape").and_then(Value::as_tuple))
            .and_then(|sizes| {
                sizes
                    .iter()
                    .map(|size| size.as_integer()?.try_into().ok())
                    .collect::<Option<Dims>>()
            })
            .ok_or_else(|| bad("shape"))?;

        let (dtype, big_endian) = element_type(descr)?;
        let size = shape::byte_size(dtype, &shape)?;
        if size > file_size - start {
            return Err(cut_off(format!("{dtype}{shape:?}"), size as u64, file_size - start));
        }
        Ok(Self { dtype, shape, big_endian, column_major, start, end: start + size })
    }

    /// The array in a file that has this header.
    pub(super) fn array(&self, file: &Bytes) -> Result<Array> {
        let mut data = file.slice(self.start..self.end);
        if self.big_endian {
            data = elements::swap_bytes(self.dtype, &data)?;
        }
        if self.column_major {
            data = elements::to_row_major(self.dtype, &self.shape, data)?;
        }
        elements::array(self.dtype, &self.shape, data)
    }
}

/// Parses the dictionary, of which `text` is all or the start of `length` bytes.
fn dictionary(text: &[u8], length: usize) -> Result<Value> {
    let text = String::from_utf8_lossy(text);
    if text
        .split_once("descr")
        .is_some_and(|(_, rest)| rest.trim_start_matches(['\'', '"', ':', ' ']).starts_with('['))
    {
        return Err(unsupported("a structured array", "save each field as an array of its own"));
    }
    // A plain array needs three brackets at most. The parser recurses and backtracks on more.
    if length > MAX_DICTIONARY || text.matches(['(', '[', '{']).count() > 3 {
        return Err(damaged(FORMAT, "its header is too long or too deeply nested"));
    }
    // Python 2 wrote a size as `3L`. No name or type code that is read has that letter.
    (text.replace('L', "").trim().parse())
        .map_err(|_| damaged(FORMAT, "its header is not a Python dictionary"))
}

/// The element type that a type string names, and whether its bytes must be swapped.
fn element_type(descr: &str) -> Result<(DType, bool)> {
    const CAST: &str = "convert it with astype, to bool, an integer or a float of up to 64 bits";
    let other = || unsupported(&format!("elements of NumPy type {descr:?}"), CAST);
    let code: TypeStr = descr.parse().map_err(|_| other())?;
    let (kind, size) = (code.type_char(), code.size_field());
    if let Some(&(dtype, _)) = CODES.iter().find(|c| (c.1, c.0.size() as u64) == (kind, size)) {
        return Ok((dtype, size > 1 && code.endianness() == Endianness::Big));
    }
    Err(match kind {
        TypeChar::Object => unsupported(
            "pickled Python objects (dtype object)",
            "pad ragged lists, convert with astype, and save a dictionary with numpy.savez(**d)",
        ),
        TypeChar::ByteStr | TypeChar::UnicodeStr => {
            unsupported("strings", "tokenise or encode them as numbers first")
        }
        TypeChar::Complex => {
            unsupported("complex numbers", "save numpy.stack([x.real, x.imag], -1) instead")
        }
        TypeChar::DateTime | TypeChar::TimeDelta => {
            unsupported("dates or durations", "convert them with astype('int64')")
        }
        TypeChar::RawData => unsupported(
            "untyped bytes, which is how NumPy saves bfloat16",
            "save it as .safetensors, or convert it with astype('float32')",
        ),
        _ => other(),
    })
}

fn unsupported(what: &str, remedy: &str) -> Error {
    Error::unimplemented(format!("holds {what}, which no Plugbay tensor can; {remedy}"))
}

fn type_char(dtype: DType) -> Option<TypeChar> {
    CODES.iter().find(|code| code.0 == dtype).map(|code| code.1)
}

/// Whether NumPy has this element type.
pub(super) fn holds(dtype: DType) -> bool {
    type_char(dtype).is_some()
}

pub(super) fn write(mut writer: impl Write, array: &Array) -> Result<()> {
    let (dtype, size) = (array.dtype(), array.dtype().size());
    let order = if size == 1 { '|' } else { '<' };
    let code = (type_char(dtype).and_then(|c| format!("{order}{}{size}", c.to_str()).parse().ok()))
        .ok_or_else(|| Error::invalid(format!("NumPy has no {dtype}")))?;
    let shape: Vec<u64> = array.shape().iter().map(|&size| size as u64).collect();
    let header = npyz::WriteOptions::new_header_only()
        .dtype(npyz::DType::Plain(code))
        .shape(&shape)
        .writer(Vec::new())
        .write_header_only()?;
    writer.write_all(&header)?;
    Ok(writer.write_all(array.bytes())?)
}
