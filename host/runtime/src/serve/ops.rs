//! Single ops: running one, asking whether a kernel takes it, and inferring its outputs.

use std::borrow::Cow;

use bytes::Bytes;

use super::buffers::{Buffers, dtype_of};
use super::protocol::{self, Tensor, encode_dtype};
use crate::kernels::{Datum, Source, Sources, Target, refusal};
use crate::ops::{self, Builder, Facts, Op, Site, Type};
use crate::plugin::Registry;
use crate::tensor::View;
use crate::tensor::shape;
use crate::{Array, Attribute, DType, Device, Error, Result, escape};

pub(super) fn described(dtype: DType, shape: &[i64]) -> Tensor {
    Tensor { dtype: encode_dtype(dtype), shape: shape.into(), ..Tensor::default() }
}

fn op_of(registry: &Registry, request: &protocol::Op) -> Result<Op> {
    let protocol::Op { domain, name, form, .. } = request;
    let first = || registry.custom_ops(domain, name).iter().map(|it| it.table.form).min();
    let form = Some(*form).filter(|&form| form > 0).or_else(first);
    let Some(definition) = ops::find(registry, domain, name, form.map_or(i64::MAX, i64::from))
    else {
        let name = escape::name(&ops::qualified_name(domain, name));
        return Err(Error::unimplemented(format!("the other host has no op {name}")));
    };
    let value =
        |it: &protocol::Attribute| Some((it.name.clone(), Attribute::from_abi(it.value())?));
    let attributes: Vec<_> = request.attributes.iter().filter_map(value).collect();
    Op::new(definition, &attributes, request.outputs.len()).map_err(|error| error.context(name))
}

/// The inputs that are given. `other` makes those whose values are not in `data`.
fn inputs_of(
    request: &protocol::Op,
    mut data: Bytes,
    mut other: impl FnMut(&Tensor) -> Result<Datum>,
) -> Result<Vec<Option<Datum>>> {
    let input = |tensor: &Tensor| match tensor {
        Tensor { dtype: 0, .. } => Ok(None),
        Tensor { in_data: false, .. } => other(tensor).map(Some),
        Tensor { shape, .. } => {
            let dtype = dtype_of(tensor)?;
            let size = shape::byte_size(dtype, shape)?.min(data.len());
            // A result may be this very array, and must not keep the whole message.
            let bytes = Bytes::copy_from_slice(&data.split_to(size));
            Ok(Some(Datum::Array(Array::from_bytes(dtype, shape, bytes)?.aligned())))
        }
    };
    request.inputs.iter().map(input).collect()
}

fn type_of(tensor: &Tensor) -> Result<Datum> {
    let (dtype, shape) = (dtype_of(tensor)?, &tensor.shape[..]);
    shape::least_size(dtype, shape).map(|_| Datum::Described(Type { dtype, shape: shape.into() }))
}

fn sources(inputs: &[Option<Datum>]) -> Sources<'_> {
    inputs.iter().map(|input| input.as_ref().map(Datum::source)).collect()
}

/// Gives the types of the outputs that it defined.
pub(super) fn run(
    device: &Device,
    buffers: &mut Buffers,
    request: &protocol::Op,
    data: Bytes,
) -> Result<Vec<Tensor>> {
    let context = device.context();
    let inputs = inputs_of(request, data, |it| buffers.view(&context, it).map(Datum::View))?;
    let on_device = |datum: &Datum| context.send(datum.source(), device.target());
    let results: Vec<View> = match (&*request.domain, &*request.name, &inputs[..]) {
        // Without that, a small part of a large tensor would keep all of it.
        ("plugbay", "Copy", [Some(input)]) => {
            vec![context.contiguous(Cow::Owned(on_device(input)?))?.into_owned()]
        }
        _ => {
            let op = op_of(device.registry(), request)?;
            context.apply(&op, &sources(&inputs))?.iter().map(on_device).collect::<Result<_>>()?
        }
    };
    drop(inputs);
    if results.len() < request.outputs.len() {
        return Err(Error::invalid(format!("the op has only {} outputs", results.len())));
    }
    let mut defined = Vec::new();
    for (output, result) in request.outputs.iter().zip(results) {
        if output.dtype == 0 {
            defined.push(described(result.dtype, result.shape()));
            buffers.define(output.buffer, result)?;
        } else {
            buffers.store(&context, output, result)?;
        }
    }
    Ok(defined)
}

pub(super) fn supports(device: &Target, request: &protocol::Op, data: Bytes) -> Result<()> {
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
    let mut builder = Builder::new(&fold);
    let mut value = |datum| match datum {
        Datum::Array(array) => builder.constant(array),
        other => {
            let operand = other.source().operand();
            let ty = Some(Type { dtype: operand.dtype, shape: operand.shape.into() });
            builder.input(Facts { ty, ..Facts::default() })
        }
    };
    let inputs = inputs_of(request, data, type_of)?;
    let values: Vec<_> = inputs.into_iter().map(|input| input.map(&mut value)).collect();
    builder.apply(op_of(device.registry(), request)?, &values)?;
    let program = builder.program;
    program.nodes.iter().try_for_each(|node| {
        refusal(device, &program, node)?.map_or(Ok(()), |why| Err(Error::unimplemented(why)))
    })
}

/// A client has the shape rules of every op but a plugin's.
pub(super) fn infer(
    registry: &Registry,
    request: &protocol::Op,
    data: Bytes,
) -> Result<Vec<Tensor>> {
    let (op, inputs) = (op_of(registry, request)?, inputs_of(request, data, type_of)?);
    if op.definition.custom.is_none() {
        return Err(Error::invalid(format!("{op} is no plugin's op")));
    }
    op.definition.check_inputs(&Vec::from_iter(inputs.iter().map(Option::is_some)))?;
    let operands: Vec<_> = sources(&inputs).into_iter().map(|it| it.map(Source::operand)).collect();
    let types = (op.definition.infer)(&Site { op: &op, inputs: &operands })?;
    Ok(types.iter().map(|ty| described(ty.dtype, &ty.shape)).collect())
}
