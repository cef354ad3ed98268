//! A `PlugbayCall` as each of a kernel's callbacks may use it.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;

use super::tensor::misuse;
use super::{Attribute, Input, Output, Tensor};
use crate::boundary::borrow;
use crate::device::{Device, StreamDevice};
use crate::raw::{self, Growable, PlugbayAttribute, PlugbayCall, PlugbayTensor};
use crate::{DType, Error, Host, Result};

/// One use of an op on a device `D`: its attributes, and descriptions of its inputs and outputs.
pub struct Node<'a, D> {
    pub(super) address: *const PlugbayCall,
    pub(super) raw: PlugbayCall,
    host: ManuallyDrop<Host>,
    call: PhantomData<&'a fn() -> D>,
}

impl<'a, D> Node<'a, D> {
    /// # Safety
    /// The host made `call` for a callback on a `D` that lasts for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(call: *const PlugbayCall) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let raw = PlugbayCall::read(call);
            Self { address: call, raw, host: Host::lent(raw.host), call: PhantomData }
        }
    }

    #[inline(always)]
    fn tensor(
        &self,
        list: *const *const PlugbayTensor,
        count: u32,
        index: usize,
    ) -> Option<Tensor<'a, D>> {
        // SAFETY: `list` is one of the call's arrays, with its count.
        unsafe { Tensor::new(*raw::array(list, count.into()).get(index)?) }
    }

    /// The host, for its thread pool and the plugin's options.
    #[inline(always)]
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The attribute with this name, or [`Attribute::Absent`].
    pub fn attribute(&self, name: &str) -> Attribute<'a> {
        // SAFETY: the attributes last for the call.
        unsafe {
            (raw::array(self.raw.attributes, self.raw.attribute_count.into()).iter())
                .map(|&attribute| PlugbayAttribute::read(attribute))
                .find(|attribute| attribute.name.bytes() == name.as_bytes())
                .map_or(Attribute::Absent, |attribute| Attribute::from_raw(&attribute))
        }
    }

    /// The number of inputs, counting optional ones that were left out before the last.
    #[inline(always)]
    pub fn input_count(&self) -> usize {
        self.raw.input_count as usize
    }

    /// The number of outputs.
    #[inline(always)]
    pub fn output_count(&self) -> usize {
        self.raw.output_count as usize
    }

    /// An input that the form requires.
    #[inline(always)]
    pub fn input(&self, index: usize) -> Result<Input<'a, D>> {
        self.optional_input(index).ok_or_else(|| misuse("no input has that index"))
    }

    /// An input that may have been left out.
    #[inline(always)]
    pub fn optional_input(&self, index: usize) -> Option<Input<'a, D>> {
        let input = Input(self.tensor(self.raw.inputs, self.raw.input_count, index)?);
        let overwritten = index < 64 && self.raw.in_place >> index & 1 != 0;
        Some(if overwritten { input.overwritten() } else { input })
    }

    /// The type and shape of an output.
    #[inline(always)]
    pub fn describe_output(&self, index: usize) -> Result<Tensor<'a, D>> {
        let output = self.tensor(self.raw.outputs, self.raw.output_count, index);
        output.ok_or_else(|| misuse("no output has that index"))
    }

    /// The native interface that the kernel named, and the device instance and stream to pass to it.
    pub fn native(&self) -> (*const c_void, *mut c_void, *mut c_void) {
        (self.raw.native, self.raw.device, self.raw.stream)
    }

    fn allocate(&self, dtype: DType, count: usize) -> Result<Output<'a, D>> {
        let allocate =
            self.raw.allocate.ok_or_else(|| misuse("memory cannot be allocated here"))?;
        let mut memory = ptr::null();
        // SAFETY: a node stays on the calling thread, and the new tensor lasts for the call.
        unsafe {
            Error::check(allocate(self.address, dtype.into(), count as u64, &mut memory))?;
            Tensor::new(memory).map(Output).ok_or_else(|| misuse("the host gave no memory"))
        }
    }

    fn own_stream(&self) -> Result<&'a D::Stream>
    where
        D: StreamDevice,
    {
        if self.raw.stream.is_null() {
            return Err(misuse("the device was not registered with streams"));
        }
        // SAFETY: the call is on a `D`, whose streams are its boxed `Stream`.
        Ok(unsafe { borrow(self.raw.stream) })
    }

    /// Calls `define_output`. In `infer` the host gives no tensor.
    pub(super) fn define(
        &self,
        index: usize,
        dtype: DType,
        shape: &[i64],
    ) -> Result<Option<Tensor<'a, D>>> {
        let define =
            self.raw.define_output.ok_or_else(|| misuse("it did not declare `defines_outputs`"))?;
        let (index, rank) = (u32::try_from(index).unwrap_or(u32::MAX), shape.len() as u64);
        let mut output = ptr::null();
        // SAFETY: a node stays on the calling thread, and the new tensor lasts for the call.
        unsafe {
            Error::check(define(
                self.address,
                index,
                dtype.into(),
                rank,
                shape.as_ptr(),
                &mut output,
            ))?;
            Ok(Tensor::new(output))
        }
    }
}

impl<'a, D: Device> Node<'a, D> {
    /// The kernel's own device.
    #[inline(always)]
    pub fn device(&self) -> &'a D {
        // SAFETY: the host binds a kernel with no native interface only to its own plugin's kind,
        // whose instances are boxed `D`s.
        unsafe { borrow(self.raw.device) }
    }
}

/// A node being prepared for a device. Its constant inputs are lent with their data.
pub struct Setup<'a, D> {
    pub(super) node: Node<'a, D>,
    pub(super) consumed: Cell<u64>,
}

impl<'a, D> Setup<'a, D> {
    /// Allocates `count` elements that last as long as the node. [`Call::retained`] gives them
    /// back, in the order that they were allocated.
    pub fn retain(&self, dtype: DType, count: usize) -> Result<Output<'a, D>> {
        self.node.allocate(dtype, count)
    }

    /// Lets the host free a constant input. `compute` then gets only its description.
    pub fn consume(&self, input: u32) {
        self.consumed.set(self.consumed.get() | 1u64.unbounded_shl(input));
    }

    /// The stream to queue work on.
    pub fn stream(&self) -> Result<&'a D::Stream>
    where
        D: StreamDevice,
    {
        self.node.own_stream()
    }
}

/// One run of a kernel.
pub struct Call<'a, D> {
    node: Node<'a, D>,
    /// Outputs below this index have been handed out.
    next_output: Cell<usize>,
    fault_taken: Cell<bool>,
}

impl<'a, D> Call<'a, D> {
    #[inline(always)]
    pub(crate) fn new(node: Node<'a, D>) -> Self {
        Self { node, next_output: Cell::new(0), fault_taken: Cell::new(false) }
    }

    /// Takes an output. Each can be taken once, in rising order.
    #[inline(always)]
    pub fn output(&self, index: usize) -> Result<Output<'a, D>> {
        if index < self.next_output.get() {
            return Err(misuse("outputs must be taken once each, in rising order"));
        }
        let output = self.node.describe_output(index)?;
        self.next_output.set(index + 1);
        Ok(Output(output))
    }

    /// Allocates and takes an output, for a kernel that declared `defines_outputs`.
    pub fn define_output(
        &self,
        index: usize,
        dtype: DType,
        shape: &[i64],
    ) -> Result<Output<'a, D>> {
        self.node
            .define(index, dtype, shape)?
            .map(Output)
            .ok_or_else(|| misuse("the host gave no output"))
    }

    /// The input, if any, whose memory output 0 is. The output then starts with that input's values,
    /// and the input has no slice of its own.
    #[inline(always)]
    pub fn in_place(&self) -> Option<usize> {
        (self.node.raw.in_place != 0).then(|| self.node.raw.in_place.trailing_zeros() as usize)
    }

    /// Allocates `count` elements that last until this call's work has finished.
    pub fn scratch(&self, dtype: DType, count: usize) -> Result<Output<'a, D>> {
        self.node.allocate(dtype, count)
    }

    /// Memory that [`Setup::retain`] allocated.
    #[inline(always)]
    pub fn retained(&self, index: usize) -> Result<Input<'a, D>> {
        let memory = self.node.tensor(self.node.raw.retained, self.node.raw.retained_count, index);
        memory.map(Input).ok_or_else(|| misuse("no retained memory has that index"))
    }

    /// Takes the zeroed `uint32` that work stores a [`Fault`](super::Fault) in, for a kernel that
    /// declared `faults`.
    pub fn fault(&self) -> Result<Output<'a, D>> {
        // SAFETY: the word is null or lasts for the call.
        let word =
            unsafe { Tensor::new(self.node.raw.fault) }.filter(|_| !self.fault_taken.replace(true));
        word.map(Output)
            .ok_or_else(|| misuse("the fault word needs `faults`, and can be taken once"))
    }

    /// The stream to queue work on.
    #[inline(always)]
    pub fn stream(&self) -> Result<&'a D::Stream>
    where
        D: StreamDevice,
    {
        self.node.own_stream()
    }
}

impl<'a, D> Deref for Setup<'a, D> {
    type Target = Node<'a, D>;

    fn deref(&self) -> &Self::Target {
        &self.node
    }
}

impl<'a, D> Deref for Call<'a, D> {
    type Target = Node<'a, D>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.node
    }
}
