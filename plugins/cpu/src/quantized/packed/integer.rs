//! The product with A rounded to 8 bits, each run by its own scale. A run's sum is an exact integer.
//!
//! A row is quantised as records, one for each run: its scale, the negated sum of its codes, and the
//! codes. Those take a byte each for 4-bit weights, and two for 8-bit ones, whose products a byte
//! multiplier would saturate on.

use std::array::from_fn;
use std::ops::Range;

use plugbay_api::Result;

use super::layout::{LONGEST_RUN, Layout};
use super::words::Words;
use super::{Product, exact};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share, share_in_units};
use crate::matmul::{
    CACHE_LINE, HEIGHT, MOST_COLUMNS, PRODUCTS_PER_COST, STREAMS, abreast, read_ahead,
    share_panels, start_streams, vectors_across,
};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::vector::{Floats, Vector};
use crate::workspace::with_workspace;

/// The rows in a tile, which share the unpacking of its weights.
const ROWS: usize = 4;
/// The most rows in a task. Their records stay in the L2 cache, and each panel in L1 while they pass.
const TASK_ROWS: usize = 32;
/// The words of a record before its codes.
const HEAD: usize = 2;
/// The bits of the peaks that a run may have, besides 0: from 2⁻¹⁰⁰ to 2¹⁰⁰. Scaling by any other could
/// overflow, so a row with one, or with a NaN, is multiplied in `f32`.
const PEAKS: Range<u32> = 27 << 23..227 << 23;
/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// A tile's sums: those of each row for one panel, or of one row for each panel.
type Totals = [[f32; MOST_COLUMNS]; ROWS];
const _: () = assert!(STREAMS <= ROWS);
type Tile = unsafe fn(&Layout, &[i32], &[*const u8], &mut Totals);

/// The functions for one row and for [`ROWS`].
#[derive(Clone, Copy)]
pub struct Tiles([Tile; 2]);

/// `None` at the portable level, whose integer products are no faster than its floats. VNNI is used
/// if that is allowed and the CPU has it.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
pub fn tiles(simd: Simd, bits: usize, vnni: bool) -> Option<Tiles> {
    use crate::simd::Level;
    macro_rules! of {
        ($V:ty) => {
            Some(Tiles(match bits {
                4 => [tile::<$V, 4, 1>, tile::<$V, 4, ROWS>],
                _ => [tile::<$V, 8, 1>, tile::<$V, 8, ROWS>],
            }))
        };
    }
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 if vnni && is_x86_feature_detected!("avx512vnni") => {
            of!(crate::vector::x86::Vnni)
        }
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => of!(std::arch::x86_64::__m512i),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => of!(std::arch::x86_64::__m256i),
        #[cfg(test)]
        Level::Emulated => of!([i32; 16]),
        _ => None,
    }
}

pub fn multiply(machine: &Machine, tiles: Tiles, product: Product, y: &mut [f32]) -> Result<()> {
    let (layout, m, k) = (&product.weights.layout, product.a.rows, product.a.columns);
    let (panels, runs) = (layout.panels(), k.div_ceil(layout.run));
    assert!(runs <= layout.runs);
    let task = Task { tiles, product, row_words: runs * record_words(layout), y: Disjoint::new(y) };
    let cost = (layout.columns * k).saturating_mul(HEIGHT.max(m / 2)) / PRODUCTS_PER_COST;
    let threads = machine.tasks_at_once(usize::MAX, cost);
    ensure_room(m.min(TASK_ROWS) * task.row_words, threads * size_of::<i32>())?;
    if m <= TASK_ROWS {
        let sizes = [size_of_val(product.weights.words), cost];
        // SAFETY: the ranges are disjoint.
        share_panels(machine, panels, sizes, &|panels| unsafe { task.run(0..m, panels) });
        return Ok(());
    }
    // Each task quantises its own rows, so columns are shared out only where rows are too few.
    let least = m.div_ceil(TASK_ROWS);
    let row_parts = if least < threads { least } else { least.next_multiple_of(threads) };
    let column_parts = threads.div_ceil(row_parts).min(panels);
    machine.for_short_ranges(row_parts * column_parts, cost, &|parts| {
        for part in parts {
            let rows = share_in_units(m, ROWS, row_parts, part / column_parts);
            // SAFETY: the parts are disjoint.
            unsafe { task.run(rows, share(panels, column_parts, part % column_parts)) };
        }
    });
    Ok(())
}

#[inline(always)]
fn record_words(layout: &Layout) -> usize {
    HEAD + 2 * layout.run_words()
}

struct Task<'a> {
    tiles: Tiles,
    product: Product<'a>,
    /// The size of a quantised row.
    row_words: usize,
    y: Disjoint<'a, f32>,
}

impl Task<'_> {
    /// Computes up to [`TASK_ROWS`] rows, in the columns of some panels.
    ///
    /// # Safety
    /// Nothing else reaches those elements of the result.
    unsafe fn run(&self, rows: Range<usize>, panels: Range<usize>) {
        let Self { tiles: Tiles([one_row, several_rows]), ref product, row_words, .. } = *self;
        let (Product { a, weights, .. }, layout) = (product, &product.weights.layout);
        let y = |row: usize, panels: Range<usize>| {
            let columns = layout.columns_of(panels);
            // SAFETY: the caller's promise.
            unsafe { self.y.slice(row * layout.columns + columns.start, columns.len()) }
        };
        // The weights are on their way while A is quantised.
        if let Some((group, count)) = abreast(panels.clone()).next() {
            start_streams(&group.map(|panel| weights.panel(panel))[..count]);
        }
        let mut is_quantized = [false; TASK_ROWS];
        with_workspace(rows.len() * row_words, |records: &mut [i32]| {
            for (index, records) in records.chunks_mut(row_words).enumerate() {
                let row = &a.span[(rows.start + index) * a.columns..][..a.columns];
                is_quantized[index] = quantize(layout, row, records);
            }
            let (whole, rest) = records.split_at(rows.len() / ROWS * ROWS * row_words);
            let mut totals = [[0.0; MOST_COLUMNS]; ROWS];
            for (group, count) in abreast(panels.clone()) {
                let b = group.map(|panel| weights.panel(panel));
                // These come first, since they bring the panels from memory side by side.
                for (row, a) in (rows.end - rows.len() % ROWS..).zip(rest.chunks(row_words)) {
                    // SAFETY: the function is for the layout, whose panels have A's runs.
                    unsafe { one_row(layout, a, &b[..count], &mut totals) };
                    for (&panel, sums) in group[..count].iter().zip(&totals) {
                        product.finish(panel, sums, y(row, panel..panel + 1));
                    }
                }
                for (&panel, b) in group[..count].iter().zip(b) {
                    for (top, a) in rows.clone().step_by(ROWS).zip(whole.chunks(ROWS * row_words)) {
                        // SAFETY: as above.
                        unsafe { several_rows(layout, a, &[b], &mut totals) };
                        for (row, sums) in (top..).zip(&totals) {
                            product.finish(panel, sums, y(row, panel..panel + 1));
                        }
                    }
                }
            }
        });
        for (row, _) in rows.zip(is_quantized).filter(|&(_, is_quantized)| !is_quantized) {
            exact::multiply_row(product, row, panels.clone(), y(row, panels.clone()));
        }
    }
}

/// Writes a row's records, and says whether they stand for it.
fn quantize(layout: &Layout, row: &[f32], records: &mut [i32]) -> bool {
    layout.simd.at_most_avx2().run(
        #[inline(always)]
        |_| match layout.run {
            LONGEST_RUN => quantize_runs::<LONGEST_RUN>(layout, row, records),
            _ => quantize_runs::<{ LONGEST_RUN / 2 }>(layout, row, records),
        },
    )
}

#[inline(always)]
fn quantize_runs<const RUN: usize>(layout: &Layout, row: &[f32], records: &mut [i32]) -> bool {
    let ((whole, rest), mut last, mut is_sound) = (row.as_chunks::<RUN>(), [0.0; RUN], true);
    last[..rest.len()].copy_from_slice(rest);
    for (index, record) in records.chunks_exact_mut(record_words(layout)).enumerate() {
        let run = whole.get(index).unwrap_or(&last);
        let peak = run.iter().fold(0, |peak, x| x.abs().to_bits().max(peak));
        is_sound &= peak == 0 || PEAKS.contains(&peak);
        let factor = if PEAKS.contains(&peak) { 127.0 / f32::from_bits(peak) } else { 0.0 };
        let mut codes = [0_i32; RUN];
        for (code, x) in codes.iter_mut().zip(run) {
            *code = (x * factor + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        }
        let sum = codes.iter().fold(0_i32, |sum, &code| sum.wrapping_add(code));
        let (head, target) = record.split_at_mut(HEAD);
        head.copy_from_slice(bytemuck::cast_slice(&[f32::from_bits(peak) / 127.0, -(sum as f32)]));
        if layout.bits == 4 {
            let target = &mut bytemuck::cast_slice_mut::<_, i8>(target)[..RUN];
            target.iter_mut().zip(codes).for_each(|(target, code)| *target = code as i8);
        } else {
            let target = &mut bytemuck::cast_slice_mut::<_, i16>(target)[..RUN];
            target.iter_mut().zip(codes).for_each(|(target, code)| *target = code as i16);
        }
    }
    is_sound
}

/// Multiplies `HEIGHT` quantised rows by each panel.
///
/// # Safety
/// `V` and `BITS` are the layout's. The panels are whole, and have a run for each record of a row.
unsafe fn tile<V: Words, const BITS: u32, const HEIGHT: usize>(
    layout: &Layout,
    a: &[i32],
    panels: &[*const u8],
    totals: &mut Totals,
) {
    let row_words = a.len() / HEIGHT;
    assert!(panels.len() * HEIGHT <= totals.len());
    let rows: [_; HEIGHT] = from_fn(|row| a[row * row_words..].as_ptr());
    // SAFETY: the caller's promise.
    unsafe {
        V::enter(
            #[inline(always)]
            move |_| {
                let (layout, across, zero) =
                    (*layout, vectors_across::<V>(), V::Floats::splat(0.0));
                let (row_bytes, record_words) = (across * size_of::<V>(), record_words(&layout));
                let mask = V::splat(if BITS == 4 { 0x0f0f_0f0f } else { 0x00ff_00ff });
                for totals in totals.iter_mut() {
                    (0..across).for_each(|at| zero.store(totals.as_mut_ptr().add(at * V::LANES)));
                }
                let (mut run, mut record) = (0, 0);
                while record < row_words {
                    let [header, first] = layout.offsets(run);
                    for (panel, totals) in panels.iter().zip(totals.as_chunks_mut::<HEIGHT>().0) {
                        read_ahead(panel.add(header));
                        let mut sums = [[V::splat(0); 4]; HEIGHT];
                        for word in 0..layout.run_words() {
                            let row = panel.add(first + word * row_bytes);
                            for line in 0..row_bytes.div_ceil(CACHE_LINE) {
                                read_ahead(row.add(line * CACHE_LINE));
                            }
                            for half in 0..2 {
                                let mut codes = [mask; 4];
                                for (at, codes) in codes[..across].iter_mut().enumerate() {
                                    let words = V::load(row.cast::<i32>().add(at * V::LANES));
                                    *codes = words.shift_right(half as u32 * BITS).and(mask);
                                }
                                for (a, sums) in rows.iter().zip(&mut sums) {
                                    let a = V::splat(*a.add(record + HEAD + 2 * word + half));
                                    for (sum, codes) in sums[..across].iter_mut().zip(codes) {
                                        *sum = match BITS {
                                            4 => codes.add_byte_products(a, *sum),
                                            _ => codes.mul_add(a, *sum),
                                        };
                                    }
                                }
                            }
                        }
                        let mut headers = [[zero; 2]; 4];
                        for (at, pair) in headers[..across].iter_mut().enumerate() {
                            *pair = layout.header::<_, BITS>(panel.add(header), at);
                        }
                        for ((a, sums), totals) in rows.iter().zip(&sums).zip(totals) {
                            let head = a.add(record).cast::<f32>();
                            let (step, minus_sum) = (zero.filled(*head), zero.filled(*head.add(1)));
                            for (at, &[scales, zeros]) in headers[..across].iter().enumerate() {
                                let sum = if BITS == 4 { sums[at].totals() } else { sums[at] };
                                let centred = zeros.mul_add(minus_sum, sum.to_floats());
                                let total = totals.as_mut_ptr().add(at * V::LANES);
                                centred.mul(step).mul_add(scales, Vector::load(total)).store(total);
                            }
                        }
                    }
                    (run, record) = (run + 1, record + record_words);
                }
            },
        );
    }
}
