//! A node as standard ONNX of a given opset has it. The host's ops have their newest meaning, and
//! a compiler may know only an older one.

use super::definition::Traced;
use super::{Node, Op, Program, TRACED_OPSET, Type, Value, builtin};
use crate::ir::is_private;
use crate::{Attribute, DType, Result};

// What came after opset 13, the oldest that a compiler may name, and up to `TRACED_OPSET`. The definitions state what came later.

const OPS: &[(i64, &[&str])] = &[
    (14, &["HardSwish", "Trilu"]),
    (15, &["CastLike"]),
    (16, &["GridSample"]),
    (17, &["BlackmanWindow", "HannWindow", "LayerNormalization", "MelWeightMatrix", "STFT"]),
    (18, &["BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CenterCropPad", "Col2Im"]),
    (18, &["Mish"]),
    (19, &["DeformConv"]),
    (20, &["AffineGrid", "Gelu"]),
    (23, &["Attention", "RMSNormalization", "RotaryEmbedding"]),
];

/// Ops, by the start of their names, and their attributes.
const ATTRIBUTES: &[(i64, &[&str], &[&str])] = &[
    (14, &["BatchNormalization"], &["training_mode"]),
    (14, &["GRU", "LSTM", "RNN"], &["layout"]),
    (14, &["Reshape"], &["allowzero"]),
    (15, &["Shape"], &["start", "end"]),
    (16, &["Scatter"], &["reduction"]),
    (18, &["LpPool"], &["ceil_mode", "dilations"]),
    (18, &["ReduceL", "ReduceM", "ReduceProd", "ReduceSumSquare"], &["noop_with_empty_axes"]),
    (18, &["Resize"], &["antialias", "axes", "keep_aspect_ratio_policy"]),
    (18, &["Split"], &["num_outputs"]),
    (19, &["AveragePool"], &["dilations"]),
    (19, &["Cast", "QuantizeLinear"], &["saturate"]),
    (21, &["DequantizeLinear", "QuantizeLinear"], &["block_size"]),
    (21, &["QuantizeLinear"], &["output_dtype"]),
    (23, &["DequantizeLinear"], &["output_dtype"]),
    (23, &["QuantizeLinear"], &["precision"]),
];

/// An op, and a value of one of its string attributes.
const CHOICES: &[(i64, &str, &str)] = &[
    (18, "ScatterElements", "max"),
    (18, "ScatterElements", "min"),
    (18, "ScatterND", "max"),
    (18, "ScatterND", "min"),
    (19, "Pad", "wrap"),
    (19, "Resize", "half_pixel_symmetric"),
];

/// An op, and the position of an input.
const INPUTS: &[(i64, &str, usize)] = &[(18, "Pad", 3), (24, "Attention", 6)];

/// Ops, and the dtypes of any of their inputs or outputs.
const DTYPES: &[(i64, &[&str], &[DType])] = &[
    (14, &["Add", "Div", "Mul", "Sub"], SMALL_INTEGERS),
    (14, &["CumSum"], &[DType::F16]),
    (14, &["Relu"], &[DType::I8, DType::I16, DType::I32, DType::I64]),
    (19, &["DequantizeLinear", "QuantizeLinear"], &[DType::F16]),
    (20, &["IsInf"], &[DType::F16]),
    (20, &["ReduceMax", "ReduceMin"], &[DType::BOOL]),
    (21, &["DequantizeLinear", "QuantizeLinear"], &[DType::I16, DType::U16]),
    (21, &["QLinearMatMul"], &[DType::F16]),
];

/// Ops that the host runs, and its rewrites use, on a first input of a dtype that ONNX never allows.
const BEYOND_ONNX: &[(&[&str], &[DType])] = &[
    (&["Neg", "Pow", "Relu"], &[DType::U8, DType::U16, DType::U32, DType::U64]),
    (&["CumSum", "MatMul", "Pow", "ReduceMean", "ReduceProd", "ReduceSum"], SMALL_INTEGERS),
    (&["MaxPool", "ReduceMax", "ReduceMin"], &[DType::I16, DType::U16]),
    (&["MaxPool"], &[DType::I32, DType::I64, DType::U32, DType::U64]),
    (&["ArgMax", "ArgMin", "Greater", "Less", "Max", "MaxPool", "Min"], &[DType::BOOL]),
];

const SMALL_INTEGERS: &[DType] = &[DType::I8, DType::I16, DType::U8, DType::U16];

/// Most ops took it only then.
const BFLOAT16_SINCE: i64 = 22;

/// A node in the terms of one opset.
pub(crate) struct Standard {
    /// Only its domain and its name hold.
    pub op: Op,
    /// The attributes that must be written.
    pub stated: Vec<(String, Attribute)>,
    /// Those, and the ones that have defaults.
    pub attributes: Vec<(String, Attribute)>,
    pub inputs: Vec<Option<Value>>,
}

fn attribute_since(op: &Op, name: &str) -> i64 {
    let definition = &op.definition;
    let listed = ATTRIBUTES.iter().filter(|(_, ops, names)| {
        names.contains(&name) && ops.iter().any(|start| definition.name.starts_with(start))
    });
    let own = definition.attributes.iter().filter(|spec| spec.name == name);
    listed.map(|row| row.0).chain(own.map(|spec| spec.since)).max().unwrap_or(0)
}

/// Whether, for some size, a pool's last window would start in the padding. Before opset 22 it counted.
fn may_drop_a_window(op: &Op) -> bool {
    let taps = op.ints("kernel_shape").unwrap_or_default();
    let at = |name, index: usize| op.ints(name).and_then(|list| list.get(index).copied());
    let overshoots = |(axis, &size): (usize, &i64)| {
        at("strides", axis).unwrap_or(1) + at("pads", taps.len() + axis).unwrap_or(0) > size
    };
    op.int("ceil_mode") != 0 && taps.iter().enumerate().any(overshoots)
}

impl Standard {
    /// A node whose inputs and outputs have types; or why the opset does not have it.
    pub(crate) fn of(program: &Program, node: &Node, opset: i64) -> Result<Result<Self, String>> {
        let op = match node.op.saved_as() {
            Some(name) => Op::new(builtin(name), &node.op.stated_attributes(), 1)?,
            None => node.op.clone(),
        };
        let owned = |(name, value): (&str, &Attribute)| (name.to_owned(), value.clone());
        let (stated, attributes) =
            (op.stated_attributes(), op.named_attributes().map(owned).collect());
        let mut standard = Self { op, stated, attributes, inputs: node.inputs.clone() };
        let definition = &standard.op.definition;
        if definition.custom.is_some() {
            return Ok(Ok(standard));
        }
        let is_onnx = definition.domain.is_empty()
            && !is_private(&definition.domain, &definition.name)
            && definition.traced != Traced::Lowered;
        if !is_onnx {
            return Ok(Err(format!("ONNX has no {}", standard.op)));
        }
        let is_removed = |(name, value): &(String, Attribute)| {
            name == "spatial" || *value == Attribute::from("tf_half_pixel_for_nn")
        };
        if let Some((name, _)) = standard.stated.iter().find(|it| is_removed(it)) {
            return Ok(Err(format!("ONNX has dropped this {name} of {}", standard.op)));
        }
        let first = node.inputs.first().and_then(|&x| program.facts(x?).ty.as_ref());
        if let Some(Type { dtype, .. }) = first
            && BEYOND_ONNX
                .iter()
                .any(|it| it.0.contains(&&*definition.name) && it.1.contains(dtype))
        {
            return Ok(Err(format!("ONNX has no {} of {dtype}", standard.op)));
        }
        standard.respell(program, node, opset);
        let needed = standard.needed_opset(program, node, opset);
        if needed > opset {
            let op = &standard.op;
            return Ok(Err(format!("this {op} needs opset {needed}, and it takes {opset}")));
        }
        let Self { op, attributes, .. } = &mut standard;
        attributes.retain(|(name, _)| attribute_since(op, name) <= opset);
        Ok(Ok(standard))
    }

    fn set(&mut self, name: &str, value: Option<Attribute>) {
        for list in [&mut self.stated, &mut self.attributes] {
            list.retain(|(own, _)| own != name);
            list.extend(value.clone().map(|value| (name.into(), value)));
        }
    }

    /// Says the same as that opset does, where it can.
    fn respell(&mut self, program: &Program, node: &Node, opset: i64) {
        let op = self.op.clone();
        let list = |input: Option<&Option<Value>>| {
            program.facts((*input?)?).constant.as_ref()?.to_indices().ok()
        };
        for (index, parameter) in op.definition.inputs.iter().enumerate() {
            if opset < parameter.attribute_before
                && let Some(values) = list(self.inputs.get(index))
            {
                let values = (!values.is_empty()).then(|| Attribute::Ints(values.to_vec()));
                self.set(&parameter.name, values);
                self.inputs[index] = None;
            }
        }
        self.inputs.truncate(self.inputs.iter().rposition(Option::is_some).map_or(0, |it| it + 1));
        let first = || program.facts(self.inputs[0]?).ty.as_ref();
        match op.definition.name.as_str() {
            // These matter only to 8-bit floats.
            "Cast" | "CastLike" => {
                ["saturate", "round_mode"].into_iter().for_each(|name| self.set(name, None));
            }
            // It is the host's own note.
            "GatherElements" => self.set("fitted", None),
            "Reshape" if list(self.inputs.get(1)).is_some_and(|sizes| !sizes.contains(&0)) => {
                self.stated.clear();
            }
            "Split" if self.inputs.len() == 1 => {
                let parts = node.outputs.len() as i64;
                let size = first().and_then(|Type { shape, .. }| {
                    Some(shape[crate::tensor::shape::axis(op.int("axis"), shape.len()).ok()?])
                });
                let is_even = size.is_some_and(|size| size >= 0 && size % parts == 0);
                self.set("num_outputs", (opset >= 18 || !is_even).then(|| parts.into()));
            }
            "GridSample" if opset < 20 && first().is_some_and(|ty| ty.shape.len() == 4) => {
                let mode = op.choice("mode", &["linear", "cubic"]);
                let mode = mode.map_or_else(|_| "nearest".into(), |mode| format!("bi{mode}"));
                self.set("mode", Some(mode.as_str().into()));
            }
            _ => {}
        }
    }

    /// The least opset that has it as it is now spelled, or any lesser one if that is up to `opset`.
    fn needed_opset(&self, program: &Program, node: &Node, opset: i64) -> i64 {
        let (op, name) = (&self.op, self.op.definition.name.as_str());
        let ty = |value: Value| program.facts(value).ty.clone();
        let types: Vec<_> = node.inputs.iter().map(|input| input.and_then(ty)).collect();
        let outputs = node.outputs.iter().filter_map(|&output| ty(output));
        let dtypes: Vec<_> =
            types.iter().flatten().cloned().chain(outputs).map(|ty| ty.dtype).collect();
        let is_given = |index: usize| self.inputs.get(index).is_some_and(Option::is_some);
        let is_chosen =
            |choice: &str| self.stated.iter().any(|(_, value)| *value == Attribute::from(choice));
        let is_planar =
            types.first().is_some_and(|x| x.as_ref().is_some_and(|x| x.shape.len() == 4));
        let is_mixed = |count| dtypes.iter().take(count).any(|&dtype| dtype != dtypes[0]);

        let mut needs = vec![op.definition.since];
        needs.extend(op.definition.widened.and_then(|widened| widened(op, &types)));
        needs.extend(match name {
            "GridSample" if is_planar => None,
            "BatchNormalization" if is_mixed(5) || node.outputs.len() > 1 => Some(15),
            "AveragePool" | "LpPool" | "MaxPool" if may_drop_a_window(op) => Some(22),
            "QuantizeLinear" if is_mixed(2) => Some(TRACED_OPSET),
            _ => op.definition.upgrade.map(|(before, _)| before),
        });
        needs.extend(OPS.iter().filter(|row| row.1.contains(&name)).map(|row| row.0));
        needs.extend(self.stated.iter().map(|(attribute, _)| attribute_since(op, attribute)));
        needs.extend(CHOICES.iter().filter(|row| row.1 == name && is_chosen(row.2)).map(|it| it.0));
        needs.extend(INPUTS.iter().filter(|row| row.1 == name && is_given(row.2)).map(|it| it.0));
        let uses = |listed: &[DType]| dtypes.iter().any(|dtype| listed.contains(dtype));
        needs.extend(DTYPES.iter().filter(|it| it.1.contains(&name) && uses(it.2)).map(|it| it.0));
        needs.extend(uses(&[DType::BF16]).then_some(BFLOAT16_SINCE));
        // An input that was an attribute then, and is not a constant.
        let parameters = op.definition.inputs.iter().enumerate();
        let late = parameters.filter(|(index, it)| is_given(*index) && opset < it.attribute_before);
        needs.extend(late.map(|(_, parameter)| parameter.attribute_before));
        needs.into_iter().max().unwrap_or(0)
    }
}
