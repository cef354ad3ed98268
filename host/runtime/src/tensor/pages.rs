//! Memory for one large weight, which can move to an unlinked temporary file and keep its address.
//!
//! A model must keep a weight that a kernel has repacked or a device has taken, for `save` and for
//! later plans. In a file that nobody else can name, it is as safe as in memory and is not resident.

use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{env, ptr, slice};

const HUGE_PAGE: usize = 2 << 20;
/// Half of the mappings that Linux lets a process have by default.
const MOST_MAPPINGS: usize = 32_000;
/// What a spill leaves free on its disk for everything else.
const DISK_RESERVE: u64 = 1 << 30;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A mapping of its own, so that dropping it gives the memory back to the system.
pub(crate) struct Pages {
    start: *mut u8,
    size: usize,
    is_spilled: AtomicBool,
}

// SAFETY: it owns its mapping, whose content changes only through `&mut self`.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// A weight below this size is not worth a mapping or a file.
    pub(crate) const LEAST: usize = 64 << 10;

    /// Zeros, unless the size is small, or the process has no memory or mappings to spare.
    pub(crate) fn new(size: usize) -> Option<Self> {
        if size < Self::LEAST || MAPPINGS.load(Relaxed) >= MOST_MAPPINGS {
            return None;
        }
        // Huge pages save most of the faults of filling it, but only from an aligned start.
        let slack = if size >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        // SAFETY: it touches no memory of ours.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let length = size.checked_next_multiple_of(page)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let mapped = map(length.checked_add(slack)?, libc::PROT_READ | libc::PROT_WRITE, flags, -1);
        let mapped = mapped.ok()?;
        let lead = mapped.addr().wrapping_neg().checked_rem(slack).unwrap_or(0);
        // SAFETY: every range is within the new mapping, and the advice changes no content. An empty
        // range is refused, and so may the advice be.
        let start = unsafe {
            let start = mapped.byte_add(lead);
            libc::munmap(mapped, lead);
            libc::munmap(start.byte_add(length), slack - lead);
            libc::madvise(start, length, libc::MADV_HUGEPAGE);
            start.cast()
        };
        MAPPINGS.fetch_add(1, Relaxed);
        Some(Self { start, size, is_spilled: AtomicBool::new(false) })
    }

    /// Fills it, which must come before any spill.
    pub(crate) fn fill<T>(&mut self, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        assert!(!*self.is_spilled.get_mut(), "a spilled weight is read-only");
        // SAFETY: the mapping is writable and initialised, and `&mut self` excludes other access.
        fill(unsafe { slice::from_raw_parts_mut(self.start, self.size) })
    }

    /// Takes it out of resident memory, if there is a disk to put it on. Reading it brings it back.
    pub(crate) fn spill(&self) {
        if self.is_spilled.load(Acquire) {
            return self.trim();
        }
        let mut failures = folders().into_iter().map(|folder| self.move_to(folder).err());
        match failures.try_fold(None, |_, failure| failure.map(Some)) {
            None => self.is_spilled.store(true, Release),
            Some(last) => last.into_iter().for_each(|error| {
                tracing::debug!("{} bytes of weights stay in memory: {error}", self.size);
            }),
        }
    }

    /// Drops from resident memory whatever has been read since a spill.
    pub(crate) fn trim(&self) {
        if self.is_spilled.load(Acquire) {
            // SAFETY: the pages are clean ones of a file, so they read the same afterwards.
            unsafe { libc::madvise(self.start.cast(), self.size, libc::MADV_DONTNEED) };
        }
    }

    fn move_to(&self, folder: PathBuf) -> io::Result<()> {
        let mut file = tempfile::tempfile_in(folder)?;
        check_room(&file, self.size as u64)?;
        file.write_all(self.as_ref())?;
        // Mapping straight over the old pages would leave a hole if the filesystem then refused.
        let copy = map(self.size, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd())?;
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are ours. One takes the other's place in a step that no thread can see
        // into, and has the same content, which nothing can change: the file has no name, and its
        // descriptor is closed on return.
        unsafe {
            if libc::mremap(copy, self.size, self.size, flags, self.start) == libc::MAP_FAILED {
                let error = io::Error::last_os_error();
                libc::munmap(copy, self.size);
                return Err(error);
            }
        }
        Ok(())
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping is readable and initialised for as long as `self` lasts.
        unsafe { slice::from_raw_parts(self.start, self.size) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.cast(), self.size) };
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

fn map(length: usize, protection: i32, flags: i32, file: i32) -> io::Result<*mut libc::c_void> {
    // SAFETY: with no address given, it replaces nothing.
    match unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, file, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(start),
    }
}

/// `/var/tmp` comes first because `/tmp` is often held in memory.
fn folders() -> Vec<PathBuf> {
    match env::var_os("TMPDIR").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => vec!["/var/tmp".into(), "/tmp".into()],
    }
}

/// Fails unless `size` more bytes in `file` would save memory and do no harm.
fn check_room(file: &File, size: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    let mut disk = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: each call writes only its last argument, and `fstatfs` fills it if it succeeds.
    let disk = unsafe {
        libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit);
        if libc::fstatfs(file.as_raw_fd(), disk.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        disk.assume_init()
    };
    let refusal = if disk.f_type == libc::TMPFS_MAGIC {
        "the temporary folder is itself in memory"
    } else if disk.f_bavail.saturating_mul(disk.f_bsize as u64) < size + DISK_RESERVE {
        "the temporary folder's disk is nearly full"
    } else if size > limit.rlim_cur {
        // Writing past it would raise SIGXFSZ.
        "the process may not write so large a file"
    } else {
        return Ok(());
    };
    Err(io::Error::other(refusal))
}
