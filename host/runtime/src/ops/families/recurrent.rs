//! RNN, GRU and LSTM. The forms of the last two cover the cells that libraries have. Any cell can be
//! written as one product over all the steps and then a loop.

use super::heads::expect_rank;
use super::*;
use crate::ops::{Repeat, Sweep, builtin};

const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL: [usize; 2] = [5, 6];
const PEEPHOLES: usize = 7;
/// The planner fuses nothing in a decomposition.
const FUSED: &str = "plugbay.FusedMatMul";

pub(super) fn ops() -> Vec<Definition> {
    let rest = [data("B"), fixed("sequence_lens"), data("initial_h"), data("initial_c"), data("P")];
    let inputs = [&["X", "W", "R"].map(data)[..], &rest.map(|input| input.optional())].concat();
    let lstm = "X [steps, batch, width], W [D, 4H, width], R [D, 4H, H]; optional B [D, 8H], lengths [batch] fixed as \
                int32, initial h and c [D, batch, H], and peepholes P [D, 3H] → always all of Y [steps, D, batch, H] \
                and the final h and c [D, batch, H]. This is ONNX's cell with sigmoid and tanh, no clip and a forget \
                gate of its own. The gates are in the order i, o, f, c, and B has W's biases and then R's. The \
                direction is `forward` or `reverse`, with D = 1, or `bidirectional`, which is both in that order. Each \
                sequence has the steps before its length, and Y is 0 at the others. With a length of 0 the final \
                states are 0, and one that is not from 0 to steps is an error or a fault. Any other input that is left \
                out is 0. steps and width may be 0.";
    let gru = "X, W [D, 3H, width], R [D, 3H, H]; optional B [D, 6H], lengths and initial h → always both Y and the \
               final h, as for LSTM. The gates are in the order z, r, h. r scales the state before its product with R, \
               or if `linear_before_reset` is 1, that product plus its bias.";
    let formed = |name, count: usize, text| {
        Definition::new(name, 14, &inputs[..count], infer, Action::Kernel(Arrange::AsIs, text))
            .numerics(|_| Numerics::Multiplies)
            .lower(to_form)
            .decompose(recurrence)
    };
    let op = |definition: Definition, outputs| {
        (definition.outputs(outputs).attribute("direction", "forward").shown())
            .attribute("layout", 0)
            .attribute("activation_alpha", Attribute::Floats(vec![]))
            .attribute("activation_beta", Attribute::Floats(vec![]))
            .with("activations", Presence::Optional, Attribute::Strings(vec![]))
            .with("clip", Presence::Optional, 0.0)
            .with("hidden_size", Presence::Optional, 0)
            .complete(check_clip)
    };
    vec![
        op(Definition::composite("RNN", &inputs[..6], recurrence), 2),
        op(formed("GRU", 6, gru), 2).attribute("linear_before_reset", 0).shown().complete(|op| {
            op.set("linear_before_reset", i64::from(op.int("linear_before_reset") != 0));
            check_clip(op)
        }),
        op(formed("LSTM", 8, lstm), 3).attribute("input_forget", 0),
    ]
}

/// As in ONNX Runtime, RNN alone takes a negative threshold, for none.
fn check_clip(op: &mut Op) -> Result<()> {
    match op.get("clip") {
        Some(&Attribute::Float(clip)) if !(clip > 0.0 || clip < 0.0 && op.is("RNN")) => {
            Err(Error::invalid(format!(
                "the attribute clip is {clip}, but must be positive; leave it out for no clipping"
            )))
        }
        _ => Ok(()),
    }
}

/// How many gates the op has, and the default activations of one direction.
fn design(op: &Op) -> (usize, &'static [&'static str]) {
    // A step of the op has a longer name.
    match &op.definition.name[..3] {
        "RNN" => (1, &["Tanh"]),
        "GRU" => (3, &["Sigmoid", "Tanh"]),
        _ => (4, &["Sigmoid", "Tanh", "Tanh"]),
    }
}

/// Whether each direction goes backwards.
pub(super) fn directions(op: &Op) -> Result<&'static [bool]> {
    Ok(match op.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    })
}

#[derive(Clone, Copy)]
struct Activation {
    name: &'static str,
    alpha: f64,
    beta: f64,
}

/// Each activation, with the defaults of the parameters that it takes.
const ACTIVATIONS: [(&str, &[f64]); 11] = [
    ("Relu", &[]),
    ("Tanh", &[]),
    ("Sigmoid", &[]),
    ("Softsign", &[]),
    ("Softplus", &[]),
    ("LeakyRelu", &[0.01]),
    ("ThresholdedRelu", &[1.0]),
    ("Elu", &[1.0]),
    ("HardSigmoid", &[0.2, 0.5]),
    ("Affine", &[1.0, 0.0]),
    ("ScaledTanh", &[1.0, 1.0]),
];

/// Those of every direction, in order.
fn activations(op: &Op) -> Result<Vec<Activation>> {
    let defaults = design(op).1.repeat(directions(op)?.len());
    let names: Vec<_> = match op.get("activations") {
        Some(Attribute::Strings(names)) => names.iter().map(Vec::as_slice).collect(),
        _ => defaults.iter().map(|name| name.as_bytes()).collect(),
    };
    if names.len() < defaults.len() {
        let (has, needs) = (names.len(), defaults.len());
        return Err(Error::invalid(format!("activations has {has} names, but needs {needs}")));
    }
    let mut parameters = ["activation_alpha", "activation_beta"].map(|name| match op.get(name) {
        Some(Attribute::Floats(values)) => values.iter(),
        _ => [].iter(),
    });
    let activation = |given: &[u8]| {
        let known = ACTIVATIONS.iter().find(|known| known.0.as_bytes().eq_ignore_ascii_case(given));
        let &(name, defaults) = known.ok_or_else(|| {
            let (given, all) = (given.escape_ascii(), ACTIVATIONS.map(|known| known.0));
            Error::invalid(format!("activations has \"{given}\", which is not one of {all:?}"))
        })?;
        let [alpha, beta] = [0, 1].map(|index| {
            defaults.get(index).map_or(0.0, |default| *parameters[index].next().unwrap_or(default))
        });
        Ok(Activation { name, alpha, beta })
    };
    names.into_iter().map(activation).collect()
}

impl Activation {
    fn apply(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        let Self { name, alpha, beta } = self;
        let attributes = [("alpha", alpha.into()), ("beta", beta.into())];
        match name {
            "Affine" => formula!(b, Add(Mul(x, alpha), beta)),
            "ScaledTanh" => formula!(b, Mul(Tanh(Mul(x, beta)), alpha)),
            _ => b.call_with(name, &[x], &attributes[..builtin(name).attributes.len()]),
        }
    }
}

/// Checks inputs that have the steps, or the directions, first.
fn check(site: &Site<'_>) -> Result<Types> {
    let (x, op) = (site.input(0).shape, site.op);
    let hidden = op.get("hidden_size").map_or(site.input(2).shape[2], |_| op.int("hidden_size"));
    let (ways, gates) = (directions(op)?.len() as i64, design(op).0 as i64);
    let times = |count| shape::product(&[count, hidden]);
    site.expect_shape(1, &[ways, times(gates), x[2]])?;
    site.expect_shape(2, &[ways, times(gates), hidden])?;
    site.expect_shape(BIAS, &[ways, times(2 * gates)])?;
    site.expect_shape(LENGTHS, &x[1..2])?;
    INITIAL.iter().try_for_each(|&index| site.expect_shape(index, &[ways, x[1], hidden]))?;
    site.expect_shape(PEEPHOLES, &[ways, times(3)])?;
    site.unchanged()
}

fn check_ranks(site: &Site<'_>) -> Result<()> {
    expect_rank(site, &[0, 1, 2, INITIAL[0], INITIAL[1]], 3)
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let dtype = site.dtype(Takes::Floats)?;
    check_ranks(site).and_then(|()| check(site))?;
    let (x, op) = (site.input(0).shape, site.op);
    let hidden = op.get("hidden_size").map_or(site.input(2).shape[2], |_| op.int("hidden_size"));
    let y = [x[0], directions(op)?.len() as i64, x[1], hidden];
    let output = |index: usize| Type { dtype, shape: y[index.min(1)..].into() };
    Ok((0..op.definition.outputs).map(output).collect())
}

/// Whether the attributes of an LSTM or a GRU leave it the cell that its form has.
pub(super) fn is_usual_cell(op: &Op) -> Result<bool> {
    let usual = design(op).1.repeat(directions(op)?.len());
    Ok(activations(op)?.iter().zip(usual).all(|(own, usual)| own.name == usual)
        && op.get("clip").is_none()
        && (op.is("GRU") || op.int("input_forget") == 0))
}

/// Gives a use that the form covers its steps first and all its outputs, and makes a loop of any other.
fn to_form(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let is_covered = is_usual_cell(op)?
        && optional(inputs, LENGTHS).is_none_or(|it| b.dtype(it).is_ok_and(|it| it == DType::I32));
    if !is_covered {
        return recurrence(b, op, inputs);
    }
    if op.int("layout") == 0 && op.outputs == op.definition.outputs {
        return Ok(None);
    }
    let mut whole = Op { outputs: op.definition.outputs, ..op.clone() };
    whole.set("layout", 0);
    let inputs = steps_first(b, op, inputs)?;
    let outputs = b.apply(whole, &inputs)?.into_iter().enumerate().take(op.outputs);
    outputs.map(|(index, y)| laid_out(b, op, index, y)).collect::<Result<_>>().map(Some)
}

/// The inputs as `layout = 0` has them.
fn steps_first(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Vec<Option<Value>>> {
    b.inspect(op, inputs, check_ranks)?;
    let mut inputs = inputs.to_vec();
    for (index, input) in inputs.iter_mut().enumerate().filter(|_| op.int("layout") != 0) {
        if let Some(x) = input.filter(|_| index == 0 || INITIAL.contains(&index)) {
            *input = Some(b.permuted(x, [1, 0, 2])?);
        }
    }
    Ok(inputs)
}

/// An output of `layout = 0`, in the op's own layout.
fn laid_out(b: &mut Builder<'_>, op: &Op, index: usize, y: Value) -> Result<Value> {
    match (op.int("layout"), index) {
        (0, _) => Ok(y),
        (_, 0) => b.permuted(y, [2, 0, 1, 3]),
        _ => b.permuted(y, [1, 0, 2]),
    }
}

/// Equal parts of the last axis.
fn parts<const N: usize>(b: &mut Builder<'_>, x: Value) -> Result<[Value; N]> {
    let parts = b.apply(Op::new(builtin("Split"), &[("axis", (-1).into())], N)?, &[Some(x)])?;
    Ok(std::array::from_fn(|index| parts[index]))
}

fn recurrence(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    let mut inputs = steps_first(b, op, inputs)?;
    inputs[0] = Some(b.private_op(op, "check", &inputs).reshape(check)?);
    if let (Some(x), Some(lengths)) = (inputs[0], optional(&inputs, LENGTHS)) {
        inputs[LENGTHS] = Some(checked_lengths(b, lengths, x)?);
    }
    let activations = activations(op)?;
    let mut results = Vec::new();
    for (way, (&backwards, activations)) in
        directions(op)?.iter().zip(activations.chunks(design(op).1.len())).enumerate()
    {
        results.push(direction(b, &Cell { op, activations }, &inputs, way, backwards)?);
    }
    let output = |index: usize| {
        // Y has the steps before the directions.
        let axis = usize::from(index == 0);
        let ways = results.iter().map(|outputs| b.with_axes(outputs[index], axis, 1));
        let ways = ways.collect::<Result<Vec<_>>>()?;
        let all = if let [only] = ways[..] { only } else { b.along("Concat", &ways, axis)? };
        laid_out(b, op, index, all).and_then(|all| b.cast(all, dtype))
    };
    (0..op.outputs).map(output).collect::<Result<_>>().map(Some)
}

/// The lengths as a column. One that is negative, or over the count of steps, is out of range.
fn checked_lengths(b: &mut Builder<'_>, lengths: Value, x: Value) -> Result<Value> {
    let column = b.indices("sequence_lens", lengths).and_then(|all| b.with_axes(all, 1, 1))?;
    let choices = formula!(b, Add({ b.extent(x, 0)? }, 1.0))?;
    let checked = b.call_with("plugbay.Ravel", &[column, choices], &[("negative", 0.into())])?;
    b.with_axes(checked, 1, 1)
}

/// The hidden state at every step, and then each state at the end.
fn direction(
    b: &mut Builder<'_>,
    cell: &Cell<'_>,
    inputs: &[Option<Value>],
    way: usize,
    backwards: bool,
) -> Result<Vec<Value>> {
    let (op, way) = (cell.op, b.constant(Array::scalar(way as i64)));
    let own = |b: &mut Builder<'_>, index| {
        let pick = |all| formula!(b, Gather(all, way)).and_then(|own| b.single(own));
        optional(inputs, index).map(pick).transpose()
    };
    let [x, w, r] = required(&[inputs[0], own(b, 1)?, own(b, 2)?]);
    let (x, r) = (b.single(x)?, formula!(b, Transpose(r))?);
    let mut operands = vec![x, formula!(b, Transpose(w))?];
    let mut captures = vec![r];
    if let Some(both) = own(b, BIAS)? {
        let [mut bias, recurrent] = parts(b, both)?;
        if op.is("GRU") && op.int("linear_before_reset") != 0 {
            captures.push(recurrent)
        } else {
            bias = formula!(b, Add(bias, recurrent))?
        }
        operands.push(bias);
    }
    let projected = b.call(if operands.len() > 2 { FUSED } else { "MatMul" }, &operands)?;
    captures.extend(own(b, PEEPHOLES)?);

    let sizes = [b.extent(x, 1)?, b.extent(r, 0)?];
    let zeros = formula!(b, Expand({ b.number(x, 0.0)? }, { b.along("Concat", &sizes, 0)? }))?;
    let initial = INITIAL[..op.definition.outputs - 1].iter().map(|&index| own(b, index));
    let carried = initial.map(|state| Ok(state?.unwrap_or(zeros))).collect::<Result<_>>()?;
    let steps = Sweep { axis: 0, backwards };
    let mut scanned = vec![(projected, steps)];
    let lengths = optional(inputs, LENGTHS);
    if let Some(lengths) = lengths {
        let live = formula!(b, Less({ b.positions(x, 0)? }, lengths))?;
        scanned.push((live, steps));
    }
    let repeat =
        Repeat { carried, scanned, captures, stacked: vec![(steps, None)], ..Repeat::default() };
    let mut results = b.repeat(repeat, |b, turn| {
        let mut next = cell.step(b, turn.slices[0], turn.carried, turn.captured)?;
        next.push(next[0]);
        // Past a sequence's end, its states stay as they are and its output is zero.
        if let Some(&live) = turn.slices.get(1) {
            let zero = b.number(next[0], 0.0)?;
            for (new, &old) in next.iter_mut().zip(turn.carried.iter().chain([&zero])) {
                *new = formula!(b, Where(live, { *new }, old))?;
            }
        }
        Ok((None, next))
    })?;
    results.rotate_right(1);
    // ONNX does not say what the states of an empty sequence are. ONNX Runtime's are zero.
    if let Some(lengths) = lengths {
        for state in &mut results[1..] {
            *state = formula!(b, Where(Less(0.0, lengths), { *state }, 0.0))?;
        }
    }
    results[0] = b.regroup(results[0], &[vec![(x, 0)], vec![(x, 1)], vec![(zeros, 1)]])?;
    Ok(results.into_vec())
}

/// `h · r + x`.
fn product_plus(b: &mut Builder<'_>, h: Value, r: Value, x: Value) -> Result<Value> {
    Ok(b.apply(Op::new::<&str>(builtin(FUSED), &[], 1)?, &[Some(h), Some(r), None, Some(x)])?[0])
}

/// The arithmetic of one step in one direction.
struct Cell<'a> {
    op: &'a Op,
    activations: &'a [Activation],
}

impl Cell<'_> {
    fn gate(&self, b: &mut Builder<'_>, activation: usize, mut x: Value) -> Result<Value> {
        if let Some(&Attribute::Float(bound @ 0.0..)) = self.op.get("clip") {
            x = formula!(b, Min(Max(x, { -bound }), bound))?;
        }
        self.activations[activation].apply(b, x)
    }

    /// The next states. `weights` is the recurrent matrix, and then a GRU's recurrent bias or an
    /// LSTM's peepholes, if it has them.
    fn step(
        &self,
        b: &mut Builder<'_>,
        x: Value,
        states: &[Value],
        weights: &[Value],
    ) -> Result<Vec<Value>> {
        let (h, r, extra) = (states[0], weights[0], weights.get(1).copied());
        if self.op.is("GRU") {
            return Ok(vec![self.gru(b, x, h, r, extra)?]);
        }
        let sums = product_plus(b, h, r, x)?;
        match states.get(1) {
            Some(&memory) => self.lstm(b, sums, memory, extra),
            None => Ok(vec![self.gate(b, 0, sums)?]),
        }
    }

    fn gru(
        &self,
        b: &mut Builder<'_>,
        x: Value,
        h: Value,
        r: Value,
        bias: Option<Value>,
    ) -> Result<Value> {
        let [x_update, x_reset, x_new] = parts(b, x)?;
        let resets_last = self.op.int("linear_before_reset") != 0;
        let [update, reset, new] = if resets_last {
            let sums = match bias {
                Some(bias) => b.call(FUSED, &[h, r, bias])?,
                None => formula!(b, MatMul(h, r))?,
            };
            let [update, reset, new] = parts(b, sums)?;
            [formula!(b, Add(update, x_update))?, formula!(b, Add(reset, x_reset))?, new]
        } else {
            let [update, reset, new] = parts(b, r)?;
            [product_plus(b, h, update, x_update)?, product_plus(b, h, reset, x_reset)?, new]
        };
        let (update, reset) = (self.gate(b, 0, update)?, self.gate(b, 0, reset)?);
        let new = match resets_last {
            true => formula!(b, Add(Mul(reset, new), x_new))?,
            false => formula!(b, Mul(reset, h)).and_then(|h| product_plus(b, h, new, x_new))?,
        };
        let new = self.gate(b, 1, new)?;
        formula!(b, Add(Mul(Sub(1.0, update), new), Mul(update, h)))
    }

    fn lstm(
        &self,
        b: &mut Builder<'_>,
        sums: Value,
        memory: Value,
        peepholes: Option<Value>,
    ) -> Result<Vec<Value>> {
        let sums: [_; 4] = parts(b, sums)?;
        let peepholes = peepholes.map(|all| parts::<3>(b, all)).transpose()?;
        let gate = |b: &mut Builder<'_>, index: usize, seen: Value| {
            let sum = sums[index];
            let sum = peepholes
                .map_or(Ok(sum), |all| formula!(b, Add(sum, Mul({ all[index] }, seen))))?;
            self.gate(b, 0, sum)
        };
        let input = gate(b, 0, memory)?;
        let forget = match self.op.int("input_forget") {
            0 => gate(b, 2, memory)?,
            _ => formula!(b, Sub(1.0, input))?,
        };
        let memory =
            formula!(b, Add(Mul(forget, memory), Mul(input, { self.gate(b, 1, sums[3])? })))?;
        let h =
            formula!(b, Mul({ gate(b, 1, memory)? }, { self.activations[2].apply(b, memory)? }))?;
        Ok(vec![h, memory])
    }
}
