//! Ops that another host's plugins have added, whose shape functions stay there.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use plugbay_api::boundary::{borrow, guard};
use plugbay_api::raw::*;
use plugbay_api::{Context, Error, Host, Registrar, Result};

use crate::Connection;
use crate::arguments::Call;
use crate::connection::without_loss;
use crate::protocol::{Attribute, Body, CustomOp, Op};
use crate::register::Lazy;

type State = (Op, Arc<Lazy<Connection>>);

pub(crate) fn register(
    registrar: &mut Registrar,
    op: &CustomOp,
    connection: Arc<Lazy<Connection>>,
) -> Result<()> {
    let declared = |it: &Attribute| PlugbayAttribute {
        flags: if it.required { PLUGBAY_ATTRIBUTE_REQUIRED } else { 0 },
        ..it.value().to_raw(&it.name)
    };
    let attributes: Vec<_> = op.attributes.iter().map(declared).collect();
    let pointers: Vec<_> = attributes.iter().map(ptr::from_ref).collect();
    let named =
        Op { domain: op.domain.clone(), name: op.name.clone(), form: op.form, ..Op::default() };
    let table = PlugbayOp {
        domain: op.domain.as_str().into(),
        name: op.name.as_str().into(),
        form: op.form,
        flags: op.flags,
        required_inputs: op.required_inputs,
        optional_inputs: op.optional_inputs,
        output_count: op.outputs,
        attribute_count: pointers.len() as u32,
        attributes: pointers.as_ptr(),
        host_inputs: op.host_inputs,
        state: registrar.keep::<State>((named, connection)),
        infer: Some(infer),
        examples: op.examples.as_str().into(),
        ..Growable::EMPTY
    };
    let host = registrar.host().raw();
    // SAFETY: a registrar exists only during init, and the host copies the table.
    unsafe { Error::check((*host).register_op.expect("no slot is null")(host, &table)) }
}

unsafe extern "C" fn infer(state: *mut c_void, call: *const PlugbayCall) -> *mut PlugbayError {
    guard(|| {
        // SAFETY: the slot's contract.
        let ((named, lazy), call) = unsafe { (borrow::<State>(state), Call::new(call)) };
        // SAFETY: the table lasts for the call.
        let host = unsafe { Host::lent(call.raw.host) };
        let (op, data) = call.preview(named);
        let asked =
            lazy.get(&host).and_then(|it| it.call(Context::default(), Body::Infer(op), &data));
        let types = asked.map_err(without_loss)?.tensors;
        types.iter().enumerate().try_for_each(|(index, ty)| call.define(index, ty).map(drop))
    })
}
