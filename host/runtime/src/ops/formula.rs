//! Shorthand for rewrites: nested calls, and the phrases that many of them share.

use super::program::optional;
use super::site::Takes;
use super::{Builder, Facts, Op, Site, Value, Values};
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Array, DType, Error, Result};

/// Adds nested calls of ops that need no attributes: `formula!(b, Add(Mul(x, 2.0), y))`.
///
/// A leaf is a value or a number, in braces if it is more than one token. A number takes the dtype
/// of the call's last value.
macro_rules! formula {
    ($b:ident, $op:ident($($head:tt $(($($inner:tt)*))?),+ $(,)?)) => {{
        let terms = [$(formula!(@term $b, $head $(($($inner)*))?)),+];
        $b.call_on_terms(stringify!($op), &terms)
    }};
    (@term $b:ident, $op:ident $inner:tt) => { formula!(@term $b, { formula!($b, $op $inner)? }) };
    (@term $b:ident, { $leaf:expr }) => { $crate::ops::formula::Term::from($leaf) };
    (@term $b:ident, $leaf:tt) => { $crate::ops::formula::Term::from($leaf) };
}
pub(super) use formula;

/// An argument in a [`formula`].
#[derive(Clone, Copy)]
pub(super) enum Term {
    Value(Value),
    Number(f64),
}

impl From<Value> for Term {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl Builder<'_> {
    pub(super) fn call_on_terms(&mut self, name: &str, terms: &[Term]) -> Result<Value> {
        let value = |term: &Term| if let Term::Value(value) = *term { Some(value) } else { None };
        let like = terms.iter().rev().find_map(value).expect("a call has a value");
        let inputs = terms.iter().map(|term| match *term {
            Term::Value(value) => Ok(value),
            Term::Number(number) => self.number(like, number),
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        self.call(name, &inputs)
    }

    /// Asks a question of the use of `op` that is being rewritten.
    pub(super) fn inspect<T>(
        &self,
        op: &Op,
        inputs: &[Option<Value>],
        question: impl FnOnce(&Site<'_>) -> Result<T>,
    ) -> Result<T> {
        inputs.iter().flatten().try_for_each(|&input| self.ty(input).map(drop))?;
        question(&Site { op, inputs: &self.program.operands(inputs).unwrap_or_default() })
    }

    /// The one dtype of the data inputs, if the op takes it.
    pub(super) fn takes(&self, op: &Op, inputs: &[Option<Value>], takes: Takes) -> Result<DType> {
        self.inspect(op, inputs, |site| site.dtype(takes))
    }

    /// Leaves an op to be lowered in the run, if the length of one of these lists is not known yet.
    pub(super) fn await_lengths(
        &mut self,
        op: &Op,
        inputs: &[Option<Value>],
        lists: &[usize],
    ) -> Option<Values> {
        let is_unknown = |list: Value| self.ty(list).is_ok_and(|ty| ty.shape.contains(&UNKNOWN));
        (lists.iter().any(|&index| optional(inputs, index).is_some_and(is_unknown)))
            .then(|| self.emit(op.clone(), inputs, vec![Facts::default(); op.outputs]))
    }

    pub(crate) fn rank_of(&self, x: Value) -> Result<usize> {
        self.ty(x).map(|ty| ty.shape.len())
    }

    /// A 16-bit float as `float32`, so that a formula rounds only at its end. Others are unchanged.
    pub(super) fn single(&mut self, x: Value) -> Result<Value> {
        let dtype = self.dtype(x)?;
        self.cast(x, if dtype.is_float() && dtype.size() < 4 { DType::F32 } else { dtype })
    }

    /// An input of indices, as `int64`.
    pub(super) fn indices(&mut self, name: &str, x: Value) -> Result<Value> {
        match self.dtype(x)? {
            DType::I64 | DType::I32 => self.cast(x, DType::I64),
            other => Err(Error::invalid(format!("{name} must be int64 or int32, not {other}"))),
        }
    }

    /// An input that must have one element, as a scalar.
    pub(super) fn only_element(&mut self, name: &str, x: Value) -> Result<Value> {
        let ty = self.ty(x)?;
        if ty.shape.is_empty() {
            return Ok(x);
        }
        if shape::unify(shape::product(&ty.shape), 1).is_none() {
            return Err(Error::invalid(format!("{name} must be a single value, but is {ty}")));
        }
        let scalar = self.ints([]);
        self.call("Reshape", &[x, scalar])
    }

    /// The size of an axis, as an `int64` vector of one element.
    pub(super) fn extent(&mut self, x: Value, axis: usize) -> Result<Value> {
        let bounds = [("start", (axis as i64).into()), ("end", (axis as i64 + 1).into())];
        match self.ty(x)?.shape[axis] {
            UNKNOWN => self.call_with("Shape", &[x], &bounds),
            size => Ok(self.ints([size])),
        }
    }

    /// `x` with `count` more axes of size 1, from position `at` on.
    pub(crate) fn with_axes(&mut self, x: Value, at: usize, count: usize) -> Result<Value> {
        if count == 0 {
            return Ok(x);
        }
        let axes = self.ints((at as i64..).take(count).collect::<Vec<_>>());
        self.call("Unsqueeze", &[x, axes])
    }

    /// The numbers from 0 up to `count`, followed by `trailing` axes of size 1.
    pub(super) fn counting(&mut self, count: Value, trailing: usize) -> Result<Value> {
        let numbers = formula!(self, Range(0.0, count, 1.0))?;
        self.with_axes(numbers, 1, trailing)
    }

    /// Each element's index along an axis, in a shape that broadcasts to that of `x`.
    pub(super) fn positions(&mut self, x: Value, axis: usize) -> Result<Value> {
        let size = self.extent(x, axis)?;
        self.counting(size, self.rank_of(x)? - 1 - axis)
    }

    /// One number, in the shape of `x`.
    pub(super) fn filled(&mut self, x: Value, dtype: DType, number: f64) -> Result<Value> {
        let number = self.constant(Array::number(dtype, number)?);
        formula!(self, Expand(number, Shape(x)))
    }

    /// Adds an op whose only attribute is `axis`.
    pub(crate) fn along(&mut self, name: &str, inputs: &[Value], axis: usize) -> Result<Value> {
        self.call_with(name, inputs, &[("axis", (axis as i64).into())])
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub(crate) fn permuted(
        &mut self,
        x: Value,
        order: impl IntoIterator<Item = usize>,
    ) -> Result<Value> {
        let order: Vec<_> = order.into_iter().map(|axis| axis as i64).collect();
        if order.is_sorted() {
            Ok(x)
        } else {
            self.call_with("Transpose", &[x], &[("perm", order.into())])
        }
    }
}
