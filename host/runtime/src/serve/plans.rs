//! A session's models: their weights as they arrive, their plans, and runs of those.

use std::borrow::Cow;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use bytes::Bytes;

use super::buffers::Buffers;
use super::ops::described;
use super::protocol::{self, MOST_READ, Reply, Run, Tensor, Weight, decode_dtype};
use crate::device::{Charge, Quota};
use crate::formats::onnx;
use crate::planner::encode_report;
use crate::tensor::{Batch, four_bit};
use crate::{Array, Code, DType, Device, Error, Plan, PlanOptions, Precision, Result, escape};

/// About what the host keeps for a node or a weight, beyond their data.
const OVERHEAD: u64 = 1024;

#[derive(Default)]
pub(super) struct Plans {
    /// By the plan that they are for.
    weights: HashMap<u64, Arrived>,
    planned: HashMap<u64, Planned>,
}

/// The weights of a plan that is to come.
struct Arrived {
    /// The first that could not be taken spoils the plan.
    arrays: Result<Vec<(String, Array)>>,
    /// Those that came without their data.
    omitted: Arc<Batch>,
    charges: Vec<Charge>,
}

struct Planned {
    plan: Plan,
    outputs: usize,
    is_dry: bool,
    _charges: Vec<Charge>,
}

impl Plans {
    pub(super) fn free(&mut self, id: u64) {
        self.weights.remove(&id);
        self.planned.remove(&id);
    }

    /// It fails only if there is no room to note that it has.
    pub(super) fn add_weight(
        &mut self,
        quota: &Arc<Quota>,
        Weight { name, tensor, plan }: Weight,
        data: Result<Bytes>,
    ) -> Result<()> {
        let Arrived { arrays, omitted, charges } = match self.weights.entry(plan) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (omitted, charges) = (Batch::new(true), vec![quota.charge(OVERHEAD)?]);
                new.insert(Arrived { arrays: Ok(Vec::new()), omitted, charges })
            }
        };
        let array = || {
            charges.push(quota.charge(OVERHEAD + name.len() as u64)?);
            let array = weight(&tensor.unwrap_or_default(), data?, omitted)?;
            // Code that cannot fail is given zeros in place of data that never came.
            charges.extend(array.pending().map(|it| quota.charge(it.size as u64)).transpose()?);
            Ok::<_, Error>(array)
        };
        let added = arrays.as_mut().ok().map(|arrays| (arrays, array()));
        match added {
            Some((arrays, Ok(array))) => arrays.push((name, array)),
            Some((_, Err(error))) => {
                *arrays = Err(error.context(format_args!("the weight {}", escape::name(&name))));
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn plan(
        &mut self,
        (device, quota): (&Device, &Arc<Quota>),
        request: protocol::Plan,
        model: Result<Bytes>,
    ) -> Result<()> {
        let protocol::Plan { id, inputs, strict, dry, precision } = request;
        let none =
            || Arrived { arrays: Ok(Vec::new()), omitted: Batch::new(true), charges: vec![] };
        let Arrived { arrays, omitted, mut charges } =
            self.weights.remove(&id).unwrap_or_else(none);
        let (weights, model) = (arrays?, model?);
        if id == 0 || self.planned.contains_key(&id) {
            return Err(Error::new(Code::AlreadyExists, format!("the id {id} is not free")));
        } else if !dry && !omitted.survivors().is_empty() {
            return Err(Error::invalid("a weight has no data, and the plan is not a dry one"));
        }
        if device.target().is_remote() {
            // They will be in yet another process, which has no quota.
            charges.push(quota.charge(weights.iter().map(|(_, it)| it.size() as u64).sum())?);
        }
        // With no file, there is nothing beside it: a model that names external data is refused.
        let (mut module, _, _) = onnx::decode(&model).map_err(|error| {
            let message = error.message().replacen("<bytes>", "the model that was sent", 1);
            error.with_message(message)
        })?;
        drop(model);
        let nodes: usize = module.graphs().iter().map(|graph| graph.nodes.len()).sum();
        charges.push(quota.charge(OVERHEAD * (1 + nodes as u64))?);
        module.graph.initializers.extend(weights);
        let mut declared: HashMap<_, _> =
            module.graph.inputs.iter().map(|it| (&it.name, it)).collect();
        let input = |name: &String| {
            let unknown = || Error::invalid(format!("the model has no further input {name:?}"));
            declared.remove(name).cloned().ok_or_else(unknown)
        };
        let inputs = inputs.iter().map(input).collect::<Result<_>>()?;
        let precision = match decode_dtype(precision) {
            DType::F16 => Precision::Float16,
            DType::BF16 => Precision::BFloat16,
            _ => Precision::Float32,
        };
        let (options, outputs) =
            (PlanOptions { strict, precision, ..Default::default() }, module.graph.outputs.len());
        let plan = Plan::new(Cow::Owned(module), inputs, device, &options, dry);
        let plan = omitted.check().and(plan)?;
        self.planned.insert(id, Planned { plan, outputs, is_dry: dry, _charges: charges });
        Ok(())
    }

    fn get(&self, id: u64) -> Result<&Planned> {
        let unknown = || Error::new(Code::NotFound, format!("this session has no plan {id}"));
        self.planned.get(&id).ok_or_else(unknown)
    }

    pub(super) fn report(&self, id: u64) -> Result<Bytes> {
        Ok(encode_report(self.get(id)?.plan.nodes()).into())
    }

    pub(super) fn run(&self, device: &Device, buffers: &mut Buffers, run: &Run) -> Result<Reply> {
        let Planned { plan, outputs, is_dry, .. } = self.get(run.plan)?;
        if *is_dry {
            return Err(Error::new(Code::FailedPrecondition, "a dry plan cannot be run"));
        } else if *outputs != run.outputs.len() {
            return Err(Error::invalid(format!(
                "the model has {outputs} outputs, not {}",
                run.outputs.len()
            )));
        }
        let input = |it| Ok(device.tensor(buffers.view(&device.context(), it)?));
        let inputs = run.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let results = plan.call(&Vec::from_iter(&inputs))?;
        let (mut reply, mut sent) = (Reply::default(), Vec::new());
        let mut room = run.most_data.min(MOST_READ as u64) as usize;
        for (output, result) in run.outputs.iter().zip(results) {
            let view = result.concrete()?.0;
            let size = view.layout.count() as usize * view.dtype.size();
            // One that cannot be read gives its error when the client asks for it.
            let array = (output.in_data && size <= room).then(|| result.to_array().ok()).flatten();
            let in_data = array.is_some();
            reply.tensors.push(Tensor { in_data, ..described(view.dtype, view.shape()) });
            sent.extend(array.inspect(|_| room -= size).map(|array| array.bytes().clone()));
            buffers.define(output.buffer, view.clone())?;
        }
        reply.data = if let [only] = &sent[..] { only.clone() } else { sent.concat().into() };
        Ok(reply)
    }
}

fn weight(tensor: &Tensor, data: Bytes, omitted: &Arc<Batch>) -> Result<Array> {
    let dtype = decode_dtype(tensor.dtype);
    if !DType::ALL.contains(&dtype) && four_bit::to_onnx(dtype).is_none() {
        return Err(Error::invalid(format!("no weight has {dtype}")));
    } else if tensor.in_data {
        return Array::stored(dtype, &tensor.shape, data);
    }
    let size = four_bit::stored_size(dtype, &tensor.shape)?;
    let needed =
        || Err(Error::new(Code::FailedPrecondition, "the plan depends on a weight's data"));
    Ok(Array::later(dtype, &tensor.shape, omitted.add(size, 0, needed)))
}
