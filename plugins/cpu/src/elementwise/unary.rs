//! Elementwise ops of one input.

use plugbay_api::{Error, Result};

use super::operand::{Operand, Reader, contiguous, next_block};
use super::{POLYNOMIAL, SCALAR_CALL, spec};
use crate::kernels::{Call, Kernels, Node, output, with_type};
use crate::machine::{Machine, TASK_COST};
use crate::math::{self, double};
use crate::number::{BOOL, FLOATS, NUMBERS, Number};
use crate::simd::Simd;

/// An op over slices of one length.
pub type Loop<'a, T, U = T> = &'a (dyn Fn(Simd, &[T], &mut [U]) + Sync);

/// The [`Loop`] that applies an expression to each element.
macro_rules! each {
    (|$x:ident| $value:expr) => {
        each!(|_fma, $x| $value)
    };
    (|$fma:ident, $x:ident| $value:expr) => {
        &|simd, x: &[T], y: &mut [_]| {
            T::vectorised(
                simd,
                #[inline(always)]
                move |$fma| {
                    for (y, &$x) in y.iter_mut().zip(x) {
                        *y = $value;
                    }
                },
            )
        }
    };
}
pub(super) use each;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    macro_rules! add {
        ($op:literal, $dtypes:expr, $types:tt, $cost:expr, $each:expr) => {
            kernels.add(spec($op, $dtypes, 1), |machine, call| {
                with_type!(call.input(0)?.dtype(), $types, T => {
                    run::<T, T>(machine, call, $cost, $each)
                })
            })?
        };
    }
    add!("Abs", NUMBERS, numbers, 1, each!(|x| x.magnitude()));
    add!("Neg", NUMBERS, numbers, 1, each!(|x| x.neg()));
    add!("Sign", NUMBERS, numbers, 1, each!(|x| sign(x)));
    add!("Relu", NUMBERS, numbers, 1, each!(|x| relu(x)));
    add!("Sqrt", FLOATS, floats, POLYNOMIAL, each!(|x| x.sqrt()));
    add!("Reciprocal", FLOATS, floats, POLYNOMIAL, each!(|x| x.recip()));
    add!("Softsign", FLOATS, floats, POLYNOMIAL, each!(|x| x / (x.abs() + 1.0)));
    add!("Floor", FLOATS, floats, 1, each!(|x| x.floor()));
    add!("Ceil", FLOATS, floats, 1, each!(|x| x.ceil()));
    add!("Round", FLOATS, floats, 1, each!(|x| x.round_ties_even()));

    // A function with a vectorised form for f32 and a scalar one for f64.
    macro_rules! transcendental {
        ($single:path, $double:path) => {
            transcendental!(@loop each!(|fma, x| $single(fma, x)), $double)
        };
        (@loop $single:expr, $double:path) => {
            |machine: &Machine, call: &Call<'_>| {
                type T = f32;
                if call.input(0)?.dtype() == plugbay_api::DType::F32 {
                    return run::<T, T>(machine, call, POLYNOMIAL, $single);
                }
                run::<f64, f64>(machine, call, SCALAR_CALL, &|_, x, y| {
                    y.iter_mut().zip(x).for_each(|(y, &x)| *y = $double(x));
                })
            }
        };
    }
    kernels.add(spec("Exp", FLOATS, 1), transcendental!(math::exp, f64::exp))?;
    kernels.add(spec("Expm1", FLOATS, 1), transcendental!(math::expm1, f64::exp_m1))?;
    kernels.add(spec("Log1p", FLOATS, 1), transcendental!(math::log1p, f64::ln_1p))?;
    kernels.add(spec("Erf", FLOATS, 1), transcendental!(math::erf, libm::erf))?;
    kernels.add(spec("Tanh", FLOATS, 1), transcendental!(math::tanh, f64::tanh))?;
    const SIGMOID: Loop<f32> = &|simd, x, y| {
        simd.run(
            #[inline(always)]
            |fma| math::sigmoid_of_each(fma, x, y),
        )
    };
    kernels.add(spec("Sigmoid", FLOATS, 1), transcendental!(@loop SIGMOID, double::sigmoid))?;
    let gelu = spec("Gelu", FLOATS, 1).supports(|node| is_tanh_form(node).map(drop));
    kernels.add(gelu, |machine, call| match is_tanh_form(call)? {
        false => transcendental!(math::gelu, double::gelu)(machine, call),
        true => transcendental!(math::gelu_tanh, double::gelu_tanh)(machine, call),
    })?;

    kernels.add(spec("IsInf", FLOATS, 0), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            // Nothing equals NaN.
            let sought = |name, end| call.attribute(name).int().map(|on| if on != 0 { end } else { T::NAN });
            let (low, high) = (sought("detect_negative", T::LOWEST)?, sought("detect_positive", T::HIGHEST)?);
            run::<T, u8>(machine, call, 1, each!(|x| u8::from((x == low) | (x == high))))
        })
    })?;
    kernels.add(spec("Not", BOOL, 1), |machine, call| {
        type T = u8;
        run(machine, call, 1, each!(|x| u8::from(x == 0)))
    })
}

fn is_tanh_form(node: &Node<'_>) -> Result<bool> {
    match node.attribute("approximate").string()? {
        b"none" => Ok(false),
        b"tanh" => Ok(true),
        other => Err(Error::unimplemented(format!(
            "approximate is \"{}\", but must be \"none\" or \"tanh\"",
            other.escape_ascii()
        ))),
    }
}

/// Zero and NaN are their own sign.
#[inline(always)]
fn sign<T: Number>(x: T) -> T {
    let nonpositive = if x < T::ZERO { T::ONE.neg() } else { x };
    if x > T::ZERO { T::ONE } else { nonpositive }
}

#[inline(always)]
fn relu<T: Number>(x: T) -> T {
    if x < T::ZERO { T::ZERO } else { x }
}

/// Applies `each`, whose elements cost `cost`, to input 0.
pub fn run<T: Number, U: Number>(
    machine: &Machine,
    call: &Call,
    cost: usize,
    each: Loop<T, U>,
) -> Result<()> {
    let y = output(call)?;
    match contiguous(call, 0) {
        Some(x) if y.len() * cost < TASK_COST => each(machine.simd, x, y),
        _ => apply(machine, Operand::of(call, 0)?, y, cost, each),
    }
    Ok(())
}

#[inline(never)]
fn apply<T: Number, U: Number>(
    machine: &Machine,
    x: Operand<T>,
    y: &mut [U],
    cost: usize,
    each: Loop<T, U>,
) {
    machine.for_rows(y, 1, y.len() * cost, &|start, mut y| {
        let mut x = Reader::new(x, start);
        while let Some(y) = next_block(&mut y, x.limit()) {
            each(machine.simd, x.next(y), y);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    #[test]
    fn an_input_in_place_is_read_before_it_is_overwritten() {
        type T = f32;
        for machine in machines() {
            for count in [1, 31, 513, 70_001] {
                let mut y = noise(count, 1);
                let want: Vec<f64> = y.iter().map(|&x| f64::from(x).exp()).collect();
                apply(machine, Operand::InPlace, &mut y, 4, each!(|fma, x| math::exp(fma, x)));
                assert_close(&y, &want, 2e-7);
            }
        }
    }

    #[test]
    fn sign_and_relu_keep_nan() {
        assert_close(&[-3.0, 0.0, 0.5, f32::NAN].map(sign), &[-1.0, 0.0, 1.0, f64::NAN], 0.0);
        assert_close(&[-3.0, 0.5, f32::NAN].map(relu), &[0.0, 0.5, f64::NAN], 0.0);
        assert_eq!([0u8, 200].map(sign), [0, 1]);
        assert_eq!([i8::MIN, 0, 9].map(sign), [-1, 0, 1]);
    }
}
