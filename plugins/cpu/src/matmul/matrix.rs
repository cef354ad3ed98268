//! Strided views of a matrix, and of a batch of them.

use std::ops::Range;

use plugbay_api::{Element, Error, Result};

use crate::kernels::Input;
use crate::room::ensure_room;

/// Element (row, column) is `span[origin + row * row_stride + column * column_stride]`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    pub span: &'a [T],
    pub origin: usize,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// The row-major matrix that `span` starts with.
    pub fn dense(span: &'a [T], rows: usize, columns: usize) -> Self {
        Self { span, origin: 0, rows, columns, row_stride: columns as isize, column_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        Self {
            rows: columns,
            columns: rows,
            row_stride: column_stride,
            column_stride: row_stride,
            ..self
        }
    }

    #[inline(always)]
    pub fn position(&self, row: usize, column: usize) -> usize {
        let offset = row as isize * self.row_stride + column as isize * self.column_stride;
        self.origin.wrapping_add_signed(offset)
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> T {
        self.span[self.position(row, column)]
    }

    /// A row's elements, if they lie next to each other.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Option<&'a [T]> {
        (self.column_stride == 1).then(|| &self.span[self.position(row, 0)..][..self.columns])
    }

    #[inline(always)]
    pub fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let origin = self.position(rows.start, columns.start);
        Self { origin, rows: rows.len(), columns: columns.len(), ..*self }
    }

    /// Whether the matrix has elements, and all of them lie in `span`.
    #[inline(always)]
    pub fn is_in_bounds(&self) -> bool {
        let (bottom, right) = (self.rows.wrapping_sub(1), self.columns.wrapping_sub(1));
        let inside = |row, column| self.position(row, column) < self.span.len();
        let corners =
            inside(0, 0) && inside(0, right) && inside(bottom, 0) && inside(bottom, right);
        self.rows > 0 && self.columns > 0 && corners
    }
}

/// The matrices in the last two axes of a tensor.
#[derive(Clone, Copy)]
pub struct Batch<'a, T> {
    pub first: Matrix<'a, T>,
    shape: &'a [i64],
    strides: &'a [i64],
}

impl<'a, T> From<Matrix<'a, T>> for Batch<'a, T> {
    fn from(first: Matrix<'a, T>) -> Self {
        Self { first, shape: &[], strides: &[] }
    }
}

impl<'a, T: Copy> Batch<'a, T> {
    pub fn new(
        (span, origin): (&'a [T], usize),
        shape: &'a [i64],
        strides: &'a [i64],
    ) -> Result<Self> {
        let (Some((outer, &[rows, columns])), Some((outer_strides, &[row_stride, column_stride]))) =
            (shape.split_last_chunk(), strides.split_last_chunk())
        else {
            // An empty tensor needs no strides, and none is ever followed.
            return match shape {
                [.., _, _] if shape.contains(&0) => {
                    Self::new((span, 0), &shape[shape.len() - 2..], &[0, 0])
                }
                _ => Err(Error::invalid(format!("expected matrices, but the shape is {shape:?}"))),
            };
        };
        let first = Matrix {
            span,
            origin,
            rows: rows as usize,
            columns: columns as usize,
            // The stride of an axis of size 1 may be anything.
            row_stride: if rows > 1 { row_stride as isize } else { 0 },
            column_stride: if columns > 1 { column_stride as isize } else { 1 },
        };
        Ok(Self { first, shape: outer, strides: outer_strides })
    }

    pub fn of(input: Input<'a>) -> Result<Self>
    where
        T: Element,
    {
        let batch =
            Self::new(input.reinterpret(T::DTYPE)?.span()?, input.shape(), input.strides())?;
        // A broadcast matrix of any size takes no memory, and a product with it could take years
        // that nothing can interrupt. So it may be only as large as one that is stored.
        let Matrix { span, rows, columns, .. } = batch.first;
        if rows * columns > span.len() {
            ensure_room(rows * columns, size_of::<T>())?;
        }
        Ok(batch)
    }

    /// The matrix at this row-major position in the batch.
    pub fn matrix(&self, mut index: usize) -> Matrix<'a, T> {
        let mut origin = self.first.origin;
        for (&size, &stride) in self.shape.iter().zip(self.strides).rev() {
            origin = origin.wrapping_add_signed((index % size as usize) as isize * stride as isize);
            index /= size as usize;
        }
        Matrix { origin, ..self.first }
    }
}
