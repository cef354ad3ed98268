//! Prints a function, one line for each op.

use std::collections::HashMap;
use std::fmt::{self, Formatter};

use super::Function;
use super::trace::Trace;
use crate::ir::{Graph, Node};
use crate::ops::Type;
use crate::tensor::{four_bit, shape};
use crate::{Array, Attribute, DType, ValueInfo, escape};

/// A constant with more elements is shown by its name and type.
const MOST_SHOWN: i64 = 8;

/// ```text
/// function(x: float32[batch, 2]) -> (y: float32[?, 1]) {
///     weight w: float32[2, 1]
///     v1: float32[?, 1] = MatMul(x, w)
///     y: float32[?, 1] = Mul(v1, 0.5)
/// }
/// ```
impl fmt::Display for Function {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let module = self.module();
        let mut printer =
            Printer { formatter, trace: self.0.source.trace.as_deref(), literals: HashMap::new() };
        printer.graph("function", &module.graph, 0)?;
        for ((domain, name, _), function) in &module.functions {
            printer.formatter.write_str("\n")?;
            printer.literals.clear();
            printer.graph(&format!("op {domain}.{name}"), &function.graph, 0)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, "Function({}) -> ({})", list(self.inputs()), list(self.outputs()))
    }
}

struct Printer<'a, 'b> {
    formatter: &'a mut Formatter<'b>,
    /// It knows each value's type.
    trace: Option<&'a Trace>,
    /// The short constants, which are shown where they are used.
    literals: HashMap<&'a str, String>,
}

fn list(values: &[ValueInfo]) -> String {
    let shown = |value: &ValueInfo| match value.dtype {
        Some(_) => format!("{}: {value}", value.name),
        None => value.name.clone(),
    };
    escape::name(&values.iter().map(shown).collect::<Vec<_>>().join(", "))
}

fn literal(array: &Array) -> Option<String> {
    if array.shape().len() > 1
        || shape::product(array.shape()) > MOST_SHOWN
        || array.pending().is_some()
        || four_bit::is_four_bit(array.dtype())
    {
        return None;
    }
    let elements: Vec<_> = match array.dtype() {
        DType::I64 => array.to_indices().ok()?.iter().map(i64::to_string).collect(),
        DType::BOOL => array.to_f64().into_iter().map(|value| (value != 0.0).to_string()).collect(),
        dtype if dtype.is_float() => {
            array.to_f64().into_iter().map(|value| Attribute::Float(value).to_string()).collect()
        }
        _ => array.to_f64().iter().map(f64::to_string).collect(),
    };
    Some(if array.shape().is_empty() {
        elements.concat()
    } else {
        format!("[{}]", elements.join(", "))
    })
}

impl<'a> Printer<'a, '_> {
    fn graph(&mut self, title: &str, graph: &'a Graph, depth: usize) -> fmt::Result {
        let indent = 4 * depth + 4;
        writeln!(
            self.formatter,
            "{}({}) -> ({}) {{",
            escape::name(title),
            list(&graph.inputs),
            list(&graph.outputs)
        )?;
        for (name, array) in &graph.initializers {
            let is_weight = depth == 0 && array.dtype().is_float();
            let is_input = graph.inputs.iter().any(|input| input.name == *name);
            match literal(array).filter(|_| !is_weight && !is_input) {
                Some(text) => _ = self.literals.insert(name, text),
                None => {
                    let kind = if is_weight { "weight" } else { "constant" };
                    let name = escape::name(name);
                    writeln!(self.formatter, "{:indent$}{kind} {name}: {}", "", Type::of(array))?;
                }
            }
        }
        for node in &graph.nodes {
            if let ("Constant", [(_, Attribute::Tensor(array))], [name]) =
                (&*node.op, &node.attributes[..], &node.outputs[..])
                && let Some(text) = literal(array)
                    .filter(|_| graph.outputs.iter().all(|output| output.name != *name))
            {
                self.literals.insert(name, text);
                continue;
            }
            write!(self.formatter, "{:indent$}", "")?;
            self.node(node, depth)?;
        }
        write!(self.formatter, "{:1$}}}", "", 4 * depth)
    }

    fn node(&mut self, node: &'a Node, depth: usize) -> fmt::Result {
        let output = |name: &String| match self.trace.and_then(|trace| trace.ty(name)) {
            _ if name.is_empty() => "_".into(),
            Some(ty) => format!("{name}: {ty}"),
            None => name.clone(),
        };
        let input = |name: &String| match self.literals.get(&**name) {
            _ if name.is_empty() => "_".into(),
            literal => literal.unwrap_or(name).clone(),
        };
        let attributes =
            node.attributes.iter().filter(|(_, value)| !matches!(value, Attribute::Graph(_)));
        let arguments: Vec<_> = node
            .inputs
            .iter()
            .map(input)
            .chain(attributes.map(|(name, value)| format!("{name}={value}")))
            .collect();
        let outputs: Vec<_> = node.outputs.iter().map(output).collect();
        write!(
            self.formatter,
            "{} = {}({})",
            escape::name(&outputs.join(", ")),
            node.qualified_op(),
            escape::name(&arguments.join(", "))
        )?;
        for (name, value) in &node.attributes {
            if let Attribute::Graph(graph) = value {
                self.graph(&format!(" {name}"), graph, depth + 1)?;
            }
        }
        writeln!(self.formatter)
    }
}
