//! The kernels of the logarithm, and of the circular and hyperbolic functions.

use plugbay_api::{DType, Result};

use super::unary::{Loop, each, run};
use super::{POLYNOMIAL, SCALAR_CALL, spec};
use crate::elementary::{self, LARGEST_ANGLE};
use crate::kernels::{Call, Kernels};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};
use crate::simd::Simd;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    type T = f32;
    macro_rules! add {
        ($run:ident: $($op:literal, $single:ident, $double:path;)*) => {$(
            kernels.add(spec($op, FLOATS, 1), |machine, call| {
                $run(machine, call, each!(|fma, x| elementary::$single(fma, x)), $double)
            })?;
        )*};
    }
    add! { circular:
        "Sin", sin, f64::sin;
        "Cos", cos, f64::cos;
        "Tan", tan, f64::tan;
    }
    // The standard library's inverse hyperbolic functions overflow or cancel at their ends.
    add! { either:
        "Log", log, f64::ln;
        "Asin", asin, f64::asin;
        "Acos", acos, f64::acos;
        "Atan", atan, f64::atan;
        "Sinh", sinh, f64::sinh;
        "Cosh", cosh, f64::cosh;
        "Asinh", asinh, libm::asinh;
        "Acosh", acosh, acosh;
        "Atanh", atanh, libm::atanh;
    }
    Ok(())
}

fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

fn either(machine: &Machine, call: &Call, single: Loop<f32>, double: fn(f64) -> f64) -> Result<()> {
    if call.input(0)?.dtype() == DType::F32 {
        return run(machine, call, 2 * POLYNOMIAL, single);
    }
    run::<f64, f64>(machine, call, SCALAR_CALL, &|_, x, y| {
        y.iter_mut().zip(x).for_each(|(y, &x)| *y = double(x));
    })
}

/// `single` is right only for angles that are not huge, so the others are done again.
fn circular(
    machine: &Machine,
    call: &Call,
    single: Loop<f32>,
    double: fn(f64) -> f64,
) -> Result<()> {
    let mended = |simd: Simd, x: &[f32], y: &mut [f32]| {
        single(simd, x, y);
        let is_huge = |x: &f32| x.abs() >= LARGEST_ANGLE;
        if simd.run(
            #[inline(always)]
            |_| x.iter().fold(false, |any, x| any | is_huge(x)),
        ) {
            let huge = y.iter_mut().zip(x).filter(|(_, x)| is_huge(x));
            huge.for_each(|(y, &x)| *y = double(x.into()) as f32);
        }
    };
    either(machine, call, &mended, double)
}
