//! Arrays of any dtype, made from and read as plain numbers.

use std::ops::RangeInclusive;

use half::{bf16, f16};
use plugbay::{Array, DType};

/// What a floating-point type can hold.
pub(super) struct Precision {
    /// The step from 1 to the next number.
    pub epsilon: f64,
    pub smallest_normal: f64,
    pub largest: f64,
}

impl Precision {
    pub fn of(dtype: DType) -> Self {
        let [epsilon, smallest_normal, largest] = match dtype {
            DType::F16 => [f16::EPSILON, f16::MIN_POSITIVE, f16::MAX].map(f64::from),
            DType::BF16 => [bf16::EPSILON, bf16::MIN_POSITIVE, bf16::MAX].map(f64::from),
            DType::F32 => [f32::EPSILON, f32::MIN_POSITIVE, f32::MAX].map(f64::from),
            _ => [f64::EPSILON, f64::MIN_POSITIVE, f64::MAX],
        };
        Self { epsilon, smallest_normal, largest }
    }
}

/// The values of an integer type, or of bool.
pub(super) fn range(dtype: DType) -> RangeInclusive<i128> {
    let bits = 8 * dtype.size();
    match dtype {
        DType::BOOL => 0..=1,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            -(1 << (bits - 1))..=(1 << (bits - 1)) - 1
        }
        _ => 0..=(1 << bits) - 1,
    }
}

pub(super) fn is_signed(dtype: DType) -> bool {
    dtype.is_float() || *range(dtype).start() < 0
}

pub(super) fn count(shape: &[i64]) -> usize {
    shape.iter().product::<i64>() as usize
}

pub(super) fn from_bytes(dtype: DType, shape: &[i64], bytes: Vec<u8>) -> Array {
    Array::from_bytes(dtype, shape, bytes).expect("there is a value for each element")
}

/// Takes as many values as the shape holds. They are rounded to a float type, or truncated.
pub(super) fn from_floats(
    dtype: DType,
    shape: &[i64],
    values: impl IntoIterator<Item = f64>,
) -> Array {
    let bits = |value: f64| match dtype {
        DType::F16 => f16::from_f64(value).to_bits().into(),
        DType::BF16 => bf16::from_f64(value).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => value.to_bits().into(),
        _ => value as i128,
    };
    from_integers(dtype, shape, values.into_iter().map(bits))
}

/// Takes as many values as the shape holds, and keeps the low bits of each.
pub(super) fn from_integers(
    dtype: DType,
    shape: &[i64],
    values: impl IntoIterator<Item = i128>,
) -> Array {
    let mut bytes = Vec::with_capacity(count(shape) * dtype.size());
    for value in values.into_iter().take(count(shape)) {
        bytes.extend_from_slice(&value.to_le_bytes()[..dtype.size()]);
    }
    from_bytes(dtype, shape, bytes)
}

/// An integer's value, a bool's byte, or a float's bits.
pub(super) fn integers(array: &Array) -> impl Iterator<Item = i128> {
    let (dtype, bytes) = (array.dtype(), array.bytes().chunks_exact(array.dtype().size()));
    let signed = dtype.is_integer() && is_signed(dtype);
    bytes.map(move |element| {
        let mut wide = [if signed && element[element.len() - 1] > 127 { 0xff } else { 0 }; 16];
        wide[..element.len()].copy_from_slice(element);
        i128::from_le_bytes(wide)
    })
}

/// The same numbers in another type. Integers that it cannot hold wrap.
pub(super) fn convert(array: &Array, dtype: DType) -> Array {
    if array.dtype().is_float() || dtype.is_float() {
        from_floats(dtype, array.shape(), array.to_f64())
    } else {
        from_integers(dtype, array.shape(), integers(array))
    }
}

/// One element, as text.
pub(super) fn show(array: &Array, position: usize) -> String {
    let (dtype, size) = (array.dtype(), array.dtype().size());
    let element = from_bytes(dtype, &[], array.bytes()[position * size..][..size].to_vec());
    match dtype {
        DType::F64 => format!("{:?}", element.to_f64()[0]),
        _ if dtype.is_float() => format!("{:?}", element.to_f64()[0] as f32),
        _ => integers(&element).map(|value| value.to_string()).collect(),
    }
}
