//! What a tape has recorded. It is a few flat lists, so nothing recurses over it, not even a drop.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::rules::{Keeps, Rule};
use super::taped_op::Saved;
use crate::eager::GradientEdge;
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
    GradientEdge(Arc<GradientEdge>),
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
    dtype: DType,
    rank: u8,
    /// Its place among the tensors, or where its shape starts among the sizes.
    place: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kept {
    Absent,
    Tensor,
    Type,
}

/// A log of more records than this gives its memory back.
const MOST_RECYCLED: usize = 1 << 14;

thread_local! {
    /// An empty log. Training makes a tape for each step, and growing one costs more than filling it.
    static SPARE: Cell<Option<Log>> = const { Cell::new(None) };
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
    pub(super) fn recycled() -> Self {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    /// Lets go of everything, and leaves the memory for this thread's next tape.
    pub(super) fn recycle(mut self) {
        if (1..=MOST_RECYCLED).contains(&self.records.capacity()) {
            self.slots.clear();
            self.records.clear();
            self.ends.clear();
            self.tensors.clear();
            self.sizes.clear();
            _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }

    #[inline]
    pub(super) fn slot(&self, tensor: &Tensor) -> Option<Slot> {
        self.slots.get(&tensor.id()).copied()
    }

    /// Adds each input's slot to `slots`, and says whether any has one.
    #[inline(always)]
    pub(super) fn find(&self, inputs: &[Option<&Tensor>], slots: &mut Slots) -> bool {
        let mut any = false;
        for input in inputs {
            let slot = input.and_then(|input| self.slot(input));
            any |= slot.is_some();
            slots.push(slot);
        }
        any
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
    ///
    /// Gives those that another library can write to, with their places, for [`secure`](Self::secure).
    #[must_use]
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        recipe: Recipe,
        inputs: &[Option<&Tensor>],
        slots: &[Option<Slot>],
        outputs: &[Tensor],
    ) -> Vec<(usize, Tensor)> {
        let earlier = self.tensors.len();
        let (keeps, op) = match &recipe {
            Recipe::Op(op, rule, _) => (rule.map_or(Keeps::Nothing, |rule| rule.keeps), Some(op)),
            Recipe::GradientEdge(edge) => {
                (if edge.keeps { Keeps::All } else { Keeps::Nothing }, None)
            }
        };
        let (start, followed) = (self.ends.len(), slots.iter().flatten().count());
        for (index, (input, &slot)) in inputs.iter().zip(slots).enumerate() {
            let keep = match keeps {
                Keeps::Inputs | Keeps::All => true,
                Keeps::Others if followed > usize::from(slot.is_some()) => true,
                _ => op.is_some_and(|op| op.definition.role(index) != Role::Data),
            };
            self.end(*input, slot, keep);
        }
        for output in outputs {
            let slot = output.dtype().is_float().then(|| self.watch(output));
            self.end(Some(output), slot, matches!(keeps, Keeps::Outputs | Keeps::All));
        }
        self.records.push(Record { recipe, inputs: start, outputs: start + inputs.len() });
        let kept = (earlier..).zip(&self.tensors[earlier..]);
        kept.filter(|(_, tensor)| !tensor.try_keep()).map(|(at, it)| (at, it.clone())).collect()
    }

    /// Puts a tensor's copy in its place, unless that has been forgotten since. Gives what to drop.
    pub(super) fn secure(&mut self, place: usize, mut copy: Tensor) -> Tensor {
        if let Some(tensor) = self.tensors.get_mut(place).filter(|it| it.id() == copy.id()) {
            std::mem::swap(tensor, &mut copy);
        }
        copy
    }

    #[inline(always)]
    fn end(&mut self, tensor: Option<&Tensor>, slot: Option<Slot>, values: bool) {
        let (dtype, shape) =
            tensor.map(Tensor::operand).map_or((DType::BOOL, &[][..]), |it| (it.dtype, it.shape));
        let (kept, place) = match tensor {
            None => (Kept::Absent, 0),
            // Only the tensor itself can tell a shape that is not known.
            Some(tensor) if values || !shape::is_known(shape) => {
                self.tensors.push(tensor.clone());
                (Kept::Tensor, self.tensors.len() - 1)
            }
            Some(_) => {
                // Neighbours mostly have one shape.
                let start = self.sizes.len().saturating_sub(shape.len());
                if !self.sizes[start..].iter().eq(shape) {
                    self.sizes.extend_from_slice(shape);
                }
                (Kept::Type, self.sizes.len() - shape.len())
            }
        };
        self.ends.push(End { slot, kept, dtype, rank: shape.len() as u8, place });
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
        let &End { kept, dtype, rank, place, .. } = end;
        match kept {
            Kept::Absent => None,
            Kept::Tensor => Some(Saved::Tensor(self.tensors[place].clone())),
            Kept::Type => {
                Some(Saved::Type(Type { dtype, shape: self.sizes[place..][..rank.into()].into() }))
            }
        }
    }

    /// Forgets the last record, and lets go of its tensors.
    pub(super) fn pop(&mut self) {
        let Some(record) = self.records.pop() else { return };
        let is_tensor = |end: &End| end.kept == Kept::Tensor;
        let tensors = self.ends.drain(record.inputs..).filter(is_tensor).count();
        self.tensors.truncate(self.tensors.len() - tensors);
    }
}
