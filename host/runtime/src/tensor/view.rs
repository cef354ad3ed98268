//! Typed, strided elements in a device's memory.

use std::ops::Range;
use std::sync::Arc;

use super::shape::{self, Dims};
use super::{Array, Layout};
use crate::device::{Queue, Storage};
use crate::{DType, Result};

/// A tensor's data. The layout lies inside the storage.
#[derive(Clone)]
pub(crate) struct View {
    pub dtype: DType,
    pub layout: Layout,
    pub storage: Arc<Storage>,
}

impl View {
    /// Allocates a contiguous tensor with any content.
    #[inline]
    pub(crate) fn new(queue: &Arc<Queue>, dtype: DType, shape: Dims) -> Result<Self> {
        let storage = Storage::new(queue, shape::byte_size(dtype, &shape)?)?;
        Ok(Self { dtype, layout: Layout::dense(shape), storage })
    }

    /// Puts an array on a device, in place if the device can use it so.
    pub(crate) fn from_array(queue: &Arc<Queue>, array: &Array) -> Result<Self> {
        let storage = Storage::from_bytes(queue, array.try_bytes()?, array.dtype().size())?;
        Ok(Self { dtype: array.dtype(), layout: Layout::dense(array.shape().into()), storage })
    }

    /// Copies row-major elements, which are free again on return, to a device.
    pub(crate) fn copy_of(
        queue: &Arc<Queue>,
        dtype: DType,
        shape: &[i64],
        bytes: &[u8],
    ) -> Result<Self> {
        let storage = Storage::copy_of(queue, bytes)?;
        Ok(Self { dtype, layout: Layout::dense(shape.into()), storage })
    }

    /// The elements of a contiguous view, on the host.
    pub(crate) fn to_array(&self) -> Result<Array> {
        debug_assert!(self.layout.is_contiguous());
        Array::from_bytes(self.dtype, self.shape(), self.storage.to_bytes(self.bytes())?)
    }

    /// The whole span on another device, with the same strides.
    pub(crate) fn copy_to(&self, queue: &Arc<Queue>) -> Result<Self> {
        let storage = self.storage.copy_to(self.bytes(), queue, self.dtype.size())?;
        Ok(Self { dtype: self.dtype, layout: self.layout.rebased(), storage })
    }

    /// The same storage under a layout that was derived from this one.
    pub(crate) fn with_layout(&self, layout: Layout) -> Self {
        Self { dtype: self.dtype, layout, storage: Arc::clone(&self.storage) }
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[i64] {
        self.layout.shape()
    }

    /// Whether it is in the memory of this queue's device.
    #[inline]
    pub(crate) fn is_on(&self, queue: &Queue) -> bool {
        Arc::ptr_eq(&self.storage.queue.instance, &queue.instance)
    }

    /// The part of the storage that it spans.
    pub(crate) fn bytes(&self) -> Range<usize> {
        let Range { start, end } = self.layout.span();
        start as usize * self.dtype.size()..end as usize * self.dtype.size()
    }
}
