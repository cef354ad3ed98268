//! A part for a compiler that needs every size, which is compiled for each shape that it meets.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Executable, Settings, is_fatal, report_failure};
use crate::executor::{self, Use, compile};
use crate::kernels::{Compiler, Data, OpContext, Part, Source};
use crate::ops::{Builder, Facts, Node, Op, Program, Type};
use crate::planner::partition::{Offerer, lower};
use crate::planner::plan::fuse_with_bodies;
use crate::plugin::{PerProcess, check_cancellation};
use crate::tensor::shape::Dims;
use crate::{Array, Code, Error, Result};

/// Each holds the part's weights on the device, so only the most recently used stay.
const MOST_SHAPES: usize = 8;
/// How often a thread that waits for another's compile looks at its own cancellation.
const PATIENCE: Duration = Duration::from_millis(20);

/// Each input's shape, and its value if it is a size.
type Key = Vec<(Dims, Option<Array>)>;

/// The part for one shape, or why it has to fall back.
type Variant = Result<Arc<Executable>, Arc<str>>;

pub(super) struct PerShape {
    name: String,
    program: Program,
    is_size: Vec<bool>,
    settings: Settings,
    variants: PerProcess<(Mutex<Variants>, Condvar)>,
    /// The part without the compiler, for every shape.
    fallback: OnceLock<executor::Executable>,
}

#[derive(Default)]
struct Variants {
    /// The most recently used last.
    kept: Vec<(Key, Variant)>,
    /// Those that some thread is compiling.
    making: Vec<Key>,
}

/// A part with these inputs, and with its arithmetic on shapes folded.
pub(super) fn specialize(
    program: &Program,
    inputs: Vec<Facts>,
    compiler: Compiler<'_>,
    settings: Settings,
) -> Result<Program> {
    accepted(fold(program, inputs, compiler)?, compiler, settings)
}

fn fold(program: &Program, inputs: Vec<Facts>, compiler: Compiler<'_>) -> Result<Program> {
    let fold = |op: &Op, inputs: &[Option<&Array>]| compiler.device.fold(op, inputs);
    let mut builder = Builder::new(&fold);
    (builder.keeps_whole, builder.keeps_quantized) = (true, true);
    builder.rebuild(program, inputs, &mut program.allowance())
}

fn accepted(program: Program, compiler: Compiler<'_>, settings: Settings) -> Result<Program> {
    let offered = Offerer::new(compiler, settings, &program).offer_whole(program)?;
    offered.map_err(|reason| Error::unimplemented(&*reason))
}

impl PerShape {
    pub(super) fn new(
        mut program: Program,
        is_size: &[bool],
        name: &str,
        settings: Settings,
    ) -> Self {
        for (input, &is_size) in program.inputs.iter().zip(is_size) {
            program.values[input.0].from_shapes = is_size;
        }
        let (variants, fallback) = Default::default();
        Self { name: name.into(), program, is_size: is_size.into(), settings, variants, fallback }
    }

    /// One thread compiles for a shape, with no lock held, while others that need it wait.
    fn variant(&self, compiler: Compiler<'_>, key: Key) -> Result<Variant> {
        let (variants, changed) = self.variants.get();
        let mut locked = variants.lock();
        while locked.making.contains(&key) {
            check_cancellation()?;
            changed.wait_for(&mut locked, PATIENCE);
        }
        if let Some(position) = locked.kept.iter().rposition(|kept| kept.0 == key) {
            locked.kept[position..].rotate_left(1);
            return Ok(locked.kept[locked.kept.len() - 1].1.clone());
        }
        locked.making.push(key.clone());
        drop(locked);
        let _done = scopeguard::guard((), |()| {
            variants.lock().making.retain(|other| *other != key);
            changed.notify_all();
        });
        let made = self.compile(compiler, &key)?;
        let mut locked = variants.lock();
        let evicted = (locked.kept.len() >= MOST_SHAPES).then(|| locked.kept.remove(0));
        locked.kept.push((key.clone(), made.clone()));
        // Dropping one calls the plugin, which must not happen under the lock.
        drop(locked);
        drop(evicted);
        Ok(made)
    }

    fn compile(&self, compiler: Compiler<'_>, key: &Key) -> Result<Variant> {
        let facts = |(&input, (shape, value)): (_, &(Dims, Option<Array>))| {
            let dtype = self.program.facts(input).ty.as_ref().map(|ty| ty.dtype);
            let ty = dtype.map(|dtype| Type { dtype, shape: shape.clone() });
            Facts { ty, constant: value.clone(), from_shapes: value.is_some(), ..Facts::default() }
        };
        // Shapes that do not fit are the caller's error, and no reason to fall back.
        let inputs = self.program.inputs.iter().zip(key).map(facts).collect();
        let program = fold(&self.program, inputs, compiler)?;
        let made = accepted(program, compiler, self.settings)
            .and_then(|program| Executable::new(program, &self.name, compiler, self.settings));
        match made {
            Ok(made) => Ok(Ok(Arc::new(made))),
            Err(error) if is_fatal(&error) => Err(error),
            Err(error) if self.settings.strict => Err(error.context(format_args!(
                "{} cannot compile it, and strict mode forbids fallback",
                compiler.device.name()
            ))),
            Err(error) => Ok(Err(report_failure(compiler.device, &self.name, &error))),
        }
    }

    fn fall_back(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        // No lock is held meanwhile, so two threads may each make one.
        if self.fallback.get().is_none() {
            let mut program = lower(self.program.clone(), context.device)?;
            fuse_with_bodies(&mut program, context.device)?;
            let label = |node: &Node| node.op.to_string();
            _ = self.fallback.set(compile(context.device, program, Use::Op, false, &label)?.0);
        }
        self.fallback.get().expect("it was just set").apply(context, inputs)
    }
}

impl Part for PerShape {
    fn name(&self) -> &str {
        &self.name
    }

    fn reads_sizes(&self) -> bool {
        true
    }

    fn run(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        let entry = |(input, &is_size): (&Source<'_>, &bool)| {
            let value = is_size.then(|| context.to_array(*input)).transpose()?;
            Ok((input.operand().shape.into(), value))
        };
        let key = inputs.iter().flatten().zip(&self.is_size).map(entry).collect::<Result<_>>()?;
        let compiler = Compiler::of(context.device);
        let compiler = compiler
            .ok_or_else(|| Error::new(Code::Internal, "it was planned for another device"))?;
        match self.variant(compiler, key)? {
            Ok(executable) => executable.run(context, inputs),
            Err(reason) => {
                let outputs = self.fall_back(context, inputs)?;
                context.fall_back(reason.to_string()).map(|()| outputs)
            }
        }
    }
}
