//! atan2. It is no op that a model or a kernel can name: the planner finds it spelled out.

use std::f64::consts::PI;
use std::sync::{Arc, LazyLock};

use super::elementwise::{FLOATS, binary};
use super::*;

/// Takes y and x. Zeros, their signs and infinities are as in C's `atan2`.
pub(crate) fn atan2() -> Result<Op> {
    static ATAN2: LazyLock<Arc<Definition>> =
        LazyLock::new(|| Arc::new(binary("Atan/2", 0, FLOATS).decompose(by_quadrant)));
    Op::new::<&str>(Arc::clone(&ATAN2), &[], 1)
}

fn by_quadrant(b: &mut Builder<'_>, _: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [y, x] = required(inputs);
    let (rise, run) = (formula!(b, Abs(y))?, formula!(b, Abs(x))?);
    // Two zeros or two infinities are not divided, so no gradient meets a NaN either.
    let (is_even, even) = (formula!(b, Equal(rise, run))?, formula!(b, Sign(rise))?);
    let is_bound = formula!(b, Or(Equal(rise, 0.0), Equal(rise, { f64::INFINITY })))?;
    let is_open = formula!(b, And(is_even, is_bound))?;
    let acute = formula!(b, Atan(Div(Where(is_open, even, rise), Where(is_open, 1.0, run))))?;
    // The reciprocal shows the sign of a zero.
    let is_negative = |b: &mut Builder<'_>, v| formula!(b, Less(Add(v, Reciprocal(v)), 0.0));
    let size = formula!(b, Where({ is_negative(b, x)? }, Sub(PI, acute), acute))?;
    gives(formula!(b, Where({ is_negative(b, y)? }, Neg(size), size)))
}
