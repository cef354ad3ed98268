//! A `PlugbayCall`, and the tensors and attributes that messages make of it.

use std::marker::PhantomData;
use std::{ptr, slice};

use bytes::Bytes;
use plugbay_api::boundary::borrow;
use plugbay_api::kernel::Attribute;
use plugbay_api::raw::{self, Growable, PlugbayAttribute, PlugbayCall, PlugbayTensor};
use plugbay_api::{DType, Error, Result};

use crate::connection::unexpected;
use crate::protocol::{self, Op, Tensor, decode_dtype, encode_dtype};
use crate::session::Buffer;

/// A call that lasts for `'a`.
pub(crate) struct Call<'a> {
    address: *const PlugbayCall,
    pub raw: PlugbayCall,
    lent: PhantomData<&'a ()>,
}

/// One of its arguments, or a weight.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a>(PlugbayTensor, PhantomData<&'a ()>);

impl<'a> Call<'a> {
    /// # Safety
    /// The host made `call` for a callback that lasts for `'a`, on this thread.
    pub(crate) unsafe fn new(call: *const PlugbayCall) -> Self {
        // SAFETY: the caller's promise.
        Self { address: call, raw: unsafe { PlugbayCall::read(call) }, lent: PhantomData }
    }

    fn list(&self, first: *const *const PlugbayTensor, count: u32) -> Vec<Option<Argument<'a>>> {
        // SAFETY: this is one of the call's arrays, whose tensors are null or last for the call.
        unsafe { raw::array(first, count.into()).iter().map(|&it| Argument::new(it)).collect() }
    }

    pub(crate) fn inputs(&self) -> Vec<Option<Argument<'a>>> {
        self.list(self.raw.inputs, self.raw.input_count)
    }

    pub(crate) fn outputs(&self) -> Vec<Option<Argument<'a>>> {
        self.list(self.raw.outputs, self.raw.output_count)
    }

    /// The op `named`, with this call's attributes and with its inputs as descriptions or values;
    /// and the data of those values.
    pub(crate) fn preview(&self, named: &Op) -> (Op, Vec<u8>) {
        let copy = |&attribute: &*const PlugbayAttribute| {
            // SAFETY: the attributes last for the call.
            let (name, value) = unsafe {
                let attribute = PlugbayAttribute::read(attribute);
                (attribute.name.text(), Attribute::from_raw(&attribute))
            };
            (value != Attribute::Absent).then(|| protocol::Attribute::new(name, value))
        };
        // SAFETY: as above.
        let attributes =
            unsafe { raw::array(self.raw.attributes, self.raw.attribute_count.into()) };
        let mut data = Vec::new();
        let input = |input: Option<Argument<'_>>| {
            let Some(input) = input else { return Tensor::default() };
            let values = input.values().filter(|_| !input.is_on_device());
            data.extend_from_slice(values.unwrap_or_default());
            Tensor { in_data: values.is_some(), ..input.described() }
        };
        let op = Op {
            attributes: attributes.iter().filter_map(copy).collect(),
            inputs: self.inputs().into_iter().map(input).collect(),
            outputs: vec![Tensor::default(); self.raw.output_count as usize],
            ..named.clone()
        };
        (op, data)
    }

    /// States the type of an output, and gives the output unless this is `infer`.
    pub(crate) fn define(&self, index: usize, ty: &Tensor) -> Result<Option<Argument<'a>>> {
        let define = self.raw.define_output.ok_or_else(|| unexpected("an output to define"))?;
        let (dtype, rank) = (decode_dtype(ty.dtype).into(), ty.shape.len() as u64);
        let (shape, mut output) = (ty.shape.as_ptr(), ptr::null());
        // SAFETY: a call stays on its thread, the host checks the type, and the output lasts.
        unsafe {
            Error::check(define(self.address, index as u32, dtype, rank, shape, &mut output))?;
            Ok(Argument::new(output))
        }
    }
}

impl<'a> Argument<'a> {
    /// # Safety
    /// `tensor` is null, or the host made it and it lasts for `'a`.
    pub(crate) unsafe fn new(tensor: *const PlugbayTensor) -> Option<Self> {
        // SAFETY: the caller's promise.
        (!tensor.is_null()).then(|| Self(unsafe { Growable::read(tensor) }, PhantomData))
    }

    pub(crate) fn shape(&self) -> &'a [i64] {
        // SAFETY: the array lasts for the call.
        unsafe { raw::array(self.0.shape, self.0.rank) }
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.0.flags & raw::PLUGBAY_TENSOR_ON_DEVICE != 0
    }

    fn is_contiguous(&self) -> bool {
        self.0.flags & raw::PLUGBAY_TENSOR_CONTIGUOUS != 0
    }

    /// The bytes that its elements take. Every size is known.
    pub(crate) fn size(&self) -> usize {
        let count = self.shape().iter().fold(1_usize, |count, &it| count.wrapping_mul(it as usize));
        match self.0.dtype.bits {
            4 => count.div_ceil(2),
            _ => count * DType::from(self.0.dtype).size(),
        }
    }

    /// Its elements, if they are contiguous and this process can address them, or there are none.
    pub(crate) fn values(&self) -> Option<&'a [u8]> {
        if self.shape().contains(&0) && self.shape().iter().all(|&size| size >= 0) {
            return Some(&[]);
        }
        // SAFETY: contiguous elements at `data` are readable for the call.
        let bytes = || unsafe { slice::from_raw_parts(self.0.data.cast(), self.size()) };
        (self.is_contiguous() && !self.0.data.is_null()).then(bytes)
    }

    /// # Safety
    /// It is an output, and nothing else that this gave is in use.
    pub(crate) unsafe fn values_mut(&self) -> Option<&'a mut [u8]> {
        let length = self.values()?.len();
        if length == 0 {
            return Some(&mut []);
        }
        // SAFETY: the caller's promise. An output is writable.
        Some(unsafe { slice::from_raw_parts_mut(self.0.data.cast(), length) })
    }

    pub(crate) fn described(&self) -> Tensor {
        let dtype = encode_dtype(self.0.dtype.into());
        Tensor { dtype, shape: self.shape().into(), ..Tensor::default() }
    }

    /// Its buffer, and the offset into that, unless it has no memory on the device.
    ///
    /// # Safety
    /// The call is on a proxy's device.
    pub(crate) unsafe fn place(&self) -> Option<(&'a Buffer, u64)> {
        // SAFETY: such a device's handles are buffers.
        self.is_on_device().then(|| (unsafe { borrow(self.0.handle) }, self.0.offset))
    }

    /// As a view of its buffer. An empty one needs none.
    ///
    /// # Safety
    /// As for [`place`](Self::place).
    pub(crate) unsafe fn view(&self) -> Tensor {
        // SAFETY: the caller's promise.
        let Some((buffer, offset)) = (unsafe { self.place() }) else { return self.described() };
        // SAFETY: the array lasts for the call.
        let strides = unsafe { raw::array(self.0.strides, self.0.rank) };
        let strides = if self.is_contiguous() { Vec::new() } else { strides.into() };
        Tensor { buffer: buffer.id(), offset, strides, ..self.described() }
    }

    /// As [`view`](Self::view), for work that is about to change the buffer.
    ///
    /// # Safety
    /// As for [`place`](Self::place).
    pub(crate) unsafe fn target(&self) -> Tensor {
        // SAFETY: the caller's promise.
        unsafe {
            self.place().inspect(|(buffer, _)| buffer.set_local(Bytes::new(), None));
            self.view()
        }
    }
}
