//! Deciding whether a device's result is the CPU's, up to rounding.

use std::fmt;

use crate::ops::Type;
use crate::{Array, DType};

pub(super) fn default_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        DType::F32 => 1e-4,
        _ => 1e-10,
    }
}

/// What an element's error is measured against, besides its own size.
#[derive(Clone, Copy)]
pub(super) enum Slack<'a> {
    /// A hundredth, since functions such as Gelu and Sin lose their relative precision near a zero.
    Element,
    /// The largest finite element, since the op mixes them.
    Tensor,
    /// A tenth of the sum of the sizes of its terms, which may have cancelled.
    Terms(&'a Array),
}

pub(super) enum Difference {
    Type(Type, Type),
    Values { count: usize, of: usize, index: Vec<i64>, got: f64, wanted: f64 },
}

/// Integers must be equal. So must infinities, and a NaN matches only a NaN.
pub(super) fn compare(
    got: &Array,
    wanted: &Array,
    tolerance: f64,
    slack: Slack<'_>,
) -> Option<Difference> {
    let (dtype, shape) = (wanted.dtype(), wanted.shape());
    if (got.dtype(), got.shape()) != (dtype, shape) {
        return Some(Difference::Type(Type::of(got), Type::of(wanted)));
    }
    if got.bytes() == wanted.bytes() {
        return None;
    }
    let (ours, theirs) = (got.to_f64(), wanted.to_f64());
    let (floor, terms) = match slack {
        Slack::Element => (0.01, Vec::new()),
        Slack::Tensor => (
            theirs
                .iter()
                .filter(|value| value.is_finite())
                .fold(0.0, |most, value| value.abs().max(most)),
            Vec::new(),
        ),
        Slack::Terms(terms) => (0.0, terms.to_f64()),
    };
    let matches = |at: usize| {
        let (a, b, bytes) = (ours[at], theirs[at], at * dtype.size()..(at + 1) * dtype.size());
        // An infinite allowance would let any value pass.
        let terms = terms.get(at).filter(|terms| terms.is_finite());
        let scale = b.abs() + terms.map_or(floor, |terms| terms.abs() / 10.0);
        match dtype {
            _ if dtype.is_integer() => got.bytes()[bytes.clone()] == wanted.bytes()[bytes],
            DType::BOOL => a == b,
            _ => {
                a == b
                    || a.is_nan() && b.is_nan()
                    || b.is_finite() && (a - b).abs() <= tolerance * scale
            }
        }
    };
    let mut wrong = (0..ours.len()).filter(|&at| !matches(at));
    let first = wrong.next()?;
    let (mut index, mut rest) = (vec![0; shape.len()], first as i64);
    for (position, size) in index.iter_mut().zip(shape).rev() {
        (*position, rest) = (rest % size, rest / size);
    }
    Some(Difference::Values {
        count: 1 + wrong.count(),
        of: ours.len(),
        index,
        got: ours[first],
        wanted: theirs[first],
    })
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type(got, wanted) => write!(formatter, "the type is {got}, not {wanted}"),
            Self::Values { count, of, index, got, wanted } => write!(
                formatter,
                "{count} of {of} elements differ: the first, at {index:?}, is {got:?}, not {wanted:?}"
            ),
        }
    }
}
