//! What `FusedMatMul` does to the product: adds a bias and a residual, and applies an activation.

use std::ops::Range;

use smallvec::SmallVec;

use super::matrix::{Batch, Matrix};
use super::tiling::{self, Finish, Right};
use crate::activation::Activation;
use crate::machine::Machine;
use crate::simd::Simd;

pub struct Epilogue<'a> {
    /// The bias, as a matrix whose rows are all the same, and the residual.
    pub addends: [Option<Matrix<'a, f32>>; 2],
    pub activation: Activation,
}

impl Epilogue<'_> {
    /// Writes the finished product of `a` and `b`, which has `n` columns, to `y`. The microkernel
    /// adds what it can, which is all the usual addends.
    pub fn multiply(
        mut self,
        machine: &Machine,
        (a, b, n): (Batch<f32>, Right<f32>, usize),
        y: &mut [f32],
    ) {
        let mut early = SmallVec::<[_; 2]>::new();
        if a.first.columns > 0 && self.addends.iter().flatten().all(|it| it.column_stride == 1) {
            early.extend(self.addends.iter_mut().filter_map(Option::take));
        }
        let is_done =
            self.activation == Activation::None && self.addends.iter().all(Option::is_none);
        let finish: Finish<f32> = &|row, columns, y| self.apply(machine.simd, row, columns, y);
        tiling::multiply_and_add(machine, (a, b, n), &early, (!is_done).then_some(finish), y);
    }

    /// Finishes `y`, which holds these columns of one row of the product.
    pub fn apply(&self, simd: Simd, row: usize, columns: Range<usize>, y: &mut [f32]) {
        simd.run(
            #[inline(always)]
            move |fma| {
                for addend in self.addends.iter().flatten() {
                    add(addend.block(row..row + 1, columns.clone()), y);
                }
                self.activation.apply(fma, y);
            },
        );
    }
}

#[inline(always)]
fn add(addend: Matrix<f32>, y: &mut [f32]) {
    if let Some(row) = addend.row(0) {
        for (y, x) in y.iter_mut().zip(row) {
            *y += x;
        }
    } else {
        for (column, y) in y.iter_mut().enumerate() {
            *y += addend.at(0, column);
        }
    }
}
