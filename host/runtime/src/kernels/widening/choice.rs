//! Which nodes on 16-bit floats are computed in `float32`.

use std::collections::HashMap;

use super::{cast_to, data, dtype, may_be_half};
use crate::kernels::Target;
use crate::kernels::route::is_widened;
use crate::ops::{Action, Node, Numerics, Program, Role, Value, is_half};
use crate::{DType, Result};

/// A square, a power or an exponential is followed through this many elementwise ops, in search of
/// the one that brings it back into range.
const REACH: u8 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wish {
    None,
    /// It is worth two casts, if a value then passes unrounded to or from another node.
    Joined,
    /// The device would put it between casts anyway.
    Always,
}

struct Chooser<'a> {
    program: &'a Program,
    numerics: Vec<Numerics>,
    makers: Vec<Option<usize>>,
    /// The nodes that read each value, for more than its shape.
    readers: Vec<Vec<usize>>,
    wishes: Vec<Wish>,
}

pub(super) fn for_device(program: &Program, device: &Target) -> Result<Vec<bool>> {
    let mut chooser = Chooser::new(program);
    chooser.norms();
    chooser.steps_of_one_op();
    for (index, node) in program.nodes.iter().enumerate() {
        if chooser.can_widen(index, false) && is_widened(device, program, node)? {
            chooser.wishes[index] = Wish::Always;
        }
    }
    Ok(chooser.settle(true))
}

pub(super) fn for_any_device(program: &Program) -> Vec<bool> {
    let mut chooser = Chooser::new(program);
    chooser.norms();
    chooser.settle(false)
}

/// For each of a program's nodes, of any dtype, its part in the spelled-out norms.
pub(crate) struct Norms {
    pub is_step: Vec<bool>,
    /// It multiplies a value by itself.
    pub is_square: Vec<bool>,
}

impl Norms {
    pub(crate) fn of(program: &Program) -> Self {
        let mut chooser = Chooser::new(program);
        chooser.norms();
        Self {
            is_step: chooser.wishes.iter().map(|&wish| wish != Wish::None).collect(),
            is_square: (0..program.nodes.len()).map(|index| chooser.is_square(index)).collect(),
        }
    }
}

impl<'a> Chooser<'a> {
    fn new(program: &'a Program) -> Self {
        let count = program.values.len();
        let (mut makers, mut readers) = (vec![None; count], vec![Vec::new(); count]);
        for (index, node) in program.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.0] = Some(index));
            if !node.op.definition.reads_only_shape(0) {
                node.inputs.iter().flatten().for_each(|input| readers[input.0].push(index));
            }
        }
        let numerics = program.nodes.iter().map(|node| node.op.numerics()).collect();
        Self { program, numerics, makers, readers, wishes: vec![Wish::None; program.nodes.len()] }
    }

    fn nodes(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Node)> + use<'a> {
        self.program.nodes.iter().enumerate()
    }

    /// Whether it computes 16-bit floats from 16-bit floats; or, with `untyped`, whether it may.
    fn can_widen(&self, index: usize, untyped: bool) -> bool {
        let (program, node) = (self.program, &self.program.nodes[index]);
        let fits = |x| may_be_half(program, x) && (untyped || dtype(program, x).is_some());
        let is_needed_as_it_is = |(at, input): (usize, &Option<Value>)| {
            node.op.definition.role(at) != Role::Data
                && input.and_then(|input| dtype(program, input)).is_some_and(is_half)
        };
        !matches!(self.numerics[index], Numerics::Opaque | Numerics::Casts)
            && data(node).next().is_some_and(fits)
            && (node.op.definition.fixed_output || node.outputs.iter().copied().all(fits))
            && !node.inputs.iter().enumerate().any(is_needed_as_it_is)
    }

    /// The data that depends on more than constants and shapes, or all of it if none does.
    fn variables(&self, node: &'a Node) -> impl Iterator<Item = Value> + use<'a> {
        let program = self.program;
        let is_fixed = program.facts(node.outputs[0]).from_shapes;
        data(node).filter(move |&x| {
            let facts = program.facts(x);
            facts.constant.is_none() && (is_fixed || !facts.from_shapes)
        })
    }

    /// Whether it can be a step of a norm, between the sums.
    fn is_pointwise(&self, index: usize) -> bool {
        use Numerics::{Casts, Moves, Rounds, Selects};
        matches!(self.numerics[index], Moves | Selects | Rounds | Casts)
    }

    /// Whether it multiplies one value by itself, elementwise or as a dot product.
    fn is_square(&self, index: usize) -> bool {
        let source = |mut x: Value| {
            while let Some(maker) = self.makers[x.0].map(|maker| &self.program.nodes[maker])
                && (matches!(maker.op.definition.action, Action::Reshape)
                    || maker.op.is("Transpose"))
                && let Some(input) = maker.inputs[0]
            {
                x = input;
            }
            x
        };
        let node = &self.program.nodes[index];
        ["Mul", "MatMul", "Einsum"].iter().any(|name| node.op.is(name))
            && matches!(node.inputs[..], [Some(a), Some(b)] if source(a) == source(b))
    }

    /// A norm, a variance or a softmax leaves the range of 16 bits in its terms, their sum and what
    /// is computed from sums, and is back in it once those have been applied to its input. So this
    /// goes by that shape, and not by any one spelling.
    fn norms(&mut self) {
        let count = self.program.values.len();
        let (mut is_statistic, mut reach) = (vec![false; count], vec![0_u8; count]);
        // A dot product of a value with itself counts as a sum only once it is seen to be shrunk.
        let (mut inside, mut is_dot) = (vec![false; self.wishes.len()], vec![false; count]);
        for (index, node) in self.nodes() {
            let (numerics, name) = (self.numerics[index], node.op.definition.name.as_str());
            let grown = data(node).map(|x| reach[x.0]).max().unwrap_or(0);
            let shrinks =
                grown > 0 && matches!(name, "Sqrt" | "Log" | "Div" | "Reciprocal" | "Pow");
            let is_pointwise = self.is_pointwise(index);
            let reads_sum = is_pointwise && data(node).any(|x| is_statistic[x.0]);
            // A pool's result is as large as an image, so nothing is widened for its sake.
            let is_pool = name == "AveragePool";
            let sums = numerics == Numerics::Sums && (!is_pool || grown > 0);
            inside[index] = sums || reads_sum || shrinks && is_pointwise;
            // An epsilon or a gain may be a variable, as it is for a tape.
            let rank = |x: Value| self.program.facts(x).ty.as_ref().map(|ty| ty.shape.len());
            let is_small = |x: Value| is_statistic[x.0] || rank(x).is_some_and(|rank| rank < 2);
            let reads_dot = data(node).any(|x| is_dot[x.0]);
            let gives_statistic = sums
                || shrinks && reads_dot && self.variables(node).all(|x| is_dot[x.0])
                || matches!(name, "ReduceMax" | "ReduceMin")
                || reads_sum && self.variables(node).all(is_small);
            let gives_reach = match (name, numerics) {
                ("Pow" | "Exp", _) => REACH,
                _ if self.is_square(index) => REACH,
                ("Add" | "Sub" | "Mul", _) => grown.saturating_sub(1),
                (_, Numerics::Moves | Numerics::Selects | Numerics::Casts) => grown,
                _ => 0,
            };
            for output in &node.outputs {
                (is_statistic[output.0], reach[output.0]) = (gives_statistic, gives_reach);
                is_dot[output.0] =
                    gives_reach > 0 && (reads_dot || numerics == Numerics::Multiplies);
            }
        }
        // The terms are whatever is computed only for those nodes.
        for (index, node) in self.nodes().rev() {
            let mut readers = node.outputs.iter().flat_map(|y| &self.readers[y.0]).peekable();
            let is_term = readers.peek().is_some() && readers.all(|&reader| inside[reader]);
            inside[index] |= is_term && (self.is_pointwise(index) || self.is_square(index));
            if inside[index] {
                self.wishes[index] = Wish::Joined;
            }
        }
    }

    /// An op whose lowering would round more than once. One that multiplies matrices is left to the
    /// device, whose 16-bit products round their results whatever follows.
    fn steps_of_one_op(&mut self) {
        let mut roundings: HashMap<_, (usize, bool)> = HashMap::new();
        for (index, node) in self.nodes().filter(|&(index, _)| self.can_widen(index, false)) {
            let (count, multiplies) = roundings.entry(node.origins.last()).or_default();
            match self.numerics[index] {
                Numerics::Multiplies => *multiplies = true,
                Numerics::Rounds | Numerics::Sums | Numerics::Computes => *count += 1,
                _ => {}
            }
        }
        for (index, node) in self.nodes() {
            if let Some((2.., false)) = roundings.get(&node.origins.last()) {
                self.wishes[index] = Wish::Joined;
            }
        }
    }

    /// Whether a Cast's readers may have its input in place of its result. One that the model asks
    /// for is passed over only inside a norm, and never on the way to another Cast.
    fn may_skip_rounding(&self, index: usize, is_cast_again: bool, untyped: bool) -> bool {
        let node = &self.program.nodes[index];
        let Some(x) = node.inputs[0] else { return false };
        let maker = self.makers[x.0].map(|maker| &self.program.nodes[maker]);
        let ends_an_op = maker.is_some_and(|maker| maker.origins.last() == node.origins.last());
        let may_round = match node.inputs.get(1) {
            Some(&Some(like)) => untyped && may_be_half(self.program, like),
            _ => cast_to(node).is_some_and(is_half),
        };
        dtype(self.program, x).map_or(untyped, |dtype| matches!(dtype, DType::F32 | DType::F64))
            && may_round
            && (ends_an_op || self.wishes[index] != Wish::None && !is_cast_again)
    }

    /// For each node, whether an op of this kind reads its result, directly or through exact ops.
    fn are_read_by(&self, kind: Numerics) -> Vec<bool> {
        let mut found = vec![false; self.wishes.len()];
        for (index, node) in self.nodes().rev() {
            let mut readers = node.outputs.iter().flat_map(|y| &self.readers[y.0]);
            found[index] = readers.any(|&reader| match self.numerics[reader] {
                Numerics::Moves | Numerics::Selects => found[reader],
                other => other == kind,
            });
        }
        found
    }

    /// Grants the wishes that gain something, and adds the exact ops and the casts between them.
    fn settle(&self, untyped: bool) -> Vec<bool> {
        let (program, is_cast_again) = (self.program, self.are_read_by(Numerics::Casts));
        let is_compared = self.are_read_by(Numerics::Steps);
        let mut chosen = vec![false; self.wishes.len()];
        let mut is_wide = vec![false; program.values.len()];
        for (index, node) in self.nodes() {
            let (wish, is_fed) = (self.wishes[index], data(node).any(|x| is_wide[x.0]));
            let widens = cast_to(node).is_some_and(|to| !is_half(to));
            chosen[index] = match self.numerics[index] {
                Numerics::Casts if widens => is_fed,
                Numerics::Casts => self.may_skip_rounding(index, is_cast_again[index], untyped),
                _ if !self.can_widen(index, untyped) => false,
                _ if wish == Wish::Always => true,
                Numerics::Steps => is_fed,
                Numerics::Selects if wish == Wish::Joined => is_fed,
                // A value must equal its own copy.
                Numerics::Moves | Numerics::Selects if is_compared[index] => is_fed,
                Numerics::Moves | Numerics::Selects => {
                    is_fed && self.variables(node).all(|x| is_wide[x.0])
                }
                _ => wish == Wish::Joined,
            };
            let gives_wide = chosen[index] && !widens && !node.op.definition.fixed_output;
            node.outputs.iter().for_each(|y| is_wide[y.0] = gives_wide);
        }
        for (index, node) in self.nodes().rev() {
            let mut readers = node.outputs.iter().flat_map(|y| &self.readers[y.0]);
            let feeds = readers.any(|&reader| chosen[reader]);
            let is_exact = matches!(self.numerics[index], Numerics::Moves | Numerics::Selects);
            let is_fed = !is_exact && data(node).any(|x| is_wide[x.0]);
            chosen[index] &= self.wishes[index] == Wish::Always || feeds || is_fed;
        }
        chosen
    }
}
