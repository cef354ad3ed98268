//! Running one op, with attributes.

use std::collections::BTreeMap;

use plugbay::{Attribute, Error, Result, Tensor};

use crate::boundary::{self, Out, Status, Text, Texts, given, guard, release};
use crate::devices::Device;
use crate::tensors::copy_of;

#[derive(Default)]
struct Attributes(BTreeMap<String, Attribute>);

fn set(
    attributes: Option<&mut Attributes>,
    name: Text,
    value: impl FnOnce() -> Result<Attribute>,
) -> Status {
    guard(|| {
        given(attributes, "attributes")?.0.insert(name.utf8("name")?.into(), value()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_new(attributes: Out<Attributes>) -> Status {
    attributes.make(|| Ok(Attributes::default()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_set_int(
    attributes: Option<&mut Attributes>,
    name: Text,
    value: i64,
) -> Status {
    set(attributes, name, || Ok(value.into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_set_float(
    attributes: Option<&mut Attributes>,
    name: Text,
    value: f64,
) -> Status {
    set(attributes, name, || Ok(value.into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_set_string(
    attributes: Option<&mut Attributes>,
    name: Text,
    value: Text,
) -> Status {
    set(attributes, name, || Ok(value.utf8("value")?.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_attributes_set_ints(
    attributes: Option<&mut Attributes>,
    name: Text,
    values: *const i64,
    count: usize,
) -> Status {
    // SAFETY: the caller gives that many.
    let values = unsafe { boundary::array(values, count, "values") };
    set(attributes, name, || Ok(values?.to_vec().into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_attributes_set_floats(
    attributes: Option<&mut Attributes>,
    name: Text,
    values: *const f64,
    count: usize,
) -> Status {
    // SAFETY: the caller gives that many.
    let values = unsafe { boundary::array(values, count, "values") };
    set(attributes, name, || Ok(values?.to_vec().into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_set_strings(
    attributes: Option<&mut Attributes>,
    name: Text,
    values: Texts,
) -> Status {
    let values = values.iter().map(|value| Ok(value.utf8("values")?.into()));
    set(attributes, name, || values.collect::<Result<_>>().map(Attribute::Strings))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_set_tensor(
    attributes: Option<&mut Attributes>,
    name: Text,
    value: Option<&Tensor>,
) -> Status {
    set(attributes, name, || {
        let shared = given(value, "value")?.to_array()?;
        Ok(copy_of(shared.dtype(), shared.shape(), shared.bytes())?.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_attributes_free(attributes: Option<Box<Attributes>>) {
    release(attributes);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_device_call(
    device: Option<&Device>,
    op: Text,
    inputs: *const Option<&Tensor>,
    input_count: usize,
    attributes: Option<&Attributes>,
    outputs: *mut Option<Box<Tensor>>,
    output_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller gives that many of each. The inputs are copied before an output is
        // written, as the two arrays may be one.
        let (inputs, outputs) = unsafe {
            let inputs = boundary::array(inputs, input_count, "inputs").map(<[_]>::to_vec);
            (inputs, boundary::zeroed(outputs, output_count, "outputs")?)
        };
        if outputs.is_empty() {
            return Err(Error::invalid("`output_count` is 0; ask for at least one output"));
        }
        let attributes: Vec<_> = (attributes.iter().flat_map(|attributes| &attributes.0))
            .map(|(name, value)| (name.as_str(), value.clone()))
            .collect();
        let (device, op) = (given(device, "device")?, op.utf8("op")?);
        let results = device.call_many(op, &inputs?, &attributes, output_count)?;
        outputs.iter_mut().zip(results).for_each(|(place, result)| *place = Some(Box::new(result)));
        Ok(())
    })
}
