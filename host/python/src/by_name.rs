//! The inputs and attributes of an op that is called by its name.

use plugbay::Attribute;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyList, PyString, PyTuple};

use crate::arrays;
use crate::device::Device;
use crate::invoke::Invoke;
use crate::tensor::{Operand, Tensor};

/// Tensors for the inputs that are not. Python's floats take the dtype of the first floating-point
/// tensor, and its integers are `int64`, as sizes and axes must be.
pub(crate) fn inputs<'py>(
    device: &Bound<'py, Device>,
    given: Vec<Option<Operand<'py>>>,
) -> PyResult<Vec<Option<Bound<'py, Tensor>>>> {
    let floats = given.iter().flatten().find_map(|operand| match operand {
        Operand::Tensor(tensor) => Some(tensor.get().inner.dtype()).filter(|it| it.is_float()),
        Operand::Data(_) => None,
    });
    let floats = floats.unwrap_or(plugbay::DType::F32);
    given
        .into_iter()
        .map(|input| input.map(|it| it.with_floats(device, floats)).transpose())
        .collect()
}

/// Attributes from keywords. `None` leaves one at its default.
pub(crate) fn attributes(given: Option<&Bound<'_, PyDict>>) -> PyResult<Vec<(String, Attribute)>> {
    let convert = |(name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| match attribute(&value) {
        Some(attribute) => Ok((name.extract()?, attribute)),
        None => Err(PyTypeError::new_err(format!(
            "the attribute {name} is {}; give a number, a str, a list of either, or an array",
            value.repr()?
        ))),
    };
    given.into_iter().flatten().filter(|(_, value)| !value.is_none()).map(convert).collect()
}

fn attribute(value: &Bound<'_, PyAny>) -> Option<Attribute> {
    let text = |value: &Bound<'_, PyAny>| match value.cast::<PyString>() {
        Ok(text) => Some(text.to_str().ok()?.as_bytes().to_vec()),
        Err(_) => Some(value.cast::<PyBytes>().ok()?.as_bytes().to_vec()),
    };
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let texts = || value.try_iter().ok()?.map(|item| text(&item.ok()?)).collect::<Option<_>>();
        return (value.extract().map(Attribute::Ints).ok())
            .or_else(|| value.extract().map(Attribute::Floats).ok())
            .or_else(|| texts().map(Attribute::Strings));
    }
    // NumPy's scalars have a shape too, but no length.
    if value.hasattr("shape").ok()? && value.hasattr("__len__").ok()? {
        let array = arrays::helper(value.py(), "dense").ok()?.invoke((value,)).ok()?;
        return arrays::share(&array).ok().map(Attribute::Tensor);
    }
    let integer = (!value.is_instance_of::<PyFloat>()).then(|| value.extract().ok()).flatten();
    (integer.map(Attribute::Int))
        .or_else(|| value.extract().map(Attribute::Float).ok())
        .or_else(|| text(value).map(Attribute::String))
}
