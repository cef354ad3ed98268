//! A kernel bound to one node on one device: asking it, preparing it, and running it.

use std::borrow::Cow;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::{
    PLUGBAY_KERNEL_DEFINES_OUTPUTS, PLUGBAY_KERNEL_FAULTS, PLUGBAY_KERNEL_RECORDABLE,
    PLUGBAY_KERNEL_STRIDED, PlugbayCall, PlugbayError,
};
use smallvec::SmallVec;
use tracing::span::EnteredSpan;

use super::arrange::arrange;
use super::datum::Data;
use super::launch::{Argument, Arguments, Callee, MOST_DENSE_INPUTS, Made, Request, fits};
use super::{Datum, OpContext, Source, Target};
use crate::device::{Fault, Faults, Instance, Queue, Storage};
use crate::ops::{Action, Arrange, Op, Site, Type, Types};
use crate::plugin::{Generation, Kernel};
use crate::tensor::shape::{self, Dims};
use crate::tensor::{Layout, View};
use crate::{Array, Code, DType, Error, Result};

pub(crate) struct Binding {
    pub(super) callee: Callee,
    /// Names the node and the device, for traces and late errors.
    pub label: Arc<str>,
    /// What `create` made, if the kernel has one.
    state: Option<Arc<NodeState>>,
    pub(super) retained: Vec<View>,
    /// The outputs' types, as far as they were known when the node was routed.
    planned: Types,
    /// The constant inputs that `create` consumed.
    pub consumed: u64,
}

struct NodeState {
    handle: *mut c_void,
    kernel: Arc<Kernel>,
    instance: Arc<Instance>,
    born: Generation,
    /// Weights that the plugin goes on reading.
    _lent: Vec<Array>,
}

// SAFETY: the ABI lets concurrent calls share a node's state, and any thread destroy it.
unsafe impl Send for NodeState {}
// SAFETY: as above.
unsafe impl Sync for NodeState {}

impl NodeState {
    fn new(handle: *mut c_void, callee: &Callee, lent: Vec<Array>) -> Arc<Self> {
        let (kernel, instance) = (Arc::clone(&callee.kernel), Arc::clone(&callee.queue.instance));
        Arc::new(Self { handle, kernel, instance, born: Generation::current(), _lent: lent })
    }
}

impl Drop for NodeState {
    fn drop(&mut self) {
        let ours = self.instance.is_ours() && self.kernel.plugin.may_use(self.born);
        let Some(destroy) = self.kernel.table.destroy.filter(|_| ours) else { return };
        let _inside = self.kernel.label.enter_kernel();
        // SAFETY: the binding has seen to it that the work that used the state has finished.
        let destroy = || unsafe { destroy(self.handle) };
        if self.kernel.native_interface.is_empty() {
            destroy();
        } else {
            // If the device cannot be entered, the state cannot be destroyed safely.
            let _ = self.instance.entered(destroy);
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(state) = self.state.take() {
            self.callee.queue.hold(state);
        }
    }
}

/// Makes a callback that sees a node before it runs. Of `inputs`, only constants have data.
///
/// # Safety
/// As for [`Callee::call`].
unsafe fn preview(
    callee: &Callee,
    context: &OpContext<'_>,
    (site, inputs, outputs): (&Site<'_>, &[Option<Source<'_>>], &[Type]),
    works: bool,
    callback: impl FnOnce(*const PlugbayCall) -> *mut PlugbayError,
) -> Result<(Made, u64)> {
    let mut arguments = Arguments::new();
    let arranged = arrange(callee, context, site, inputs, &outputs[0].shape, &mut arguments)?;
    let lent = arguments
        .iter()
        .take(64)
        .rev()
        .fold(0, |mask, argument| mask << 1 | u64::from(matches!(argument, Argument::Data(_))));
    let mut made = Made::new();
    let request = Request {
        inputs: &arguments,
        outputs: &described(outputs, arranged),
        works,
        ..Request::on(&callee.queue)
    };
    // SAFETY: the caller's promise.
    unsafe { callee.call(&request, &mut made, callback)? };
    Ok((made, lent))
}

fn described(outputs: &[Type], mut first_shape: Option<Dims>) -> Arguments<'static> {
    let describe = |ty: &Type| Type {
        dtype: ty.dtype,
        shape: first_shape.take().unwrap_or_else(|| ty.shape.clone()),
    };
    outputs.iter().map(describe).map(Argument::Described).collect()
}

/// Asks a kernel whether it takes a node. It declines with `Unimplemented`.
pub(crate) fn ask(
    callee: &Callee,
    context: &OpContext<'_>,
    site: &Site<'_>,
    outputs: &[Type],
) -> Result<()> {
    let table = &callee.kernel.table;
    let Some(supports) = table.supports else { return Ok(()) };
    let types: Vec<_> = site
        .inputs
        .iter()
        .map(|input| input.map(|input| Type { dtype: input.dtype, shape: input.shape.into() }))
        .collect();
    let inputs: Vec<_> = types.iter().map(|ty| ty.as_ref().map(Source::Described)).collect();
    // SAFETY: the arguments are descriptions, as `supports` expects.
    unsafe {
        preview(callee, context, (site, &inputs, outputs), false, |call| {
            supports(table.state, call)
        })
        .map(drop)
    }
}

impl Binding {
    /// Prepares a node that the kernel has accepted. Of `inputs`, only constants have data, and
    /// they were put on the device through this stream.
    pub(crate) fn new(
        callee: Callee,
        context: &OpContext<'_>,
        label: &str,
        inputs: &[Option<Source<'_>>],
        outputs: &[Type],
    ) -> Result<Self> {
        let label = format!("{label} on {}", context.device.name()).into();
        let mut binding = Self {
            callee,
            label,
            state: None,
            retained: Vec::new(),
            planned: outputs.into(),
            consumed: 0,
        };
        let Callee { kernel, op, queue, .. } = &binding.callee;
        let Some(create) = kernel.table.create else { return Ok(binding) };
        let (mut handle, mut consumed) = (ptr::null_mut(), 0);
        // SAFETY: the arguments are descriptions and constants, as `create` expects.
        let (made, lent) = context.with_site(op, inputs, |site| unsafe {
            let callback = |call| create(kernel.table.state, call, &mut handle, &mut consumed);
            preview(&binding.callee, context, (site, inputs, outputs), true, callback)
        })?;
        binding.state = Some(NodeState::new(handle, &binding.callee, Vec::new()));
        binding.retained = made.into_iter().map(|made| made.1).collect();
        binding.consumed = consumed & lent;
        queue.synchronize()?;
        Ok(binding)
    }

    /// Takes over a state that no `create` made. `lent` lasts until that is destroyed.
    ///
    /// # Safety
    /// The callee's `compute` and `destroy` take `handle`, which nothing else owns.
    pub(super) unsafe fn adopt(
        callee: Callee,
        label: &str,
        handle: *mut c_void,
        lent: Vec<Array>,
    ) -> Self {
        let (state, (retained, planned, consumed)) =
            (Some(NodeState::new(handle, &callee, lent)), Default::default());
        Self { callee, label: label.into(), state, retained, planned, consumed }
    }

    /// What its kernel's `compute` is given.
    #[inline(always)]
    pub(super) fn state(&self) -> *mut c_void {
        self.state.as_ref().map_or(self.callee.kernel.table.state, |state| state.handle)
    }

    /// Whether `callee` is the same kernel for the same op. A plugin's own op never is, since its
    /// nodes may each keep a state of their own.
    pub(crate) fn calls(&self, callee: &Callee) -> bool {
        let Callee { kernel, op, queue, .. } = &self.callee;
        Arc::ptr_eq(kernel, &callee.kernel)
            && Arc::ptr_eq(queue, &callee.queue)
            && op.definition.custom.is_none()
            && (&op.attributes, op.outputs) == (&callee.op.attributes, callee.op.outputs)
    }

    /// A binding for another node, of which `create` would make the same.
    pub(crate) fn shared(&self, callee: Callee, context: &OpContext<'_>, label: &str) -> Self {
        Self {
            callee,
            label: format!("{label} on {}", context.device.name()).into(),
            state: self.state.clone(),
            retained: self.retained.clone(),
            planned: self.planned.clone(),
            consumed: self.consumed,
        }
    }

    /// Runs the node. `dying` has a bit for each input that nothing reads afterwards.
    #[inline]
    pub(crate) fn run(
        self: &Arc<Self>,
        context: &OpContext<'_>,
        inputs: &[Option<Source<'_>>],
        dying: u64,
    ) -> Result<Data> {
        let (Callee { kernel, op, .. }, queue) = (&self.callee, context.device.queue());
        // Counted before arranging, which adds references of its own.
        let mut spare = dying & kernel.table.in_place_inputs;
        for (index, input) in inputs.iter().enumerate().take(if spare == 0 { 0 } else { 64 }) {
            if !matches!(input, Some(Source::View(view)) if view.storage.is_reusable(queue)) {
                spare &= !(1 << index);
            }
        }
        context.with_site(op, inputs, |site| {
            let types = (op.definition.infer)(site)?;
            let first = types
                .first()
                .ok_or_else(|| Error::invalid("the inputs do not determine the output's shape"))?;
            // Later nodes were bound for the planned types, whatever a plugin's rule says now.
            if let Some(custom) = &op.definition.custom
                && let Some((now, before)) = types
                    .iter()
                    .zip(&self.planned)
                    .find(|(now, before)| !fits(now.dtype, &now.shape, before))
            {
                let message =
                    format!("its shape function gave {before} while planning, and now gives {now}");
                return Err(custom.plugin.blame(Error::new(Code::Internal, message)));
            }
            if types.iter().all(|ty| ty.shape.contains(&0) && shape::is_known(&ty.shape)) {
                return types
                    .into_iter()
                    .map(|ty| context.allocate(ty.dtype, ty.shape).map(Datum::View))
                    .collect();
            }
            let mut arguments = Arguments::new();
            let arranged =
                arrange(&self.callee, context, site, inputs, &first.shape, &mut arguments)?;
            if self.defines_outputs() {
                return self.run_defining(context, &arguments, &types, arranged);
            }
            let layouts = arguments.iter().filter_map(|argument| match argument {
                Argument::Data(view) => Some(&view.layout),
                _ => None,
            });
            let permuted = (self.callee.gives_channels_last(&first.shape, layouts))
                .then(|| shape::byte_size(first.dtype, &first.shape))
                .transpose()?
                .map(|_| Layout::channels_last(first.shape.clone()));
            let donor =
                arguments.iter().enumerate().take(if spare == 0 { 0 } else { 64 }).find_map(
                    |(index, argument)| {
                        let Argument::Data(view) = argument else { return None };
                        let same = view.dtype == first.dtype
                            && view.shape() == &arranged.as_ref().unwrap_or(&first.shape)[..];
                        let lies_alike = match &permuted {
                            Some(layout) => view.layout.is_like(layout),
                            None => view.layout.is_contiguous(),
                        };
                        (spare >> index & 1 == 1 && same && lies_alike).then_some((index, view))
                    },
                );
            let mut results = Data::new();
            for (index, ty) in types.into_iter().enumerate() {
                results.push(Datum::View(match (donor.filter(|_| index == 0), &permuted) {
                    (Some((_, view)), Some(_)) => View::clone(view),
                    (Some((_, view)), None) => context.reshape(view, &ty.shape)?,
                    (None, Some(layout)) => {
                        View { layout: layout.clone(), ..context.allocate(ty.dtype, ty.shape)? }
                    }
                    (None, None) => context.allocate(ty.dtype, ty.shape)?,
                }));
            }
            let mut outputs = Arguments::new();
            for (index, result) in results.iter().enumerate() {
                let view = context.view(result.source())?;
                outputs.push(Argument::Data(match arranged.as_ref().filter(|_| index == 0) {
                    Some(shape) if permuted.is_none() => Cow::Owned(context.reshape(&view, shape)?),
                    _ => view,
                }));
            }
            self.compute(
                context,
                &arguments,
                &outputs,
                donor.map_or(0, |(index, _)| 1 << index),
                false,
            )?;
            drop(outputs);
            Ok(results)
        })
    }

    /// Whether the shapes of its outputs may depend on the data.
    pub(crate) fn defines_outputs(&self) -> bool {
        self.callee.kernel.table.flags & PLUGBAY_KERNEL_DEFINES_OUTPUTS != 0
    }

    pub(crate) fn wants_fault_word(&self) -> bool {
        self.callee.kernel.table.flags & PLUGBAY_KERNEL_FAULTS != 0
    }

    pub(crate) fn is_recordable(&self) -> bool {
        self.callee.kernel.table.flags & PLUGBAY_KERNEL_RECORDABLE != 0 && !self.callee.waits
    }

    pub(crate) fn op(&self) -> &Op {
        &self.callee.op
    }

    /// Its op's name; or, for a compiled part, the part's.
    pub(crate) fn name(&self) -> String {
        let part = self.callee.op.definition.part.as_ref().and(self.label.rsplit_once(" on "));
        part.map_or_else(|| self.callee.op.to_string(), |(name, _)| name.into())
    }

    pub(crate) fn is_for(&self, device: &Target) -> bool {
        Arc::ptr_eq(&self.callee.queue.instance, &device.queue().instance)
    }

    /// Whether it must be held for work on `queue`, which dropping it would not wait for.
    pub(crate) fn is_foreign_to(&self, queue: &Arc<Queue>) -> bool {
        !Arc::ptr_eq(&self.callee.queue, queue)
    }

    /// Whether this is an elementwise kernel that needs nothing of the host but its output.
    pub(crate) fn is_elementwise(&self) -> bool {
        let Callee { kernel, op, queue, .. } = &self.callee;
        matches!(op.definition.action, Action::Kernel(Arrange::Broadcast, _))
            && kernel.table.flags & (PLUGBAY_KERNEL_FAULTS | PLUGBAY_KERNEL_DEFINES_OUTPUTS) == 0
            && self.state.is_none()
            && !queue.instance.has_streams()
    }

    /// What [`run`](Self::run) comes to for an [elementwise](Self::is_elementwise) kernel, if the
    /// inputs are here, contiguous, not empty and of one shape, or are scalars for a kernel that
    /// follows strides. They have the dtypes that the node was routed for. That leaves nothing to
    /// infer or arrange, which is most of the cost of a small eager op.
    ///
    /// `make` builds the output where it will stay, in a layout like the one that it is given.
    #[inline(always)]
    pub(crate) fn run_dense<'a, T>(
        &self,
        mut inputs: impl Iterator<Item = Option<&'a View>>,
        allocate: impl FnOnce(&Arc<Queue>, usize) -> Result<Arc<Storage>>,
        make: impl FnOnce(DType, &Layout, Arc<Storage>) -> T,
        view: impl FnOnce(&T) -> Option<&View>,
    ) -> Option<Result<T>> {
        let (callee, table) = (&self.callee, &self.callee.kernel.table);
        let suits = |view: &&View| view.is_on(&callee.queue) && view.layout.is_contiguous();
        let mut first = inputs.next()?.filter(suits)?;
        let (mut views, mut count) = ([first; MOST_DENSE_INPUTS], 1);
        for input in inputs {
            let view = input.filter(suits)?;
            if !view.shape().iter().eq(first.shape()) {
                let has_scalar = view.shape().is_empty() || first.shape().is_empty();
                if !has_scalar || table.flags & PLUGBAY_KERNEL_STRIDED == 0 {
                    return None;
                }
                first = if first.shape().is_empty() { view } else { first };
            }
            *views.get_mut(count)? = view;
            count += 1;
        }
        let elements = NonZeroUsize::new(first.layout.count() as usize)?.get();
        if tracing::span_enabled!(target: "plugbay::op", tracing::Level::TRACE) {
            return None;
        }
        let dtype = self.planned[0].dtype;
        // The input's elements are all in memory, so eight bytes for each cannot overflow.
        let output = match allocate(&callee.queue, elements * dtype.size()) {
            Ok(storage) => make(dtype, &first.layout, storage),
            Err(error) => return Some(Err(error)),
        };
        // SAFETY: the arguments suit `compute`, and on a synchronous device they are ready.
        let done =
            unsafe { callee.call_dense(&views[..count], view(&output)?, self.entry_point()) };
        Some(done.map(|()| output))
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Option<EnteredSpan> {
        let node = &*self.label;
        let wanted = tracing::span_enabled!(target: "plugbay::op", tracing::Level::TRACE);
        wanted.then(|| {
            tracing::trace_span!(target: "plugbay::op", "op", name = self.name(), node).entered()
        })
    }

    fn run_defining(
        self: &Arc<Self>,
        context: &OpContext<'_>,
        inputs: &[Argument<'_>],
        types: &[Type],
        arranged: Option<Dims>,
    ) -> Result<Data> {
        let reshape = arranged.is_some() && shape::is_known(&types[0].shape);
        let made = self.compute(context, inputs, &described(types, arranged), 0, true)?;
        // A shape that came from bad data would reach results that read none of the elements. The
        // kernel has waited for its inputs already, to know that shape.
        if types.iter().any(|ty| !shape::is_known(&ty.shape)) {
            made.iter().try_for_each(|made| made.1.storage.check_faults())?;
        }
        let output = |index| {
            let view = &made.iter().find(|made| made.0 == Some(index))?.1;
            Some(Datum::View(match reshape && index == 0 {
                true => view.with_layout(view.layout.reshaped(&types[0].shape)?),
                false => view.clone(),
            }))
        };
        (0..types.len()).map(output).collect::<Option<_>>().ok_or_else(|| {
            self.callee
                .kernel
                .plugin
                .blame(Error::new(Code::Internal, "the kernel did not define every output"))
        })
    }

    /// Runs a `Copy` kernel between views that are not empty and do not overlap.
    pub(crate) fn copy(
        self: &Arc<Self>,
        context: &OpContext<'_>,
        source: &View,
        target: &View,
    ) -> Result<()> {
        let [source, target] = [source, target].map(|view| [Argument::Data(Cow::Borrowed(view))]);
        self.compute(context, &source, &target, 0, false).map(drop)
    }

    /// The kernel's `compute`, with the state that it takes.
    #[inline(always)]
    pub(super) fn entry_point(&self) -> impl FnOnce(*const PlugbayCall) -> *mut PlugbayError {
        let (table, state) = (&self.callee.kernel.table, self.state());
        let compute = table.compute.expect("registration checked this slot");
        // SAFETY: it is passed only to `Callee`'s calls, whose callers vouch for the arguments.
        move |call| unsafe { compute(state, call) }
    }

    #[inline]
    fn compute(
        self: &Arc<Self>,
        context: &OpContext<'_>,
        inputs: &[Argument<'_>],
        outputs: &[Argument<'_>],
        in_place: u64,
        defines: bool,
    ) -> Result<Made> {
        if let Some(state) = &self.state {
            self.callee.kernel.plugin.check_use(state.born)?;
        }
        let (queue, mut made) = (context.device.queue(), Made::new());
        if let Some(dry_run) = context.dry_run {
            return dry_run.launch(self, inputs, outputs, in_place).map(|()| made);
        }
        let retained = &self.retained;
        let mut request =
            Request { inputs, outputs, retained, in_place, defines, ..Request::on(queue) };
        let mut call = |request: &Request<'_>| {
            // SAFETY: the arguments suit `compute`. On a synchronous device they are ready. On another
            // they are made so below, and are kept until the work has finished: by this stream's order
            // if they are its own, and by a hold if not.
            let call = || unsafe { self.callee.call(request, &mut made, self.entry_point()) };
            context.observe(self, call)
        };
        if !self.wants_fault_word() && !queue.instance.has_streams() {
            return call(&request).map(|()| made);
        }

        fn views<'a>(arguments: &'a [Argument<'_>]) -> impl Iterator<Item = &'a View> {
            arguments.iter().filter_map(|argument| {
                if let Argument::Data(view) = argument { Some(&**view) } else { None }
            })
        }
        let word = self.wants_fault_word().then(|| Fault::words(queue)).transpose()?;
        let word = word.map(|storage| View {
            dtype: DType::U32,
            layout: Layout::dense(Dims::new()),
            storage,
        });
        request.fault = word.as_ref();
        let mut faults = Faults::default();
        views(inputs).try_for_each(|view| view.storage.prepare_read(queue, &mut faults))?;
        let outcome = call(&request);
        let borrowed: SmallVec<[_; 2]> = views(inputs)
            .filter(|view| !Arc::ptr_eq(&view.storage.queue, queue))
            .map(|view| Arc::clone(&view.storage))
            .collect();
        let has_memory = self.state.is_some() || !retained.is_empty();
        let binding = (has_memory && self.is_foreign_to(queue)).then(|| Arc::clone(self));
        if !borrowed.is_empty() || binding.is_some() {
            queue.hold((borrowed, binding));
        }
        outcome?;
        match word {
            Some(word) if queue.instance.has_streams() => {
                let watched = Fault::watch(word.storage, [&self.label].into_iter())?;
                watched.into_iter().for_each(|fault| faults.add(fault));
            }
            Some(word) => Fault::find(&word.storage, 1)?.map_or(Ok(()), |(_, error)| Err(error))?,
            None => {}
        }
        views(outputs)
            .chain(made.iter().map(|made| &made.1))
            .for_each(|view| view.storage.note_write(&faults));
        Ok(made)
    }
}
