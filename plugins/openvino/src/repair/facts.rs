//! What a repair needs to know of a graph's values.

use std::collections::{HashMap, HashSet};

use half::f16;
use plugbay_api::compiler;
use prost::{DecodeError, Message};

use super::onnx::{self, Graph, Initializer, Node, ValueInfo};

#[derive(Default)]
pub struct Facts {
    /// With -1 for an unknown size.
    pub shapes: HashMap<String, Vec<i64>>,
    /// The values whose dtype is float16.
    pub halves: HashSet<String>,
    /// The inputs and the initializers.
    pub given: Vec<String>,
    pub outputs: HashSet<String>,
    /// The outputs, and the values that are read other than as the left side of a product.
    pub exposed: HashSet<String>,
    /// The outputs, and the values that are read other than to add 1 to them.
    pub not_added_to_one: HashSet<String>,
    /// Whether any node rounds to a whole number.
    pub rounds: bool,
    /// The results of Relu.
    pub rectified: HashSet<String>,
    /// The least and the greatest size of each float constant that is added or multiplied by. A NaN
    /// counts as infinite.
    pub ranges: HashMap<String, (f32, f32)>,
}

impl Facts {
    pub fn of(graph: &Graph, part: &compiler::Graph<'_>) -> Result<Self, DecodeError> {
        let mut facts = Self::default();
        let lists = [&graph.input, &graph.output, &graph.value_info];
        for (index, list) in lists.into_iter().enumerate() {
            for bytes in list {
                let info = ValueInfo::decode(&bytes[..])?;
                facts.note(&info.name, info.dtype(), info.shape());
                match index {
                    0 => facts.given.push(info.name),
                    1 => _ = facts.outputs.insert(info.name),
                    _ => {}
                }
            }
        }
        facts.exposed = facts.outputs.clone();
        let mut operands = HashSet::new();
        for node in &graph.node {
            let read = node.input.iter().skip(usize::from(node.op_type == "MatMul"));
            facts.exposed.extend(read.cloned());
            facts.rounds |= matches!(node.op_type.as_str(), "Ceil" | "Floor" | "Round");
            facts.rectified.extend((node.op_type == "Relu").then(|| node.output[0].clone()));
            if matches!(node.op_type.as_str(), "Add" | "Div" | "Mul" | "Sub") {
                operands.extend(&node.input);
            }
        }
        let weights: HashMap<_, _> = part.weights().map(|it| (it.name, it.value.bytes())).collect();
        for bytes in &graph.initializer {
            let Initializer { dims, data_type, name, raw_data } = Initializer::decode(&bytes[..])?;
            facts.note(&name, data_type, dims);
            if operands.contains(&name) {
                let data = weights.get(name.as_str()).copied().flatten().unwrap_or(&raw_data);
                facts.ranges.insert(name.clone(), range(data_type, data));
            }
            facts.given.push(name);
        }
        facts.not_added_to_one = facts.outputs.clone();
        for node in &graph.node {
            let has_one = node.input.iter().any(|it| facts.ranges.get(it) == Some(&(1.0, 1.0)));
            if node.op_type != "Add" || !has_one {
                facts.not_added_to_one.extend(node.input.iter().cloned());
            }
        }
        Ok(facts)
    }

    pub fn may_pool_nothing(&self, node: &Node) -> bool {
        matches!(node.op_type.as_str(), "AveragePool" | "MaxPool")
            && self.shapes[&node.input[0]][0] < 0
    }

    fn note(&mut self, name: &str, dtype: i64, shape: Vec<i64>) {
        self.shapes.insert(name.into(), shape);
        self.halves.extend((dtype == onnx::FLOAT16).then(|| name.into()));
    }
}

fn range(dtype: i64, data: &[u8]) -> (f32, f32) {
    let widen = |(least, most): (f32, f32), x: f32| {
        let size = if x.is_nan() { f32::INFINITY } else { x.abs() };
        (least.min(size), most.max(size))
    };
    let none = (f32::INFINITY, 0.0);
    match dtype {
        onnx::FLOAT16 => {
            data.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).to_f32()).fold(none, widen)
        }
        _ => data.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).fold(none, widen),
    }
}
