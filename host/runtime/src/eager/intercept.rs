//! The stack of tapes and traces that a thread's eager calls pass through on their way to a device.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::route_cache::Entry;
use super::thread::restoring;
use super::{Device, Tensor, Tensors};
use crate::ops::{Node, Op, Program, Role};
use crate::{Array, Result};

/// One eager op. Unless it is being traced, its inputs are on its device, bar the host-valued ones.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub device: &'a Device,
    pub inputs: &'a [Option<&'a Tensor>],
    pub origin: Origin<'a>,
    /// From the device's cache, for inputs of these dtypes and ranks.
    pub(super) entry: &'a Entry,
}

/// The node of a function that an op stands for, if any.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin<'a> {
    pub label: Option<&'a Arc<str>>,
    /// The node, in the program that a plan would have.
    pub planned: Option<(&'a Program, &'a Node)>,
}

impl<'a> Operation<'a> {
    #[inline]
    pub(crate) fn op(&self) -> &'a Arc<Op> {
        &self.entry.op
    }
}

/// From what an edge kept, and a gradient for each output, to those of its inputs.
type Backward = dyn Fn(&[Tensor], &[Tensor]) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// Says how values that no op made follow from other tensors: by a copy, say, or by a user's rule.
pub(crate) struct GradientEdge {
    /// `backward` gets the inputs and then the outputs. Otherwise it gets no tensors.
    pub keeps: bool,
    pub backward: Box<Backward>,
}

/// Sees a thread's ops. `here` has this interceptor on top; it passes work on to `here.below()`.
pub(crate) trait Interceptor {
    fn call(&self, here: &Scope, operation: &Operation<'_>) -> Result<Tensors>;

    /// Gives new tensors that have these `values`, and that depend on `inputs` alone.
    fn edge(
        &self,
        here: &Scope,
        edge: &Arc<GradientEdge>,
        inputs: &[&Tensor],
        values: Vec<Tensor>,
    ) -> Result<Vec<Tensor>>;

    /// Whether it must see each op of a function that reads this tensor.
    fn follows(&self, tensor: &Tensor) -> bool;

    /// It records ops, and none reaches a device.
    fn traces(&self) -> bool {
        false
    }

    fn constant(&self, here: &Scope, device: &Device, array: &Array) -> Result<Tensor> {
        here.below().constant(device, array)
    }

    fn name(&self, here: &Scope, tensor: &Tensor, name: &str) {
        here.below().name(tensor, name);
    }
}

/// Interceptors, innermost first.
#[derive(Clone, Default)]
pub(crate) struct Scope(Option<Rc<Frame>>);

struct Frame {
    interceptor: Arc<dyn Interceptor>,
    below: Scope,
    traces: bool,
}

thread_local! {
    /// Whether `CURRENT` has any, which is quicker to ask.
    static INTERCEPTED: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Scope> = const { RefCell::new(Scope(None)) };
}

impl Scope {
    #[inline]
    pub(super) fn is_intercepted() -> bool {
        INTERCEPTED.get()
    }

    #[inline]
    pub(crate) fn current() -> Self {
        if Self::is_intercepted() { CURRENT.with_borrow(Self::clone) } else { Self(None) }
    }

    /// These interceptors, under one more.
    pub(crate) fn with(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        let traces = self.traces() || interceptor.traces();
        Self(Some(Rc::new(Frame { interceptor, below: self.clone(), traces })))
    }

    fn frames(&self) -> impl Iterator<Item = &Frame> {
        std::iter::successors(self.0.as_deref(), |frame| frame.below.0.as_deref())
    }

    pub(crate) fn contains(&self, interceptor: &Arc<impl Interceptor>) -> bool {
        (self.frames()).any(|frame| {
            std::ptr::addr_eq(Arc::as_ptr(&frame.interceptor), Arc::as_ptr(interceptor))
        })
    }

    /// Makes this the thread's scope while `body` runs.
    pub(crate) fn enter<T>(&self, body: impl FnOnce() -> T) -> T {
        if self.0.is_none() && !Self::is_intercepted() {
            return body();
        }
        let set = |scope: Self| {
            INTERCEPTED.set(scope.0.is_some());
            CURRENT.replace(scope)
        };
        let before = set(self.clone());
        restoring(|| drop(set(before)), body)
    }

    #[inline]
    pub(crate) fn below(&self) -> &Self {
        self.0.as_ref().map_or(self, |frame| &frame.below)
    }

    #[inline]
    pub(crate) fn traces(&self) -> bool {
        self.0.as_ref().is_some_and(|frame| frame.traces)
    }

    pub(crate) fn follows(&self, tensor: &Tensor) -> bool {
        self.frames().any(|frame| frame.interceptor.follows(tensor))
    }

    /// Brings the inputs to the op's device, as the placement policy allows, and runs it.
    #[inline]
    pub(super) fn place(&self, operation: &Operation<'_>) -> Result<Tensors> {
        let here = operation.inputs.iter().flatten().all(|input| input.is_on(operation.device));
        if here || self.traces() { self.call(operation) } else { self.bring(operation) }
    }

    #[inline(never)]
    fn bring(&self, operation: &Operation<'_>) -> Result<Tensors> {
        let (op, device) = (operation.op(), operation.device);
        let mut copies = SmallVec::<[_; 2]>::new();
        for (index, input) in operation.inputs.iter().enumerate() {
            let Some(input) = input.filter(|input| !input.is_on(device)) else { continue };
            if op.definition.role(index) != Role::Host {
                device.settings().placement().allow(op, index, input, device)?;
                copies.push((index, self.copy(input, device).map_err(|error| error.context(op))?));
            } else if input.view().is_none() {
                copies.push((index, input.moved(device.cpu()).map_err(|error| error.context(op))?));
            }
        }
        let mut inputs = SmallVec::<[_; 4]>::from_slice(operation.inputs);
        copies.iter().for_each(|(index, copy)| inputs[*index] = Some(copy));
        self.call(&Operation { inputs: &inputs, ..*operation })
    }

    #[inline]
    pub(crate) fn call(&self, operation: &Operation<'_>) -> Result<Tensors> {
        match &self.0 {
            Some(frame) => frame.interceptor.call(self, operation),
            None => operation.execute(),
        }
    }

    pub(crate) fn edge(
        &self,
        edge: &Arc<GradientEdge>,
        inputs: &[&Tensor],
        values: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        match &self.0 {
            Some(frame) => frame.interceptor.edge(self, edge, inputs, values),
            None => Ok(values.into_iter().map(Tensor::renewed).collect()),
        }
    }

    /// A tensor that a trace writes into its graph, and does not count among the weights.
    pub(crate) fn constant(&self, device: &Device, array: &Array) -> Result<Tensor> {
        match &self.0 {
            Some(frame) => frame.interceptor.constant(self, device, array),
            None => device.upload(array),
        }
    }

    pub(crate) fn name(&self, tensor: &Tensor, name: &str) {
        self.0.iter().for_each(|frame| frame.interceptor.name(self, tensor, name));
    }

    pub(crate) fn copy(&self, tensor: &Tensor, device: &Device) -> Result<Tensor> {
        if self.traces() || tensor.device().is(device) {
            return Ok(tensor.clone());
        }
        let moved = tensor.moved(device)?;
        if !self.follows(tensor) {
            return Ok(moved.renewed());
        }
        let home = tensor.device().clone();
        let backward = move |_: &[Tensor], gradients: &[Tensor]| {
            Ok(vec![Some(gathered(&gradients[0], &home)?)])
        };
        let edge = Arc::new(GradientEdge { keeps: false, backward: Box::new(backward) });
        Ok(self.edge(&edge, &[tensor], vec![moved])?.swap_remove(0))
    }
}

/// The gradient of a copy, back where it came from. Where that was to many members, their sum.
fn gathered(gradient: &Tensor, home: &Device) -> Result<Tensor> {
    // A tensor leaves a wrapper of one member as its part, so nothing was broadcast to that member.
    let mut inner = home;
    while !inner.is(gradient.device())
        && let [only] = inner.members()
    {
        inner = only;
    }
    if gradient.parts().is_none() || inner.is(gradient.device()) {
        return gradient.to(home);
    }
    let parts = gradient.unpack()?;
    parts[1..].iter().try_fold(gathered(&parts[0], home)?, |sum, part| {
        home.call("Add", &[&sum, &gathered(part, home)?], &[])
    })
}
