//! Convolution on cuDNN 9, which is optional.

mod backend;
mod plan;

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use plugbay_api::{Code, DType, Result};

use self::backend::{Attribute, Descriptors, Functions, Kind, Raw, Value, call};
use self::plan::Plan;
use super::context::{Context, Current, Stream};
use super::search::Places;

/// The plans are dropped when there are this many, which takes ever-changing shapes.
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

/// A handle serves one thread at a time.
struct State {
    handle: Raw,
    /// `None` where no engine will do.
    plans: HashMap<Problem, Option<Plan>>,
}

// SAFETY: cuDNN's handles and descriptors belong to no thread.
unsafe impl Send for State {}

impl Cudnn {
    /// The error ends a sentence that starts with the library's name.
    pub fn open(chosen: &[PathBuf], context: &Arc<Context>) -> Result<Self, String> {
        // libcudnn.so only passes calls on to this, and aborts the process if it cannot.
        Places::new(chosen).library("libcudnn_graph", &[9], |library| {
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
                call!(functions, cudnnCreate(&mut handle)).map_err(unusable)?;
                (functions.cudnnGetVersion)()
            };
            Ok(Self {
                version: format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100),
                file: library.file_of(functions.cudnnGetVersion as *const _),
                functions: Arc::new(functions),
                context: Arc::clone(context),
                state: Mutex::new(State { handle, plans: HashMap::new() }),
            })
        })
    }

    /// The bytes of workspace that the problem needs, if cuDNN has an engine for it.
    pub fn workspace(&self, _: &Current, problem: &Problem) -> Result<Option<i64>> {
        Ok(self.plan(&mut self.state.lock(), problem)?.map(|plan| plan.workspace))
    }

    fn plan<'a>(&self, state: &'a mut State, problem: &Problem) -> Result<Option<&'a Plan>> {
        if !state.plans.contains_key(problem) {
            if state.plans.len() >= MOST_PLANS {
                state.plans.clear();
            }
            // SAFETY: the plans go before the handle, and callers have made the context current.
            let plan =
                unsafe { plan::choose(Descriptors::new(&self.functions), state.handle, problem) };
            // cuDNN refuses a graph that it does not take with one of several statuses.
            let plan =
                plan.or_else(
                    |it| if it.code() == Code::ResourceExhausted { Err(it) } else { Ok(None) },
                );
            state.plans.insert(*problem, plan?);
        }
        Ok(state.plans[problem].as_ref())
    }

    /// Queues the convolution, and says whether cuDNN took it.
    ///
    /// # Safety
    /// The addresses hold what `problem` says, and the workspace has its size, until the work has
    /// finished.
    pub unsafe fn convolve(
        &self,
        _: &Current,
        stream: &Stream,
        problem: &Problem,
        at: &Addresses,
        (workspace, size): (u64, i64),
    ) -> Result<bool> {
        let mut state = self.state.lock();
        let handle = state.handle;
        let Some(plan) = self.plan(&mut state, problem)?.filter(|it| it.workspace <= size) else {
            return Ok(false);
        };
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
        // The handle belongs to the device that was current when it was made.
        let (state, current) = (self.state.get_mut(), self.context.current());
        state.plans.clear();
        if current.is_ok() {
            // SAFETY: this owns the handle.
            unsafe { (self.functions.cudnnDestroy)(state.handle) };
        }
    }
}
