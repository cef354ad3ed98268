//! Finds what a piece of work leaves behind in this process, which must be the test's own.

use std::fs;

use crate::heap;

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Does `work`, and fails if it leaves a byte of the heap or a descriptor.
///
/// Tables that are made at their first use, and threads that are still ending, look like a leak
/// once. So work that seems to leak is done again.
#[track_caller]
pub fn without_leaks<T: Copy>(what: &str, work: impl Fn() -> T) -> T {
    let mut left = [0; 2];
    for _ in 0..4 {
        let before = [heap::live(), descriptors()];
        let result = work();
        left = [heap::live().saturating_sub(before[0]), descriptors().saturating_sub(before[1])];
        if left == [0; 2] {
            return result;
        }
    }
    panic!("{what} leaks {} bytes and {} descriptors", left[0], left[1]);
}
