//! Imports the nodes that hold graphs: If, Loop, Scan, SequenceMap and FlexAttention.

use std::collections::HashSet;

use smallvec::smallvec;

use super::{Awaited, Frame, Importer, Names, declared_type};
use crate::ir::Graph;
use crate::ops::{Builder, Op, Repeat, Sweep, Type, Value, Values, flex_attention, truth};
use crate::{Array, Attribute, Error, Result};

/// A node that holds graphs.
pub(super) struct Holder<'a> {
    pub op: &'a Op,
    pub version: i64,
    pub inputs: &'a [Option<Value>],
    /// What its graphs take from around it. A function's input that was left out is `None`.
    pub captures: &'a [(&'a str, Option<Value>)],
    pub frame: &'a Frame<'a>,
}

impl<'a> Holder<'a> {
    fn graph(&self, name: &str) -> &'a Graph {
        let Some(Attribute::Graph(graph)) = self.op.get(name) else {
            unreachable!("the schema requires it")
        };
        graph
    }

    /// The graph of this name, which must take so many values and give at least so many.
    fn body(&self, name: &str, takes: usize, gives: usize) -> Result<&'a Graph> {
        let graph = self.graph(name);
        // Until version 4 of the format, initializers were listed as inputs too.
        let defaults: HashSet<_> = graph.initializers.iter().map(|(name, _)| name).collect();
        let (inputs, outputs) = (graph.inputs.len(), graph.outputs.len());
        if inputs < takes
            || !graph.inputs[takes..].iter().all(|input| defaults.contains(&input.name))
        {
            return Err(Error::invalid(format!("{name} takes {inputs} inputs, but gets {takes}")));
        }
        if outputs < gives {
            return Err(Error::invalid(format!("{name} has {outputs} outputs, but needs {gives}")));
        }
        Ok(graph)
    }

    fn captured(&self) -> Vec<Value> {
        self.captures.iter().filter_map(|capture| capture.1).collect()
    }

    /// The inputs from `start` on, none of which may be left out.
    fn values(&self, start: usize) -> Result<Vec<Value>> {
        let missing = |index| Error::invalid(format!("input {index} is missing"));
        let inputs = self.inputs.iter().enumerate().skip(start);
        inputs.map(|(index, input)| input.ok_or_else(|| missing(index))).collect()
    }

    /// The axes and directions of `count` scanned or stacked values.
    fn sweeps(&self, axes: &str, directions: &str, count: usize) -> Result<Vec<Sweep>> {
        let list = |name| match self.op.ints(name) {
            None => Ok(vec![0; count]),
            Some(list) if list.len() == count => Ok(list.to_vec()),
            Some(list) => {
                Err(Error::invalid(format!("{name} is {list:?}, but needs {count} values")))
            }
        };
        let sweep = |(axis, direction)| match direction {
            0 | 1 => Ok(Sweep { axis, backwards: direction == 1 }),
            _ => Err(Error::invalid(format!("{directions} has {direction}, which is not 0 or 1"))),
        };
        list(axes)?.into_iter().zip(list(directions)?).map(sweep).collect()
    }
}

/// What a body declares of its outputs from `start` on.
fn declared(body: &Graph, start: usize) -> Result<Vec<Option<Type>>> {
    body.outputs[start..].iter().map(declared_type).collect()
}

fn forwards(types: Vec<Option<Type>>) -> Vec<(Sweep, Option<Type>)> {
    types.into_iter().map(|ty| (Sweep::default(), ty)).collect()
}

impl Importer<'_> {
    /// The node's outputs, or `None` if it holds no graphs.
    pub(super) fn holder(
        &mut self,
        b: &mut Builder<'_>,
        awaited: &mut Awaited,
        node: &Holder<'_>,
    ) -> Result<Option<Values>> {
        let outputs = match node.op.definition.name.as_str() {
            _ if node.op.definition.custom.is_some() => return Ok(None),
            "If" => self.choice(b, awaited, node),
            "Loop" => self.repetition(b, node),
            "Scan" if node.version < 9 => self.batch_of_scans(b, node),
            "Scan" => self.scan(b, node, &node.values(0)?, &node.captured()),
            "SequenceMap" => self.map(b, node),
            "FlexAttention" if node.op.get("score_mod").or(node.op.get("prob_mod")).is_some() => {
                tensors(b, node.values(0)?)?;
                let output = flex_attention(b, node.op, node.inputs, |b, name, x| {
                    node.body(name, 1, 1)?;
                    Ok(self.inner((b, awaited), (node, name), &[x], &node.captured())?[0])
                });
                output.map(|output| smallvec![output])
            }
            _ => return Ok(None),
        };
        outputs.map(Some)
    }

    /// Adds the graph `name` of a node, given its inputs and `b`'s values for the node's captures.
    fn inner(
        &mut self,
        (b, awaited): (&mut Builder<'_>, &mut Awaited),
        (node, name): (&Holder<'_>, &'static str),
        inputs: &[Value],
        captured: &[Value],
    ) -> Result<Vec<Value>> {
        let (graph, mut captured) = (node.graph(name), captured.iter().copied());
        let outer = node.captures.iter().map(|&(name, v)| (name, v.and_then(|_| captured.next())));
        let mut names: Names<'_> = outer.collect();
        // The other branch may capture a name that this one defines.
        names.retain(|name, _| graph.captures.contains(*name));
        names.extend(graph.inputs.iter().zip(inputs).map(|(own, &v)| (own.name.as_str(), Some(v))));
        self.graph(
            b,
            awaited,
            graph,
            names,
            &Frame {
                depth: node.frame.depth + 1,
                part: name,
                path: node.frame.path.join(name),
                ..*node.frame
            },
        )
    }

    /// Imports a loop's body, in place of any earlier attempt that began at origin `start`.
    fn turn(
        &mut self,
        b: &mut Builder<'_>,
        (node, start): (&Holder<'_>, usize),
        inputs: &[Value],
        captured: &[Value],
    ) -> Result<Vec<Value>> {
        self.origins.truncate(start);
        self.inner((b, &mut Awaited::new()), (node, "body"), inputs, captured)
    }

    fn choice(
        &mut self,
        b: &mut Builder<'_>,
        awaited: &mut Awaited,
        node: &Holder<'_>,
    ) -> Result<Values> {
        let name = |taken| if taken { "then_branch" } else { "else_branch" };
        let count = |taken| node.body(name(taken), 0, node.op.outputs).map(|g| g.outputs.len());
        let (first, second) = (count(true)?, count(false)?);
        if first != second {
            return Err(Error::invalid(format!("its branches have {first} and {second} outputs")));
        }
        let (condition, captures) = (node.values(0)?[0], node.captured());
        tensors(b, [condition])?;
        if let Some(known) = &b.program.facts(condition).constant {
            let name = name(truth(known)?);
            return Ok(self.inner((b, awaited), (node, name), &[], &captures)?.into());
        }
        b.choose(condition, &captures, |b, taken, captured| {
            self.inner((b, &mut Awaited::new()), (node, name(taken)), &[], captured)
        })
    }

    fn repetition(&mut self, b: &mut Builder<'_>, node: &Holder<'_>) -> Result<Values> {
        let carried = node.values(2)?;
        let body = node.body("body", 2 + carried.len(), 1 + carried.len().max(node.op.outputs))?;
        let [count, condition] = [0, 1].map(|index| node.inputs.get(index).copied().flatten());
        tensors(b, count.into_iter().chain(condition))?;
        let (stacked, start) = (forwards(declared(body, 1 + carried.len())?), self.origins.len());
        let captures = node.captured();
        let repeat = Repeat { count, condition, carried, stacked, captures, ..Repeat::default() };
        b.repeat(repeat, |b, turn| {
            // A turn starts only if the condition holds.
            let mut inputs = vec![turn.number, b.constant(Array::scalar(true))];
            for (input, declared) in inputs.iter_mut().zip(&body.inputs) {
                if declared.shape.as_ref().is_some_and(|dims| dims.len() == 1) {
                    let one = b.constant(Array::vector([1_i64]));
                    *input = b.call_with("Reshape", &[*input, one], &[])?;
                }
            }
            inputs.extend(turn.carried);
            let mut outputs = self.turn(b, (node, start), &inputs, turn.captured)?;
            tensors(b, [outputs[0]])?;
            Ok((Some(outputs.remove(0)), outputs))
        })
    }

    fn scan(
        &mut self,
        b: &mut Builder<'_>,
        node: &Holder<'_>,
        inputs: &[Value],
        captures: &[Value],
    ) -> Result<Values> {
        let count = node.op.int("num_scan_inputs");
        if !(1..=inputs.len() as i64).contains(&count) {
            let all = inputs.len();
            return Err(Error::invalid(format!("num_scan_inputs is {count}, of {all} inputs")));
        }
        let (carried, scanned) = inputs.split_at(inputs.len() - count as usize);
        tensors(b, scanned.iter().copied())?;
        let body = node.body("body", inputs.len(), carried.len().max(node.op.outputs))?;
        let (types, start) = (declared(body, carried.len())?, self.origins.len());
        let directions = if node.version < 9 { "directions" } else { "scan_input_directions" };
        let reads = node.sweeps("scan_input_axes", directions, scanned.len())?;
        let writes = node.sweeps("scan_output_axes", "scan_output_directions", types.len())?;
        let repeat = Repeat {
            carried: carried.into(),
            scanned: scanned.iter().copied().zip(reads).collect(),
            stacked: writes.into_iter().zip(types).collect(),
            captures: captures.into(),
            ..Repeat::default()
        };
        b.repeat(repeat, |b, turn| {
            let inputs = [turn.carried, turn.slices].concat();
            Ok((None, self.turn(b, (node, start), &inputs, turn.captured)?))
        })
    }

    /// In opset 8, every input and output of a Scan had a batch axis before the others.
    fn batch_of_scans(&mut self, b: &mut Builder<'_>, node: &Holder<'_>) -> Result<Values> {
        if node.inputs.first().is_some_and(Option::is_some) {
            return Err(Error::unimplemented(
                "the input sequence_lens is not supported; export the model with opset 9 or later",
            ));
        }
        let inputs = node.values(1)?;
        tensors(b, inputs.iter().copied())?;
        let repeat = Repeat {
            scanned: inputs.into_iter().map(|input| (input, Sweep::default())).collect(),
            stacked: forwards(vec![None; node.graph("body").outputs.len()]),
            captures: node.captured(),
            ..Repeat::default()
        };
        b.repeat(repeat, |b, turn| {
            Ok((None, self.scan(b, node, turn.slices, turn.captured)?.into_vec()))
        })
    }

    fn map(&mut self, b: &mut Builder<'_>, node: &Holder<'_>) -> Result<Values> {
        let (inputs, start) = (node.values(0)?, self.origins.len());
        let outputs = node.body("body", inputs.len(), node.op.outputs)?.outputs.len();
        let repeat = Repeat {
            count: Some(b.call_with("SequenceLength", &inputs[..1], &[])?),
            carried: vec![b.call_with("SequenceEmpty", &[], &[])?; outputs],
            captures: [&inputs[..], &node.captured()].concat(),
            ..Repeat::default()
        };
        b.repeat(repeat, |b, turn| {
            let (whole, captured) = turn.captured.split_at(inputs.len());
            let element = |&input: &Value| match b.program.facts(input).container {
                Some(_) => b.call_with("SequenceAt", &[input, turn.number], &[]),
                None => Ok(input),
            };
            let elements = whole.iter().map(element).collect::<Result<Vec<_>>>()?;
            let results = self.turn(b, (node, start), &elements, captured)?;
            let longer = (turn.carried.iter().zip(results))
                .map(|(&so_far, result)| b.call_with("SequenceInsert", &[so_far, result], &[]));
            Ok((None, longer.collect::<Result<_>>()?))
        })
    }
}

/// Refuses sequences and optionals.
pub(super) fn tensors(b: &Builder<'_>, values: impl IntoIterator<Item = Value>) -> Result<()> {
    match values.into_iter().find_map(|value| b.program.facts(value).container.as_ref()) {
        Some(kind) => {
            Err(Error::invalid(format!("takes a tensor, but was given {}", kind.words())))
        }
        None => Ok(()),
    }
}
