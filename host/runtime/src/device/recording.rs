//! Launches that a device has recorded, and the memory that each recording keeps.
//!
//! That memory is a cache: a stream has a budget for it, and gives it up when it goes unused or when
//! the device runs short.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use parking_lot::Mutex;
use plugbay_api::raw::{Growable, PlugbayRecorder};

use super::{Instance, Queue, Storage};
use crate::{Code, Error, Result};

/// One stream's recordings keep at most this many bytes, and an eighth of the device's memory.
const MOST_BYTES: u64 = 256 << 20;

thread_local! {
    static IS_UNDER_WAY: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is making a recording. It then frees nothing that another library has lent,
/// whose deleter may wait for the whole device, which CUDA forbids during a capture.
pub(super) fn is_under_way() -> bool {
    IS_UNDER_WAY.get()
}

/// A slot that `recorder_of` has seen is not null.
macro_rules! slot {
    ($instance:expr, $slot:ident) => {
        $instance.recorder.and_then(|table| table.$slot).expect("only a recorder comes here")
    };
}

pub(super) fn recorder_of(instance: &Instance) -> Option<PlugbayRecorder> {
    if !instance.has_streams() || instance.kind.table.copy.is_none() {
        return None;
    }
    // SAFETY: this is the table that the name stands for.
    let table = unsafe { PlugbayRecorder::read(instance.extension("record.v1")?.cast()) };
    table.begin.and(table.end).and(table.replay).and(table.destroy).map(|_| table)
}

/// One stream's recordings.
#[derive(Default)]
pub(super) struct Recordings {
    slots: Mutex<Vec<Weak<RecordingSlot>>>,
    bytes: AtomicU64,
}

/// Where a recording waits between runs. The stream may empty it.
#[derive(Default)]
pub(crate) struct RecordingSlot(Mutex<Option<Recording>>);

impl RecordingSlot {
    pub(crate) fn new(queue: &Queue) -> Arc<Self> {
        let (slot, mut slots) = (Arc::<Self>::default(), queue.recordings.slots.lock());
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push(Arc::downgrade(&slot));
        slot
    }

    pub(crate) fn take(&self) -> Option<Recording> {
        self.0.lock().take()
    }

    pub(crate) fn put(&self, mut recording: Recording) {
        recording.round = recording.queue.cache.get().lock().round;
        let replaced = self.0.lock().replace(recording);
        drop(replaced);
    }
}

impl Queue {
    /// Whether a recording that keeps this much memory would be within the budget.
    pub(crate) fn can_keep_recording(&self, bytes: u64) -> bool {
        let total = self.instance.info.total_memory;
        let budget = if total == 0 { MOST_BYTES } else { MOST_BYTES.min(total / 8) };
        self.recordings.bytes.load(Ordering::Relaxed).saturating_add(bytes) <= budget
    }

    /// Drops the recordings that no run has used since before this round.
    pub(super) fn release_recordings(&self, round: u64) {
        if self.instance.recorder.is_none() || !self.instance.is_ours() {
            return;
        }
        let slots = self.recordings.slots.lock().clone();
        for slot in slots.iter().filter_map(Weak::upgrade) {
            let idle = slot.0.lock().take_if(|recording| recording.round < round);
            drop(idle);
        }
    }
}

/// A recording that is being made.
pub(crate) struct Capture<'a> {
    queue: &'a Arc<Queue>,
    pub stream: *mut c_void,
    scratch: RefCell<Vec<Arc<Storage>>>,
}

impl Capture<'_> {
    /// Scratch memory for one launch, which serves a later one once the caller has dropped it.
    pub(crate) fn scratch(&self, size: usize) -> Result<Arc<Storage>> {
        let mut all = self.scratch.borrow_mut();
        let free = all.iter().filter(|it| Arc::strong_count(it) == 1 && it.size >= size);
        match free.min_by_key(|storage| storage.size) {
            Some(storage) => Ok(Arc::clone(storage)),
            None => Ok(Arc::clone(all.push_mut(Storage::new(self.queue, size)?))),
        }
    }
}

/// The plugin's handle. Drop it only when no replay is queued.
struct Handle(Arc<Instance>, *mut c_void);

// SAFETY: the ABI lets any thread replay and destroy a recording.
unsafe impl Send for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.0.is_ours() {
            let _inside = self.0.enter("its recorder's destroy");
            // SAFETY: the host owns the recording, and its replays have finished.
            unsafe { slot!(self.0, destroy)(self.0.handle, self.1) }
        }
    }
}

/// Launches that can be queued again on one stream.
pub(crate) struct Recording {
    queue: Arc<Queue>,
    /// Gone only while it is dropped.
    handle: Option<Handle>,
    /// What it was made with, and then its kernels' scratch.
    pub memory: Vec<Arc<Storage>>,
    /// The cache's round in which it was last used.
    round: u64,
}

impl Recording {
    /// Records what `launch` queues on the capture's stream, which it may do to `memory`.
    pub(crate) fn new(
        queue: &Arc<Queue>,
        mut memory: Vec<Arc<Storage>>,
        launch: impl FnOnce(&Capture<'_>, &[Arc<Storage>]) -> Result<()>,
    ) -> Result<Self> {
        let (instance, mut stream, mut handle) =
            (&queue.instance, ptr::null_mut(), ptr::null_mut());
        instance.ready()?;
        let inside = instance.enter("its recorder's begin");
        // SAFETY: the instance is open.
        unsafe { instance.check(slot!(instance, begin)(instance.handle, &mut stream))? };
        drop(inside);
        let capture = Capture { queue, stream, scratch: RefCell::default() };
        let under_way = scopeguard::guard(IS_UNDER_WAY.replace(true), |it| IS_UNDER_WAY.set(it));
        let launched = launch(&capture, &memory);
        drop(under_way);
        let inside = instance.enter("its recorder's end");
        // SAFETY: the stream came from `begin`, and is not used again.
        let ended =
            unsafe { instance.check(slot!(instance, end)(instance.handle, stream, &mut handle)) };
        drop(inside);
        let handle = ended.map(|()| Handle(Arc::clone(instance), handle));
        let handle = Some(launched.and(handle)?);
        memory.append(&mut capture.scratch.into_inner());
        let recording = Self { queue: Arc::clone(queue), handle, memory, round: 0 };
        queue.recordings.bytes.fetch_add(recording.bytes(), Ordering::Relaxed);
        if !queue.can_keep_recording(0) {
            return Err(Error::new(Code::ResourceExhausted, "it would keep too much memory"));
        }
        Ok(recording)
    }

    fn bytes(&self) -> u64 {
        self.memory.iter().map(|storage| storage.size as u64).sum()
    }

    /// # Safety
    /// Whatever else the launches used is alive, and is ready in this stream's order.
    pub(crate) unsafe fn replay(&mut self) -> Result<()> {
        let Handle(instance, handle) = self.handle.as_ref().expect("it is not being dropped");
        instance.ready()?;
        let _inside = instance.enter("a replay");
        // SAFETY: the caller's promise. It keeps its own memory, and `&mut` keeps other replays out.
        unsafe {
            instance.check(slot!(instance, replay)(instance.handle, self.queue.stream, *handle))
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.queue.recordings.bytes.fetch_sub(self.bytes(), Ordering::Relaxed);
        self.queue.hold(mem::take(&mut self.handle));
    }
}
