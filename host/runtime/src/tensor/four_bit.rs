//! ONNX's `int4` and `uint4`, as a model's constants hold them: two to a byte, the low half first,
//! with no gap between rows.
//!
//! These are no dtypes of the ABI's. An array of one is never given to a device or a user.

use plugbay_api::raw::{PLUGBAY_DTYPE_INT, PLUGBAY_DTYPE_UINT, PlugbayDType};

use super::shape;
use crate::{Array, DType, Result};

/// The type that ONNX gives this number, if it is one of the two.
pub(crate) fn from_onnx(number: i64) -> Option<DType> {
    let code = match number {
        21 => PLUGBAY_DTYPE_UINT,
        22 => PLUGBAY_DTYPE_INT,
        _ => return None,
    };
    Some(PlugbayDType { code, bits: 4, lanes: 1 }.into())
}

pub(crate) fn to_onnx(dtype: DType) -> Option<i64> {
    [21, 22].into_iter().find(|&number| from_onnx(number) == Some(dtype))
}

pub(crate) fn is_four_bit(dtype: DType) -> bool {
    PlugbayDType::from(dtype).bits == 4
}

/// The type that holds each value in a byte. Any other type is unchanged.
pub(crate) fn widened(dtype: DType) -> DType {
    let own = PlugbayDType::from(dtype);
    PlugbayDType { bits: own.bits.max(8), ..own }.into()
}

/// The name of any type, these included.
pub(crate) fn name(dtype: DType) -> String {
    if is_four_bit(dtype) {
        widened(dtype).to_string().replace('8', "4")
    } else {
        dtype.to_string()
    }
}

/// The bytes that an array of any type takes, these included.
pub(crate) fn stored_size(dtype: DType, sizes: &[i64]) -> Result<usize> {
    let size = shape::byte_size(widened(dtype), sizes)?;
    Ok(if is_four_bit(dtype) { size.div_ceil(2) } else { size })
}

/// The bits of the element at this row-major position.
#[inline]
pub(crate) fn code(bytes: &[u8], position: usize) -> u8 {
    (bytes[position / 2] >> (position % 2 * 4)) & 15
}

/// The values, each in a byte. An array of any other type is unchanged.
pub(crate) fn unpacked(array: &Array) -> Result<Array> {
    if !is_four_bit(array.dtype()) {
        return Ok(array.clone());
    }
    let dtype = widened(array.dtype());
    let sign = if dtype == DType::I8 { 8 } else { 0 };
    array.derived(dtype, array.shape(), move |packed, values| {
        for (position, value) in values.iter_mut().enumerate() {
            *value = (code(packed, position) ^ sign).wrapping_sub(sign);
        }
    })
}
