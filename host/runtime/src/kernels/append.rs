//! A Concat that adds to a cache, which a loop feeds back to it.
//!
//! The cache is stored with the joined axis outermost. What is added then lies wholly past every
//! earlier length, so no kernel that reads one of those shares memory with the copy that writes it.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Data, Datum, OpContext, Source};
use crate::device::{Queue, Storage};
use crate::ops::{Action, Op, Type};
use crate::tensor::shape;
use crate::tensor::{Layout, View};
use crate::{Code, Result};

/// A cache that has to be copied gets room for this fraction more.
const SPARE_DIVISOR: usize = 4;

impl OpContext<'_> {
    /// Runs a Concat or a splice whose first input may be its own earlier result.
    pub(crate) fn append(&self, op: &Op, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        if let Action::Splice(place) = op.definition.action {
            return self.splice(op, place, inputs, true);
        }
        let (ty, axis) = self.with_site(op, inputs, |site| {
            Ok(((op.definition.infer)(site)?.swap_remove(0), site.axis()?))
        })?;
        self.append_along(ty, axis, inputs)
    }

    /// Joins `inputs` into a result of type `ty`, in the first one's own buffer if that has room.
    pub(super) fn append_along(
        &self,
        ty: Type,
        axis: usize,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Data> {
        let (queue, size) = (self.device.queue(), shape::byte_size(ty.dtype, &ty.shape)?);
        // The first time, nothing shows that it will grow again.
        if let Some(Source::View(cache)) = inputs[0]
            && cache.storage.has_grown()
            && cache.layout.count() > 0
            // There, an append that failed would leave its error on every earlier length.
            && !self.device.is_remote()
        {
            let (layout, length) = (outermost(&ty, axis), cache.shape()[axis]);
            let added = size - cache.layout.count() as usize * ty.dtype.size();
            if let Some(storage) = cache.extended(&layout, axis, queue, added) {
                let layout = layout.shifted(cache.layout.offset());
                let new = layout.sliced(axis, length, ty.shape[axis] - length, 1);
                let joined = View { dtype: ty.dtype, layout, storage };
                self.fill(&joined.with_layout(new), axis, &inputs[1..])?;
                return Ok(smallvec![Datum::View(joined)]);
            }
            let spare = size / SPARE_DIVISOR;
            let capacity = size.saturating_add(spare).min(i64::MAX as usize);
            match (spare >= added).then(|| Storage::with_capacity(queue, size, capacity)) {
                Some(Err(error)) if error.code() == Code::ResourceExhausted => {}
                Some(storage) => {
                    return self.join(
                        View { dtype: ty.dtype, layout, storage: storage? },
                        axis,
                        inputs,
                    );
                }
                None => {}
            }
        }
        let (storage, layout) = (Storage::joined(queue, size)?, Layout::dense(ty.shape));
        self.join(View { dtype: ty.dtype, layout, storage }, axis, inputs)
    }

    fn join(&self, joined: View, axis: usize, parts: &[Option<Source<'_>>]) -> Result<Data> {
        self.fill(&joined, axis, parts).map(|()| smallvec![Datum::View(joined)])
    }
}

impl View {
    /// Claims `added` bytes after it, if it is laid out as `longer` is and ends where its storage does.
    fn extended(
        &self,
        longer: &Layout,
        axis: usize,
        queue: &Arc<Queue>,
        added: usize,
    ) -> Option<Arc<Storage>> {
        let start = longer.sliced(axis, 0, self.shape()[axis], 1);
        let mut steps = self.shape().iter().zip(self.layout.strides().iter().zip(start.strides()));
        let fits = steps.all(|(&size, (own, wanted))| size == 1 || own == wanted)
            && self.bytes().end == self.storage.size;
        fits.then(|| self.storage.extended(queue, added))?
    }
}

/// A layout with no gaps, in which `axis` has the longest step.
fn outermost(ty: &Type, axis: usize) -> Layout {
    let mut sizes = ty.shape.clone();
    sizes[..=axis].rotate_right(1);
    let mut order: SmallVec<[_; 4]> = (0..sizes.len()).collect();
    order[..=axis].rotate_left(1);
    Layout::dense(sizes).permuted(&order)
}
