//! The register tile that every product is made of, for each element type and SIMD level.
//!
//! B is loaded in vectors from packed panels. A is broadcast from any strides, so it is never packed.

use std::array::from_fn;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::matrix::Matrix;
use crate::disjoint::Disjoint;
use crate::simd::{Level, Simd};
use crate::vector::Vector;

/// The most rows in a tile.
pub const HEIGHT: usize = 6;
/// The most columns in a tile, at any level.
pub const MOST_COLUMNS: usize = 64;
pub const CACHE_LINE: usize = 64;
/// The most terms in one turn of the inner loop.
const UNROLL: usize = 4;
/// The least depth at which a tile lasts long enough to fetch the places of its results meanwhile.
const LONG_TILE: usize = 96;
/// The most matrices that are added to a product: earlier sums, a bias and a residual.
const MOST_ADDENDS: usize = 3;

/// The operands of a row of tiles, one for each panel.
struct Strip<T> {
    a: *const T,
    /// A's step from one row to the next, and from one column to the next.
    a_strides: [isize; 2],
    b: *const T,
    b_stride: usize,
    panels: usize,
    depth: usize,
    y: *mut T,
    y_stride: usize,
    /// What is added to the sums, in order, each with its step from one row to the next.
    addends: [(*const T, isize); MOST_ADDENDS],
    addend_count: usize,
    /// Memory to fetch meanwhile, which may be anywhere: later panels, and the next strip of A.
    ahead: Stream,
    ahead_stride: usize,
    next_a: Stream,
}

/// An address to prefetch, and the bytes from each to the next.
#[derive(Clone, Copy)]
struct Stream(*const u8, usize);

impl Stream {
    #[inline(always)]
    fn advance(&mut self) {
        prefetch(self.0);
        self.0 = self.0.wrapping_add(self.1);
    }
}

/// How many lines of the later panels are asked for during [`UNROLL`] terms.
const fn fetches(row_bytes: usize) -> usize {
    2 * row_bytes.div_ceil(2 * CACHE_LINE)
}

type Function<T> = unsafe fn(&Strip<T>);

/// # Safety
/// The CPU has `V`'s level. A has `ROWS` rows, and B's panels are `ACROSS` vectors wide. For each
/// panel, `y` and the addends have `ROWS` rows of `VECTORS` vectors. Nothing else reaches `y`'s.
unsafe fn multiply_strip<
    V: Vector,
    const ACROSS: usize,
    const VECTORS: usize,
    const ROWS: usize,
>(
    strip: &Strip<V::Element>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        V::enter(
            #[inline(always)]
            move |_| {
                let Strip { a, a_strides: [down, _], mut next_a, .. } = *strip;
                // If the compiler can see how the rows are spaced, it steps one pointer through
                // them, which takes an instruction for each. This way they share one index.
                let rows: [_; ROWS] = black_box(from_fn(|row| a.offset(row as isize * down)));
                for panel in 0..strip.panels {
                    let left = panel * ACROSS * V::LANES;
                    // Hidden, so that no address is worked out early and held through the sums.
                    let strip = black_box(strip);
                    if strip.depth >= LONG_TILE {
                        strip.fetch_results(ROWS, left, VECTORS * V::LANES);
                    }
                    let sums = sum::<V, ACROSS, VECTORS, ROWS>(strip, &rows, panel, &mut next_a);
                    store(strip, left, sums);
                }
            },
        );
    }
}

/// Multiplies some rows of A by one panel.
///
/// # Safety
/// As for [`multiply_strip`].
#[inline(always)]
unsafe fn sum<V: Vector, const ACROSS: usize, const VECTORS: usize, const ROWS: usize>(
    strip: &Strip<V::Element>,
    rows: &[*const V::Element; ROWS],
    panel: usize,
    next_a: &mut Stream,
) -> [[V; VECTORS]; ROWS] {
    let mut ahead = Stream(strip.ahead.0.wrapping_add(panel * strip.ahead_stride), strip.ahead.1);
    // SAFETY: the caller's promise.
    unsafe {
        let (mut column, mut b) = (0, strip.b.add(panel * strip.b_stride));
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
        // The usual A has contiguous rows, and goes several terms at a time. Where a product needs a
        // register of its own, the compiler would run out of them in the longer loop.
        let terms = if V::IS_FUSED { UNROLL } else { UNROLL / 2 };
        let turns = if strip.a_strides[1] == 1 { strip.depth / terms } else { 0 };
        for _ in 0..turns {
            for _ in 0..fetches(ACROSS * size_of::<V>()) * terms / UNROLL {
                ahead.advance();
            }
            add_one_term!(1);
            add_one_term!(1);
            if terms == UNROLL {
                next_a.advance();
                add_one_term!(1);
                add_one_term!(1);
            }
        }
        for _ in terms * turns..strip.depth {
            add_one_term!(strip.a_strides[1]);
        }
        sums
    }
}

/// Adds the addends to the tile that starts at this column, and writes it.
///
/// # Safety
/// As for [`multiply_strip`].
#[inline(always)]
unsafe fn store<V: Vector, const VECTORS: usize, const ROWS: usize>(
    strip: &Strip<V::Element>,
    left: usize,
    mut sums: [[V; VECTORS]; ROWS],
) {
    // SAFETY: the caller's promise.
    unsafe {
        for &(first, stride) in strip.addends() {
            for (row, sums) in sums.iter_mut().enumerate() {
                let addend = first.offset(row as isize * stride).add(left);
                for (at, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add(V::load(addend.add(at * V::LANES)));
                }
            }
        }
        let (y, y_stride) = (strip.y.add(left), strip.y_stride);
        for (row, sums) in sums.iter().enumerate() {
            for (at, &sum) in sums.iter().enumerate() {
                sum.store(y.add(row * y_stride + at * V::LANES));
            }
        }
    }
}

impl<T> Strip<T> {
    #[inline(always)]
    fn addends(&self) -> &[(*const T, isize)] {
        &self.addends[..self.addend_count.min(MOST_ADDENDS)]
    }

    /// Asks for what a tile will write and add. The hardware foresees no such short runs.
    #[inline(always)]
    fn fetch_results(&self, rows: usize, left: usize, columns: usize) {
        let fetch = |first: *const T, stride: isize| {
            for row in 0..rows as isize {
                // A row that starts within a line has had that line fetched by the tile before.
                let last = first.wrapping_offset(row * stride).wrapping_add(left + columns - 1);
                for line in 0..(columns * size_of::<T>()).div_ceil(CACHE_LINE) {
                    prefetch(last.cast::<u8>().wrapping_sub(line * CACHE_LINE));
                }
            }
        };
        fetch(self.y, self.y_stride as isize);
        if let Some(&(first, stride)) = self.addends().last() {
            fetch(first, stride);
        }
    }
}

/// Asks for a cache line to be brought into L2.
#[inline(always)]
pub fn prefetch(address: *const u8) {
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

/// A type that has microkernels.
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
        [$(multiply_strip::<$V, $across, $vectors, $rows>),*]
    };
}

macro_rules! tiled {
    ($($type:ty: $avx2:ident, $avx512:ident;)*) => {$(
        impl Tiled for $type {
            fn microkernel(simd: Simd) -> Microkernel<Self> {
                // Sixteen registers hold 6 by 2 sums and their operands, and thirty-two 6 by 4.
                match simd.level() {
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
    /// at `place.0` and lie `place.1` apart. `finish` is told of rows as they are done.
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
        place: (usize, usize),
        accumulate: bool,
        finish: impl FnMut(Range<usize>),
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.multiply_and_add(a, b, y, place, (accumulate, &[]), finish) }
    }

    /// As [`Self::multiply`], and then adds up to two matrices of the product's size, whose rows are
    /// contiguous, while the sums are still in registers.
    ///
    /// # Safety
    /// Nothing else reaches those elements of `y`.
    #[inline]
    pub unsafe fn multiply_and_add(
        &self,
        a: Matrix<T>,
        b: Panels<T>,
        y: &Disjoint<T>,
        (start, row_stride): (usize, usize),
        (accumulate, addends): (bool, &[Matrix<T>]),
        mut finish: impl FnMut(Range<usize>),
    ) {
        let (strips, depth) = (a.rows.div_ceil(HEIGHT), a.columns);
        let width_bits = self.width.ilog2();
        let (whole, rest) = (b.columns >> width_bits, b.columns & (self.width - 1));
        let panels = whole + usize::from(rest > 0);
        let fits = |it: &Matrix<T>| {
            (it.rows, it.columns, it.column_stride) == (a.rows, b.columns, 1) && it.is_in_bounds()
        };
        assert!(a.is_in_bounds() && addends.iter().all(fits));
        let y = y.address(start, (a.rows - 1) * row_stride + b.columns);
        let Some(last) = panels.checked_sub(1) else { return };
        let elements = b.elements[..last * b.stride + depth * self.width].as_ptr();
        let steps = depth / UNROLL * fetches(self.width * size_of::<T>());
        let (ahead, ahead_stride) = match b.ahead {
            ahead @ [_, ..] if steps > 0 => {
                let stride = b.stride.min(ahead.len() / panels);
                let bytes = stride.min(depth * self.width) * size_of::<T>();
                let step = bytes.div_ceil(strips * steps);
                (Stream(ahead.as_ptr().cast(), step), stride * size_of::<T>())
            }
            _ => (Stream(elements.cast(), 0), 0),
        };
        // The next strip of a dense A is one run of memory, which this strip's tiles share out.
        let next_a_step = match a.row_stride == depth as isize && depth >= LONG_TILE && panels > 1 {
            true => (HEIGHT * UNROLL * size_of::<T>()).div_ceil(panels),
            false => 0,
        };
        let mut strip = Strip {
            a: a.span.as_ptr(),
            a_strides: [a.row_stride, a.column_stride],
            b: elements,
            b_stride: b.stride,
            panels: whole,
            depth,
            y,
            y_stride: row_stride,
            addends: [(y, row_stride as isize); MOST_ADDENDS],
            addend_count: usize::from(accumulate) + addends.len(),
            ahead,
            ahead_stride,
            next_a: ahead,
        };
        let row_of = |it: &Matrix<T>, row| it.span.as_ptr().wrapping_add(it.position(row, 0));
        let mut top = 0;
        for strips_left in (1..=strips).rev() {
            // The last strips share their rows evenly, because one of a few rows has too few
            // independent sums to keep the multipliers busy.
            let rows = match strips_left {
                1 => a.rows - top,
                2 => (a.rows - top).div_ceil(2),
                3 => (a.rows - top).div_ceil(3),
                _ => HEIGHT,
            };
            (strip.a, strip.y) = (row_of(&a, top), y.wrapping_add(top * row_stride));
            strip.addends[0].0 = strip.y;
            for (index, addend) in (usize::from(accumulate)..).zip(addends) {
                strip.addends[index] = (row_of(addend, top), addend.row_stride);
            }
            let next = if strips_left > 1 { top + rows } else { 0 };
            strip.next_a = Stream(row_of(&a, next).cast(), next_a_step);
            // SAFETY: A, the panels, the addends and `y` were checked above, and the caller promises
            // that `y` is ours. The functions came from a `Simd`, so the CPU has their instructions.
            unsafe {
                if whole > 0 {
                    self.functions[self.functions.len() - 1][rows - 1](&strip);
                }
                if rest > 0 {
                    self.multiply_edge(&strip, rows, rest);
                }
            }
            finish(top..top + rows);
            top += rows;
            strip.ahead.0 = strip.ahead.0.wrapping_add(steps * ahead.1);
        }
    }

    /// Computes the tile that follows a strip's whole ones.
    ///
    /// # Safety
    /// The operands have these rows and so many more columns, and nothing else reaches `y`'s.
    unsafe fn multiply_edge(&self, strip: &Strip<T>, rows: usize, columns: usize) {
        let function = self.functions[(columns - 1) >> self.lane_bits][rows - 1];
        let left = strip.panels * self.width;
        let mut edge = Strip {
            b: strip.b.wrapping_add(strip.panels * strip.b_stride),
            panels: 1,
            y: strip.y.wrapping_add(left),
            addends: strip.addends.map(|(first, stride)| (first.wrapping_add(left), stride)),
            ahead: Stream(
                strip.ahead.0.wrapping_add(strip.panels * strip.ahead_stride),
                strip.ahead.1,
            ),
            ..*strip
        };
        // SAFETY: the caller's promise. The functions read and write whole vectors, so a ragged
        // tile works on copies.
        unsafe {
            if columns.trailing_zeros() >= self.lane_bits {
                return function(&edge);
            }
            // What a copy leaves of its last vector is zeroed. No more than that is ever read.
            let mut copies = [const { MaybeUninit::<[[T; MOST_COLUMNS]; HEIGHT]>::uninit() }; _];
            let copies: [*mut T; MOST_ADDENDS] = copies.each_mut().map(|it| it.as_mut_ptr().cast());
            let padding = columns.wrapping_neg() & ((1 << self.lane_bits) - 1);
            for (addend, copy) in edge.addends[..edge.addend_count].iter_mut().zip(copies) {
                for row in 0..rows {
                    let (from, to) =
                        (addend.0.offset(row as isize * addend.1), copy.add(row * MOST_COLUMNS));
                    to.copy_from_nonoverlapping(from, columns);
                    to.add(columns).write_bytes(0, padding);
                }
                *addend = (copy, MOST_COLUMNS as isize);
            }
            function(&Strip { y: copies[0], y_stride: MOST_COLUMNS, ..edge });
            for row in 0..rows {
                (edge.y.add(row * edge.y_stride))
                    .copy_from_nonoverlapping(copies[0].add(row * MOST_COLUMNS), columns);
            }
        }
    }
}
