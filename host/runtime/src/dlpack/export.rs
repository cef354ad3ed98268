//! Lending a tensor to another library.

use std::ops::Range;
use std::slice;

use bytes::Bytes;

use super::{Copying, Format, Location, Managed, Memory, Stream, unshareable};
use crate::device::{CudaStream, Loan, Provenance};
use crate::kernels::Source;
use crate::tensor::View;
use crate::{Array, Error, Result, Tensor};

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
/// A tensor never changes, so the consumer must not write to it, unless it is a copy. The versioned
/// struct says so in its flags, which some consumers ignore. So a copy is lent if anything else has
/// the memory, such as a model, a tape, an [`Array`], a view or a clone of the tensor; and always in
/// the legacy struct, which has no flags. Memory that was imported as writable needs no copy.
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
    let context = device.context();
    let copy = if is_here {
        let obstacle = || harm(tensor, view, options.format);
        // SAFETY: a `Stream` keeps its device, or has the promise of `Stream::from_raw`.
        let lend = || unsafe { lend(view, reader, &obstacle, options.copying) };
        if options.copying != Copying::Always
            && let Some(loan) = lend()?
        {
            let described = (view.dtype, &view.layout, location);
            return Ok(Managed::lend(loan, described, options.format, false));
        }
        context.duplicate(view)?
    } else {
        options.copying.allow(format_args!("the memory of {device:?} is not the host's"))?;
        let sent = context.send(Source::View(view), device.cpu().target())?;
        // A broadcast arrives with its strides, and a consumer may write to a copy.
        if sent.layout.is_contiguous() { sent } else { device.cpu().context().duplicate(&sent)? }
    };
    // SAFETY: as above.
    let loan = unsafe { Loan::new(&copy.storage, reader)? };
    Ok(Managed::lend(loan, (copy.dtype, &copy.layout, location), options.format, true))
}

/// Why a write to a tensor's memory by a consumer of this format would do harm, if it would.
fn harm(tensor: &Tensor, view: &View, format: Format) -> Option<&'static str> {
    match format {
        _ if view.layout.count() == 0 || view.storage.is(Provenance::WritableImport) => None,
        Format::Legacy => Some("legacy DLPack cannot say that memory is read-only"),
        _ if view.storage.has_one_holder() && tensor.is_sole_handle() => None,
        _ => Some("a model, a tape, a mapped file or another tensor or array has its memory"),
    }
}

/// Lends a view's own memory, unless there is an `obstacle` and a copy is allowed.
///
/// # Safety
/// As for [`Loan::new`].
unsafe fn lend(
    view: &View,
    reader: Option<CudaStream>,
    obstacle: &dyn Fn() -> Option<&'static str>,
    copying: Copying,
) -> Result<Option<Loan>> {
    // SAFETY: the caller's promise.
    let loan = obstacle().is_none().then(|| unsafe { Loan::new(&view.storage, reader) });
    let loan = loan.transpose()?;
    // Another thread may have taken hold of it before the loan began.
    match obstacle() {
        Some(reason) => copying.allow(format_args!("{reason}")).map(|()| None),
        None => Ok(loan),
    }
}

/// A range of lent memory that the host can address, as the owner of a `Bytes`.
struct Lent(Loan, Range<usize>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is in the storage and not empty, and the loan keeps that.
        unsafe { slice::from_raw_parts(self.0.address().add(self.1.start), self.1.len()) }
    }
}

/// A tensor's values for NumPy. That obeys the read-only flag, so users' views of one tensor all share
/// its memory. The runtime's own is still copied, since the array may be passed on to PyTorch.
#[doc(hidden)]
pub fn export_array(tensor: &Tensor, copying: Copying) -> Result<Array> {
    let Ok((view, device)) = tensor.concrete() else {
        let constant = tensor.to_array()?;
        copying.allow(format_args!("it is a constant of a trace"))?;
        return Array::from_bytes(constant.dtype(), constant.shape(), constant.bytes().to_vec());
    };
    if view.layout.count() == 0 {
        return tensor.to_array();
    }
    if !device.queue().instance.is_addressable() || !view.layout.is_contiguous() {
        copying.allow(format_args!("it is not contiguous in the host's memory"))?;
        return tensor.to_array();
    }
    let obstacle =
        || harm(tensor, view, Format::Versioned).filter(|_| !view.storage.has_only_users());
    // SAFETY: there is no stream.
    match unsafe { lend(view, None, &obstacle, copying)? } {
        Some(loan) => {
            Array::from_bytes(view.dtype, view.shape(), Bytes::from_owner(Lent(loan, view.bytes())))
        }
        None => device.context().duplicate(view)?.to_array(),
    }
}
