//! The register tile that every product is made of, for each element type and SIMD level.
//!
//! B is loaded in vectors from packed panels. A is broadcast from any strides, so it is never packed.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{Pod, Zeroable};

use super::matrix::Matrix;
use crate::disjoint::Disjoint;
use crate::simd::{Level, Simd};
use crate::vector::Vector;

/// The most rows in a tile.
pub const HEIGHT: usize = 6;
/// The most columns in a tile, at any level.
const MOST_COLUMNS: usize = 64;
const CACHE_LINE: usize = 64;

/// The operands of one tile.
struct Tile<T> {
    a: *const T,
    /// A's step from one row to the next, and from one column to the next.
    a_strides: [isize; 2],
    b: *const T,
    depth: usize,
    y: *mut T,
    y_stride: usize,
    accumulate: bool,
    /// Memory to fetch meanwhile, which may be anywhere, and the bytes of it for each two rows of B.
    ahead: (*const u8, usize),
}

type Function<T> = unsafe fn(&Tile<T>);

/// # Safety
/// The CPU has `V`'s level. A has `ROWS` rows, B's panel is `ACROSS` vectors wide, and `y` has
/// `ROWS` rows of `VECTORS` vectors that nothing else reaches.
unsafe fn multiply_tile<V: Vector, const ACROSS: usize, const VECTORS: usize, const ROWS: usize>(
    tile: &Tile<V::Element>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        V::enter(
            #[inline(always)]
            move |_| {
                let Tile { a, a_strides: [down, along], mut b, ahead: (mut ahead, step), .. } =
                    *tile;
                // If the compiler can see how the rows are spaced, it steps one pointer through
                // them, which takes an instruction for each. This way they share one index.
                let rows: [_; ROWS] = black_box(from_fn(|row| a.offset(row as isize * down)));
                let mut column = 0;
                let mut sums = [[V::splat(Zeroable::zeroed()); VECTORS]; ROWS];
                macro_rules! add_one_term {
                    ($along:expr) => {
                        let mut row = [sums[0][0]; VECTORS];
                        for (at, vector) in row.iter_mut().enumerate() {
                            *vector = V::load(b.add(at * V::LANES));
                        }
                        for (a, sums) in rows.iter().zip(&mut sums) {
                            let factor = V::splat(*a.offset(column));
                            for (sum, &vector) in sums.iter_mut().zip(&row) {
                                *sum = factor.mul_add(vector, *sum);
                            }
                        }
                        (column, b) = (column + $along, b.add(ACROSS * V::LANES));
                    };
                }
                // The usual A has contiguous rows, and goes two terms at a time.
                let pairs = if along == 1 { tile.depth / 2 } else { 0 };
                for _ in 0..pairs {
                    for line in 0..(ACROSS * size_of::<V>()).div_ceil(2 * CACHE_LINE) {
                        prefetch(ahead.wrapping_add(line * CACHE_LINE));
                    }
                    ahead = ahead.wrapping_add(step);
                    add_one_term!(1);
                    add_one_term!(1);
                }
                for _ in 2 * pairs..tile.depth {
                    add_one_term!(along);
                }
                let Tile { y, y_stride, accumulate, .. } = *tile;
                for (row, sums) in sums.iter().enumerate() {
                    for (at, &sum) in sums.iter().enumerate() {
                        let y = y.add(row * y_stride + at * V::LANES);
                        (if accumulate { sum.add(V::load(y)) } else { sum }).store(y);
                    }
                }
            },
        );
    }
}

/// Asks for a cache line to be brought into L2.
#[inline(always)]
fn prefetch(address: *const u8) {
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[derive(Clone, Copy)]
pub struct Microkernel<T: 'static> {
    /// The most columns in a tile, and the width of a packed panel.
    pub width: usize,
    /// The base-2 logarithm of the elements in a vector.
    lane_bits: u32,
    /// Indexed by the tile's vectors less one, then by its rows less one.
    functions: &'static [[Function<T>; HEIGHT]],
}

/// A type that has microkernels. An `i32` of A or B is a pair of `i16`, as for [`Vector::mul_add`].
pub trait Tiled: Pod + Send + Sync {
    fn microkernel(simd: Simd) -> Microkernel<Self>;
}

/// The microkernel whose tiles are up to `$across` vectors wide.
macro_rules! microkernel {
    ($V:ty, $across:literal: $($vectors:literal)*) => {
        Microkernel {
            width: $across * <$V>::LANES,
            lane_bits: <$V>::LANES.ilog2(),
            functions: &[$(microkernel!(@ $V, $across, $vectors: 1 2 3 4 5 6)),*],
        }
    };
    (@ $V:ty, $across:literal, $vectors:literal: $($rows:literal)*) => {
        [$(multiply_tile::<$V, $across, $vectors, $rows>),*]
    };
}

macro_rules! tiled {
    ($($type:ty: $avx2:ident, $avx512:ident $(, $vnni:ident)?;)*) => {$(
        impl Tiled for $type {
            fn microkernel(simd: Simd) -> Microkernel<Self> {
                // Sixteen registers hold 6 by 2 sums and their operands, and thirty-two 6 by 4.
                match simd.level() {
                    $(
                        #[cfg(target_arch = "x86_64")]
                        Level::Avx512 if is_x86_feature_detected!("avx512vnni") => {
                            microkernel!(crate::vector::x86::$vnni, 4: 1 2 3 4)
                        }
                    )?
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => microkernel!(std::arch::x86_64::$avx512, 4: 1 2 3 4),
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => microkernel!(std::arch::x86_64::$avx2, 2: 1 2),
                    #[cfg(test)]
                    Level::Emulated => microkernel!([$type; 64 / size_of::<$type>()], 4: 1 2 3 4),
                    _ => microkernel!([$type; 16 / size_of::<$type>()], 2: 1 2),
                }
            }
        }
    )*};
}
tiled! {
    f32: __m256, __m512;
    f64: __m256d, __m512d;
    i32: __m256i, __m512i, Vnni;
}

/// Packed columns of B: each panel is `depth` rows of [`Microkernel::width`] elements.
#[derive(Clone, Copy)]
pub struct Panels<'a, T> {
    pub elements: &'a [T],
    /// The distance from one panel to the next.
    pub stride: usize,
    pub columns: usize,
    /// Memory that is needed next and is not in cache, or none. It is fetched in equal parts, one
    /// for each panel, which are no longer and no further apart than the panels.
    pub ahead: &'a [T],
}

impl<T: Tiled> Microkernel<T> {
    /// Multiplies A by the panels. The product replaces, or is added to, the rows of `y` that begin
    /// at `start` and lie `row_stride` apart. `finish` is told of rows as they are done.
    ///
    /// Each strip of A fetches its share of the next panels, so that weights arrive from memory
    /// while the multipliers are busy.
    ///
    /// # Safety
    /// Nothing else reaches those elements of `y`.
    #[inline]
    pub unsafe fn multiply(
        &self,
        a: Matrix<T>,
        b: Panels<T>,
        y: &Disjoint<T>,
        (start, row_stride): (usize, usize),
        accumulate: bool,
        mut finish: impl FnMut(std::ops::Range<usize>),
    ) {
        assert!(a.is_in_bounds());
        let y = y.address(start, (a.rows - 1) * row_stride + b.columns);
        let (strips, depth) = (a.rows.div_ceil(HEIGHT), a.columns);
        let (next, next_stride, step) = match b.ahead {
            ahead @ [_, ..] if depth > 1 => {
                let stride = b.stride.min(ahead.len() / b.columns.div_ceil(self.width));
                let bytes = stride.min(depth * self.width) * size_of::<T>();
                (ahead, stride, bytes.div_ceil(strips * (depth / 2)))
            }
            _ => (b.elements, 0, 0),
        };
        let mut top = 0;
        for strip in 0..strips {
            // The last strips share their rows evenly, because one of a few rows has too few
            // independent sums to keep the multipliers busy.
            let rows = match strips - strip {
                left @ ..=3 => (a.rows - top).div_ceil(left),
                _ => HEIGHT,
            };
            let (mut left, mut index) = (0, 0);
            while left < b.columns {
                let panel = b.elements[index * b.stride..][..depth * self.width].as_ptr();
                let ahead = next.as_ptr().wrapping_add(index * next_stride).cast::<u8>();
                let tile = Tile {
                    a: a.span.as_ptr().wrapping_add(a.position(top, 0)),
                    a_strides: [a.row_stride, a.column_stride],
                    b: panel,
                    depth,
                    y: y.wrapping_add(top * row_stride + left),
                    y_stride: row_stride,
                    accumulate,
                    ahead: (ahead.wrapping_add(strip * (depth / 2) * step), step),
                };
                // SAFETY: A, the panel and `y` were checked above, and the caller promises that
                // `y` is ours.
                unsafe { self.run(tile, rows, self.width.min(b.columns - left)) };
                (left, index) = (left + self.width, index + 1);
            }
            finish(top..top + rows);
            top += rows;
        }
    }

    /// # Safety
    /// The tile's operands have these rows and columns, and nothing else reaches its `y`.
    #[inline(always)]
    unsafe fn run(&self, tile: Tile<T>, rows: usize, columns: usize) {
        let function = self.functions[(columns - 1) >> self.lane_bits][rows - 1];
        // SAFETY: the functions came from a `Simd`, so the CPU has their instructions. They write
        // whole vectors, so a ragged tile is made apart.
        unsafe {
            if columns.trailing_zeros() >= self.lane_bits {
                return function(&tile);
            }
            let mut apart: [[T; MOST_COLUMNS]; HEIGHT] = from_fn(|_| Zeroable::zeroed());
            let y = |row: usize| tile.y.add(row * tile.y_stride);
            for (row, apart) in
                apart.iter_mut().enumerate().take(rows * usize::from(tile.accumulate))
            {
                apart.as_mut_ptr().copy_from_nonoverlapping(y(row), columns);
            }
            function(&Tile { y: apart.as_mut_ptr().cast(), y_stride: MOST_COLUMNS, ..tile });
            for (row, apart) in apart.iter().enumerate().take(rows) {
                y(row).copy_from_nonoverlapping(apart.as_ptr(), columns);
            }
        }
    }
}
