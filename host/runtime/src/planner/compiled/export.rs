//! Writes a part, or one node, as an ONNX model at a compiler's opset.
//!
//! Names follow from positions alone, so the same work gives the same bytes in any model.

use std::collections::HashMap;

use plugbay_api::raw::{PLUGBAY_TENSOR_CONSTANT, PLUGBAY_TENSOR_FROM_SHAPES};

use crate::formats::onnx::{self, LEAST_EXTERNAL, Weights};
use crate::ir::{self, Module};
use crate::kernels::{Description, Graph};
use crate::ops::{Facts, Program, Standard, Type, Value};
use crate::{Array, Code, DType, Error, Result, ValueInfo};

/// Whether a constant's data is always in the model.
fn is_inline(array: &Array) -> bool {
    array.size() < LEAST_EXTERNAL
}

/// What `supports` is shown of a value. If `is_fixed`, arithmetic on shapes will have been folded.
pub(crate) fn describe(program: &Program, value: Value, is_fixed: bool) -> Option<Description<'_>> {
    let Facts { ty, constant, from_shapes, .. } = program.facts(value);
    let is_constant = constant.is_some() || *from_shapes && is_fixed;
    let flags = if is_constant { PLUGBAY_TENSOR_CONSTANT } else { 0 }
        | if *from_shapes { PLUGBAY_TENSOR_FROM_SHAPES } else { 0 };
    let value = constant.as_ref().filter(|array| is_inline(array));
    Some(Description { ty: ty.as_ref()?, flags, value })
}

/// A model of one node, whose large constants are inputs.
pub(crate) fn node(
    program: &Program,
    (node, outputs): (&Standard, &[Value]),
    opset: i64,
) -> Result<Vec<u8>> {
    let mut inputs = Vec::new();
    for &input in node.inputs.iter().flatten() {
        let is_held = program.facts(input).constant.as_ref().is_some_and(is_inline);
        inputs.extend((!is_held).then_some(input));
    }
    let mut writer = Writer::new(program, &inputs, outputs, opset)?;
    writer.add(node, outputs)?;
    writer.export.encode(Weights::Inside)
}

/// A part as ONNX has it.
pub(crate) struct Export {
    module: Module,
    /// Those that are not inputs, outputs or initializers.
    values: Vec<ValueInfo>,
    inputs: Vec<Type>,
    outputs: Vec<Type>,
}

impl Export {
    /// The compiler has accepted each node, and each output is a different result of one.
    pub(crate) fn of(program: &Program, opset: i64) -> Result<Self> {
        let mut writer = Writer::new(program, &program.inputs, &program.outputs, opset)?;
        for node in &program.nodes {
            let standard = Standard::of(program, node, opset)?;
            writer.add(&standard.map_err(Error::unimplemented)?, &node.outputs)?;
        }
        Ok(writer.export)
    }

    pub(super) fn encode(&self, weights: Weights) -> Result<Vec<u8>> {
        onnx::encode_lent(&self.module, &self.values, weights)
    }

    pub(super) fn weights(&self) -> impl Iterator<Item = &(String, Array)> {
        self.module.graph.initializers.iter().filter(|(_, array)| !is_inline(array))
    }

    pub(crate) fn graph(&self, is_inline: bool, precision: DType) -> Result<Graph> {
        Ok(Graph {
            model: self.encode(if is_inline { Weights::Inside } else { Weights::ByAddress })?,
            weights: self.weights().filter(|_| !is_inline).cloned().collect(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            precision,
        })
    }
}

struct Writer<'a> {
    program: &'a Program,
    names: HashMap<Value, String>,
    export: Export,
}

impl<'a> Writer<'a> {
    fn new(program: &'a Program, inputs: &[Value], outputs: &[Value], opset: i64) -> Result<Self> {
        let module = Module { opsets: [(String::new(), opset)].into(), ..Module::default() };
        let export = Export { module, values: vec![], inputs: vec![], outputs: vec![] };
        let mut writer = Self { program, names: HashMap::new(), export };
        for &input in inputs {
            if !writer.names.contains_key(&input) {
                let (info, ty) = writer.declare(input, format!("x{}", writer.names.len()))?;
                writer.export.module.graph.inputs.push(info);
                writer.export.inputs.push(ty);
            }
        }
        for (index, &output) in outputs.iter().enumerate() {
            let (info, ty) = writer.declare(output, format!("y{index}"))?;
            writer.export.module.graph.outputs.push(info);
            writer.export.outputs.push(ty);
        }
        Ok(writer)
    }

    fn declare(&mut self, value: Value, name: String) -> Result<(ValueInfo, Type)> {
        let untyped = || Error::new(Code::Internal, "a value in a part has no type");
        let ty = self.program.facts(value).ty.clone().ok_or_else(untyped)?;
        let info = ValueInfo::new(&name, ty.dtype, ty.shape.iter().copied());
        self.names.insert(value, name);
        Ok((info, ty))
    }

    fn name(&mut self, value: Value) -> Result<String> {
        if !self.names.contains_key(&value) {
            if let Some(array) = &self.program.facts(value).constant {
                // A weight that failed to download must not be compiled, and cached, as zeros.
                array.try_bytes()?;
                let initializers = &mut self.export.module.graph.initializers;
                self.names.insert(value, format!("w{}", initializers.len()));
                initializers.push((self.names[&value].clone(), array.clone().aligned()));
            } else {
                let (info, _) = self.declare(value, format!("v{}", self.export.values.len()))?;
                self.export.values.push(info);
            }
        }
        Ok(self.names[&value].clone())
    }

    fn add(&mut self, node: &Standard, outputs: &[Value]) -> Result<()> {
        let inputs = node.inputs.iter().map(|it| it.map_or(Ok(String::new()), |it| self.name(it)));
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs = outputs.iter().map(|&output| self.name(output)).collect::<Result<_>>()?;
        let (definition, module) = (&node.op.definition, &mut self.export.module);
        let version = module.opsets.entry(definition.domain.clone()).or_default();
        if definition.custom.is_some() {
            *version = i64::from(definition.form).max(*version).max(1);
        }
        module.graph.nodes.push(ir::Node {
            name: format!("{}_{}", definition.name, module.graph.nodes.len()),
            domain: definition.domain.clone(),
            op: definition.name.clone(),
            inputs,
            outputs,
            attributes: node.stated.clone(),
            ..ir::Node::default()
        });
        Ok(())
    }
}
