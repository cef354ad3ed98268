//! The parts that a compiler has taken: writing them as ONNX, compiling or loading them, and
//! running them.

mod cache;
pub(crate) mod export;
mod inspected;
mod per_shape;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use self::cache::CACHE_OVERRIDE;
use self::cache::Entry;
use self::export::Export;
use self::inspected::Inspected;
use self::per_shape::PerShape;
use crate::kernels::{Binding, Compiler, Data, Datum, Graph, OpContext, Part, Source, Target};
use crate::ops::{Program, Value};
use crate::tensor::shape;
use crate::{Array, Code, Error, Precision, Result};

/// What a plan's options say of compiling.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub strict: bool,
    pub precision: Precision,
    /// The plan will never run, so nothing is compiled.
    pub is_dry: bool,
    /// Each part keeps its nodes, to run them on another device without the compiler.
    pub is_inspected: bool,
}

/// Compiles a part now, or for each shape that comes if the compiler needs that. `is_size` marks the
/// inputs that are other values' sizes.
pub(super) fn part(
    program: Program,
    is_size: &[bool],
    name: &str,
    compiler: Compiler<'_>,
    settings: Settings,
) -> Result<Arc<dyn Part>> {
    if settings.is_inspected {
        let settings = Settings { is_inspected: false, ..settings };
        let compiled = part(program.clone(), is_size, name, compiler, settings)?;
        let instance = Arc::clone(&compiler.device.queue().instance);
        return Ok(Arc::new(Inspected { instance, compiled, program }));
    }
    let is_fixed = !is_size.contains(&true)
        && program.types(&program.inputs).iter().flatten().all(|ty| shape::is_known(&ty.shape));
    Ok(match compiler.needs_fixed_shapes() {
        _ if settings.is_dry => Arc::new(PerShape::new(program, is_size, name, settings)),
        true if !is_fixed => Arc::new(PerShape::new(program, is_size, name, settings)),
        true => {
            let inputs = program.inputs.iter().map(|&it| program.facts(it).clone()).collect();
            let program = per_shape::specialize(&program, inputs, compiler, settings)?;
            Arc::new(Executable::new(program, name, compiler, settings)?)
        }
        false => Arc::new(Executable::new(program, name, compiler, settings)?),
    })
}

/// Whether a failure to compile leaves no point in falling back.
pub(super) fn is_fatal(error: &Error) -> bool {
    error.is_device_lost() || crate::plugin::check_cancellation().is_err()
}

/// Tells the user that a part falls back, and gives the reason to report for its nodes.
pub(super) fn report_failure(device: &Target, name: &str, error: &Error) -> Arc<str> {
    let reason = format!("{} cannot compile {name} ({error})", device.name());
    tracing::warn!(target: "plugbay::compiler", "{reason}, so its nodes run without the compiler");
    reason.into()
}

/// A part that has been compiled.
struct Executable {
    name: String,
    /// `None` if every output was folded.
    binding: Option<Arc<Binding>>,
    /// The part's inputs that the compiler's graph has.
    inputs: Vec<usize>,
    outputs: Vec<Output>,
}

/// Where one of a part's outputs comes from.
enum Output {
    Result(usize),
    Input(usize),
    Constant(Array),
}

impl Executable {
    fn new(
        mut program: Program,
        name: &str,
        compiler: Compiler<'_>,
        settings: Settings,
    ) -> Result<Self> {
        let given: HashMap<_, _> = program.inputs.iter().copied().zip(0..).collect();
        let mut results = HashMap::new();
        let wanted = std::mem::take(&mut program.outputs);
        let output = |value: Value| match (&program.values[value.0].constant, given.get(&value)) {
            (Some(array), _) => Output::Constant(array.clone()),
            (_, Some(&index)) => Output::Input(index),
            _ => Output::Result(*results.entry(value).or_insert_with(|| {
                program.outputs.push(value);
                program.outputs.len() - 1
            })),
        };
        let outputs = wanted.into_iter().map(output).collect();
        // A constant that became an attribute is read no longer, but an input always is.
        let uses = program.uses();
        program
            .inputs
            .retain(|input| uses[input.0] > 0 && program.values[input.0].constant.is_none());
        let inputs: Vec<_> = program.inputs.iter().map(|input| given[input]).collect();
        let binding = match (program.outputs.is_empty(), inputs.is_empty()) {
            (true, _) => None,
            (_, true) => return Err(Error::unimplemented("it reads only constants")),
            _ => Some(Arc::new(compile(program, name, compiler, settings)?)),
        };
        Ok(Self { name: name.into(), binding, inputs, outputs })
    }
}

/// Loads a program from the cache, or else compiles it and puts it there.
fn compile(
    program: Program,
    name: &str,
    compiler: Compiler<'_>,
    settings: Settings,
) -> Result<Binding> {
    let _span = tracing::trace_span!(target: "plugbay::plan", "compile", name).entered();
    let export = Export::of(&program, compiler.opset())?;
    let graph: Graph = export.graph(compiler.needs_inline_weights(), settings.precision.dtype())?;
    let entry = Entry::of(compiler, &export, settings.precision)?;
    let (nodes, device) = (program.nodes.len(), compiler.device.name());
    drop((program, export));
    if let Some(saved) = entry.as_ref().and_then(Entry::read) {
        match compiler.prepare(&graph, Some(&saved), name) {
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) => tracing::warn!(
                target: "plugbay::compiler",
                "{device} cannot load {name} from the cache ({error}), so it is compiled again"
            ),
            loaded => {
                tracing::info!(
                    target: "plugbay::compiler",
                    "loaded {name}, of {nodes} nodes, from the cache for {device}"
                );
                return loaded;
            }
        }
    }
    let binding = compiler.prepare(&graph, None, name)?;
    tracing::info!(target: "plugbay::compiler", "compiled {name}, of {nodes} nodes, for {device}");
    match entry.map(|entry| entry.write(|out| compiler.save(&binding, out))) {
        Some(Err(error)) if is_fatal(&error) => return Err(error),
        Some(Err(error)) if error.code() != Code::Unimplemented => {
            tracing::warn!(target: "plugbay::compiler", "{name} is not cached: {error}");
        }
        _ => {}
    }
    Ok(binding)
}

impl Part for Executable {
    fn name(&self) -> &str {
        &self.name
    }

    fn reads_sizes(&self) -> bool {
        false
    }

    fn run(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        if self.binding.as_ref().is_some_and(|binding| !binding.is_for(context.device)) {
            return Err(Error::new(Code::Internal, "it was compiled for another device"));
        }
        let read: Vec<_> = self.inputs.iter().map(|&index| inputs[index]).collect();
        let results = self.binding.as_ref().map(|binding| binding.run(context, &read, 0));
        let results = results.transpose()?.unwrap_or_default();
        let datum = |output: &Output| match output {
            Output::Result(index) => results[*index].clone(),
            Output::Input(index) => inputs[*index].expect("a part has every input").to_datum(),
            Output::Constant(array) => Datum::Array(array.clone()),
        };
        Ok(self.outputs.iter().map(datum).collect())
    }
}
