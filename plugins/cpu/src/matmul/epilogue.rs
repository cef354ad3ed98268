//! What `FusedMatMul` does to the product: adds a bias and a residual, and applies an activation.

use std::ops::Range;

use super::matrix::Matrix;
use crate::activation::Activation;
use crate::simd::Simd;

pub struct Epilogue<'a> {
    /// The bias, as a matrix whose rows are all the same, and the residual.
    pub addends: [Option<Matrix<'a, f32>>; 2],
    pub activation: Activation,
}

impl Epilogue<'_> {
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
