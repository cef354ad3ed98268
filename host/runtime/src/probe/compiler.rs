//! Small graphs, exactly as the host would lend them to a compiler.

use std::path::PathBuf;
use std::sync::Arc;

use plugbay_api::raw::{self, PlugbayCompiler, PlugbayGraph, PlugbayGraphNode};

use super::{Kernel, Kind, Use};
use crate::formats::onnx::RemoteWeights;
use crate::ir::{self, Module};
use crate::kernels::{self, Compiler, lend_node};
use crate::ops::{NEWEST_OPSET, Program, Standard, Type};
use crate::planner::{self, export};
use crate::{Array, Attribute, DType, Device, Function, Result, ValueInfo};

/// A graph whose ops have their newest meaning.
#[derive(Clone, Default)]
pub struct Sketch {
    /// Each one's name, dtype and sizes, with -1 for those that are not known.
    pub inputs: Vec<(String, DType, Vec<i64>)>,
    /// Its initializers.
    pub weights: Vec<(String, Array)>,
    /// Each stands after those that it reads from.
    pub nodes: Vec<SketchNode>,
    /// Different results of nodes.
    pub outputs: Vec<String>,
}

/// One node of a [`Sketch`].
#[derive(Clone)]
pub struct SketchNode {
    /// After its domain, if that is not ONNX's.
    pub op: String,
    /// An empty name is one that is left out.
    pub inputs: Vec<String>,
    /// The names of its results.
    pub outputs: Vec<String>,
    /// Those that it states.
    pub attributes: Vec<(String, Attribute)>,
}

impl Sketch {
    fn module(&self) -> Module {
        let mut module = Module::default();
        for SketchNode { op, inputs, outputs, attributes } in self.nodes.iter().cloned() {
            let (domain, op) = op.rsplit_once('.').unwrap_or(("", &op));
            let newest = if domain.is_empty() { NEWEST_OPSET } else { u32::MAX.into() };
            module.opsets.insert(domain.into(), newest);
            let (domain, op, rest) = (domain.into(), op.into(), ir::Node::default());
            module.graph.nodes.push(ir::Node { domain, op, inputs, outputs, attributes, ..rest });
        }
        let input = |(name, dtype, shape): &(String, _, Vec<i64>)| {
            ValueInfo::new(name, *dtype, shape.iter().copied())
        };
        let output = |name: &String| ValueInfo { name: name.clone(), dtype: None, shape: None };
        module.graph.inputs = self.inputs.iter().map(input).collect();
        module.graph.outputs = self.outputs.iter().map(output).collect();
        module.graph.initializers.clone_from(&self.weights);
        module
    }

    /// As a model that has been loaded.
    pub fn function(&self) -> Function {
        Function::loaded(self.module(), RemoteWeights::default(), Box::new(|_, _| {}))
    }

    /// As one part for a compiler, unless the host would never give it that. `cpu` folds constants.
    pub fn part(
        &self,
        cpu: &Device,
        compiler: &PlugbayCompiler,
        precision: DType,
    ) -> Result<Option<Part>> {
        let (module, opset) = (self.module(), i64::from(compiler.opset).min(NEWEST_OPSET));
        let (program, _) = planner::import_for_compiler(&module, &module.graph.inputs, cpu)?;
        let (uses, mut nodes) = (program.uses(), Vec::new());
        for node in &program.nodes {
            if program.types(&node.outputs).is_none() {
                return Ok(None);
            }
            let Ok(standard) = Standard::of(&program, node, opset)? else { return Ok(None) };
            nodes.push(standard);
        }
        let is_result = |value| program.nodes.iter().any(|node| node.outputs.contains(value));
        if program.inputs.is_empty()
            || program.inputs.iter().any(|input| uses[input.0] == 0)
            || !program.outputs.iter().all(is_result)
        {
            return Ok(None);
        }
        let is_inline = compiler.flags & raw::PLUGBAY_COMPILER_INLINE_WEIGHTS != 0;
        let is_fixed = compiler.flags & raw::PLUGBAY_COMPILER_FIXED_SHAPES != 0;
        let graph = export::Export::of(&program, opset)?.graph(is_inline, precision)?;
        Ok(Some(Part { program, nodes, graph, opset, is_fixed }))
    }
}

/// A graph that is ready to cross the ABI.
pub struct Part {
    program: Program,
    nodes: Vec<Standard>,
    graph: kernels::Graph,
    opset: i64,
    is_fixed: bool,
}

impl Part {
    /// The op of each node.
    pub fn ops(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.op.to_string()).collect()
    }

    /// The type of each output, with -1 for the sizes that the host does not know.
    pub fn outputs(&self) -> Vec<(DType, Vec<i64>)> {
        self.graph.outputs.iter().map(|Type { dtype, shape }| (*dtype, shape.to_vec())).collect()
    }

    /// Lends what `supports` is given for a node.
    pub fn lend_node<T>(
        &self,
        index: usize,
        borrower: impl FnOnce(&PlugbayGraphNode) -> T,
    ) -> Result<T> {
        let (standard, outputs) = (&self.nodes[index], &self.program.nodes[index].outputs);
        let model = export::node(&self.program, (standard, outputs), self.opset)?;
        let describe = |value| export::describe(&self.program, value, self.is_fixed);
        let inputs: Vec<_> = standard.inputs.iter().map(|it| it.and_then(describe)).collect();
        let outputs: Vec<_> = outputs.iter().copied().map(describe).collect();
        Ok(lend_node((standard, &model), &inputs, &outputs, self.graph.precision, borrower))
    }

    /// Lends what `compile` and `load` are given. Its weights are where the sketch's were.
    pub fn lend<T>(&self, borrower: impl FnOnce(&PlugbayGraph) -> T) -> T {
        self.graph.lend(borrower)
    }

    /// The op that its runs are calls of.
    pub fn op(&self) -> Result<Use> {
        self.graph.op().map(Use)
    }
}

impl Kernel {
    /// A compiler's `run` and `destroy`, as the kernel that they amount to.
    pub fn of_compiler(kind: &Kind, compiler: &PlugbayCompiler) -> Self {
        Self(Arc::new(kernels::as_kernel(&kind.0.plugin, compiler)))
    }
}

/// The opset of a device's compiler, if it has one.
pub fn compiler_opset(device: &Device) -> Option<i64> {
    (!device.is_wrapper()).then(|| Some(Compiler::of(device.target())?.opset())).flatten()
}

/// From now on, this process keeps compiled parts under this folder, whatever the environment says.
pub fn redirect_cache(folder: PathBuf) {
    _ = planner::CACHE_OVERRIDE.set(folder);
}
