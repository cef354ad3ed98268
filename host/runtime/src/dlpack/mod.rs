//! Sharing tensors with other libraries by [DLPack](https://dmlc.github.io/dlpack/latest/), with no copy
//! where that is safe.
//!
//! It works on every device that publishes the native interface `host.v1` or `cuda.v1`.
//!
//! ```
//! use plugbay::{Runtime, dlpack};
//!
//! let cpu = Runtime::new()?.device("cpu:0")?;
//! let tensor = cpu.tensor_of(&[2], [1.0_f32, 2.0])?;
//!
//! // `into_raw` and `from_raw` would carry it to and from another library.
//! let managed = dlpack::export(&tensor, &dlpack::ExportOptions::default())?;
//! let same = dlpack::import(&cpu, managed, dlpack::Copying::Never)?;
//! assert_eq!(same.to_array()?.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), plugbay::Error>(())
//! ```

mod export;
mod import;
mod managed;

use std::fmt;

pub use export::{ExportOptions, export, export_array};
pub use import::import;
pub use managed::{Format, Managed};

use crate::device::CudaStream;
use crate::{Code, Device, Error, Result, Runtime};

/// Whether an exchange may copy the elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Copying {
    /// Only if they cannot be shared.
    #[default]
    IfNeeded,
    /// If they cannot be shared, that is [`Code::FailedPrecondition`].
    Never,
    /// The result shares nothing with the original.
    Always,
}

impl Copying {
    /// Fails if a copy, which is needed for this reason, is not allowed.
    fn allow(self, reason: fmt::Arguments<'_>) -> Result<()> {
        if self != Self::Never {
            return Ok(());
        }
        Err(unshareable(format!("{reason}, so the tensor cannot be shared; allow a copy")))
    }
}

fn unshareable(message: String) -> Error {
    Error::new(Code::FailedPrecondition, message)
}

/// Where memory is: DLPack's `DLDevice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Location {
    /// A `DLDeviceType`: 1 for the CPU, 2 for CUDA.
    pub device_type: i32,
    /// Which device of that type.
    pub device_id: i32,
}

/// The kinds of memory that a native interface reaches.
#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Host,
    Cuda(u32),
}

impl Location {
    /// The host's memory.
    pub const CPU: Self = Self { device_type: 1, device_id: 0 };
    const CUDA: i32 = 2;
    const CUDA_PINNED: i32 = 3;
    const ROCM_PINNED: i32 = 11;
    const CUDA_MANAGED: i32 = 13;

    fn memory(self) -> Result<Memory> {
        match (self.device_type, u32::try_from(self.device_id)) {
            (1 | Self::CUDA_PINNED | Self::ROCM_PINNED, _) => Ok(Memory::Host),
            (Self::CUDA | Self::CUDA_MANAGED, Ok(ordinal)) => Ok(Memory::Cuda(ordinal)),
            _ => Err(Error::unimplemented(format!(
                "DLPack's device ({}, {}) is neither the CPU nor a CUDA GPU; move the tensor to one",
                self.device_type, self.device_id
            ))),
        }
    }
}

/// The stream on which a consumer will use a CUDA tensor, numbered as in the Python array API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    number: i64,
    /// What keeps it alive, if it is the runtime's own.
    _device: Option<Device>,
}

impl Stream {
    /// 1 is CUDA's legacy default stream, 2 the calling thread's default stream, and a larger number
    /// a `CUstream`. With -1, nothing is ordered: that is left to the consumer.
    ///
    /// # Safety
    /// A `CUstream` is alive, and in the primary context of the tensor's GPU, at each export that it
    /// is given to.
    pub unsafe fn from_raw(stream: i64) -> Result<Self> {
        if stream == -1 || stream > 0 {
            return Ok(Self { number: stream, _device: None });
        }
        Err(Error::invalid(format!(
            "{stream} is not a stream; give 1 for CUDA's legacy default stream, 2 for the per-thread \
             one, a CUstream, or -1 for none"
        )))
    }

    /// Its number.
    pub fn into_raw(self) -> i64 {
        self.number
    }

    fn cuda(&self) -> Option<CudaStream> {
        usize::try_from(self.number).ok().map(CudaStream)
    }
}

/// Where a device's memory is, unless it has no native interface by which to share it. A wrapper
/// answers for its first member.
pub fn location(device: &Device) -> Option<Location> {
    let instance = &device.queue().instance;
    match instance.cuda_ordinal() {
        Some(ordinal) => Some(Location { device_type: Location::CUDA, device_id: ordinal as i32 }),
        None => instance.has_host_memory().then_some(Location::CPU),
    }
}

/// The stream to name to a producer, so that it makes a tensor ready for [`import`] on this device.
/// Only a CUDA device has one. Its number is good for as long as this or the device lasts.
pub fn stream(device: &Device) -> Option<Stream> {
    let number = device.queue().cuda_stream()?.0 as i64;
    Some(Stream { number, _device: Some(device.clone()) })
}

/// The device that uses memory at this location in place: `cpu:0` or `cuda:N`.
pub fn device(runtime: &Runtime, location: Location) -> Result<Device> {
    match location.memory()? {
        Memory::Host => runtime.device("cpu:0").map(|device| device.cpu().clone()),
        Memory::Cuda(ordinal) => runtime.device(&format!("cuda:{ordinal}")),
    }
}
