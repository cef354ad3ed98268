//! `.safetensors`: a JSON header that places each tensor in the bytes that follow it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::snapshot::Snapshot;
use super::source::Source;
use super::{Sink, cut_off, damaged, elements, select};
use crate::tensor::shape;
use crate::{Array, DType, Error, Result};

const FORMAT: &str = ".safetensors file";

/// The header's one key that is not a tensor.
const METADATA: &str = "__metadata__";

/// The format's own limit on its header.
const MAX_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::BOOL, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// The tensors by name. The rest is passed over: as a tree, JSON can take a hundred times its size.
#[derive(Default)]
struct Header(BTreeMap<String, TensorInfo>);

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            if name == METADATA {
                entries.next_value::<IgnoredAny>()?;
                continue;
            }
            let blame =
                |cause: &dyn fmt::Display| de::Error::custom(format!("tensor {name:?}: {cause}"));
            let info: TensorInfo = entries.next_value().map_err(|error| blame(&error))?;
            shape::check_rank(info.shape.len()).map_err(|error| blame(&error))?;
            self.0.insert(name, info);
        }
        Ok(self)
    }
}

pub(super) fn read(source: &Source, only: Option<&str>, sink: &mut Sink) -> Result<()> {
    read_some(source, &mut |held| select(held, only), sink)
}

type Entries<'a> = Vec<(&'a String, &'a TensorInfo)>;

/// Gives the tensors that `choose` leaves, in the order of their data. Each is checked before the
/// library checks the whole, because its errors do not say which tensor is wrong.
pub(super) fn read_some(
    source: &Source,
    choose: &mut dyn FnMut(Entries<'_>) -> Result<Entries<'_>>,
    sink: &mut Sink,
) -> Result<()> {
    let Some((&length, _)) = source.head().split_first_chunk() else {
        return Err(cut_off("a .safetensors header", 8, source.size()));
    };
    let (length, rest) = (u64::from_le_bytes(length), source.size() - 8);
    if length > MAX_HEADER {
        return Err(damaged(FORMAT, format!("it claims a header of {length} bytes")));
    }
    let data = (rest.checked_sub(length as usize))
        .ok_or_else(|| cut_off("its .safetensors header", length, rest))?;
    let (base, mut snapshot) = (source.size() - data, Snapshot::default());
    let header = source.read(&mut snapshot, 8..base)?;
    serde_json::from_slice::<IgnoredAny>(&header)
        .map_err(|error| damaged(FORMAT, format!("its header is not valid JSON ({error})")))?;
    let Header(places) = serde_json::from_slice(&header).map_err(|error| damaged(FORMAT, error))?;
    let mut places = Vec::from_iter(places);
    places.sort_by_key(|(_, info)| info.data_offsets);
    let tensors = choose(places.iter().map(|(name, info)| (name, info)).collect())?
        .into_iter()
        .map(|(name, info)| Ok((name.clone(), checked(name, info, data)?, info.data_offsets)))
        .collect::<Result<Vec<_>>>()?;
    let used = Metadata::new(None, places).map_err(|error| damaged(FORMAT, error))?.data_len();
    match data.checked_sub(used) {
        None => Err(cut_off("its data", used as u64, data)),
        Some(0) => tensors.into_iter().try_for_each(|(name, (dtype, shape), (start, end))| {
            let bytes = source.read(&mut snapshot, base + start..base + end)?;
            sink(name, elements::array(dtype, &shape, bytes)?)
        }),
        Some(extra) => {
            Err(damaged(FORMAT, format!("{extra} bytes at its end belong to no tensor")))
        }
    }
}

/// A tensor's type, once it is known to lie within `data` bytes.
fn checked(name: &str, info: &TensorInfo, data: usize) -> Result<(DType, Vec<i64>)> {
    let &(dtype, _) = DTYPES.iter().find(|pair| pair.1 == info.dtype).ok_or_else(|| {
        Error::unimplemented(format!(
            "tensor {name:?} holds {}, which no Plugbay tensor can; convert it to float32",
            info.dtype
        ))
    })?;
    let shape: Vec<_> =
        info.shape.iter().map(|&size| size.try_into().unwrap_or(i64::MAX)).collect();
    let size =
        shape::byte_size(dtype, &shape).map_err(|e| e.context(format!("tensor {name:?}")))?;
    let (start, end) = info.data_offsets;
    if end.checked_sub(start) != Some(size) {
        let cause = format!(
            "tensor {name:?}, {dtype}{shape:?}, takes {size} bytes but is given {start} to {end}"
        );
        return Err(damaged(FORMAT, cause));
    }
    if end > data {
        return Err(cut_off(format!("the data up to tensor {name:?}"), end as u64, data));
    }
    Ok((dtype, shape))
}

/// Whether a tensor can have this name.
pub(super) fn holds_name(name: &str) -> bool {
    name != METADATA
}

pub(super) fn write(writer: impl Write, tensors: &[(String, Array)]) -> Result<()> {
    let placed: Vec<_> =
        tensors.iter().map(|(name, array)| (&**name, array.dtype(), array.shape())).collect();
    stream(writer, &placed, &|index| Ok(tensors[index].1.clone()))
}

/// A tensor's name, dtype and shape.
pub(crate) type Placed<'a> = (&'a str, DType, &'a [i64]);

/// Streams the tensors, where the library would first gather them in memory.
pub(super) fn stream(
    mut writer: impl Write,
    tensors: &[Placed<'_>],
    fetch: &dyn Fn(usize) -> Result<Array>,
) -> Result<()> {
    // With the widest elements first, every tensor is aligned.
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|&index| Reverse(tensors[index].1.size()));
    let (mut places, mut end) = (Vec::new(), 0);
    for (name, own, shape) in order.iter().map(|&index| tensors[index]) {
        let &(_, dtype) = (DTYPES.iter().find(|pair| pair.0 == own))
            .ok_or_else(|| Error::invalid(format!(".safetensors has no {own}")))?;
        let data_offsets = (end, end + shape::byte_size(own, shape)?);
        let shape = shape.iter().map(|&size| size as usize).collect();
        places.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    let header = Metadata::new(None, places).map_err(|error| Error::invalid(error.to_string()))?;
    let mut header = serde_json::to_vec(&header).map_err(io::Error::from)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    order.into_iter().try_for_each(|index| Ok(writer.write_all(fetch(index)?.bytes())?))
}
