//! Lending a tensor to another library.

use super::{Copying, Format, Location, Managed, Memory, Stream, unshareable};
use crate::device::{CudaStream, Loan};
use crate::dispatch::{Runner, Source};
use crate::{Error, Result, Tensor};

/// What a consumer asks for: the arguments of Python's `__dlpack__`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Which struct to make.
    pub format: Format,
    /// Whether to copy.
    pub copying: Copying,
    /// Where the consumer will read CUDA memory. By default, on the legacy default stream. Host
    /// memory takes no stream, or -1.
    pub stream: Option<Stream>,
    /// Where the memory must be: where it is, which is the default, or [`Location::CPU`].
    pub location: Option<Location>,
}

/// Lends a tensor's memory, with its strides, until the result's deleter is called.
///
/// A tensor never changes, so the consumer must not write to it, unless it asked for a copy. The
/// versioned struct says so in its flags.
///
/// Host memory is waited for. For CUDA memory, the consumer's stream is made to wait. Either way,
/// this waits for any queued op that the tensor depends on and that may meet bad data, and gives
/// that op's error.
///
/// The deleter may be called while the consumer's stream is still reading. If that is not a default
/// stream or the device's own, the deleter waits for the whole GPU.
pub fn export(tensor: &Tensor, options: &ExportOptions) -> Result<Managed> {
    let (view, device) = tensor.concrete()?;
    let own = super::location(device);
    let location = options.location.or(own).ok_or_else(|| {
        unshareable(format!(
            "{device:?} has no native interface by which to share its memory; \
             copy the tensor to the cpu first"
        ))
    })?;
    let is_here = Some(location) == own;
    if !is_here && location != Location::CPU {
        let Location { device_type, device_id } = location;
        return Err(unshareable(format!(
            "the tensor is on {device:?}, not on DLPack's device ({device_type}, {device_id}); \
             move it there first"
        )));
    }
    let reader = match (location.memory()?, options.stream.as_ref().map(Stream::cuda)) {
        (Memory::Cuda(_), named) => named.unwrap_or(Some(CudaStream::LEGACY)),
        (Memory::Host, None | Some(None)) => None,
        (Memory::Host, _) => return Err(Error::invalid("host memory has no stream; give none")),
    };
    let copy = if is_here {
        (options.copying == Copying::Always).then(|| Runner::new(device).duplicate(view))
    } else {
        options.copying.allow(format_args!("the memory of {device:?} is not the host's"))?;
        let (runner, cpu) = (Runner::new(device), device.cpu());
        // A broadcast arrives with its strides, and a consumer may write to a copy.
        Some(runner.send(Source::View(view), cpu).and_then(|sent| {
            if sent.layout.is_contiguous() { Ok(sent) } else { Runner::new(cpu).duplicate(&sent) }
        }))
    };
    let copy = copy.transpose()?;
    let lent = copy.as_ref().unwrap_or(view);
    // SAFETY: a `Stream` keeps its device, or has the promise of `Stream::from_raw`.
    let loan = unsafe { Loan::new(&lent.storage, reader)? };
    Ok(Managed::lend(loan, (lent.dtype, &lent.layout, location), options.format, copy.is_some()))
}
