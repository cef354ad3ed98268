//! What ONNX Runtime's quantiser writes in its QOperator format. Most are one of ONNX's ops between
//! DequantizeLinear and QuantizeLinear, which is how they are lowered.

use smallvec::smallvec;

use crate::ops::definition::Parameter;
use crate::ops::families::normalization::flattening_softmax;
use crate::ops::families::quantization::check_dtype;
use crate::ops::families::windows::{filtering, pooling};
use crate::ops::families::*;
use crate::ops::{Rewrite, builtin};

const BYTES: &[DType] = &[DType::U8, DType::I8];

pub(super) fn ops() -> Vec<Definition> {
    let define = |name: &str, inputs: &[Parameter], lower: Rewrite| {
        Definition::composite(&format!("com.microsoft.{name}"), inputs, lower)
    };
    // A tensor, its scale and its zero point.
    let coded = |name: &str| {
        let zero_point = data(&format!("{name}_zero_point")).optional();
        [data(name), fixed(&format!("{name}_scale")), zero_point]
    };
    let unary = [&coded("X")[..], &coded("Y")[1..]].concat();
    let binary = [&coded("A")[..], &coded("B"), &coded("C")[1..]].concat();
    let choice = [&[fixed("condition")][..], &coded("X"), &coded("Y"), &coded("Z")[1..]].concat();
    let joined = [fixed("Y_scale"), data("Y_zero_point"), data("inputs").variadic()];
    let mut gemm = [&coded("A")[..], &coded("B"), &[fixed("C")], &coded("Y")[1..]].concat();
    gemm[6..].iter_mut().for_each(|input| input.optional = true);
    let mut filtered = [&coded("X")[..], &coded("W"), &coded("Y")[1..]].concat();
    filtered.iter_mut().for_each(|input| input.optional = false);
    filtered.push(fixed("B").optional());
    let tables = ["word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"];
    let each = |part: &str| tables.map(|table| format!("{table}{part}"));
    let names = ["input_ids", "segment_ids"].map(String::from).into_iter().chain(each(""));
    let names = names.chain(["mask".into()]).chain(each("_scale")).chain(each("_zero_point"));
    let is_optional = |name: &str| name.starts_with("segment") || name == "mask";
    let embedded = names.map(|name| Parameter { optional: is_optional(&name), ..data(&name) });
    vec![
        define("QuantizeLinear", &[&[data("x")], &coded("y")[1..]].concat(), as_standard)
            .attribute("axis", 1)
            .untyped(),
        define("DequantizeLinear", &coded("x"), as_standard).attribute("axis", 1).untyped(),
        define("QLinearAdd", &binary, elementwise),
        define("QLinearMul", &binary, elementwise),
        define("QLinearSigmoid", &unary, elementwise),
        define("QLinearLeakyRelu", &unary, elementwise).attribute("alpha", f64::from(0.01_f32)),
        define("QLinearSoftmax", &unary, softmax).attribute("axis", -1).with(
            "opset",
            Presence::Required,
            0,
        ),
        pooling(define("QLinearAveragePool", &unary, pool))
            .attribute("count_include_pad", 0)
            .attribute("channels_last", 0),
        define("QLinearGlobalAveragePool", &unary, pool).attribute("channels_last", 0),
        define("QLinearReduceMean", &unary, mean)
            .with("axes", Presence::Required, Attribute::Ints(vec![]))
            .with("keepdims", Presence::Required, 0),
        define("QLinearConcat", &joined, concat).with("axis", Presence::Required, 0),
        define("QLinearWhere", &choice, choose),
        define("QGemm", &gemm, product)
            .attribute("alpha", 1.0)
            .attribute("transA", 0)
            .attribute("transB", 0),
        filtering(define("QLinearConv", &filtered, convolution))
            .attribute("group", 1)
            .attribute("channels_last", 0),
        define("QEmbedLayerNormalization", &Vec::from_iter(embedded), embedding)
            .attribute("epsilon", f64::from(1e-12_f32))
            .outputs(2),
    ]
}

/// The attributes that ONNX's op shares.
fn passed_on(op: &Op) -> Vec<(&str, Attribute)> {
    let shared = op.named_attributes().filter(|(name, _)| *name != "channels_last");
    shared.map(|(name, value)| (name, value.clone())).collect()
}

fn as_standard(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    b.apply(Op::new(builtin(&op.definition.name), &passed_on(op), 1)?, inputs).map(Some)
}

/// The one scale and the one zero point of a tensor of bytes, as scalars.
#[derive(Clone, Copy)]
struct Coding {
    scale: Value,
    zero: Value,
}

impl Coding {
    /// From the input `at` and the next, for bytes of `dtype`.
    fn of(
        b: &mut Builder<'_>,
        (op, inputs): (&Op, &[Option<Value>]),
        at: usize,
        dtype: DType,
    ) -> Result<Self> {
        let name = |index: usize| match op.definition.inputs.get(index).filter(|it| !it.variadic) {
            Some(input) => input.name.clone(),
            None => format!("input {index}"),
        };
        let scale = optional(inputs, at);
        let scale = scale.ok_or_else(|| Error::invalid(format!("{} is missing", name(at))))?;
        let zero = optional(inputs, at + 1);
        let zero = zero.map_or_else(|| Array::number(dtype, 0.0).map(|it| b.constant(it)), Ok)?;
        check_dtype("a quantised tensor", dtype, BYTES)?;
        check_dtype(&name(at), b.dtype(scale)?, &[DType::F32])?;
        check_dtype(&name(at + 1), b.dtype(zero)?, &[dtype])?;
        let scale = b.only_element(&name(at), scale)?;
        Ok(Self { scale, zero: b.only_element(&name(at + 1), zero)? })
    }

    fn dequantize(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        b.call("DequantizeLinear", &[x, self.scale, self.zero])
    }

    fn quantize(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        b.call("QuantizeLinear", &[x, self.scale, self.zero])
    }

    /// The bytes at input `at`, which their own scale and zero point follow, in this coding.
    fn recode(
        self,
        b: &mut Builder<'_>,
        site: (&Op, &[Option<Value>]),
        at: usize,
    ) -> Result<Value> {
        let (x, dtype) = (required::<1>(&site.1[at..])[0], b.dtype(self.zero)?);
        check_dtype("each quantised tensor", b.dtype(x)?, &[dtype])?;
        let own = Self::of(b, site, at + 1, dtype)?;
        let constant = |value| b.program.facts(value).constant.as_ref();
        let is_same = |x, y| x == y || constant(x).is_some() && constant(x) == constant(y);
        if is_same(own.scale, self.scale) && is_same(own.zero, self.zero) {
            return Ok(x);
        }
        own.dequantize(b, x).and_then(|x| self.quantize(b, x))
    }
}

/// Computes in floats an op whose inputs are tensors with their codings, and then the result's coding.
fn in_floats(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    compute: impl FnOnce(&mut Builder<'_>, &[Value]) -> Result<Value>,
) -> Result<Value> {
    let (dtype, last) = (b.dtype(required::<1>(inputs)[0])?, op.definition.inputs.len() - 2);
    let mut floats = Vec::new();
    for at in (0..last).step_by(3) {
        let [x] = required(&inputs[at..]);
        check_dtype(&op.definition.inputs[at].name, b.dtype(x)?, &[dtype])?;
        floats.push(Coding::of(b, (op, inputs), at + 1, dtype)?.dequantize(b, x)?);
    }
    let (coding, y) = (Coding::of(b, (op, inputs), last, dtype)?, compute(b, &floats)?);
    coding.quantize(b, y)
}

/// The op of ONNX's that it is named for, on floats.
fn namesake(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Value> {
    let name = op.definition.name.trim_start_matches("QLinear");
    in_floats(b, op, inputs, |b, floats| b.call_with(name, floats, &passed_on(op)))
}

fn elementwise(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    gives(namesake(b, op, inputs))
}

fn softmax(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let softmax = Op::new(builtin("Softmax"), &[("axis", op.int("axis").into())], 1)?;
    gives(in_floats(b, op, inputs, |b, floats| {
        let inputs = [Some(floats[0])];
        shape::axis(op.int("axis"), b.rank_of(floats[0])?)?;
        let flattened =
            if op.int("opset") < 13 { flattening_softmax(b, &softmax, &inputs)? } else { None };
        Ok(flattened.map_or_else(|| b.apply(softmax, &inputs), Ok)?[0])
    }))
}

/// Applies `compute` to images whose channels come first, whether or not those of `x` are last.
fn channels_first(
    b: &mut Builder<'_>,
    is_last: bool,
    x: Value,
    compute: impl FnOnce(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let rank = b.rank_of(x)?;
    if rank < 3 {
        let ty = b.ty(x)?;
        return Err(Error::invalid(format!(
            "X must have a batch, channels and pixels, but is {ty}"
        )));
    }
    if !is_last {
        return compute(b, x);
    }
    let x = b.permuted(x, [0, rank - 1].into_iter().chain(1..rank - 1))?;
    let y = compute(b, x)?;
    b.permuted(y, [0].into_iter().chain(2..rank).chain([1]))
}

fn pool(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    gives(channels_first(b, op.int("channels_last") != 0, required::<1>(inputs)[0], |b, x| {
        namesake(b, op, &[&[Some(x)], &inputs[1..]].concat())
    }))
}

fn convolution(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let standard = Op::new(builtin("QLinearConv"), &passed_on(op), 1)?;
    gives(channels_first(b, op.int("channels_last") != 0, required::<1>(inputs)[0], |b, x| {
        Ok(b.apply(standard, &[&[Some(x)], &inputs[1..]].concat())?[0])
    }))
}

fn mean(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    gives(in_floats(b, op, inputs, |b, floats| {
        let axes = b.ints(op.ints("axes").unwrap_or_default());
        b.call_with("ReduceMean", &[floats[0], axes], &[("keepdims", op.int("keepdims").into())])
    }))
}

fn concat(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if inputs.len() % 3 != 2 {
        return Err(Error::invalid("each tensor must be followed by its scale and its zero point"));
    }
    let coding = Coding::of(b, (op, inputs), 0, b.dtype(required::<2>(inputs)[1])?)?;
    let parts = (2..inputs.len()).step_by(3).map(|at| coding.recode(b, (op, inputs), at));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    gives(b.call_with("Concat", &parts, &passed_on(op)))
}

fn choose(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [condition, x] = required(inputs);
    let coding = Coding::of(b, (op, inputs), 7, b.dtype(x)?)?;
    let (x, y) = (coding.recode(b, (op, inputs), 1)?, coding.recode(b, (op, inputs), 4)?);
    gives(formula!(b, Where(condition, x, y)))
}

fn product(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mut matrices = [0, 3].map(|at| required::<1>(&inputs[at..])[0]);
    for (matrix, name) in matrices.iter_mut().zip(["A", "B"]) {
        if b.rank_of(*matrix)? != 2 {
            return Err(Error::invalid(format!(
                "{name} must be a matrix, but is {}",
                b.ty(*matrix)?
            )));
        }
        if op.int(&format!("trans{name}")) != 0 {
            *matrix = b.permuted(*matrix, [1, 0])?;
        }
    }
    let [left, right] = matrices;
    let own = Coding::of(b, (op, inputs), 1, b.dtype(left)?)?;
    let ([scales], columns) = (required(&inputs[4..]), b.ty(right)?.shape[1]);
    let zeros = optional(inputs, 5).map_or_else(|| b.number(right, 0.0), Ok)?;
    check_dtype("B_scale", b.dtype(scales)?, &[DType::F32])?;
    for (name, list) in [("B_scale", scales), ("B_zero_point", zeros)] {
        match b.ty(list)?.shape[..] {
            [] | [1] => {}
            [size] if shape::unify(size, columns).is_some() => {}
            _ => {
                let ty = b.ty(list)?;
                let message =
                    format!("{name} must have one value, or one for each column, but is {ty}");
                return Err(Error::invalid(message));
            }
        }
    }
    let result = match (optional(inputs, 7), optional(inputs, 8)) {
        (None, None) => None,
        (Some(_), Some(zero)) => Some(Coding::of(b, (op, inputs), 7, b.dtype(zero)?)?),
        _ => return Err(Error::invalid("Y_scale and Y_zero_point must be given together")),
    };
    let scale = formula!(b, Mul({ own.scale }, { op.float("alpha") }))?;
    if let (None, Some(y)) = (optional(inputs, 6), result) {
        let inputs = [left, scale, own.zero, right, scales, zeros, y.scale, y.zero];
        return gives(b.call("QLinearMatMul", &inputs));
    }
    let sums = b.call("MatMulInteger", &[left, right, own.zero, zeros])?;
    let units = formula!(b, Mul(scale, scales))?;
    let mut y = formula!(b, Mul({ b.cast(sums, DType::F32)? }, units))?;
    if let Some(addend) = optional(inputs, 6) {
        check_dtype("C", b.dtype(addend)?, &[DType::I32])?;
        let (given, wanted) = (&b.ty(addend)?.shape, &b.ty(sums)?.shape);
        let mut sizes = given.iter().rev().zip(wanted.iter().rev());
        if given.len() > 2 || sizes.any(|(&a, &b)| a != 1 && shape::unify(a, b).is_none()) {
            let (given, wanted) = (Shown(given), Shown(wanted));
            return Err(Error::invalid(format!("C {given} does not broadcast to {wanted}")));
        }
        // As floats, it is a bias that a product can take in.
        y = formula!(b, Add(y, Mul({ b.cast(addend, DType::F32)? }, units)))?;
    }
    gives(result.map_or(Ok(y), |coding| coding.quantize(b, y)))
}

/// QEmbedLayerNormalization. Only the rows that it gathers are dequantised.
fn embedding(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([ids], segments) = (required(inputs), optional(inputs, 1));
    let ids = b.indices("input_ids", ids)?;
    if b.rank_of(ids)? != 2 {
        return Err(Error::invalid(format!("input_ids must be a matrix, but is {}", b.ty(ids)?)));
    }
    if segments.is_some() != optional(inputs, 4).is_some() {
        return Err(Error::invalid("segment_ids and segment_embedding must be given together"));
    }
    // The tables, gamma and beta are inputs 2 to 6. Their scales and then their zero points follow the mask.
    let floats = |b: &mut Builder<'_>, at: usize, rows: Option<Value>| {
        let (name, [mut x]) = (&op.definition.inputs[at].name, required(&inputs[at..]));
        let rank = 1 + usize::from(rows.is_some());
        if b.rank_of(x)? != rank {
            return Err(Error::invalid(format!(
                "{name} must have {rank} axes, but is {}",
                b.ty(x)?
            )));
        }
        let pair = [optional(inputs, at + 6), optional(inputs, at + 11)];
        let [Some(scale), Some(zero)] = pair else {
            return Err(Error::invalid(format!("{name} needs a scale and a zero point")));
        };
        if let Some(rows) = rows {
            x = formula!(b, Gather(x, rows))?;
        }
        let [scale, zero] = [scale, zero].map(|it| b.only_element(&format!("{name}'s coding"), it));
        Coding { scale: scale?, zero: zero? }.dequantize(b, x)
    };
    let positions = b.positions(ids, 1)?;
    let mut sum =
        formula!(b, Add({ floats(b, 2, Some(ids))? }, { floats(b, 3, Some(positions))? }))?;
    if segments.is_some() {
        sum = formula!(b, Add(sum, { floats(b, 4, segments)? }))?;
    }
    let operands = [sum, floats(b, 5, None)?, floats(b, 6, None)?];
    let y = b.call_with("LayerNormalization", &operands, &passed_on(op))?;
    let lengths = match optional(inputs, 7) {
        Some(mask) => {
            let is_one = formula!(b, Equal({ b.indices("mask", mask)? }, 1.0))?;
            let operands = [b.cast(is_one, DType::F32)?, b.ints([1])];
            let counts = b.call_with("ReduceSum", &operands, &[("keepdims", 0.into())])?;
            b.cast(counts, DType::I32)?
        }
        None => formula!(b, Expand({ b.constant(Array::scalar(0_i32)) }, { b.extent(ids, 0)? }))?,
    };
    Ok(Some(smallvec![y, lengths]))
}
