//! Holds a tape's gradients to central finite differences.

use plugbay::{Array, DType, Device, Result, Tape, Tensor};

/// What is differentiated. It may have outputs that are not floating-point.
pub type Body<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

const STEP: f64 = 1e-6;
/// Of a larger input, this many elements are tried, evenly spaced.
const MOST_ELEMENTS: usize = 24;

/// `count` numbers from `low` to `high`, the same for one seed.
pub fn numbers(seed: u64, count: usize, (low, high): (f64, f64)) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| low + (high - low) * random.f64()).collect()
}

/// A `float64` tensor of such numbers.
pub fn random(device: &Device, seed: u64, shape: &[i64], range: (f64, f64)) -> Result<Tensor> {
    device.tensor_of(shape, numbers(seed, shape.iter().product::<i64>() as usize, range))
}

/// The gradient of each floating-point input, for a sum of the floating-point outputs with seeded weights.
pub fn gradients(body: Body<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (tape, sources) = (Tape::new(), floats(inputs));
    sources.iter().try_for_each(|source| tape.watch(source))?;
    let outputs = tape.record(|| body(inputs))?;
    let weigh = |(output, seed): (&&Tensor, u64)| {
        random(output.device(), seed, output.shape(), (-1.0, 1.0))?.cast(output.dtype())
    };
    let outputs = floats(&outputs);
    let weights = outputs.iter().zip(0..).map(weigh).collect::<Result<Vec<_>>>()?;
    tape.gradient_with(&outputs.into_iter().zip(&weights).collect::<Vec<_>>(), &sources)
}

fn floats(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().filter(|tensor| tensor.dtype().is_float()).collect()
}

/// The largest difference between those gradients and finite differences, relative to the larger of
/// 1 and the difference quotient. The floating-point inputs are `float64`.
pub fn largest_error(body: Body<'_>, inputs: &[Tensor]) -> Result<f64> {
    let weighted_sum = |inputs: &[Tensor]| -> Result<f64> {
        let mut sum = 0.0;
        for (output, seed) in floats(&body(inputs)?).into_iter().zip(0..) {
            let values = output.to_array()?.to_f64();
            sum += numbers(seed, values.len(), (-1.0, 1.0))
                .iter()
                .zip(values)
                .map(|(a, b)| a * b)
                .sum::<f64>();
        }
        Ok(sum)
    };
    let (mut largest, mut found) = (0.0, gradients(body, inputs)?.into_iter());
    for (index, input) in inputs.iter().enumerate().filter(|(_, input)| input.dtype().is_float()) {
        let (gradient, values) =
            (found.next().expect("each source has one"), input.to_vec::<f64>()?);
        assert_eq!(
            (gradient.dtype(), gradient.shape()),
            (DType::F64, input.shape()),
            "input {index}"
        );
        let gradient = gradient.to_vec::<f64>()?;
        for at in (0..values.len()).step_by(values.len() / MOST_ELEMENTS + 1) {
            let moved = |by: f64| {
                let (mut inputs, mut values) = (inputs.to_vec(), values.clone());
                values[at] += by;
                inputs[index] = input.device().upload(&Array::new(input.shape(), values)?)?;
                weighted_sum(&inputs)
            };
            let quotient = (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP);
            let error = (gradient[at] - quotient).abs() / quotient.abs().max(1.0);
            // A NaN must not be lost.
            largest = std::cmp::max_by(largest, error.abs(), f64::total_cmp);
        }
    }
    Ok(largest)
}
