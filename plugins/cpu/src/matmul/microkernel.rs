//! The `gemm` crate's register-tile microkernels, one set for each type and SIMD level.
//!
//! The crate is column-major, so it is given the transposed problem: its "lhs", which it loads in
//! vectors, is a panel of our B, and its "rhs", which it broadcasts from any strides, is our A.
//! So A is never packed.

use gemm_common::microkernel::MicroKernelFn;

use super::matrix::Matrix;
use crate::disjoint::Disjoint;
use crate::number::Number;
use crate::simd::{Level, Simd};

#[derive(Clone, Copy)]
pub struct Microkernel<T: 'static> {
    /// The most rows in a tile.
    pub height: usize,
    /// The most columns in a tile, and the width of a packed panel.
    pub width: usize,
    /// The base-2 logarithm of the elements in a vector.
    lane_bits: u32,
    /// Indexed by the tile's vectors less one, then by its rows less one.
    functions: &'static [MicroKernelFn<T>],
}

/// A type that has microkernels.
pub trait Tiled: Number {
    fn microkernel(simd: Simd) -> Microkernel<Self>;
}

macro_rules! tiled {
    ($library:ident, $type:ident) => {
        impl Tiled for $type {
            fn microkernel(simd: Simd) -> Microkernel<Self> {
                macro_rules! from {
                    ($set:ident, $vector_bytes:expr) => {{
                        use $library::microkernel::$set::$type::{MR_DIV_N, NR, UKR};
                        let lanes: usize = $vector_bytes / size_of::<Self>();
                        Microkernel {
                            height: NR,
                            width: MR_DIV_N * lanes,
                            lane_bits: lanes.ilog2(),
                            functions: const { UKR.as_flattened() },
                        }
                    }};
                }
                match simd.level() {
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => from!(avx512f, 64),
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => from!(fma, 32),
                    #[cfg(target_arch = "aarch64")]
                    Level::Portable => from!(neon, 16),
                    _ => from!(scalar, size_of::<Self>()),
                }
            }
        }
    };
}
tiled!(gemm_f32, f32);
tiled!(gemm_f64, f64);

/// Packed columns of B: each panel is `depth` rows of [`Microkernel::width`] elements.
#[derive(Clone, Copy)]
pub struct Panels<'a, T> {
    pub elements: &'a [T],
    /// The distance from one panel to the next.
    pub stride: usize,
    pub columns: usize,
}

impl<T: Number> Microkernel<T> {
    /// Multiplies a strip of A, at most `height` rows, by the panels. The product replaces, or is
    /// added to, the rows of `y` that begin at `start` and lie `row_stride` apart.
    ///
    /// # Safety
    /// Nothing else reaches those elements of `y`.
    #[inline]
    pub unsafe fn multiply_strip(
        &self,
        a: Matrix<T>,
        b: Panels<T>,
        y: &Disjoint<T>,
        (start, row_stride): (usize, usize),
        accumulate: bool,
    ) {
        assert!(a.is_in_bounds() && a.rows <= self.height);
        let y = y.address(start, (a.rows - 1) * row_stride + b.columns);
        let (mut left, mut offset) = (0, 0);
        while left < b.columns {
            let panel = &b.elements[offset..][..a.columns * self.width];
            let columns = self.width.min(b.columns - left);
            let function =
                self.functions[((columns - 1) >> self.lane_bits) * self.height + a.rows - 1];
            // SAFETY: the set came from a `Simd`, so the CPU has its instructions. The function
            // reads A and whole vectors of the panel, and writes `a.rows` by `columns` elements
            // of `y`. All three were checked above, and the caller promises that `y` is ours.
            unsafe {
                function(
                    columns,
                    a.rows,
                    a.columns,
                    y.add(left),
                    panel.as_ptr(),
                    a.span.as_ptr().add(a.origin),
                    row_stride as isize,
                    1,
                    self.width as isize,
                    a.column_stride,
                    a.row_stride,
                    T::ONE,
                    T::ONE,
                    accumulate.into(),
                    false,
                    false,
                    false,
                    panel.as_ptr(),
                );
            }
            (left, offset) = (left + self.width, offset + b.stride);
        }
    }
}
