//! Methods that rearrange elements. A negative axis or index counts from the end.

use std::ops::{Bound, RangeBounds};

use crate::eager::{Scope, device_for};
use crate::tensor::shape;
use crate::{Error, Result, Tensor};

impl Tensor {
    /// The same elements in the same order. One size may be -1, for whatever is left.
    pub fn reshape(&self, shape: &[i64]) -> Result<Self> {
        self.with_ints("Reshape", &[shape], &[("allowzero", i64::from(shape.contains(&0)).into())])
    }

    /// A matrix whose rows are the dimensions before `axis`.
    pub fn flatten(&self, axis: i64) -> Result<Self> {
        self.apply("Flatten", &[], &[("axis", axis.into())])
    }

    /// Dimension `i` of the result is dimension `order[i]` of this.
    pub fn permute(&self, order: &[i64]) -> Result<Self> {
        let order =
            shape::axes(order, self.shape().len()).map_err(|error| error.context("permute"))?;
        let order: Vec<_> = order.into_iter().map(|axis| axis as i64).collect();
        self.apply("Transpose", &[], &[("perm", order.into())])
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, first: i64, second: i64) -> Result<Self> {
        let rank = self.shape().len();
        let position = |axis| shape::axis(axis, rank).map_err(|error| error.context("transpose"));
        let mut order: Vec<_> = (0..rank as i64).collect();
        order.swap(position(first)?, position(second)?);
        self.permute(&order)
    }

    /// Drops a dimension of size 1.
    pub fn squeeze(&self, axis: i64) -> Result<Self> {
        self.with_ints("Squeeze", &[&[axis]], &[])
    }

    /// Adds a dimension of size 1.
    pub fn unsqueeze(&self, axis: i64) -> Result<Self> {
        self.with_ints("Unsqueeze", &[&[axis]], &[])
    }

    /// Broadcasts against a shape, with no copy.
    pub fn expand(&self, shape: &[i64]) -> Result<Self> {
        self.with_ints("Expand", &[shape], &[])
    }

    /// A range of one axis, with no copy. Bounds past either end are clamped, as in NumPy.
    pub fn slice(&self, axis: i64, range: impl RangeBounds<i64>) -> Result<Self> {
        let after = |index: i64| if index == -1 { i64::MAX } else { index.saturating_add(1) };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => after(start),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => after(end),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => i64::MAX,
        };
        if let Some(view) = self.slice_directly(axis, start, end) {
            return Ok(view);
        }
        self.with_ints("Slice", &[&[start], &[end], &[axis]], &[])
    }

    /// What that Slice comes to on the CPU when no tape or trace is to see it. Loops take slices, and
    /// making tensors of the bounds would cost many times as much.
    #[inline]
    fn slice_directly(&self, axis: i64, start: i64, end: i64) -> Option<Self> {
        let view = self.view().filter(|_| self.device().is_cpu() && !Scope::is_intercepted())?;
        let axis = shape::axis(axis, view.shape().len()).ok()?;
        let size = view.shape()[axis];
        let [start, end] =
            [start, end].map(|at| if at < 0 { at + size } else { at }.clamp(0, size));
        let layout = view.layout.sliced(axis, start, (end - start).max(0), 1);
        Some(self.device().tensor(view.with_layout(layout)))
    }

    /// Cuts an axis into parts of these sizes, with no copy.
    pub fn split(&self, axis: i64, sizes: &[i64]) -> Result<Vec<Self>> {
        let inputs = [Some(self), Some(&self.ints(sizes)?)];
        self.device().call_many("Split", &inputs, &[("axis", axis.into())], sizes.len())
    }

    /// Joins tensors end to end along an axis.
    pub fn concat(parts: &[&Self], axis: i64) -> Result<Self> {
        let (first, others) = parts
            .split_first()
            .ok_or_else(|| Error::invalid("Concat: needs at least one tensor"))?;
        device_for(first, others).call("Concat", parts, &[("axis", axis.into())])
    }

    /// The entries of an axis at integer `indices`, whose shape takes that axis's place. With axis 0
    /// this is an embedding lookup.
    pub fn gather(&self, axis: i64, indices: &Self) -> Result<Self> {
        self.apply("Gather", &[indices], &[("axis", axis.into())])
    }

    /// Its sizes as an `int64` vector, which in a trace follows the function's inputs.
    pub fn sizes(&self) -> Result<Self> {
        if shape::is_known(self.shape()) {
            self.ints(self.shape())
        } else {
            self.apply("Shape", &[], &[])
        }
    }
}
