//! The piecewise linear activations, and the rarer elementary functions.

use plugbay_api::Result;

use super::unary::{each, run};
use super::{SCALAR_CALL, spec};
use crate::kernels::{Call, Kernels, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(spec("LeakyRelu", FLOATS, 1), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            let alpha = T::narrow(call.attribute("alpha").float()?);
            run(machine, call, 1, each!(|x| if x < 0.0 { alpha * x } else { x }))
        })
    })?;
    kernels.add(spec("HardSigmoid", FLOATS, 1), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            let alpha = T::narrow(call.attribute("alpha").float()?);
            let beta = T::narrow(call.attribute("beta").float()?);
            run(machine, call, 1, each!(|x| (alpha * x + beta).clamp(0.0, 1.0)))
        })
    })?;
    kernels.add(spec("HardSwish", FLOATS, 1), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            run(machine, call, 1, each!(|x| x * ((x + 3.0) * (1.0 / 6.0)).clamp(0.0, 1.0)))
        })
    })?;
    kernels.add(spec("Log1p", FLOATS, 1), |machine, call| scalar(machine, call, f64::ln_1p))?;
    kernels.add(spec("Expm1", FLOATS, 1), |machine, call| scalar(machine, call, f64::exp_m1))?;
    kernels.add(spec("Atan", FLOATS, 1), |machine, call| scalar(machine, call, f64::atan))
}

fn scalar(machine: &Machine, call: &Call, function: fn(f64) -> f64) -> Result<()> {
    with_type!(call.input(0)?.dtype(), floats, T => {
        run::<T>(machine, call, SCALAR_CALL, &|_, x, y| {
            y.iter_mut().zip(x).for_each(|(y, x)| *y = T::narrow(function(x.widen())));
        })
    })
}
