//! Reading what the other side of the ABI made, which may be older or newer than this side.

use std::{mem, ptr, slice};

use super::*;

/// A struct that starts with `struct_size` and grows by appending.
///
/// # Safety
/// The type is `repr(C)`, starts with a `u64`, has no padding, and is valid when all zero.
pub unsafe trait Growable: Copy {
    /// All zero but for `struct_size`.
    // SAFETY: the trait's contract.
    const EMPTY: Self = unsafe {
        let mut value = mem::MaybeUninit::<Self>::zeroed();
        value.as_mut_ptr().cast::<u64>().write(size_of::<Self>() as u64);
        value.assume_init()
    };

    /// Copies the fields that both sides have. The others read as zero.
    ///
    /// # Safety
    /// `source` is aligned, and readable for as many bytes as its `struct_size` says.
    #[inline(always)]
    unsafe fn read(source: *const Self) -> Self {
        // SAFETY: no more is read than `struct_size` allows.
        unsafe {
            if source.cast::<u64>().read() >= size_of::<Self>() as u64 {
                return source.read();
            }
            // Choosing between values, not addresses, lets the compiler load only the fields used.
            let padded = read_shorter(source);
            (&raw const padded).read_volatile()
        }
    }
}

/// Out of line, or the compiler merges both ways of reading into one call of `memcpy`.
///
/// # Safety
/// As for [`Growable::read`], and `struct_size` is less than the size of `T`.
#[cold]
#[inline(never)]
unsafe fn read_shorter<T: Growable>(source: *const T) -> T {
    let mut value = T::EMPTY;
    // SAFETY: only whole words below `struct_size` are copied, so that no pointer is torn.
    unsafe {
        let words = source.cast::<u64>().read() as usize / 8;
        ptr::copy_nonoverlapping(source.cast::<u64>(), (&raw mut value).cast(), words);
    }
    value
}

macro_rules! growable {
    ($($name:ty),*) => {$(
        // SAFETY: each holds only integers, floats, raw pointers and optional function pointers.
        // The manifest generator refuses padding.
        unsafe impl Growable for $name {}
    )*};
}
growable!(PlugbayError, PlugbayContext, PlugbayPlugin, PlugbayHost);
growable!(PlugbayDeviceInfo, PlugbayDeviceSink, PlugbayDeviceKind, PlugbayHostMemory);
growable!(PlugbayCuda, PlugbayRecorder, PlugbayConnector, PlugbayModel, PlugbayRemote);
growable!(PlugbayGraphNode, PlugbayWeight, PlugbayGraph, PlugbayByteSink, PlugbayCompiler);
growable!(PlugbayTensor, PlugbayAttribute, PlugbayCall, PlugbayKernel, PlugbayOp);
growable!(PlugbayLocation, PlugbayEntry, PlugbayEntrySink, PlugbayListRequest);
growable!(PlugbayWriteRequest, PlugbayFilesystem);

/// Borrows a C array, which is empty if its pointer is null.
///
/// # Safety
/// Unless null, `first` points to `count` values that stay unchanged for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: u64) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count as usize) } }
}

impl PlugbayStr {
    /// Points at `bytes`, which must outlive every use of the result.
    #[inline]
    pub const fn new(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), length: bytes.len() as u64 }
    }

    /// Borrows the bytes.
    ///
    /// # Safety
    /// They stay valid and unchanged for `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { array(self.data.cast(), self.length) }
    }

    /// Copies the bytes as text, replacing what is not UTF-8.
    ///
    /// # Safety
    /// They are valid during the call.
    pub unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.bytes() }).into_owned()
    }
}

impl From<&str> for PlugbayStr {
    fn from(text: &str) -> Self {
        Self::new(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_past_the_stated_size_read_as_zero() {
        let mut info = PlugbayDeviceInfo { total_memory: 7, alignment: 64, ..Growable::EMPTY };
        info.struct_size = mem::offset_of!(PlugbayDeviceInfo, largest_allocation) as u64;
        // SAFETY: `info` is longer than it claims.
        let read = unsafe { PlugbayDeviceInfo::read(&info) };
        assert_eq!((read.total_memory, read.alignment), (7, 0));
    }
}
