//! Kernels that pass their nodes on to another host.
//!
//! Only the host calls the `extern` functions, under the contract of the slot that each fills.

use std::ffi::c_void;
use std::sync::Arc;

use bytes::Bytes;
use plugbay_api::boundary::{borrow, guard};
use plugbay_api::raw::*;
use plugbay_api::{Context, Error, Host, Registrar, Result};

use crate::arguments::{Argument, Call};
use crate::connection::{unexpected, without_loss};
use crate::protocol::{Body, Kernel, Op, Tensor, decode_dtype};
use crate::register::Lazy;
use crate::session::{Buffer, Session};

type Status = *mut PlugbayError;

struct State {
    /// Only its names and its form are set.
    op: Op,
    defines_outputs: bool,
    /// For a kernel on another plugin's device, the session that does its work.
    elsewhere: Option<Arc<Lazy<Session>>>,
}

/// Registers a kernel for one of the proxy's kinds of device or, with `elsewhere`, for another
/// plugin's, through `host.v1`.
pub(crate) fn register(
    registrar: &mut Registrar,
    kernel: &Kernel,
    kind: &str,
    elsewhere: Option<Arc<Lazy<Session>>>,
) -> Result<()> {
    let Kernel { domain, op, form, defines_outputs, selective, .. } = kernel;
    let dtypes: Vec<PlugbayDType> =
        kernel.dtypes.iter().map(|&it| decode_dtype(it).into()).collect();
    let is_own = elsewhere.is_none();
    let op = Op { domain: domain.clone(), name: op.clone(), form: *form, ..Op::default() };
    let table = PlugbayKernel {
        domain: domain.as_str().into(),
        op: kernel.op.as_str().into(),
        form: *form,
        flags: PLUGBAY_KERNEL_UNARRANGED
            | if is_own { PLUGBAY_KERNEL_STRIDED } else { 0 }
            | if *defines_outputs { PLUGBAY_KERNEL_DEFINES_OUTPUTS } else { 0 },
        device_kind: kind.into(),
        native_interface: if is_own { "" } else { "host.v1" }.into(),
        dtypes: dtypes.as_ptr(),
        dtype_count: dtypes.len() as u64,
        state: registrar.keep(State { op, defines_outputs: *defines_outputs, elsewhere }),
        compute: Some(compute),
        supports: selective.then_some(supports),
        ..Growable::EMPTY
    };
    let host = registrar.host().raw();
    // SAFETY: a registrar exists only during init, and the host copies the table.
    unsafe { Error::check((*host).register_kernel.expect("no slot is null")(host, &table)) }
}

/// Gives `work` the session that a call's work goes to.
///
/// # Safety
/// The call is to the kernel that has this state.
unsafe fn with_session(
    state: &State,
    call: &Call<'_>,
    work: impl FnOnce(&Session) -> Result<()>,
) -> Result<()> {
    match &state.elsewhere {
        // SAFETY: a kernel with no native interface is called only on its own plugin's devices.
        None => work(unsafe { borrow(call.raw.device) }),
        // The device that the call is on is not the one that can be lost.
        Some(lazy) => {
            // SAFETY: the table lasts for the call.
            let host = unsafe { Host::lent(call.raw.host) };
            lazy.get(&host).and_then(|session| work(&session)).map_err(without_loss)
        }
    }
}

unsafe extern "C" fn supports(state: *mut c_void, call: *const PlugbayCall) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let (state, call) = (borrow::<State>(state), Call::new(call));
        let (op, data) = call.preview(&state.op);
        with_session(state, &call, |it| {
            it.call(Context::default(), Body::Supports(op), &data).map(drop)
        })
    })
}

unsafe extern "C" fn compute(state: *mut c_void, call: *const PlugbayCall) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let (state, call) = (borrow::<State>(state), Call::new(call));
        with_session(state, &call, |session| match state.elsewhere {
            None => forward(session, state, &call),
            Some(_) => forward_with_copies(session, state, &call),
        })
    })
}

/// Queues the op, and waits only if the shapes of its outputs are not known.
///
/// # Safety
/// The call is on `session`'s device.
unsafe fn forward(session: &Session, state: &State, call: &Call<'_>) -> Result<()> {
    let (mut op, data) = call.preview(&state.op);
    for (sent, input) in op.inputs.iter_mut().zip(call.inputs()) {
        if let Some(input) = input.filter(Argument::is_on_device) {
            // SAFETY: the caller's promise.
            *sent = unsafe { input.view() };
        }
    }
    let mut outputs: Vec<_> = call.outputs().into_iter().flatten().collect();
    if state.defines_outputs {
        if outputs.iter().any(|output| output.shape().contains(&-1)) {
            let results = Results::new(session, outputs.len());
            op.outputs = results.requested();
            let reply = session.call(Context::default(), Body::RunOp(op), &data)?;
            // SAFETY: the caller's promise.
            return unsafe { results.define(call, &reply.tensors).map(drop) };
        }
        for (index, output) in outputs.iter_mut().enumerate() {
            *output = call.define(index, &output.described())?.unwrap_or(*output);
        }
    }
    // SAFETY: the caller's promise.
    op.outputs = outputs.iter().map(|output| unsafe { output.target() }).collect();
    session.queue(Body::RunOp(op), &data)
}

/// Runs the op on arguments that are in this process's memory.
///
/// # Safety
/// The call is a `compute` of a kernel that names `host.v1` and does not follow strides.
unsafe fn forward_with_copies(session: &Session, state: &State, call: &Call<'_>) -> Result<()> {
    let (mut op, data) = call.preview(&state.op);
    let mut copies = Copies(session, Vec::new());
    for (sent, input) in op.inputs.iter_mut().zip(call.inputs()) {
        if let Some(values) = input.filter(Argument::is_on_device).and_then(|it| it.values()) {
            let buffer = copies.add(values.len())?;
            sent.buffer = buffer.id();
            session.write(buffer, 0, values)?;
        }
    }
    let results = Results::new(session, op.outputs.len());
    op.outputs = results.requested();
    let reply = session.call(Context::default(), Body::RunOp(op), &data)?;
    results.check_count(&reply.tensors)?;
    for (index, (ty, placed)) in reply.tensors.iter().zip(call.outputs()).enumerate() {
        let output = if state.defines_outputs { call.define(index, ty)? } else { placed };
        let output =
            output.filter(|it| (it.described().dtype, it.shape()) == (ty.dtype, &ty.shape));
        // SAFETY: each output is taken once.
        let values = output.and_then(|output| unsafe { output.values_mut() });
        let values = values.ok_or_else(|| unexpected("an output of another type"))?;
        if !values.is_empty() {
            let buffer = copies.add(values.len())?;
            session.connection.free(buffer.rename(results.ids[index]), 0);
            session.read(Context::default(), buffer, 0, values)?;
        }
    }
    Ok(())
}

/// Buffers that last for one call.
struct Copies<'a>(&'a Session, Vec<Buffer>);

impl Copies<'_> {
    fn add(&mut self, size: usize) -> Result<&Buffer> {
        Ok(self.1.push_mut(self.0.allocate(size.next_multiple_of(8) as u64)?))
    }
}

impl Drop for Copies<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|buffer| self.0.free(buffer));
    }
}

/// The buffers that the other host makes for outputs whose shapes only it knows.
pub(crate) struct Results<'a> {
    session: &'a Session,
    /// Freed on drop, whether or not they were made.
    ids: Vec<u64>,
}

impl<'a> Results<'a> {
    pub(crate) fn new(session: &'a Session, count: usize) -> Self {
        session.note_work();
        Self { session, ids: (0..count).map(|_| session.connection.new_id()).collect() }
    }

    pub(crate) fn requested(&self) -> Vec<Tensor> {
        self.ids.iter().map(|&buffer| Tensor { buffer, ..Tensor::default() }).collect()
    }

    fn check_count(&self, types: &[Tensor]) -> Result<()> {
        if types.len() == self.ids.len() {
            Ok(())
        } else {
            Err(unexpected("too few outputs, or too many"))
        }
    }

    /// Makes them the call's outputs. Gives each one's size, and its buffer if it starts that.
    ///
    /// # Safety
    /// The call is on the session's device.
    pub(crate) unsafe fn define<'c>(
        mut self,
        call: &Call<'c>,
        types: &[Tensor],
    ) -> Result<Vec<(usize, Option<&'c Buffer>)>> {
        self.session.note_work();
        self.check_count(types)?;
        let mut defined = Vec::new();
        for (index, (ty, id)) in types.iter().zip(&mut self.ids).enumerate() {
            let output = call.define(index, ty)?.ok_or_else(|| unexpected("an output"))?;
            // SAFETY: the caller's promise.
            let whole = match unsafe { output.place() } {
                Some((buffer, 0)) if buffer.size == output.size().next_multiple_of(8) as u64 => {
                    *id = buffer.rename(*id);
                    buffer.set_local(Bytes::new(), None);
                    Some(buffer)
                }
                Some(_) => {
                    let copy = Op {
                        domain: "plugbay".into(),
                        name: "Copy".into(),
                        inputs: vec![Tensor { buffer: *id, ..output.described() }],
                        // SAFETY: the caller's promise.
                        outputs: vec![unsafe { output.target() }],
                        ..Op::default()
                    };
                    self.session.queue(Body::RunOp(copy), &[]).map(|()| None)?
                }
                None => None,
            };
            defined.push((output.size(), whole));
        }
        self.ids.drain(..).for_each(|id| self.session.connection.free(id, 0));
        Ok(defined)
    }
}

impl Drop for Results<'_> {
    fn drop(&mut self) {
        // Their sizes are not known, so they go at once.
        if let Some((last, others)) = self.ids.split_last() {
            others.iter().for_each(|&id| self.session.connection.free(id, 0));
            self.session.connection.free(*last, u64::MAX);
        }
    }
}
