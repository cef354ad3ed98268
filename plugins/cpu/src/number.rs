//! Scalar arithmetic as ONNX defines it, for each element type. Integers wrap, and nothing panics.

use bytemuck::Pod;
use plugbay_api::{DType, Element};

use crate::simd::{Fma, Simd};

pub const FLOATS: &[DType] = &[DType::F32, DType::F64];
pub const BOOL: &[DType] = &[DType::BOOL];
pub const NUMBERS: &[DType] = NUMBERS_AND_BOOL.split_at(10).0;
pub const NUMBERS_AND_BOOL: &[DType] = &[
    DType::F32,
    DType::F64,
    DType::I8,
    DType::I16,
    DType::I32,
    DType::I64,
    DType::U8,
    DType::U16,
    DType::U32,
    DType::U64,
    DType::BOOL,
];

/// The unsigned integer type of the same size, for kernels that only move bits.
pub fn unsigned_like(dtype: DType) -> DType {
    match dtype.size() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        8 => DType::U64,
        _ => dtype,
    }
}

pub trait Number: Element + Pod + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    /// The identity of `maximum`.
    const LOWEST: Self;
    /// The identity of `minimum`.
    const HIGHEST: Self;

    /// What sums and products are accumulated in.
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn from_count(count: usize) -> Self;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// For integers, truncates, and gives zero for a divisor of zero.
    fn div(self, other: Self) -> Self;
    /// For integers, a negative exponent truncates as division does.
    fn power(self, exponent: Self) -> Self;
    fn neg(self) -> Self;
    fn magnitude(self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// NaN if either is.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }

    /// NaN if either is.
    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }

    /// Runs a loop over this type. Floats and `i64`, which SSE2 cannot compare, get a copy of it for
    /// each SIMD level. The other integers make do with the baseline's vectors, which keeps the
    /// build short and the library small.
    #[inline(always)]
    fn vectorised<R>(simd: Simd, body: impl FnOnce(Fma) -> R) -> R {
        if const { Self::DTYPE.is_float() || matches!(Self::DTYPE, DType::I64) } {
            simd.run(body)
        } else {
            body(Fma::BASELINE)
        }
    }
}

/// Defines one-line methods that are always inlined, as vectorised loops need.
macro_rules! inlined {
    ($(fn $name:ident $arguments:tt -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name $arguments -> $result {
            $body
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;
            type Wide = f64;

            inlined! {
                fn widen(self) -> f64 = self.into();
                fn narrow(wide: f64) -> Self = wide as Self;
                fn from_count(count: usize) -> Self = count as Self;
                fn add(self, other: Self) -> Self = self + other;
                fn sub(self, other: Self) -> Self = self - other;
                fn mul(self, other: Self) -> Self = self * other;
                fn div(self, other: Self) -> Self = self / other;
                fn power(self, exponent: Self) -> Self = self.powf(exponent);
                fn neg(self) -> Self = -self;
                fn magnitude(self) -> Self = self.abs();
            }
        }
    )*};
}
floats!(f32, f64);

macro_rules! integers {
    ($wide:ty: $($type:ty),*) => {$(
        impl Number for $type {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;
            type Wide = $wide;

            inlined! {
                fn widen(self) -> $wide = self.into();
                fn narrow(wide: $wide) -> Self = wide as Self;
                fn from_count(count: usize) -> Self = count as Self;
                fn add(self, other: Self) -> Self = self.wrapping_add(other);
                fn sub(self, other: Self) -> Self = self.wrapping_sub(other);
                fn mul(self, other: Self) -> Self = self.wrapping_mul(other);
                fn div(self, other: Self) -> Self =
                    if other == 0 { 0 } else { self.wrapping_div(other) };
                fn power(self, exponent: Self) -> Self =
                    wrapping_power(self.into(), exponent.into()) as Self;
                fn neg(self) -> Self = self.wrapping_neg();
                fn magnitude(self) -> Self =
                    if self < Self::ZERO { self.wrapping_neg() } else { self };
            }
        }
    )*};
}
integers!(i64: i8, i16, i32, i64);
integers!(u64: u8, u16, u32, u64);

/// The low 64 bits of the power, by repeated squaring.
fn wrapping_power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut square, mut bits, mut result) = (base as u64, exponent.unsigned_abs() as u64, 1u64);
    while bits != 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        square = square.wrapping_mul(square);
        bits >>= 1;
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integer_powers_are_exact_and_wrap() {
        assert_eq!(3i64.power(39), 4_052_555_153_018_976_267);
        for base in i8::MIN..=i8::MAX {
            for exponent in 0..=i8::MAX {
                assert_eq!(base.power(exponent), base.wrapping_pow(exponent as u32));
            }
        }
        assert_eq!(u64::MAX.power(u64::MAX), u64::MAX);
    }

    #[test]
    fn negative_integer_exponents_truncate() {
        assert_eq!([2, 1, -1, 0, -2].map(|base: i32| base.power(-3)), [0, 1, -1, 0, 0]);
        assert_eq!((-1i64).power(i64::MIN), 1);
    }

    #[test]
    fn the_lowest_integer_wraps_instead_of_panicking() {
        assert_eq!([i32::MIN.div(-1), i32::MIN.neg(), i32::MIN.magnitude()], [i32::MIN; 3]);
        assert_eq!((-7i32).div(2), -3);
    }

    #[test]
    fn extremes_propagate_nan_from_either_side() {
        for (a, b) in [(f32::NAN, 1.0), (1.0, f32::NAN)] {
            assert!(Number::maximum(a, b).is_nan() && Number::minimum(a, b).is_nan());
        }
    }
}
