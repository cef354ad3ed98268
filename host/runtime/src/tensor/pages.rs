//! Memory for one large weight, which can move to an unlinked temporary file and keep its address.
//!
//! A model must keep a weight that a kernel has repacked or a device has taken, for `save` and for
//! later plans. In a file that nobody else can name, it is as safe as in memory and is not resident.

use std::fs::File;
use std::io::{self, Write};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{env, ptr, slice};

use crate::plugin::Generation;

const HUGE_PAGE: usize = 2 << 20;
/// The most that an arena maps ahead of need.
const LARGEST_RESERVE: usize = 32 << 20;
/// Half of the mappings that Linux lets a process have by default.
const MOST_MAPPINGS: usize = 32_000;
/// What a spill leaves free on its disk for everything else.
const DISK_RESERVE: u64 = 1 << 30;
/// The filesystems of local disks: ext4, XFS, Btrfs, F2FS, ZFS, bcachefs and OverlayFS. One in memory
/// would save none, and a remote one can lose a write that it has accepted.
const DISKS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630];

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
/// The bytes of all pages that have not been spilled.
static RESIDENT: AtomicUsize = AtomicUsize::new(0);

/// Where the pages of one load come from. They are cut from large mappings, since filling huge pages
/// takes a quarter of the time of filling small ones.
#[derive(Default)]
pub(crate) struct Arena {
    /// The addresses that are mapped and have not been given out.
    unused: Range<usize>,
    taken: usize,
}

impl Arena {
    /// Zeros, unless the size is small, or the process has no memory or mappings to spare.
    pub(crate) fn take(&mut self, size: usize) -> Option<Pages> {
        if size < Pages::LEAST || MAPPINGS.load(Relaxed) >= MOST_MAPPINGS {
            return None;
        }
        // SAFETY: it touches no memory of ours.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let length = size.checked_next_multiple_of(page)?;
        if self.unused.len() < length {
            self.renew(length.max(self.taken.min(LARGEST_RESERVE)))?;
        }
        let start = ptr::with_exposed_provenance_mut(self.unused.start);
        (self.unused.start, self.taken) = (self.unused.start + length, self.taken + length);
        MAPPINGS.fetch_add(1, Relaxed);
        RESIDENT.fetch_add(size, Relaxed);
        Some(Pages { start, size, is_spilled: false.into(), owner: Generation::current() })
    }

    /// Maps `length` bytes, a number of whole pages, in place of what is unused.
    fn renew(&mut self, length: usize) -> Option<()> {
        // A huge page must be aligned.
        let slack = if length >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let (length, flags) = (length.checked_add(slack)?, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let mapped = map(length, flags, -1).ok()?;
        // SAFETY: the pages are ours, and the advice changes no content. It may be refused.
        unsafe { libc::madvise(mapped, length, libc::MADV_HUGEPAGE) };
        let start = mapped.expose_provenance();
        let aligned = start.next_multiple_of(slack.max(1));
        self.replace_unused(start..aligned);
        self.replace_unused(aligned..start + length);
        Some(())
    }

    fn replace_unused(&mut self, unused: Range<usize>) {
        let old = mem::replace(&mut self.unused, unused);
        if !old.is_empty() {
            // SAFETY: those pages are ours, and were never given out.
            unsafe { libc::munmap(ptr::with_exposed_provenance_mut(old.start), old.len()) };
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.replace_unused(0..0);
    }
}

/// Whole pages of its own, so that dropping it gives the memory back to the system.
pub(crate) struct Pages {
    start: *mut u8,
    size: usize,
    is_spilled: AtomicBool,
    owner: Generation,
}

// SAFETY: it owns its mapping, whose content changes only through `&mut self`.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// A weight below this size is not worth a mapping or a file.
    pub(crate) const LEAST: usize = 64 << 10;

    /// The bytes that all of this process's loads hold in memory.
    pub(crate) fn resident() -> usize {
        RESIDENT.load(Relaxed)
    }

    /// Fills it, which must come before any spill.
    pub(crate) fn fill<T>(&mut self, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        assert!(!*self.is_spilled.get_mut(), "`trim` would undo it");
        // SAFETY: the mapping is writable and initialised, and `&mut self` excludes other access.
        fill(unsafe { slice::from_raw_parts_mut(self.start, self.size) })
    }

    /// Takes it out of resident memory, if there is a disk to put it on. Reading it brings it back.
    pub(crate) fn spill(&self) {
        if self.is_spilled.load(Acquire) {
            return self.trim();
        }
        // A forked child shares the pages with its parent, so a file of its own would free nothing.
        for folder in folders().into_iter().filter(|_| self.owner.is_current()) {
            match self.move_to(&folder) {
                Ok(()) => {
                    // Another thread may have spilled it meanwhile.
                    if !self.is_spilled.swap(true, AcqRel) {
                        RESIDENT.fetch_sub(self.size, Relaxed);
                    }
                    return;
                }
                Err(error) => tracing::debug!("a weight cannot be kept in {folder:?}: {error}"),
            }
        }
    }

    /// Drops from resident memory whatever has been read since a spill.
    pub(crate) fn trim(&self) {
        if self.is_spilled.load(Acquire) {
            // SAFETY: only a model trims, and it never lends a weight. So the pages are clean ones of
            // a file, and read the same afterwards.
            unsafe { libc::madvise(self.start.cast(), self.size, libc::MADV_DONTNEED) };
        }
    }

    fn move_to(&self, folder: &Path) -> io::Result<()> {
        let mut file = tempfile::tempfile_in(folder)?;
        check_room(&file, self.size as u64)?;
        file.write_all(self.as_ref())?;
        // Mapping straight over the old pages would leave a hole if the filesystem then refused.
        let copy = map(self.size, libc::MAP_PRIVATE, file.as_raw_fd())?;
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
        if !*self.is_spilled.get_mut() {
            RESIDENT.fetch_sub(self.size, Relaxed);
        }
    }
}

/// Writable even in a file, since a checkpoint's tensor may be lent to a library that writes to it.
fn map(length: usize, flags: i32, file: i32) -> io::Result<*mut libc::c_void> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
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
    let refusal = if !DISKS.contains(&(disk.f_type as u32)) {
        "the temporary folder is not on a local disk"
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
