//! Writing new elements into a cache, at a place that may differ between batch entries.

use std::ops::Range;

use smallvec::smallvec;

use super::{Data, Datum, OpContext, Source};
use crate::ops::{Op, Site, Splice};
use crate::tensor::shape::Dims;
use crate::tensor::{Layout, View};
use crate::{Array, Result};

impl OpContext<'_> {
    /// Runs an op whose action is a splice. If `may_return`, its result may come back as its cache.
    pub(super) fn splice(
        &self,
        op: &Op,
        place: fn(&Site<'_>, &Layout) -> Result<Splice>,
        inputs: &[Option<Source<'_>>],
        may_return: bool,
    ) -> Result<Data> {
        let view = |index: usize| self.view(inputs[index].expect("a splice has two data inputs"));
        let (cache, new) = (view(0)?, view(1)?);
        let (ty, Splice { axis, runs, added }) = self.with_site(op, inputs, |site| {
            Ok(((op.definition.infer)(site)?.swap_remove(0), place(site, &new.layout)?))
        })?;
        let new = new.with_layout(added);
        let (old, added, whole) = (cache.shape()[axis], new.shape()[axis], ty.shape[axis]);
        if may_return && whole == old + added && runs.iter().all(|runs| *runs == [0..old, 0..added])
        {
            let parts = [&*cache, &new].map(|part| Some(Source::View(part)));
            return self.append_along(ty, axis, &parts);
        }
        let joined = self.allocate(ty.dtype, ty.shape)?;
        let zero = View::from_array(self.device.queue(), &Array::number(ty.dtype, 0.0)?)?;
        for (entry, [kept, taken]) in (0..).zip(runs) {
            let own = |view: &View, Range { start, end }| {
                view.with_layout(view.layout.sliced(0, entry, 1, 1).sliced(
                    axis,
                    start,
                    end - start,
                    1,
                ))
            };
            let target = own(&joined, 0..whole);
            let (kept, taken) = (own(&cache, kept), own(&new, taken));
            let mut rest = Dims::from(target.shape());
            rest[axis] -= kept.shape()[axis] + taken.shape()[axis];
            let parts = [kept, taken, zero.with_layout(zero.layout.broadcast(&rest))];
            self.fill(&target, axis, &parts.each_ref().map(|part| Some(Source::View(part))))?;
        }
        Ok(smallvec![Datum::View(joined)])
    }
}
