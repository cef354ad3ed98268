//! Where an array's elements lie in an allocation.

use plugbay::{Array, DType};

use super::elements::{count, from_bytes};

/// A way to choose strides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Order {
    Dense,
    /// Dense, but a dimension of size 1 has a stride that must not be used.
    OddUnits,
    Transposed,
    /// The last two dimensions are swapped.
    Swapped,
    /// The second dimension is the innermost.
    ChannelsLast,
    Reversed,
    /// Only the last dimension runs backwards.
    Mirrored,
    /// Every third element of rows that are padded.
    Gapped,
    /// Rows are dense, and padded.
    Padded,
    /// One element stands for all.
    Scalar,
    /// One row stands for all.
    Row,
    /// One element stands for each row.
    Column,
    /// Every other dimension is broadcast.
    Alternate,
}

impl Order {
    pub const STRIDED: &[Self] = &[
        Self::Transposed,
        Self::Reversed,
        Self::Dense,
        Self::Gapped,
        Self::Swapped,
        Self::Mirrored,
        Self::Padded,
    ];
    pub const BROADCAST: &[Self] =
        &[Self::Scalar, Self::Dense, Self::Row, Self::Column, Self::Alternate];

    pub fn strides(self, shape: &[i64]) -> Vec<i64> {
        let rank = shape.len();
        let mut fastest_first: Vec<_> = (0..rank).rev().collect();
        match self {
            Self::Transposed => fastest_first.reverse(),
            Self::Swapped if rank > 1 => fastest_first.swap(0, 1),
            Self::ChannelsLast if rank > 1 => fastest_first[..rank - 1].rotate_right(1),
            _ => {}
        }
        let (mut strides, mut step) = (vec![0; rank], if self == Self::Gapped { 3 } else { 1 });
        for axis in fastest_first {
            let is_last = axis + 1 == rank;
            strides[axis] = match self {
                Self::Scalar => continue,
                Self::Row if !is_last => continue,
                Self::Column if is_last => continue,
                Self::Alternate if (rank - axis).is_multiple_of(2) => continue,
                Self::OddUnits if shape[axis] == 1 => 7,
                Self::Reversed => -step,
                Self::Mirrored if is_last => -step,
                _ => step,
            };
            step *= shape[axis].max(1);
            step += if is_last && matches!(self, Self::Gapped | Self::Padded) { 5 } else { 0 };
        }
        strides
    }
}

/// A strided array's place among some bytes.
#[derive(Clone)]
pub(super) struct Place {
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    /// Where the element at index zero lies.
    pub offset: usize,
    /// One past its highest byte.
    pub end: usize,
}

impl Place {
    /// Its lowest byte is at `start`.
    pub fn new(dtype: DType, shape: &[i64], order: Order, start: usize) -> Self {
        let (strides, size) = (order.strides(shape), dtype.size());
        let reaches =
            || shape.iter().zip(&strides).map(|(size, stride)| (size - 1).max(0) * stride);
        let offset = start + reaches().map(|reach| -reach.min(0)).sum::<i64>() as usize * size;
        let ahead = reaches().map(|reach| reach.max(0)).sum::<i64>() as usize;
        let end = if count(shape) == 0 { start } else { offset + (ahead + 1) * size };
        Self { dtype, shape: shape.into(), strides, offset, end }
    }

    pub fn is_contiguous(&self) -> bool {
        let dense = Order::Dense.strides(&self.shape);
        count(&self.shape) == 0
            || (0..dense.len())
                .all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// Where each element starts, in row-major order.
    fn starts(&self) -> Vec<usize> {
        let size = self.dtype.size() as i64;
        self.shape.iter().zip(&self.strides).fold(
            vec![self.offset],
            |starts, (&length, &stride)| {
                let row = |start: usize| {
                    (0..length).map(move |at| (start as i64 + at * stride * size) as usize)
                };
                starts.into_iter().flat_map(row).collect()
            },
        )
    }

    /// Stores elements, given as their bytes in row-major order.
    pub fn store(&self, elements: &[u8], bytes: &mut [u8]) {
        if self.is_contiguous() {
            return bytes[self.offset.min(self.end)..self.end].copy_from_slice(elements);
        }
        for (start, element) in self.starts().into_iter().zip(elements.chunks(self.dtype.size())) {
            bytes[start..][..element.len()].copy_from_slice(element);
        }
    }

    pub fn load(&self, bytes: &[u8]) -> Array {
        let element = |start: usize| &bytes[start..][..self.dtype.size()];
        let elements = match self.is_contiguous() {
            true => bytes[self.offset.min(self.end)..self.end].to_vec(),
            false => self.starts().into_iter().flat_map(element).copied().collect(),
        };
        from_bytes(self.dtype, &self.shape, elements)
    }
}

/// What is left of an array once it is stored in this order: the same, unless it is broadcast.
pub(super) fn as_stored(array: &Array, order: Order) -> Array {
    let place = Place::new(array.dtype(), array.shape(), order, 0);
    let mut bytes = vec![0; place.end];
    place.store(array.bytes(), &mut bytes);
    place.load(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_lie_where_their_strides_say() {
        let array = Array::new::<u8>(&[2, 3], [1, 2, 3, 4, 5, 6]).unwrap();
        let stored = |order| {
            let place = Place::new(DType::U8, &[2, 3], order, 1);
            let mut bytes = vec![0; place.end];
            place.store(array.bytes(), &mut bytes);
            (place.offset, bytes)
        };
        assert_eq!(stored(Order::Transposed), (1, vec![0, 1, 4, 2, 5, 3, 6]));
        assert_eq!(stored(Order::Reversed), (6, vec![0, 6, 5, 4, 3, 2, 1]));
        assert_eq!(stored(Order::Mirrored), (3, vec![0, 3, 2, 1, 6, 5, 4]));
        assert_eq!(as_stored(&array, Order::Row).bytes()[..], [4, 5, 6, 4, 5, 6]);
        assert!(Order::STRIDED.iter().all(|&order| as_stored(&array, order) == array));
    }
}
