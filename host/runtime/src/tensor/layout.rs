//! Where a tensor's elements lie in its storage.

use std::ops::Range;

use super::shape::Dims;

/// A shape, and the position of each element, counted in elements. Every method keeps the elements
/// inside the span that they were in.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    shape: Dims,
    strides: Dims,
    offset: i64,
    contiguous: bool,
}

impl Layout {
    /// Row-major with no gaps. The shape has passed `byte_size`.
    #[inline]
    pub(crate) fn dense(shape: Dims) -> Self {
        let mut strides = Dims::from_slice(&shape);
        let mut step = 1;
        for stride in strides.iter_mut().rev() {
            (*stride, step) = (step, step * (*stride).max(1));
        }
        Self { shape, strides, offset: 0, contiguous: true }
    }

    /// As [`dense`](Self::dense), with axis 1, which it has, as the innermost.
    pub(crate) fn channels_last(mut shape: Dims) -> Self {
        shape[1..].rotate_left(1);
        let Self { mut shape, mut strides, .. } = Self::dense(shape);
        shape[1..].rotate_right(1);
        strides[1..].rotate_right(1);
        Self::new(shape, strides, 0)
    }

    /// Whether it has the shape of `other`, and takes the same steps.
    // Inlined, its tests of `other` are hoisted above a caller's test that there is one. That is
    // harmless, but valgrind then reports it to everyone who checks a plugin.
    #[inline(never)]
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(&other.strides));
        self.shape == other.shape && axes.all(|(&size, (own, other))| size == 1 || own == other)
    }

    /// Strides from outside, in a storage that holds only their span. The shape has passed
    /// `byte_size`. `None` if the span has more than `most` elements.
    pub(crate) fn strided(shape: Dims, strides: &[i64], most: i64) -> Option<Self> {
        // A stride that no step is taken along may be anything.
        let is_used = |size: i64| size > 1 && !shape.contains(&0);
        let used = shape.iter().zip(strides).map(|(&size, &step)| step * i64::from(is_used(size)));
        let strides: Dims = used.collect();
        let length = shape.iter().zip(&strides).try_fold(1_i64, |length, (size, stride)| {
            length.checked_add(stride.checked_abs()?.checked_mul(size - 1)?)
        })?;
        (length <= most).then(|| Self::new(shape, strides, 0).rebased())
    }

    fn new(shape: Dims, strides: Dims, offset: i64) -> Self {
        if shape.contains(&0) {
            return Self::dense(shape);
        }
        let mut dense = Self::dense(shape);
        dense.offset = offset;
        let mut sizes = dense.shape.iter().zip(dense.strides.iter().zip(&strides));
        if sizes.all(|(&size, (expected, actual))| size == 1 || expected == actual) {
            return dense;
        }
        Self { strides, contiguous: false, ..dense }
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[i64] {
        &self.shape
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// The position of the element at index zero.
    #[inline]
    pub(crate) fn offset(&self) -> i64 {
        self.offset
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    #[inline]
    pub(crate) fn count(&self) -> i64 {
        self.shape.iter().product()
    }

    /// The positions from the lowest element to the highest.
    pub(crate) fn span(&self) -> Range<i64> {
        if self.count() == 0 {
            return 0..0;
        }
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride);
        reaches.fold(self.offset..self.offset + 1, |span, reach| {
            span.start + reach.min(0)..span.end + reach.max(0)
        })
    }

    /// The same layout in a storage that holds only its span.
    #[inline(always)]
    pub(crate) fn rebased(&self) -> Self {
        let offset = if self.contiguous { 0 } else { self.offset - self.span().start };
        Self { offset, ..self.clone() }
    }

    /// As [`rebased`](Self::rebased), if that changes nothing and the rank is usual. The result copies it
    /// with no branch, so that the copy is made where it will stay.
    #[inline(always)]
    pub(crate) fn rebaser(&self) -> Option<impl FnOnce() -> Self> {
        // SAFETY: it is called only if neither vector owns memory, and the borrow keeps them so.
        let copy = || unsafe { std::ptr::read(self) };
        (self.contiguous && self.offset == 0 && !self.shape.spilled() && !self.strides.spilled())
            .then_some(copy)
    }

    /// The same layout, `count` elements further into its storage.
    pub(crate) fn shifted(mut self, count: i64) -> Self {
        self.offset += if self.shape.contains(&0) { 0 } else { count };
        self
    }

    /// Dimension `i` of the result is dimension `order[i]` of this, and `order` names each once.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let pick = |values: &Dims| order.iter().map(|&axis| values[axis]).collect();
        Self::new(pick(&self.shape), pick(&self.strides), self.offset)
    }

    /// Repeats the elements to fill `shape`, which this broadcasts to and which has passed `byte_size`.
    pub(crate) fn broadcast(&self, shape: &[i64]) -> Self {
        let mut strides = Dims::from_elem(0, shape.len());
        let own = self.shape.iter().zip(&self.strides).rev();
        for (stride, (&size, &step)) in strides.iter_mut().rev().zip(own) {
            *stride = if size == 1 { 0 } else { step };
        }
        Self::new(shape.into(), strides, self.offset)
    }

    /// Keeps `count` indices of one dimension, from `start` in steps of `step`, all in range.
    pub(crate) fn sliced(&self, axis: usize, start: i64, count: i64, step: i64) -> Self {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        let offset = if count == 0 { 0 } else { self.offset + start * strides[axis] };
        // With one index the step is unused, and may be too large to multiply.
        (shape[axis], strides[axis]) = (count, strides[axis] * if count > 1 { step } else { 1 });
        Self::new(shape, strides, offset)
    }

    /// Views [N, C, spatial..] as `shape`, which is [N, C, window.., count..] and has passed
    /// `byte_size`. `steps` are the dilations and the strides, 1 where they are left out, and every
    /// window lies in range.
    pub(crate) fn windows(&self, shape: &[i64], steps: [&[i64]; 2]) -> Self {
        if shape.contains(&0) {
            return Self::dense(shape.into());
        }
        let mut strides = Dims::from_slice(&self.strides[..2]);
        for steps in steps {
            for (axis, stride) in self.strides[2..].iter().enumerate() {
                // With one index the step is unused, and may be too large to multiply.
                let step = steps.get(axis).filter(|_| shape[strides.len()] > 1);
                strides.push(stride * step.unwrap_or(&1));
            }
        }
        Self::new(shape.into(), strides, self.offset)
    }

    /// Views [a, n, rest..] as `shape`, which is [a, count, length, rest..] and has passed
    /// `byte_size`: runs of the second axis that start `step` apart, and all lie in range.
    pub(crate) fn frames(&self, shape: &[i64], step: i64) -> Self {
        let mut strides = self.strides.clone();
        strides.insert(1, if shape[1] > 1 { step * strides[1] } else { 0 });
        Self::new(shape.into(), strides, self.offset)
    }

    /// Views a vector of `rows + columns` elements as `shape`, which is [rows, columns] and has passed
    /// `byte_size`: element `rows + j - i` is at [i, j], so each diagonal repeats one.
    pub(crate) fn banded(&self, shape: &[i64]) -> Self {
        if shape.contains(&0) {
            return Self::dense(shape.into());
        }
        let step = self.strides[0];
        Self::new(shape.into(), Dims::from_slice(&[-step, step]), self.offset + shape[0] * step)
    }

    /// Keeps the elements whose indices agree on two axes of one size, and drops the later axis.
    pub(crate) fn diagonal(&self, first: usize, second: usize) -> Self {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        let step = strides.remove(second);
        strides[first] += if shape.remove(second) > 1 { step } else { 0 };
        Self::new(shape, strides, self.offset)
    }

    /// The same elements in the same order under `shape`, which has as many, if strides can say so.
    pub(crate) fn reshaped(&self, shape: &[i64]) -> Option<Self> {
        if self.contiguous {
            return Some(Self { offset: self.offset, ..Self::dense(shape.into()) });
        }
        // From the innermost, new dimensions take their indices out of a run of evenly spaced
        // elements. When a run is too short, the next old dimension must continue it.
        let mut old = self.shape.iter().zip(&self.strides).filter(|(size, _)| **size != 1).rev();
        let mut strides = Dims::from_elem(0, shape.len());
        let (mut left, mut step) = (1, 0);
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            while left % size != 0 {
                let (&more, &spacing) = old.next()?;
                if left == 1 {
                    step = spacing;
                } else if spacing != step * left {
                    return None;
                }
                left *= more;
            }
            (*stride, left, step) = (step, left / size, step * size);
        }
        Some(Self::new(shape.into(), strides, self.offset))
    }
}

impl Clone for Layout {
    /// For the usual ranks this is a few wide moves, where a `SmallVec` copies element by element.
    #[inline(always)]
    fn clone(&self) -> Self {
        #[cold]
        fn of_high_rank(layout: &Layout) -> Layout {
            Layout { shape: layout.shape.clone(), strides: layout.strides.clone(), ..*layout }
        }
        if self.shape.spilled() || self.strides.spilled() {
            return of_high_rank(self);
        }
        // SAFETY: neither vector owns memory, and their elements are plain numbers.
        unsafe { std::ptr::read(self) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<i64> {
        layout.shape.iter().zip(&layout.strides).fold(
            vec![layout.offset],
            |outer, (&size, &stride)| {
                outer
                    .iter()
                    .flat_map(|start| (0..size).map(move |index| start + index * stride))
                    .collect()
            },
        )
    }

    #[test]
    fn a_reshape_is_a_view_exactly_when_strides_can_express_it() {
        let cube = Layout::dense([2, 3, 4].as_slice().into());
        let layouts = [
            cube.permuted(&[1, 0, 2]),
            cube.permuted(&[2, 0, 1]),
            cube.sliced(2, 3, 4, -1),
            Layout::dense([2, 3, 8].as_slice().into()).sliced(2, 1, 4, 2),
            Layout::dense([4, 3, 4].as_slice().into()).sliced(0, 0, 2, 2),
            Layout::dense([4].as_slice().into()).broadcast(&[2, 3, 4]),
        ];
        let shapes: [&[i64]; 8] =
            [&[24], &[6, 4], &[2, 12], &[4, 6], &[3, 8], &[1, 2, 3, 1, 2, 2], &[12, 2], &[4, 3, 2]];
        for (layout, shape) in layouts.iter().flat_map(|layout| shapes.map(|shape| (layout, shape)))
        {
            let expected = positions(layout);
            // The only strides that could work are the gaps between the first neighbours.
            let dense = Layout::dense(shape.into());
            let gaps = dense
                .strides
                .iter()
                .map(|&step| expected.get(step as usize).map_or(0, |next| next - expected[0]));
            let possible =
                positions(&Layout::new(shape.into(), gaps.collect(), expected[0])) == expected;
            let actual = layout.reshaped(shape).map(|view| positions(&view));
            assert_eq!(actual, possible.then_some(expected), "{layout:?} as {shape:?}");
        }
    }
}
