//! CUDA graphs, which are made by capturing a stream, since cuBLASLt and cuDNN offer no other way.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};
use plugbay_api::Result;

use super::context::{Context, Stream, within};
use super::driver::call;

/// A capture takes milliseconds. One that takes this long may be waiting for the caller, as for a
/// lock that its log takes, and is better spoilt.
const PATIENCE: Duration = Duration::from_secs(10);

/// Work that can be queued any number of times.
pub struct Graph {
    context: Arc<Context>,
    handle: CUgraphExec,
    _life: Arc<()>,
}

// SAFETY: a graph belongs to no thread, and the host launches one from a thread at a time.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Context {
    /// A stream whose work is captured, and not done, until it is given to [`Graph::new`].
    pub fn capture(self: &Arc<Self>) -> Result<Stream> {
        let mut stream = self.stream()?;
        // A kernel may allocate scratch memory or load a module, which the stricter modes forbid.
        // They would also forbid that to other libraries' threads.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        *self.captures.lock() += 1;
        stream.is_capturing = true;
        // SAFETY: the stream is new.
        unsafe { within!(self, cuStreamBeginCapture_v2(stream.handle, mode))? };
        Ok(stream)
    }

    /// Waits for all work in the context. CUDA forbids that during a capture.
    pub fn synchronize(&self) -> Result<()> {
        let mut captures = self.captures.lock();
        self.captures_ended.wait_while_for(&mut captures, |captures| *captures > 0, PATIENCE);
        // SAFETY: it takes no argument.
        unsafe { within!(self, cuCtxSynchronize()) }
    }

    pub(super) fn note_end_of_capture(&self) {
        *self.captures.lock() -= 1;
        self.captures_ended.notify_all();
    }
}

impl Graph {
    /// Ends the capture of a stream from [`Context::capture`].
    pub fn new(stream: Stream) -> Result<Self> {
        let (context, mut captured, mut handle) =
            (&stream.context, ptr::null_mut(), ptr::null_mut());
        let _current = context.current()?;
        // SAFETY: the results have places. What is instantiated does not refer to its source.
        unsafe {
            call!(context.driver, cuStreamEndCapture(stream.handle, &mut captured))?;
            let made = call!(context.driver, cuGraphInstantiateWithFlags(&mut handle, captured, 0));
            let _ = call!(context.driver, cuGraphDestroy(captured));
            made.map(|()| Self {
                context: Arc::clone(context),
                handle,
                _life: Arc::clone(&stream.life),
            })
        }
    }

    /// # Safety
    /// The memory that the captured work uses lasts until it has finished.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { within!(self.context, cuGraphLaunch(self.handle, stream.handle)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this owns the graph. A failure means that the device is lost.
        let _ = unsafe { within!(self.context, cuGraphExecDestroy(self.handle)) };
    }
}
