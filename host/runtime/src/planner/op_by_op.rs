//! A model's graph as a program, for the tapes, traces and wrappers that take it op by op.

use super::compiled::Settings;
use super::fuse;
use super::import::{Origin, import, import_as_written, import_for_compiler};
use super::partition::partition;
use super::precision::fuse_and_narrow;
use crate::eager::Interpreter;
use crate::ir::Module;
use crate::kernels::{Compiler, Target, widen_norms};
use crate::ops::Program;
use crate::{Device, Error, Precision, Result, ValueInfo};

fn interpreter(program: Program, origins: &[Origin], is_planned: bool) -> Interpreter {
    let labels = origins.iter().enumerate().map(|(index, origin)| origin.label(index).into());
    Interpreter { program, labels: labels.collect(), annotations: Vec::new(), is_planned }
}

/// Each op is as the model has it, in its newest meaning.
pub(crate) fn interpret_as_written(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
) -> Result<Interpreter> {
    let (mut program, origins) = import_as_written(module, inputs, device)?;
    correct(&mut program, device.cpu().target())?;
    Ok(interpreter(program, &origins, false))
}

/// The rewrites of a plan that are for the result's sake, and not for speed.
pub(super) fn correct(program: &mut Program, cpu: &Target) -> Result<()> {
    fuse::correct(program, cpu)?;
    widen_norms(program, cpu)?;
    let mut ops = program.nodes.iter_mut().map(|node| &mut node.op);
    ops.try_for_each(|op| op.edit_bodies(|body| correct(body, cpu)))
}

/// Each op is as a plan for the wrapper's first member would have it: lowered, folded and fused.
/// A part that the member's compiler takes is one op.
pub(crate) fn interpret_as_planned(
    module: &Module,
    inputs: &[ValueInfo],
    wrapper: &Device,
    precision: Precision,
) -> Result<Interpreter> {
    let mut device = wrapper;
    while let [member, ..] = device.members() {
        device = member;
    }
    // A part is compiled for one device, so only a wrapper of just that one can run it.
    let is_only_member = matches!(wrapper.members(), [only] if !only.is_wrapper());
    let compiler = Compiler::of(device.target()).filter(|_| is_only_member && !device.is_cpu());
    let import = if compiler.is_some() { import_for_compiler } else { import };
    let (mut program, origins) = import(module, inputs, wrapper)?;
    if let Some(compiler) = compiler {
        correct(&mut program, device.cpu().target())?;
        let settings = Settings { strict: false, precision, is_dry: false, is_inspected: true };
        program = partition(program, compiler, settings)?;
    }
    fuse_and_narrow(&mut program, device.target(), precision)?;
    Ok(interpreter(program, &origins, true))
}

/// Fills in the types that a module's outputs lack, since a saved model must declare them.
pub(crate) fn declare_outputs(
    module: &mut Module,
    inputs: &[ValueInfo],
    cpu: &Device,
) -> Result<()> {
    let (program, _) = import(module, inputs, cpu)?;
    for (output, &value) in module.graph.outputs.iter_mut().zip(&program.outputs) {
        match &program.facts(value).ty {
            _ if output.dtype.is_some() && output.shape.is_some() => {}
            Some(ty) => *output = ValueInfo::new(&output.name, ty.dtype, ty.shape.iter().copied()),
            None if output.dtype.is_some() => {}
            None => {
                return Err(Error::unimplemented(format!(
                    "the type of {:?} is known only in a run, so it cannot be saved as an output",
                    output.name
                )));
            }
        }
    }
    Ok(())
}
