//! Elementwise ops of two inputs: arithmetic, comparison and logic.

use std::sync::atomic::{AtomicBool, Ordering};

use plugbay_api::{DType, Error, Result};

use super::operand::{Operand, Reader, contiguous, next_block};
use super::unary::{self, each};
use super::{POLYNOMIAL, SCALAR_CALL, spec};
use crate::kernels::{Call, Kernels, output, with_type};
use crate::machine::{Machine, TASK_COST};
use crate::number::{BOOL, NUMBERS, NUMBERS_AND_BOOL, Number};
use crate::simd::Simd;

/// An op over slices of one length.
pub type Loop<'a, T, U> = &'a (dyn Fn(Simd, &[T], &[T], &mut [U]) + Sync);

/// The [`Loop`] that applies an expression to each pair of elements.
macro_rules! pairs {
    (|$a:ident, $b:ident| $value:expr) => {
        &|simd, a: &[T], b: &[T], y: &mut [_]| {
            T::vectorised(
                simd,
                #[inline(always)]
                move |_| {
                    for ((y, &$a), &$b) in y.iter_mut().zip(a).zip(b) {
                        *y = $value;
                    }
                },
            )
        }
    };
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    macro_rules! numeric {
        ($result:ty, $pairs:expr) => {
            |machine: &Machine, call: &Call<'_>| {
                with_type!(call.input(0)?.dtype(), numbers, T => {
                    run::<T, $result>(machine, call, 1, $pairs)
                })
            }
        };
    }
    type T = u8;
    let numbers = |op| spec(op, NUMBERS, 2);
    kernels.add(numbers("Add"), numeric!(T, pairs!(|a, b| a.add(b))))?;
    kernels.add(numbers("Sub"), numeric!(T, pairs!(|a, b| a.sub(b))))?;
    kernels.add(numbers("Mul"), numeric!(T, pairs!(|a, b| a.mul(b))))?;
    kernels.add(numbers("Min"), numeric!(T, pairs!(|a, b| Number::minimum(a, b))))?;
    kernels.add(numbers("Max"), numeric!(T, pairs!(|a, b| Number::maximum(a, b))))?;
    kernels.add(numbers("Div"), |machine, call| {
        with_type!(call.input(0)?.dtype(), numbers, T => divide::<T>(machine, call))
    })?;
    kernels.add(numbers("Pow"), power)?;

    kernels.add(numbers("Less"), numeric!(u8, pairs!(|a, b| u8::from(a < b))))?;
    kernels.add(numbers("Greater"), numeric!(u8, pairs!(|a, b| u8::from(a > b))))?;
    kernels.add(numbers("LessOrEqual"), numeric!(u8, pairs!(|a, b| u8::from(a <= b))))?;
    kernels.add(numbers("GreaterOrEqual"), numeric!(u8, pairs!(|a, b| u8::from(a >= b))))?;
    kernels.add(spec("Equal", NUMBERS_AND_BOOL, 2), |machine, call| {
        match call.input(0)?.dtype() {
            DType::BOOL => run(machine, call, 1, pairs!(|a, b| u8::from((a == 0) == (b == 0)))),
            _ => numeric!(u8, pairs!(|a, b| u8::from(a == b)))(machine, call),
        }
    })?;

    kernels.add(spec("And", BOOL, 2), |machine, call| {
        run(machine, call, 1, pairs!(|a, b| u8::from((a != 0) & (b != 0))))
    })?;
    kernels.add(spec("Or", BOOL, 2), |machine, call| {
        run(machine, call, 1, pairs!(|a, b| u8::from((a != 0) | (b != 0))))
    })?;
    kernels.add(spec("Xor", BOOL, 2), |machine, call| {
        run(machine, call, 1, pairs!(|a, b| u8::from((a != 0) ^ (b != 0))))
    })
}

fn divide<T: Number>(machine: &Machine, call: &Call) -> Result<()> {
    let quotients: Loop<T, T> = pairs!(|a, b| a.div(b));
    if T::DTYPE.is_float() {
        return run(machine, call, POLYNOMIAL, quotients);
    }
    let met_zero = AtomicBool::new(false);
    run(machine, call, SCALAR_CALL, &|simd, a, b, y| match b.contains(&T::ZERO) {
        true => met_zero.store(true, Ordering::Relaxed),
        false => quotients(simd, a, b, y),
    })?;
    if met_zero.into_inner() { Err(Error::invalid("integer division by zero")) } else { Ok(()) }
}

fn power(machine: &Machine, call: &Call) -> Result<()> {
    let dtype = call.input(0)?.dtype();
    if dtype.is_float() {
        let done = with_type!(dtype, floats, T => {
            let shortcut: Option<unary::Loop<T>> = match Operand::<T>::of(call, 1)?.scalar() {
                Some(2.0) => Some(each!(|x| x * x)),
                Some(3.0) => Some(each!(|x| x * x * x)),
                // Unlike the square root, the power is +0 at -0 and +∞ at -∞.
                Some(0.5) => Some(each!(|x| if x == T::LOWEST { -x } else { x.sqrt().abs() })),
                _ => None,
            };
            shortcut.map(|each| unary::run(machine, call, 1, each)).transpose()
        })?;
        if done.is_some() {
            return Ok(());
        }
    }
    with_type!(dtype, numbers, T => run::<T, T>(machine, call, SCALAR_CALL, &|_, a, b, y| {
        y.iter_mut().zip(a).zip(b).for_each(|((y, a), &b)| *y = a.power(b));
    }))
}

/// Applies `pairs`, whose elements cost `cost`, to inputs 0 and 1.
#[inline(never)]
pub fn run<T: Number, U: Number>(
    machine: &Machine,
    call: &Call,
    cost: usize,
    pairs: Loop<T, U>,
) -> Result<()> {
    let y = output(call)?;
    // Eager calls on small tensors come this way, and must not pay for readers.
    if y.len() * cost < TASK_COST
        && let (Some(a), Some(b)) = (contiguous(call, 0), contiguous(call, 1))
    {
        pairs(machine.simd, a, b, y);
    } else {
        apply(machine, [Operand::of(call, 0)?, Operand::of(call, 1)?], y, cost, pairs);
    }
    Ok(())
}

#[inline(never)]
fn apply<T: Number, U: Number>(
    machine: &Machine,
    [a, b]: [Operand<T>; 2],
    y: &mut [U],
    cost: usize,
    pairs: Loop<T, U>,
) {
    machine.for_rows(y, 1, y.len() * cost, &|start, mut y| {
        let (mut a, mut b) = (Reader::new(a, start), Reader::new(b, start));
        while let Some(y) = next_block(&mut y, a.limit().min(b.limit())) {
            pairs(machine.simd, a.next(y), b.next(y), y);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{extent, machines, noise, positions};

    type T = f32;

    #[test]
    fn every_mix_of_layouts_pairs_the_right_elements() {
        let shape = &[3, 41, 601];
        let layouts: [&[i64]; 6] =
            [&[24641, 601, 1], &[0, 0, 1], &[0, 0, 0], &[41, 1, 0], &[1, 3, 123], &[0, 700, -1]];
        let data = layouts.map(|strides| {
            let at = positions(shape, strides);
            let span = noise(extent(&at), strides[1] as u64);
            (at.iter().map(|&at| span[at]).collect::<Vec<_>>(), span, at[0], strides)
        });
        let operand = |index: usize| {
            let (_, span, origin, strides) = &data[index];
            Operand::Strided { span, origin: *origin, shape, strides }
        };
        for machine in machines() {
            for (left, right) in (0..6).flat_map(|left| (0..6).map(move |right| (left, right))) {
                let (a, b) = (&data[left].0, &data[right].0);
                let want: Vec<f32> = a.iter().zip(b).map(|(a, b)| a - b).collect();
                for (mut y, operands) in [
                    (vec![0.0; want.len()], [operand(left), operand(right)]),
                    (a.clone(), [Operand::InPlace, operand(right)]),
                    (b.clone(), [operand(left), Operand::InPlace]),
                ] {
                    apply(machine, operands, &mut y, 1, pairs!(|a, b| a.sub(b)));
                    assert!(y == want, "layouts {left} and {right}");
                }
            }
        }
    }
}
