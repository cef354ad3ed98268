//! The extension `record.v1`.

use std::ptr;
use std::sync::Arc;

use plugbay::{Error, Result};
use plugbay_api::raw::{Growable, PlugbayRecorder};

use super::{Device, Handle, Stream};

impl Device {
    pub fn recorder(&self) -> Option<PlugbayRecorder> {
        // SAFETY: this is the table that the name stands for.
        self.extension("record.v1").map(|table| unsafe { PlugbayRecorder::read(table.0.cast()) })
    }
}

pub(crate) struct Recording {
    device: Arc<Device>,
    handle: Handle,
}

impl Stream {
    /// Records the kernels that `launch` calls with this stream. All else that it queues is done.
    pub fn capture<T>(&self, launch: impl FnOnce() -> T) -> Result<(Arc<Recording>, T)> {
        let (device, table) = (&self.device, self.device.recorder().unwrap_or(Growable::EMPTY));
        let (mut stream, mut recording) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the instance is open.
        unsafe { call!(device, table, begin(&mut stream))? };
        *self.recording.lock().unwrap() = Some(Handle(stream));
        let result = launch();
        *self.recording.lock().unwrap() = None;
        // SAFETY: the stream came from `begin`, and is not used again.
        unsafe { call!(device, table, end(stream, &mut recording))? };
        Ok((Arc::new(Recording { device: device.clone(), handle: Handle(recording) }), result))
    }

    /// Queues a recording that it made. The caller keeps the memory and the nodes that this names.
    pub fn replay(&self, recording: &Arc<Recording>) -> Result<()> {
        let table = self.device.recorder().unwrap_or(Growable::EMPTY);
        // SAFETY: the stream and the recording are live, and the recording is held below.
        let queued =
            unsafe { call!(self.device, table, replay(self.handle.0, recording.handle.0)) };
        self.hold(recording.clone());
        queued
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let destroy = self.device.recorder().and_then(|table| table.destroy);
        // SAFETY: a stream holds the recordings whose replays have not finished.
        destroy.inspect(|destroy| unsafe { destroy(self.device.handle.0, self.handle.0) });
    }
}
