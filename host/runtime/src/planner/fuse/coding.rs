//! The two ends of a quantise chain: floats that bytes stand for, and the QuantizeLinear of a result.

use super::matcher::Match;
use super::pattern::{Pattern, any, binary, unary};
use crate::ops::{Builder, Codes, Node, Value};
use crate::tensor::shape;
use crate::{Array, DType, Result};

/// Constant scales and zero points of bytes. No byte stands for a number that `float32` would
/// overflow or hold with fewer digits, and a greater byte stands for a greater number.
#[derive(PartialEq)]
pub(super) struct Coding {
    pub scales: Vec<f32>,
    zeros: Array,
}

impl Coding {
    fn new(dtype: DType, scale: &Array, zero_point: Option<&Array>) -> Option<Self> {
        matches!(dtype, DType::U8 | DType::I8).then_some(())?;
        let (scales, zeros) =
            (scale.to_vec::<f32>().ok()?, zero_point.map_or(vec![0], |it| it.bytes().to_vec()));
        let zeros = Array::from_bytes(dtype, &[zeros.len() as i64], zeros).ok()?;
        let is_usual = |&scale: &f32| scale >= f32::MIN_POSITIVE && (256.0 * scale).is_finite();
        (!scales.is_empty() && scales.iter().all(is_usual)).then_some(Self { scales, zeros })
    }

    /// Of a QuantizeLinear or a DequantizeLinear, whose bytes have this dtype.
    fn of(found: &Match<'_>, node: &Node, dtype: DType) -> Option<Self> {
        let zeros = node.inputs.get(2).map_or(Some(None), |&it| found.constant(it?).map(Some))?;
        Self::new(dtype, found.constant(node.inputs[1]?)?, zeros)
    }

    fn is_per_tensor(&self) -> bool {
        self.scales.len() == 1 && self.zeros.shape() == [1]
    }

    /// The scales and the zero points.
    pub fn inputs(&self, b: &mut Builder<'_>) -> [Value; 2] {
        [b.constant(Array::vector(self.scales.clone())), b.constant(self.zeros.clone())]
    }
}

enum Bytes {
    Value(Value),
    /// With whether it is to be transposed.
    Constant(Array, bool),
}

/// A `float32` value that a DequantizeLinear makes, or made before it was folded.
pub(super) struct Coded {
    bytes: Bytes,
    pub coding: Coding,
    /// Along which the coding varies.
    pub axis: Option<usize>,
}

impl Coded {
    pub fn of(found: &Match<'_>, value: Value) -> Option<Self> {
        let rank = found.shape(value).filter(|_| found.dtype(value) == Some(DType::F32))?.len();
        let (bytes, coding, axis) = match found.codes(value) {
            Some(&Codes { ref bytes, ref scale, ref zero_point, axis, is_transposed }) => (
                Bytes::Constant(bytes.clone(), is_transposed),
                Coding::new(bytes.dtype(), scale, zero_point.as_ref())?,
                if is_transposed { axis ^ 1 } else { axis },
            ),
            None => {
                let node = found.maker(value).filter(|node| node.op.is("DequantizeLinear"))?;
                let x = node.inputs[0]?;
                (Bytes::Value(x), Coding::of(found, node, found.dtype(x)?)?, node.op.int("axis"))
            }
        };
        let axis = if coding.is_per_tensor() { None } else { Some(shape::axis(axis, rank).ok()?) };
        Some(Self { bytes, coding, axis })
    }

    /// The bytes, if the program has them already.
    pub fn value(&self) -> Option<Value> {
        if let Bytes::Value(value) = self.bytes { Some(value) } else { None }
    }

    /// How many steps from their zero point the bytes of one constant filter are in all.
    pub fn weight(&self, filter: usize) -> Option<f64> {
        let Bytes::Constant(all, false) = &self.bytes else { return None };
        let length =
            all.size().checked_div(all.shape()[0] as usize).filter(|_| !all.is_withheld())?;
        let (zeros, flip) = (self.coding.zeros.bytes(), u8::from(all.dtype() == DType::I8) << 7);
        let zero = zeros.get(filter % zeros.len().max(1))? ^ flip;
        let own = all.bytes().chunks(length.max(1)).nth(filter)?;
        Some(own.iter().map(|byte| f64::from((byte ^ flip).abs_diff(zero))).sum())
    }

    /// The bytes, their scales and their zero points.
    pub fn inputs(&self, b: &mut Builder<'_>) -> Result<[Value; 3]> {
        let bytes = match &self.bytes {
            Bytes::Value(value) => *value,
            Bytes::Constant(array, is_transposed) => {
                let stored = b.constant(array.clone());
                if *is_transposed { b.call("Transpose", &[stored])? } else { stored }
            }
        };
        let [scales, zeros] = self.coding.inputs(b);
        Ok([bytes, scales, zeros])
    }
}

/// A QuantizeLinear with one scale, and the Relu or the halves of a Clip that may come before it.
pub(super) struct Ending {
    pub coding: Coding,
    /// Rounding keeps the order, so the bounds can be rounded too and applied to the bytes. These are
    /// the ones that saturation does not apply anyway.
    bounds: Vec<(&'static str, f64)>,
}

impl Ending {
    /// What it follows is named `y`.
    pub fn pattern(y: Pattern) -> Pattern {
        let clamped = (y.named("y"))
            .maybe(|y| unary("Relu", y.clone()).named("relu") | binary("Max", y, any("least")))
            .maybe(|y| binary("Min", y, any("most")));
        let inputs = [clamped, any("scale"), any("zero point")];
        let quantized = |count| Pattern::Op("QuantizeLinear", Some(inputs[..count].to_vec()));
        quantized(3) | quantized(2)
    }

    pub fn of(found: &Match<'_>) -> Option<Self> {
        let (node, y) = (found.last(), found.get("y")?);
        let dtype = found.dtype(node.outputs[0]).filter(|_| found.dtype(y) == Some(DType::F32))?;
        let coding = Coding::of(found, node, dtype).filter(Coding::is_per_tensor)?;
        let least = if dtype == DType::I8 { -128.0 } else { 0.0 };
        let mut bounds = Vec::new();
        for (op, name, end) in [("Max", "least", least), ("Min", "most", least + 255.0)] {
            let bound = match found.get(name) {
                Some(bound) => found.number(bound, y).filter(|bound| !bound.is_nan())?,
                None if op == "Max" && found.get("relu").is_some() => 0.0,
                None => continue,
            };
            let steps = f64::from((bound as f32 / coding.scales[0]).round_ties_even());
            let byte = (steps + coding.zeros.only_number()?).clamp(least, least + 255.0);
            bounds.extend((byte != end).then_some((op, byte)));
        }
        Some(Self { coding, bounds })
    }

    pub fn clamps(&self) -> bool {
        !self.bounds.is_empty()
    }

    pub fn clamp(&self, b: &mut Builder<'_>, bytes: Value) -> Result<Value> {
        self.bounds.iter().try_fold(bytes, |bytes, &(op, bound)| {
            b.number(bytes, bound).and_then(|bound| b.call(op, &[bytes, bound]))
        })
    }
}
