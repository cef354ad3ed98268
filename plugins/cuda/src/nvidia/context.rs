//! A device's primary context, and the memory, streams, events and modules that live in it.
//!
//! The context is pushed for each call and popped after it, so the thread is left as it was found.
//! Others in the process, such as PyTorch, keep their own idea of the current device there.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUcontext, CUevent, CUfunction, CUmodule, CUresult, CUstream};
use parking_lot::{Condvar, Mutex};
use plugbay_api::{Code, Error, Result};

use super::driver::{Card, Driver, call};

pub struct Context {
    pub(super) driver: Driver,
    pub card: Card,
    pub handle: CUcontext,
    /// The devices that direct access has been asked for.
    peers: Mutex<Vec<i32>>,
    /// Untimed events that can be recorded again.
    spare_events: Mutex<Vec<CUevent>>,
    /// How many streams are being captured.
    pub(super) captures: Mutex<usize>,
    pub(super) captures_ended: Condvar,
}

/// Enough for the events that a few streams have in flight.
const MOST_SPARE_EVENTS: usize = 64;

thread_local! {
    /// How many pushes this thread has yet to pop, and their context if all are of one.
    static PUSHED: Cell<(u32, CUcontext)> = const { Cell::new((0, ptr::null_mut())) };
}

/// All of a launch but its function and arguments.
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// The kernel calls `await_last_launch`, and so may start before the one before it has ended.
    pub awaits_last_launch: bool,
}

/// Proof that a context is current on this thread, until it is dropped.
pub struct Current<'a> {
    pub(super) context: &'a Context,
    is_pushed: bool,
    thread: PhantomData<*const ()>,
}

pub struct Memory {
    context: Arc<Context>,
    pub address: u64,
}

pub struct Stream {
    pub(super) context: Arc<Context>,
    pub handle: CUstream,
    /// It is from [`Context::capture`].
    pub is_capturing: bool,
    /// Lasts as long as the stream, or the graph that it becomes.
    pub(super) life: Arc<()>,
}

pub struct Event {
    context: Arc<Context>,
    handle: CUevent,
    is_timed: bool,
}

pub struct Module {
    context: Arc<Context>,
    handle: CUmodule,
}

/// A kernel. It lasts as long as its module.
#[derive(Clone, Copy)]
pub struct Function(pub CUfunction);

macro_rules! thread_safe {
    ($($type:ty),*) => {$(
        // SAFETY: the driver lets any thread use a handle, and several at once.
        unsafe impl Send for $type {}
        // SAFETY: as above.
        unsafe impl Sync for $type {}
    )*};
}
thread_safe!(Context, Stream, Event, Module, Function);

/// Calls the driver with a context current.
macro_rules! within {
    ($context:expr, $($call:tt)*) => {
        $context.current().and_then(|current| call!(current.context.driver, $($call)*))
    };
}
pub(super) use within;

impl Context {
    pub fn retain(driver: Driver, card: Card) -> Result<Arc<Self>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the card is the driver's, and dropping the context releases it.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, card.handle))? };
        let (peers, spare_events, captures, captures_ended) = Default::default();
        Ok(Arc::new(Self { driver, card, handle, peers, spare_events, captures, captures_ended }))
    }

    /// Pushes the context, unless a call further up this thread's stack has.
    pub fn current(&self) -> Result<Current<'_>> {
        if PUSHED.get().1 == self.handle {
            return Ok(Current { context: self, is_pushed: false, thread: PhantomData });
        }
        self.pushed()
    }

    /// For a call that another plugin's kernel can lead to, which may have changed the context.
    pub fn pushed(&self) -> Result<Current<'_>> {
        self.push().map(|()| Current { context: self, is_pushed: true, thread: PhantomData })
    }

    pub fn push(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle))? };
        let (depth, only) = PUSHED.get();
        PUSHED.set((
            depth + 1,
            if depth == 0 || only == self.handle { self.handle } else { ptr::null_mut() },
        ));
        Ok(())
    }

    /// Undoes this thread's last [`push`](Self::push).
    pub fn pop(&self) {
        // SAFETY: the result has a place.
        unsafe { (self.driver.functions.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        PUSHED.set(match PUSHED.get() {
            (..=1, _) => (0, ptr::null_mut()),
            (depth, only) => (depth - 1, only),
        });
    }

    pub fn allocate(self: &Arc<Self>, size: u64) -> Result<Memory> {
        let (_pushed, mut address) = (self.pushed()?, 0);
        // SAFETY: the result has a place.
        unsafe { within!(self, cuMemAlloc_v2(&mut address, size as usize))? };
        Ok(Memory { context: Arc::clone(self), address })
    }

    pub fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the results have places.
        unsafe { within!(self, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free as u64)
    }

    pub fn allocate_pinned(&self, size: usize) -> Result<NonNull<[u8]>> {
        let mut address = ptr::null_mut();
        // SAFETY: the result has a place.
        unsafe {
            within!(self, cuMemHostAlloc(&mut address, size, sys::CU_MEMHOSTALLOC_PORTABLE))?
        };
        (NonNull::new(address.cast()).map(|address| NonNull::slice_from_raw_parts(address, size)))
            .ok_or_else(|| Error::new(Code::ResourceExhausted, "no memory could be pinned"))
    }

    /// # Safety
    /// `memory` is from [`allocate_pinned`](Self::allocate_pinned), and is no longer used.
    pub unsafe fn free_pinned(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        let _ = unsafe { within!(self, cuMemFreeHost(memory.as_ptr().cast())) };
    }

    /// A stream that does not wait for the default one, which other libraries fill.
    pub fn stream(self: &Arc<Self>) -> Result<Stream> {
        let (mut handle, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the result has a place.
        unsafe { within!(self, cuStreamCreate(&mut handle, flags as u32))? };
        Ok(Stream { context: Arc::clone(self), handle, is_capturing: false, life: Arc::new(()) })
    }

    /// # Safety
    /// `stream` is a live stream of this context, or stands for a default one.
    unsafe fn record(self: &Arc<Self>, stream: CUstream, timed: bool) -> Result<Event> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let spare = if timed { None } else { self.spare_events.lock().pop() };
        let (_current, mut handle) = (self.current()?, spare.unwrap_or(ptr::null_mut()));
        // SAFETY: the caller's promise, and the event is alive once it is made.
        unsafe {
            if spare.is_none() {
                call!(self.driver, cuEventCreate(&mut handle, flags))?;
            }
            let event = Event { context: Arc::clone(self), handle, is_timed: timed };
            call!(self.driver, cuEventRecord(handle, stream)).map(|()| event)
        }
    }

    /// Makes `later` wait for the work that `earlier` has so far.
    ///
    /// # Safety
    /// Each is a live stream of this context, or stands for a default one.
    pub unsafe fn order(self: &Arc<Self>, earlier: CUstream, later: CUstream) -> Result<()> {
        // SAFETY: the caller's promise. A wait outlasts its event.
        unsafe {
            let event = self.record(earlier, false)?;
            within!(self, cuStreamWaitEvent(later, event.handle, 0))
        }
    }

    /// # Safety
    /// `cubin` is what NVRTC made. The driver reads it with no regard to its length.
    pub unsafe fn load(self: &Arc<Self>, cubin: &[u8]) -> Result<Module> {
        let (_pushed, mut handle) = (self.pushed()?, ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe { within!(self, cuModuleLoadData(&mut handle, cubin.as_ptr().cast()))? };
        Ok(Module { context: Arc::clone(self), handle })
    }

    /// A kernel must ask for more dynamic shared memory than 48 KiB.
    pub fn allow_shared_memory(&self, function: Function, bytes: u32) -> Result<()> {
        let key = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        if bytes <= 48 << 10 {
            return Ok(());
        }
        // SAFETY: the function's module is loaded.
        unsafe { within!(self, cuFuncSetAttribute(function.0, key, bytes as i32)) }
    }

    /// Lets copies from `peer` skip the host's memory, if the two are linked. They work either way.
    fn reach(&self, peer: &Self) {
        let mut peers = self.peers.lock();
        if peers.contains(&peer.card.handle) {
            return;
        }
        peers.push(peer.card.handle);
        let mut linked = 0;
        // SAFETY: both contexts are retained. Someone else may have enabled the access already.
        unsafe {
            let _ = call!(
                self.driver,
                cuDeviceCanAccessPeer(&mut linked, self.card.handle, peer.card.handle)
            );
            if linked != 0 {
                let _ = within!(self, cuCtxEnablePeerAccess(peer.handle, 0));
            }
        }
    }
}

impl Current<'_> {
    /// # Safety
    /// `parameters` points to each of the function's arguments, and they keep it in bounds.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        function: Function,
        launch: &Launch,
        parameters: *mut *mut c_void,
    ) -> Result<()> {
        let (Context { driver, card, .. }, [x, y, z], [width, height, depth]) =
            (self.context, launch.grid, launch.block);
        // SAFETY: zeros are a valid attribute.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        // A capture takes that attribute from CUDA 12.3.
        let is_early =
            launch.awaits_last_launch && card.capability >= 90 && driver.version >= 12_030;
        let configuration = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: width,
            blockDimY: height,
            blockDimZ: depth,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.handle,
            attrs: &mut early,
            numAttrs: is_early.into(),
        };
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            call!(driver, cuLaunchKernelEx(&configuration, function.0, parameters, ptr::null_mut()))
        }
    }
}

impl Stream {
    /// # Safety
    /// Both ranges are valid until the copy has finished.
    pub unsafe fn write(&self, target: u64, source: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            within!(
                self.context,
                cuMemcpyHtoDAsync_v2(target, source.cast(), source.len(), self.handle)
            )
        }
    }

    /// # Safety
    /// Both ranges are valid until the copy has finished.
    pub unsafe fn read(&self, source: u64, target: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            within!(
                self.context,
                cuMemcpyDtoHAsync_v2(target.cast(), source, target.len(), self.handle)
            )
        }
    }

    /// # Safety
    /// Both ranges are valid until the copy has finished, and the source is in `peer`.
    pub unsafe fn copy(
        &self,
        target: u64,
        peer: &Context,
        source: u64,
        length: usize,
    ) -> Result<()> {
        let Self { context, handle, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if peer.handle == context.handle {
                return within!(context, cuMemcpyDtoDAsync_v2(target, source, length, *handle));
            }
            context.reach(peer);
            within!(
                context,
                cuMemcpyPeerAsync(target, context.handle, source, peer.handle, length, *handle)
            )
        }
    }

    pub fn record(&self, timed: bool) -> Result<Event> {
        // SAFETY: the stream is alive.
        unsafe { self.context.record(self.handle, timed) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { within!(self.context, cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }
}

impl Event {
    pub fn is_complete(&self) -> Result<bool> {
        let driver = &self.context.driver;
        // SAFETY: the event is alive, and this call needs no current context.
        match unsafe { (driver.functions.cuEventQuery)(self.handle) } {
            status if status == CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
            status => driver.check("cuEventQuery", status).map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { within!(self.context, cuEventSynchronize(self.handle)) }
    }

    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive.
        unsafe {
            within!(self.context, cuEventElapsedTime(&mut milliseconds, start.handle, self.handle))?
        };
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Module {
    pub fn function(&self, name: &str) -> Result<Function> {
        let symbol = CString::new(name).map_err(|_| Error::invalid("a kernel's name has a NUL"))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is alive.
        unsafe {
            within!(self.context, cuModuleGetFunction(&mut handle, self.handle, symbol.as_ptr()))
        }
        .map(|()| Function(handle))
        .map_err(|error| error.context(format_args!("the kernel {name}")))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        if self.is_pushed {
            self.context.pop();
        }
    }
}

/// A failure is dropped: it means that the device is lost, or that the process is exiting and the
/// driver has shut down, and either way the handle is gone.
macro_rules! release {
    ($($type:ty: $($function:ident($field:ident)),*;)*) => {$(
        impl Drop for $type {
            fn drop(&mut self) {
                // SAFETY: this owns the handle, and no queued work uses it.
                $(let _ = unsafe { within!(self.context, $function(self.$field)) };)*
            }
        }
    )*};
}

release! {
    Memory: cuMemFree_v2(address);
    Module: cuModuleUnload(handle);
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this owns the stream. Destroying it does not stop its work, which must not outlive it.
        unsafe {
            if !self.is_capturing {
                let _ = within!(self.context, cuStreamSynchronize(self.handle));
            }
            let _ = within!(self.context, cuStreamDestroy_v2(self.handle));
        }
        if self.is_capturing {
            self.context.note_end_of_capture();
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let mut spare = self.context.spare_events.lock();
        if !self.is_timed && spare.len() < MOST_SPARE_EVENTS {
            // A wait that is queued for it is for the record that it had then.
            return spare.push(self.handle);
        }
        drop(spare);
        // SAFETY: this owns the event.
        let _ = unsafe { within!(self.context, cuEventDestroy_v2(self.handle)) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for event in std::mem::take(self.spare_events.get_mut()) {
            // SAFETY: nothing else has the event.
            let _ = unsafe { within!(self, cuEventDestroy_v2(event)) };
        }
        // SAFETY: everything in the context held this, so all of it is gone.
        unsafe { (self.driver.functions.cuDevicePrimaryCtxRelease_v2)(self.card.handle) };
    }
}
