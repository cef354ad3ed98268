//! What a tape has recorded. It is a few flat lists, so nothing recurses over it, not even a drop.

use std::num::NonZeroU32;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::rules::{Keeps, Rule};
use super::step::Saved;
use crate::dispatch::Link;
use crate::ops::{Op, Role, Type};
use crate::tensor::shape;
use crate::{DType, Tensor};

/// Numbers a tensor that the tape follows.
pub(super) type Slot = NonZeroU32;
pub(super) type Slots = SmallVec<[Option<Slot>; 4]>;

/// How to go back through one record.
#[derive(Clone)]
pub(super) enum Recipe {
    /// With its rule if it has one, and the node or op that it is part of.
    Op(Arc<Op>, Option<Rule>, Option<Arc<str>>),
    Link(Arc<Link>),
}

struct Record {
    recipe: Recipe,
    /// Where its inputs and its outputs start among the ends.
    inputs: usize,
    outputs: usize,
}

/// An input or output of a record.
pub(super) struct End {
    pub slot: Option<Slot>,
    kept: Kept,
}

#[derive(Clone, Copy)]
enum Kept {
    Absent,
    /// Its place among the tensors.
    Tensor(usize),
    /// Its dtype and rank, and where its shape starts among the sizes.
    Type(DType, u8, usize),
}

#[derive(Default)]
pub(super) struct Log {
    /// By tensor id.
    slots: HashMap<u64, Slot>,
    records: Vec<Record>,
    ends: Vec<End>,
    tensors: Vec<Tensor>,
    sizes: Vec<i64>,
}

impl Log {
    #[inline]
    pub(super) fn slot(&self, tensor: &Tensor) -> Option<Slot> {
        self.slots.get(&tensor.id()).copied()
    }

    /// Each input's slot, if any has one.
    #[inline]
    pub(super) fn slots<'a>(
        &self,
        inputs: impl Iterator<Item = Option<&'a Tensor>>,
    ) -> Option<Slots> {
        let mut slots = Slots::new();
        inputs.for_each(|input| slots.push(input.and_then(|input| self.slot(input))));
        slots.iter().any(Option::is_some).then_some(slots)
    }

    #[inline]
    pub(super) fn watch(&mut self, tensor: &Tensor) -> Slot {
        let next = Slot::MIN.saturating_add(self.slots.len() as u32);
        *self.slots.entry(tensor.id()).or_insert(next)
    }

    /// One more than the greatest slot.
    pub(super) fn slot_limit(&self) -> usize {
        self.slots.len() + 1
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    /// Keeps only the tensors that the way back will read. Of the rest it keeps the types.
    #[inline]
    pub(super) fn add(
        &mut self,
        recipe: Recipe,
        inputs: &[Option<&Tensor>],
        slots: &[Option<Slot>],
        outputs: &[Tensor],
    ) {
        let (keeps, op) = match &recipe {
            Recipe::Op(op, rule, _) => (rule.map_or(Keeps::Nothing, |rule| rule.keeps), Some(op)),
            Recipe::Link(link) => (if link.keeps { Keeps::All } else { Keeps::Nothing }, None),
        };
        let (start, followed) = (self.ends.len(), slots.iter().flatten().count());
        for (index, (input, &slot)) in inputs.iter().zip(slots).enumerate() {
            let keep = match keeps {
                Keeps::Inputs | Keeps::All => true,
                Keeps::Others if followed > usize::from(slot.is_some()) => true,
                _ => op.is_some_and(|op| op.definition.role(index) != Role::Data),
            };
            let kept = input.map_or(Kept::Absent, |input| self.keep(input, keep));
            self.ends.push(End { slot, kept });
        }
        for output in outputs {
            let slot = output.dtype().is_float().then(|| self.watch(output));
            let kept = self.keep(output, matches!(keeps, Keeps::Outputs | Keeps::All));
            self.ends.push(End { slot, kept });
        }
        self.records.push(Record { recipe, inputs: start, outputs: start + inputs.len() });
    }

    /// Only the tensor itself can tell a shape that is not known.
    #[inline]
    fn keep(&mut self, tensor: &Tensor, values: bool) -> Kept {
        let shape = tensor.shape();
        if values || !shape::is_known(shape) {
            self.tensors.push(tensor.clone());
            return Kept::Tensor(self.tensors.len() - 1);
        }
        let start = self.sizes.len();
        shape.iter().for_each(|&size| self.sizes.push(size));
        Kept::Type(tensor.dtype(), shape.len() as u8, start)
    }

    /// A record's inputs and outputs.
    pub(super) fn ends(&self, index: usize) -> (&[End], &[End]) {
        let record = &self.records[index];
        let end = self.records.get(index + 1).map_or(self.ends.len(), |next| next.inputs);
        (&self.ends[record.inputs..record.outputs], &self.ends[record.outputs..end])
    }

    pub(super) fn recipe(&self, index: usize) -> &Recipe {
        &self.records[index].recipe
    }

    pub(super) fn saved(&self, end: &End) -> Option<Saved> {
        match end.kept {
            Kept::Absent => None,
            Kept::Tensor(index) => Some(Saved::Tensor(self.tensors[index].clone())),
            Kept::Type(dtype, rank, start) => {
                Some(Saved::Type(Type { dtype, shape: self.sizes[start..][..rank.into()].into() }))
            }
        }
    }

    /// Forgets the last record, and lets go of its tensors.
    pub(super) fn pop(&mut self) {
        let Some(record) = self.records.pop() else { return };
        let is_tensor = |end: &End| matches!(end.kept, Kept::Tensor(_));
        let tensors = self.ends.drain(record.inputs..).filter(is_tensor).count();
        self.tensors.truncate(self.tensors.len() - tensors);
    }
}
