//! Convolution on cuDNN 9, which is optional.

mod backend;
mod plan;

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use plugbay_api::{Code, DType, Result};

use self::backend::{Attribute, Descriptors, Functions, Kind, Raw, Value, call};
use self::plan::Plan;
use super::context::{Context, Current, Stream};
use super::search::Places;

/// With this many plans, which takes ever-changing shapes, those that no graph uses are dropped.
const MOST_PLANS: usize = 1024;

/// `relu(conv(x, w) + residual + bias)` on tensors with no gaps, all but the addresses. Shapes have
/// three spatial axes, of which the first is unused if `rank` is 4. They imply the groups.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Problem {
    pub dtype: DType,
    pub rank: usize,
    pub x: [i64; 5],
    pub w: [i64; 5],
    pub y: [i64; 5],
    pub stride: [i64; 3],
    pub dilation: [i64; 3],
    pub before: [i64; 3],
    pub after: [i64; 3],
    pub is_channels_last: bool,
    pub allows_tf32: bool,
    /// No precompiled engine has a residual or ReLU without one.
    pub has_bias: bool,
    pub has_residual: bool,
    pub has_relu: bool,
}

/// Device addresses, aligned to 16 bytes. Those that the problem lacks are 0.
pub struct Addresses {
    pub x: u64,
    pub w: u64,
    pub bias: u64,
    pub residual: u64,
    pub y: u64,
}

pub struct Cudnn {
    functions: Arc<Functions>,
    context: Arc<Context>,
    pub version: String,
    pub file: PathBuf,
    state: Mutex<State>,
}

/// A handle serves one thread at a time. It also has streams and memory of its own, which a capture
/// takes in, so each stream has its own handle, and leaves it to the graph that it becomes.
struct State {
    /// With the [`Stream::life`] that each serves. The first also makes the plans.
    handles: Vec<(Raw, Weak<()>)>,
    /// `None` where no engine will do.
    plans: HashMap<Problem, Option<Plan>>,
}

// SAFETY: cuDNN's handles and descriptors belong to no thread.
unsafe impl Send for State {}

impl Cudnn {
    /// The error ends a sentence that starts with the library's name.
    pub fn open(chosen: &[PathBuf], context: &Arc<Context>) -> Result<Self, String> {
        // libcudnn.so only passes calls on to this, and aborts the process if it cannot.
        let places = Places::new(chosen);
        places.library("libcudnn_graph", &[9], |library| {
            let unusable =
                |error: plugbay_api::Error| format!("cannot be used ({})", error.message());
            let functions = Functions::new(&library).map_err(unusable)?;
            let (_current, mut handle) = (context.current().map_err(unusable)?, ptr::null_mut());
            // SAFETY: these need no handle, the result has a place, and the context is current.
            let number = unsafe {
                let major = (functions.cudnnGetCudartVersion)() / 1000;
                if major > context.driver.version as usize / 1000 {
                    return Err(format!("is for CUDA {major}, which the driver does not run"));
                }
                // Its engines load this by name, and abort the process if they cannot.
                (places.library("libcublasLt", &[major as i32], Ok))
                    .map_err(|why| format!("needs libcublasLt.so.{major}, which {why}"))?;
                call!(functions, cudnnCreate(&mut handle)).map_err(unusable)?;
                (functions.cudnnGetVersion)()
            };
            Ok(Self {
                version: format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100),
                file: library.file_of(functions.cudnnGetVersion as *const _),
                functions: Arc::new(functions),
                context: Arc::clone(context),
                state: Mutex::new(State {
                    handles: vec![(handle, Weak::new())],
                    plans: HashMap::new(),
                }),
            })
        })
    }

    /// The bytes of workspace that the problem needs, if cuDNN has an engine for it.
    pub fn workspace(&self, _: &Current, problem: &Problem) -> Result<Option<i64>> {
        Ok(self.plan(&mut self.state.lock(), problem)?.map(|plan| plan.workspace))
    }

    /// Makes sure that the next capture finds a handle, since it could not make one.
    pub fn reserve_handle(&self, current: &Current) -> Result<()> {
        self.free_handle(current, &mut self.state.lock()).map(drop)
    }

    fn free_handle(&self, _: &Current, state: &mut State) -> Result<usize> {
        if let Some(index) = state.handles.iter().position(|(_, life)| life.strong_count() == 0) {
            return Ok(index);
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the result has a place, and the context is current.
        unsafe { call!(self.functions, cudnnCreate(&mut handle))? };
        state.handles.push((handle, Weak::new()));
        Ok(state.handles.len() - 1)
    }

    fn plan<'a>(&self, state: &'a mut State, problem: &Problem) -> Result<Option<&'a mut Plan>> {
        if !state.plans.contains_key(problem) {
            if state.plans.len() >= MOST_PLANS {
                let is_used = |plan: &Plan| plan.graphs.iter().any(|it| it.strong_count() > 0);
                state.plans.retain(|_, plan| plan.as_ref().is_some_and(is_used));
            }
            let handle = state.handles[0].0;
            // SAFETY: the plans go before the handles, and callers have made the context current.
            let plan = unsafe { plan::choose(Descriptors::new(&self.functions), handle, problem) };
            // cuDNN refuses a graph that it does not take with one of several statuses.
            let plan =
                plan.or_else(
                    |it| if it.code() == Code::ResourceExhausted { Err(it) } else { Ok(None) },
                );
            state.plans.insert(*problem, plan?);
        }
        Ok(state.plans.get_mut(problem).and_then(Option::as_mut))
    }

    /// Queues the convolution, and says whether cuDNN took it.
    ///
    /// # Safety
    /// The addresses hold what `problem` says, and the workspace has its size, until the work has
    /// finished.
    pub unsafe fn convolve(
        &self,
        current: &Current,
        stream: &Stream,
        problem: &Problem,
        at: &Addresses,
        (workspace, size): (u64, i64),
    ) -> Result<bool> {
        let (mut state, life) = (self.state.lock(), Arc::downgrade(&stream.life));
        let own = state.handles.iter().position(|(_, it)| it.ptr_eq(&life));
        let index = own.map_or_else(|| self.free_handle(current, &mut state), Ok)?;
        state.handles[index].1 = life.clone();
        let handle = state.handles[index].0;
        let Some(plan) = self.plan(&mut state, problem)?.filter(|it| it.workspace <= size) else {
            return Ok(false);
        };
        if stream.is_capturing {
            plan.graphs.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&life));
            plan.graphs.push(life);
        }
        let ids = [plan::X, plan::W, plan::Y, plan::BIAS, plan::RESIDUAL];
        let addresses = [at.x, at.w, at.y, at.bias, at.residual];
        let count = 3 + usize::from(problem.has_bias) + usize::from(problem.has_residual);
        let mut all = Descriptors::new(&self.functions);
        let values = [
            (Attribute::PackIds, Value::Ints(&ids[..count])),
            (Attribute::PackAddresses, Value::Addresses(&addresses[..count])),
            (Attribute::PackWorkspace, Value::Addresses(&[workspace])),
        ];
        // SAFETY: the caller's promise, and the lock keeps the handle on this stream.
        let outcome = unsafe {
            let pack = all.add(Kind::VariantPack, &values)?;
            call!(self.functions, cudnnSetStream(handle, stream.handle.cast()))?;
            let outcome = call!(self.functions, cudnnBackendExecute(handle, plan.raw, pack));
            // The stream may be destroyed before the next call.
            call!(self.functions, cudnnSetStream(handle, ptr::null_mut())).and(outcome)
        };
        match outcome {
            Err(error) if error.code() == Code::Unimplemented => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        // A handle belongs to the device that was current when it was made.
        let (state, current) = (self.state.get_mut(), self.context.current());
        state.plans.clear();
        for &(handle, _) in state.handles.iter().filter(|_| current.is_ok()) {
            // SAFETY: this owns the handle.
            unsafe { (self.functions.cudnnDestroy)(handle) };
        }
    }
}
