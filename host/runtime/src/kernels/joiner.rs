//! Puts any number of tensors end to end: a loop's scan outputs, or a sequence's elements.

use super::{OpContext, Source};
use crate::Result;
use crate::ops::{self, Op};
use crate::tensor::View;
use crate::tensor::shape::{self, Dims};

/// This many parts become one block as they arrive. So no list grows with a long loop, and the
/// memory that does grow is tensors', whose refusal is an error rather than an abort.
const PARTS_IN_A_BLOCK: usize = 1024;

/// The parts so far of one result.
pub(crate) struct Joiner<'a> {
    context: &'a OpContext<'a>,
    axis: i64,
    /// The axis is a new one.
    stacks: bool,
    /// The last part to arrive comes first.
    backwards: bool,
    blocks: Vec<View>,
    parts: Vec<View>,
}

impl<'a> Joiner<'a> {
    pub fn new(context: &'a OpContext<'a>, axis: i64, stacks: bool, backwards: bool) -> Self {
        Self { context, axis, stacks, backwards, blocks: Vec::new(), parts: Vec::new() }
    }

    pub fn push(&mut self, mut part: View) -> Result<()> {
        if self.stacks {
            let mut sizes = Dims::from_slice(part.shape());
            sizes.insert(shape::axis(self.axis, sizes.len() + 1)?, 1);
            part = self.context.reshape(&part, &sizes)?;
        }
        if self.parts.len() == PARTS_IN_A_BLOCK {
            let parts = std::mem::take(&mut self.parts);
            self.blocks.push(self.concat(parts)?);
        }
        self.parts.push(part);
        Ok(())
    }

    /// The whole, on the context's device, or nothing if no part came.
    pub fn finish(mut self) -> Result<Option<View>> {
        let mut all = std::mem::take(&mut self.blocks);
        all.append(&mut self.parts);
        if all.is_empty() {
            return Ok(None);
        }
        self.context.send(Source::View(&self.concat(all)?), self.context.device).map(Some)
    }

    /// The result stays where it was made, which is the CPU if the device cannot copy.
    fn concat(&self, mut parts: Vec<View>) -> Result<View> {
        if self.backwards {
            parts.reverse();
        }
        let (dtype, rank) = (parts[0].dtype, parts[0].shape().len());
        let mut place = self.context.device;
        if place.copy_kernel(dtype, rank)?.is_none() {
            self.context.fall_back(format!("{} has no Copy kernel for {dtype}", place.name()))?;
            place = place.cpu();
            for part in &mut parts {
                *part = self.context.send(Source::View(part), place)?;
            }
        }
        let concat = Op::new(ops::builtin("Concat"), &[("axis", self.axis.into())], 1)?;
        let sources: Vec<_> = parts.iter().map(|part| Some(Source::View(part))).collect();
        let context = self.context.on(place);
        context.send(context.builtin(&concat, &sources)?[0].source(), place)
    }
}
