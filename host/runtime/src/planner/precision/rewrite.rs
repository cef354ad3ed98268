//! Gives the chosen nodes 16 bits: converts their constants, and adds the casts around them.

use std::collections::{HashMap, HashSet};

use smallvec::{SmallVec, smallvec};

use super::choice::Kernels;
use super::logits::{Logit, as_read};
use super::magnitude::MOST_MASKS;
use super::survey::{Holder, Survey, dtype, is_arithmetic, is_single, read};
use crate::ir::dtype_to_onnx;
use crate::kernels::{has_kernel, runs_on};
use crate::ops::attention::{self, BIAS, MASK};
use crate::ops::{Action, Facts, Node, Op, Program, Site, Type, Value, builtin};
use crate::plugin::check_cancellation;
use crate::tensor::Identity;
use crate::tensor::shape::Dims;
use crate::{Array, DType, Result, bf16, f16};

/// What a mask becomes in `float16`. A score of up to ±16 vanishes in it, as any does in the mask
/// that it stands for, and one down to −16,000 does not make it infinite.
const MASK_IN_FLOAT16: f32 = -49152.0;
/// As above, with room for a kernel to scale it.
const MASK_IN_BFLOAT16: f32 = -1e36;
/// In a mask that is less deep than this, `float32` keeps a score's units.
const DROWNING: f64 = (1 << 24) as f64;

/// What a model and its bodies share.
struct Shared<'a> {
    kernels: &'a Kernels<'a>,
    /// The deepest that one mask may be, if the sum of them all is to be finite.
    mask: f32,
    /// Constants, by their data and by whether they are masks.
    converted: HashMap<(Identity, Dims, bool), Array>,
    narrowed: HashSet<usize>,
}

struct Rewriter<'a, 'b> {
    shared: &'a mut Shared<'b>,
    survey: &'a Survey,
    program: &'a mut Program,
    /// The 16-bit value for each of `float32`, as it is and as a mask.
    narrow: HashMap<(Value, bool), Value>,
    /// The 16-bit values that may hold a mask which was made smaller, each with the value that tells
    /// where it does not, once there is one.
    shrunk: HashMap<Value, Option<Value>>,
    /// For each given value, whether it is to be had in `float32` by now.
    is_wide: Vec<bool>,
    /// Whether it is on the CPU, or is an input or an output of the model, so that to convert it
    /// there moves none of the model's work.
    is_at_edge: Vec<bool>,
    /// How many reads in 16 bits would leave each value with no reader.
    reads: Vec<usize>,
    /// Of the node that is being added.
    origins: SmallVec<[usize; 1]>,
}

/// Gives the origins of the nodes that now compute in 16 bits.
pub(super) fn apply(
    program: &mut Program,
    survey: &Survey,
    kernels: &Kernels<'_>,
) -> Result<HashSet<usize>> {
    let mask = if kernels.half == DType::F16 { MASK_IN_FLOAT16 } else { MASK_IN_BFLOAT16 };
    let (converted, narrowed) = Default::default();
    let mut shared =
        Shared { kernels, mask: mask / most_masks(survey) as f32, converted, narrowed };
    let mut rewriter = Rewriter::new(&mut shared, survey, program, &[]);
    rewriter.find_edges(true);
    rewriter.run(&[])?;
    Ok(shared.narrowed)
}

/// How many masks are added to one score. A sum of more than the most stays in `float32`.
fn most_masks(survey: &Survey) -> u32 {
    let scores = survey.magnitudes.iter().zip(&survey.logits).filter(|it| it.1.is_score());
    let inner = survey.bodies.values().flatten().map(most_masks);
    scores.map(|it| it.0.masks).chain(inner).fold(1, u32::max).min(MOST_MASKS)
}

fn cast(to: DType) -> Result<Op> {
    Op::new(builtin("Cast"), &[("to", dtype_to_onnx(to).into())], 1)
}

impl<'a, 'b> Rewriter<'a, 'b> {
    /// `origins` are those of the node that holds the program.
    fn new(
        shared: &'a mut Shared<'b>,
        survey: &'a Survey,
        program: &'a mut Program,
        origins: &[usize],
    ) -> Self {
        let is_wide = survey.choice.values.iter().map(|is_narrow| !is_narrow).collect();
        let (reads, is_at_edge) = (program.uses(), Vec::new());
        let (narrow, shrunk, origins) = (HashMap::new(), HashMap::new(), origins.into());
        Self { shared, survey, program, narrow, shrunk, is_wide, is_at_edge, reads, origins }
    }

    fn find_edges(&mut self, is_model: bool) {
        let (program, choice) = (&*self.program, &self.survey.choice);
        let mut edges: Vec<_> = program.values.iter().map(|facts| facts.from_shapes).collect();
        let is_on_cpu = |node: usize| !choice.nodes[node] && !choice.runs_wide[node];
        program.inputs.iter().for_each(|x| edges[x.0] |= is_model);
        for (index, node) in program.nodes.iter().enumerate() {
            let is_reshaped = matches!(node.op.definition.action, Action::Reshape)
                && !choice.nodes[index]
                && node.inputs[0].is_some_and(|x| edges[x.0] && !choice.values[x.0]);
            for y in &node.outputs {
                let is_read_on_cpu = || {
                    let mut readers = self.survey.readers[y.0].iter();
                    readers.all(|&reader| choice.nodes[reader] || is_on_cpu(reader))
                        && (is_model || !self.survey.is_output[y.0])
                };
                edges[y.0] |= match choice.values[y.0] {
                    true => is_read_on_cpu(),
                    false => is_reshaped || is_on_cpu(index),
                };
            }
        }
        self.is_at_edge = edges;
    }

    /// The outputs at the places `narrow` are left in 16 bits.
    fn run(&mut self, narrow: &[usize]) -> Result<()> {
        for at in 0..self.program.inputs.len() {
            let x = self.program.inputs[at];
            if !self.is_wide[x.0] {
                self.program.inputs[at] = self.define_term(x, true);
            }
        }
        let around = self.origins.clone();
        for (index, node) in std::mem::take(&mut self.program.nodes).into_iter().enumerate() {
            check_cancellation()?;
            self.origins = if node.origins.is_empty() { &around } else { &node.origins }.clone();
            match Holder::of(&node) {
                Some(_) => self.add_holder(index, node)?,
                None if node.op.is("Cast") => self.add_cast(index, node)?,
                None => self.add(index, node)?,
            }
        }
        if !around.is_empty() {
            self.origins = around;
        }
        for at in 0..self.program.outputs.len() {
            let y = self.program.outputs[at];
            self.program.outputs[at] =
                if narrow.contains(&at) { self.narrow[&(y, false)] } else { self.wide(y)? };
        }
        Ok(())
    }

    fn add(&mut self, index: usize, given: Node) -> Result<()> {
        let (mut node, is_narrow) = (given.clone(), self.survey.choice.nodes[index]);
        let mut only_shapes: Vec<_> = node.inputs.iter().map(Option::is_some).collect();
        for (at, x) in read(&given) {
            only_shapes[at] = false;
            node.inputs[at] = Some(match is_narrow && is_arithmetic(&given, at) {
                true => self.narrowed(x, as_read(self.program, &self.survey.logits, &given, at))?,
                false => self.wide(x)?,
            });
        }
        if is_narrow && !node.op.definition.fixed_output {
            let is_shrunk = node.inputs.iter().flatten().any(|x| self.shrunk.contains_key(x));
            node.outputs.iter_mut().for_each(|y| *y = self.define_term(*y, is_shrunk));
            self.drown_masked_scores(&mut node)?;
        }
        // Nothing need be cast to learn its shape, unless the op looks at its type too.
        let donors = || {
            (0..only_shapes.len())
                .filter(|&at| only_shapes[at])
                .filter_map(|at| Some((at, given.inputs[at]?)))
        };
        if donors().any(|(_, x)| !self.is_wide[x.0]) {
            let mut sparing = node.clone();
            for (at, x) in donors().filter(|it| !self.is_wide[it.1.0]) {
                sparing.inputs[at] = Some(self.narrow[&(x, false)]);
            }
            if self.is_well_typed(&sparing) {
                node = sparing;
            } else {
                donors().try_for_each(|(_, x)| self.wide(x).map(drop))?;
            }
        }
        if is_narrow && matches!(node.op.definition.action, Action::Kernel(..)) {
            self.shared.narrowed.extend(&self.origins);
        }
        self.program.nodes.push(node);
        Ok(())
    }

    /// Attention adds its bias in `float32`, where a score does not vanish in a mask that was made
    /// smaller. So it is told to take those scores for 0, and a wholly masked row stays even.
    fn drown_masked_scores(&mut self, node: &mut Node) -> Result<()> {
        let Kernels { device, half, .. } = *self.shared.kernels;
        let input = |at: usize| node.inputs.get(at).copied().flatten();
        let fits = half == DType::F16 && node.op.to_string() == attention::NAME;
        let Some(bias) = input(BIAS).filter(|_| fits && input(MASK).is_none()) else {
            return Ok(());
        };
        let seen = match self.shrunk.get(&bias) {
            None => return Ok(()),
            Some(&Some(seen)) => seen,
            Some(None) => {
                let deepest = self.constant(Array::number(half, self.shared.mask.into())?);
                let (seen, origins) = (self.value(bias, DType::BOOL), self.origins.clone());
                let op = Op::new::<&str>(builtin("Greater"), &[], 1)?;
                let inputs = vec![Some(bias), Some(deepest)];
                let compare = Node { op, inputs, outputs: smallvec![seen], origins };
                if !runs_on(device, self.program, &compare)? {
                    return Ok(());
                }
                self.program.nodes.push(compare);
                self.shrunk.insert(bias, Some(seen));
                seen
            }
        };
        let mut masked = node.clone();
        masked.inputs.resize(masked.inputs.len().max(MASK + 1), None);
        masked.inputs[MASK] = Some(seen);
        masked.op.set("mask_value", 0.0);
        if has_kernel(device, self.program, &masked)? {
            *node = masked;
        }
        Ok(())
    }

    fn is_well_typed(&self, node: &Node) -> bool {
        let Some(inputs) = self.program.operands(&node.inputs) else { return false };
        (node.op.definition.infer)(&Site { op: &node.op, inputs: &inputs }).is_ok_and(|types| {
            types.iter().zip(&node.outputs).all(|(ty, &y)| dtype(self.program, y) == Some(ty.dtype))
        })
    }

    /// One of the model's own casts goes straight from or to 16 bits, or is left out.
    fn add_cast(&mut self, index: usize, mut node: Node) -> Result<()> {
        let (Some(x), y, half) = (node.inputs[0], node.outputs[0], self.shared.kernels.half) else {
            return self.add(index, node);
        };
        if self.survey.choice.nodes[index] {
            if dtype(self.program, x) == Some(half) {
                self.narrow.insert((y, false), x);
                return Ok(());
            }
            (node.op, node.outputs[0]) = (cast(half)?, self.define(y));
            self.program.values[node.outputs[0].0].is_conversion = self.is_at_edge[x.0];
        } else if !self.is_wide[x.0] {
            node.inputs[0] = Some(self.narrow[&(x, false)]);
            if dtype(self.program, y) == Some(half) {
                // A view that changes nothing.
                node.op = Op::new(builtin("Reshape"), &[("allowzero", 0.into())], 1)?;
                let rank = self.program.facts(y).ty.as_ref().map_or(0, |ty| ty.shape.len());
                node.inputs.push(Some(self.constant(Array::vector(vec![0_i64; rank]))));
            } else if self.survey.choice.runs_wide[index]
                && !runs_on(self.shared.kernels.device, self.program, &node)?
            {
                node.inputs[0] = Some(self.wide(x)?);
            }
        }
        self.program.nodes.push(node);
        Ok(())
    }

    fn add_holder(&mut self, index: usize, given: Node) -> Result<()> {
        let (mut node, surveys) = (given.clone(), &self.survey.bodies[&index]);
        let holder = Holder::of(&given).expect("the caller has checked");
        for (at, x, inner) in holder.passed(&given) {
            let own = holder.bodies[0].inputs[inner].0;
            node.inputs[at] = Some(match surveys[0].choice.values[own] {
                true => self.narrowed(x, surveys[0].logits[own])?,
                false => self.wide(x)?,
            });
        }
        let narrow: Vec<_> =
            (0..node.outputs.len()).filter(|&at| !self.is_wide[node.outputs[at].0]).collect();
        let inner: Vec<_> = narrow.iter().map(|at| at + usize::from(holder.is_loop)).collect();
        let mut surveys = surveys.iter();
        node.op.edit_bodies(|body| {
            let survey = surveys.next().expect("each body was surveyed");
            let mut rewriter = Rewriter::new(self.shared, survey, body, &self.origins);
            rewriter.find_edges(false);
            rewriter.run(&inner)
        })?;
        node.op.retype_outputs(&narrow, self.shared.kernels.half)?;
        narrow
            .into_iter()
            .for_each(|at| node.outputs[at] = self.define_term(node.outputs[at], true));
        self.program.nodes.push(node);
        Ok(())
    }

    /// A new value in the shape of `like`.
    fn value(&mut self, like: Value, dtype: DType) -> Value {
        let Facts { ty, from_shapes, .. } = self.program.facts(like);
        let ty = ty.as_ref().map(|ty| Type { dtype, ..ty.clone() });
        self.program.values.push(Facts { ty, from_shapes: *from_shapes, ..Facts::default() });
        Value(self.program.values.len() - 1)
    }

    /// The value of 16 bits that is made in place of `y`.
    fn define(&mut self, y: Value) -> Value {
        let narrow = self.value(y, self.shared.kernels.half);
        self.narrow.insert((y, false), narrow);
        narrow
    }

    /// The same, for one that may have been made from a mask that is now smaller.
    fn define_term(&mut self, y: Value, may_be_shrunk: bool) -> Value {
        let narrow = self.define(y);
        if may_be_shrunk && self.survey.logits[y.0] == Logit::Term {
            self.shrunk.insert(narrow, None);
        }
        narrow
    }

    fn constant(&mut self, array: Array) -> Value {
        let (ty, constant) = (Some(Type::of(&array)), Some(array));
        self.program.values.push(Facts { ty, constant, from_shapes: true, ..Facts::default() });
        Value(self.program.values.len() - 1)
    }

    /// Adds a step in converting `x`. It is none of the model's nodes, unless it takes a value to
    /// the CPU and back: that is the fallback of the node that is being added.
    fn step(&mut self, x: Value, op: Op, inputs: &[Value], output: Value) -> Result<Value> {
        let inputs = inputs.iter().copied().map(Some).collect();
        let mut node = Node { op, inputs, outputs: smallvec![output], origins: SmallVec::new() };
        if self.is_at_edge[x.0] || runs_on(self.shared.kernels.device, self.program, &node)? {
            self.program.values[output.0].is_conversion = true;
        } else {
            node.origins = self.origins.clone();
        }
        self.program.nodes.push(node);
        Ok(output)
    }

    fn wide(&mut self, x: Value) -> Result<Value> {
        if !std::mem::replace(&mut self.is_wide[x.0], true) {
            self.step(x, cast(DType::F32)?, &[self.narrow[&(x, false)]], x)?;
        }
        Ok(x)
    }

    /// `x` in 16 bits, for a reader that makes this `logit` of it.
    fn narrowed(&mut self, x: Value, logit: Logit) -> Result<Value> {
        debug_assert!(is_single(self.program, x));
        let (size, constant) =
            (self.survey.magnitudes[x.0], self.program.facts(x).constant.clone());
        // A mask that the model is given may be of any depth.
        let may_be_given = logit == Logit::Term && !size.is_activation && constant.is_none();
        let is_deep = logit.is_score() && size.depth > f64::from(-self.shared.mask);
        let is_mask = (may_be_given || is_deep) && !self.survey.choice.values[x.0];
        if !self.narrow.contains_key(&(x, is_mask)) {
            let narrow = match &constant {
                Some(array) => {
                    let array = self.converted(array, is_mask, size.scale.max(size.depth))?;
                    self.constant(array)
                }
                None => {
                    let half = self.shared.kernels.half;
                    let (bounded, y) =
                        (if is_mask { self.bounded(x)? } else { x }, self.value(x, half));
                    self.step(x, cast(half)?, &[bounded], y)?
                }
            };
            self.narrow.insert((x, is_mask), narrow);
            let drowned_scores = may_be_given || size.depth >= DROWNING;
            self.shrunk.extend((is_mask && drowned_scores).then_some((narrow, None)));
        }
        // A weight goes with its last reader, so that the two copies of a model never add up.
        self.reads[x.0] -= 1;
        if self.reads[x.0] == 0 {
            self.program.values[x.0].constant = None;
        }
        Ok(self.narrow[&(x, is_mask)])
    }

    /// A mask whose finite elements will stay so. −∞ stays too, since a model may test for it.
    fn bounded(&mut self, x: Value) -> Result<Value> {
        let [deepest, never] =
            [self.shared.mask, f32::NEG_INFINITY].map(|it| self.constant(Array::scalar(it)));
        let mut apply = |name, inputs: &[Value], dtype| {
            let y = self.value(x, dtype);
            self.step(x, Op::new::<&str>(builtin(name), &[], 1)?, inputs, y)
        };
        let is_never = apply("Equal", &[x, never], DType::BOOL)?;
        let raised = apply("Max", &[x, deepest], DType::F32)?;
        apply("Where", &[is_never, x, raised], DType::F32)
    }

    /// A constant in 16 bits, whose finite elements are at most `largest`, and stay finite.
    fn converted(&mut self, array: &Array, is_mask: bool, largest: f64) -> Result<Array> {
        let Shared { kernels, mask, converted, .. } = self.shared;
        let Kernels { device, half, .. } = **kernels;
        let key = (array.identity(), array.shape().into(), is_mask);
        if let Some(known) = converted.get(&key) {
            return Ok(known.clone());
        }
        let most = if half == DType::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
        let (least, mut array) = (if is_mask { *mask } else { -most }, array.clone());
        if largest > f64::from(-least) {
            let bound = |it: f32| if it.is_finite() { it.clamp(least, most) } else { it };
            let values: Vec<_> = array.to_vec::<f32>()?.into_iter().map(bound).collect();
            array = Array::new(array.shape(), values)?;
        }
        let narrow = device.fold(&cast(half)?, &[Some(&array)])?.remove(0);
        Ok(converted.entry(key).or_insert(narrow).clone())
    }
}
