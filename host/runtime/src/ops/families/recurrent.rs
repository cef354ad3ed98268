//! RNN, GRU and LSTM, each written as one product over all the steps and then a loop.

use super::heads::expect_rank;
use super::*;
use crate::ops::{Repeat, Sweep, builtin};

const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL: [usize; 2] = [5, 6];
const PEEPHOLES: usize = 7;

pub(super) fn ops() -> Vec<Definition> {
    let rest = [data("B"), fixed("sequence_lens"), data("initial_h"), data("initial_c"), data("P")];
    let inputs = [&["X", "W", "R"].map(data)[..], &rest.map(|input| input.optional())].concat();
    let op = |name, count: usize, outputs| {
        (Definition::composite(name, &inputs[..count], recurrence).outputs(outputs))
            .attribute("direction", "forward")
            .attribute("layout", 0)
            .attribute("activation_alpha", Attribute::Floats(vec![]))
            .attribute("activation_beta", Attribute::Floats(vec![]))
            .with("activations", Presence::Optional, Attribute::Strings(vec![]))
            .with("clip", Presence::Optional, 0.0)
            .with("hidden_size", Presence::Optional, 0)
            .complete(check_clip)
    };
    vec![
        op("RNN", 6, 2),
        op("GRU", 6, 2).attribute("linear_before_reset", 0),
        op("LSTM", 8, 3).attribute("input_forget", 0),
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
fn directions(op: &Op) -> Result<&'static [bool]> {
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

/// Equal parts of the last axis.
fn parts<const N: usize>(b: &mut Builder<'_>, x: Value) -> Result<[Value; N]> {
    let parts = b.apply(Op::new(builtin("Split"), &[("axis", (-1).into())], N)?, &[Some(x)])?;
    Ok(std::array::from_fn(|index| parts[index]))
}

fn recurrence(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, batch_first) = (b.takes(op, inputs, Takes::Floats)?, op.int("layout") != 0);
    b.inspect(op, inputs, |site| expect_rank(site, &[0, 1, 2, INITIAL[0], INITIAL[1]], 3))?;
    let mut inputs = inputs.to_vec();
    for (index, input) in inputs.iter_mut().enumerate() {
        if let Some(x) = input.filter(|_| batch_first && (index == 0 || INITIAL.contains(&index))) {
            *input = Some(b.permuted(x, [1, 0, 2])?);
        }
    }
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
        let order: &[usize] = if index == 0 { &[2, 0, 1, 3] } else { &[1, 0, 2] };
        let all = if batch_first { b.permuted(all, order.iter().copied())? } else { all };
        b.cast(all, dtype)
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
    let mut projected = formula!(b, MatMul(x, Transpose(w)))?;
    let mut captures = vec![r];
    if let Some(both) = own(b, BIAS)? {
        let [mut bias, recurrent] = parts(b, both)?;
        if op.is("GRU") && op.int("linear_before_reset") != 0 {
            captures.push(recurrent)
        } else {
            bias = formula!(b, Add(bias, recurrent))?
        }
        projected = formula!(b, Add(projected, bias))?;
    }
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
        let sums = formula!(b, Add(MatMul(h, r), x))?;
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
            let sums = formula!(b, MatMul(h, r))?;
            let sums = bias.map_or(Ok(sums), |bias| formula!(b, Add(sums, bias)))?;
            parts(b, sums)?
        } else {
            let [update, reset, new] = parts(b, r)?;
            [formula!(b, MatMul(h, update))?, formula!(b, MatMul(h, reset))?, new]
        };
        let sums = [formula!(b, Add(update, x_update))?, formula!(b, Add(reset, x_reset))?];
        let (update, reset) = (self.gate(b, 0, sums[0])?, self.gate(b, 0, sums[1])?);
        let new = match resets_last {
            true => formula!(b, Add(Mul(reset, new), x_new))?,
            false => formula!(b, Add(MatMul(Mul(reset, h), new), x_new))?,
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
