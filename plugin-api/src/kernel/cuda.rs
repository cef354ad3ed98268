//! Kernels for another plugin's CUDA device, through its native interface `cuda.v1`.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use super::tensor::misuse;
use super::{Kind, Node, Tensor};
use crate::raw::{Growable, PlugbayCuda};
use crate::{Error, Result};

/// Stands for a device that a kernel reaches through `cuda.v1`.
pub enum CudaDevice {}

impl Kind<CudaDevice> {
    /// The kind `cuda`. Its plugin may load before or after this one.
    pub fn cuda() -> Self {
        Self { native_interface: "cuda.v1".into(), ..Self::own("cuda", 0) }
    }
}

/// A GPU and a stream on it, for the length of a `create` or `compute`. Its primary context is
/// current on this thread.
pub struct Cuda<'a> {
    table: PlugbayCuda,
    device: *mut c_void,
    stream: *mut c_void,
    call: PhantomData<&'a ()>,
}

/// A compiled kernel. It lasts as long as the device, so a node's state may keep it.
#[derive(Clone, Copy, Debug)]
pub struct CudaFunction(*mut c_void);

// SAFETY: it is only a handle, which any thread may launch.
unsafe impl Send for CudaFunction {}
// SAFETY: as above.
unsafe impl Sync for CudaFunction {}

impl<'a> Node<'a, CudaDevice> {
    /// The GPU that this node is on. It fails in `supports`, which has no stream.
    pub fn cuda(&self) -> Result<Cuda<'a>> {
        let (table, device, stream) = self.native();
        if table.is_null() || stream.is_null() {
            return Err(misuse("the GPU can be used only in `create` and `compute`"));
        }
        // SAFETY: every kernel for a `CudaDevice` names `cuda.v1`, so this is that table.
        let table = unsafe { PlugbayCuda::read(table.cast()) };
        Ok(Cuda { table, device, stream, call: PhantomData })
    }
}

fn filled<T>(slot: Option<T>) -> T {
    slot.expect("no slot of cuda.v1 is null")
}

impl<'a> Cuda<'a> {
    /// The device's number, as `cudaSetDevice` takes it.
    pub fn ordinal(&self) -> u32 {
        // SAFETY: the device lasts for the call.
        unsafe { filled(self.table.ordinal)(self.device) }
    }

    /// The `CUcontext`.
    pub fn context(&self) -> *mut c_void {
        // SAFETY: the device lasts for the call.
        unsafe { filled(self.table.context)(self.device) }
    }

    /// The `CUstream` to queue work on.
    pub fn stream(&self) -> *mut c_void {
        // SAFETY: the device and the stream last for the call.
        unsafe { filled(self.table.stream)(self.device, self.stream) }
    }

    /// The device address of the element at index zero, or 0 if the tensor is empty.
    pub fn address(&self, tensor: &Tensor<'a, CudaDevice>) -> Result<u64> {
        if tensor.shape().contains(&0) {
            return Ok(0);
        }
        let (handle, offset) = tensor.handle()?;
        // SAFETY: the handle is a live allocation of this kind of device.
        Ok(unsafe { filled(self.table.address)(self.device, handle) } + offset)
    }

    /// Compiles CUDA C++17, which includes no header, and finds the `extern "C"` kernel `name` in
    /// it. Even when the result is cached this reads the whole source, so call it in `create`.
    pub fn compile(&self, source: &str, name: &str) -> Result<CudaFunction> {
        let (compile, mut function) = (filled(self.table.compile), ptr::null_mut());
        // SAFETY: the device lasts for the call, and the strings are only borrowed.
        unsafe { Error::check(compile(self.device, source.into(), name.into(), &mut function))? };
        Ok(CudaFunction(function))
    }

    /// Queues a kernel that takes one argument, by value: usually a `#[repr(C)]` struct.
    ///
    /// # Safety
    /// `function` was compiled for this device, its parameter has the layout of `P`, and it touches
    /// only the call's memory: reading inputs, and writing outputs and scratch.
    pub unsafe fn launch<P: Copy>(
        &self,
        function: CudaFunction,
        grid: [u32; 3],
        block: [u32; 3],
        shared_bytes: u32,
        mut argument: P,
    ) -> Result<()> {
        let mut arguments = [(&raw mut argument).cast()];
        // SAFETY: the caller's promise.
        unsafe {
            Error::check(filled(self.table.launch)(
                self.device,
                self.stream,
                function.0,
                grid.as_ptr(),
                block.as_ptr(),
                shared_bytes,
                arguments.as_mut_ptr(),
            ))
        }
    }
}
