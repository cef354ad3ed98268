//! Brings a model's 4-bit tensors to ops, which know only whole bytes.
//!
//! A constant comes packed, as an array of [`four_bit`]'s. What an op makes of one is held in
//! bytes, and marked in its [`Facts`](super::Facts). Neither may reach [`Builder::apply`] but
//! through here.

use smallvec::smallvec;

use super::families::packed_gather::Gathering;
use super::program::{optional, required};
use super::{Builder, Op, Value, Values};
use crate::ir::dtype_to_onnx;
use crate::tensor::{four_bit, shape};
use crate::{Array, Attribute, DType, Error, Result};

const RESHAPES: &[&str] = &["Reshape", "Flatten", "Squeeze", "Unsqueeze"];

impl Builder<'_> {
    pub(crate) fn is_four_bit(&self, value: Value) -> bool {
        self.program.facts(value).is_four_bit || self.packed(value).is_some()
    }

    pub(super) fn packed(&self, value: Value) -> Option<&Array> {
        self.program.facts(value).constant.as_ref().filter(|it| four_bit::is_four_bit(it.dtype()))
    }

    /// Adds an op that takes or gives 4-bit integers, or gives `None` for any other.
    pub(crate) fn apply_four_bit(
        &mut self,
        op: &Op,
        inputs: &[Option<Value>],
    ) -> Result<Option<Values>> {
        let narrow: Vec<_> = (0..inputs.len())
            .filter(|&index| inputs[index].is_some_and(|it| self.is_four_bit(it)))
            .collect();
        let is_narrow =
            |it: &_| matches!(it, Attribute::Tensor(it) if four_bit::is_four_bit(it.dtype()));
        let holds = !op.is("Constant") && op.attributes.iter().flatten().any(is_narrow);
        let stated = op.is("QuantizeLinear").then(|| op.int("output_dtype"));
        let stated = stated.and_then(four_bit::from_onnx);
        if narrow.is_empty() && !holds && stated.is_none() {
            return Ok(None);
        }
        let name = if op.definition.custom.is_some() { "" } else { op.definition.name.as_str() };
        let has_zero_point = |index| optional(inputs, index).is_some();
        let y = match (name, &narrow[..]) {
            ("Identity", [0]) => required::<1>(inputs)[0],
            ("Shape" | "Size", [0]) | ("DequantizeLinear", [0, 2]) => self.on_bytes(op, inputs)?,
            ("DequantizeLinear", [0]) if !has_zero_point(2) => self.on_bytes(op, inputs)?,
            ("Cast" | "CastLike", [0]) => match self.on_bytes(op, inputs)? {
                // The result is bytes, so it must be another value than the marked one.
                y if self.is_four_bit(y) => self.call("Max", &[y, y])?,
                y => y,
            },
            (_, [0]) if name == "Transpose" || RESHAPES.contains(&name) => {
                self.moved(op, inputs)?
            }
            ("QuantizeLinear", [2]) => self.quantized(op, inputs, stated)?,
            ("QuantizeLinear", []) if !has_zero_point(2) => self.quantized(op, inputs, stated)?,
            ("GatherBlockQuantized", [0, 3]) => self.gathered(op, inputs)?,
            ("GatherBlockQuantized", [0]) if !has_zero_point(3) => self.gathered(op, inputs)?,
            ("QuantizeLinear" | "DequantizeLinear" | "GatherBlockQuantized", _) => {
                return Err(Error::invalid(
                    "only the quantised tensor and its zero point can be 4-bit integers, and then both must be",
                ));
            }
            _ => {
                return Err(Error::unimplemented(
                    "this use of a 4-bit integer tensor is not supported; cast or dequantise it first",
                ));
            }
        };
        Ok(Some(smallvec![y]))
    }

    /// A value of 4 bits or of any other type, with each element in whole bytes.
    pub(super) fn unpacked(&mut self, value: Value) -> Result<Value> {
        let array = self.packed(value).map(four_bit::unpacked).transpose()?;
        Ok(array.map_or(value, |array| self.folded(array)))
    }

    /// Adds an op of one output, with its packed inputs unpacked.
    pub(super) fn on_bytes(&mut self, op: &Op, inputs: &[Option<Value>]) -> Result<Value> {
        let bytes = inputs.iter().map(|input| input.map(|it| self.unpacked(it)).transpose());
        let bytes = bytes.collect::<Result<Vec<_>>>()?;
        let y = self.apply(op.clone(), &bytes)?[0];
        let steps = bytes.iter().filter(|step| !inputs.contains(step)).flatten();
        steps.filter(|&&step| step != y).for_each(|&step| self.release(step));
        Ok(y)
    }

    fn marked(&mut self, value: Value) -> Value {
        self.program.values[value.0].is_four_bit = true;
        value
    }

    /// A reshaped constant keeps its bytes.
    fn moved(&mut self, op: &Op, inputs: &[Option<Value>]) -> Result<Value> {
        if let Some(array) = self.packed(required::<1>(inputs)[0]).filter(|_| !op.is("Transpose"))
            && self.program.operands(inputs).is_some()
            && let [ty] = &self.inspect(op, inputs, op.definition.infer)?[..]
            && shape::is_known(&ty.shape)
        {
            return Ok(self.constant(array.viewed(array.dtype(), &ty.shape)));
        }
        self.on_bytes(op, inputs).map(|y| self.marked(y))
    }

    /// Quantises to bytes, and saturates those.
    fn quantized(
        &mut self,
        op: &Op,
        inputs: &[Option<Value>],
        stated: Option<DType>,
    ) -> Result<Value> {
        let mut op = op.clone();
        let dtype = match stated {
            Some(stated) => {
                op.set("output_dtype", dtype_to_onnx(four_bit::widened(stated)));
                stated
            }
            None if op.is("QuantizeLinear") && op.int("output_dtype") != 0 => {
                return Err(Error::invalid("y_zero_point has 4 bits, but output_dtype has not"));
            }
            None => self.dtype(required::<3>(inputs)[2])?,
        };
        let (dtype, mut y) = (four_bit::widened(dtype), self.on_bytes(&op, inputs)?);
        let least = if dtype == DType::I8 { -8.0 } else { 0.0 };
        for (choice, bound) in [("Max", least), ("Min", least + 15.0)] {
            let bound = self.constant(Array::number(dtype, bound)?);
            y = self.call(choice, &[y, bound])?;
        }
        Ok(self.marked(y))
    }

    fn gathered(&mut self, op: &Op, inputs: &[Option<Value>]) -> Result<Value> {
        let ([data], bits) = (required(inputs), op.int("bits"));
        if bits != 4 {
            let message = format!("the attribute bits is {bits}, but the data has 4");
            return Err(Error::invalid(message));
        }
        Gathering::of(op).add_for_codes(self, data, inputs)
    }
}
