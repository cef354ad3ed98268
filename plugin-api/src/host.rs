//! The host's services: options, logging, the thread pool, and reading any URI.

use std::any::Any;
use std::ffi::c_void;
use std::fmt::Display;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use crate::fs::{Entry, EntryCollector};
use crate::raw::{self, Growable, PlugbayContext, PlugbayHost, PlugbayStr};
use crate::{Code, Error, Result};

/// Reads a slot that every host of this major version fills.
macro_rules! slot {
    ($table:expr, $name:ident) => {
        (*$table).$name.expect(concat!("the host left `", stringify!($name), "` null"))
    };
}
pub(crate) use slot;

/// How much a logged line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Level {
    /// Something failed that no returned error reports.
    Error = raw::PLUGBAY_LOG_ERROR,
    /// Something that the user should see.
    Warning = raw::PLUGBAY_LOG_WARNING,
    /// Shown when the user asks for more.
    Info = raw::PLUGBAY_LOG_INFO,
    /// For the plugin's author.
    Debug = raw::PLUGBAY_LOG_DEBUG,
}

/// The host, as a plugin or one of its instances sees it. Clone it to keep it.
pub struct Host(pub(crate) *const PlugbayHost);

// SAFETY: the slots used here may be called from any thread.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    /// # Safety
    /// `table` came from the host, and outlives the result.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn lent(table: *const PlugbayHost) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(table))
    }

    /// Its table, for a plugin that fills some of the ABI's structs itself.
    #[doc(hidden)]
    pub fn raw(&self) -> *const PlugbayHost {
        self.0
    }

    /// The value of an option that [`Registrar::option`](crate::Registrar::option) declared, if it
    /// is set. A value that does not parse is an error that names the option.
    pub fn option<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        let mut value = PlugbayStr::new(&[]);
        // SAFETY: the table is alive, and the value lasts as long as it does.
        let text = unsafe {
            (slot!(self.0, option)(self.0, key.into(), &mut value) != 0).then(|| value.text())
        };
        let parsed = text.map(|text| text.parse()).transpose();
        parsed.map_err(|error| Error::invalid(format!("option {key} has a bad value: {error}")))
    }

    /// Logs one line under the plugin's name.
    pub fn log(&self, level: Level, message: &str) {
        // SAFETY: the table is alive.
        unsafe { slot!(self.0, log)(self.0, level as u32, message.into()) }
    }

    /// How many threads [`parallel_for`](Self::parallel_for) can use, the caller's included.
    #[inline]
    pub fn thread_count(&self) -> usize {
        // SAFETY: the table is alive.
        unsafe { slot!(self.0, thread_count)(self.0) as usize }
    }

    /// Calls `task` once for each index below `count`, on this thread and the host's pool, and
    /// returns when all have. Tasks must not wait for each other. A task's panic resumes here.
    pub fn parallel_for(&self, count: usize, task: impl Fn(usize) + Sync) {
        struct Job<'a> {
            task: &'a (dyn Fn(usize) + Sync),
            panic: Mutex<Option<Box<dyn Any + Send>>>,
        }

        unsafe extern "C" fn run(job: *mut c_void, index: u64) {
            // SAFETY: `job` is the one below, which outlives the host's `parallel_for`.
            let job = unsafe { &*job.cast::<Job>() };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (job.task)(index as usize))) {
                job.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
            }
        }

        let job = Job { task: &task, panic: Mutex::new(None) };
        let argument = (&raw const job).cast_mut().cast();
        // SAFETY: the table is alive, and `job` may be shared between threads.
        unsafe { slot!(self.0, parallel_for)(self.0, count as u64, Some(run), argument) };
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }

    /// Cuts `items` into chunks of `length`, of which the last may be shorter, and calls `task` with
    /// each chunk's index and the chunk, as [`parallel_for`](Self::parallel_for) does. A `length` of
    /// 0 counts as 1.
    pub fn parallel_chunks<T: Send>(
        &self,
        items: &mut [T],
        length: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunks = items.chunks_mut(length.max(1));
        let (count, chunks) = (chunks.len(), Mutex::new(chunks.enumerate()));
        self.parallel_for(count, |_| {
            let next = chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Some((index, chunk)) = next {
                task(index, chunk);
            }
        });
    }

    /// Opens a file of any scheme for reading.
    pub fn open(&self, context: Context<'_>, uri: &[u8]) -> Result<HostFile> {
        let mut collector = EntryCollector::new();
        let mut handle = ptr::null_mut();
        // SAFETY: the table is alive, and every pointer outlives the call.
        unsafe {
            let open = slot!(self.0, open_uri);
            Error::check(open(
                self.0,
                context.0,
                PlugbayStr::new(uri),
                collector.sink(),
                &mut handle,
            ))?;
        }
        let entry = collector.entries.pop().unwrap_or_default();
        Ok(HostFile { host: self.clone(), handle, entry })
    }
}

impl Clone for Host {
    fn clone(&self) -> Self {
        // SAFETY: the table is alive, and stays so until the clone releases it.
        unsafe { slot!(self.0, retain)(self.0) };
        Self(self.0)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: only clones are dropped, and each has retained the table.
        unsafe { slot!(self.0, release)(self.0) }
    }
}

/// A file that the host opened for a plugin.
pub struct HostFile {
    host: Host,
    handle: *mut c_void,
    entry: Entry,
}

// SAFETY: the host's files may be read by several threads at once, and closed by any.
unsafe impl Send for HostFile {}
// SAFETY: as above.
unsafe impl Sync for HostFile {}

impl HostFile {
    /// Describes the file as it was opened.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// Reads from `offset`. The count is short only at the end of the file.
    pub fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (address, length, mut count) = (buffer.as_mut_ptr().cast(), buffer.len() as u64, 0);
        // SAFETY: the file is open, and the buffer is writable for its length.
        unsafe {
            let read = slot!(self.host.0, read_uri);
            Error::check(read(self.handle, context.0, offset, address, length, &mut count))?;
        }
        Ok(count as usize)
    }
}

impl Drop for HostFile {
    fn drop(&mut self) {
        // SAFETY: the file is open, and nothing else borrows it.
        unsafe { slot!(self.host.0, close_uri)(self.handle) }
    }
}

/// Tells a call that can wait long whether its caller has given up. The default never has.
#[derive(Clone, Copy, Default)]
pub struct Context<'a>(*const PlugbayContext, PhantomData<&'a ()>);

// SAFETY: both slots may be called from any thread.
unsafe impl Send for Context<'_> {}
// SAFETY: as above.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    /// # Safety
    /// `context` is null, or came from the host and outlives the result.
    #[doc(hidden)]
    pub unsafe fn new(context: *const PlugbayContext) -> Self {
        Self(context, PhantomData)
    }

    /// Fails with [`Code::Cancelled`] once the caller has given up. Call it about every 100 ms
    /// while waiting.
    pub fn check(self) -> Result<()> {
        // SAFETY: a context that is not null is alive.
        let cancelled = !self.0.is_null()
            && unsafe {
                PlugbayContext::read(self.0).is_cancelled.is_some_and(|ask| ask(self.0) != 0)
            };
        if cancelled { Err(Error::new(Code::Cancelled, "cancelled")) } else { Ok(()) }
    }

    /// In [`Filesystem::copy`](crate::fs::Filesystem::copy), says how many of the file's bytes have
    /// been copied so far.
    pub fn report_progress(self, bytes: u64) {
        // SAFETY: a context that is not null is alive.
        unsafe {
            if !self.0.is_null()
                && let Some(report) = PlugbayContext::read(self.0).report_progress
            {
                report(self.0, bytes);
            }
        }
    }
}
