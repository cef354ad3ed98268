//! Definitions of the ops that plugins add, whose shape rules are the plugins' own.

use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::{self, Growable, PlugbayCall, PlugbayDType, PlugbayError, PlugbayTensor};

use super::definition::{Presence, data, host};
use super::{Action, Arrange, Definition, HostValue, Role, Site, Type, Types};
use crate::plugin::{CustomOp, status};
use crate::tensor::shape::{MAX_RANK, UNKNOWN};
use crate::{Attribute, Code, DType, Error, Result};

pub(super) fn define(op: Arc<CustomOp>) -> Definition {
    let table = &op.table;
    let inputs = (0..table.required_inputs + table.optional_inputs).map(|index| {
        let make = if table.host_inputs.unbounded_shr(index) & 1 == 1 { host } else { data };
        let parameter = make(&format!("input{index}"));
        if index < table.required_inputs { parameter } else { parameter.optional() }
    });
    let base = Definition::new(
        "",
        table.form,
        inputs.collect::<Vec<_>>(),
        infer,
        Action::Kernel(Arrange::AsIs, ""),
    );
    let base = op.attributes.iter().fold(base, |definition, (name, default, required)| {
        definition
            .with(
                name,
                if *required { Presence::Required } else { Presence::Default },
                Attribute::declared(default.clone()),
            )
            .shown()
    });
    Definition {
        domain: op.domain.clone(),
        name: op.name.clone(),
        outputs: table.output_count as usize,
        pure: table.flags & raw::PLUGBAY_OP_PURE != 0,
        custom: Some(op),
        ..base
    }
}

/// Copies and checks a type that a plugin states for an output.
///
/// # Safety
/// `shape` is null, or points to `rank` sizes.
pub(crate) unsafe fn stated_type(
    dtype: PlugbayDType,
    rank: u64,
    shape: *const i64,
) -> Result<Type> {
    let dtype = DType::from(dtype);
    if !DType::ALL.contains(&dtype) || rank > MAX_RANK as u64 || (rank > 0 && shape.is_null()) {
        return Err(Error::invalid(format!(
            "an output cannot be {dtype} of rank {rank}, or lacks its shape"
        )));
    }
    // SAFETY: the caller's promise.
    let shape = unsafe { raw::array(shape, rank) };
    if shape.iter().any(|&size| size < UNKNOWN) {
        return Err(Error::invalid(format!("an output cannot have the shape {shape:?}")));
    }
    Ok(Type { dtype, shape: shape.into() })
}

#[repr(C)]
struct Inference {
    call: PlugbayCall,
    outputs: Vec<Option<Type>>,
}

unsafe extern "C" fn define_output(
    call: *const PlugbayCall,
    index: u32,
    dtype: PlugbayDType,
    rank: u64,
    shape: *const i64,
    _: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    // SAFETY: `call` starts the `Inference` below, and only the calling thread uses it.
    let (outputs, ty) = unsafe {
        (&mut (*call.cast::<Inference>().cast_mut()).outputs, stated_type(dtype, rank, shape))
    };
    let slot = outputs
        .get_mut(index as usize)
        .ok_or_else(|| Error::invalid(format!("there is no output {index}")));
    status(slot.and_then(|slot| ty.map(|ty| *slot = Some(ty))))
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let definition = &site.op.definition;
    let op = definition.custom.as_ref().expect("only custom ops have this rule");
    let values: Vec<_> = (site.inputs.iter().enumerate())
        .map(|(index, input)| {
            input
                .and_then(|input| input.value)
                .filter(|_| definition.role(index) == Role::Host)
                .map(HostValue::new)
        })
        .collect();
    let tensors: Vec<_> = (site.inputs.iter().zip(&values))
        .map(|(input, value)| {
            value.as_ref().map(|value| value.describe()).or(input.map(|input| input.describe()))
        })
        .collect();
    let inputs: Vec<_> =
        tensors.iter().map(|tensor| tensor.as_ref().map_or(ptr::null(), ptr::from_ref)).collect();
    let outputs = vec![ptr::null(); definition.outputs];
    let raw_attributes = site.op.raw_attributes();
    let attributes: Vec<_> = raw_attributes.iter().map(ptr::from_ref).collect();
    let call = PlugbayCall {
        host: op.plugin.host.raw(),
        attributes: attributes.as_ptr(),
        inputs: inputs.as_ptr(),
        outputs: outputs.as_ptr(),
        attribute_count: attributes.len() as u32,
        input_count: inputs.len() as u32,
        output_count: outputs.len() as u32,
        define_output: Some(define_output),
        ..Growable::EMPTY
    };
    let mut inference = Inference { call, outputs: vec![None; definition.outputs] };
    let rule = op.table.infer.expect("registration checked this slot");
    let _inside = op.plugin.enter_with(|| format!("the shape function of {}", op.name));
    // SAFETY: everything that the call points to outlives it.
    unsafe { op.plugin.check(rule(op.table.state, (&raw mut inference).cast()))? };
    (inference.outputs.into_iter().collect::<Option<_>>()).ok_or_else(|| {
        op.plugin.blame(Error::new(Code::Internal, "its shape function must define every output"))
    })
}
