//! `CumSum`, `CumProd` and `LogCumSumExp`, along the middle axis of [outer, n, inner].

use plugbay_api::Result;

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, NUMBERS, Number};
use crate::room::ensure_room;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("CumSum", NUMBERS), |machine, call| {
        with_type!(call.input(0)?.dtype(), numbers, T => {
            scan::<T>(machine, call, Way::of(call)?, Number::ZERO, Number::add)
        })
    })?;
    kernels.add(Spec::new("CumProd", NUMBERS), |machine, call| {
        with_type!(call.input(0)?.dtype(), numbers, T => {
            scan::<T>(machine, call, Way::of(call)?, Number::ONE, Number::mul)
        })
    })?;
    kernels.add(Spec::new("LogCumSumExp", FLOATS), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => {
            scan::<T>(machine, call, Way::default(), f64::NEG_INFINITY, log_add_exp)
        })
    })
}

#[derive(Clone, Copy, Default)]
struct Way {
    exclusive: bool,
    reverse: bool,
}

impl Way {
    fn of(call: &Call) -> Result<Self> {
        let flag = |name| call.attribute(name).int().map(|value| value != 0);
        Ok(Self { exclusive: flag("exclusive")?, reverse: flag("reverse")? })
    }

    /// Writes the result for `x`, and gives the next total.
    #[inline(always)]
    fn step<T: Number>(
        self,
        total: T::Wide,
        x: T,
        y: &mut T,
        combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
    ) -> T::Wide {
        let next = combine(total, x.widen());
        *y = T::narrow(if self.exclusive { total } else { next });
        next
    }
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    // Equal infinities have no difference.
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    a.max(b) + (-gap).exp().ln_1p()
}

fn scan<T: Number>(
    machine: &Machine,
    call: &Call,
    way: Way,
    identity: T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Sync,
) -> Result<()> {
    let ([outer, n, inner], x) = (sizes(call, 0)?, input::<T>(call, 0)?);
    ensure_room(inner, size_of::<T::Wide>() * machine.tasks_at_once(outer, 4 * x.len()))?;
    machine.for_rows(output::<T>(call)?, n * inner, 4 * x.len(), &|first, y| {
        let mut totals = vec![identity; inner];
        for (y, x) in y.chunks_mut(n * inner).zip(x.chunks(n * inner).skip(first)) {
            if inner == 1 {
                // The total stays in a register.
                let step = |total, (y, x): (&mut T, &T)| way.step(total, *x, y, &combine);
                let pairs = y.iter_mut().zip(x);
                _ = if way.reverse {
                    pairs.rfold(identity, step)
                } else {
                    pairs.fold(identity, step)
                };
                continue;
            }
            totals.fill(identity);
            for step in 0..n {
                let start = inner * if way.reverse { n - 1 - step } else { step };
                for ((total, y), x) in totals.iter_mut().zip(&mut y[start..]).zip(&x[start..]) {
                    *total = way.step(*total, *x, y, &combine);
                }
            }
        }
    });
    Ok(())
}
