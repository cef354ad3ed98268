//! The calls of a device's compiler.

use std::cell::RefCell;
use std::ffi::c_void;
use std::io::Write;
use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::{self, Growable, PlugbayByteSink, PlugbayError, PlugbayStr, PlugbayTensor};

use super::launch::Callee;
use super::{Binding, Data, OpContext, Source, Target};
use crate::ops::{Facts, HostValue, NEWEST_OPSET, Op, Operand, Standard, Type};
use crate::plugin::activity::Label;
use crate::plugin::{Kernel, Plugin, cancellation, status};
use crate::{Array, DType, Result};

/// A part of a program that a compiler has taken, as the executor sees it.
pub(crate) trait Part: Send + Sync {
    /// Names it in messages and reports.
    fn name(&self) -> &str;

    /// Whether it needs, on the host, those of its inputs that are other values' sizes.
    fn reads_sizes(&self) -> bool;

    fn run(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data>;
}

/// The part that an op stands for, if it does.
pub(crate) fn part_of(op: &Op) -> Option<&Arc<dyn Part>> {
    op.definition.part.as_ref()?.runner.downcast_ref()
}

/// What a compiler is shown of a value.
pub(crate) struct Description<'a> {
    pub ty: &'a Type,
    /// `PLUGBAY_TENSOR_CONSTANT` and `PLUGBAY_TENSOR_FROM_SHAPES`.
    pub flags: u32,
    pub value: Option<&'a Array>,
}

/// A part, as it crosses the ABI.
pub(crate) struct Graph {
    pub model: Vec<u8>,
    /// Each is aligned, and is where the model says.
    pub weights: Vec<(String, Array)>,
    pub inputs: Vec<Type>,
    pub outputs: Vec<Type>,
    pub precision: DType,
}

/// A stream of a device that has a compiler.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    pub device: &'a Target,
    table: &'a raw::PlugbayCompiler,
}

fn pointers<T>(items: &[T]) -> Vec<*const T> {
    items.iter().map(ptr::from_ref).collect()
}

fn described(types: &[Type]) -> Vec<PlugbayTensor> {
    types.iter().map(|ty| Operand::of(ty).describe()).collect()
}

/// Lends a node as it crosses the ABI.
pub(crate) fn lend_node<T>(
    (node, model): (&Standard, &[u8]),
    inputs: &[Option<Description<'_>>],
    outputs: &[Option<Description<'_>>],
    precision: DType,
    borrower: impl FnOnce(&raw::PlugbayGraphNode) -> T,
) -> T {
    let all = || inputs.iter().chain(outputs).map(Option::as_ref);
    let values: Vec<_> = all().map(|it| it?.value.map(HostValue::new)).collect();
    let describe = |(it, value): (Option<&Description<'_>>, &Option<Box<HostValue>>)| {
        let Description { ty, flags, .. } = *it?;
        let tensor = value.as_ref().map_or(Operand::of(ty).describe(), |it| it.describe());
        Some(PlugbayTensor { flags: tensor.flags | flags, ..tensor })
    };
    let tensors: Vec<_> = all().zip(&values).map(describe).collect();
    let tensors: Vec<_> =
        tensors.iter().map(|it| it.as_ref().map_or(ptr::null(), ptr::from_ref)).collect();
    let attributes = node.attributes.iter().map(|(name, value)| value.to_abi().to_raw(name));
    let attributes: Vec<_> =
        attributes.filter(|it| it.kind != raw::PLUGBAY_ATTRIBUTE_ABSENT).collect();
    let attributes = pointers(&attributes);
    let node = raw::PlugbayGraphNode {
        domain: node.op.definition.domain.as_str().into(),
        op: node.op.definition.name.as_str().into(),
        attributes: attributes.as_ptr(),
        inputs: tensors.as_ptr(),
        outputs: tensors[inputs.len()..].as_ptr(),
        attribute_count: attributes.len() as u32,
        input_count: inputs.len() as u32,
        output_count: outputs.len() as u32,
        precision: precision.into(),
        model: PlugbayStr::new(model),
        ..Growable::EMPTY
    };
    borrower(&node)
}

impl Graph {
    pub(crate) fn lend<T>(&self, borrower: impl FnOnce(&raw::PlugbayGraph) -> T) -> T {
        let values: Vec<_> = self.weights.iter().map(|(_, it)| HostValue::new(it)).collect();
        let constant = |tensor: PlugbayTensor| PlugbayTensor {
            flags: tensor.flags | raw::PLUGBAY_TENSOR_CONSTANT,
            ..tensor
        };
        let tensors: Vec<_> = values.iter().map(|value| constant(value.describe())).collect();
        let weight = |((name, _), tensor): (&(String, _), &PlugbayTensor)| raw::PlugbayWeight {
            name: name.as_str().into(),
            tensor,
            ..Growable::EMPTY
        };
        let weights: Vec<_> = self.weights.iter().zip(&tensors).map(weight).collect();
        let (inputs, outputs) = (described(&self.inputs), described(&self.outputs));
        let (weights, inputs, outputs) =
            (pointers(&weights), pointers(&inputs), pointers(&outputs));
        let lent = raw::PlugbayGraph {
            model: PlugbayStr::new(&self.model),
            weights: weights.as_ptr(),
            inputs: inputs.as_ptr(),
            outputs: outputs.as_ptr(),
            weight_count: weights.len() as u32,
            input_count: inputs.len() as u32,
            output_count: outputs.len() as u32,
            precision: self.precision.into(),
            ..Growable::EMPTY
        };
        borrower(&lent)
    }

    /// The op that its runs are calls of.
    pub(crate) fn op(&self) -> Result<Op> {
        let typed = |ty: &Type| Facts { ty: Some(ty.clone()), ..Facts::default() };
        Op::part(self.inputs.iter().map(|_| false), self.outputs.iter().map(typed).collect(), ())
    }
}

/// `run` and `destroy`, as the kernel that they amount to.
pub(crate) fn as_kernel(plugin: &Arc<Plugin>, compiler: &raw::PlugbayCompiler) -> Kernel {
    let faults = compiler.flags & raw::PLUGBAY_COMPILER_FAULTS != 0;
    let table = raw::PlugbayKernel {
        flags: raw::PLUGBAY_KERNEL_DEFINES_OUTPUTS
            | if faults { raw::PLUGBAY_KERNEL_FAULTS } else { 0 },
        compute: compiler.run,
        destroy: compiler.destroy,
        ..Growable::EMPTY
    };
    unregistered(plugin, table, "a compiled part")
}

/// A kernel that stands for some slots of an extension.
pub(super) fn unregistered(plugin: &Arc<Plugin>, table: raw::PlugbayKernel, what: &str) -> Kernel {
    let (domain, op, device_kind, native_interface, dtypes) = Default::default();
    let (plugin, label) = (Arc::clone(plugin), Label::new(&plugin.name, what));
    Kernel { plugin, domain, op, device_kind, native_interface, dtypes, table, label }
}

impl<'a> Compiler<'a> {
    pub(crate) fn of(device: &'a Target) -> Option<Self> {
        Some(Self { device, table: device.queue().instance.compiler.as_ref()? })
    }

    pub(crate) fn plugin(&self) -> &'a Arc<Plugin> {
        &self.device.queue().instance.kind.plugin
    }

    pub(crate) fn opset(&self) -> i64 {
        i64::from(self.table.opset).min(NEWEST_OPSET)
    }

    pub(crate) fn needs_fixed_shapes(&self) -> bool {
        self.table.flags & raw::PLUGBAY_COMPILER_FIXED_SHAPES != 0
    }

    pub(crate) fn needs_inline_weights(&self) -> bool {
        self.table.flags & raw::PLUGBAY_COMPILER_INLINE_WEIGHTS != 0
    }

    /// Calls a slot with the device's instance.
    ///
    /// # Safety
    /// `call` returns what a slot of this compiler did.
    unsafe fn call(&self, call: impl FnOnce(*mut c_void) -> *mut PlugbayError) -> Result<()> {
        let instance = &self.device.queue().instance;
        instance.ready()?;
        let _inside = instance.enter("its compiler");
        // SAFETY: the caller's promise.
        unsafe { self.plugin().check(call(instance.handle)) }.map_err(|it| instance.note(it))
    }

    /// Asks whether it takes a node. It declines with `Unimplemented`.
    pub(crate) fn supports(
        &self,
        node: (&Standard, &[u8]),
        inputs: &[Option<Description<'_>>],
        outputs: &[Option<Description<'_>>],
        precision: DType,
    ) -> Result<()> {
        let supports = self.table.supports.expect("opening the device checked this slot");
        // SAFETY: all that the node points to outlives the call.
        lend_node(node, inputs, outputs, precision, |node| unsafe {
            self.call(|device| supports(device, node))
        })
    }

    /// What sets its saved executables apart, if it can save and load them.
    pub(crate) fn fingerprint(&self) -> Option<Vec<u8>> {
        let instance = &self.device.queue().instance;
        let ask = self.table.save.and(self.table.load).and(self.table.fingerprint)?;
        let mut bytes = PlugbayStr::new(&[]);
        instance.ready().ok()?;
        // SAFETY: the instance is open, and the bytes last while it is.
        let bytes = unsafe {
            ask(instance.handle, &mut bytes);
            bytes.bytes()
        };
        (!bytes.is_empty()).then(|| bytes.into())
    }

    /// Compiles a graph; or loads it, from what [`save`](Self::save) wrote for the same graph.
    pub(crate) fn prepare(
        &self,
        graph: &Graph,
        saved: Option<&[u8]>,
        name: &str,
    ) -> Result<Binding> {
        let kernel = Arc::new(as_kernel(self.plugin(), self.table));
        let callee = Callee::new(&kernel, &graph.op()?, self.device.queue())
            .expect("it names no native interface");
        let (cancellation, mut handle) = (cancellation(), ptr::null_mut());
        let compile = self.table.compile.expect("opening the device checked this slot");
        // SAFETY: the context, and all that the graph points to, outlive the call.
        graph.lend(|lent| unsafe {
            self.call(|device| match saved.zip(self.table.load) {
                Some((saved, load)) => {
                    load(device, cancellation.raw(), lent, PlugbayStr::new(saved), &mut handle)
                }
                None => compile(device, cancellation.raw(), lent, &mut handle),
            })
        })?;
        let keeps = self.table.flags & raw::PLUGBAY_COMPILER_KEEPS_WEIGHTS != 0;
        let kept = graph.weights.iter().filter(|_| keeps).map(|(_, array)| array.clone());
        let label = format!("{name} on {}", self.device.name());
        // SAFETY: the callee's `compute` and `destroy` are the slots that take this executable.
        Ok(unsafe { Binding::adopt(callee, &label, handle, kept.collect()) })
    }

    /// Writes what [`prepare`](Self::prepare) made. The compiler has a fingerprint.
    pub(crate) fn save(&self, executable: &Binding, out: &mut dyn Write) -> Result<()> {
        let save = self.table.save.expect("a compiler with a fingerprint has this slot");
        // SAFETY: the sink outlives the call, and the executable is this compiler's.
        with_sink(out, |sink| unsafe { self.call(|device| save(device, executable.state(), sink)) })
    }
}

/// Lends a sink that writes to `out`.
pub(super) fn with_sink(
    out: &mut dyn Write,
    borrower: impl FnOnce(*const PlugbayByteSink) -> Result<()>,
) -> Result<()> {
    #[repr(C)]
    struct Sink<'w>(PlugbayByteSink, RefCell<(&'w mut dyn Write, Result<()>)>);

    unsafe extern "C" fn write(
        sink: *const PlugbayByteSink,
        data: *const c_void,
        length: u64,
    ) -> *mut PlugbayError {
        // SAFETY: the sink starts the one below, and gets one call at a time, with valid bytes.
        let (sink, bytes) = unsafe { (&*sink.cast::<Sink>(), raw::array(data.cast(), length)) };
        let (out, outcome) = &mut *sink.1.borrow_mut();
        *outcome = outcome.clone().and_then(|()| Ok(out.write_all(bytes)?));
        status(outcome.clone())
    }

    let table = PlugbayByteSink { write: Some(write), ..Growable::EMPTY };
    let sink = Sink(table, RefCell::new((out, Ok(()))));
    let returned = borrower((&raw const sink).cast());
    // A plugin that ignores a failed write must not leave a result with a hole in it.
    sink.1.into_inner().1.and(returned)
}
