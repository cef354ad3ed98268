//! Fills a `PlugbayRecorder` from a safe trait.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use super::{Extension, StreamDevice};
use crate::Result;
use crate::boundary::{borrow, destroy, guard, into_handle};
use crate::raw::{Growable, PlugbayError, PlugbayRecorder};

/// A device that can record launches and queue them again as one, as CUDA graphs do.
///
/// Publish it by returning [`Extension::recorder`] from [`extension`](super::Device::extension),
/// implement [`copy`](StreamDevice::copy), and mark the kernels that only queue work as
/// [`recordable`](crate::kernel::KernelSpec::recordable). If a method fails, the host launches the
/// kernels one by one as before.
pub trait Recorder: StreamDevice {
    /// The host drops it when its replays have finished. The memory that it names may be gone by then.
    type Recording: Send + Sync + 'static;

    /// The host records only where that saves it this many launches for each copy in or out.
    const LAUNCHES_PER_COPY: u64 = 2;

    /// Makes a stream on which kernels' work is recorded, and is not done. Other methods may be
    /// called before [`end`](Self::end), but never with this stream.
    fn begin(&self) -> Result<Self::Stream>;

    /// Gives what a stream from [`begin`](Self::begin) has recorded.
    fn end(&self, stream: Self::Stream) -> Result<Self::Recording>;

    /// Queues the recorded work, on whatever its memory holds by then. Earlier replays may still be
    /// queued on this stream.
    fn replay(&self, stream: &Self::Stream, recording: &Self::Recording) -> Result<()>;
}

impl<D: Recorder> Extension<'_, D> {
    /// The device's [`Recorder`], if `name` asks for that.
    pub fn recorder(name: &str) -> Option<Self> {
        let table: &'static _ = &const {
            PlugbayRecorder {
                launches_per_copy: D::LAUNCHES_PER_COPY,
                begin: Some(begin::<D>),
                end: Some(end::<D>),
                replay: Some(replay::<D>),
                destroy: Some(destroy_recording::<D>),
                ..Growable::EMPTY
            }
        };
        (name == "record.v1").then_some(Self(ptr::from_ref(table).cast(), PhantomData))
    }
}

unsafe extern "C" fn begin<D: Recorder>(
    device: *mut c_void,
    stream: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<D>(device).begin().map(|made| stream.write(into_handle(made))) })
}

unsafe extern "C" fn end<D: Recorder>(
    device: *mut c_void,
    stream: *mut c_void,
    recording: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract. `begin` boxed the stream, and the host has given it up.
    guard(|| unsafe {
        let stream = *Box::from_raw(stream.cast());
        borrow::<D>(device).end(stream).map(|made| recording.write(into_handle(made)))
    })
}

unsafe extern "C" fn replay<D: Recorder>(
    device: *mut c_void,
    stream: *mut c_void,
    recording: *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<D>(device).replay(borrow(stream), borrow(recording)) })
}

unsafe extern "C" fn destroy_recording<D: Recorder>(_: *mut c_void, recording: *mut c_void) {
    // SAFETY: the slot's contract.
    unsafe { destroy::<D::Recording>(recording) }
}
