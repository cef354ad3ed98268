//! `Cast` between any two element types. Every conversion to a float rounds once, to nearest even.
//! Integers wrap, and floats truncate and saturate on their way to an integer.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plugbay_api::{DType, Result};

use crate::kernels::{Kernels, Spec, input, output, with_type};
use crate::machine::Machine;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Cast", DType::ALL), |machine, call| {
        let (from, to) = (call.input(0)?.dtype(), call.describe_output(0)?.dtype());
        let x = with_type!(from, width, T => input::<T>(call, 0).map(bytemuck::cast_slice))?;
        let y = with_type!(to, width, T => output::<T>(call).map(bytemuck::cast_slice_mut))?;
        cast(machine, (from, x), (to, y))
    })
}

/// A value of any type, held exactly. It exists only in the source: each loop is compiled for one
/// pair of types, and the compiler removes the detour.
#[derive(Clone, Copy)]
enum Value {
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
}

impl Value {
    /// Rounds to odd: truncates, and sets the last bit if anything was lost. Rounding the result
    /// to a narrower float is then the same as rounding the value directly.
    #[inline(always)]
    fn to_odd_f32(self) -> f32 {
        let from_integer = |magnitude: u64| {
            let lost = (64 - magnitude.leading_zeros()).saturating_sub(f32::MANTISSA_DIGITS);
            let kept = magnitude >> lost;
            ((kept | u64::from(kept << lost != magnitude)) << lost) as f32
        };
        match self {
            Self::Signed(x) => from_integer(x.unsigned_abs()).copysign(x as f32),
            Self::Unsigned(x) => from_integer(x),
            Self::Single(x) => x,
            Self::Double(x) => {
                let nearest = x as f32;
                let size = f64::from(nearest.abs());
                let (above, below) = (size > x.abs(), size < x.abs());
                f32::from_bits((nearest.to_bits() - u32::from(above)) | u32::from(above | below))
            }
        }
    }
}

trait Convert: Pod {
    fn to_value(self) -> Value;
    fn from_value(value: Value) -> Self;
}

macro_rules! convert {
    ($($type:ty: |$x:ident| $to:expr, |$value:ident| $from:expr;)*) => {$(
        impl Convert for $type {
            #[inline(always)]
            fn to_value(self) -> Value {
                let $x = self;
                $to
            }

            #[inline(always)]
            fn from_value($value: Value) -> Self {
                $from
            }
        }
    )*};
}

macro_rules! primitives {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        convert! {
            $type: |x| Value::$variant(x.into()), |value| match value {
                Value::Signed(x) => x as Self,
                Value::Unsigned(x) => x as Self,
                // The same result as `as`, in a way that vectorises. Quantising depends on it.
                Value::Single(x) if size_of::<Self>() < 4 => {
                    let inside = x.clamp(Self::MIN as f32, Self::MAX as f32);
                    // SAFETY: the value is a number, and fits in 16 bits.
                    unsafe { (if x.is_nan() { 0.0 } else { inside }).to_int_unchecked::<i32>() as Self }
                }
                Value::Single(x) => x as Self,
                Value::Double(x) => x as Self,
            };
        }
    )*)*};
}

primitives! {
    Signed: i8, i16, i32, i64;
    Unsigned: u8, u16, u32, u64;
    Single: f32;
    Double: f64;
}

/// A bool's byte. It is an array so as to be a type other than `u8`.
type Bool = [u8; 1];

convert! {
    f16: |x| Value::Single(x.to_f32()), |value| Self::from_f32(value.to_odd_f32());
    bf16: |x| Value::Single(x.to_f32()), |value| Self::from_f32(value.to_odd_f32());
    Bool: |x| Value::Unsigned((x != [0]).into()), |value| [u8::from(match value {
        Value::Signed(x) => x != 0,
        Value::Unsigned(x) => x != 0,
        Value::Single(x) => x != 0.0,
        Value::Double(x) => x != 0.0,
    })];
}

/// Converts aligned elements, given as their bytes.
type Loop = fn(&[u8], &mut [u8]);

fn each<S: Convert, T: Convert>(x: &[u8], y: &mut [u8]) {
    let (x, y): (&[S], &mut [T]) = (bytemuck::cast_slice(x), bytemuck::cast_slice_mut(y));
    y.iter_mut().zip(x).for_each(|(y, x)| *y = T::from_value(x.to_value()));
}

fn choose(from: DType, to: DType) -> Result<Loop> {
    macro_rules! with_any_type {
        ($dtype:expr, $T:ident => $body:expr) => {
            match $dtype {
                DType::BOOL => { type $T = Bool; $body }
                DType::F16 => { type $T = f16; $body }
                DType::BF16 => { type $T = bf16; $body }
                dtype => with_type!(dtype, numbers, $T => $body),
            }
        };
    }
    use bytemuck::{cast_slice, cast_slice_mut};
    match (from, to) {
        _ if from == to => Ok(|x, y| y.copy_from_slice(x)),
        // The host widens f16 around most ops, and these use the CPU's conversion instructions.
        (DType::F16, DType::F32) => {
            Ok(|x, y| cast_slice::<_, f16>(x).convert_to_f32_slice(cast_slice_mut(y)))
        }
        (DType::F32, DType::F16) => {
            Ok(|x, y| cast_slice_mut::<_, f16>(y).convert_from_f32_slice(cast_slice(x)))
        }
        _ => with_any_type!(from, S => with_any_type!(to, T => Ok(each::<S, T> as Loop))),
    }
}

fn cast(machine: &Machine, (from, x): (DType, &[u8]), (to, y): (DType, &mut [u8])) -> Result<()> {
    let each = choose(from, to)?;
    machine.for_rows(y, to.size(), 2 * y.len() / to.size(), &|first, y| {
        each(&x[first * from.size()..][..y.len() / to.size() * from.size()], y);
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machines;

    fn one<S: Convert, T: Convert>(x: S) -> T {
        T::from_value(x.to_value())
    }

    #[test]
    fn small_integers_survive_every_pair_of_types() {
        const COUNT: usize = 40_001;
        let start: Vec<u8> = (0..COUNT).map(|index| (index % 101) as u8).collect();
        let machine = machines().last().unwrap();
        for (&a, &b) in DType::ALL.iter().flat_map(|a| DType::ALL.iter().map(move |b| (a, b))) {
            let (mut first, mut second) = (vec![0u64; COUNT], vec![0u64; COUNT]);
            let first = &mut bytemuck::cast_slice_mut(&mut first)[..COUNT * a.size()];
            let second = &mut bytemuck::cast_slice_mut(&mut second)[..COUNT * b.size()];
            let mut end = vec![0; COUNT];
            cast(machine, (DType::U8, &start), (a, first)).unwrap();
            cast(machine, (a, first), (b, second)).unwrap();
            cast(machine, (b, second), (DType::U8, &mut end)).unwrap();
            let limit = if a == DType::BOOL || b == DType::BOOL { 1 } else { u8::MAX };
            assert!(end.into_iter().eq(start.iter().map(|&x| x.min(limit))), "{a} to {b}");
        }
    }

    #[test]
    fn doubles_round_once_on_either_side_of_every_f16_tie() {
        for bits in 0..f16::MAX.to_bits() {
            let (low, high) = (f16::from_bits(bits), f16::from_bits(bits + 1));
            let tie = f64::midpoint(low.to_f64(), high.to_f64());
            let even = if bits % 2 == 0 { low } else { high };
            let got = [tie.next_down(), tie, tie.next_up(), -tie.next_up()].map(one::<_, f16>);
            assert_eq!(got, [low, even, high, -high]);
        }
        assert_eq!([1e300, f64::INFINITY].map(one::<_, f16>), [f16::INFINITY; 2]);
        assert!(one::<_, f16>(f64::NAN).is_nan());
    }

    #[test]
    fn large_integers_round_once_to_bf16() {
        let tie = (1i64 << 60) + (1 << 52);
        let got = [tie, tie + 1, -tie - 1].map(|x| one::<_, bf16>(x).to_f64() as i64);
        assert_eq!(got, [1 << 60, (1 << 60) + (1 << 53), -(1 << 60) - (1 << 53)]);
    }

    #[test]
    fn only_zero_is_false() {
        let got = [0.0, -0.0, 1e-300, f64::NAN].map(one::<_, Bool>);
        assert_eq!(got, [[0], [0], [1], [1]]);
        assert_eq!(one::<_, Bool>(256i32), [1]);
    }

    #[test]
    fn integers_wrap_and_floats_truncate() {
        assert_eq!((one::<_, i8>(200i32), one::<_, u64>(-1i8)), (-56, u64::MAX));
        assert_eq!([-2.9f32, 1e20, f32::NAN].map(one::<_, i32>), [-2, i32::MAX, 0]);
    }
}
