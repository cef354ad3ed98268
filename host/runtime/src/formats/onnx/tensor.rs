//! Turns ONNX's tensors into arrays, wherever and however their elements are stored.

use bytes::Bytes;

use super::confinement::Confinement;
use super::external::WeightFiles;
use super::{MAX_MESSAGE, proto};
use crate::formats::elements;
use crate::fs::{Files, Uri};
use crate::tensor::{four_bit, shape};
use crate::{Array, Code, DType, Error, Result, ir};

/// Reads the tensors of one file.
pub(super) struct TensorReader<'a> {
    pub weights: WeightFiles<'a>,
    /// How many more bytes sparse tensors may expand to. A few bytes of file can claim any shape.
    sparse_room: usize,
}

impl<'a> TensorReader<'a> {
    /// `identity` is that of the file that was opened at `uri`.
    pub(super) fn new(files: &'a Files, uri: &'a Uri, identity: &'a [u8]) -> Self {
        Self::within(Some(Confinement::new(files, uri, identity)))
    }

    /// With no `home`, external data is refused.
    pub(super) fn within(home: Option<Confinement<'a>>) -> Self {
        Self { weights: WeightFiles::new(home), sparse_room: MAX_MESSAGE }
    }

    pub(super) fn dense(&mut self, tensor: proto::Tensor) -> Result<Array> {
        self.read(ir::dtype_from_onnx(tensor.fields.data_type.into())?, tensor)
    }

    /// As [`dense`](Self::dense), for a constant of a model, which may have 4 bits.
    pub(super) fn constant(&mut self, tensor: proto::Tensor) -> Result<Array> {
        match four_bit::from_onnx(tensor.fields.data_type.into()) {
            Some(dtype) => self.read(dtype, tensor),
            None => self.dense(tensor),
        }
    }

    fn read(&mut self, dtype: DType, tensor: proto::Tensor) -> Result<Array> {
        let fields = &tensor.fields;
        let size = four_bit::stored_size(dtype, &fields.dims)?;
        if fields.segment.is_some() {
            return Err(Error::unimplemented("it is stored in segments; save it whole"));
        }
        if fields.data_location == proto::EXTERNAL {
            return self.weights.array(fields, dtype, size);
        }
        let data = match &fields.raw_data {
            Some(raw) if !raw.is_empty() => raw.clone(),
            _ => typed_data(dtype, &tensor)?,
        };
        if data.len() != size {
            let message = format!(
                "{}{:?} needs {size} bytes, but it has {}, so it is cut off or damaged; \
                 download or save it again",
                four_bit::name(dtype),
                fields.dims,
                data.len()
            );
            return Err(Error::new(Code::DataLoss, message));
        }
        self.weights.inline(dtype, &fields.dims, data)
    }

    /// Fills in a sparse tensor's zeros.
    pub(super) fn sparse(&mut self, tensor: proto::SparseTensor) -> Result<Array> {
        let dims = &tensor.dims;
        let values =
            self.dense(tensor.values.ok_or_else(|| Error::invalid("it has no values"))?)?;
        let (dtype, width) = (values.dtype(), values.dtype().size());
        let (count, size) = (values.bytes().len() / width, shape::byte_size(dtype, dims)?);
        self.sparse_room = self.sparse_room.checked_sub(size).ok_or_else(|| {
            Error::unimplemented(format!(
                "as {dtype}{dims:?}, it takes the model's sparse tensors past 2 GiB; \
                 store it dense, as external data"
            ))
        })?;
        let indices = match tensor.indices {
            Some(indices) => self.dense(indices)?,
            None => Array::vector::<i64>([]),
        };
        // Each value has its position among all the elements, or one along each axis.
        let all = [(size / width) as i64];
        let limits: &[i64] = match *indices.shape() {
            [rows] if rows == count as i64 => &all,
            [rows, rank] if (rows, rank) == (count as i64, dims.len() as i64) => dims,
            ref other => {
                return Err(Error::invalid(format!(
                    "it has {count} values, but indices of shape {other:?}"
                )));
            }
        };
        let indices = indices.to_indices()?;
        let mut dense = elements::zeroed(size)?;
        for (row, value) in values.bytes().chunks_exact(width).enumerate() {
            let index = &indices[row * limits.len()..][..limits.len()];
            let position = (index.iter().zip(limits))
                .try_fold(0, |at, (&i, &limit)| (0..limit).contains(&i).then(|| at * limit + i))
                .ok_or_else(|| {
                    Error::invalid(format!("its index {index:?} is outside {dims:?}"))
                })?;
            dense[position as usize * width..][..width].copy_from_slice(value);
        }
        Array::from_bytes(dtype, dims, dense)
    }
}

/// The elements in the field that ONNX gives to their type.
fn typed_data(dtype: DType, tensor: &proto::Tensor) -> Result<Bytes> {
    let joined = |runs: &[Bytes]| match runs {
        [run] => run.clone(),
        _ => runs.concat().into(),
    };
    match dtype {
        DType::F32 => Ok(joined(&tensor.float_data)),
        DType::F64 => Ok(joined(&tensor.double_data)),
        DType::I64 => narrowed(dtype, &tensor.fields.int64_data),
        DType::U32 | DType::U64 => narrowed(dtype, &tensor.fields.uint64_data),
        // The 16-bit floats are here too, as their bits, and 4-bit integers in pairs.
        _ => narrowed(four_bit::widened(dtype), &tensor.fields.int32_data),
    }
}

/// The low bytes of each value. Writers differ on whether they extend the sign, so both are taken.
fn narrowed<T: Copy + Into<i128>>(dtype: DType, values: &[T]) -> Result<Bytes> {
    let (width, bits) = (dtype.size(), dtype.size() * 8);
    let mut bytes = Vec::with_capacity(values.len() * width);
    for &value in values {
        let value: i128 = value.into();
        if !(-1 << (bits - 1)..1 << bits).contains(&value) {
            return Err(Error::invalid(format!("its value {value} does not fit {dtype}")));
        }
        bytes.extend_from_slice(&value.to_le_bytes()[..width]);
    }
    Ok(bytes.into())
}
