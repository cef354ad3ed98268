//! Brings elements as files store them into the form of an [`Array`], copying only when it must.

use bytes::Bytes;

use crate::{Array, Code, DType, Error, Result};

/// The side of the squares that a transposition moves, so that both sides stay in the cache.
const TILE: usize = 32;

/// An array over row-major, little-endian bytes.
pub(super) fn array(dtype: DType, shape: &[i64], bytes: Bytes) -> Result<Array> {
    Array::stored(dtype, shape, normalized(dtype, bytes)?)
}

/// Files may spell `true` as any byte but zero, and kernels expect 1.
pub(super) fn normalized(dtype: DType, bytes: Bytes) -> Result<Bytes> {
    if dtype == DType::BOOL && bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
        let mut truths = zeroed(bytes.len())?;
        truths.iter_mut().zip(&bytes).for_each(|(truth, &byte)| *truth = u8::from(byte != 0));
        return Ok(truths.into());
    }
    Ok(bytes)
}

/// Zeroed memory, whose pages are not touched until they are written.
pub(super) fn zeroed(length: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(length).map_err(|()| {
        Error::new(Code::ResourceExhausted, format!("there is no memory for its {length} bytes"))
    })
}

/// Reverses the bytes of each element.
pub(super) fn swap_bytes(dtype: DType, data: &[u8]) -> Result<Bytes> {
    fn swap<const N: usize>(from: &[u8], to: &mut [u8]) {
        for (from, to) in from.as_chunks::<N>().0.iter().zip(to.as_chunks_mut::<N>().0) {
            *to = *from;
            to.reverse();
        }
    }
    let mut swapped = zeroed(data.len())?;
    match dtype.size() {
        1 => swap::<1>(data, &mut swapped),
        2 => swap::<2>(data, &mut swapped),
        4 => swap::<4>(data, &mut swapped),
        _ => swap::<8>(data, &mut swapped),
    }
    Ok(swapped.into())
}

/// Reorders column-major elements into row-major ones. `data` has exactly the shape's size.
pub(super) fn to_row_major(dtype: DType, shape: &[i64], data: Bytes) -> Result<Bytes> {
    let sizes: Vec<_> = shape.iter().filter(|&&size| size > 1).map(|&size| size as usize).collect();
    let (&[first, ref middle @ .., last], false) = (&sizes[..], data.is_empty()) else {
        return Ok(data);
    };
    let mut ordered = zeroed(data.len())?;
    let reverse = match dtype.size() {
        1 => reverse_axes::<1>,
        2 => reverse_axes::<2>,
        4 => reverse_axes::<4>,
        _ => reverse_axes::<8>,
    };
    reverse(first, middle, last, &data, &mut ordered);
    Ok(ordered.into())
}

/// Transposes the first and last axes in tiles, once for each position along those between.
fn reverse_axes<const N: usize>(
    first: usize,
    middle: &[usize],
    last: usize,
    from: &[u8],
    to: &mut [u8],
) {
    let (from, to) = (from.as_chunks::<N>().0, to.as_chunks_mut::<N>().0);
    let planes: usize = middle.iter().product();
    for to_plane in 0..planes {
        let (from_plane, _) = (middle.iter().rev())
            .fold((0, to_plane), |(plane, rest), size| (plane * size + rest % size, rest / size));
        for row_tile in (0..first).step_by(TILE) {
            for column_tile in (0..last).step_by(TILE) {
                for row in row_tile..first.min(row_tile + TILE) {
                    for column in column_tile..last.min(column_tile + TILE) {
                        to[(row * planes + to_plane) * last + column] =
                            from[(column * planes + from_plane) * first + row];
                    }
                }
            }
        }
    }
}
