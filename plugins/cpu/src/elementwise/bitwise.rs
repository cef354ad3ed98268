//! Remainders, shifts and bitwise logic. Their loops are compiled once, for the baseline CPU.

use std::sync::atomic::{AtomicBool, Ordering};

use plugbay_api::{DType, Error, Result};

use super::binary::run;
use super::{SCALAR_CALL, spec};
use crate::kernels::{Call, Kernels, with_type};
use crate::machine::Machine;
use crate::number::{NUMBERS, Number};

const INTEGERS: &[DType] = NUMBERS.split_at(2).1;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    macro_rules! logic {
        ($name:literal, $operator:tt) => {
            kernels.add(spec($name, INTEGERS, 2), |machine, call| {
                with_type!(call.input(0)?.dtype(), width, T => {
                    each::<T>(machine, call, 1, |a, b| a $operator b)
                })
            })?
        };
    }
    logic!("BitwiseAnd", &);
    logic!("BitwiseOr", |);
    logic!("BitwiseXor", ^);
    kernels.add(spec("BitShift", INTEGERS, 2), |machine, call| {
        let dtype = call.input(0)?.dtype();
        if call.attribute("direction").string()? == b"LEFT" {
            return with_type!(dtype, width, T => {
                each::<T>(machine, call, 2, |a, b| a.unbounded_shl(places(b)))
            });
        }
        with_type!(dtype, [i64, i32, i16, i8, u64, u32, u16, u8], T => {
            each::<T>(machine, call, 2, |a, b| a.unbounded_shr(places(b)))
        })
    })?;
    kernels.add(spec("Mod", NUMBERS, 2), remainder)
}

/// A shift that is negative or too long to count shifts everything out.
fn places(shift: impl TryInto<u32>) -> u32 {
    shift.try_into().unwrap_or(u32::MAX)
}

fn each<T: Number>(
    machine: &Machine,
    call: &Call,
    cost: usize,
    op: impl Fn(T, T) -> T + Sync,
) -> Result<()> {
    run::<T, T>(machine, call, cost, &|_, a, b, y| {
        y.iter_mut().zip(a).zip(b).for_each(|((y, &a), &b)| *y = op(a, b));
    })
}

fn remainder(machine: &Machine, call: &Call) -> Result<()> {
    let (dtype, truncates) = (call.input(0)?.dtype(), call.attribute("fmod").int()? != 0);
    if dtype.is_float() {
        return with_type!(dtype, floats, T => each::<T>(machine, call, SCALAR_CALL, |a, b| {
            if truncates { a % b } else { floored(a % b, b).copysign(b) }
        }));
    }
    let met_zero = AtomicBool::new(false);
    with_type!(dtype, [i64, i32, i16, i8, u64, u32, u16, u8], T => {
        each::<T>(machine, call, SCALAR_CALL, |a, b| match b {
            0 => {
                met_zero.store(true, Ordering::Relaxed);
                0
            }
            _ if truncates => a.wrapping_rem(b),
            _ => floored(a.wrapping_rem(b), b),
        })
    })?;
    if met_zero.into_inner() { Err(Error::invalid("integer division by zero")) } else { Ok(()) }
}

/// The remainder of a division that rounds down, from that of one that truncates.
fn floored<T: Number>(rest: T, divisor: T) -> T {
    if rest != T::ZERO && (rest < T::ZERO) != (divisor < T::ZERO) {
        rest.add(divisor)
    } else {
        rest
    }
}
