//! Runs the ops on sequences and optionals that planning could not resolve.

use rpds::VectorSync;

use super::joiner::Joiner;
use super::{Datum, OpContext, Source};
use crate::ops::{self, Holding, Op};
use crate::tensor::View;
use crate::tensor::shape::{self, Dims};
use crate::{Array, Error, Result};

/// Tensors on one device. A copy with one more at its end shares the rest, so a loop that builds a
/// sequence takes linear time.
pub(crate) type Sequence = VectorSync<View>;

impl OpContext<'_> {
    pub(super) fn container(
        &self,
        op: &Op,
        holding: Holding,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Datum> {
        let input = |index: usize| inputs.get(index).copied().flatten();
        let array = |index| input(index).map(|source| self.to_array(source)).transpose();
        let tensors = || inputs.iter().flatten().map(|&source| self.send(source, self.device));
        let index = |sequence: &Sequence, slack: usize| {
            let last = || Array::scalar((sequence.len() + slack) as i64 - 1);
            ops::sequence_index(&array(1 + slack)?.unwrap_or_else(last), sequence.len(), slack)
        };
        let empty = || Error::invalid("its input is empty");
        Ok(match (holding, input(0), input(1)) {
            (Holding::Construct, ..) => Datum::Sequence(tensors().collect::<Result<_>>()?),
            (Holding::Nothing, ..) => Datum::Nothing,
            (Holding::Has, held, _) => {
                Datum::Array(Array::scalar(!matches!(held, None | Some(Source::Nothing))))
            }
            (Holding::Get, Some(held), _) if !matches!(held, Source::Nothing) => held.to_datum(),
            (Holding::Split, Some(whole), _) => {
                let (whole, split) = (self.view(whole)?, array(1)?);
                let axis = shape::axis(op.int("axis"), whole.shape().len())?;
                let keeps = split.is_some() || op.int("keepdims") != 0;
                let mut end = 0;
                let lengths = ops::part_lengths(whole.shape()[axis], split.as_ref())?;
                let parts = lengths.into_iter().map(|length| {
                    end += length;
                    match keeps {
                        true => Ok(whole.with_layout(whole.layout.sliced(
                            axis,
                            end - length,
                            length,
                            1,
                        ))),
                        false => self.slice(&whole, axis, end - 1),
                    }
                });
                Datum::Sequence(parts.collect::<Result<_>>()?)
            }
            (Holding::Length, Some(Source::Sequence(all)), _) => {
                Datum::Array(Array::scalar(all.len() as i64))
            }
            (Holding::At, Some(Source::Sequence(all)), _) => {
                Datum::View(all[index(all, 0)?].clone())
            }
            (Holding::Insert, Some(Source::Sequence(all)), Some(added)) => {
                ops::check_length(all.len() as i64 + 1)?;
                let (index, added) = (index(all, 1)?, self.send(added, self.device)?);
                Datum::Sequence(spliced(all, index..index, Some(added)))
            }
            (Holding::Erase, Some(Source::Sequence(all)), _) => {
                let index = index(all, 0)?;
                Datum::Sequence(spliced(all, index..index + 1, None))
            }
            (Holding::Concat, Some(Source::Sequence(all)), _) => {
                let mut joiner = Joiner::new(self, op.int("axis"), op.int("new_axis") != 0, false);
                all.iter().try_for_each(|part| joiner.push(part.clone()))?;
                Datum::View(joiner.finish()?.ok_or_else(empty)?)
            }
            _ => return Err(empty()),
        })
    }

    /// One index of an axis, without that axis.
    pub(crate) fn slice(&self, whole: &View, axis: usize, index: i64) -> Result<View> {
        let mut sizes = Dims::from_slice(whole.shape());
        sizes.remove(axis);
        self.reshape(&whole.with_layout(whole.layout.sliced(axis, index, 1, 1)), &sizes)
    }
}

/// A copy with `added` in place of a range. Only what follows the range is copied.
fn spliced(all: &Sequence, range: std::ops::Range<usize>, added: Option<View>) -> Sequence {
    let mut changed = all.clone();
    (range.start..all.len()).for_each(|_| _ = changed.drop_last_mut());
    changed.extend(added.into_iter().chain((range.end..all.len()).map(|index| all[index].clone())));
    changed
}
