//! The product in `f32`. A row or two meet the weights in registers. More go to the `f32`
//! microkernel, for which a block of panels at a time is unpacked.

use std::ops::Range;

use super::Product;
use super::layout::{LONGEST_RUN, Layout, Weights, position};
use super::words::Words;
use crate::disjoint::Disjoint;
use crate::machine::Machine;
use crate::matmul::{
    CACHE_LINE, Encoded, HEIGHT, MOST_COLUMNS, Matrix, PRODUCTS_PER_COST, Right, STREAMS, abreast,
    multiply_and_add, read_ahead, share_panels, vectors_across,
};
#[cfg(any(target_arch = "x86_64", test))]
use crate::simd::Level;
use crate::vector::{Floats, Vector};

/// Up to this many rows are each multiplied alone.
const FEW_ROWS: usize = 2;
/// A run is added up before it is scaled, so its sum may be this many times A's peak. Where that
/// overflows, the row is multiplied again, divided by this.
const HEADROOM: f32 = (256 * LONGEST_RUN) as f32;

/// Chooses `$function::<V, BITS>` for a layout.
macro_rules! for_layout {
    ($layout:expr, $function:ident) => {
        match $layout.simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => for_layout!(@ $layout, $function, std::arch::x86_64::__m512i),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => for_layout!(@ $layout, $function, std::arch::x86_64::__m256i),
            #[cfg(test)]
            Level::Emulated => for_layout!(@ $layout, $function, [i32; 16]),
            _ => for_layout!(@ $layout, $function, [i32; 4]),
        }
    };
    (@ $layout:expr, $function:ident, $V:ty) => {
        if $layout.bits == 4 { $function::<$V, 4> } else { $function::<$V, 8> }
    };
}

pub fn multiply(machine: &Machine, product: Product, y: &mut [f32]) {
    let Product { a, weights, bias } = product;
    let (layout, n) = (weights.layout, weights.layout.columns);
    if a.rows > FEW_ROWS {
        let bias =
            bias.map(|bias| Matrix { rows: a.rows, row_stride: 0, ..Matrix::dense(bias, 1, n) });
        let operands = (a.into(), Right::Encoded(&weights), n);
        return multiply_and_add(machine, operands, bias.as_slice(), None, y);
    }
    let (y, cost) = (Disjoint::new(y), HEIGHT * n * a.columns / PRODUCTS_PER_COST);
    share_panels(machine, layout.panels(), [size_of_val(weights.words), cost], &|panels| {
        let columns = layout.columns_of(panels.clone());
        for row in 0..a.rows {
            // SAFETY: the ranges are disjoint.
            let y = unsafe { y.slice(row * n + columns.start, columns.len()) };
            multiply_row(&product, row, panels.clone(), y);
        }
    });
}

/// Writes to `y` the product of one row and some panels.
pub fn multiply_row(product: &Product, row: usize, panels: Range<usize>, y: &mut [f32]) {
    type Sum = unsafe fn(&Layout, &[f32], &[*const u8], &mut [[f32; MOST_COLUMNS]]);
    let (layout, k) = (&product.weights.layout, product.a.columns);
    let (sum, a): (Sum, _) = (for_layout!(layout, sum), &product.a.span[row * k..][..k]);
    assert!(k <= layout.runs * layout.run);
    for (group, count) in abreast(panels.clone()) {
        let b = group.map(|panel| product.weights.panel(panel));
        let mut sums = [[0.0; MOST_COLUMNS]; STREAMS];
        // SAFETY: the function is for the layout, and the panels are whole and long enough.
        let add = |a: &[f32], sums: &mut _| unsafe { sum(layout, a, &b[..count], sums) };
        add(a, &mut sums);
        if !sums.as_flattened().iter().fold(true, |all, sum| all & sum.is_finite()) {
            let mut again = [[0.0; MOST_COLUMNS]; STREAMS];
            add(&Vec::from_iter(a.iter().map(|a| a / HEADROOM)), &mut again);
            let pairs = sums.as_flattened_mut().iter_mut().zip(again.as_flattened());
            pairs.filter(|it| !it.0.is_finite()).for_each(|(sum, again)| *sum = again * HEADROOM);
        }
        for (&panel, sums) in group[..count].iter().zip(&sums) {
            product.finish(panel, sums, &mut y[(panel - panels.start) * layout.width..]);
        }
    }
}

/// One code of each word, less its zero point, exactly. A factor takes the place of most shifts.
#[inline(always)]
fn centred<V: Words, const BITS: u32>(words: V, code: u32, minus_zeros: V::Floats) -> V::Floats {
    let (half, lowest) = (position(code, BITS) / 16 * 16, position(code, BITS) % 16);
    // SAFETY: a vector of this level exists.
    let mask = unsafe { V::splat(((1 << BITS) - 1) << lowest) };
    let raised = words.shift_right(half).and(mask).to_floats();
    match lowest {
        0 => raised.add(minus_zeros),
        _ => raised.mul_add(raised.filled(1.0 / (1 << lowest) as f32), minus_zeros),
    }
}

/// Adds the products of a row and each panel to `totals`.
///
/// # Safety
/// `V` and `BITS` are the layout's. The panels are whole, and have a code for each of A.
unsafe fn sum<V: Words, const BITS: u32>(
    layout: &Layout,
    a: &[f32],
    panels: &[*const u8],
    totals: &mut [[f32; MOST_COLUMNS]],
) {
    let (whole, mut last) = (a.len() / layout.run, [0.0; LONGEST_RUN]);
    last[..a.len() % layout.run].copy_from_slice(&a[whole * layout.run..]);
    let runs = a.len().div_ceil(layout.run);
    // SAFETY: the caller's promise.
    unsafe {
        V::enter(
            #[inline(always)]
            move |_| {
                let (layout, across, codes) = (*layout, vectors_across::<V>(), 32 / BITS);
                let (zero, row_bytes) = (V::Floats::splat(0.0), across * size_of::<V>());
                for run in 0..runs {
                    let a =
                        if run < whole { a.as_ptr().add(run * layout.run) } else { last.as_ptr() };
                    let [header, first] = layout.offsets(run);
                    for (panel, totals) in panels.iter().zip(totals.iter_mut()) {
                        read_ahead(panel.add(header));
                        let (mut scales, mut minus_zeros) = ([zero; 4], [zero; 4]);
                        for at in 0..across {
                            let [scale, zeros] = layout.header::<_, BITS>(panel.add(header), at);
                            (scales[at], minus_zeros[at]) = (scale, zero.sub(zeros));
                        }
                        // Two sums for each vector keep the multipliers busy.
                        let mut sums = [[zero; 2]; 4];
                        for word in 0..layout.run_words() {
                            let row = panel.add(first + word * row_bytes);
                            for line in 0..row_bytes.div_ceil(CACHE_LINE) {
                                read_ahead(row.add(line * CACHE_LINE));
                            }
                            for code in 0..codes {
                                let factor = zero.filled(*a.add((word as u32 * codes + code) as _));
                                for at in 0..across {
                                    let words = V::load(row.cast::<i32>().add(at * V::LANES));
                                    let weights = centred::<V, BITS>(words, code, minus_zeros[at]);
                                    let sum = &mut sums[at][code as usize % 2];
                                    *sum = factor.mul_add(weights, *sum);
                                }
                            }
                        }
                        for at in 0..across {
                            let total = totals.as_mut_ptr().add(at * V::LANES);
                            let sum = sums[at][0].add(sums[at][1]);
                            sum.mul_add(scales[at], Vector::load(total)).store(total);
                        }
                    }
                }
            },
        );
    }
}

/// Writes some runs of a panel as rows of `f32`.
///
/// # Safety
/// `V` and `BITS` are the layout's. The panel has those runs, and `target` has room for them.
unsafe fn unpack<V: Words, const BITS: u32>(
    layout: &Layout,
    panel: *const u8,
    runs: Range<usize>,
    target: *mut f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        V::enter(
            #[inline(always)]
            move |_| {
                let (layout, across, codes) = (*layout, vectors_across::<V>(), 32 / BITS);
                let (zero, width, mut target) = (V::Floats::splat(0.0), across * V::LANES, target);
                for run in runs {
                    let [header, first] = layout.offsets(run);
                    let (mut scales, mut minus_zeros) = ([zero; 4], [zero; 4]);
                    for at in 0..across {
                        let [scale, zeros] = layout.header::<_, BITS>(panel.add(header), at);
                        (scales[at], minus_zeros[at]) = (scale, zero.sub(zeros));
                    }
                    for word in 0..layout.run_words() {
                        let row = panel.add(first).cast::<i32>().add(word * width);
                        let mut words = [V::splat(0); 4];
                        for (at, words) in words[..across].iter_mut().enumerate() {
                            *words = V::load(row.add(at * V::LANES));
                        }
                        for code in 0..codes {
                            for at in 0..across {
                                let weights = centred::<V, BITS>(words[at], code, minus_zeros[at]);
                                weights.mul(scales[at]).store(target.add(at * V::LANES));
                            }
                            target = target.add(width);
                        }
                    }
                }
            },
        );
    }
}

impl Encoded<f32> for Weights<'_> {
    fn unit(&self) -> usize {
        self.layout.run
    }

    fn decode(&self, depth: Range<usize>, panels: Range<usize>, target: &mut [f32]) {
        type Unpack = unsafe fn(&Layout, *const u8, Range<usize>, *mut f32);
        let (layout, unpack): (_, Unpack) = (&self.layout, for_layout!(self.layout, unpack));
        let runs = depth.start / layout.run..depth.end.div_ceil(layout.run);
        assert!(runs.end <= layout.runs);
        let targets = target.chunks_exact_mut(runs.len() * layout.run * layout.width);
        for (panel, target) in panels.zip(targets) {
            // SAFETY: the function is for the layout, and the sizes were checked above.
            unsafe { unpack(layout, self.panel(panel), runs.clone(), target.as_mut_ptr()) };
        }
    }

    fn source(&self, panels: Range<usize>) -> &[f32] {
        self.panels(panels)
    }
}
