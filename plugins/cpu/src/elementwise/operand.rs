//! Presents an elementwise op's inputs as contiguous blocks, whatever their layout.
//!
//! A block is borrowed where the input is contiguous, and otherwise staged in a buffer that stays
//! in the L1 cache. So each op needs one loop, not one for each mix of strided, broadcast and
//! in-place inputs.

use plugbay_api::Result;
use smallvec::SmallVec;

use crate::kernels::Call;
use crate::number::Number;

/// The most elements in a block.
pub const BLOCK: usize = 512;

/// Contiguous rows this long are borrowed one by one. Shorter ones are staged several to a block.
const LONG_ROW: usize = 96;

/// The elements of an input that needs no [`Reader`]: it is contiguous, a `T`, and not in place.
#[inline(always)]
pub fn contiguous<'a, T: Number>(call: &Call<'a>, index: usize) -> Option<&'a [T]> {
    match &call.optional_input(index) {
        Some(x) if x.is_contiguous() && x.dtype() == T::DTYPE && call.in_place() != Some(index) => {
            x.values().ok()
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub enum Operand<'a, T> {
    /// The output starts with this input's values.
    InPlace,
    /// `origin` is the position of index zero in `span`.
    Strided { span: &'a [T], origin: usize, shape: &'a [i64], strides: &'a [i64] },
}

impl<'a, T: Number> Operand<'a, T> {
    pub fn of(call: &Call<'a>, index: usize) -> Result<Self> {
        if call.in_place() == Some(index) {
            return Ok(Self::InPlace);
        }
        let input = call.input(index)?.reinterpret(T::DTYPE)?;
        let (span, origin) = input.span()?;
        Ok(Self::Strided { span, origin, shape: input.shape(), strides: input.strides() })
    }

    /// The value of every element, if the operand is one value broadcast.
    pub fn scalar(self) -> Option<T> {
        match self {
            Self::Strided { span: &[value], .. } => Some(value),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: isize,
    index: usize,
}

/// A position in a strided tensor that advances in row-major order.
struct Cursor {
    row: Axis,
    /// The other axes, innermost first.
    outer: SmallVec<[Axis; 6]>,
    offset: usize,
}

impl Cursor {
    /// Merges axes that step evenly, so that rows are as long as they can be.
    fn new(origin: usize, shape: &[i64], strides: &[i64], mut start: usize) -> Self {
        let mut axes = SmallVec::<[Axis; 6]>::new();
        for (&size, &stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1) {
            let (size, stride) = (size as usize, stride as isize);
            match axes.last_mut() {
                Some(inner) if inner.stride * inner.size as isize == stride => inner.size *= size,
                _ => axes.push(Axis { size, stride, index: 0 }),
            }
        }
        let mut offset = origin;
        for axis in &mut axes {
            (axis.index, start) = (start % axis.size, start / axis.size);
            offset = offset.wrapping_add_signed(axis.index as isize * axis.stride);
        }
        let row =
            if axes.is_empty() { Axis { size: 1, stride: 0, index: 0 } } else { axes.remove(0) };
        Self { row, outer: axes, offset }
    }

    #[inline]
    fn left_in_row(&self) -> usize {
        self.row.size - self.row.index
    }

    /// Moves on by at most what is left in the row.
    #[inline]
    fn advance(&mut self, mut count: usize) {
        for axis in std::iter::once(&mut self.row).chain(&mut self.outer) {
            axis.index += count;
            self.offset = self.offset.wrapping_add_signed(count as isize * axis.stride);
            if axis.index < axis.size {
                return;
            }
            self.offset = self.offset.wrapping_add_signed(-(axis.size as isize) * axis.stride);
            (axis.index, count) = (0, 1);
        }
    }
}

/// Reads an operand block by block.
pub struct Reader<'a, T> {
    /// None for an operand that is in place.
    source: Option<(&'a [T], Cursor)>,
    buffer: Buffer<T>,
    /// How much of the buffer holds the value of a scalar operand.
    filled: usize,
}

#[repr(align(64))]
struct Buffer<T>([T; BLOCK]);

impl<'a, T: Number> Reader<'a, T> {
    /// Reads from element `start` on.
    pub fn new(operand: Operand<'a, T>, start: usize) -> Self {
        let source = match operand {
            Operand::InPlace => None,
            Operand::Strided { span, origin, shape, strides } => {
                Some((span, Cursor::new(origin, shape, strides, start)))
            }
        };
        Self { source, buffer: Buffer([T::ZERO; BLOCK]), filled: 0 }
    }

    /// The longest that the next block should be.
    #[inline]
    pub fn limit(&self) -> usize {
        match &self.source {
            Some((_, cursor)) if cursor.row.stride == 1 && cursor.row.size >= LONG_ROW => {
                cursor.left_in_row()
            }
            _ => BLOCK,
        }
    }

    /// The values for `output`, the next block of the result, which is within `limit`.
    #[inline]
    pub fn next<U: Number>(&mut self, output: &[U]) -> &[T] {
        if self.source.is_some() {
            return self.read(output.len());
        }
        let block = &mut self.buffer.0[..output.len()];
        block.copy_from_slice(bytemuck::cast_slice(output));
        block
    }

    fn read(&mut self, count: usize) -> &[T] {
        let Some((span, cursor)) = &mut self.source else { return &[] };
        if cursor.row.stride == 1 && count <= cursor.left_in_row() {
            let block = &span[cursor.offset..][..count];
            cursor.advance(count);
            return block;
        }
        let block = &mut self.buffer.0[..count];
        if let &[value] = *span {
            if self.filled < count {
                block.fill(value);
                self.filled = count;
            }
            return block;
        }
        let mut rest = &mut *block;
        while !rest.is_empty() {
            let run;
            (run, rest) = rest.split_at_mut(cursor.left_in_row().min(rest.len()));
            match cursor.row.stride {
                0 => run.fill(span[cursor.offset]),
                1 => run.copy_from_slice(&span[cursor.offset..][..run.len()]),
                stride => {
                    for (step, value) in run.iter_mut().enumerate() {
                        *value = span[cursor.offset.wrapping_add_signed(step as isize * stride)];
                    }
                }
            }
            cursor.advance(run.len());
        }
        block
    }
}

/// Splits off the next block of `output`, of at most `limit` elements.
#[inline]
pub fn next_block<'a, U>(output: &mut &'a mut [U], limit: usize) -> Option<&'a mut [U]> {
    let count = limit.min(output.len());
    output.split_off_mut(..count).filter(|block| !block.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{extent, positions};

    #[test]
    fn any_layout_reads_in_row_major_order_from_any_start() {
        let layouts: [(&[i64], &[i64]); 9] = [
            (&[], &[]),
            (&[1500], &[1]),
            (&[1500], &[0]),
            (&[1500], &[-2]),
            (&[7, 200], &[0, 1]),
            (&[200, 7], &[0, 1]),
            (&[3, 700], &[1, 0]),
            (&[5, 1, 30, 11], &[330, 99, 1, 30]),
            (&[2, 3, 2, 2, 3, 2, 2, 5], &[1, 0, -2, 9, 0, 40, -3, 1]),
        ];
        for (shape, strides) in layouts {
            let want = positions(shape, strides);
            let span: Vec<u32> = (0..extent(&want) as u32).collect();
            let operand = Operand::Strided { span: &span, origin: want[0], shape, strides };
            for start in [0, want.len() / 3, want.len() - 1] {
                let mut got = vec![0u32; want.len() - start];
                let (mut reader, mut rest) = (Reader::new(operand, start), &mut got[..]);
                while let Some(block) = next_block(&mut rest, reader.limit()) {
                    let values = reader.next(block);
                    block.copy_from_slice(values);
                }
                assert!(got.iter().map(|&at| at as usize).eq(want[start..].iter().copied()));
            }
        }
    }
}
