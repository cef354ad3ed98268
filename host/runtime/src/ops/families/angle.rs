//! atan2. It is no op that a model or a kernel can name: the planner finds it spelled out.

use std::f64::consts::{FRAC_PI_2, PI};
use std::sync::{Arc, LazyLock};

use super::elementwise::{FLOATS, binary};
use super::*;

/// Takes y and x. Zeros and infinities are as in C's `atan2`, as is a y of −0 if zeros are `signed`.
pub(crate) fn atan2(signed: bool) -> Result<Op> {
    static ATAN2: LazyLock<Arc<Definition>> = LazyLock::new(|| {
        Arc::new(binary("Atan/2", 0, FLOATS).attribute("signed", 1).decompose(by_quadrant))
    });
    Op::new(Arc::clone(&ATAN2), &[("signed", i64::from(signed).into())], 1)
}

fn by_quadrant(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [y, x] = required(inputs);
    // The reciprocal shows the sign of a zero.
    let is_negative = |b: &mut Builder<'_>, v| formula!(b, Less(Add(v, Reciprocal(v)), 0.0));
    let is_below =
        if op.int("signed") != 0 { is_negative(b, y)? } else { formula!(b, Less(y, 0.0))? };
    let is_left = is_negative(b, x)?;
    // On the axes, the gradient of Abs would be 0, and that of a quotient by the smaller side NaN.
    let rise = formula!(b, Where(is_below, Neg(y), y))?;
    let run = formula!(b, Where(is_left, Neg(x), x))?;
    let is_steep = formula!(b, Greater(rise, run))?;
    let less = formula!(b, Where(is_steep, run, rise))?;
    let more = formula!(b, Where(is_steep, rise, run))?;
    // Nor are two zeros or two infinities divided.
    let is_bound = formula!(b, Or(Equal(rise, 0.0), Equal(rise, { f64::INFINITY })))?;
    let is_open = formula!(b, And(Equal(rise, run), is_bound))?;
    let flat = formula!(b, Atan(Div(Where(is_open, Sign(rise), less), Where(is_open, 1.0, more))))?;
    let acute = formula!(b, Where(is_steep, Sub(FRAC_PI_2, flat), flat))?;
    let size = formula!(b, Where(is_left, Sub(PI, acute), acute))?;
    gives(formula!(b, Where(is_below, Neg(size), size)))
}
