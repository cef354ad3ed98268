//! One problem, with its answers and a way to lay it out: put on a device, run, and judged.

use plugbay::probe::Use;
use plugbay::{Array, Attribute, Code, DType, Result};
use plugbay_api::raw::{PLUGBAY_KERNEL_DEFINES_OUTPUTS, PLUGBAY_KERNEL_FAULTS};

use super::elements::count;
use super::guarded::{Guarded, Start};
use super::judge;
use super::launch::{Argument, Launcher, Made, Node, Request};
use super::layout::Order;
use super::problem::Problem;
use super::reference::Answer;
use crate::device::driver::Stream;
use crate::{Stop, Verdict};

/// How a problem is laid out and presented.
#[derive(Clone, Default)]
pub(super) struct Plan {
    /// For each input, and then for the outputs. Those past the end are dense.
    pub orders: Vec<Order>,
    pub offsets: Offsets,
    /// The input whose memory is also output 0.
    pub in_place: Option<usize>,
    /// A bit for each input that `create` gets with its data.
    pub constants: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Offsets {
    Zero,
    #[default]
    Aligned,
    /// Aligned only to an element, and different for each argument.
    Odd,
    /// As `Odd`, with all the inputs in one allocation.
    Shared,
}

impl Plan {
    pub fn order(&self, argument: usize) -> Order {
        self.orders.get(argument).copied().unwrap_or(Order::Dense)
    }

    fn start(&self, argument: usize) -> Start {
        match self.offsets {
            Offsets::Zero => Start::Zero,
            Offsets::Aligned => Start::Aligned,
            Offsets::Odd | Offsets::Shared => Start::Odd(1 + 2 * argument),
        }
    }

    fn is_constant(&self, input: usize) -> bool {
        self.constants.unbounded_shr(input as u32) & 1 == 1
    }
}

pub(super) struct Trial {
    /// Its spoiler, if it has one, has taken the input's place.
    pub problem: Problem,
    pub op: Use,
    pub answers: Vec<Answer>,
    pub plan: Plan,
}

/// A trial whose arguments are on the device, or queued to be.
pub(super) struct Staged<'a> {
    trial: &'a Trial,
    request: Request,
}

impl Trial {
    /// Whether the host would call a kernel at all.
    pub fn has_work(&self) -> bool {
        self.answers
            .iter()
            .any(|answer| answer.described.contains(&-1) || count(&answer.described) > 0)
    }

    fn inputs(&self) -> impl Iterator<Item = (usize, &Array)> {
        self.problem
            .inputs
            .iter()
            .enumerate()
            .filter_map(|(index, input)| Some((index, input.as_ref()?)))
    }

    /// What a node that is prepared without sizes is still specific to.
    pub fn signature(&self) -> String {
        let inputs =
            self.problem.inputs.iter().map(|x| x.as_ref().map(|x| (x.dtype(), x.shape().len())));
        let outputs = self.answers.iter().map(|answer| (answer.dtype, answer.described.len()));
        format!(
            "{:?}",
            (inputs.collect::<Vec<_>>(), outputs.collect::<Vec<_>>(), &self.problem.attributes)
        )
    }

    /// The node as `supports` sees it: with its sizes and host values, or without.
    pub fn preview(&self, sizes_known: bool) -> Request {
        let describe = |dtype, shape: &[i64]| {
            Argument::Described(
                dtype,
                if sizes_known { shape.into() } else { vec![-1; shape.len()] },
            )
        };
        let mut inputs = vec![Argument::Absent; self.problem.inputs.len()];
        for (index, array) in self.inputs() {
            inputs[index] = match self.problem.is_host_valued(index) {
                true if sizes_known => Argument::Host(array.clone()),
                true => Argument::Described(array.dtype(), array.shape().into()),
                false if self.plan.is_constant(index) => {
                    Argument::Described(array.dtype(), array.shape().into())
                }
                false => describe(array.dtype(), array.shape()),
            };
        }
        let outputs = self.answers.iter().map(|answer| describe(answer.dtype, &answer.described));
        Request { inputs, outputs: outputs.collect(), ..Request::default() }
    }

    /// Asks the kernel, and gives its reason if it declines.
    pub fn refusal(
        &self,
        launcher: &Launcher,
        stream: &Stream,
        sizes_known: bool,
    ) -> Result<Option<String>, Stop> {
        match launcher.ask(stream, &self.op, &self.preview(sizes_known)) {
            Ok(()) => Ok(None),
            Err(error) if error.code() == Code::Unimplemented => Ok(Some(error.to_string())),
            Err(error) => Err(Stop::fail(
                "supports to accept the node, or to decline it with UNIMPLEMENTED",
                format_args!("{}: {error}", crate::case::spelled(error.code())),
            )),
        }
    }

    pub fn stage(&self, launcher: &Launcher, stream: &Stream) -> Result<Staged<'_>> {
        let (plan, mut request) = (&self.plan, self.preview(true));
        let on_device: Vec<_> = (self.inputs())
            .filter(|(index, _)| {
                !self.problem.is_host_valued(*index) && plan.in_place != Some(*index)
            })
            .collect();
        let shared = plan.offsets == Offsets::Shared;
        for group in on_device.chunks(if shared { usize::MAX } else { 1 }) {
            let name = if shared {
                "the inputs' allocation".into()
            } else {
                format!("input {}", group[0].0)
            };
            let arrays: Vec<_> =
                group.iter().map(|&(at, x)| (x, plan.order(at), plan.start(at))).collect();
            for ((index, _), tensor) in group.iter().zip(Guarded::inputs(stream, name, &arrays)?) {
                request.inputs[*index] = Argument::Data(tensor);
            }
        }
        let placed =
            if launcher.has(PLUGBAY_KERNEL_DEFINES_OUTPUTS) { &[][..] } else { &self.answers };
        for (index, answer) in placed.iter().enumerate() {
            let (at, donor) = (request.inputs.len(), plan.in_place.filter(|_| index == 0));
            let content = donor.map(|input| &self.problem.input(input).bytes()[..]);
            let (ty, layout) =
                ((answer.dtype, answer.values.shape()), (plan.order(at), plan.start(at + index)));
            let tensor = Argument::Data(Guarded::output(
                stream,
                format!("output {index}"),
                ty,
                layout,
                content,
            )?);
            if let Some(input) = donor {
                (request.inputs[input], request.in_place) = (tensor.clone(), 1 << input);
            }
            request.outputs[index] = tensor;
        }
        if launcher.has(PLUGBAY_KERNEL_FAULTS) {
            let (name, layout) = ("the fault word".into(), (Order::Dense, plan.start(0)));
            request.fault =
                Some(Guarded::output(stream, name, (DType::U32, &[]), layout, Some(&[0; 4]))?);
        }
        Ok(Staged { trial: self, request })
    }

    /// Adds to a failure which call it was.
    pub fn explain(&self, stop: Stop) -> Stop {
        let Stop::Fail { expected, happened } = stop else { return stop };
        let mut parts = Vec::new();
        let mut tensor = |name: String, dtype, shape: &[i64], at| {
            let order = self.plan.order(at);
            let strides = match order {
                Order::Dense => String::new(),
                _ => format!(" with strides {:?}", order.strides(shape)),
            };
            parts.push(format!("{name} {dtype}{shape:?}{strides}"));
        };
        for (index, array) in self.inputs() {
            let role = if self.plan.is_constant(index) { "constant input" } else { "input" };
            tensor(format!("{role} {index}"), array.dtype(), array.shape(), index);
        }
        for (index, answer) in self.answers.iter().enumerate() {
            tensor(
                format!("output {index}"),
                answer.dtype,
                answer.values.shape(),
                self.problem.inputs.len(),
            );
        }
        let shown = self.problem.attributes.iter().filter(|(name, _)| self.op.shows(name));
        parts.extend(shown.map(|(name, value)| match value {
            Attribute::Int(value) => format!("{name} = {value}"),
            Attribute::Float(value) => format!("{name} = {value:?}"),
            Attribute::String(text) => format!("{name} = \"{}\"", text.escape_ascii()),
            Attribute::Ints(values) => format!("{name} = {values:?}"),
            Attribute::Floats(values) => format!("{name} = {values:?}"),
            _ => name.clone(),
        }));
        parts.extend(self.plan.in_place.map(|input| format!("input {input} in place")));
        parts.extend(match self.plan.offsets {
            Offsets::Odd => Some("offsets aligned only to an element".into()),
            Offsets::Shared => Some("the inputs in one allocation".into()),
            _ => None,
        });
        Stop::fail(format_args!("{expected}, in a call with {}", parts.join(", ")), happened)
    }
}

impl Staged<'_> {
    /// Has the kernel prepare the node, and takes away the constants that it consumed.
    pub fn prepare<'k>(
        &mut self,
        launcher: &'k Launcher,
        stream: &Stream,
        sizes_known: bool,
    ) -> Result<Node<'k>, Stop> {
        let mut request = self.trial.preview(sizes_known);
        for (index, input) in self.request.inputs.iter().enumerate() {
            if self.trial.plan.is_constant(index) {
                request.inputs[index] = input.clone();
            }
        }
        let mut node = launcher.prepare(stream, &self.trial.op, &request)?;
        for tensor in &mut node.retained {
            tensor.collect(stream)?;
            *tensor = tensor.settled(stream)?;
        }
        // As in the host, a bit for an input that was not lent means nothing.
        for (index, input) in request.inputs.iter().enumerate().take(64) {
            let Argument::Data(tensor) = input else { continue };
            tensor.check_unchanged(stream)?;
            if node.consumed >> index & 1 == 1 {
                tensor.spoil(stream)?;
                self.request.inputs[index] =
                    Argument::Described(tensor.place.dtype, tensor.place.shape.clone());
            }
        }
        Ok(node)
    }

    /// Gives another staging of the trial the constants that `prepare` left this one with.
    pub fn share_constants(&self, other: &mut Self) {
        for index in (0..self.request.inputs.len()).filter(|&at| self.trial.plan.is_constant(at)) {
            other.request.inputs[index] = self.request.inputs[index].clone();
        }
    }

    pub fn compute(&self, node: &Node<'_>, stream: &Stream) -> (Made, Result<()>) {
        node.compute(stream, &self.request)
    }

    /// Records the call while its inputs hold poison, and then judges two replays on the real ones.
    pub fn replay(&self, node: &Node<'_>, stream: &Stream) -> Verdict {
        fn data(list: &[Argument]) -> impl Iterator<Item = &Guarded> {
            list.iter()
                .filter_map(|it| if let Argument::Data(tensor) = it { Some(tensor) } else { None })
        }
        let Request { inputs, outputs, fault, .. } = &self.request;
        data(inputs).try_for_each(|input| input.spoil(stream))?;
        let untouched =
            data(outputs).map(|output| output.settled(stream)).collect::<Result<Vec<_>>>()?;
        let (recording, (made, returned)) = stream.capture(|| self.compute(node, stream))?;
        returned.map_err(|error| Stop::fail("a recordable kernel to be recorded", error))?;
        if untouched.iter().any(|output| output.check_unchanged(stream).is_err()) {
            return Err(Stop::fail(
                "a call that is recorded to have no effect",
                "it wrote to an output",
            ));
        }
        for _ in 0..2 {
            data(inputs).chain(data(outputs)).chain(fault).try_for_each(|it| it.restore(stream))?;
            stream.replay(&recording)?;
            self.verify(node, stream, (made.clone(), Ok(()))).map_err(|stop| match stop {
                Stop::Fail { expected, happened } => {
                    Stop::fail(format_args!("{expected}, on a replay"), happened)
                }
                skip => skip,
            })?;
        }
        Ok(())
    }

    /// Waits for the call's work, and holds all that it touched to the contract.
    pub fn verify(
        &self,
        node: &Node<'_>,
        stream: &Stream,
        (made, returned): (Made, Result<()>),
    ) -> Verdict {
        let Self { trial, request } = self;
        stream.finish()?;
        // With `remote.v1`, an error may be left on the memory that the call was to write.
        if let Some(spoiler) = &trial.problem.spoiler
            && stream.device.extension("remote.v1").is_some()
            && let Some(Argument::Data(output)) = request.outputs.first()
            && let Err(error) = output.fetch(stream)
        {
            return judge::report("read", spoiler, Err(error), 0);
        }
        let mut outputs = vec![None; trial.answers.len()];
        let placed =
            request.outputs.iter().enumerate().filter_map(|(index, output)| match output {
                Argument::Data(tensor) => Some((Some(index), tensor)),
                _ => None,
            });
        for (index, tensor) in placed.chain(made.iter().map(|(index, tensor)| (*index, tensor))) {
            let values = tensor.collect(stream)?;
            index.into_iter().for_each(|index| outputs[index] = Some(values.clone()));
        }
        for (index, input) in request.inputs.iter().enumerate() {
            if let Argument::Data(tensor) = input
                && trial.plan.in_place != Some(index)
            {
                tensor.check_unchanged(stream)?;
            }
        }
        node.retained.iter().try_for_each(|tensor| tensor.check_unchanged(stream))?;
        let word = request.fault.as_ref().map(|word| word.collect(stream)).transpose()?;
        let fault = word.map_or(0, |word| word.to_f64()[0] as u32);
        judge::outcome(trial, returned, fault, &outputs)
    }
}
