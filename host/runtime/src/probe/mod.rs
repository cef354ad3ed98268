//! What the command needs and users do not: plugins' raw tables, what the host knows of ops, and
//! profiles. It is not part of the public API, and may change in any release.

mod compiler;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plugbay_api::raw::{PlugbayAttribute, PlugbayDeviceKind, PlugbayHost, PlugbayKernel};

pub use self::compiler::{Part, Sketch, SketchNode, compiler_opset, redirect_cache};
pub use crate::child::set_child_builder;
use crate::kernels::{Profiler, rewritten, runs_on};
use crate::ops::{self, Action, Builder, Facts, Node, Op, Operand, Program, Role, Site, Type};
pub use crate::plugin::activity::{Activity, record_activity, signal_name, suspect_activity};
use crate::{
    Array, Attribute, DType, Device, DeviceInfo, Plan, Result, Runtime, Tensor, device, plugin,
};

/// A registered kind of device. It keeps its plugin loaded.
#[derive(Clone)]
pub struct Kind(Arc<plugin::DeviceKind>);

impl Kind {
    /// The kind that has this name in a runtime.
    pub fn find(runtime: &Runtime, name: &str) -> Option<Self> {
        runtime.registry().device_kinds().into_iter().find(|kind| kind.name == name).map(Self)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its slots, of which the required ones are not null. Its strings are no longer valid.
    pub fn table(&self) -> &PlugbayDeviceKind {
        &self.0.table
    }

    /// The table that its plugin's init received.
    pub fn host(&self) -> *const PlugbayHost {
        self.0.plugin.host.raw()
    }

    /// Its devices, of which there is at least one; or why it has none.
    pub fn list(&self) -> Result<Vec<DeviceInfo>> {
        device::list(&self.0)
    }
}

/// ONNX's number for a dtype.
pub fn dtype_to_onnx(dtype: DType) -> i64 {
    crate::ir::dtype_to_onnx(dtype)
}

/// Connects to a device's address, and makes what is registered for it the runtime's first plugin.
pub fn load_address(runtime: &Runtime, address: &str) -> Result<()> {
    runtime.registry().load_address(address)
}

/// A registered kernel. It keeps its plugin loaded.
#[derive(Clone)]
pub struct Kernel(Arc<plugin::Kernel>);

impl Kernel {
    /// A plugin's kernels, in the order of `PluginInfo::kernels`.
    pub fn all(runtime: &Runtime, plugin: &str) -> Vec<Self> {
        runtime.registry().kernels_of(plugin).into_iter().map(Self).collect()
    }

    /// Its slots, of which `compute` is not null. Its strings and dtypes are no longer valid.
    pub fn table(&self) -> &PlugbayKernel {
        &self.0.table
    }

    /// The table that its plugin's init received.
    pub fn host(&self) -> *const PlugbayHost {
        self.0.plugin.host.raw()
    }

    /// The native interface that it names, or nothing.
    pub fn native_interface(&self) -> &str {
        &self.0.native_interface
    }
}

/// One form of an op: the host's own, or a plugin's.
#[derive(Clone)]
pub struct Form(Arc<ops::Definition>);

impl Form {
    /// An op's forms, oldest first. An op that the host writes as others, or as a view, has none.
    pub fn all(runtime: &Runtime, domain: &str, name: &str) -> Option<Vec<Self>> {
        let find = |version| ops::find(runtime.registry(), domain, name, version);
        let (mut forms, mut next) = (Vec::new(), Some(find(i64::MAX)?));
        while let Some(form) = next.filter(|form| matches!(form.action, Action::Kernel(..))) {
            next = find(i64::from(form.form) - 1).filter(|older| older.form < form.form);
            forms.insert(0, Self(form));
        }
        Some(forms)
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.0.form
    }

    /// Whether `PLUGBAY_KERNEL_CHANNELS_LAST` means anything for it.
    pub fn can_be_channels_last(&self) -> bool {
        crate::kernels::can_be_channels_last(&self.0)
    }

    /// The JSON that a plugin gave with it, if it is a custom op.
    pub fn examples(&self) -> Option<&str> {
        self.0.custom.as_ref().map(|op| op.examples.as_str())
    }

    /// Whether an input of the node is host-valued.
    pub fn is_host_valued(&self, input: usize) -> bool {
        self.0.role(input) == Role::Host
    }

    /// A value of the kind that an attribute takes.
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.0.attributes.iter().find(|spec| spec.name == name).map(|spec| &spec.example)
    }

    /// Checks a node's attributes, and fills in the defaults.
    pub fn with(&self, attributes: &[(impl AsRef<str>, Attribute)]) -> Result<Use> {
        Op::new(Arc::clone(&self.0), attributes, 1).map(Use)
    }
}

/// An op with its attributes.
#[derive(Clone)]
pub struct Use(Op);

impl Use {
    /// The attributes that a kernel with these flags sees. They point into `self`.
    pub fn raw_attributes(&self, flags: u32) -> Vec<PlugbayAttribute> {
        self.0.raw_attributes_for(flags)
    }

    /// Whether a kernel sees this attribute.
    pub fn shows(&self, name: &str) -> bool {
        self.0.definition.attributes.iter().any(|spec| spec.shown && spec.name == name)
    }

    /// What the op's shape rule makes of these inputs. Sizes that it cannot tell are -1.
    pub fn infer(&self, inputs: &[Option<Array>]) -> Result<Vec<(DType, Vec<i64>)>> {
        self.0.definition.check_inputs(&inputs.iter().map(Option::is_some).collect::<Vec<_>>())?;
        fn operand(array: &Array) -> Operand<'_> {
            Operand { dtype: array.dtype(), shape: array.shape(), value: Some(array) }
        }
        let inputs: Vec<_> = inputs.iter().map(|input| input.as_ref().map(operand)).collect();
        let types = (self.0.definition.infer)(&Site { op: &self.0, inputs: &inputs })?;
        Ok(types.iter().map(|ty| (ty.dtype, ty.shape.to_vec())).collect())
    }
}

/// The most basic kernels that a device lacks to run an op on inputs like these. None means that
/// the op does not fall back. Nothing is launched.
pub fn missing_kernels(
    device: &Device,
    name: &str,
    inputs: &[Option<Array>],
    attributes: &[(&str, Attribute)],
) -> Result<BTreeSet<String>> {
    let op = Op::new(ops::find_named(device.registry(), name)?, attributes, 1)?;
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.target().fold(op, inputs);
    let mut builder = Builder::new(&fold);
    let mut value = |index, array: &Array| match op.definition.role(index) {
        Role::Host => builder.constant(array.clone()),
        _ => builder.input(Facts { ty: Some(Type::of(array)), ..Facts::default() }),
    };
    let values: Vec<_> = (inputs.iter().enumerate())
        .map(|(index, input)| input.as_ref().map(|array| value(index, array)))
        .collect();
    builder.apply(op, &values)?;
    let (program, mut missing) = (builder.program, BTreeSet::new());
    program.nodes.iter().try_for_each(|node| add_missing(device, &program, node, &mut missing))?;
    Ok(missing)
}

fn add_missing(
    device: &Device,
    program: &Program,
    node: &Node,
    missing: &mut BTreeSet<String>,
) -> Result<()> {
    let definition = &node.op.definition;
    for body in definition.control.iter().flat_map(|control| control.flow.bodies()) {
        body.nodes.iter().try_for_each(|part| add_missing(device, body, part, missing))?;
    }
    if runs_on(device.target(), program, node)? {
        return Ok(());
    }
    if let Some(rewrite) = definition.decompose
        && let Some(parts) = rewritten(device.target(), program, node, rewrite)?
    {
        return parts.nodes.iter().try_for_each(|part| add_missing(device, &parts, part, missing));
    }
    missing.insert(match definition.action {
        Action::Kernel(..) => node.op.to_string(),
        _ => "plugbay.Copy".into(),
    });
    Ok(())
}

/// One call of a kernel, or of a compiled part.
pub struct Launch {
    /// The index of its node among the plan's.
    pub node: usize,
    /// The kernel's op, or the part's name.
    pub name: String,
    /// Whether it is a compiled part.
    pub is_part: bool,
    /// How long it took.
    pub time: Duration,
}

/// Where the time of one run went.
pub struct Profile {
    /// What the run gave.
    pub outputs: Vec<Tensor>,
    /// Each launch, in order.
    pub launches: Vec<Launch>,
    /// Spent launching and waiting for a device, beyond what its own clock showed.
    pub latency: Duration,
    /// Spent on copies between the device and the CPU, within the run.
    pub transfers: Duration,
    /// All of those, and the host's own work.
    pub total: Duration,
}

/// Runs a plan, and waits for each launch.
pub fn profile(plan: &Plan, inputs: &[(&str, Tensor)]) -> Result<Profile> {
    let (profiler, start) = (Profiler::default(), Instant::now());
    let outputs = plan.run_profiled(inputs, &profiler)?;
    let total = start.elapsed();
    let samples = profiler.samples.into_inner().into_iter();
    let launches = samples.map(|it| Launch {
        node: it.origin,
        name: it.binding.name(),
        is_part: it.binding.op().definition.part.is_some(),
        time: it.time,
    });
    let launches = launches.collect();
    let (latency, transfers) = (profiler.latency.get(), profiler.transfers.get());
    Ok(Profile { outputs, launches, latency, transfers, total })
}
