//! Keeps quantised weights packed. A DequantizeLinear of a constant matrix waits for its readers: a
//! product or a Gather takes the codes, and only another op makes it floats.

use std::collections::HashMap;

use smallvec::smallvec;

use super::survey::{Callee, callee};
use super::{Awaited, Names, find};
use crate::Result;
use crate::ir::{Module, Node, Opsets};
use crate::ops::{Builder, Op, QuantizedMatrix, Values};
use crate::plugin::Registry;

/// The values of one graph that are waiting, by name, with how many reads of each are to come.
#[derive(Default)]
pub(super) struct PackedWeights<'g>(HashMap<&'g str, (QuantizedMatrix, usize)>);

impl<'g> PackedWeights<'g> {
    /// Takes a node that makes such a value, and so has no outputs yet, or that reads one as it is.
    /// A node with a flaw is left for its op to refuse.
    pub(super) fn take(
        &mut self,
        b: &mut Builder<'_>,
        (source, opsets): ((&Module, &Registry), &Opsets),
        node: &'g Node,
        (names, reads): (&Names<'_>, &HashMap<&str, usize>),
    ) -> Result<Option<Values>> {
        let waiting = match node.op.as_str() {
            // A tape, a trace and a compiler are to see the ops as they were written.
            _ if b.keeps_whole || !node.domain.is_empty() => return Ok(None),
            "DequantizeLinear" => None,
            "Transpose" | "Gather" if !self.0.is_empty() => Some(0),
            "MatMul" | "Gemm" if !self.0.is_empty() => Some(1),
            _ => return Ok(None),
        };
        let (Some(Callee::Op(definition, _)), [output]) =
            (callee(source, opsets, node), &node.outputs[..])
        else {
            return Ok(None);
        };
        let (mut inputs, mut given) = (Vec::new(), Vec::new());
        for (index, name) in node.inputs.iter().enumerate() {
            let input = if waiting == Some(index) { Ok(None) } else { find(names, name) };
            let Ok(input) = input else { return Ok(None) };
            let is_tensor = |value| b.program.facts(value).container.is_none();
            if input.is_some_and(|it| !is_tensor(it) || waiting.is_some() && b.is_four_bit(it)) {
                return Ok(None);
            }
            inputs.push(input);
            given.push(input.is_some() || waiting == Some(index));
        }
        let op = definition.check_inputs(&given).and(Op::new(definition, &node.attributes, 1));
        let Ok(op) = op else { return Ok(None) };
        let read = waiting.map(|index| node.inputs[index].as_str());
        let (made, y) = match read.map(|name| self.0.get(name)) {
            None => (QuantizedMatrix::of(b, &op, &inputs), None),
            Some(None) => return Ok(None),
            Some(Some((matrix, _))) => match (node.op.as_str(), &inputs[..]) {
                ("Transpose", _) => (matrix.transposed(&op), None),
                ("Gather", &[_, Some(indices)]) => (None, matrix.gather(b, &op, indices)?),
                _ => (None, matrix.product(b, &op, &inputs)?),
            },
        };
        let outputs = match (made, y) {
            (Some(matrix), _) if !output.is_empty() => {
                self.0.insert(output, (matrix, reads.get(&**output).copied().unwrap_or(0)));
                smallvec![]
            }
            (_, Some(y)) => smallvec![y],
            _ => return Ok(None),
        };
        if let Some((_, left)) = read.and_then(|name| self.0.get_mut(name)) {
            *left -= 1;
        }
        Ok(Some(outputs))
    }

    /// Makes floats of each of these values that is waiting and is not floats yet. Later products
    /// read those too, so that a weight is not held twice.
    pub(super) fn dequantize(
        &mut self,
        b: &mut Builder<'_>,
        wanted: impl Iterator<Item = &'g str>,
        (names, awaited): (&mut Names<'g>, &mut Awaited),
    ) -> Result<()> {
        for name in wanted {
            if let Some((matrix, left)) = self.0.remove(name) {
                let value = matrix.dequantized(b)?;
                *awaited.entry(value).or_default() += left;
                names.insert(name, Some(value));
            }
        }
        Ok(())
    }
}
