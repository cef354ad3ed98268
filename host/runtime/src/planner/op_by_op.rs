//! A model's graph as a program, for the tapes, traces and wrappers that take it op by op.

use super::fuse;
use super::import::{Origin, import, import_as_written};
use super::precision::fuse_and_narrow;
use crate::eager::Interpreter;
use crate::ir::Module;
use crate::kernels::{Target, widen_norms};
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
    let (mut program, origins) = import(module, inputs, wrapper)?;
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
