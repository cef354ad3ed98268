//! DLPack's structs, and the ownership of one.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::{fmt, slice};

use plugbay_api::raw::PlugbayDType;

use super::Location;
use crate::device::Loan;
use crate::tensor::Layout;
use crate::tensor::shape::{self, Dims, MAX_RANK};
use crate::{DType, Error, Result};

/// From this version on, strides are never null.
const VERSION: [u32; 2] = [1, 2];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawTensor {
    data: *mut u8,
    device: Location,
    ndim: i32,
    dtype: PlugbayDType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: RawTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`. Another major version has the same fields up to `flags`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: RawTensor,
}

/// Which of DLPack's two structs holds a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `DLManagedTensorVersioned`, of DLPack 1.
    #[default]
    Versioned,
    /// `DLManagedTensor`, which has no way to say that a tensor is read-only.
    Legacy,
}

/// Owns one of DLPack's structs. Dropping it calls the deleter.
pub struct Managed {
    pointer: NonNull<c_void>,
    format: Format,
}

// SAFETY: the struct never changes, and `from_raw` requires a deleter that any thread may call.
unsafe impl Send for Managed {}
// SAFETY: as above.
unsafe impl Sync for Managed {}

/// What a struct says of its tensor, once that has been checked.
pub(super) struct Description {
    pub dtype: DType,
    pub layout: Layout,
    /// The lowest element, from which the layout counts.
    pub start: *const u8,
    /// The bytes from there to the end of the highest.
    pub size: usize,
}

impl Managed {
    /// Takes over a struct from another library.
    ///
    /// # Safety
    /// `pointer` leads to a struct of this format that the caller owns, and any thread may call its
    /// deleter. Until then the memory that it describes stays readable, from the lowest element to
    /// the highest, and is not written while the runtime reads it.
    pub unsafe fn from_raw(pointer: NonNull<c_void>, format: Format) -> Self {
        Self { pointer, format }
    }

    /// Hands the struct over. Whoever receives it must call its deleter, once, on any thread.
    #[must_use = "the tensor is leaked unless the deleter is called"]
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).pointer
    }

    /// Where the elements are.
    pub fn location(&self) -> Result<Location> {
        Ok(self.tensor()?.device)
    }

    /// Whether its producer forbids writes, which the legacy struct cannot.
    pub(super) fn is_read_only(&self) -> bool {
        let versioned = self.pointer.cast::<Versioned>().as_ptr();
        // SAFETY: the struct has this format, whose flags have one place in every version.
        self.format == Format::Versioned && unsafe { (*versioned).flags } & READ_ONLY != 0
    }

    fn tensor(&self) -> Result<RawTensor> {
        let versioned = self.pointer.cast::<Versioned>().as_ptr();
        // SAFETY: the struct has this format, and nothing is read past an unknown version.
        unsafe {
            if self.format == Format::Legacy {
                return Ok(self.pointer.cast::<Legacy>().as_ref().tensor);
            }
            match (*versioned).version {
                [1, _] => Ok((*versioned).tensor),
                [major, minor] => Err(Error::unimplemented(format!(
                    "the tensor is of DLPack {major}.{minor}; ask its producer for version 1"
                ))),
            }
        }
    }

    pub(super) fn describe(&self) -> Result<Description> {
        let tensor = self.tensor()?;
        let dtype = DType::from(tensor.dtype);
        if !DType::ALL.contains(&dtype) {
            return Err(Error::unimplemented(format!(
                "DLPack's {dtype} is not an element type that Plugbay has; convert the tensor first"
            )));
        }
        let malformed = |what: &str| Error::invalid(format!("the DLPack tensor {what}"));
        let rank = usize::try_from(tensor.ndim).ok().filter(|&rank| rank <= MAX_RANK);
        let rank = rank.ok_or_else(|| {
            malformed(&format!("has {} dimensions; it may have 0 to {MAX_RANK}", tensor.ndim))
        })?;
        let list = |first: *const i64| match rank {
            0 => Some(&[][..]),
            // SAFETY: the struct has a size and, unless that pointer is null, a stride for each.
            _ => (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, rank) }),
        };
        let shape = Dims::from(list(tensor.shape).ok_or_else(|| malformed("has a null shape"))?);
        shape::byte_size(dtype, &shape)?;
        let layout = match list(tensor.strides) {
            None => Layout::dense(shape),
            Some(strides) => Layout::strided(shape, strides, i64::MAX / dtype.size() as i64)
                .ok_or_else(|| malformed(&format!("has strides {strides:?}, which overflow")))?,
        };
        let [before, size] =
            [layout.offset(), layout.span().end].map(|n| n as usize * dtype.size());
        if size > 0 && tensor.data.is_null() {
            return Err(malformed("has elements, but its data is null"));
        }
        let start = (tensor.data.addr().checked_add(tensor.byte_offset as usize))
            .and_then(|first| first.checked_sub(before))
            .filter(|&start| size == 0 || start > 0 && start.checked_add(size).is_some())
            .ok_or_else(|| malformed("has an offset or strides that lead outside all memory"))?;
        Ok(Description { dtype, layout, start: tensor.data.with_addr(start), size })
    }

    /// Describes lent memory. `is_copy` says that the consumer alone has it, and may write to it.
    pub(super) fn lend(
        loan: Loan,
        (dtype, layout, device): (DType, &Layout, Location),
        format: Format,
        is_copy: bool,
    ) -> Self {
        let rank = layout.shape().len();
        let numbers = [layout.shape(), layout.strides()].concat();
        // Some consumers ignore `byte_offset`, and none relies on an aligned `data`.
        let first = loan.address().wrapping_add(layout.offset() as usize * dtype.size());
        let tensor = RawTensor {
            data: if layout.count() == 0 { ptr::null_mut() } else { first },
            device,
            ndim: rank as i32,
            dtype: dtype.into(),
            shape: numbers.as_ptr(),
            strides: numbers[rank..].as_ptr(),
            byte_offset: 0,
        };
        let (context, flags) = (ptr::null_mut(), if is_copy { IS_COPIED } else { READ_ONLY });
        let pointer = match format {
            Format::Legacy => {
                Export::leak(Legacy { tensor, context, deleter: Some(delete) }, numbers, loan)
            }
            Format::Versioned => {
                let (version, deleter) = (VERSION, Some(delete as _));
                Export::leak(Versioned { version, context, deleter, flags, tensor }, numbers, loan)
            }
        };
        Self { pointer, format }
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        let (legacy, versioned) =
            (self.pointer.cast::<Legacy>().as_ptr(), self.pointer.cast::<Versioned>().as_ptr());
        // SAFETY: this owns a struct of this format, whose deleter has one place in every version.
        unsafe {
            match self.format {
                Format::Legacy => (*legacy).deleter.map_or((), |delete| delete(legacy)),
                Format::Versioned => (*versioned).deleter.map_or((), |delete| delete(versioned)),
            }
        }
    }
}

impl fmt::Debug for Managed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Managed({:?} at {:p})", self.format, self.pointer)
    }
}

/// One of the two structs, and then what it points to: the shape and strides, and the elements.
#[repr(C)]
struct Export<Header>(Header, Vec<i64>, Loan);

impl<Header> Export<Header> {
    fn leak(header: Header, numbers: Vec<i64>, loan: Loan) -> NonNull<c_void> {
        NonNull::from(Box::leak(Box::new(Self(header, numbers, loan)))).cast()
    }
}

unsafe extern "C" fn delete<Header>(header: *mut Header) {
    if !header.is_null() {
        // SAFETY: only the header of a leaked `Export` has this deleter, which is called once.
        let export = unsafe { Box::from_raw(header.cast::<Export<Header>>()) };
        // The panic hook has reported a panic, and the caller has no way to hear of it.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(export)));
    }
}
