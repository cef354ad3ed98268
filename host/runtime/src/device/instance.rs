//! Listing and opening a plugin's devices, and what holds for every call to one.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use plugbay_api::device::DeviceInfo;
use plugbay_api::raw::*;

use super::foreign::Cuda;
use super::recording::recorder_of;
use super::{Queue, Quota, Quotas, required};
use crate::plugin::activity::Inside;
use crate::plugin::{DeviceKind, Generation, PerProcess};
use crate::{Code, Error, Result};

/// Before this, too many of ONNX's ops meant something else for a part to be written in it.
const OLDEST_COMPILER_OPSET: u32 = 13;

/// A device that its plugin has opened. Everything that the device made holds it.
pub(crate) struct Instance {
    pub kind: Arc<DeviceKind>,
    /// Such as `cuda:0`.
    pub name: String,
    pub info: DeviceInfo,
    pub handle: *mut c_void,
    /// `host.v1`, whose `address` is not null.
    pub(super) host_memory: Option<PlugbayHostMemory>,
    /// `cuda.v1`, if it has all the slots that sharing memory takes.
    pub(super) cuda: Option<Cuda>,
    /// `record.v1`, if it has all its slots, and the device has streams and `copy`.
    pub recorder: Option<PlugbayRecorder>,
    /// `compiler.v1`, which has its required slots.
    pub compiler: Option<PlugbayCompiler>,
    /// `remote.v1`, which has all its slots.
    pub remote: Option<PlugbayRemote>,
    /// Set if it serves another process's session, whose new memory must show nobody else's bytes.
    pub quota: Option<Arc<Quota>>,
    /// Its own streams, and those of other instances that have copied from its memory.
    queues: PerProcess<Mutex<Vec<Weak<Queue>>>>,
    born: Generation,
    lost: OnceLock<Error>,
}

// SAFETY: the ABI lets any thread call a device, and several at once.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

/// The devices of a kind. Never empty.
pub(crate) fn list(kind: &DeviceKind) -> Result<Vec<DeviceInfo>> {
    #[repr(C)]
    struct Collector(PlugbayDeviceSink, Vec<DeviceInfo>);

    unsafe extern "C" fn add(sink: *const PlugbayDeviceSink, info: *const PlugbayDeviceInfo) {
        // SAFETY: the sink starts the collector below, and is used by one thread at a time.
        unsafe {
            let given =
                if info.is_null() { Growable::EMPTY } else { PlugbayDeviceInfo::read(info) };
            let mut info = DeviceInfo::new(given.description.text());
            info.total_memory = given.total_memory;
            info.largest_allocation = given.largest_allocation;
            info.alignment = given.alignment.max(8);
            info.own_pool = given.flags & PLUGBAY_DEVICE_OWN_POOL != 0;
            (*sink.cast::<Collector>().cast_mut()).1.push(info);
        }
    }

    let mut collector =
        Collector(PlugbayDeviceSink { add: Some(add), ..Growable::EMPTY }, Vec::new());
    let list = kind.table.list.expect("registration checked this slot");
    let _inside = kind.plugin.enter("list");
    // SAFETY: the sink outlives the call.
    unsafe {
        kind.plugin.check(list(
            kind.table.state,
            kind.plugin.host.raw(),
            (&raw mut collector).cast(),
        ))?
    };
    let problem = match collector.1.iter().find(|info| !info.alignment.is_power_of_two()) {
        Some(info) => Error::invalid(format!(
            "a device's alignment is {}, not a power of two",
            info.alignment
        )),
        None if collector.1.is_empty() => Error::new(Code::NotFound, "it found no device"),
        None => return Ok(collector.1),
    };
    Err(kind.plugin.blame(problem))
}

impl Instance {
    /// Opens a device, which is to be called `name`.
    pub(crate) fn open(
        kind: &Arc<DeviceKind>,
        ordinal: u32,
        name: String,
        quotas: Option<&Quotas>,
    ) -> Result<Arc<Self>> {
        let devices = list(kind)?;
        let Some(info) = devices.get(ordinal as usize).cloned() else {
            let (name, last) = (&kind.name, devices.len() - 1);
            let range = if last == 0 {
                format!("is only {name}:0")
            } else {
                format!("are {name}:0 to {name}:{last}")
            };
            return Err(Error::new(Code::NotFound, format!("there {range}")));
        };
        let mut handle = ptr::null_mut();
        let open = kind.table.open.expect("registration checked this slot");
        let _inside = kind.plugin.enter("open");
        // SAFETY: the ordinal was listed, and the plugin's table outlives the instance.
        unsafe {
            kind.plugin.check(open(
                kind.table.state,
                kind.plugin.host.raw(),
                ordinal,
                &mut handle,
            ))?
        };
        let mut instance = Self {
            kind: Arc::clone(kind),
            name,
            info,
            handle,
            host_memory: None,
            cuda: None,
            recorder: None,
            compiler: None,
            remote: None,
            quota: None,
            queues: PerProcess::default(),
            born: Generation::current(),
            lost: OnceLock::new(),
        };
        // SAFETY: this is the table that the name stands for.
        let table = instance
            .extension("host.v1")
            .map(|table| unsafe { PlugbayHostMemory::read(table.cast()) });
        instance.host_memory = table.filter(|table| table.address.is_some());
        instance.cuda = Cuda::of(&instance);
        instance.recorder = recorder_of(&instance);
        instance.compiler = instance.checked_compiler().map_err(|it| kind.plugin.blame(it))?;
        instance.remote = instance.checked_remote().map_err(|it| kind.plugin.blame(it))?;
        let is_hosts = instance.host_memory.is_some() || kind.name == "cpu";
        let own_memory = if is_hosts { 0 } else { instance.info.total_memory };
        instance.quota = quotas.map(|quotas| quotas.for_device(own_memory));
        Ok(Arc::new(instance))
    }

    fn checked_remote(&self) -> Result<Option<PlugbayRemote>> {
        let Some(table) = self.extension("remote.v1") else { return Ok(None) };
        // SAFETY: this is the table that the name stands for.
        let table = unsafe { PlugbayRemote::read(table.cast()) };
        let PlugbayRemote { status, synchronize, read, plan, report, run, destroy, .. } = table;
        let is_whole =
            status.and(synchronize).and(read).and(plan).and(report).and(run).and(destroy).is_some();
        if is_whole && !self.has_streams() && self.info.own_pool && self.host_memory.is_none() {
            return Ok(Some(table));
        }
        Err(Error::invalid(
            "remote.v1 needs all its slots, and a device with its own pool, no streams and no host.v1",
        ))
    }

    /// Whether it is known to be lost, without waiting to find out.
    pub(crate) fn is_lost(&self) -> bool {
        if let Some(status) = self.remote.and_then(|it| it.status).filter(|_| self.ready().is_ok())
        {
            // SAFETY: the instance is open.
            _ = unsafe { self.check(status(self.handle)) };
        }
        self.lost.get().is_some()
    }

    /// Notes, for the report of a crash, that this thread is in one of its slots.
    #[inline]
    pub(crate) fn enter(&self, slot: &str) -> Option<Inside> {
        self.kind.plugin.enter(slot)
    }

    fn checked_compiler(&self) -> Result<Option<PlugbayCompiler>> {
        let Some(table) = self.extension("compiler.v1") else { return Ok(None) };
        // SAFETY: this is the table that the name stands for.
        let table = unsafe { PlugbayCompiler::read(table.cast()) };
        let slots = [
            ("supports", table.supports.is_some()),
            ("compile", table.compile.is_some()),
            ("run", table.run.is_some()),
        ];
        if let Some((slot, _)) = slots.into_iter().find(|(_, is_filled)| !is_filled) {
            return Err(Error::invalid(format!("its compiler lacks the required slot {slot}")));
        }
        if table.opset < OLDEST_COMPILER_OPSET {
            return Err(Error::invalid(format!(
                "its compiler names opset {}, but must take {OLDEST_COMPILER_OPSET} or later",
                table.opset
            )));
        }
        Ok(Some(table))
    }

    /// Whether work is queued on streams.
    #[inline]
    pub(crate) fn has_streams(&self) -> bool {
        self.kind.table.stream_create.is_some()
    }

    /// Whether the host may use the device's memory directly, at any time.
    #[inline]
    pub(crate) fn is_addressable(&self) -> bool {
        self.host_memory.is_some() && !self.has_streams()
    }

    /// A native interface, valid while `self` is.
    pub(crate) fn extension(&self, name: &str) -> Option<*const c_void> {
        // SAFETY: the instance is open.
        Some(unsafe { self.kind.table.extension?(self.handle, name.into()) })
            .filter(|table| !table.is_null())
    }

    /// Whether this process may call the instance at all. Queued work never survives a fork,
    /// whatever the plugin declares.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.born.is_current() || (self.kind.plugin.may_use(self.born) && !self.has_streams())
    }

    /// Fails if the device can take no more work.
    #[inline(always)]
    pub(crate) fn ready(&self) -> Result<()> {
        if self.is_ours() && self.lost.get().is_none() { Ok(()) } else { Err(self.unready()) }
    }

    #[cold]
    fn unready(&self) -> Error {
        self.lost.get().filter(|_| self.is_ours()).cloned().unwrap_or_else(|| {
            let remedy = match self.cuda {
                Some(_) => "CUDA does not work after that, so start the child with `spawn`",
                None => "open it again in the child",
            };
            let message = format!("{} was opened before the process forked; {remedy}", self.name);
            Error::new(Code::FailedPrecondition, message)
        })
    }

    /// Turns what one of the device's slots returned into a result.
    ///
    /// # Safety
    /// `error` is null, or an error that the plugin has just returned.
    #[inline]
    pub(crate) unsafe fn check(&self, error: *mut PlugbayError) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.kind.plugin.check(error) }.map_err(|error| self.note(error))
    }

    /// As [`check`](Self::check) for an optional slot. Says whether the slot did its job.
    ///
    /// # Safety
    /// As for `check`.
    pub(super) unsafe fn check_optional(&self, error: Option<*mut PlugbayError>) -> Result<bool> {
        // SAFETY: the caller's promise.
        match error.map(|error| unsafe { self.check(error) }) {
            Some(Err(error)) if error.code() != Code::Unimplemented => Err(error),
            outcome => Ok(matches!(outcome, Some(Ok(())))),
        }
    }

    /// Remembers an error that says that the device is lost.
    #[cold]
    pub(crate) fn note(&self, error: Error) -> Error {
        if !error.is_device_lost() {
            return error;
        }
        self.lost.get_or_init(|| error.context(format_args!("{} is lost", self.name))).clone()
    }

    /// Runs a callback of a kernel that uses a native interface, between `enter` and `leave`.
    pub(crate) fn entered<T>(&self, callback: impl FnOnce() -> T) -> Result<T> {
        let table = &self.kind.table;
        // SAFETY: the instance is open, and `leave` follows a successful `enter` on this thread.
        unsafe {
            table.enter.map_or(Ok(()), |enter| self.check(enter(self.handle)))?;
            let result = callback();
            table.leave.inspect(|leave| leave(self.handle));
            Ok(result)
        }
    }

    pub(super) fn allocate(&self, size: u64) -> Result<*mut c_void> {
        let (mut handle, _inside) = (ptr::null_mut(), self.enter("allocate"));
        // SAFETY: the instance is open.
        unsafe { self.check(required!(self, allocate)(self.handle, size, &mut handle))? };
        Ok(handle)
    }

    pub(super) fn free_memory(&self) -> Result<Option<u64>> {
        let (mut bytes, _inside) = (0, self.enter("free_memory"));
        // SAFETY: the instance is open.
        let known = unsafe {
            self.check_optional(
                self.kind.table.free_memory.map(|ask| ask(self.handle, &mut bytes)),
            )?
        };
        Ok(known.then_some(bytes))
    }

    /// Notes a stream that may hold this instance's memory.
    pub(super) fn used_by(&self, queue: &Arc<Queue>) {
        let mut queues = self.queues.get().lock();
        queues.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(queue));
        queues.push(Arc::downgrade(queue));
    }

    /// The streams that may hold this instance's memory.
    pub(super) fn queues(&self) -> Vec<Arc<Queue>> {
        self.queues.get().lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(close) = self.kind.table.close.filter(|_| self.is_ours()) {
            let _inside = self.enter("close");
            // SAFETY: everything that the device made held this instance, so all of it is gone.
            unsafe { close(self.handle) }
        }
    }
}
