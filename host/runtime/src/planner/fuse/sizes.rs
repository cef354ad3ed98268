//! Sizes that are not known yet, as symbols, so that a rule can tell when two must be equal.
//!
//! Exporters spell a shape as arithmetic on other values' shapes. This follows that back.

use super::matcher::Match;
use crate::DType;
use crate::ops::{Action, Node, Value};
use crate::tensor::shape::{self, MAX_RANK, UNKNOWN};

/// The most nodes that one question visits.
const PATIENCE: usize = 256;

/// A whole number: the factor, times the symbol if there is one.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Size {
    factor: i64,
    symbol: Option<Symbol>,
}

#[derive(Clone, Copy, PartialEq)]
enum Symbol {
    /// The length of a value's axis.
    Axis(Value, usize),
    /// An element of a list, of which nothing more is known.
    Element(Value, usize),
}

impl From<i64> for Size {
    fn from(factor: i64) -> Self {
        Self { factor, symbol: None }
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Self { factor: 1, symbol: Some(symbol) }
    }
}

impl Size {
    pub(super) fn known(self) -> Option<i64> {
        self.symbol.is_none().then_some(self.factor)
    }

    pub(super) fn times(self, factor: i64) -> Option<Self> {
        Some(Self { factor: self.factor.checked_mul(factor)?, ..self })
    }

    fn equals(self, other: Self) -> Option<bool> {
        let is_length = matches!(self.symbol, Some(Symbol::Axis(..))) && self.factor > 0;
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => Some(a == b),
            (None, Some(..0)) if is_length => Some(false),
            _ => None,
        }
    }
}

impl Match<'_> {
    /// The length of each axis of `x`.
    pub(super) fn sizes(&self, x: Value) -> Option<Vec<Size>> {
        let size = |(axis, &size): (usize, &i64)| match size {
            UNKNOWN => Symbol::Axis(x, axis).into(),
            size => Size::from(size),
        };
        Some(self.shape(x)?.iter().enumerate().map(size).collect())
    }

    /// The elements of a scalar or a short list of integers.
    pub(super) fn elements(&self, list: Value) -> Option<Vec<Size>> {
        Follower { found: self, patience: PATIENCE }.elements(list)
    }

    /// The elements of a constant list of integers.
    pub(super) fn integers(&self, list: Value) -> Option<Vec<i64>> {
        Some(self.constant(list)?.to_indices().ok()?.into_vec())
    }
}

struct Follower<'m, 'a> {
    found: &'m Match<'a>,
    patience: usize,
}

impl Follower<'_, '_> {
    fn elements(&mut self, list: Value) -> Option<Vec<Size>> {
        let shape = self.found.shape(list).filter(|shape| shape.len() < 2)?;
        let count = usize::try_from(shape::product(shape)).ok().filter(|&it| it <= MAX_RANK)?;
        if self.found.dtype(list) == Some(DType::I64)
            && let Some(known) = self.found.integers(list)
        {
            return Some(known.into_iter().map(Size::from).collect());
        }
        let followed = self.found.maker(list).and_then(|node| self.follow(node, count));
        let opaque = || (0..count).map(|index| Symbol::Element(list, index).into()).collect();
        Some(followed.filter(|it| it.len() == count).unwrap_or_else(opaque))
    }

    fn follow(&mut self, node: &Node, count: usize) -> Option<Vec<Size>> {
        self.patience = self.patience.checked_sub(1)?;
        let (found, op) = (self.found, &node.op);
        let input = |index: usize| *node.inputs.get(index)?;
        let from = |start: i64, all: Vec<Size>| {
            let start =
                if start < 0 { start.saturating_add(all.len() as i64).max(0) } else { start };
            Some(all.get(start as usize..)?.get(..count)?.to_vec())
        };
        if found.dtype(node.outputs[0]) != Some(DType::I64) || !op.definition.domain.is_empty() {
            return None;
        }
        match op.definition.name.as_str() {
            "Shape" => from(op.int("start"), found.sizes(input(0)?)?),
            "Slice" if input(4).is_none_or(|steps| found.integers(steps) == Some(vec![1])) => {
                from(*found.integers(input(1)?)?.first()?, self.elements(input(0)?)?)
            }
            "Gather" => {
                let all = self.elements(input(0)?)?;
                let pick = |index| Some(all[shape::axis(index, all.len()).ok()?]);
                found.integers(input(1)?)?.into_iter().map(pick).collect()
            }
            "Concat" => {
                let parts = node.inputs.iter().map(|&part| self.elements(part?));
                Some(parts.collect::<Option<Vec<_>>>()?.concat())
            }
            "Mul" => {
                let [a, b] = self.broadcast([input(0)?, input(1)?], count)?;
                let product = |(a, b): (Size, Size)| match a.known() {
                    Some(factor) => b.times(factor),
                    None => a.times(b.known()?),
                };
                a.into_iter().zip(b).map(product).collect()
            }
            // TorchScript's `expand` replaces each −1 in this way.
            "Where" => {
                let test = found.maker(input(0)?).filter(|test| test.op.is("Equal"))?;
                let lists = [test.inputs[0]?, test.inputs[1]?, input(1)?, input(2)?];
                let [a, b, yes, no] = self.broadcast(lists, count)?;
                let choose = |at: usize| Some(if a[at].equals(b[at])? { yes[at] } else { no[at] });
                (0..count).map(choose).collect()
            }
            "BitCast" => None,
            _ if matches!(op.definition.action, Action::Reshape) => self.elements(input(0)?),
            _ => None,
        }
    }

    fn broadcast<const N: usize>(
        &mut self,
        lists: [Value; N],
        count: usize,
    ) -> Option<[Vec<Size>; N]> {
        let stretch = |list| match self.elements(list)? {
            one if one.len() == 1 => Some(one.repeat(count)),
            all => (all.len() == count).then_some(all),
        };
        lists.into_iter().map(stretch).collect::<Option<Vec<_>>>()?.try_into().ok()
    }
}
