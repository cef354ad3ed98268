//! An argument, or a part of one, as an address and strides.

use plugbay_api::kernel::Tensor;
use plugbay_api::{DType, Error, Result};
use smallvec::SmallVec;

use crate::device::{self, Gpu};

/// The most bytes in one access.
pub const PACK_BYTES: i64 = 16;

pub type Strides = SmallVec<[i64; 6]>;

/// Row-major strides with no gaps.
pub fn dense_strides(shape: &[i64]) -> Strides {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// Strides with no gaps, whose innermost axis is the second.
pub fn channels_last_strides(shape: &[i64]) -> Strides {
    let mut strides = dense_strides(shape);
    strides[2..].iter_mut().for_each(|stride| *stride *= shape[1]);
    strides[1] = 1;
    strides
}

/// An argument. One that is empty, or was left out, has the address 0.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub address: u64,
    pub dtype: DType,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
}

impl<'a> View<'a> {
    pub const ABSENT: Self = Self { address: 0, dtype: DType::U8, shape: &[], strides: &[] };

    pub fn new(tensor: &Tensor<'a, Gpu>) -> Result<Self> {
        let address = if tensor.count() == 0 { 0 } else { device::address(tensor.at()?) };
        Ok(Self {
            address,
            dtype: tensor.dtype(),
            shape: tensor.shape(),
            strides: tensor.strides(),
        })
    }

    pub fn count(&self) -> i64 {
        self.shape.iter().product()
    }

    /// The bytes in an element.
    pub fn width(&self) -> i64 {
        self.dtype.size() as i64
    }

    /// The elements in one access.
    pub fn pack(&self) -> i64 {
        PACK_BYTES / self.width()
    }

    /// The stride of an axis, or 0 if no step is taken along it, so that it also broadcasts.
    pub fn step(&self, axis: usize) -> i64 {
        if self.shape.get(axis).is_some_and(|&size| size > 1) { self.strides[axis] } else { 0 }
    }

    /// Whether the elements of each row are neighbours, from a multiple of `count` elements on.
    pub fn has_aligned_rows(&self, count: i64) -> bool {
        let last = self.shape.len().saturating_sub(1);
        self.step(last) == 1
            && self.address.is_multiple_of((count * self.width()) as u64)
            && (0..last).all(|axis| self.step(axis) % count == 0)
    }

    /// Whether it takes these steps, from an address that is a multiple of `alignment`.
    pub fn lies_as(&self, strides: &[i64], alignment: i64) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(strides));
        axes.all(|(&size, (own, wanted))| size <= 1 || own == wanted)
            && self.address.is_multiple_of(alignment as u64)
    }

    /// The address that is this many elements on.
    pub fn after(&self, elements: i64) -> u64 {
        if self.address == 0 {
            0
        } else {
            self.address.wrapping_add_signed(elements * self.width())
        }
    }

    /// The sizes of an argument whose rank the form fixes.
    pub fn sizes<const RANK: usize>(&self) -> Result<[i64; RANK]> {
        let wrong =
            |_| Error::invalid(format!("expected rank {RANK}, but the shape is {:?}", self.shape));
        self.shape.try_into().map_err(wrong)
    }
}
