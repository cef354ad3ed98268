//! The piecewise linear activations.

use plugbay_api::Result;

use super::spec;
use super::unary::{each, run};
use crate::kernels::{Kernels, with_type};
use crate::number::{FLOATS, Number};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(spec("LeakyRelu", FLOATS, 1), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            let alpha = T::narrow(call.attribute("alpha").float()?);
            run(machine, call, 1, each!(|x| if x < 0.0 { alpha * x } else { x }))
        })
    })?;
    kernels.add(spec("ThresholdedRelu", FLOATS, 1), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            let alpha = T::narrow(call.attribute("alpha").float()?);
            run(machine, call, 1, each!(|x| if x > alpha { x } else { 0.0 }))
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
    })
}
