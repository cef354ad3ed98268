//! Deciding how a node runs on a device: by its own kernel, as other ops, or on the CPU.

use std::fmt;

use plugbay_api::raw::{PLUGBAY_KERNEL_DEFINES_OUTPUTS, PLUGBAY_KERNEL_STRIDED};

use super::binding::ask;
use super::context::not_strict;
use super::launch::Callee;
use super::{OpContext, Target, retyped};
use crate::ops::{
    Action, Builder, Definition, Node, Numerics, Op, Operand, Program, Rewrite, Role, Site, Type,
    Value, Values, builtin, is_half,
};
use crate::plugin::Kernel;
use crate::tensor::shape::UNKNOWN;
use crate::{Code, DType, Error, Result};

/// How one of a model's nodes runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Route {
    /// It does not: its result was computed ahead of time, is its input, or is not needed.
    Folded,
    /// It is arithmetic on shapes, which the host does once for each shape of the inputs.
    Host,
    /// It is a view of its input, or at most a copy.
    View,
    /// The nodes of its subgraphs, or of its function, do its work.
    Nested,
    /// By a kernel on the device.
    Kernel,
    /// By one kernel on the device, together with its neighbours.
    Fused,
    /// As several other ops on the device.
    Decomposed,
    /// In a part of the model that the device's compiler has taken.
    Compiled,
    /// The rank of an input is not known, so it is routed when it runs.
    Deferred,
    /// On the CPU, because the device cannot run it.
    Fallback,
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A way to run a node on some device.
pub(crate) enum Selection {
    Kernel(Box<Callee>),
    /// The host's own code, and `Copy`.
    Builtin,
    /// A program whose inputs are the node's, with a way for each of its nodes.
    Decomposed(Box<Program>, Vec<Selection>),
    /// Shape arithmetic, with its way on the CPU.
    Host(Box<Selection>),
    /// Its bodies' nodes each have their own selection.
    Control,
    /// The node stands for a part that has been given to the compiler.
    Part,
    Deferred,
}

/// A way, or why there is none.
pub(crate) type Found<T> = Result<Result<T, String>>;

/// Whether the device has a kernel of its own for the node.
pub(crate) fn has_kernel(device: &Target, program: &Program, node: &Node) -> Result<bool> {
    if let Some(alone) = device.narrows_to().and_then(|half| retyped(program, node, half))
        && has_kernel(device, &alone, &alone.nodes[0])?
    {
        return Ok(true);
    }
    Ok(kernel_for(device, program, node)?.is_some())
}

/// Whether the device has a kernel of its own for the node, which reads strided inputs in place.
pub(crate) fn follows_strides(device: &Target, program: &Program, node: &Node) -> Result<bool> {
    let kernel = kernel_for(device, program, node)?;
    Ok(kernel.is_some_and(|it| it.kernel.table.flags & PLUGBAY_KERNEL_STRIDED != 0))
}

fn kernel_for(device: &Target, program: &Program, node: &Node) -> Result<Option<Callee>> {
    let (Some(inputs), Some(outputs)) =
        (program.operands(&node.inputs), program.types(&node.outputs))
    else {
        return Ok(None);
    };
    Ok(find_kernel(device, &Site { op: &node.op, inputs: &inputs }, &outputs)?.ok())
}

/// Why the device has no kernel of its own for a node that needs one, if it has none.
pub(crate) fn refusal(device: &Target, program: &Program, node: &Node) -> Result<Option<String>> {
    let (Action::Kernel(..), Some(inputs), Some(outputs)) =
        (node.op.definition.action, program.operands(&node.inputs), program.types(&node.outputs))
    else {
        return Ok(None);
    };
    Ok(find_kernel(device, &Site { op: &node.op, inputs: &inputs }, &outputs)?.err())
}

/// Whether the node runs on the device with no fallback.
pub(crate) fn runs_on(device: &Target, program: &Program, node: &Node) -> Result<bool> {
    if let Some(alone) = device.narrows_to().and_then(|half| retyped(program, node, half))
        && select(device, &alone, &alone.nodes[0])?.is_ok()
    {
        return Ok(true);
    }
    Ok(select(device, program, node)?.is_ok())
}

/// Whether a node on 16-bit floats would be computed in `float32`, on the device or in its place.
pub(crate) fn is_widened(device: &Target, program: &Program, node: &Node) -> Result<bool> {
    if !matches!(node.op.definition.action, Action::Kernel(..)) || stays_narrow(device, &node.op) {
        return Ok(false);
    }
    // Finding a way would widen the weights, only to drop them.
    let (mut alone, _) = program.isolate(node);
    for (index, input) in alone.nodes[0].inputs.iter().enumerate() {
        if let Some(input) = input.filter(|_| node.op.definition.role(index) == Role::Data) {
            alone.values[input.0].constant.take_if(|array| array.size() > array.dtype().size());
        }
    }
    let mut selection = match select(device, &alone, &alone.nodes[0])? {
        Err(_) => select(device.cpu(), &alone, &alone.nodes[0])?.ok(),
        found => found.ok(),
    };
    if let Some(Selection::Host(inner)) = selection {
        selection = Some(*inner);
    }
    let casts = |parts: &Program| parts.nodes.last().is_some_and(|last| last.op.is("Cast"));
    Ok(matches!(selection, Some(Selection::Decomposed(parts, _)) if casts(&parts)))
}

fn select(device: &Target, program: &Program, node: &Node) -> Found<Selection> {
    search(device, program, node, 0)
}

/// `depth` counts the decompositions above this node.
fn search(device: &Target, program: &Program, node: &Node, depth: usize) -> Found<Selection> {
    if node.op.definition.part.is_some() {
        return Ok(Ok(Selection::Part));
    }
    // A sequence stays on the device, even where its length is shape arithmetic.
    if matches!(node.op.definition.action, Action::Container(_)) {
        return Ok(Ok(Selection::Builtin));
    }
    if program.facts(node.outputs[0]).from_shapes
        && let Ok(selection) = search_device(device.cpu(), program, node, depth)?
    {
        return Ok(Ok(Selection::Host(Box::new(selection))));
    }
    match search_device(device, program, node, depth)? {
        Err(_) if program.facts(node.outputs[0]).is_conversion => {
            let on_cpu = search_device(device.cpu(), program, node, depth)?;
            Ok(on_cpu.map(|selection| Selection::Host(Box::new(selection))))
        }
        found => Ok(found),
    }
}

fn search_device(
    device: &Target,
    program: &Program,
    node: &Node,
    depth: usize,
) -> Found<Selection> {
    let definition = &node.op.definition;
    if matches!(definition.action, Action::Reshape | Action::Describe(_)) {
        return Ok(Ok(Selection::Builtin));
    }
    if let Some(control) = &definition.control {
        // A decomposition's loop would otherwise go to the CPU and back at every turn.
        for body in control.flow.bodies().into_iter().filter(|_| depth > 0) {
            for part in &body.nodes {
                if let Err(missing) = search(device, body, part, depth)? {
                    return Ok(Err(missing));
                }
            }
        }
        return Ok(Ok(Selection::Control));
    }
    let Some(inputs) = program.operands(&node.inputs) else { return Ok(Ok(Selection::Deferred)) };
    let site = Site { op: &node.op, inputs: &inputs };
    let outputs = match (definition.action, program.types(&node.outputs)) {
        (_, None) => return Ok(Ok(Selection::Deferred)),
        (Action::View(_) | Action::Concat | Action::Splice(_), Some(outputs)) => {
            let Type { dtype, shape } = &outputs[0];
            let copies = device.copy_kernel(*dtype, shape.len())?.is_some();
            return Ok(copies
                .then_some(Selection::Builtin)
                .ok_or_else(|| format!("{} has no Copy kernel for {dtype}", device.name())));
        }
        (_, Some(outputs)) => outputs,
    };
    let mut reason = match find_kernel(device, &site, &outputs)? {
        Ok(callee) => return Ok(Ok(Selection::Kernel(Box::new(callee)))),
        Err(reason) => reason,
    };
    // A Pad only moves bits, and the steps of a FusedElementwise state their own types.
    let states_types = definition.name == "FusedElementwise";
    let widens = !matches!(&*definition.name, "Cast" | "Pad")
        && !states_types
        && definition.custom.is_none()
        && inputs.iter().flatten().any(|input| is_half(input.dtype))
        && !stays_narrow(device, &node.op)
        && !has_own_product(device, &site)?;
    // No decomposition leads back to its own op, so this limit only stops a mistake in one.
    let rewrites = [widens.then_some(widen as Rewrite), definition.decompose]
        .into_iter()
        .flatten()
        .filter(|_| depth < 16);
    let mut lacking = None;
    for rewrite in rewrites {
        let Some(parts) = rewritten(device, program, node, rewrite)? else { continue };
        if !states_types && rounds_midway(&parts) {
            continue;
        }
        let selections = parts.nodes.iter().map(|part| search(device, &parts, part, depth + 1));
        match selections.collect::<Found<Vec<_>>>()? {
            Ok(selections) => return Ok(Ok(Selection::Decomposed(Box::new(parts), selections))),
            Err(missing) => lacking = Some(missing),
        }
    }
    if let Some(missing) = lacking {
        reason = if depth == 0 { format!("{reason}; as other ops, {missing}") } else { missing };
    }
    Ok(Err(reason))
}

/// A program that computes the node, with one input for each that the node has.
pub(crate) fn rewritten(
    device: &Target,
    program: &Program,
    node: &Node,
    rewrite: Rewrite,
) -> Result<Option<Program>> {
    let fold = |op: &Op, inputs: &[Option<&_>]| device.fold(op, inputs);
    let mut builder = Builder::new(&fold);
    let inputs: Vec<_> = node
        .inputs
        .iter()
        .map(|input| input.map(|value| builder.input(program.facts(value).clone())))
        .collect();
    let Some(outputs) = rewrite(&mut builder, &node.op, &inputs)? else { return Ok(None) };
    // Rearranging a weight takes several steps, and only the last is needed.
    let steps = (0..builder.program.values.len()).map(Value);
    steps.filter(|step| !outputs.contains(step)).for_each(|step| builder.release(step));
    Ok(Some(Program { outputs: outputs.into_vec(), ..builder.program }))
}

/// Whether it is a FusedMatMul or an Attention whose 16-bit products the device has a kernel for. Those
/// are much faster than ones in `float32`, and their operands take half the memory.
fn has_own_product(device: &Target, site: &Site<'_>) -> Result<bool> {
    let operands = match site.op.definition.name.as_str() {
        "FusedMatMul" => [site.optional(0), site.optional(1)],
        "Attention" => [Some(Operand { shape: &[UNKNOWN; 4], value: None, ..site.input(0) }); 2],
        _ => return Ok(false),
    };
    let product = Site { op: &Op::new::<&str>(builtin("MatMul"), &[], 1)?, inputs: &operands };
    Ok(find_kernel(device, &product, &(product.op.definition.infer)(&product)?)?.is_ok())
}

/// Whether the op's decomposition does better by 16-bit floats than widening would: it uses the
/// device's 16-bit kernels where it can. A kernel for the whole op in `float32` is better still.
fn stays_narrow(device: &Target, op: &Op) -> bool {
    let Definition { domain, name, .. } = &*op.definition;
    matches!(name.as_str(), "ConvTranspose" | "PackedMatMul" | "Resize")
        && (device.registry().kernels(&device.queue().instance.kind, domain, name).iter())
            .all(|kernel| !kernel.dtypes.contains(&DType::F32))
}

/// Whether a decomposition would round to 16 bits between its steps, other than after a product.
fn rounds_midway(parts: &Program) -> bool {
    let gives_half =
        |node: &&Node| parts.facts(node.outputs[0]).ty.as_ref().is_some_and(|ty| is_half(ty.dtype));
    let steps = || parts.nodes.iter().filter(gives_half).map(|node| node.op.numerics());
    let rounds = |step: &_| matches!(step, Numerics::Rounds | Numerics::Sums | Numerics::Computes);
    steps().filter(rounds).count() > 1 && steps().all(|step| step != Numerics::Multiplies)
}

/// Computes an op on 16-bit floats in `float32`, and rounds its results.
fn widen(builder: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let dtype =
        |builder: &Builder<'_>, value| builder.program.facts(value).ty.as_ref().map(|ty| ty.dtype);
    let mut narrow = DType::F32;
    let mut wide = inputs.to_vec();
    for value in wide.iter_mut().flatten() {
        if let Some(half) = dtype(builder, *value).filter(|&dtype| is_half(dtype)) {
            (narrow, *value) = (half, builder.cast(*value, DType::F32)?);
        }
    }
    let mut outputs = builder.apply(op.clone(), &wide)?;
    for value in outputs.iter_mut().filter(|_| !op.definition.fixed_output) {
        if dtype(builder, *value).is_none_or(DType::is_float) {
            *value = builder.cast(*value, narrow)?;
        }
    }
    Ok(Some(outputs))
}

/// The best kernel that takes the site.
pub(crate) fn find_kernel(device: &Target, site: &Site<'_>, outputs: &[Type]) -> Found<Callee> {
    let (op, queue) = (site.op, device.queue());
    queue.instance.ready()?;
    let data = site
        .inputs
        .iter()
        .enumerate()
        .filter(|(index, _)| op.definition.role(*index) == Role::Data);
    let dtypes: Vec<_> = (data.filter_map(|(_, input)| input.map(|input| input.dtype)))
        .chain(outputs.iter().map(|ty| ty.dtype).filter(|_| !op.definition.fixed_output))
        .collect();
    let mut reason = format!("{} has no {op} kernel", device.name());
    for kernel in
        device.registry().kernels(&queue.instance.kind, &op.definition.domain, &op.definition.name)
    {
        let subject = format!("the {op} kernel for {}", device.name());
        if let Some(mismatch) = mismatch(device, &kernel, op, &dtypes) {
            reason = format!("{subject} {mismatch}");
            continue;
        }
        let Some(callee) = Callee::new(&kernel, op, queue) else {
            reason = format!(
                "{subject} needs the native interface {}, which the device lacks",
                kernel.native_interface
            );
            continue;
        };
        match ask(&callee, &OpContext::new(device), site, outputs) {
            Ok(()) => return Ok(Ok(callee)),
            Err(error) if error.code() == Code::Unimplemented => {
                reason = format!("{subject} declined it ({error})")
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Err(reason))
}

/// Why what a kernel registered rules it out, if it does.
fn mismatch(device: &Target, kernel: &Kernel, op: &Op, dtypes: &[DType]) -> Option<String> {
    let (definition, table) = (&op.definition, &kernel.table);
    let forms = device.registry().custom_ops(&definition.domain, &definition.name);
    let first = forms.iter().map(|form| form.table.form).min().unwrap_or(definition.form);
    let form = if table.form == 0 { first } else { table.form };
    if form != definition.form {
        return Some(format!("is for form {form}, and this is form {}", definition.form));
    }
    if let Some(dtype) = dtypes.iter().find(|dtype| !kernel.dtypes.contains(dtype)) {
        return Some(format!("does not take {dtype}"));
    }
    let defines = table.flags & PLUGBAY_KERNEL_DEFINES_OUTPUTS != 0;
    if definition.domain == "plugbay"
        && definition.name == "Copy"
        && (defines || table.flags & PLUGBAY_KERNEL_STRIDED == 0)
    {
        return Some(
            "must declare that it follows strides, and must not define its outputs".into(),
        );
    }
    None
}

/// The error for a node that neither the device nor the CPU can run.
fn unroutable(device: &Target, on_device: &str, on_cpu: &str) -> Error {
    let reasons =
        if device.is_cpu() { on_cpu.into() } else { format!("{on_device}, and {on_cpu}") };
    Error::unimplemented(format!("cannot run: {reasons}; load a plugin that has such a kernel"))
}

/// A way for each node and, if that way is on the CPU, why. Under `strict`, that is an error.
pub(crate) fn choose(
    device: &Target,
    program: &Program,
    strict: bool,
    label: &dyn Fn(&Node) -> String,
) -> Result<Vec<(Selection, Option<String>)>> {
    let mut plans = Vec::new();
    for node in &program.nodes {
        let choice = select(device, program, node).and_then(|found| match found {
            Ok(selection) => Ok((selection, None)),
            Err(mut reason) => {
                if let Some(why) = node.origins.iter().find_map(|it| program.declined.get(it)) {
                    reason = format!("{why}, and {reason}");
                }
                match select(device.cpu(), program, node)? {
                    Ok(selection) => Ok((selection, Some(reason))),
                    Err(on_cpu) => Err(unroutable(device, &reason, &on_cpu)),
                }
            }
        });
        plans.push(choice.map_err(|error| error.context(label(node)))?);
    }
    let mut refused =
        program.nodes.iter().zip(&plans).filter_map(|(node, plan)| Some((node, plan.1.as_ref()?)));
    if let Some((node, reason)) = refused.next().filter(|_| strict) {
        let mut others: Vec<_> = refused.map(|(node, _)| node.op.to_string()).collect();
        let count = others.len();
        others.sort();
        others.dedup();
        let rest = if count == 0 {
            String::new()
        } else {
            format!("\n  so would {count} more, of these ops: {}", others.join(", "))
        };
        return Err(not_strict(&format!("{reason}{rest}")).context(label(node)));
    }
    Ok(plans)
}
