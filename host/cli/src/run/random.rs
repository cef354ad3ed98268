//! Made-up inputs, the same on every run.

use std::collections::HashMap;

use fastrand::Rng;
use half::{bf16, f16};
use plugbay::{Array, Code, DType, Dim, Error, Model, Result, ValueInfo};

pub fn parse_dim(text: &str) -> Result<(String, i64), String> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(name, size)| Some((name.into(), size.parse().ok().filter(|size| *size >= 0)?)));
    parsed.ok_or_else(|| "expected a dimension's name and size, as in batch=8".into())
}

/// Adds the model's inputs that `inputs` lacks. A named dimension takes its size from `dims`, or
/// from an input that was given, or is 1.
pub fn fill(
    inputs: &mut Vec<(String, Array)>,
    model: &Model,
    dims: &[(String, i64)],
) -> Result<()> {
    let mut sizes: HashMap<&str, Option<i64>> = HashMap::new();
    let shapes: HashMap<_, _> = inputs.iter().map(|(name, array)| (name, array.shape())).collect();
    for input in model.inputs() {
        let given = shapes.get(&input.name);
        for (axis, dim) in input.shape.iter().flatten().enumerate() {
            if let Dim::Named(name) = dim {
                let size = sizes.entry(name).or_default();
                *size = size.or(given.and_then(|shape| shape.get(axis).copied()));
            }
        }
    }
    for (name, size) in dims {
        let Some(known) = sizes.get_mut(name.as_str()) else {
            let mut names: Vec<_> = sizes.into_keys().collect();
            names.sort_unstable();
            return Err(Error::invalid(format!(
                "--dim {name}: no input has that dimension; the named ones are {names:?}"
            )));
        };
        *known = Some(*size);
    }
    let mut random = Rng::with_seed(0);
    let missing = model.inputs().iter().filter(|input| !shapes.contains_key(&input.name));
    for input in missing.collect::<Vec<_>>() {
        let array = make(input, &sizes, &mut random)
            .map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
        inputs.push((input.name.clone(), array));
    }
    Ok(())
}

fn make(input: &ValueInfo, sizes: &HashMap<&str, Option<i64>>, random: &mut Rng) -> Result<Array> {
    let (dtype, dims) = (input.dtype.zip(input.shape.as_ref())).ok_or_else(|| {
        Error::invalid("the model does not declare its shape; give it with --input")
    })?;
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => *size,
        Dim::Named(name) => sizes[name.as_str()].unwrap_or(1),
        _ => 1,
    };
    let shape: Vec<_> = dims.iter().map(size).collect();
    let length =
        shape.iter().fold(dtype.size(), |length, &size| length.saturating_mul(size as usize));
    let mut bytes = Vec::new();
    (bytes.try_reserve_exact(length)).map_err(|_| {
        Error::new(Code::ResourceExhausted, format!("{dtype}{shape:?} does not fit in memory"))
    })?;
    while bytes.len() < length {
        let number = random.f64() * 2.0 - 1.0;
        let bits = match dtype {
            DType::F16 => f16::from_f64(number).to_bits().into(),
            DType::BF16 => bf16::from_f64(number).to_bits().into(),
            DType::F32 => (number as f32).to_bits().into(),
            DType::F64 => number.to_bits(),
            // These are valid as indices, masks and token types alike.
            _ => u64::from(number >= 0.0),
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]);
    }
    Array::from_bytes(dtype, &shape, bytes)
}
