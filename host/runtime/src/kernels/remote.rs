//! The calls of `remote.v1` that hand a whole model to another host, and run it there.

use std::borrow::Cow;
use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::{self, Growable, PlugbayRemote, PlugbayStr, PlugbayTensor};

use super::compiler::{unregistered, with_sink};
use super::launch::{Argument, Callee, Made, Request};
use super::{Binding, Datum, OpContext, Target};
use crate::ops::{Facts, Op, Operand};
use crate::plugin::cancellation;
use crate::tensor::View;
use crate::{Array, Code, DType, Error, Result};

/// A model, as it crosses the ABI.
pub(crate) struct RemoteModel<'a> {
    pub model: Vec<u8>,
    pub weights: Vec<(String, Array)>,
    pub inputs: Vec<&'a str>,
    /// `PLUGBAY_MODEL_` flags.
    pub flags: u32,
    pub precision: DType,
}

/// A model that another host has planned.
pub(crate) struct RemotePlan {
    table: PlugbayRemote,
    binding: Arc<Binding>,
}

/// Opening the device checked that each is filled.
fn slot<F>(slot: Option<F>) -> F {
    slot.expect("remote.v1 has every slot")
}

impl RemotePlan {
    /// The device has `remote.v1`. A weight for which `is_omitted` holds is only described.
    pub(crate) fn new(
        device: &Target,
        model: &RemoteModel<'_>,
        is_omitted: impl Fn(&Array) -> bool,
    ) -> Result<Self> {
        let (instance, table) = (&device.queue().instance, slot(device.queue().instance.remote));
        instance.ready()?;
        let describe = |(_, array): &(_, Array)| {
            let operand = Operand { dtype: array.dtype(), shape: array.shape(), value: None };
            let data = if is_omitted(array) { ptr::null() } else { array.try_bytes()?.as_ptr() };
            let flags = raw::PLUGBAY_TENSOR_CONTIGUOUS | raw::PLUGBAY_TENSOR_CONSTANT;
            Ok(PlugbayTensor { flags, data: data.cast_mut().cast(), ..operand.describe() })
        };
        let tensors = model.weights.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let weight = |((name, _), tensor): (&(String, _), &PlugbayTensor)| raw::PlugbayWeight {
            name: name.as_str().into(),
            tensor,
            ..Growable::EMPTY
        };
        let weights: Vec<_> = model.weights.iter().zip(&tensors).map(weight).collect();
        let weights: Vec<_> = weights.iter().map(ptr::from_ref).collect();
        let inputs: Vec<PlugbayStr> = model.inputs.iter().map(|&name| name.into()).collect();
        let lent = raw::PlugbayModel {
            model: PlugbayStr::new(&model.model),
            weights: weights.as_ptr(),
            inputs: inputs.as_ptr(),
            weight_count: weights.len() as u32,
            input_count: inputs.len() as u32,
            flags: model.flags,
            precision: model.precision.into(),
            ..Growable::EMPTY
        };
        let slots = raw::PlugbayKernel { destroy: table.destroy, ..Growable::EMPTY };
        let kernel = Arc::new(unregistered(&instance.kind.plugin, slots, "a model's run"));
        let callee =
            Callee::new(&kernel, &Op::part([], vec![Facts::default()], ())?, device.queue());
        let callee = callee.expect("it names no native interface");
        let (stop, mut handle, _inside) = (cancellation(), ptr::null_mut(), instance.enter("plan"));
        // SAFETY: the context, and all that the model points to, outlive the call. The callee's
        // `destroy` is the slot that takes the plan, and its `compute` is never called.
        let binding = unsafe {
            instance.check(slot(table.plan)(instance.handle, stop.raw(), &lent, &mut handle))?;
            Binding::adopt(callee, &format!("the model on {}", instance.name), handle, Vec::new())
        };
        Ok(Self { table, binding: Arc::new(binding) })
    }

    /// How each node runs, as JSON.
    pub(crate) fn report(&self) -> Result<Vec<u8>> {
        let (instance, mut json) = (&self.binding.callee.queue.instance, Vec::new());
        instance.ready()?;
        let (report, plan) = (slot(self.table.report), self.binding.state());
        // SAFETY: the plan is alive, and the sink outlives the call.
        with_sink(&mut json, |sink| unsafe { instance.check(report(plan, sink)) }).map(|()| json)
    }

    /// The inputs are on its device.
    pub(crate) fn run(
        &self,
        context: &OpContext<'_>,
        inputs: &[Datum],
        outputs: usize,
    ) -> Result<Vec<View>> {
        let input = |datum| context.view(Datum::source(datum)).map(Cow::into_owned);
        let inputs = inputs.iter().map(|datum| Ok(Argument::Data(Cow::Owned(input(datum)?))));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let unknown = Vec::from_iter((0..outputs).map(|_| Argument::Absent));
        let queue = context.device.queue();
        let request =
            Request { inputs: &inputs, outputs: &unknown, defines: true, ..Request::on(queue) };
        let (run, plan, stop) = (slot(self.table.run), self.binding.state(), cancellation());
        let mut made = Made::new();
        // SAFETY: the request suits `run`, and the flag outlives the call.
        context.observe(&self.binding, || unsafe {
            self.binding.callee.call(&request, &mut made, |call| run(plan, stop.raw(), call))
        })?;
        made.retain(|it| it.0.is_some());
        made.sort_by_key(|it| it.0);
        if made.len() != outputs {
            let error = Error::new(Code::Internal, "its run did not define every output");
            return Err(self.binding.callee.kernel.plugin.blame(error));
        }
        Ok(made.into_iter().map(|it| it.1).collect())
    }
}
