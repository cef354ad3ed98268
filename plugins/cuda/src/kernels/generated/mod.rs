//! `plugbay.FusedElementwise`, as a kernel that is generated for its steps.
//!
//! So that no run waits long for NVRTC, a model's new kernels take turns: each run compiles a few,
//! and the other nodes meanwhile launch their steps one by one, which gives the same bits.

mod program;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use plugbay_api::Result;
use plugbay_api::kernel::{Call, Setup};
use smallvec::SmallVec;

use self::program::Program;
use super::job::Job;
use super::map::Operands;
use super::view::View;
use super::{Kernels, Spec};
use crate::device::Gpu;
use crate::modules::catalog::COMPARABLE;
use crate::modules::parameters::OPERANDS;
use crate::nvidia::context::Function;

const COMPILED_IN_A_RUN: u32 = 8;

/// A device's generated kernels.
#[derive(Default)]
pub struct Generated {
    by_source: Mutex<HashMap<String, Arc<Kernel>>>,
    /// How many that are not in the cache have been prepared since any was last called.
    new: AtomicU32,
}

struct Kernel {
    program: Program,
    source: String,
    /// How many calls of a node go by before it is compiled.
    turn: u32,
    function: OnceLock<Function>,
}

struct Prepared {
    kernel: Arc<Kernel>,
    calls: AtomicU32,
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let spec = Spec::new("FusedElementwise", COMPARABLE).domain("plugbay").channels_last();
    let spec = (0..OPERANDS as u32 - 1).fold(spec, Spec::in_place);
    kernels.add_prepared(spec.supports(|node| Program::of(node).map(drop)), prepare, run)
}

fn prepare(setup: &Setup<Gpu>) -> Result<Prepared> {
    let (gpu, program) = (setup.device(), Program::of(setup)?);
    let mut all = gpu.generated.by_source.lock();
    let kernel = all.entry(program.source()).or_insert_with_key(|source| {
        let turn = match gpu.modules.has_generated(source) {
            true => 0,
            false => gpu.generated.new.fetch_add(1, Ordering::Relaxed) / COMPILED_IN_A_RUN,
        };
        Arc::new(Kernel { program, source: source.clone(), turn, function: OnceLock::new() })
    });
    Ok(Prepared { kernel: Arc::clone(kernel), calls: AtomicU32::new(0) })
}

fn run(Prepared { kernel, calls }: &Prepared, call: &Call<Gpu>) -> Result<()> {
    let job = Job::new(call)?;
    job.gpu.generated.new.store(0, Ordering::Relaxed);
    let inputs = (0..kernel.program.inputs.len()).map(|index| job.input(index));
    let views: SmallVec<[_; OPERANDS]> =
        [job.output()].into_iter().chain(inputs).collect::<Result<_>>()?;
    let function = match kernel.function.get() {
        Some(&function) => function,
        // A recording keeps what it is given for good.
        None if calls.fetch_add(1, Ordering::Relaxed) >= kernel.turn || job.is_recorded() => {
            let function = job.gpu.modules.generated(&kernel.source)?;
            *kernel.function.get_or_init(|| function)
        }
        None => return step_by_step(&job, &kernel.program, &views),
    };
    Operands::new(&views).launch_function(&job, function)
}

/// `views` are the output and the inputs.
fn step_by_step(job: &Job, Program { steps, .. }: &Program, views: &[View]) -> Result<()> {
    let (y, mut values) = (views[0], views[1..].to_vec());
    let first_result = values.len();
    for (index, step) in steps.iter().enumerate() {
        // A result takes the memory of an earlier one that nothing reads any more.
        let is_read = |address: u64| {
            let mut operands = steps[index..].iter().flat_map(|step| &step.operands);
            operands.any(|&number| values.get(number).is_some_and(|it| it.address == address))
        };
        let fits = |it: &&View| it.dtype.size() == step.dtype.size() && !is_read(it.address);
        let target = match values[first_result..].iter().find(fits) {
            _ if index + 1 == steps.len() => y,
            Some(&spare) => View { dtype: step.dtype, ..spare },
            None => job.scratch_like(View { dtype: step.dtype, ..y })?,
        };
        let operands = step.operands.iter().map(|&number| values[number]);
        step.op.launch(job, &Vec::from_iter([target].into_iter().chain(operands)))?;
        values.push(target);
    }
    Ok(())
}
