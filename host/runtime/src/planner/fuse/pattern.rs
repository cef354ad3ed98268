//! Patterns over a program's nodes, written as the arithmetic that they stand for.

use std::ops::{Add, BitOr, Div, Mul, Sub};
use std::sync::Arc;

/// A name is any value, and one name is the same value wherever it stands. A number is a constant of
/// one element that leaves the other operand's shape as it is. `|` offers a choice.
#[derive(Clone)]
pub(super) enum Pattern {
    Any(&'static str),
    Number(f64),
    /// The output of an op, after its domain if that is not ONNX's, with these inputs or with any.
    Op(&'static str, Option<Vec<Pattern>>),
    /// It is matched where it first stands. Elsewhere it is that same value.
    Named(&'static str, Box<Pattern>),
    /// Shared, so that a chain of optional steps does not double in size with each.
    Either(Arc<[Pattern; 2]>),
}

/// The two inputs of these match in either order.
pub(super) const COMMUTATIVE: &[&str] = &["Add", "Max", "Mul"];

pub(super) fn any(name: &'static str) -> Pattern {
    Pattern::Any(name)
}

pub(super) fn unary(op: &'static str, x: Pattern) -> Pattern {
    Pattern::Op(op, Some(vec![x]))
}

pub(super) fn binary(op: &'static str, a: impl Into<Pattern>, b: impl Into<Pattern>) -> Pattern {
    Pattern::Op(op, Some(vec![a.into(), b.into()]))
}

pub(super) fn select(condition: Pattern, a: Pattern, b: Pattern) -> Pattern {
    Pattern::Op("Where", Some(vec![condition, a, b]))
}

/// The op, whatever its inputs.
pub(super) fn made_by(op: &'static str) -> Pattern {
    Pattern::Op(op, None)
}

impl Pattern {
    pub(super) fn named(self, name: &'static str) -> Self {
        Self::Named(name, Box::new(self))
    }

    /// It, with or without one more step.
    pub(super) fn maybe(self, step: impl FnOnce(Self) -> Self) -> Self {
        step(self.clone()) | self
    }
}

impl From<f64> for Pattern {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl BitOr for Pattern {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::Either(Arc::new([self, other]))
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<T: Into<Self>> $op<T> for Pattern {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                binary(stringify!($op), self, other)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
