//! What is known of a value that may be a sequence or an optional, or that has several sources.

use super::{Facts, Type};
use crate::tensor::shape::UNKNOWN;
use crate::{Error, Result};

/// A tensor, or a sequence of tensors, that may be missing. An optional that is not missing is its
/// content, with nothing around it.
#[derive(Clone, PartialEq)]
pub(crate) struct Kind {
    pub sequence: bool,
    pub optional: bool,
    pub content: Content,
}

/// The tensors in a value.
#[derive(Clone, PartialEq)]
pub(crate) enum Content {
    /// There are none.
    Empty,
    Typed(Type),
    /// Their rank or their dtype is not known.
    Untyped,
}

impl Content {
    pub(super) fn of(ty: Option<Type>) -> Self {
        ty.map_or(Self::Untyped, Self::Typed)
    }

    pub(super) fn ty(&self) -> Option<Type> {
        if let Self::Typed(ty) = self { Some(ty.clone()) } else { None }
    }

    /// What is true of both.
    pub(super) fn join(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Empty, only) | (only, Self::Empty) => only.clone(),
            (Self::Typed(a), Self::Typed(b))
                if a.dtype == b.dtype && a.shape.len() == b.shape.len() =>
            {
                let sizes = a.shape.iter().zip(&b.shape);
                let shape = sizes.map(|(&a, &b)| if a == b { a } else { UNKNOWN }).collect();
                Self::Typed(Type { dtype: a.dtype, shape })
            }
            _ => Self::Untyped,
        }
    }
}

impl Kind {
    /// An optional that is certainly missing.
    pub(super) const NOTHING: Self =
        Self { sequence: false, optional: true, content: Content::Empty };

    pub(super) fn sequence(content: Content) -> Self {
        Self { sequence: true, optional: false, content }
    }

    /// What is true of a value that comes from either of two places.
    pub(super) fn join(&self, other: &Self) -> Result<Self> {
        if self.sequence != other.sequence && ![self, other].contains(&&Self::NOTHING) {
            return Err(Error::invalid(
                "a value is a tensor on one path and a sequence on another",
            ));
        }
        Ok(Self {
            sequence: self.sequence || other.sequence,
            optional: self.optional || other.optional,
            content: self.content.join(&other.content),
        })
    }

    pub(crate) fn words(&self) -> &'static str {
        match (self.optional, self.sequence) {
            (true, _) => "an optional value",
            (_, true) => "a sequence",
            _ => "a tensor",
        }
    }
}

impl Facts {
    pub(super) fn kind(&self) -> Kind {
        let content = || Content::of(self.ty.clone());
        let tensor = || Kind { sequence: false, optional: false, content: content() };
        self.container.as_deref().cloned().unwrap_or_else(tensor)
    }
}

impl From<Kind> for Facts {
    fn from(kind: Kind) -> Self {
        match kind.sequence || kind.optional {
            true => Self { container: Some(Box::new(kind)), ..Self::default() },
            false => Self { ty: kind.content.ty(), ..Self::default() },
        }
    }
}
