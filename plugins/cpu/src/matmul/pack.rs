//! Rearranges B into the panels that the microkernels read.
//!
//! A panel holds `width` neighbouring columns, row after row. The last is padded with zeros.

use bytemuck::Pod;

use super::matrix::Matrix;
use crate::machine::Machine;
use crate::simd::Simd;
use crate::transpose::transpose;

/// How many rows go to each panel in turn. They are read as that many sequential streams.
const ROWS: usize = 16;

pub fn packed_len(rows: usize, columns: usize, width: usize) -> usize {
    rows * columns.next_multiple_of(width)
}

/// Packs all of a matrix that is not empty, on several threads if it is large.
pub fn pack_in_parallel<T: Pod + Send + Sync>(
    machine: &Machine,
    b: Matrix<T>,
    width: usize,
    packed: &mut [T],
) {
    machine.for_rows(packed, b.rows * width, packed.len(), &|first, packed| {
        let left = first * width;
        pack(
            machine.simd,
            b.block(0..b.rows, left..b.columns.min(left + packed.len() / b.rows)),
            width,
            packed,
        );
    });
}

/// Fills the first [`packed_len`] elements of `packed`.
pub fn pack<T: Pod>(simd: Simd, b: Matrix<T>, width: usize, packed: &mut [T]) {
    // With the width a constant, a row is a few vector moves and not a call.
    match width {
        16 => pack_panels(simd, b, 16, packed),
        64 => pack_panels(simd, b, 64, packed),
        _ => pack_panels(simd, b, width, packed),
    }
}

#[inline(always)]
fn pack_panels<T: Pod>(simd: Simd, b: Matrix<T>, width: usize, packed: &mut [T]) {
    // A transposed matrix is sequential down its columns, so it goes a whole panel at a time.
    let step = if b.column_stride == 1 { ROWS } else { b.rows };
    for top in (0..b.rows).step_by(step) {
        for left in (0..b.columns).step_by(width) {
            let block = b.block(top..b.rows.min(top + step), left..b.columns.min(left + width));
            let target = &mut packed[left * b.rows + top * width..][..block.rows * width];
            if block.columns < width {
                target.fill(T::zeroed());
            }
            if block.column_stride == 1 && block.columns == width {
                for (row, target) in target.chunks_exact_mut(width).enumerate() {
                    target.copy_from_slice(&block.span[block.position(row, 0)..][..width]);
                }
            } else {
                gather(simd, block, width, target);
            }
        }
    }
}

/// Packs a block that is strided, or narrower than its panel.
#[inline(always)]
fn gather<T: Pod>(simd: Simd, block: Matrix<T>, width: usize, target: &mut [T]) {
    if block.row_stride == 1 && block.column_stride > 1 {
        let source = (&block.span[block.origin..], block.column_stride as usize);
        return transpose(simd, [block.columns, block.rows], source, (target, width));
    }
    for (row, target) in target.chunks_exact_mut(width).enumerate() {
        match block.row(row) {
            Some(values) => target[..values.len()].copy_from_slice(values),
            None => (0..block.columns).for_each(|at| target[at] = block.at(row, at)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Covers the widths of the levels that this CPU lacks, too.
    #[test]
    fn panels_of_every_width_hold_their_columns_and_then_zeros() {
        let (rows, columns) = (37, 150);
        let span: Vec<u32> = (1..=20_000).collect();
        for (row_stride, column_stride) in [(160, 1), (1, 40), (301, 2)] {
            let b = Matrix { span: &span, origin: 0, rows, columns, row_stride, column_stride };
            for width in [2, 8, 16, 32, 64] {
                let mut packed = vec![u32::MAX; packed_len(rows, columns, width)];
                pack(Simd::best(), b, width, &mut packed);
                for (at, &value) in packed.iter().enumerate() {
                    let (row, column) = (at / width % rows, at / width / rows * width + at % width);
                    assert_eq!(value, if column < columns { b.at(row, column) } else { 0 });
                }
            }
        }
    }
}
