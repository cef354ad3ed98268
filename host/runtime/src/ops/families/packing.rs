//! Pack and Unpack, between small codes and the words that hold them end to end.
//!
//! Codes form groups, each a number in some radix. A row of groups and a row of words are the same
//! bits, cut at different widths.

use smallvec::smallvec;

use super::signal::count;
use super::*;
use crate::ir::dtype_from_onnx;

pub(super) fn ops() -> Vec<Definition> {
    let coded = |definition: Definition| {
        let optional = |definition: Definition, name| definition.with(name, Presence::Optional, 0);
        ["bits", "radix", "group_size"].into_iter().fold(definition.attribute("axis", -1), optional)
    };
    vec![
        coded(Definition::composite("Pack", [data("X")], pack).since(29))
            .attribute("output_type", 2),
        coded(Definition::composite("Unpack", [data("X"), host("count")], unpack).since(29)),
    ]
}

struct Code {
    radix: i64,
    /// Codes in a group.
    digits: i64,
    /// Bits in a group.
    width: i64,
}

impl Code {
    fn of(op: &Op) -> Result<Self> {
        let (radix, digits) = match ["bits", "radix", "group_size"]
            .map(|name| op.get(name).map(|_| op.int(name)))
        {
            [Some(bits @ 1..=8), None, None] => (1_i64 << bits, 1),
            [None, Some(radix @ 2..=256), Some(digits @ 1..64)] => (radix, digits),
            _ => {
                return Err(Error::invalid(
                    "needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size from 1 to 62",
                ));
            }
        };
        let values = radix.checked_pow(digits as u32);
        let values = values
            .ok_or_else(|| Error::invalid("radix to the power group_size must fit in int64"))?;
        Ok(Self { radix, digits, width: i64::from((values - 1).ilog2()) + 1 })
    }

    fn powers(&self, b: &mut Builder<'_>) -> Value {
        b.constant(Array::vector(
            (0..self.digits as u32).map(|digit| self.radix.pow(digit) as u64).collect::<Vec<_>>(),
        ))
    }
}

fn word_width(dtype: DType) -> Result<i64> {
    match dtype {
        DType::U8 | DType::U32 => Ok(8 * dtype.size() as i64),
        other => Err(Error::invalid(format!("packed words must be uint8 or uint32, not {other}"))),
    }
}

/// Swaps `axis` with the last.
fn swapped(b: &mut Builder<'_>, op: &Op, x: Value) -> Result<Value> {
    let mut order: Vec<_> = (0..b.rank_of(x)?).collect();
    let axis = shape::axis(op.int("axis"), order.len())?;
    let last = order.len() - 1;
    order.swap(axis, last);
    b.permuted(x, order)
}

/// How many pieces of `size` cover `total`.
fn covering(b: &mut Builder<'_>, total: Value, size: i64) -> Result<Value> {
    formula!(b, Div(Add(total, { size as f64 - 1.0 }), { size as f64 }))
}

/// Elements of the last axis at indices, which read as 0 past its end.
fn read(b: &mut Builder<'_>, x: Value, indices: Value) -> Result<Value> {
    let last = b.rank_of(x)? - 1;
    let (pads, axes, zero) = (b.ints([0, 1]), b.ints([-1]), b.number(x, 0.0)?);
    let inputs = [
        formula!(b, Pad(x, pads, zero, axes))?,
        formula!(b, Min(indices, { b.extent(x, last)? }))?,
    ];
    b.along("Gather", &inputs, last).and_then(|picked| b.cast(picked, DType::U64))
}

fn sum_of_last(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let last = b.ints([-1]);
    b.call_with("ReduceSum", &[x, last], &[("keepdims", 0.into())])
}

/// Cuts rows of `from`-bit fields into `count` fields of `to` bits, least significant first.
fn recut(b: &mut Builder<'_>, x: Value, [from, to]: [i64; 2], count: Value) -> Result<Value> {
    // Each new field draws on this many old ones, at most.
    let reach = b.ints((0..(to + 2 * from - 2) / from).collect::<Vec<_>>());
    let start = formula!(b, Mul({ b.counting(count, 1)? }, { to as f64 }))?;
    let sources = formula!(b, Add(Div(start, { from as f64 }), reach))?;
    let offset = formula!(b, Sub(Mul(sources, { from as f64 }), start))?;
    let mut parts = read(b, x, sources)?;
    for (direction, places) in [("LEFT", offset), ("RIGHT", formula!(b, Neg(offset))?)] {
        let places = formula!(b, Relu(places)).and_then(|places| b.cast(places, DType::U64))?;
        parts = b.call_with("BitShift", &[parts, places], &[("direction", direction.into())])?;
    }
    let mask = b.constant(Array::scalar(u64::MAX >> (64 - to)));
    formula!(b, BitwiseAnd({ sum_of_last(b, parts)? }, mask))
}

fn pack(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x], code, dtype) =
        (required(inputs), Code::of(op)?, dtype_from_onnx(op.int("output_type"))?);
    if b.dtype(x)? != DType::U8 {
        return Err(Error::invalid(format!("codes must be uint8, not {}", b.dtype(x)?)));
    }
    let (x, word) = (swapped(b, op, x)?, word_width(dtype)?);
    let groups =
        b.extent(x, b.rank_of(x)? - 1).and_then(|codes| covering(b, codes, code.digits))?;
    let digits = b.ints((0..code.digits).collect::<Vec<_>>());
    let places = formula!(b, Add(Mul({ b.counting(groups, 1)? }, { code.digits as f64 }), digits))?;
    let terms = formula!(b, Mul({ read(b, x, places)? }, { code.powers(b) }))?;
    let words =
        formula!(b, Mul(groups, { code.width as f64 })).and_then(|bits| covering(b, bits, word))?;
    let y =
        sum_of_last(b, terms).and_then(|numbers| recut(b, numbers, [code.width, word], words))?;
    gives(b.cast(y, dtype).and_then(|y| swapped(b, op, y)))
}

fn unpack(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, codes], code) = (required(inputs), Code::of(op)?);
    let word = word_width(b.dtype(x)?)?;
    // The number of groups. Everything else follows from it, so it also checks the count.
    let infer =
        |site: &Site<'_>| group_count(site).and_then(|_| Type::one(DType::I64, Dims::new()));
    let groups = b
        .private_op(op, "groups", inputs)
        .table(infer, |site| Ok(group_count(site)?.map(Array::scalar)))?;
    let numbers = swapped(b, op, x).and_then(|x| recut(b, x, [word, code.width], groups))?;
    let rank = b.rank_of(x)?;
    let digits = formula!(
        b,
        Mod(Div({ b.with_axes(numbers, rank, 1)? }, { code.powers(b) }), { code.radix as f64 })
    )?;
    let digits = b.cast(digits, DType::U8)?;
    let digits = b
        .merge(digits, &[vec![1; rank - 1], vec![2]].concat())
        .and_then(|rows| swapped(b, op, rows))?;
    gives(b.private_op(op, "trim", &[Some(digits), Some(codes)]).view(
        |site| site.resized(site.axis()?, count(site, 1, 0, 0)?),
        |site, layout, _| Ok(smallvec![layout.sliced(site.axis()?, 0, count(site, 1, 0, 0)?, 1)]),
    ))
}

fn group_count(site: &Site<'_>) -> Result<Option<i64>> {
    let (code, word) = (Code::of(site.op)?, word_width(site.input(0).dtype)?);
    let (codes, words) = (count(site, 1, 0, 0)?, site.input(0).shape[site.axis()?]);
    if codes == UNKNOWN || words == UNKNOWN {
        return Ok(None);
    }
    let groups = (codes as u128).div_ceil(code.digits as u128);
    match (groups * code.width as u128).div_ceil(word as u128) {
        needed if needed == words as u128 => Ok(Some(groups as i64)),
        needed => Err(Error::invalid(format!(
            "a count of {codes} takes {needed} words, but the axis has {words}"
        ))),
    }
}
