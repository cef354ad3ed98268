//! The memory that one load reads its tensors into. Each has an aligned buffer of its own, so that a
//! kernel can use it in place, and it can be freed or spilled without the rest.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::elements;
use crate::tensor::{Arena, Pages};
use crate::{Array, DType, Result};

/// Until this many bytes are loaded, nothing asks how much memory there is.
const SURELY_FITS: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Snapshot {
    arena: Arena,
    /// The large buffers, by address and size.
    buffers: HashMap<(usize, usize), Weak<Pages>>,
    /// While all loads together hold more, each buffer is spilled as soon as it is filled.
    budget: Option<usize>,
}

struct Shared(Arc<Pages>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        Pages::as_ref(&self.0)
    }
}

impl Snapshot {
    /// A new buffer of `size` bytes, with what `fill` writes there.
    pub(super) fn buffer(
        &mut self,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Bytes> {
        let (bytes, pages) = match self.arena.take(size) {
            Some(mut pages) => {
                pages.fill(fill)?;
                let held = Pages::resident();
                if held > SURELY_FITS && held > *self.budget.get_or_insert_with(|| memory() / 2) {
                    pages.spill();
                }
                let pages = Arc::new(pages);
                (Bytes::from_owner(Shared(Arc::clone(&pages))), Arc::downgrade(&pages))
            }
            None => {
                let mut bytes = elements::zeroed(size)?;
                fill(&mut bytes)?;
                (bytes.into(), Weak::new())
            }
        };
        if size >= Pages::LEAST {
            self.buffers.insert((bytes.as_ptr().addr(), size), pages);
        }
        Ok(bytes)
    }

    /// An array that knows its pages, if `bytes` are all of one of these buffers.
    pub(super) fn array(&self, dtype: DType, shape: &[i64], bytes: Bytes) -> Result<Array> {
        let array = elements::array(dtype, shape, bytes)?;
        Ok(match self.buffers.get(&key(array.bytes())) {
            Some(pages) => array.in_pages(pages.clone()),
            None => array,
        })
    }

    /// The bytes in a buffer of their own. They may be part of something larger, and be unaligned.
    pub(super) fn isolate(&mut self, bytes: Bytes) -> Result<Bytes> {
        if self.buffers.contains_key(&key(&bytes)) {
            return Ok(bytes);
        }
        self.buffer(bytes.len(), |buffer| {
            buffer.copy_from_slice(&bytes);
            Ok(())
        })
    }
}

fn key(bytes: &Bytes) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}

/// The machine's memory, or less if the container or `ulimit -m` says so, as a batch system's job does.
fn memory() -> usize {
    // SAFETY: `sysconf` takes any name and touches no memory of ours.
    let ask = |name| unsafe { libc::sysconf(name) } as usize;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
        .map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
    let machine = ask(libc::_SC_PHYS_PAGES).saturating_mul(ask(libc::_SC_PAGESIZE));
    let mut own = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it writes only `own`.
    unsafe { libc::getrlimit(libc::RLIMIT_RSS, &mut own) };
    limits.into_iter().flatten().fold(machine.min(own.rlim_cur as usize), usize::min)
}
