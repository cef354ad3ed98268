//! A strided tensor of rank 4, read a row at a time.

use plugbay_api::{Element, Error, Result};

use crate::kernels::Input;

/// An axis of size 1 has a stride of 0, so any index along it gives its one element.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    span: &'a [T],
    origin: usize,
    pub shape: [usize; 4],
    pub strides: [isize; 4],
}

impl<'a, T: Copy> Strided<'a, T> {
    /// A lower rank gains leading axes of size 1.
    pub fn new((span, origin): (&'a [T], usize), shape: &[i64], strides: &[i64]) -> Result<Self> {
        let Some(added) = 4_usize.checked_sub(shape.len()) else {
            return Err(Error::invalid(format!("the shape {shape:?} has too many axes")));
        };
        let mut tensor = Self { span, origin, shape: [1; 4], strides: [0; 4] };
        for (axis, &size) in shape.iter().enumerate() {
            tensor.shape[added + axis] = size as usize;
            if size > 1 && !shape.contains(&0) {
                tensor.strides[added + axis] = strides[axis] as isize;
            }
        }
        Ok(tensor)
    }

    pub fn of(input: Input<'a>) -> Result<Self>
    where
        T: Element,
    {
        Self::new(input.reinterpret(T::DTYPE)?.span()?, input.shape(), input.strides())
    }

    #[inline(always)]
    fn position(&self, index: [usize; 4]) -> usize {
        let offset = (0..4).map(|axis| index[axis] as isize * self.strides[axis]).sum();
        self.origin.wrapping_add_signed(offset)
    }

    #[inline(always)]
    pub fn at(&self, index: [usize; 4]) -> T {
        self.span[self.position(index)]
    }

    /// Asks for the memory of a dense row, which need not exist.
    #[inline(always)]
    pub fn prefetch(&self, [a, b, c]: [usize; 3]) {
        let start = self.span.as_ptr().wrapping_add(self.position([a, b, c, 0])).cast::<i8>();
        #[cfg(target_arch = "x86_64")]
        for at in (0..self.shape[3] * size_of::<T>()).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: a prefetch cannot fault.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(at)) }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = start;
    }

    /// Whether the elements of a row lie next to each other.
    #[inline(always)]
    pub fn has_dense_rows(&self) -> bool {
        self.strides[3] == 1 || self.shape[3] < 2
    }

    /// A row, which must be dense.
    #[inline(always)]
    pub fn row(&self, [a, b, c]: [usize; 3]) -> &'a [T] {
        &self.span[self.position([a, b, c, 0])..][..self.shape[3]]
    }

    /// Fills `target` from the elements of a row that start at `index`.
    #[inline(always)]
    pub fn read<U>(&self, index: [usize; 4], target: &mut [U], convert: impl Fn(T) -> U) {
        let (start, step) = (self.position(index), self.strides[3]);
        if step == 1 {
            let source = &self.span[start..][..target.len()];
            target.iter_mut().zip(source).for_each(|(y, &x)| *y = convert(x));
        } else {
            for (y, at) in target.iter_mut().zip(0..) {
                *y = convert(self.span[start.wrapping_add_signed(at * step)]);
            }
        }
    }
}
