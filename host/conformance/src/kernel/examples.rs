//! The cases that a custom op's author gives with it, which stand in for a reference.

use std::collections::BTreeMap;

use plugbay::probe::Form;
use plugbay::{Array, Attribute, DType};
use serde::Deserialize;
use serde_json::Value;

use super::elements::{Precision, from_floats, from_integers, range};
use super::problem::Problem;
use super::reference::Answer;
use super::tolerance::Tolerance;
use crate::Stop;

const HOW: &str = r#"set PlugbayOp.examples, or call OpSpec::examples, with JSON such as [{"inputs": [{"dtype": "float32", "shape": [2], "values": [1, 2]}], "outputs": [{"dtype": "float32", "shape": [2], "values": [2, 4]}]}]"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(default)]
    attributes: BTreeMap<String, Value>,
    inputs: Vec<Option<WrittenTensor>>,
    outputs: Vec<WrittenTensor>,
    /// An element may be off by this, times its size or 1, whichever is larger.
    tolerance: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenTensor {
    dtype: String,
    shape: Vec<u32>,
    values: Vec<Value>,
}

/// Enough for answers that are written to five decimal places.
const DEFAULT_TOLERANCE: f64 = 2e-5;

#[derive(Clone)]
pub(super) struct Example {
    pub problem: Problem,
    pub answers: Vec<Answer>,
}

impl Example {
    /// The dtypes that a kernel must list to be given it.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        let inputs = self.problem.inputs.iter().enumerate();
        let inputs = inputs.filter(|(index, _)| !self.problem.is_host_valued(*index));
        (inputs.filter_map(|(_, input)| input.as_ref().map(Array::dtype)))
            .chain(self.answers.iter().map(|answer| answer.dtype))
    }
}

/// Reads a custom op's examples, and holds its shape function to them.
pub(super) fn read(op: &str, form: &Form) -> Result<Vec<Example>, Stop> {
    let json = form.examples().map(str::trim).filter(|json| !json.is_empty()).unwrap_or("[]");
    let written: Vec<Written> = serde_json::from_str(json).map_err(|error| {
        Stop::fail(format_args!("the examples of {op} to be well formed: {HOW}"), error)
    })?;
    if written.is_empty() {
        let expected =
            format_args!("{op} to have examples, as nothing else says what is right: {HOW}");
        return Err(Stop::fail(expected, "it has none"));
    }
    let example = |(number, written)| {
        convert(form, written).map_err(|reason| {
            Stop::fail(format_args!("example {number} of {op} to agree with the op"), reason)
        })
    };
    written.into_iter().enumerate().map(example).collect()
}

fn convert(form: &Form, written: Written) -> Result<Example, String> {
    let input = |(index, input): (usize, &Option<WrittenTensor>)| {
        let array = input.as_ref().map(|tensor| tensor.array(false)).transpose();
        array.map_err(|reason| format!("input {index} {reason}"))
    };
    let inputs = written.inputs.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?;
    let host_valued =
        (0..64).filter(|&index| form.is_host_valued(index)).map(|index| 1 << index).sum();
    let mut problem = Problem::with_optional(inputs).host_valued(host_valued);
    for (name, value) in &written.attributes {
        let kind =
            form.attribute(name).ok_or_else(|| format!("the op has no attribute {name:?}"))?;
        let value = attribute(kind, value)
            .ok_or_else(|| format!("the attribute {name} cannot be {value}"))?;
        problem = problem.attribute(name, value);
    }
    let op = form.with(&problem.attributes).map_err(|error| error.to_string())?;
    let inferred =
        op.infer(&problem.inputs).map_err(|error| format!("its inputs were refused: {error}"))?;
    if inferred.len() != written.outputs.len() {
        return Err(format!(
            "it gives {} outputs, and the op has {}",
            written.outputs.len(),
            inferred.len()
        ));
    }
    let answer = |(index, (output, (dtype, described))): (
        usize,
        (&WrittenTensor, (DType, Vec<i64>)),
    )| {
        let values = output.array(true).map_err(|reason| format!("output {index} {reason}"))?;
        let (name, shape) = (&output.dtype, values.shape());
        let fits = described.len() == shape.len()
            && described.iter().zip(shape).all(|(size, wanted)| *size == -1 || size == wanted);
        if !fits || dtype.to_string() != *name {
            return Err(format!(
                "output {index} is {name}{shape:?}, but the shape function gave {dtype}{described:?}"
            ));
        }
        let relative =
            written.tolerance.unwrap_or(DEFAULT_TOLERANCE).max(2.0 * Precision::of(dtype).epsilon);
        let tolerance = match dtype.is_float() {
            true => Tolerance::Within(
                values.to_f64().iter().map(|y| relative * y.abs().max(1.0)).collect(),
            ),
            false => Tolerance::Bits,
        };
        Ok(Answer { dtype, values, tolerance, described })
    };
    let answers =
        written.outputs.iter().zip(inferred).enumerate().map(answer).collect::<Result<_, _>>()?;
    Ok(Example { problem, answers })
}

/// JSON has no spelling for NaN and the infinities, so they are written as strings.
fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

fn attribute(kind: &Attribute, value: &Value) -> Option<Attribute> {
    Some(match kind {
        Attribute::Int(_) => value.as_i64()?.into(),
        Attribute::Float(_) => float(value)?.into(),
        Attribute::String(_) => value.as_str()?.into(),
        Attribute::Ints(_) => {
            Attribute::Ints(value.as_array()?.iter().map(Value::as_i64).collect::<Option<_>>()?)
        }
        Attribute::Floats(_) => {
            Attribute::Floats(value.as_array()?.iter().map(float).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

impl WrittenTensor {
    /// If `exact`, floats are kept in `float64`.
    fn array(&self, exact: bool) -> Result<Array, String> {
        let Self { dtype: name, shape, values } = self;
        let dtype = DType::ALL.iter().copied().find(|dtype| dtype.to_string() == *name);
        let dtype =
            dtype.ok_or_else(|| format!("has the dtype {name:?}; use one of {:?}", DType::ALL))?;
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size as usize));
        if count != Some(values.len()) {
            return Err(format!(
                "has {} values, which do not fill the shape {shape:?}",
                values.len()
            ));
        }
        let shape: Vec<_> = shape.iter().map(|&size| size.into()).collect();
        let unfit = |value: &Value| format!("has the value {value}, which is no {dtype}");
        if dtype.is_float() {
            let values = values.iter().map(|value| float(value).ok_or_else(|| unfit(value)));
            let dtype = if exact { DType::F64 } else { dtype };
            return Ok(from_floats(dtype, &shape, values.collect::<Result<Vec<_>, _>>()?));
        }
        let integer = |value: &Value| {
            let whole = value.as_number().and_then(|number| number.as_i128());
            let whole = whole.or(value.as_bool().map(i128::from));
            whole.filter(|whole| range(dtype).contains(whole)).ok_or_else(|| unfit(value))
        };
        Ok(from_integers(dtype, &shape, values.iter().map(integer).collect::<Result<Vec<_>, _>>()?))
    }
}
