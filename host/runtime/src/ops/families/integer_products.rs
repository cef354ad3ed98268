//! Products and convolutions of bytes. Each can be written as MatMulInteger, with arithmetic around it.

use smallvec::smallvec;

use super::convolution::{convolving, multiply_windows, per_channel};
use super::matmul::Product;
use super::quantization::{centred, check_dtype, saturate, single, with_single_scales};
use super::windows::{Sliding, completing, filtering};
use super::*;
use crate::ops::Operand;
use crate::ops::definition::Parameter;

const BYTES: &[DType] = &[DType::U8, DType::I8];
/// Among the inputs of a QLinear op: the scales, what must be one value, and what may have one for
/// each filter or column.
const SCALES: [usize; 3] = [1, 4, 6];
const SINGLES: [usize; 4] = [1, 2, 6, 7];
const LISTS: [usize; 2] = [4, 5];

pub(super) fn ops() -> Vec<Definition> {
    let text = "A, B, as for MatMul, each uint8 or int8; optional zero points of their dtypes, [batch.., M, 1] and \
                [batch.., 1, N] → (A − a_zero_point)·(B − b_zero_point), fixed as int32. Only the sum may wrap.";
    let integer = "X, W, as for Conv, each uint8 or int8; optional zero points of their dtypes, a scalar for X and [1] \
                   or [M] for W; pads → the convolution of X and W less their zero points, fixed as int32. So the \
                   padding stands for X's zero point. Only the sum may wrap.";
    let product = "A, its scale and its zero point; B, its scale and its zero point; Y's scale and zero point → Y. A, \
                   B and Y are as for MatMul, each uint8 or int8. Scales are fixed as float32, and a zero point has \
                   its tensor's dtype. B's are each [1] or [N], and the others are scalars. Y is MatMulInteger's sum \
                   times A's scale × B's scale / Y's scale, rounded to the nearest, plus Y's zero point, and saturated.";
    let convolution = "X, W and Y, as for ConvInteger, with their scales and zero points in the order and the dtypes of \
                       QLinearMatMul's; optional B [M], fixed as int32; pads → Y. W's are each [1] or [M]. B is added \
                       to ConvInteger's sum, which is then quantised as for QLinearMatMul.";
    let optional = |name| data(name).optional();
    let convolves = |name, inputs: Vec<_>, infer, text| {
        let action = Action::Kernel(Arrange::With(arrange_convolution), text);
        filtering(Definition::new(name, 10, inputs, infer, action)).attribute("group", 1).shown()
    };
    vec![
        Definition::new(
            "MatMulInteger",
            10,
            [data("A"), data("B"), optional("a_zero_point"), optional("b_zero_point")],
            infer_product,
            Action::Kernel(Arrange::With(arrange_product), text),
        )
        .fixed_output()
        .lower(|b, op, inputs| {
            let Some(given) = super::optional(inputs, 2) else { return Ok(None) };
            let mut inputs = inputs.to_vec();
            inputs[2] = Some(per_row(b, given)?);
            (inputs[2] != Some(given)).then(|| b.apply(op.clone(), &inputs)).transpose()
        })
        .decompose(|b, _, inputs| {
            let [left, right] = required(inputs);
            let left = centred(b, left, super::optional(inputs, 2), DType::I32)?;
            let right = centred(b, right, super::optional(inputs, 3), DType::I32)?;
            gives(b.call("MatMul", &[left, right]))
        }),
        convolves(
            "ConvInteger",
            vec![data("x"), data("w"), optional("x_zero_point"), optional("w_zero_point")],
            infer_integer_convolution,
            integer,
        )
        .fixed_output()
        .lower(completing)
        .decompose(integer_convolution),
        Definition::new(
            "QLinearMatMul",
            10,
            linear_inputs(["a", "b"]),
            infer_linear_product,
            Action::Kernel(Arrange::With(arrange_linear_product), product),
        )
        .numerics(|_| Numerics::Opaque)
        .lower(|b, op, inputs| match b.inspect(op, inputs, |site| Ok(is_per_column(site)))? {
            true => to_form(b, op, inputs),
            false => linear_product(b, op, inputs),
        })
        .decompose(linear_product),
        convolves(
            "QLinearConv",
            [linear_inputs(["x", "w"]), vec![fixed("B").optional()]].concat(),
            infer_linear_convolution,
            convolution,
        )
        .numerics(|_| Numerics::Opaque)
        .lower(|b, op, inputs| match completing(b, op, inputs)? {
            None => to_form(b, op, inputs),
            completed => Ok(completed),
        })
        .decompose(linear_convolution),
    ]
}

/// The first eight inputs of a QLinear op whose operands have these names.
pub(super) fn linear_inputs(names: [&str; 2]) -> Vec<Parameter> {
    let parts =
        |name| [data(name), fixed(&format!("{name}_scale")), data(&format!("{name}_zero_point"))];
    [&parts(names[0])[..], &parts(names[1]), &parts("y")[1..]].concat()
}

/// Whether a QLinearMatMul has nothing for each row, or for each matrix.
fn is_per_column(site: &Site<'_>) -> bool {
    SINGLES.iter().all(|&index| matches!(site.input(index).shape, [] | [1]))
        && LISTS.iter().all(|&index| site.input(index).shape.len() <= 1)
}

/// Gives a QLinear op scales of `float32`. One whose result is not bytes is decomposed.
fn to_form(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let given = required::<8>(inputs);
    if !BYTES.contains(&b.dtype(given[7])?) {
        return op.definition.decompose.map_or(Ok(None), |decompose| decompose(b, op, inputs));
    }
    match SCALES.iter().all(|&at| b.dtype(given[at]).is_ok_and(|dtype| dtype == DType::F32)) {
        true => Ok(None),
        false => with_single_scales(b, op.clone(), inputs, &SCALES),
    }
}

/// Checks that an operand is bytes, and that its zero point has its dtype.
pub(super) fn check_operand(site: &Site<'_>, [operand, zero_point]: [usize; 2]) -> Result<()> {
    let (names, dtype) = (&site.op.definition.inputs, site.input(operand).dtype);
    check_dtype(&names[operand].name, dtype, BYTES)?;
    let given = site.optional(zero_point).map_or(dtype, |given| given.dtype);
    check_dtype(&names[zero_point].name, given, &[dtype])
}

/// Checks that each of these inputs has one value, or is a list of `count`.
pub(super) fn check_lists(site: &Site<'_>, indices: &[usize], count: i64) -> Result<()> {
    for (index, given) in indices.iter().filter_map(|&at| Some((at, site.optional(at)?.shape))) {
        let has = |wanted| shape::unify(shape::product(given), wanted).is_some();
        if !(has(1) || has(count)) || given.len() > 1 && count != 1 {
            let (name, given) = (&site.op.definition.inputs[index].name, Shown(given));
            let list = if count == 1 { String::new() } else { format!(" or {}", Shown(&[count])) };
            return Err(Error::invalid(format!("{name} must be a scalar{list}, but is {given}")));
        }
    }
    Ok(())
}

/// Checks a QLinear op that has this many filters or columns.
fn check_linear(site: &Site<'_>, count: i64) -> Result<()> {
    [[0, 2], [3, 5]].into_iter().try_for_each(|pair| check_operand(site, pair))?;
    check_lists(site, &SINGLES, 1).and_then(|()| check_lists(site, &LISTS, count))
}

pub(super) fn list(site: &Site<'_>, index: usize) -> Feed {
    Feed::reshape(&[site.optional(index).map_or(0, |given| shape::product(given.shape))])
}

/// The first eight arguments of a QLinear op.
fn linear_feeds(site: &Site<'_>, [x, w]: [Feed; 2]) -> [Feed; 8] {
    let scalar = || Feed::reshape(&[]);
    [x, scalar(), scalar(), w, list(site, LISTS[0]), list(site, LISTS[1]), scalar(), scalar()]
}

fn infer_linear_product(site: &Site<'_>) -> Result<Types> {
    let product = Product::of(&Site { inputs: &[site.optional(0), site.optional(3)], ..*site })?;
    check_linear(site, product.n.unwrap_or(1))?;
    Type::one(site.input(7).dtype, product.shape())
}

fn arrange_linear_product(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let factors = Site { inputs: &[site.optional(0), site.optional(3)], ..*site };
    let Arrangement { mut inputs, output } = matmul::arrange(&factors, output)?;
    arrangement(linear_feeds(site, [inputs.remove(0), inputs.remove(0)]), &output)
}

fn infer_integer_convolution(site: &Site<'_>) -> Result<Types> {
    let output = convolution::output_shape(site.op, site.input(0).shape, site.input(1).shape)?;
    [[0, 2], [1, 3]].into_iter().try_for_each(|pair| check_operand(site, pair))?;
    check_lists(site, &[2], 1).and_then(|()| check_lists(site, &[3], output[1]))?;
    Type::one(DType::I32, output)
}

fn infer_linear_convolution(site: &Site<'_>) -> Result<Types> {
    let output = convolution::output_shape(site.op, site.input(0).shape, site.input(3).shape)?;
    check_linear(site, output[1]).and_then(|()| site.expect_shape(8, &output[1..2]))?;
    site.optional(8).map_or(Ok(()), |bias| check_dtype("B", bias.dtype, &[DType::I32]))?;
    Type::one(site.input(7).dtype, output)
}

fn arrange_convolution(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let is_linear = site.op.is("QLinearConv");
    let shapes @ [x, w] = [0, if is_linear { 3 } else { 1 }].map(|index| site.input(index).shape);
    let (operands, pads) = (shapes.map(Feed::reshape), Sliding::of(site.op, x, Some(w))?.pads);
    let mut feeds: Vec<_> = match is_linear {
        true => linear_feeds(site, operands).into(),
        false => operands.into_iter().chain([Feed::reshape(&[])]).collect(),
    };
    feeds.extend([list(site, feeds.len()), Feed::Ints(pads)]);
    arrangement(feeds, output)
}

/// A scale or zero point of a product's left side, where a vector has one value for each row.
fn per_row(b: &mut Builder<'_>, value: Value) -> Result<Value> {
    if !matches!(b.ty(value)?.shape[..], [size] if size != 1) {
        return Ok(value);
    }
    let last = b.ints([1]);
    b.call("Unsqueeze", &[value, last])
}

/// The shapes that a product's zero points are broadcast to.
fn zero_point_shapes(site: &Site<'_>, product: &Product) -> [Dims; 2] {
    let (m, n) = (product.m.unwrap_or(1), product.n.unwrap_or(1));
    let has_batch = site.input(1).shape.len() > 2;
    [product.with([m, 1]), if has_batch { product.with([1, n]) } else { smallvec![1, n] }]
}

fn infer_product(site: &Site<'_>) -> Result<Types> {
    let (product, names) = (Product::of(site)?, &site.op.definition.inputs);
    for (side, wanted) in zero_point_shapes(site, &product).iter().enumerate() {
        check_dtype(&names[side].name, site.input(side).dtype, BYTES)?;
        let Some(Operand { dtype, shape: own, .. }) = site.optional(side + 2) else { continue };
        let name = &names[side + 2].name;
        check_dtype(name, dtype, &[site.input(side).dtype])?;
        let mut sizes = own.iter().rev().zip(wanted.iter().rev());
        if own.len() > wanted.len() || sizes.any(|(&a, &b)| a != 1 && shape::unify(a, b).is_none())
        {
            let (own, wanted) = (Shown(own), Shown(wanted));
            return Err(Error::invalid(format!("{name} {own} does not broadcast to {wanted}")));
        }
    }
    Type::one(DType::I32, product.shape())
}

fn arrange_product(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let mut arranged = matmul::arrange(site, output)?;
    let [rows, columns] = zero_point_shapes(site, &Product::of(site)?);
    let mut folded = arranged.output.clone();
    folded[arranged.output.len() - 1] = 1;
    arranged
        .inputs
        .extend([Feed::broadcast(rows, &folded), Feed::broadcast(columns.clone(), &columns)]);
    Ok(arranged)
}

/// The padding is x's zero point, which stands for 0.
fn integer_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, w] = required(inputs);
    let x_zero = optional(inputs, 2).map(|value| single(b, value)).transpose()?;
    let mut w_zero = optional(inputs, 3);
    if let Some(value) = &mut w_zero {
        let filters = b.call_with("Shape", &[w], &[("end", 1.into())])?;
        let parts = [b.call("Expand", &[*value, filters])?, b.ints([op.int("group"), -1, 1])];
        *value = b.call("Reshape", &parts)?;
    }
    let fill = x_zero.map_or_else(|| b.number(x, 0.0), Ok)?;
    gives(multiply_windows(b, op, [x, w], fill, |b, [filters, windows]| {
        let product = Op::new::<&str>(crate::ops::builtin("MatMulInteger"), &[], 1)?;
        Ok(b.apply(product, &[Some(filters), Some(windows), w_zero, x_zero])?[0])
    }))
}

/// Quantises `int32` sums, given the scales of their two factors and of the result.
fn requantize(
    b: &mut Builder<'_>,
    sums: Value,
    scales: [Value; 3],
    zero_point: Value,
) -> Result<Value> {
    let [left, right, result] = scales.map(|scale| b.cast(scale, DType::F32));
    let unit = b.call("Mul", &[left?, right?])?;
    let factors = [b.cast(sums, DType::F32)?, b.call("Div", &[unit, result?])?];
    let steps = b.call("Mul", &factors)?;
    saturate(b, steps, Some(zero_point), b.dtype(zero_point)?)
}

fn linear_product(b: &mut Builder<'_>, _: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [left, left_scale, left_zero, right, right_scale, right_zero, scale, zero] =
        required(inputs);
    let sums = b.call("MatMulInteger", &[left, right, left_zero, right_zero])?;
    let (scales, zero) =
        ([per_row(b, left_scale)?, right_scale, per_row(b, scale)?], per_row(b, zero)?);
    gives(requantize(b, sums, scales, zero))
}

fn linear_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, x_scale, x_zero, w, w_scale, w_zero, scale, zero] = required(inputs);
    let rank = b.ty(x)?.shape.len();
    let mut sums = b.call_with("ConvInteger", &[x, w, x_zero, w_zero], &convolving(op))?;
    if let Some(bias) = optional(inputs, 8) {
        let bias = per_channel(b, bias, rank)?;
        sums = b.call("Add", &[sums, bias])?;
    }
    let scales = [single(b, x_scale)?, per_channel(b, w_scale, rank)?, single(b, scale)?];
    let zero = single(b, zero)?;
    gives(requantize(b, sums, scales, zero))
}
