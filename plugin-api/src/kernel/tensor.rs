//! A kernel's arguments: their shapes, and checked access to their memory.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use crate::boundary::borrow;
use crate::device::{At, Device};
use crate::raw::{self, Growable, PlugbayTensor};
use crate::{Code, DType, Element, Error, Result};

/// What inputs and outputs have in common: a type, a shape, and a place on a device `D`.
pub struct Tensor<'a, D> {
    raw: PlugbayTensor,
    call: PhantomData<&'a fn() -> D>,
}

impl<D> Clone for Tensor<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Tensor<'_, D> {}

impl<'a, D> Tensor<'a, D> {
    /// # Safety
    /// `tensor` is null, or the host made it for a call on a `D` that lasts for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(tensor: *const PlugbayTensor) -> Option<Self> {
        // SAFETY: the caller's promise.
        let raw = (!tensor.is_null()).then(|| unsafe { Growable::read(tensor) })?;
        Some(Self { raw, call: PhantomData })
    }

    /// The element type.
    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.raw.dtype.into()
    }

    /// The size of each dimension. Outside `compute`, -1 is a size that is not known yet.
    #[inline(always)]
    pub fn shape(&self) -> &'a [i64] {
        // SAFETY: the array lasts for the call.
        unsafe { raw::array(self.raw.shape, self.raw.rank) }
    }

    /// The step of each dimension, in elements. Empty if the tensor is only a description.
    #[inline(always)]
    pub fn strides(&self) -> &'a [i64] {
        // SAFETY: the array lasts for the call.
        unsafe { raw::array(self.raw.strides, self.raw.rank) }
    }

    /// The number of elements, or 0 if a size is not known.
    #[inline(always)]
    pub fn count(&self) -> usize {
        // The early exit also keeps the compiler from vectorising so short a loop.
        let times =
            |count: usize, &size: &i64| (size > 0).then(|| count.wrapping_mul(size as usize));
        self.shape().iter().try_fold(1, times).unwrap_or(0)
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.raw.flags & raw::PLUGBAY_TENSOR_CONTIGUOUS != 0
    }

    /// Whether there are elements to reach: the tensor is neither empty nor only a description.
    #[inline(always)]
    pub fn has_data(&self) -> bool {
        !self.raw.data.is_null() || self.raw.flags & raw::PLUGBAY_TENSOR_ON_DEVICE != 0
    }

    /// The allocation's handle and the byte offset of the element at index zero, for a native
    /// interface.
    #[inline(always)]
    pub fn handle(&self) -> Result<(*mut c_void, u64)> {
        if self.raw.flags & raw::PLUGBAY_TENSOR_ON_DEVICE == 0 {
            return Err(misuse("the tensor has no memory on the device"));
        }
        Ok((self.raw.handle, self.raw.offset))
    }

    #[inline(always)]
    fn retyped(mut self, dtype: DType) -> Result<Self> {
        if dtype.size() != self.dtype().size() {
            return Err(wrong_type(self.dtype(), dtype));
        }
        self.raw.dtype = dtype.into();
        Ok(self)
    }

    /// Everything from the lowest element to the highest, and where index zero lies in that.
    #[inline(always)]
    fn extent<T: Element>(&self) -> Result<(*mut [T], usize)> {
        if self.dtype() != T::DTYPE {
            return Err(wrong_type(self.dtype(), T::DTYPE));
        }
        let data = self.raw.data.cast::<T>();
        if data.is_null() {
            return match self.shape().contains(&0) {
                true => Ok((ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0), 0)),
                false => Err(misuse("the tensor has no host address here")),
            };
        }
        if self.is_contiguous() {
            return Ok((ptr::slice_from_raw_parts_mut(data, self.count()), 0));
        }
        let (mut below, mut above) = (0, 0);
        for (size, stride) in self.shape().iter().zip(self.strides()) {
            let reach = (size - 1) * stride;
            *(if reach < 0 { &mut below } else { &mut above }) += reach.unsigned_abs() as usize;
        }
        Ok((ptr::slice_from_raw_parts_mut(data.wrapping_sub(below), below + above + 1), below))
    }

    #[inline(always)]
    fn dense<T: Element>(&self) -> Result<*mut [T]> {
        let (elements, _) = self.extent()?;
        if !self.is_contiguous() && !elements.is_empty() {
            return Err(misuse("the tensor is strided; use `span`"));
        }
        Ok(elements)
    }
}

impl<'a, D: Device> Tensor<'a, D> {
    /// Where the element at index zero lies on the kernel's own device.
    #[inline(always)]
    pub fn at(&self) -> Result<At<'a, D>> {
        let (handle, offset) = self.handle()?;
        // SAFETY: the call is on a `D`, whose handles are its boxed `Memory`.
        Ok(At { memory: unsafe { borrow(handle) }, offset })
    }
}

#[cold]
pub(super) fn misuse(what: &str) -> Error {
    Error::new(Code::Internal, format!("bug in the kernel: {what}"))
}

#[cold]
fn wrong_type(actual: DType, wanted: DType) -> Error {
    misuse(&format!("a {actual} tensor was viewed as {wanted}"))
}

/// A tensor to read.
pub struct Input<'a, D>(pub(super) Tensor<'a, D>);

impl<D> Clone for Input<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Input<'_, D> {}

impl<'a, D> Input<'a, D> {
    /// The same input with no host address, because an output owns that memory.
    #[inline(always)]
    pub(super) fn overwritten(mut self) -> Self {
        self.0.raw.data = ptr::null_mut();
        self
    }

    /// The same bits as another type of the same size.
    #[inline(always)]
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        self.0.retyped(dtype).map(Self)
    }

    /// The elements of a contiguous tensor that has a host address.
    #[inline(always)]
    pub fn values<T: Element>(&self) -> Result<&'a [T]> {
        // SAFETY: the memory is aligned and readable for the call, and nothing writes to it: the
        // one input that an output may overlap has had its address removed.
        self.0.dense().map(|elements| unsafe { &*elements })
    }

    /// The memory that a strided tensor's elements lie in, and the position of index zero in it.
    #[inline(always)]
    pub fn span<T: Element>(&self) -> Result<(&'a [T], usize)> {
        // SAFETY: as in `values`.
        self.0.extent().map(|(elements, origin)| (unsafe { &*elements }, origin))
    }
}

/// A tensor to write. It starts with any content.
pub struct Output<'a, D>(pub(super) Tensor<'a, D>);

impl<'a, D> Output<'a, D> {
    /// The same bits as another type of the same size.
    #[inline(always)]
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        self.0.retyped(dtype).map(Self)
    }

    /// The elements of a contiguous tensor that has a host address.
    #[inline(always)]
    pub fn values<T: Element>(self) -> Result<&'a mut [T]> {
        // SAFETY: the memory is aligned and writable for the call, and this is the only way to it:
        // each output is handed out once, and is used up here.
        self.0.dense().map(|elements| unsafe { &mut *elements })
    }

    /// The memory that a strided tensor's elements lie in, and the position of index zero in it.
    /// What lies between the elements must be left as it is.
    #[inline(always)]
    pub fn span<T: Element>(self) -> Result<(&'a mut [T], usize)> {
        // SAFETY: as in `values`.
        self.0.extent().map(|(elements, origin)| (unsafe { &mut *elements }, origin))
    }
}

impl<'a, D> Deref for Input<'a, D> {
    type Target = Tensor<'a, D>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a, D> Deref for Output<'a, D> {
    type Target = Tensor<'a, D>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
