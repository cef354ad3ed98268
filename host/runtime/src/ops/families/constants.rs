//! Ops that make a tensor from attributes, shapes or a few numbers.

use super::*;
use crate::ops::is_half;

pub(super) fn ops() -> Vec<Definition> {
    let range =
        "start, limit and delta, host-valued scalars → Y [count], where Y[i] is start + i × delta.";
    vec![
        (Definition::composite("Constant", [], constant))
            .with("value", Presence::Optional, Array::scalar(0))
            .with("sparse_value", Presence::Optional, Array::scalar(0))
            .with("value_int", Presence::Optional, 0)
            .with("value_ints", Presence::Optional, Attribute::Ints(vec![]))
            .with("value_float", Presence::Optional, 0.0)
            .with("value_floats", Presence::Optional, Attribute::Floats(vec![])),
        Definition::composite("ConstantOfShape", [host("input")], |b, op, inputs| {
            let Some(Attribute::Tensor(value)) = op.get("value") else { return Ok(None) };
            let scalar = Array::from_bytes(value.dtype(), &[], value.bytes().clone());
            let scalar = b.constant(
                scalar.map_err(|_| Error::invalid("the attribute value must have one element"))?,
            );
            gives(b.call("Expand", &[scalar, required::<1>(inputs)[0]]))
        })
        .attribute("value", Array::scalar(0.0_f32)),
        Definition::new(
            "Shape",
            15,
            [data("data")],
            |site| Type::one(DType::I64, &[chosen_sizes(site).len() as i64][..]),
            Action::Describe(|site| {
                Ok(Some(chosen_sizes(site))
                    .filter(|sizes| shape::is_known(sizes))
                    .map(Array::vector))
            }),
        )
        .attribute("start", 0)
        .attribute("end", i64::MAX),
        Definition::new(
            "Size",
            1,
            [data("data")],
            |_| Type::one(DType::I64, Dims::new()),
            Action::Describe(|site| {
                Ok(Some(shape::product(site.input(0).shape))
                    .filter(|&size| size != UNKNOWN)
                    .map(Array::scalar))
            }),
        ),
        Definition::new(
            "Range",
            11,
            ["start", "limit", "delta"].map(host),
            infer_range,
            Action::Kernel(Arrange::AsIs, range),
        )
        .widened(|_, inputs| if_dtype(inputs, 0, is_half, 27))
        .attribute("stash_type", 1)
        .attribute_since("stash_type", 27),
    ]
}

fn constant(b: &mut Builder<'_>, op: &Op, _: &[Option<Value>]) -> Result<Option<Values>> {
    let array = match op.attributes.iter().flatten().collect::<Vec<_>>()[..] {
        [Attribute::Tensor(array)] => array.clone(),
        [Attribute::Int(value)] => Array::scalar(*value),
        [Attribute::Ints(values)] => Array::vector(values.clone()),
        [Attribute::Float(value)] => Array::scalar(*value as f32),
        [Attribute::Floats(values)] => {
            Array::vector(values.iter().map(|&value| value as f32).collect::<Vec<_>>())
        }
        _ => return Err(Error::invalid("needs exactly one attribute, its value")),
    };
    gives(Ok(b.constant(array)))
}

fn chosen_sizes<'a>(site: &Site<'a>) -> &'a [i64] {
    let sizes = site.input(0).shape;
    let rank = sizes.len() as i64;
    let [start, end] = ["start", "end"]
        .map(|name| site.op.int(name))
        .map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank));
    &sizes[start as usize..end.max(start) as usize]
}

fn infer_range(site: &Site<'_>) -> Result<Types> {
    let inputs = [0, 1, 2].map(|index| site.input(index));
    let dtype = inputs[0].dtype;
    let is_scalar = |shape: &[i64]| matches!(shape, [] | [1 | UNKNOWN]);
    if dtype == DType::BOOL
        || inputs.iter().any(|input| input.dtype != dtype || !is_scalar(input.shape))
    {
        return Err(Error::invalid("start, limit and delta must be single numbers of one dtype"));
    }
    let [Some(start), Some(limit), Some(delta)] = inputs.map(|input| input.value) else {
        return Type::of_rank(dtype, Some(1));
    };
    let count = if dtype == DType::I64 {
        let [start, limit, delta] =
            [start.to_indices()?[0], limit.to_indices()?[0], delta.to_indices()?[0]]
                .map(i128::from);
        (delta != 0).then(|| {
            ((limit - start + delta - delta.signum()) / delta).clamp(0, i64::MAX.into()) as i64
        })
    } else {
        let [start, limit, delta] = [start, limit, delta].map(|array| array.to_f64()[0]);
        Some(((limit - start) / delta).ceil())
            .filter(|count| count.is_finite())
            .map(|count| count.max(0.0) as i64)
    };
    Type::one(
        dtype,
        &[count.ok_or_else(|| Error::invalid("delta is 0, or a bound is not finite"))?][..],
    )
}
