//! Compiles `kernels.cl`, and queues its functions.

use std::ptr;
use std::sync::Mutex;

use opencl3::kernel::Kernel;
use opencl3::memory::ClMem;
use opencl3::program::Program;
use plugbay_api::kernel::{Call, Tensor};
use plugbay_api::{Code, Error, Result};

use crate::device::OpenCl;
use crate::driver::failure;

/// The size of every work-group. Drivers such as PoCL compile a function again for each new size.
pub const GROUP: usize = 64;
/// The most dimensions that a `Layout` has.
pub const RANK: usize = 8;

/// A function of `kernels.cl`. Its arguments are part of its state, hence the lock.
pub struct Function(Mutex<Kernel>);

impl Function {
    /// The first call on a device compiles all functions as one program, as each build can take a
    /// second.
    pub fn load(device: &OpenCl, name: &str) -> Result<Self> {
        let program = device.program.get_or_init(|| {
            let options = format!("-w -D GROUP={GROUP} -D RANK={RANK}");
            let source = include_str!("kernels.cl");
            Program::create_and_build_from_source(&device.context, source, &options)
                .map_err(|log| Error::new(Code::Internal, log).context("compiling kernels.cl"))
        });
        let kernel = Kernel::create(program.as_ref().map_err(Error::clone)?, name);
        Ok(Self(Mutex::new(kernel.map_err(failure)?)))
    }

    /// Queues the function for `count` work-items, rounded up to whole groups.
    ///
    /// Every function takes `count`, then each tensor as a buffer and an offset, then a struct of
    /// `N` longs.
    ///
    /// # Safety
    /// With these arguments the function stays within the tensors.
    pub unsafe fn launch<const N: usize>(
        &self,
        call: &Call<'_, OpenCl>,
        count: usize,
        tensors: &[Tensor<'_, OpenCl>],
        sizes: [i64; N],
    ) -> Result<()> {
        let (queue, kernel) = (&call.stream()?.0, self.0.lock().unwrap());
        let mut index = 1;
        // SAFETY: the driver checks each argument's size, and copies it. The host keeps the
        // buffers alive until the work is done, and the caller vouches for the rest.
        unsafe {
            kernel.set_arg(0, &(count as i64)).map_err(failure)?;
            for tensor in tensors {
                // An empty tensor has no memory.
                let at = tensor.has_data().then(|| tensor.at()).transpose()?;
                let (buffer, offset) =
                    at.map_or((ptr::null_mut(), 0), |at| (at.memory.buffer.get(), at.offset));
                kernel.set_arg(index, &buffer).map_err(failure)?;
                kernel.set_arg(index + 1, &offset).map_err(failure)?;
                index += 2;
            }
            kernel.set_arg(index, &sizes).map_err(failure)?;
            let items = count.next_multiple_of(GROUP);
            let event =
                queue.enqueue_nd_range_kernel(kernel.get(), 1, ptr::null(), &items, &GROUP, &[]);
            event.map(drop).map_err(failure)
        }
    }
}
