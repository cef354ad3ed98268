//! `DFT`, by RustFFT. Both float types are transformed in `f64`.

use plugbay_api::Result;
use rustfft::num_complex::Complex64;
use rustfft::{FftDirection, FftPlannerScalar};

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;

/// The most bytes for each point that a plan takes, and that each task does. A prime length is
/// transformed as one up to four times as long.
const BYTES_PER_POINT: usize = 10 * size_of::<Complex64>();

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("DFT", FLOATS), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => transform::<T>(machine, call))
    })
}

fn transform<T: Number<Wide = f64>>(machine: &Machine, call: &Call) -> Result<()> {
    let ([_, n, inner, given], x) = (sizes(call, 0)?, input::<T>(call, 0)?);
    let [m, parts] = [1, 3].map(|axis| call.describe_output(0).map(|y| y.shape()[axis] as usize));
    let (m, parts, length) = (m?, parts?, input::<i64>(call, 1)?[0] as usize);
    let (direction, scale) = match call.attribute("inverse").int()? {
        0 => (FftDirection::Forward, 1.0),
        _ => (FftDirection::Inverse, 1.0 / length as f64),
    };
    // A real result comes from half a spectrum, whose other half is its mirror image.
    let mirrored = parts == 1;
    let used = n.min(if mirrored { length / 2 + 1 } else { length });
    let (y, row) = (output::<T>(call)?, m * inner * parts);
    let tasks = machine.tasks_at_once(y.len() / row, 64 * y.len());
    ensure_room(length, (1 + tasks) * BYTES_PER_POINT)?;
    let plan = FftPlannerScalar::new().plan_fft(length, direction);
    machine.for_rows(y, row, 64 * y.len(), &|first, y| {
        let mut line = vec![Complex64::ZERO; length];
        let mut scratch = vec![Complex64::ZERO; plan.get_inplace_scratch_len()];
        for (slab, y) in (first..).zip(y.chunks_mut(m * inner * parts)) {
            for column in 0..inner {
                line.fill(Complex64::ZERO);
                for at in 0..used {
                    let value = &x[((slab * n + at) * inner + column) * given..][..given];
                    line[at] =
                        Complex64::new(value[0].widen(), value.get(1).map_or(0.0, |im| im.widen()));
                    if mirrored && at > 0 {
                        line[length - at] = line[at].conj();
                    }
                }
                plan.process_with_scratch(&mut line, &mut scratch);
                for (y, value) in y.chunks_mut(parts).skip(column).step_by(inner).zip(&line) {
                    y.iter_mut()
                        .zip([value.re, value.im])
                        .for_each(|(y, part)| *y = T::narrow(part * scale));
                }
            }
        }
    });
    Ok(())
}
