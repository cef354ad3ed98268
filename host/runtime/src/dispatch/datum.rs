//! The values that pass between steps.

use smallvec::SmallVec;

use crate::Array;
use crate::ops::{Operand, Type};
use crate::tensor::View;

#[derive(Clone)]
pub(crate) enum Datum {
    View(View),
    /// On the host, and on no device until a kernel needs it.
    Array(Array),
    /// Only the type: of a constant that a kernel has consumed, or of a value that does not exist yet.
    Described(Type),
}

/// A step's outputs.
pub(crate) type Data = SmallVec<[Datum; 1]>;

/// A borrowed [`Datum`].
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    View(&'a View),
    Array(&'a Array),
    Described(&'a Type),
}

/// A step's inputs, where `None` is an optional one that was left out.
pub(crate) type Sources<'a> = SmallVec<[Option<Source<'a>>; 4]>;

impl Datum {
    #[inline]
    pub(crate) fn source(&self) -> Source<'_> {
        match self {
            Self::View(view) => Source::View(view),
            Self::Array(array) => Source::Array(array),
            Self::Described(ty) => Source::Described(ty),
        }
    }

    /// About how much memory it keeps alive.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::View(view) => view.layout.span().count() * view.dtype.size(),
            Self::Array(array) => array.bytes().len(),
            Self::Described(_) => 0,
        }
    }
}

impl<'a> Source<'a> {
    #[inline]
    pub(crate) fn operand(self) -> Operand<'a> {
        match self {
            Self::View(view) => Operand { dtype: view.dtype, shape: view.shape(), value: None },
            Self::Array(array) => {
                Operand { dtype: array.dtype(), shape: array.shape(), value: Some(array) }
            }
            Self::Described(ty) => Operand::of(ty),
        }
    }

    pub(crate) fn to_datum(self) -> Datum {
        match self {
            Self::View(view) => Datum::View(view.clone()),
            Self::Array(array) => Datum::Array(array.clone()),
            Self::Described(ty) => Datum::Described(ty.clone()),
        }
    }
}
