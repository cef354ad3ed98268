//! Rust's operators on tensors. Each gives a `Result`, and takes one on either side, but not both.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::sealed::Operand as _;
use super::{Operand, scales};
use crate::{Result, Tensor};

macro_rules! binary {
    ($($trait:ident $method:ident $op:literal),*) => {$(
        binary!(@left $trait $method $op: &Tensor, Tensor);
        binary!(@right $trait $method $op: f64, Result<Tensor>);
    )*};
    (@left $trait:ident $method:ident $op:literal: $($left:ty),*) => {$(
        impl<R: Operand> $trait<R> for $left {
            type Output = Result<Tensor>;

            #[inline]
            fn $method(self, right: R) -> Result<Tensor> {
                self.with($op, right)
            }
        }
    )*};
    (@right $trait:ident $method:ident $op:literal: $($left:ty),*) => {$(
        impl $trait<&Tensor> for $left {
            type Output = Result<Tensor>;

            fn $method(self, right: &Tensor) -> Result<Tensor> {
                match self.number() {
                    Some(number) => {
                        right.with_number(number, scales($op), |right, left| left.with($op, right))
                    }
                    None => self.beside(right)?.with($op, right),
                }
            }
        }

        impl $trait<Tensor> for $left {
            type Output = Result<Tensor>;

            fn $method(self, right: Tensor) -> Result<Tensor> {
                self.$method(&right)
            }
        }
    )*};
}
binary!(Add add "Add", Sub sub "Sub", Mul mul "Mul", Div div "Div", BitAnd bitand "And", BitOr bitor "Or");

macro_rules! unary {
    ($($trait:ident $method:ident $type:ty),*) => {$(
        impl $trait for $type {
            type Output = Result<Tensor>;

            fn $method(self) -> Result<Tensor> {
                self.apply(stringify!($trait), &[], &[])
            }
        }
    )*};
}
unary!(Neg neg &Tensor, Neg neg Tensor, Not not &Tensor, Not not Tensor);
