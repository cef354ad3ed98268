//! The extension `remote.v1`: models that the other host plans and runs.
//!
//! Only the host calls the `extern` functions, under the contract of the slot that each fills.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use plugbay_api::boundary::{borrow, destroy, guard, into_handle};
use plugbay_api::raw::*;
use plugbay_api::{Context, Error, Result};

use crate::arguments::{Argument, Call};
use crate::connection::unexpected;
use crate::kernels::Results;
use crate::protocol::{self, Body, MOST_READ, Run, Tensor, Weight, encode_dtype};
use crate::session::Session;

type Status = *mut PlugbayError;
type Handle = *mut c_void;

/// Before any output is known to be read, this much of them comes with the reply.
const FIRST_FETCH: u64 = 4 << 20;
/// An output comes with the reply for this many runs after it was last read.
const RUNS_REMEMBERED: u32 = 8;

pub(crate) static REMOTE: PlugbayRemote = PlugbayRemote {
    struct_size: PlugbayRemote::EMPTY.struct_size,
    status: Some(status),
    synchronize: Some(synchronize),
    read: Some(crate::device::read_within),
    plan: Some(plan),
    report: Some(report),
    run: Some(run),
    destroy: Some(destroy::<Plan>),
};

/// For how many more runs an output is expected to be read. Sending it with the run's reply saves a
/// round trip, but a decoder's cache, which is only fed back, must stay where it is.
#[derive(Default)]
pub(crate) struct Demand(AtomicU32);

impl Demand {
    pub(crate) fn note_read(&self) {
        self.0.store(RUNS_REMEMBERED, Ordering::Relaxed);
    }

    fn take(&self) -> bool {
        let less = |runs: u32| runs.checked_sub(1);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less).is_ok()
    }
}

struct Plan {
    /// A device is closed only after all that it made.
    session: &'static Session,
    id: u64,
    /// For each output, from the first run on.
    demands: OnceLock<Vec<Arc<Demand>>>,
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.session.connection.free(self.id, u64::MAX);
    }
}

unsafe extern "C" fn status(device: Handle) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<Session>(device).status() })
}

unsafe extern "C" fn synchronize(device: Handle, context: *const PlugbayContext) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<Session>(device).synchronize(Context::new(context)) })
}

unsafe extern "C" fn plan(
    device: Handle,
    context: *const PlugbayContext,
    model: *const PlugbayModel,
    out: *mut Handle,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let (session, context) = (borrow::<Session>(device), Context::new(context));
        let model = PlugbayModel::read(model);
        // If anything fails, dropping it frees the weights that were sent.
        let plan = Plan { session, id: session.connection.new_id(), demands: OnceLock::new() };
        for &weight in array(model.weights, model.weight_count.into()) {
            context.check()?;
            let weight = PlugbayWeight::read(weight);
            let value =
                Argument::new(weight.tensor).ok_or_else(|| Error::invalid("a weight is null"))?;
            let tensor = Some(Tensor { in_data: value.values().is_some(), ..value.described() });
            let weight = Weight { plan: plan.id, name: weight.name.text(), tensor };
            session.queue(Body::Weight(weight), value.values().unwrap_or_default())?;
        }
        let request = protocol::Plan {
            id: plan.id,
            inputs: array(model.inputs, model.input_count.into())
                .iter()
                .map(|it| it.text())
                .collect(),
            strict: model.flags & PLUGBAY_MODEL_STRICT != 0,
            dry: model.flags & PLUGBAY_MODEL_DRY != 0,
            precision: encode_dtype(model.precision.into()),
        };
        session.call(context, Body::Plan(request), model.model.bytes())?;
        out.write(into_handle(plan));
        Ok(())
    })
}

unsafe extern "C" fn report(plan: Handle, sink: *const PlugbayByteSink) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let Plan { session, id, .. } = borrow(plan);
        let json = session.call(Context::default(), Body::Report(*id), &[])?.data;
        let write = (*sink).write.expect("no slot is null");
        Error::check(write(sink, json.as_ptr().cast(), json.len() as u64))
    })
}

unsafe extern "C" fn run(
    plan: Handle,
    context: *const PlugbayContext,
    call: *const PlugbayCall,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<Plan>(plan).run(Context::new(context), &Call::new(call)) })
}

impl Plan {
    /// # Safety
    /// The call is on the plan's device.
    unsafe fn run(&self, context: Context<'_>, call: &Call<'_>) -> Result<()> {
        let (count, is_first) = (call.raw.output_count as usize, self.demands.get().is_none());
        let demands = self.demands.get_or_init(|| (0..count).map(|_| Arc::default()).collect());
        let results = Results::new(self.session, count);
        let wanted = |(output, demand): (Tensor, &Arc<Demand>)| Tensor {
            in_data: demand.take() || is_first,
            ..output
        };
        let run = Run {
            plan: self.id,
            // SAFETY: the caller's promise.
            inputs: call.inputs().iter().flatten().map(|input| unsafe { input.view() }).collect(),
            outputs: results.requested().into_iter().zip(demands).map(wanted).collect(),
            most_data: if is_first { FIRST_FETCH } else { MOST_READ as u64 },
        };
        let mut reply = self.session.call(context, Body::Run(run), &[])?;
        // SAFETY: the caller's promise.
        let outputs = unsafe { results.define(call, &reply.tensors)? };
        let is_shared = reply.tensors.iter().filter(|ty| ty.in_data).count() > 1;
        for (((size, buffer), ty), demand) in outputs.into_iter().zip(&reply.tensors).zip(demands) {
            let size = if ty.in_data { size } else { 0 };
            if size > reply.data.len() {
                return Err(unexpected("too little of an output"));
            }
            let bytes = reply.data.split_to(size);
            // One that is kept for long must not keep the others.
            let bytes = if is_shared { Bytes::copy_from_slice(&bytes) } else { bytes };
            buffer.inspect(|buffer| buffer.set_local(bytes, Some(Arc::clone(demand))));
        }
        Ok(())
    }
}
