//! Sets up the C library's allocator for transfers, whose threads pass large buffers around.

/// By default each thread gets a heap of its own, which keeps what that thread once used, so that
/// the process holds several times what is live. One heap reuses the same buffers, and not giving
/// them back in between saves faulting their pages in again.
pub fn share_one() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, 32 << 20),
        (libc::M_TRIM_THRESHOLD, 64 << 20),
    ] {
        // SAFETY: this only tunes the allocator, and no other thread has started.
        unsafe { libc::mallopt(setting, value) };
    }
}
