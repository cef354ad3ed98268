//! An output that several tasks write at once, each to its own elements.

use std::marker::PhantomData;
use std::slice;

/// A mutable slice whose bounds are still checked, but whose users keep themselves apart.
pub struct Disjoint<'a, T> {
    first: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: each element is reached by one thread at a time, as the methods require.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(elements: &'a mut [T]) -> Self {
        Self { first: elements.as_mut_ptr(), len: elements.len(), borrow: PhantomData }
    }

    /// The address of element `start`, after checking that `len` elements lie there.
    #[inline(always)]
    pub fn address(&self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start, "write outside the output");
        self.first.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else reaches these elements while the result is in use.
    #[inline(always)]
    pub unsafe fn slice(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `address` checks the bounds, and the caller promises the rest.
        unsafe { slice::from_raw_parts_mut(self.address(start, len), len) }
    }
}
