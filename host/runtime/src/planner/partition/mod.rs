//! Gives a device's compiler the parts of a program that it takes.
//!
//! `offer` asks it about each node, and writes those that it declines as other ops. `chains` keeps
//! quantised ops together with their conversions, `stages` groups what was accepted into convex
//! parts, and `cut` puts one node in the place of each.

mod chains;
mod cut;
mod offer;
mod stability;
mod stages;

use std::sync::Arc;

pub(super) use self::offer::Offerer;
use self::stability::Stability;
use super::compiled::{self, Settings};
use crate::kernels::{Compiler, Target};
use crate::ops::{Builder, Op, Program};
use crate::{Array, Code, Result};

/// Turns a program whose ops are as they were written into one of parts and forms.
pub(super) fn partition(
    program: Program,
    compiler: Compiler<'_>,
    settings: Settings,
) -> Result<Program> {
    let offerer = Offerer::new(compiler, settings, &program);
    Partitioner { compiler, settings, offerer, parts: 0 }.partition(program, Stability::default())
}

struct Partitioner<'a> {
    compiler: Compiler<'a>,
    settings: Settings,
    offerer: Offerer<'a>,
    /// How many there have been, in bodies too.
    parts: usize,
}

impl Partitioner<'_> {
    fn partition(&mut self, program: Program, stability: Stability) -> Result<Program> {
        let device = self.compiler.device;
        let mut offered = self.offerer.offer(program, stability)?;
        let stability = std::mem::take(&mut offered.stability);
        let stages = stages::assign(&mut offered, self.compiler, self.settings.strict)?;
        let mut program = cut::cut(offered, &stages, |part, on_host| {
            self.parts += 1;
            let name = format!("part {}", self.parts);
            match compiled::part(part, on_host, &name, self.compiler, self.settings) {
                Err(error) if compiled::is_fatal(&error) => Err(error.context(name)),
                Err(error) if self.settings.strict => Err(error.context(format_args!(
                    "{} cannot compile {name}, and strict mode forbids fallback",
                    device.name()
                ))),
                Err(error) => Ok(Err(compiled::report_failure(device, &name, &error))),
                Ok(part) => Ok(Ok(part)),
            }
        })?;
        for index in 0..program.nodes.len() {
            let node = &program.nodes[index];
            // Such a node runs on the CPU, bodies and all.
            let is_hosts = program.facts(node.outputs[0]).from_shapes;
            let mut op = node.op.clone();
            op.edit_bodies(|body| {
                let (inner, taken) = (stability.inside(&program, node, body), std::mem::take(body));
                *body = match is_hosts {
                    true => lower_within(taken, device, &mut self.offerer.budget)?,
                    false => self.partition(taken, inner)?,
                };
                Ok(())
            })?;
            program.nodes[index].op = op;
        }
        lower_nodes(program, device, &mut self.offerer.budget)
    }
}

/// Lowers the ops of a program that has them as they were written.
pub(super) fn lower(program: Program, device: &Target) -> Result<Program> {
    let mut budget = program.allowance();
    lower_within(program, device, &mut budget)
}

fn lower_within(mut program: Program, device: &Target, budget: &mut usize) -> Result<Program> {
    for node in &mut program.nodes {
        node.op.edit_bodies(|body| {
            lower_within(std::mem::take(body), device, budget).map(|lowered| *body = lowered)
        })?;
    }
    lower_nodes(program, device, budget)
}

fn lower_nodes(mut program: Program, device: &Target, budget: &mut usize) -> Result<Program> {
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
    let inputs = program.inputs.iter().map(|&input| program.facts(input).clone()).collect();
    let declined = std::mem::take(&mut program.declined);
    Ok(Program { declined, ..Builder::new(&fold).rebuild(&program, inputs, budget)? })
}

/// Whether the compiler takes a node; or else why not.
#[derive(Clone)]
enum Verdict {
    Accepted,
    /// Each part that reads it gets a copy, and so does the rest of the program. It is arithmetic on
    /// shapes, or it dequantises, and is better done again than passed on.
    Shared,
    /// With whether the device, or the host's own arithmetic on shapes, runs it with no fallback.
    Declined(Arc<str>, bool),
}

/// A program, with a verdict for each node. Each declined node is lowered, unless it is in a chain.
struct Offered {
    program: Program,
    verdicts: Vec<Verdict>,
    stability: Stability,
}

/// Whether an error is a plugin's way of saying no.
fn is_refusal(error: &crate::Error) -> bool {
    error.code() == Code::Unimplemented && !error.is_device_lost()
}
