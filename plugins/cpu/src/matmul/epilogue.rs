//! What `FusedMatMul` does to the product: adds a bias and a residual, and applies an activation.

use std::ops::Range;

use plugbay_api::{Error, Result};

use super::matrix::Matrix;
use crate::math;
use crate::simd::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None,
    Relu,
    Gelu,
    GeluTanh,
}

impl Activation {
    pub fn named(name: &[u8]) -> Result<Self> {
        match name {
            b"none" => Ok(Self::None),
            b"relu" => Ok(Self::Relu),
            b"gelu" => Ok(Self::Gelu),
            b"gelu_tanh" => Ok(Self::GeluTanh),
            _ => Err(Error::unimplemented(format!(
                "activation is \"{}\", but the cpu has only none, relu, gelu and gelu_tanh",
                name.escape_ascii()
            ))),
        }
    }
}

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
                match self.activation {
                    Activation::None => {}
                    Activation::Relu => {
                        for y in y {
                            *y = if *y < 0.0 { 0.0 } else { *y };
                        }
                    }
                    Activation::Gelu => math::gelu_in_place(fma, y),
                    Activation::GeluTanh => {
                        for y in y {
                            *y = math::gelu_tanh(fma, *y);
                        }
                    }
                }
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
