//! Borrowing a tensor from another library.

use std::slice;

use bytes::Bytes;

use super::managed::Description;
use super::{Copying, Managed, Memory, unshareable};
use crate::device::{Provenance, Storage};
use crate::kernels::Source;
use crate::tensor::View;
use crate::{Device, Result, Tensor};

/// Makes a tensor on `device` of another library's memory, which the runtime only ever reads.
/// Weights, traces and tapes take a copy of it, so a later write does not reach them.
///
/// Host memory is shared with a device that can use it in place, if its elements are aligned, and is
/// otherwise copied. CUDA memory goes only to its own GPU, and must be ready in the order of that
/// device's [`stream`](super::stream). After a copy, the producer's memory is not read again.
///
/// The deleter is called once, even on failure: when no tensor shares the memory and the work that
/// reads it has finished. On a device with streams that is found out in a later call: at the latest
/// when `device` is synchronized, after any other stream that read it. It may be on any thread, with
/// none of the runtime's locks held.
pub fn import(device: &Device, managed: Managed, copying: Copying) -> Result<Tensor> {
    if device.is_wrapper() {
        let members = device.members();
        if members.len() > 1 {
            copying.allow(format_args!("{device:?} has several members"))?;
        }
        return import(&members[0], managed, copying)?.moved(device);
    }
    let (memory, found) = (managed.location()?.memory()?, managed.describe()?);
    if let Memory::Cuda(ordinal) = memory
        && device.queue().instance.cuda_ordinal() != Some(ordinal)
    {
        return Err(unshareable(format!(
            "the tensor is in the memory of CUDA device {ordinal}, which {device:?} cannot use; \
             import it on cuda:{ordinal}, and then move it"
        )));
    }
    let is_aligned = found.start.addr().is_multiple_of(found.dtype.size());
    if !is_aligned && found.size > 0 {
        copying.allow(format_args!("its {} elements are not aligned", found.dtype))?;
    }
    Ok(device.tensor(match memory {
        _ if found.size == 0 => {
            View::new(device.queue(), found.dtype, found.layout.shape().into())?
        }
        Memory::Host => from_host(device, managed, found, copying)?,
        Memory::Cuda(_) => from_cuda(device, managed, found, is_aligned, copying)?,
    }))
}

fn provenance(managed: &Managed) -> Provenance {
    if managed.is_read_only() { Provenance::ReadOnlyImport } else { Provenance::WritableImport }
}

/// The memory is this device's.
fn from_cuda(
    device: &Device,
    owner: Managed,
    found: Description,
    is_aligned: bool,
    copying: Copying,
) -> Result<View> {
    let (Description { dtype, layout, start, size }, queue) = (found, device.queue());
    let provenance = provenance(&owner);
    // SAFETY: the promise of `Managed::from_raw`, and the contract of `import`.
    let storage = unsafe { Storage::of_cuda_memory(queue, start.addr(), size, owner)? };
    storage.set_provenance(provenance);
    let view = View { dtype, layout, storage };
    let copy = match copying {
        // No kernel may see it, but a plain copy takes any address.
        _ if !is_aligned => view.copy_to(queue)?,
        Copying::Always => device.context().duplicate(&view)?,
        _ => return Ok(view),
    };
    // The producer may write to its memory as soon as it hears that a copy was made.
    drop(view);
    queue.synchronize().map(|()| copy)
}

/// The span of a tensor in the host's memory, as the owner of a `Bytes`.
struct Span {
    start: *const u8,
    size: usize,
    _owner: Managed,
}

// SAFETY: the memory is only read.
unsafe impl Send for Span {}

impl AsRef<[u8]> for Span {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the promise of `Managed::from_raw`.
        unsafe { slice::from_raw_parts(self.start, self.size) }
    }
}

fn from_host(
    device: &Device,
    owner: Managed,
    found: Description,
    copying: Copying,
) -> Result<View> {
    let (Description { dtype, layout, start, size }, queue) = (found, device.queue());
    let provenance = provenance(&owner);
    let bytes = Bytes::from_owner(Span { start, size, _owner: owner });
    if copying != Copying::Always
        && let Some(storage) = Storage::in_place(queue, &bytes, dtype.size())?
    {
        storage.set_provenance(provenance);
        return Ok(View { dtype, layout, storage });
    }
    copying.allow(format_args!("{device:?} cannot use the host's memory in place"))?;
    if layout.is_contiguous() {
        return View::copy_of(queue, dtype, layout.shape(), &bytes);
    }
    // The cpu is synchronous, so the producer's memory is not read after this returns.
    let cpu = device.cpu();
    let storage = Storage::from_bytes(cpu.queue(), &bytes, dtype.size())?;
    let dense = cpu.context().duplicate(&View { dtype, layout, storage })?;
    cpu.context().send(Source::View(&dense), device.target())
}
