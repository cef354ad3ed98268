//! Reverse-mode differentiation. A tape records eager ops, and its rules write their gradients as
//! more ops, so they run on any device, and an outer tape or a trace sees them too.

mod custom;
mod log;
mod rules;
mod sweep;
mod taped_op;

use std::sync::Arc;

use parking_lot::Mutex;

pub use self::custom::custom_gradient;
use self::log::{Log, Recipe, Slots};
use crate::eager::{GradientEdge, Interceptor, Moment, Operation, Scope, Tensors};
use crate::{Code, Error, Result, Tensor};

/// Records the ops that depend on watched tensors, and then gives their gradients.
///
/// ```
/// # let cpu = plugbay::Runtime::new()?.device("cpu")?;
/// let x = cpu.tensor_of(&[2], [3.0_f32, 4.0])?;
/// let tape = plugbay::Tape::new();
/// tape.watch(&x)?;
/// let y = tape.record(|| (&x * &x)?.sum(&[], false))?;
/// assert_eq!(tape.gradient(&y, &[&x])?[0].to_vec::<f32>()?, [6.0, 8.0]);
/// # Ok::<(), plugbay::Error>(())
/// ```
///
/// Clones share the record, and several threads may add to it at once.
#[derive(Clone)]
pub struct Tape(Arc<Recorder>);

struct Recorder {
    persistent: bool,
    state: Mutex<State>,
}

struct State {
    log: Log,
    /// `record` has been called.
    started: bool,
    /// When it last returned, unless it is running.
    ended: Option<Moment>,
    /// It is one-shot, and has given its gradients.
    spent: bool,
}

impl Default for Tape {
    fn default() -> Self {
        Self::new()
    }
}

impl Tape {
    /// A tape that gives gradients once, and frees each activation as soon as it is done with it.
    pub fn new() -> Self {
        Self::of(false)
    }

    /// A tape that gives gradients any number of times, and keeps its activations until it is dropped.
    pub fn persistent() -> Self {
        Self::of(true)
    }

    fn of(persistent: bool) -> Self {
        let state =
            Mutex::new(State { log: Log::recycled(), started: false, ended: None, spent: false });
        Self(Arc::new(Recorder { persistent, state }))
    }

    /// Makes the tape follow a floating-point tensor, and its clones, from now on.
    pub fn watch(&self, tensor: &Tensor) -> Result<()> {
        if !tensor.dtype().is_float() {
            let message =
                format!("{tensor:?} can have no gradient; cast it to a floating-point type");
            return Err(Error::invalid(message));
        }
        self.0.usable()?.log.watch(tensor);
        Ok(())
    }

    /// Runs `body`, and records the ops that it runs on this thread. For higher orders, take one
    /// tape's gradients inside another's `record`.
    pub fn record<T>(&self, body: impl FnOnce() -> T) -> T {
        {
            let mut state = self.0.state.lock();
            (state.started, state.ended) = (true, None);
        }
        let scope = Scope::current();
        if scope.contains(&self.0) {
            return body();
        }
        let result = scope.with(self.0.clone()).enter(body);
        self.0.state.lock().ended = Some(Moment::now());
        result
    }

    /// The gradient of the sum of `target`'s elements with respect to each source, which is a
    /// watched tensor or was computed from one. It has the source's dtype, shape and device, and is
    /// zero if the target does not depend on the source. A target from after the record is an error.
    pub fn gradient(&self, target: &Tensor, sources: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.gradient_with(&[(target, &target.full_like(1.0)?)], sources)
    }

    /// As [`gradient`](Self::gradient), for several targets, each with the gradient that reaches it:
    /// the product of those with the Jacobian.
    pub fn gradient_with(
        &self,
        targets: &[(&Tensor, &Tensor)],
        sources: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        sweep::gradients(&self.0, targets, sources)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        std::mem::take(&mut self.state.get_mut().log).recycle();
    }
}

impl Recorder {
    /// Keeps copies of the tensors that another library can write to. The lock is not held meanwhile.
    #[inline]
    fn secure(&self, exposed: Vec<(usize, Tensor)>) -> Result<()> {
        for (place, tensor) in exposed {
            let copy = tensor.kept()?;
            let _replaced = self.state.lock().log.secure(place, copy);
        }
        Ok(())
    }

    fn usable(&self) -> Result<parking_lot::MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.spent {
            let message =
                "this tape has given its gradients; make a new one, or make it persistent";
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        Ok(state)
    }
}

impl Interceptor for Recorder {
    fn call(&self, here: &Scope, operation: &Operation<'_>) -> Result<Tensors> {
        let (op, inputs) = (operation.op(), operation.inputs);
        let mut slots = Slots::new();
        if !self.state.lock().log.find(inputs, &mut slots) {
            return here.below().call(operation);
        }
        let rule = rules::find(op, inputs);
        if rule.is_none()
            && let Some(outputs) = operation.expand(here, &|index| slots[index].is_some())?
        {
            return Ok(outputs);
        }
        let outputs = here.below().call(operation)?;
        if outputs.iter().any(|output| output.dtype().is_float()) {
            let recipe = Recipe::Op(Arc::clone(op), rule, operation.origin.label.cloned());
            let mut state = self.state.lock();
            if !state.spent {
                let exposed = state.log.add(recipe, inputs, &slots, &outputs);
                drop(state);
                self.secure(exposed)?;
            }
        }
        Ok(outputs)
    }

    fn edge(
        &self,
        here: &Scope,
        edge: &Arc<GradientEdge>,
        inputs: &[&Tensor],
        values: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let outputs = here.below().edge(edge, inputs, values)?;
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        let (mut state, mut slots) = (self.state.lock(), Slots::new());
        if state.log.find(&inputs, &mut slots) {
            let exposed =
                state.log.add(Recipe::GradientEdge(Arc::clone(edge)), &inputs, &slots, &outputs);
            drop(state);
            self.secure(exposed)?;
        }
        Ok(outputs)
    }

    fn follows(&self, tensor: &Tensor) -> bool {
        self.state.lock().log.slot(tensor).is_some()
    }
}
