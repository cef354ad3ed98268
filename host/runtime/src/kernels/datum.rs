//! The values that pass between steps.

use std::sync::Arc;

use smallvec::SmallVec;

use super::sequence::Sequence;
use crate::device::Storage;
use crate::ops::{Operand, Type};
use crate::tensor::View;
use crate::{Array, DType};

#[derive(Clone)]
pub(crate) enum Datum {
    View(View),
    /// On the host, and on no device until a kernel needs it.
    Array(Array),
    /// Only the type: of a constant that a kernel has consumed, or of a value that does not exist yet.
    Described(Type),
    Sequence(Sequence),
    /// An empty optional.
    Nothing,
}

/// A step's outputs.
pub(crate) type Data = SmallVec<[Datum; 1]>;

/// A borrowed [`Datum`].
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    View(&'a View),
    Array(&'a Array),
    Described(&'a Type),
    Sequence(&'a Sequence),
    Nothing,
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
            Self::Sequence(sequence) => Source::Sequence(sequence),
            Self::Nothing => Source::Nothing,
        }
    }

    /// The storages that it keeps alive.
    pub(crate) fn storages(&self) -> impl Iterator<Item = &Arc<Storage>> {
        let (one, many) = match self {
            Self::View(view) => (Some(view), None),
            Self::Sequence(all) => (None, Some(all)),
            _ => (None, None),
        };
        one.into_iter().chain(many.into_iter().flatten()).map(|view| &view.storage)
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
            // The importer lets only the ops that know of these have them, and those ask no type.
            Self::Sequence(_) | Self::Nothing => {
                Operand { dtype: DType::BOOL, shape: &[0], value: None }
            }
        }
    }

    pub(crate) fn to_datum(self) -> Datum {
        match self {
            Self::View(view) => Datum::View(view.clone()),
            Self::Array(array) => Datum::Array(array.clone()),
            Self::Described(ty) => Datum::Described(ty.clone()),
            Self::Sequence(sequence) => Datum::Sequence(sequence.clone()),
            Self::Nothing => Datum::Nothing,
        }
    }
}
