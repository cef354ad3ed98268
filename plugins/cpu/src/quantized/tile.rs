//! The register tiles of products of bytes, for each SIMD level.
//!
//! Both sides come in 32-bit *units* of four neighbouring terms. A unit of A is broadcast, and meets one of
//! each of a panel's columns. A panel is two vectors wide.

use std::array::from_fn;
use std::hint::black_box;

use crate::matmul::prefetch;
use crate::simd::Simd;
use crate::vector::Vector;

/// The most columns in a panel, at any level.
pub const WIDEST: usize = 32;

/// How the terms are multiplied and added up. Each is exact for the weights that it is given.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Method {
    /// In 16 bits, by Winograd's inner product: (a₀ + b₁)(a₁ + b₀) is two of the products, plus a₀a₁ and
    /// b₀b₁. That halves the multiplications. B is unsigned, and each unit of A is widened to two: its
    /// even terms, and its odd ones.
    Words,
    /// Unsigned bytes by signed ones, of which two products are added in 16 bits. So the positive
    /// weights of a pair may come to at most 128, and so may the negative ones.
    Pairs,
    /// The same for a pair from each of two units, which saves widening one of them.
    Quads,
    /// VNNI adds four products of bytes in 32 bits.
    Dot,
}

impl Method {
    /// How many units each one of A's is widened to.
    pub const fn widening(self) -> usize {
        if matches!(self, Self::Words) { 2 } else { 1 }
    }

    /// B's units in a step.
    pub const fn units(self) -> usize {
        if matches!(self, Self::Quads) { 2 } else { 1 }
    }

    pub fn limits_weights(self) -> bool {
        matches!(self, Self::Pairs | Self::Quads)
    }
}

/// Units that one vector of a panel takes again, with what the method's limit left of their weights.
#[derive(Clone, Default)]
pub struct Repeats {
    /// Which they are. They make up whole steps, each within the limit.
    pub starts: Vec<usize>,
    pub weights: Vec<i32>,
}

/// What goes with a panel's units.
#[derive(Clone, Default)]
pub struct Panel {
    /// Of each column's weights.
    pub sums: [i32; WIDEST],
    /// What the method adds to each of a column's results.
    pub surplus: [i32; WIDEST],
    pub repeats: [Repeats; 2],
}

/// The operands of a column of tiles.
struct Tile<'a> {
    count: usize,
    a: *const i32,
    a_stride: usize,
    /// What each row's sums start from.
    initial: *const i32,
    b: *const i32,
    /// In A's units.
    depth: usize,
    repeats: &'a [Repeats; 2],
    y: *mut i32,
    y_stride: usize,
    /// Memory to fetch meanwhile, which may be anywhere, and the bytes to move on by at each step.
    ahead: (*const u8, usize),
}

/// A step has `A` units of A and `B` of B.
///
/// # Safety
/// The CPU has `V`'s level. A, `initial` and `y` have `ROWS` rows for each tile, and everything has
/// their depth.
#[inline(always)]
unsafe fn multiply_tile<
    V: Vector<Element = i32>,
    const A: usize,
    const B: usize,
    const ROWS: usize,
>(
    tile: &Tile,
    (top, ahead): (usize, &mut *const u8),
    add_products: impl Fn(V, [V; A], [V; B]) -> V,
) {
    // SAFETY: the caller's promise.
    unsafe {
        // Hidden, so that the rows share one index.
        let rows: [_; ROWS] = black_box(from_fn(|row| tile.a.add((top + row) * tile.a_stride)));
        let zero = V::splat(0);
        let mut sums = [[zero; 2]; ROWS];
        for (row, sums) in sums.iter_mut().enumerate() {
            *sums = [V::splat(*tile.initial.add(top + row)); 2];
        }
        // Adds a step to some of the two vectors, each given with where its first unit of B is.
        macro_rules! add_step {
            ($starts:expr, $b_stride:expr, $($vector:literal: $b:expr),*) => {
                for (a, sums) in rows.iter().zip(&mut sums) {
                    let (mut left, mut right) = ([zero; A], [zero; B]);
                    for (left, start) in left.iter_mut().zip($starts) {
                        *left = V::splat(*a.add(start));
                    }
                    $(
                        for (unit, right) in right.iter_mut().enumerate() {
                            *right = V::load($b.add(unit * $b_stride));
                        }
                        sums[$vector] = add_products(sums[$vector], left, right);
                    )*
                }
            };
        }
        let (mut start, mut b, ahead_step) = (0, tile.b, tile.ahead.1);
        while start < tile.depth {
            prefetch(*ahead);
            add_step!(start.., 2 * V::LANES, 0: b, 1: b.add(V::LANES));
            (start, b) = (start + A, b.add(2 * B * V::LANES));
            *ahead = ahead.wrapping_add(ahead_step);
        }
        let [low, high] = tile.repeats;
        for (index, &starts) in low.starts.as_chunks::<B>().0.iter().enumerate() {
            add_step!(starts, V::LANES, 0: low.weights.as_ptr().add(index * B * V::LANES));
        }
        for (index, &starts) in high.starts.as_chunks::<B>().0.iter().enumerate() {
            add_step!(starts, V::LANES, 1: high.weights.as_ptr().add(index * B * V::LANES));
        }
        for (row, [low, high]) in (top..).zip(sums) {
            low.store(tile.y.add(row * tile.y_stride));
            high.store(tile.y.add(row * tile.y_stride + V::LANES));
        }
    }
}

/// The even terms of a unit.
pub const EVEN: i32 = 0x00ff_00ff;

/// Widens the even terms of some units, and the odd ones.
#[inline(always)]
fn split<const LANES: usize>(units: [i32; LANES]) -> [[i32; LANES]; 2] {
    [from_fn(|lane| units[lane] & EVEN), from_fn(|lane| units[lane] >> 8 & EVEN)]
}

/// Multiplying by this adds the two halves of a unit.
#[cfg(any(target_arch = "x86_64", test))]
const ONES: i32 = 0x0001_0001;

/// Adds to each sum the two 16-bit halves of its lane.
#[cfg(any(target_arch = "x86_64", test))]
#[inline(always)]
pub fn add_halves<V: Vector<Element = i32>>(sums: V, halves: V) -> V {
    // SAFETY: a vector exists only if the CPU has its level.
    halves.mul_add(unsafe { V::splat(ONES) }, sums)
}

/// A step of [`Method::Words`]. No half of a unit carries into the other.
#[inline(always)]
fn cross<V: Vector>(sum: V, a: [V; 2], b: [V; 2]) -> V {
    a[0].add(b[1]).mul_add(a[1].add(b[0]), sum)
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use super::{EVEN, ONES};

    /// As [`super::add_halves`], but the factor stays in memory. With it in a register, a tile that takes
    /// two units at a time spills a sum, and is three times slower if that slot crosses a page.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn add_halves_256(sums: __m256i, mut halves: __m256i) -> __m256i {
        // SAFETY: any bits are a vector.
        static FACTOR: __m256i = unsafe { std::mem::transmute([ONES; 8]) };
        // SAFETY: it reads one vector, which is there.
        unsafe {
            asm!(
                "vpmaddwd {0}, {0}, [{1}]",
                inout(ymm_reg) halves,
                in(reg) &raw const FACTOR,
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        _mm256_add_epi32(sums, halves)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn split_256(units: __m256i) -> [__m256i; 2] {
        [_mm256_and_si256(units, _mm256_set1_epi32(EVEN)), _mm256_srli_epi16::<8>(units)]
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    pub fn split_512(units: __m512i) -> [__m512i; 2] {
        [_mm512_and_si512(units, _mm512_set1_epi32(EVEN)), _mm512_srli_epi16::<8>(units)]
    }
}

#[derive(Clone, Copy)]
pub struct Kernel {
    pub method: Method,
    pub lanes: usize,
    /// Indexed by the tile's rows less one.
    functions: &'static [unsafe fn(&Tile)],
}

/// The kernel with tiles of these heights, which adds each step to a sum by `$add`.
macro_rules! kernel {
    ($method:ident, $V:ty, $($features:literal)?, [$($rows:literal)*], $add:expr) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn function<const ROWS: usize>(tile: &Tile) {
            const METHOD: Method = Method::$method;
            const A: usize = METHOD.units() * METHOD.widening();
            let mut ahead = tile.ahead.0;
            for index in 0..tile.count {
                let place = (index * ROWS, &mut ahead);
                // SAFETY: the caller's promise.
                unsafe { multiply_tile::<$V, A, { METHOD.units() }, ROWS>(tile, place, $add) }
            }
        }
        Kernel { method: Method::$method, lanes: <$V>::LANES, functions: &[$(function::<$rows>),*] }
    }};
}

/// The kernels of a level that has no VNNI, from its instructions.
#[cfg(any(target_arch = "x86_64", test))]
macro_rules! without_vnni {
    ($V:ty, $($features:literal)?, $bytes:ident, $add_words:ident, $add_halves:path, $split:path) => {{
        &[
            kernel!(Words, $V, $($features)?, [1 2 3 4], |sum, a, [b]| cross(sum, a, $split(b))),
            kernel!(Pairs, $V, $($features)?, [1 2 3 4], |sum, [a], [b]| {
                add_halves(sum, $bytes(a, b))
            }),
            kernel!(Quads, $V, $($features)?, [1 2 3 4], |sum, a, b| {
                $add_halves(sum, $add_words($bytes(a[0], b[0]), $bytes(a[1], b[1])))
            }),
        ]
    }};
}

impl Kernel {
    /// Those that the level has. The first puts no limit on the weights.
    pub fn all(simd: Simd) -> &'static [Self] {
        Self::of(simd, true)
    }

    /// With VNNI, if that is allowed and the CPU has it.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn of(simd: Simd, vnni: bool) -> &'static [Self] {
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::*;

        #[cfg(any(target_arch = "x86_64", test))]
        use crate::simd::Level;
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if vnni && is_x86_feature_detected!("avx512vnni") => &[kernel!(
                Dot, __m512i, "avx512f,avx512bw,avx512vnni", [1 2 3 4 5 6],
                |sum, [a], [b]| _mm512_dpbusd_epi32(sum, a, b)
            )],
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                without_vnni!(
                    __m512i,
                    "avx512f,avx512bw",
                    _mm512_maddubs_epi16,
                    _mm512_add_epi16,
                    add_halves,
                    x86::split_512
                )
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 if vnni && is_x86_feature_detected!("avxvnni") => &[kernel!(
                Dot, __m256i, "avx2,avxvnni", [1 2 3 4 5 6],
                |sum, [a], [b]| _mm256_dpbusd_avx_epi32(sum, a, b)
            )],
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => without_vnni!(
                __m256i,
                "avx2",
                _mm256_maddubs_epi16,
                _mm256_add_epi16,
                x86::add_halves_256,
                x86::split_256
            ),
            #[cfg(test)]
            Level::Emulated => emulated::WITHOUT_VNNI,
            _ => &[kernel!(Words, [i32; 4], , [1 2 3 4], |sum, a, [b]| cross(sum, a, split(b)))],
        }
    }

    /// The columns in a panel.
    pub fn width(&self) -> usize {
        2 * self.lanes
    }

    /// The most rows in a tile.
    pub fn height(&self) -> usize {
        self.functions.len()
    }

    /// Multiplies some rows of A by neighbouring panels of `depth` units, and writes the sums to the
    /// first columns of `y`. A row's sums start from its `initial` value. Each matrix comes with the
    /// distance between its rows. While one panel is in use, what follows it is fetched.
    pub fn multiply(
        &self,
        (initial, depth): (&[i32], usize),
        (a, a_stride): (&[i32], usize),
        (panels, others): (&[i32], &[Panel]),
        (y, y_stride): (&mut [i32], usize),
    ) {
        let (rows, width, height) = (initial.len(), self.width(), self.height());
        let (units, widening) = (self.method.units(), self.method.widening());
        let fits = |it: &Repeats| {
            it.weights.len() == it.starts.len() * self.lanes
                && it.starts.iter().all(|&start| start < depth)
        };
        assert!(depth.is_multiple_of(units));
        let a = a[..(rows - 1) * a_stride + depth * widening].as_ptr();
        let y = &mut y[..(rows - 1) * y_stride + others.len() * width];
        let (whole, rest) = (rows / height, rows % height);
        let ahead_step = (4 * units * width).div_ceil(whole.max(1));
        for (index, Panel { repeats, .. }) in others.iter().enumerate() {
            let panel = panels[index * width * depth..][..width * depth].as_ptr_range();
            assert!(repeats.iter().all(fits));
            for (top, count, height) in [(0, whole, height), (whole * height, 1, rest)] {
                if count == 0 || height == 0 {
                    continue;
                }
                let tile = Tile {
                    count,
                    a: a.wrapping_add(top * a_stride),
                    a_stride,
                    initial: initial[top..].as_ptr(),
                    b: panel.start,
                    depth: depth * widening,
                    repeats,
                    y: y[top * y_stride + index * width..].as_mut_ptr(),
                    y_stride,
                    ahead: (panel.end.cast(), ahead_step),
                };
                // SAFETY: the operands were checked above. The functions came from a `Simd`, so the
                // CPU has their instructions.
                unsafe { self.functions[height - 1](&tile) };
            }
        }
    }
}

/// AVX-512's instructions on plain arrays, saturation and all.
#[cfg(test)]
pub mod emulated {
    use bytemuck::cast;

    use super::*;

    type Lanes = [i32; 16];

    pub const WITHOUT_VNNI: &[Kernel] =
        without_vnni!(Lanes, , multiply_bytes, add_words, add_halves, split);
    pub const VNNI: Kernel = kernel!(Dot, Lanes, , [1 2 3 4 5 6], |sum, [a], [b]| {
        let terms = products(a, b);
        sum.add(from_fn(|lane| terms[4 * lane..][..4].iter().sum()))
    });

    fn products(a: Lanes, b: Lanes) -> [i32; 64] {
        let (a, b): ([u8; 64], [i8; 64]) = (cast(a), cast(b));
        from_fn(|at| i32::from(a[at]) * i32::from(b[at]))
    }

    fn multiply_bytes(a: Lanes, b: Lanes) -> Lanes {
        let terms = products(a, b).map(|term| term as i16);
        cast::<[i16; 32], _>(from_fn(|at| terms[2 * at].saturating_add(terms[2 * at + 1])))
    }

    fn add_words(a: Lanes, b: Lanes) -> Lanes {
        let [a, b]: [[i16; 32]; 2] = [a, b].map(cast);
        cast::<[i16; 32], _>(from_fn(|at| a[at].wrapping_add(b[at])))
    }
}
