//! Right answers, from the linked-in cpu plugin in a runtime that holds no other.
//!
//! Floats are computed in `float64`, so that a narrower kernel is compared with the true value and
//! not with another rounding of it.

use plugbay::{Array, Attribute, Code, DType, Device, Result, Runtime};

use super::elements::{convert, from_floats};
use super::forms::{coded, fused_elementwise, quantized, recurrent, resizing};
use super::problem::Problem;
use super::tolerance::{self, Tolerance};

/// What one output must be.
#[derive(Clone)]
pub(super) struct Answer {
    pub dtype: DType,
    /// In `dtype` or, if that is a float, perhaps in `float64`.
    pub values: Array,
    pub tolerance: Tolerance,
    /// The shape as the host knows it before the call, with -1 for sizes that depend on the data.
    pub described: Vec<i64>,
}

impl Answer {
    /// For an output whose shape does not depend on the data.
    pub fn new(dtype: DType, values: Array, tolerance: Tolerance) -> Self {
        Self { dtype, described: values.shape().to_vec(), values, tolerance }
    }
}

pub(super) struct Reference(Device);

/// The inputs of the node that reaches a kernel as this problem.
pub(super) fn node_inputs(op: &str, problem: &Problem) -> Vec<Option<Array>> {
    let mut inputs = problem.inputs.clone();
    if op.starts_with("Reduce") || op.starts_with("Cum") {
        inputs.push(Some(Array::vector([1_i64])));
    } else if op == "DFT" {
        inputs.push(Some(Array::scalar(1_i64)));
    } else if op == "Resize" {
        inputs = resizing::node_inputs(problem);
    } else if op.ends_with("Pool") || op.contains("Conv") {
        // The node has its pads as an attribute.
        inputs.pop();
    }
    inputs
}

/// That node, for a kernel that gets it as it stands. Its axes, sizes and scales are host-valued.
pub(super) fn as_node(op: &str, mut problem: Problem) -> Problem {
    if let Some(dtype) = problem.result.filter(|_| op == "QuantizeLinear") {
        problem = problem.attribute("output_dtype", plugbay::probe::dtype_to_onnx(dtype));
    }
    let inputs = node_inputs(op, &problem);
    let added =
        u64::MAX.unbounded_shl(if op == "Resize" { 1 } else { problem.inputs.len() as u32 });
    Problem { inputs, host_valued: problem.host_valued | added, ..problem }
}

/// The problem with its inputs of one dtype changed to another.
pub(super) fn retyped(problem: &Problem, from: DType, to: DType) -> Problem {
    let change =
        |array: &Array| if array.dtype() == from { convert(array, to) } else { array.clone() };
    let inputs = problem.inputs.iter().map(|input| input.as_ref().map(change)).collect();
    Problem { inputs, ..problem.clone() }
}

fn without_activation(mut problem: Problem) -> Problem {
    for (_, value) in problem.attributes.iter_mut().filter(|(name, _)| name == "activation") {
        *value = Attribute::from("none");
    }
    problem
}

impl Reference {
    pub fn new() -> Result<Self> {
        Runtime::builder().discover(false).build()?.device("cpu:0").map(Self)
    }

    pub fn device(&self) -> &Device {
        &self.0
    }

    pub fn call(&self, op: &str, problem: &Problem) -> Result<Array> {
        Ok(self.call_many(op, problem, 1)?.swap_remove(0))
    }

    pub fn call_many(&self, op: &str, problem: &Problem, outputs: usize) -> Result<Vec<Array>> {
        let upload = |input: &Option<Array>| input.as_ref().map(|x| self.0.upload(x)).transpose();
        let inputs = node_inputs(op, problem).iter().map(upload).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().map(Option::as_ref).collect();
        let outputs = self.0.call_many(op, &inputs, &problem.named_attributes(), outputs)?;
        outputs.iter().map(|output| output.to_array()).collect()
    }

    /// One for each output. `dtype` is the one that the problem was made in.
    pub fn answers(&self, op: &str, dtype: DType, problem: &Problem) -> Result<Vec<Answer>> {
        match op {
            "LSTM" | "GRU" => recurrent::answers(self, op, dtype, problem),
            "Resize" => Ok(vec![resizing::answer(self, dtype, problem)?]),
            "QuantizeLinear" | "DequantizeLinear" => Ok(vec![quantized::linear_answer(problem)]),
            "ConvInteger" | "QLinearConv" | "QLinearMatMul" => {
                Ok(vec![quantized::integer_answer(self, op, problem)?])
            }
            "plugbay.FusedElementwise" => {
                Ok(vec![fused_elementwise::answer(self, dtype, problem)?])
            }
            "plugbay.ScaledMatMul" => Ok(vec![coded::scaled_answer(self, problem)?]),
            "plugbay.QLinearBinary" => Ok(vec![coded::binary_answer(problem)]),
            "plugbay.QuantizedLSTM" => coded::lstm_answers(self, problem),
            "plugbay.PackedMatMul" => Ok(vec![quantized::packed_answer(dtype, problem)]),
            _ => Ok(vec![self.solve(op, dtype, problem)?]),
        }
    }

    /// For an op with one output, whose inputs of `dtype` are all that it rounds.
    fn solve(&self, op: &str, dtype: DType, problem: &Problem) -> Result<Answer> {
        let (values, result, tolerance) = if op == "plugbay.Copy" {
            (problem.input(0).clone(), dtype, Tolerance::Bits)
        } else if op == "plugbay.Random" {
            (self.call(op, problem)?, dtype, Tolerance::Bits)
        } else if let Some(to) = problem.result {
            self.cast(problem, to)?
        } else if dtype.is_float() {
            let wide = retyped(problem, dtype, DType::F64);
            let values = self.call(op, &wide)?;
            if values.dtype() == DType::F64 {
                let mut tolerance =
                    tolerance::of(op, dtype, &wide, &values, &|| self.sizes(op, &wide))?;
                if let ("plugbay.FusedMatMul", ..4, [_, _, Some(bias), Some(residual)]) =
                    (op, dtype.size(), &wide.inputs[..])
                    && let Tolerance::Within(bounds) = &mut tolerance
                {
                    let sums = self.call(op, &without_activation(wide.clone()))?;
                    let more = tolerance::early_rounding(dtype, bias, residual, &sums);
                    bounds.iter_mut().zip(more).for_each(|(bound, more)| *bound += more);
                }
                (values, dtype, tolerance)
            } else {
                (values.clone(), values.dtype(), Tolerance::Bits)
            }
        } else {
            let values = self.integers(op, dtype, problem)?;
            (values.clone(), values.dtype(), Tolerance::Bits)
        };
        let mut described = values.shape().to_vec();
        if op == "NonZero" {
            described[1] = -1;
        } else if op == "NonMaxSuppression" {
            described[0] = -1;
        }
        Ok(Answer { dtype: result, values, tolerance, described })
    }

    fn cast(&self, problem: &Problem, to: DType) -> Result<(Array, DType, Tolerance)> {
        if !to.is_float() {
            return Ok((self.call("Cast", problem)?, to, Tolerance::Bits));
        }
        let exact = convert(problem.input(0), DType::F64);
        let tolerance = tolerance::rounding(to, &exact);
        Ok((exact, to, tolerance))
    }

    /// If the cpu has no kernel for the type, a wider one gives the same low bits.
    fn integers(&self, op: &str, dtype: DType, problem: &Problem) -> Result<Array> {
        match self.call(op, problem) {
            Err(error) if error.code() == Code::Unimplemented || op == "Range" => {
                let wide = if op == "MaxPool" { DType::F64 } else { DType::I64 };
                Ok(convert(&self.call(op, &retyped(problem, dtype, wide))?, dtype))
            }
            outcome => outcome,
        }
    }

    /// What a sum would be if none of its terms cancelled, which is what its error grows with.
    fn sizes(&self, op: &str, problem: &Problem) -> Result<Vec<f64>> {
        let size =
            |x: &Array| from_floats(DType::F64, x.shape(), x.to_f64().into_iter().map(f64::abs));
        let mut problem = problem.clone();
        // Attention's terms are its values under their weights, which must stay as they are.
        let terms = if op == "plugbay.Attention" { 2..3 } else { 0..problem.inputs.len() };
        let floats = problem.inputs[terms].iter_mut().flatten().filter(|it| it.dtype().is_float());
        floats.for_each(|input| *input = size(input));
        Ok(self.call(op, &without_activation(problem))?.to_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::forms::Family;
    use crate::kernel::problem::{Maker, Set};

    /// A plugin may list dtypes that the cpu plugin has no kernel for.
    #[test]
    fn every_problem_has_an_answer_in_every_dtype_that_its_op_takes() {
        let reference = Reference::new().unwrap();
        for family in Family::all() {
            for &dtype in DType::ALL.iter().filter(|&&dtype| (family.takes)(dtype)) {
                let sets =
                    [Set::Ordinary, Set::Large, Set::Empty, Set::Edges, Set::Uneven, Set::Bad];
                let problems = |set| family.problems(set, &Maker::new(dtype, 0), DType::ALL);
                for problem in sets.into_iter().flat_map(problems) {
                    let what = format!("{} of {:?}", family.op, problem.inputs);
                    for answer in reference.answers(family.op, dtype, &problem).expect(&what) {
                        let Tolerance::Within(bounds) = &answer.tolerance else { continue };
                        let values = answer.values.to_f64();
                        let is_usable =
                            |(y, bound): (&f64, &f64)| !y.is_finite() || bound.is_finite();
                        assert!(
                            values.len() == bounds.len()
                                && values.iter().zip(bounds).all(is_usable),
                            "{what}"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn only_a_16_bit_product_with_two_addends_may_round_before_the_last() {
        // The product is 1 + 2^-11, which float16 rounds to 1. The addends come to -1.
        let bound = |dtype, bias: Option<f64>, residual: Option<f64>| {
            let array = |shape: &[i64], values: &[f64]| from_floats(dtype, shape, values.to_vec());
            let inputs = [
                Some(array(&[1, 2], &[1.0, 1.0 / 2048.0])),
                Some(array(&[2, 1], &[1.0, 1.0])),
                bias.map(|bias| array(&[1], &[bias])),
                residual.map(|residual| array(&[1, 1], &[residual])),
            ];
            let problem = Problem::with_optional(inputs).attribute("activation", "none");
            let answer = Reference::new().unwrap().solve("plugbay.FusedMatMul", dtype, &problem);
            let Tolerance::Within(bounds) = answer.unwrap().tolerance else { unreachable!() };
            bounds[0] * 2048.0
        };
        assert!((1.0..1.5).contains(&bound(DType::F16, Some(0.0), Some(-1.0))));
        assert!(bound(DType::F16, Some(-1.0), None) < 0.1);
        assert!(bound(DType::F16, None, Some(-1.0)) < 0.1);
        assert!(bound(DType::F32, Some(0.0), Some(-1.0)) < 0.1);
    }

    #[test]
    fn a_narrow_integer_product_wraps() {
        let [a, b] = [[1, 2], [2, 1]].map(|shape| Array::new::<i8>(&shape, [100, -3]).unwrap());
        let answer = Reference::new().unwrap().solve("MatMul", DType::I8, &Problem::new([a, b]));
        assert_eq!(answer.unwrap().values.to_vec::<i8>().unwrap(), [(10_009 % 256) as i8]);
    }
}
