//! What the host does itself on a device: views, contiguous copies and transfers.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::datum::Data;
use super::{Binding, Datum, DryRun, Profiler, Source, Target};
use crate::ops::{Action, Op, Role, Site, Type};
use crate::tensor::shape::{self, Dims};
use crate::tensor::{Layout, View};
use crate::{Array, Code, DType, Error, Result};

/// One step's, or one eager call's, use of a device.
pub(crate) struct OpContext<'a> {
    pub(crate) device: &'a Target,
    /// Fallback is an error.
    pub(crate) strict: bool,
    /// Takes the launches and the allocations, so that none happens.
    pub(crate) dry_run: Option<&'a DryRun>,
    pub(crate) profiler: Option<&'a Profiler>,
    /// Why some of the work went to the CPU, if it did.
    pub(crate) fallback: Cell<Option<String>>,
}

/// The error for fallback where it is not allowed.
pub(crate) fn not_strict(reason: &str) -> Error {
    Error::new(
        Code::Unimplemented,
        format!("would fall back to the CPU, which strict mode forbids: {reason}"),
    )
}

impl<'a> OpContext<'a> {
    #[inline]
    pub(crate) fn new(device: &'a Target) -> Self {
        Self { device, strict: false, dry_run: None, profiler: None, fallback: Cell::new(None) }
    }

    /// The same use of a device, or of the CPU behind it, with no fallback so far.
    #[inline]
    pub(crate) fn on(&self, device: &'a Target) -> Self {
        Self { device, fallback: Cell::new(None), ..*self }
    }

    /// A contiguous tensor with any content.
    #[inline]
    pub(super) fn allocate(&self, dtype: DType, shape: Dims) -> Result<View> {
        match self.dry_run {
            Some(dry_run) => dry_run.allocate(self.device.queue(), dtype, shape),
            None => View::new(self.device.queue(), dtype, shape),
        }
    }

    /// Makes a launch, for a trace or a profile to see.
    #[inline(always)]
    pub(crate) fn observe(
        &self,
        binding: &Arc<Binding>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (queue, _span) = (self.device.queue(), binding.span());
        match self.profiler {
            Some(profiler) => profiler.time(queue, binding, launch),
            None if queue.instance.has_streams() => queue.timed(&binding.label, launch),
            None => launch(),
        }
    }

    /// Whether anything wants to see each launch.
    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        self.profiler.is_some()
            || tracing::span_enabled!(target: "plugbay::op", tracing::Level::TRACE)
            || tracing::enabled!(target: "plugbay::device", tracing::Level::TRACE)
    }

    pub(crate) fn fall_back(&self, reason: String) -> Result<()> {
        if self.strict {
            return Err(not_strict(&reason));
        }
        self.fallback.set(Some(reason));
        Ok(())
    }

    /// In synchronous mode, waits for a step's work, and reports what went wrong in it.
    #[inline]
    pub(crate) fn settle(&self, outputs: &[Datum]) -> Result<()> {
        if !self.device.waits_for_each_op() || self.dry_run.is_some() {
            return Ok(());
        }
        self.device.queue().synchronize()?;
        outputs.iter().try_for_each(|datum| match datum {
            Datum::View(view) => view.storage.check_written(),
            _ => Ok(()),
        })
    }

    /// A source that is on this device or on no device, as a view here.
    #[inline]
    pub(crate) fn view<'s>(&self, source: Source<'s>) -> Result<Cow<'s, View>> {
        match source {
            Source::View(view) if view.is_on(self.device.queue()) => Ok(Cow::Borrowed(view)),
            Source::Array(array) => {
                let view = View::from_array(self.device.queue(), array)?;
                self.dry_run.inspect(|dry_run| dry_run.keep(&view));
                Ok(Cow::Owned(view))
            }
            _ => Err(Error::new(Code::Internal, "an input is not on its op's device")),
        }
    }

    /// Copies elements between views of one shape and dtype, if the device has a kernel for that.
    pub(crate) fn copy(&self, source: &View, target: &View) -> Result<bool> {
        let Some((binding, dtype)) = self.device.copy_kernel(source.dtype, source.shape().len())?
        else {
            return Ok(false);
        };
        if source.layout.count() > 0 {
            binding.copy(
                self,
                &View { dtype, ..source.clone() },
                &View { dtype, ..target.clone() },
            )?;
        }
        Ok(true)
    }

    /// A contiguous copy, if the device can make one.
    fn compacted(&self, view: &View) -> Result<Option<View>> {
        if self.device.copy_kernel(view.dtype, view.shape().len())?.is_none() {
            return Ok(None);
        }
        let target = self.allocate(view.dtype, view.shape().into())?;
        Ok(self.copy(view, &target)?.then_some(target))
    }

    /// A contiguous copy that shares its memory with nothing.
    pub(crate) fn duplicate(&self, view: &View) -> Result<View> {
        if let Some(copy) = self.compacted(view)? {
            return Ok(copy);
        }
        let array = self.to_array(Source::View(view))?;
        View::copy_of(self.device.queue(), view.dtype, view.shape(), array.bytes())
    }

    /// The view itself if it is contiguous, or else a copy that is.
    #[inline]
    pub(crate) fn contiguous<'s>(&self, view: Cow<'s, View>) -> Result<Cow<'s, View>> {
        if view.layout.is_contiguous() {
            Ok(view)
        } else {
            self.make_contiguous(&view).map(Cow::Owned)
        }
    }

    fn make_contiguous(&self, view: &View) -> Result<View> {
        if let Some(copy) = self.compacted(view)? {
            return Ok(copy);
        }
        self.fall_back(format!(
            "{} has no Copy kernel to make a strided {} tensor contiguous",
            self.device.name(),
            view.dtype
        ))?;
        View::from_array(self.device.queue(), &self.to_array(Source::View(view))?)
    }

    /// The same elements in the same order under another shape, copied only if strides cannot say so.
    pub(crate) fn reshape(&self, view: &View, shape: &[i64]) -> Result<View> {
        match view.layout.reshaped(shape) {
            Some(layout) => Ok(view.with_layout(layout)),
            None => self.reshape(&self.make_contiguous(view)?, shape),
        }
    }

    /// A source that is on this device or on no device, as a view on `target`.
    pub(crate) fn send(&self, source: Source<'_>, target: &Target) -> Result<View> {
        let view = match source {
            Source::View(view) if !view.is_on(target.queue()) => view,
            _ => return OpContext::new(target).view(source).map(Cow::into_owned),
        };
        // Sending the span as it is saves a kernel, unless it has gaps or the target could not compact it.
        let compact = !view.layout.is_contiguous()
            && (view.layout.span().count() as i64 > view.layout.count()
                || target.copy_kernel(view.dtype, view.shape().len())?.is_none());
        let compacted = if compact { self.compacted(view)? } else { None };
        self.transfer(|| compacted.as_ref().unwrap_or(view).copy_to(target.queue()))
    }

    /// Copies to or from the device.
    #[inline]
    fn transfer<T>(&self, copy: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.profiler {
            Some(profiler) => profiler.time_transfer(self.device.queue(), copy),
            None => copy(),
        }
    }

    /// A source that is on this device, on the CPU or on no device, as an array.
    pub(crate) fn to_array(&self, source: Source<'_>) -> Result<Array> {
        let cpu = self.device.cpu();
        match source {
            Source::Array(array) => Ok(array.clone()),
            Source::View(view) if view.layout.is_contiguous() => self.transfer(|| view.to_array()),
            _ => {
                let view = self.send(source, cpu)?;
                let dense = if view.layout.is_contiguous() {
                    Some(view)
                } else {
                    OpContext::new(cpu).compacted(&view)?
                };
                dense
                    .ok_or_else(|| {
                        Error::unimplemented("the cpu device has no Copy kernel for this tensor")
                    })?
                    .to_array()
            }
        }
    }

    /// Runs `body` on the site of these inputs, with the values of the host-valued ones.
    #[inline]
    pub(crate) fn with_site<T>(
        &self,
        op: &Op,
        inputs: &[Option<Source<'_>>],
        body: impl FnOnce(&Site<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut fetched = Vec::new();
        let mut operands = SmallVec::<[_; 4]>::new();
        for (index, input) in inputs.iter().enumerate() {
            if let Some(source @ Source::View(_)) = *input
                && op.definition.role(index) == Role::Host
            {
                fetched.push((index, self.to_array(source)?));
            }
            operands.push(input.map(Source::operand));
        }
        for (index, array) in &fetched {
            operands[*index] = Some(Source::Array(array).operand());
        }
        body(&Site { op, inputs: &operands })
    }

    /// Runs an op that needs no kernel of its own.
    pub(crate) fn builtin(&self, op: &Op, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        if let Action::Container(holding) = op.definition.action {
            return Ok(smallvec![self.container(op, holding, inputs)?]);
        }
        if let Action::Splice(place) = op.definition.action {
            return self.splice(op, place, inputs, false);
        }
        self.with_site(op, inputs, |site| {
            let types = (op.definition.infer)(site)?;
            let unresolved = || Error::invalid("the inputs do not determine the output's shape");
            let (first, output) =
                inputs.first().copied().flatten().zip(types.first()).ok_or_else(unresolved)?;
            types.iter().try_for_each(|ty| shape::byte_size(ty.dtype, &ty.shape).map(drop))?;
            let one = match (op.definition.action, first) {
                (Action::Describe(describe), _) => {
                    Datum::Array(describe(site)?.ok_or_else(unresolved)?)
                }
                (Action::Reshape, Source::Array(array)) => Datum::Array(Array::from_bytes(
                    output.dtype,
                    &output.shape,
                    array.bytes().clone(),
                )?),
                (Action::Reshape, _) => {
                    let view = self.reshape(&*self.view(first)?, &output.shape)?;
                    Datum::View(View { dtype: output.dtype, ..view })
                }
                (Action::View(layouts), _) => {
                    let view = self.view(first)?;
                    let layouts = layouts(site, &view.layout, &types)?;
                    return Ok(layouts
                        .into_iter()
                        .map(|layout| Datum::View(view.with_layout(layout)))
                        .collect());
                }
                (Action::Concat, _) => {
                    let Type { dtype, shape } = output;
                    let mut joined = self.allocate(*dtype, shape.clone())?;
                    let layouts = inputs.iter().flatten().filter_map(|input| match input {
                        Source::View(view) => Some(&view.layout),
                        _ => None,
                    });
                    if let Some((copy, _)) = self.device.copy_kernel(*dtype, shape.len())?
                        && copy.callee.gives_channels_last(shape, layouts)
                    {
                        joined.layout = Layout::channels_last(shape.clone());
                    }
                    if !self.repeat(&joined, site.axis()?, inputs)? {
                        self.fill(&joined, site.axis()?, inputs)?;
                    }
                    Datum::View(joined)
                }
                _ => return Err(Error::new(Code::Internal, "the op needs a kernel")),
            };
            Ok(smallvec![one])
        })
    }

    /// Does what [`fill`](Self::fill) does in one launch, if the parts are all one view.
    fn repeat(&self, joined: &View, axis: usize, parts: &[Option<Source<'_>>]) -> Result<bool> {
        let [Some(Source::View(part)), rest @ ..] = parts else { return Ok(false) };
        let is_same =
            |it: &_| matches!(it, Some(Source::View(other)) if std::ptr::eq(*other, *part));
        let is_queued = self.device.queue().instance.has_streams();
        if !is_queued || !rest.iter().all(is_same) || part.shape().len() == shape::MAX_RANK {
            return Ok(false);
        }
        let mut sizes = Dims::from(part.shape());
        sizes.insert(axis, 1);
        let once = part.layout.reshaped(&sizes);
        sizes[axis] = parts.len() as i64;
        let Some((once, whole)) = once.zip(joined.layout.reshaped(&sizes)) else {
            return Ok(false);
        };
        self.copy(&part.with_layout(once.broadcast(&sizes)), &joined.with_layout(whole))
    }

    /// Copies `parts` end to end along an axis of a new tensor.
    pub(super) fn fill(
        &self,
        joined: &View,
        axis: usize,
        parts: &[Option<Source<'_>>],
    ) -> Result<()> {
        let mut start = 0;
        for part in parts.iter().flatten() {
            let part = self.view(*part)?;
            let length = part.shape()[axis];
            if !self
                .copy(&part, &joined.with_layout(joined.layout.sliced(axis, start, length, 1)))?
            {
                return Err(Error::unimplemented(format!(
                    "{} has no Copy kernel for {}",
                    self.device.name(),
                    part.dtype
                )));
            }
            start += length;
        }
        Ok(())
    }
}
