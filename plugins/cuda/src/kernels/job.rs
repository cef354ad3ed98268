//! One call of a kernel, with its device current: its arguments as addresses, and launching.

use std::ffi::c_void;

use plugbay_api::kernel::{Call, Tensor};
use plugbay_api::{Code, DType, Error, Result};

use crate::device::{self, Gpu};
use crate::modules::catalog::Variant;
use crate::modules::parameters::{BLOCK, Shared};
use crate::nvidia::blas::{Addresses, Problem};
use crate::nvidia::context::{Current, Stream};

/// The most bytes in one access.
pub const PACK_BYTES: i64 = 16;

/// The threads that run in step.
pub const WARP: i64 = 32;

/// A kernel: its module, and its name there.
pub type Kernel = (Variant, &'static str);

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

    fn new(tensor: &Tensor<'a, Gpu>) -> Result<Self> {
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

pub fn div_ceil(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

pub struct Job<'a> {
    pub call: &'a Call<'a, Gpu>,
    pub gpu: &'a Gpu,
    stream: &'a Stream,
    current: Current<'a>,
}

impl<'a> Job<'a> {
    pub fn new(call: &'a Call<'a, Gpu>) -> Result<Self> {
        let gpu = call.device();
        Ok(Self { call, gpu, stream: call.stream()?, current: gpu.context.current()? })
    }

    pub fn input(&self, index: usize) -> Result<View<'a>> {
        View::new(&*self.call.input(index)?)
    }

    pub fn optional_input(&self, index: usize) -> Result<View<'a>> {
        self.call.optional_input(index).map_or(Ok(View::ABSENT), |input| View::new(&input))
    }

    /// The only output.
    pub fn output(&self) -> Result<View<'a>> {
        View::new(&self.call.describe_output(0)?)
    }

    /// An integer attribute that is on or off, as 1 or 0.
    pub fn flag(&self, name: &str) -> Result<u32> {
        Ok((self.call.attribute(name).int()? != 0).into())
    }

    pub fn fault(&self) -> Result<u64> {
        Ok(device::address(self.call.fault()?.at()?))
    }

    /// Memory from the host's cache, aligned for packs, that lasts until the work has finished.
    pub fn scratch(&self, bytes: i64) -> Result<u64> {
        let memory = self.call.scratch(DType::U8, (bytes + PACK_BYTES - 1) as usize)?;
        Ok(device::address(memory.at()?).next_multiple_of(PACK_BYTES as u64))
    }

    /// About as many threads as the GPU runs at once.
    pub fn resident_threads(&self) -> i64 {
        self.gpu.context.card.multiprocessors * 2048
    }

    /// Launches at least this many threads, in blocks of `block`.
    pub fn launch<P: Shared>(
        &self,
        (variant, name): Kernel,
        threads: i64,
        block: u32,
        parameters: &P,
    ) -> Result<()> {
        let blocks = i32::try_from(div_ceil(threads, block.into()))
            .map_err(|_| Error::new(Code::OutOfRange, "the input is too large for one launch"))?;
        let function = self.gpu.modules.function(variant, name, P::NAME)?;
        let mut arguments = [(&raw const *parameters).cast::<c_void>().cast_mut()];
        let shape = ([blocks as u32, 1, 1], [block, 1, 1]);
        // SAFETY: the function's name says that it takes a `P`. Launchers fill that from the call's
        // arguments, which the host has checked against the form and keeps until the work is done.
        unsafe { self.current.launch(self.stream, function, shape, 0, arguments.as_mut_ptr()) }
    }

    /// Launches a kernel whose threads share a loop over this many items.
    pub fn launch_loop<P: Shared>(&self, kernel: Kernel, items: i64, parameters: &P) -> Result<()> {
        self.launch(kernel, items.min(16 * self.resident_threads()), BLOCK, parameters)
    }

    /// Queues a product on cuBLASLt, and says whether it took it.
    pub fn blas(&self, problem: &Problem, at: Addresses) -> Result<bool> {
        let scratch = |bytes| self.scratch(bytes as i64);
        // SAFETY: as in `launch`.
        unsafe { self.gpu.blas.multiply(&self.current, self.stream, problem, at, scratch) }
    }
}
