//! Wrapper devices, which take whole ops and forward them to other devices.

use std::sync::Arc;

use super::tensor::Body;
use super::{Device, GradientEdge, Operation, Origin, Scope, Tensor, Tensors};
use crate::executor::{Use, compile};
use crate::ops::{Action, Arrange, Op, Type};
use crate::tensor::shape::UNKNOWN;
use crate::{Attribute, Code, Error, Result};

/// What a wrapper device does with each op. [`Device::wrap`] makes the device.
///
/// A tensor on a wrapper has one part on each of its members. One that is copied in goes to every
/// member, and one can be copied out only if there is a single member.
pub trait Wrapper: Send + Sync + 'static {
    /// Runs a call, and gives each member's outputs. No tape or trace sees what it does meanwhile.
    fn call(&self, call: &Call<'_>) -> Result<Vec<Vec<Tensor>>>;

    /// Whether a function comes as one call, planned for whichever device runs it. If not, or under
    /// a tape, it comes op by op.
    fn takes_functions(&self) -> bool {
        false
    }
}

/// Runs a call on some device.
pub(crate) type Work<'a> = dyn Fn(&Device, &[Option<&Tensor>]) -> Result<Vec<Tensor>> + Sync + 'a;

/// An op, or a whole function, that a [`Wrapper`] is asked to run.
pub struct Call<'a> {
    op: Option<&'a Op>,
    origin: Origin<'a>,
    members: &'a [Device],
    inputs: &'a [Option<&'a Tensor>],
    work: &'a Work<'a>,
}

impl Call<'_> {
    /// The op's name, after its domain if that is not ONNX's. `None` for a function.
    pub fn op(&self) -> Option<String> {
        self.op.map(Op::to_string)
    }

    /// The op's attributes, with their defaults.
    pub fn attributes(&self) -> Vec<(&str, &Attribute)> {
        self.op.iter().flat_map(|op| op.named_attributes()).collect()
    }

    /// The node of a function that the op stands for, as messages name it.
    pub fn node(&self) -> Option<&str> {
        self.origin.label.map(|label| &**label)
    }

    /// The devices that the wrapper was made with.
    pub fn members(&self) -> &[Device] {
        self.members
    }

    /// One member's part of each input, or `None` for an optional input that is left out.
    ///
    /// # Panics
    /// If there is no such member.
    pub fn inputs(&self, member: usize) -> Vec<Option<&Tensor>> {
        assert!(member < self.members.len(), "the wrapper has no member {member}");
        (self.inputs.iter())
            .map(|input| input.map(|tensor| tensor.parts().map_or(tensor, |parts| &parts[member])))
            .collect()
    }

    /// Runs it on one member, with that member's inputs.
    ///
    /// # Panics
    /// If there is no such member.
    pub fn forward(&self, member: usize) -> Result<Vec<Tensor>> {
        self.run(&self.members[member], &self.inputs(member))
    }

    /// Runs it on any device, to which the inputs are copied.
    pub fn run(&self, device: &Device, inputs: &[Option<&Tensor>]) -> Result<Vec<Tensor>> {
        super::Placement::Copy.scope(|| (self.work)(device, inputs))
    }

    pub(crate) fn is_elementwise(&self) -> bool {
        self.op
            .is_some_and(|op| matches!(op.definition.action, Action::Kernel(Arrange::Broadcast, _)))
    }

    pub(crate) fn is_pure(&self) -> bool {
        self.op.is_some_and(|op| op.definition.pure)
    }

    /// As [`forward`](Self::forward) but, for a node of a function, with the kernels that a plan
    /// would have: chosen by its sizes, and prepared with its constants. Also names those kernels.
    pub(crate) fn forward_as_planned(&self, member: usize) -> Result<(Vec<Tensor>, Vec<String>)> {
        let device = &self.members[member];
        let Some((program, node)) = self.origin.planned.filter(|_| !device.is_wrapper()) else {
            return Ok((self.forward(member)?, Vec::new()));
        };
        let (program, variables) = program.isolate(node);
        let (executable, decisions) =
            compile(device.target(), program, Use::Op, false, &|node| node.op.to_string())?;
        let given = self.inputs(member);
        let inputs =
            variables.iter().filter_map(|&index| given[index]).map(|input| input.to_datum(device));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = executable.run(&device.context(), inputs)?.outputs;
        let outputs =
            outputs.into_iter().map(|datum| device.finish(datum)).collect::<Result<_>>()?;
        Ok((outputs, decisions.into_iter().flat_map(|decision| decision.kernels).collect()))
    }
}

/// What makes a device a wrapper.
#[derive(Clone)]
pub(super) struct Wrapping {
    pub name: String,
    pub members: Vec<Device>,
    pub wrapper: Arc<dyn Wrapper>,
}

impl Device {
    /// Makes a device that hands each op to `wrapper`, which runs it on `members`.
    pub fn wrap(name: &str, members: &[Self], wrapper: impl Wrapper) -> Result<Self> {
        if members.is_empty() {
            return Err(Error::invalid("a wrapper device needs at least one member"));
        }
        let (name, members, wrapper) = (name.into(), members.into(), Arc::new(wrapper));
        Ok(Self::of_wrapping(Wrapping { name, members, wrapper }))
    }

    /// The devices that it wraps. A plugin's device has none.
    pub fn members(&self) -> &[Self] {
        self.wrapping().map_or(&[], |wrapping| &wrapping.members)
    }

    /// Makes a tensor on this wrapper from a part for each member, which is copied there if need be.
    /// The parts have one dtype and rank, and may differ in size.
    pub fn pack(&self, parts: &[&Tensor]) -> Result<Tensor> {
        let (scope, members) = (Scope::current(), self.members());
        if scope.traces() {
            return Err(not_in_traces());
        }
        if members.is_empty() || parts.len() != members.len() {
            let (count, given) = (members.len(), parts.len());
            return Err(Error::invalid(format!(
                "{self:?} has {count} members and was given {given} parts; pack one for each member of a wrapper"
            )));
        }
        let parts = parts.iter().zip(members).map(|(part, member)| scope.copy(part, member));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let backward = |_: &[Tensor], gradients: &[Tensor]| {
            Ok(gradients[0].unpack()?.into_iter().map(Some).collect())
        };
        let edge = Arc::new(GradientEdge { keeps: false, backward: Box::new(backward) });
        let packed = self.wrapped(parts.clone())?;
        Ok(scope.edge(&edge, &parts.iter().collect::<Vec<_>>(), vec![packed])?.swap_remove(0))
    }

    /// A tensor here whose part on each member `make` gives.
    pub(super) fn broadcast(&self, make: impl Fn(&Self) -> Result<Tensor>) -> Result<Tensor> {
        self.wrapped(self.members().iter().map(make).collect::<Result<_>>()?)
    }

    /// There is one part on each member.
    fn wrapped(&self, parts: Vec<Tensor>) -> Result<Tensor> {
        let mut ty: Type = parts[0].ty();
        for part in &parts[1..] {
            if part.dtype() != ty.dtype || part.shape().len() != ty.shape.len() {
                return Err(Error::invalid(format!(
                    "the parts of a tensor on {self:?} must have one dtype and rank, but are {:?} and {part:?}",
                    parts[0]
                )));
            }
            let differing =
                ty.shape.iter_mut().zip(part.shape()).filter(|(size, own)| *size != *own);
            differing.for_each(|(size, _)| *size = UNKNOWN);
        }
        Ok(Tensor::new(Body::Wrapped(Arc::new((ty, parts))), self))
    }

    /// Whether this is a wrapper that takes functions whole.
    pub(crate) fn takes_functions(&self) -> bool {
        self.wrapping().is_some_and(|wrapping| wrapping.wrapper.takes_functions())
    }

    /// Hands a function that has `outputs` outputs to this wrapper. Its inputs are here.
    pub(crate) fn hand_over_function(
        &self,
        inputs: &[Option<&Tensor>],
        outputs: usize,
        work: &Work<'_>,
    ) -> Result<Tensors> {
        let (origin, members) = (Origin::default(), self.members());
        self.hand_over(&Call { op: None, origin, members, inputs, work }, outputs)
    }

    fn hand_over(&self, call: &Call<'_>, outputs: usize) -> Result<Tensors> {
        let wrapping = self.wrapping().expect("only wrappers are handed calls");
        let results = Scope::default().enter(|| wrapping.wrapper.call(call))?;
        let members = &wrapping.members;
        if results.len() != members.len() || results.iter().any(|result| result.len() != outputs) {
            let counts: Vec<_> = results.iter().map(Vec::len).collect();
            let message = format!(
                "the wrapper {self:?} must give {outputs} outputs for each of {} members, but gave {counts:?}",
                members.len()
            );
            return Err(Error::new(Code::Internal, message));
        }
        let parts = |index: usize| {
            results.iter().zip(members).map(move |(result, member)| result[index].moved(member))
        };
        (0..outputs).map(|index| self.wrapped(parts(index).collect::<Result<_>>()?)).collect()
    }
}

impl Operation<'_> {
    #[inline(never)]
    pub(super) fn execute_wrapped(&self) -> Result<Tensors> {
        let Self { device, inputs, origin, .. } = *self;
        let op = &**self.op();
        let work = |device: &Device, inputs: &[Option<&Tensor>]| {
            Ok(Scope::default().apply(device, op, inputs, origin)?.into_vec())
        };
        let call = Call { op: Some(op), origin, members: device.members(), inputs, work: &work };
        device.hand_over(&call, op.outputs)
    }
}

impl Tensor {
    /// The parts of a tensor on a wrapper device, one on each member.
    pub fn unpack(&self) -> Result<Vec<Self>> {
        let scope = Scope::current();
        if scope.traces() {
            return Err(not_in_traces());
        }
        let Some(parts) = self.parts() else {
            return Err(Error::invalid(format!(
                "{self:?} is not on a wrapper, so it has no parts"
            )));
        };
        let device = self.device().clone();
        let backward = move |_: &[Self], gradients: &[Self]| {
            Ok(vec![Some(device.pack(&gradients.iter().collect::<Vec<_>>())?)])
        };
        let edge = Arc::new(GradientEdge { keeps: false, backward: Box::new(backward) });
        scope.edge(&edge, &[self], parts.to_vec())
    }
}

fn not_in_traces() -> Error {
    let message = "a function runs on one device, so it cannot pack, unpack or all-reduce; \
                   do that outside the trace, and call the function on the wrapper";
    Error::new(Code::FailedPrecondition, message)
}
