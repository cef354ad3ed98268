//! A gather from a table that is quantised in blocks, and ONNX Runtime's GatherBlockQuantized,
//! which is lowered to it. The packed rows are gathered first, so only those are unpacked.

use std::sync::{Arc, LazyLock};

use super::packed_product::unpack_as;
use super::quantization::check_dtype;
use super::*;
use crate::tensor::four_bit;

fn inputs() -> [crate::ops::definition::Parameter; 4] {
    [fixed("data"), fixed("indices"), data("scales"), fixed("zero_points").optional()]
}

pub(super) fn ops() -> Vec<Definition> {
    vec![
        Definition::composite("com.microsoft.GatherBlockQuantized", inputs(), from_bytes)
            .attribute("bits", 4)
            .attribute("block_size", 128)
            .attribute("gather_axis", 0)
            .attribute("quantize_axis", 1)
            .complete(|op| super::packed_product::check_layout(op, &[2, 4, 8])),
    ]
}

/// Its data are bytes, whose last axis holds codes of `bits`. Those of its zero points have
/// `zero_bits`, and without them each is `zero`.
static PACKED: LazyLock<Arc<Definition>> = LazyLock::new(|| {
    let names = ["gather_axis", "quantize_axis", "block_size", "is_checked"];
    let names = names.into_iter().chain(["bits", "is_signed", "zero_bits", "zero"]);
    let definition = Definition::composite("Gather/packed", inputs(), gather);
    Arc::new(names.fold(definition, |definition, name| definition.attribute(name, 0)))
});

/// What is gathered, and how the scales are laid over it.
pub(in crate::ops) struct Gathering {
    pub gather_axis: i64,
    pub quantize_axis: i64,
    /// Positive.
    pub block_size: i64,
    /// An index out of range is an error. Otherwise it gives zeros.
    pub is_checked: bool,
}

impl Gathering {
    /// That of a GatherBlockQuantized.
    pub(in crate::ops) fn of(op: &Op) -> Self {
        let [gather_axis, quantize_axis, block_size] =
            ["gather_axis", "quantize_axis", "block_size"].map(|name| op.int(name));
        Self { gather_axis, quantize_axis, block_size, is_checked: false }
    }

    fn add(
        &self,
        b: &mut Builder<'_>,
        inputs: &[Option<Value>],
        coding: &[(&str, i64)],
    ) -> Result<Value> {
        let own = [
            ("gather_axis", self.gather_axis),
            ("quantize_axis", self.quantize_axis),
            ("block_size", self.block_size),
            ("is_checked", self.is_checked.into()),
        ];
        let attributes = own.iter().chain(coding).map(|&(name, value)| (name, value.into()));
        b.on_bytes(&Op::new(Arc::clone(&PACKED), &Vec::from_iter(attributes), 1)?, inputs)
    }

    /// Adds it for data and zero points that are integers of 4 or 8 bits, one to an element.
    pub(in crate::ops) fn add_for_codes(
        &self,
        b: &mut Builder<'_>,
        data: Value,
        inputs: &[Option<Value>],
    ) -> Result<Value> {
        let (mut inputs, mut coding) = (inputs.to_vec(), vec![("bits", 8), ("zero_bits", 8)]);
        let dtype = four_bit::widened(b.dtype(data)?);
        if let Some(zeros) = optional(&inputs, 3)
            && four_bit::widened(b.dtype(zeros)?) != dtype
        {
            return Err(Error::invalid("zero_points must have the dtype of the data"));
        }
        // Bytes can be gathered only where each lies within one slice and one row.
        if let Some(array) = b.packed(data)
            && let [leading @ .., last] = array.shape()
            && last % 2 == 0
            && shape::axis(self.gather_axis, leading.len() + 1)? < leading.len()
        {
            let bytes = array.viewed(DType::U8, &[leading, &[last / 2]].concat());
            inputs[0] = Some(b.constant(bytes));
            coding.extend([("bits", 4), ("is_signed", (dtype == DType::I8).into())]);
        }
        self.add(b, &inputs, &coding)
    }
}

fn from_bytes(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([data], bits) = (required(inputs), op.int("bits"));
    check_dtype("data, unless it has 4 bits,", b.dtype(data)?, &[DType::U8])?;
    if let Some(zeros) = optional(inputs, 3) {
        check_dtype("zero_points", b.dtype(zeros)?, &[DType::U8])?;
    }
    let (gathering, rank) = (Gathering::of(op), b.rank_of(data)?);
    let is_last = |axis| shape::axis(axis, rank).map(|axis| axis + 1 == rank);
    if bits < 8 && (is_last(gathering.gather_axis)? || !is_last(gathering.quantize_axis)?) {
        return Err(Error::invalid(
            "for codes that are packed in uint8, quantize_axis must be the last axis, and gather_axis another",
        ));
    }
    gives(gathering.add(
        b,
        inputs,
        &[("bits", bits), ("zero_bits", bits), ("zero", 1 << (bits - 1))],
    ))
}

fn covering(total: i64, each: i64) -> i64 {
    match total {
        UNKNOWN => UNKNOWN,
        _ => total.unsigned_abs().div_ceil(each.unsigned_abs()) as i64,
    }
}

/// The axis that is gathered, the one that is quantised, and the shape of the codes.
fn layout(site: &Site<'_>) -> Result<(usize, usize, Dims)> {
    let (op, mut codes) = (site.op, Dims::from(site.input(0).shape));
    let axis = |name| shape::axis(op.int(name), codes.len()).map_err(|error| error.context(name));
    let (gathered, quantized) = (axis("gather_axis")?, axis("quantize_axis")?);
    let last = codes.len() - 1;
    codes[last] = shape::product(&[codes[last], 8 / op.int("bits")]);
    Ok((gathered, quantized, codes))
}

/// Gives the data as it is, if the scales and the zero points suit it.
fn check(site: &Site<'_>) -> Result<Types> {
    let (_, quantized, mut sizes) = layout(site)?;
    sizes[quantized] = covering(sizes[quantized], site.op.int("block_size"));
    site.expect_shape(2, &sizes)?;
    let last = sizes.len() - 1;
    sizes[last] = covering(sizes[last], 8 / site.op.int("zero_bits"));
    site.expect_shape(3, &sizes)?;
    check_dtype("scales", site.input(2).dtype, &[DType::F32, DType::F16, DType::BF16])?;
    site.unchanged()
}

/// The block of each position along the quantised axis.
fn block_numbers(b: &mut Builder<'_>, op: &Op, data: Value) -> Result<Value> {
    b.private_op(op, "block numbers", &[Some(data)]).table(
        |site| layout(site).and_then(|(_, axis, sizes)| Type::one(DType::I64, &sizes[axis..=axis])),
        |site| {
            let (_, axis, sizes) = layout(site)?;
            let block = site.op.int("block_size");
            tabulate(&sizes[axis..=axis], |at| at / block)
        },
    )
}

fn gather(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([data, indices, scales], block) = (required(inputs), op.int("block_size"));
    let (axis, quantized, sizes) = b.inspect(op, inputs, layout)?;
    let tables = [Some(data), None, Some(scales), optional(inputs, 3)];
    let data = b.private_op(op, "checked", &tables).reshape(check)?;
    let (dtype, mut indices) = (b.dtype(scales)?, b.indices("indices", indices)?);
    let mut inside = None;
    if op.int("is_checked") == 0 {
        let end = b.extent(data, axis).and_then(|size| b.only_element("the size", size))?;
        let mask = formula!(b, And(Less(Sub({ -1.0 }, end), indices), Less(indices, end)))?;
        indices = formula!(b, Where(mask, indices, 0.0))?;
        inside = Some(b.with_axes(mask, b.rank_of(mask)?, sizes.len() - 1 - axis)?);
    }
    let blocks_of = |b: &mut Builder<'_>| block_numbers(b, op, data);
    let picks =
        if axis == quantized { formula!(b, Gather({ blocks_of(b)? }, indices))? } else { indices };

    let mut scales = b.along("Gather", &[scales, picks], axis).and_then(|it| b.single(it))?;
    if let Some(inside) = inside {
        scales = formula!(b, Where(inside, scales, 0.0))?;
    }
    let zeros = optional(inputs, 3).map(|zeros| {
        let bytes = b.along("Gather", &[zeros, picks], axis)?;
        let all = unpack_as(b, bytes, op.int("zero_bits"), DType::F32, |code| code)?;
        if op.int("zero_bits") == 8 {
            return Ok(all);
        }
        let count = b.extent(scales, b.rank_of(scales)? - 1)?;
        formula!(b, Slice(all, { b.ints([0]) }, count, { b.ints([-1]) }))
    });
    let zeros = zeros.transpose()?;

    let (bits, rows) = (op.int("bits"), b.along("Gather", &[data, indices], axis)?);
    let (sign, zero) = (8 * op.int("is_signed"), if zeros.is_none() { op.int("zero") } else { 0 });
    let mut y = unpack_as(b, rows, bits, DType::F32, |code| (code ^ sign) - sign - zero)?;

    let at = if quantized < axis { quantized } else { quantized + b.rank_of(indices)? };
    let (at, size) = (at.saturating_sub(usize::from(quantized > axis)), sizes[quantized]);
    let is_spread = axis != quantized && (size == UNKNOWN || size > block);
    let is_split = is_spread && !sizes.contains(&0) && size != UNKNOWN && size % block == 0;
    if is_split {
        let one_block = b.constant(Array::vector(vec![0_u8; block as usize]));
        let mut axes: Vec<_> = (0..b.rank_of(y)?).map(|axis| vec![(y, axis)]).collect();
        axes.splice(at..=at, [vec![(scales, at)], vec![(one_block, 0)]]);
        y = b.regroup(y, &axes)?;
    }
    for (name, operand) in zeros.map(|it| ("Sub", it)).into_iter().chain([("Mul", scales)]) {
        let operand = if is_split {
            b.with_axes(operand, at + 1, 1)?
        } else if is_spread {
            blocks_of(b).and_then(|blocks| b.along("Gather", &[operand, blocks], at))?
        } else {
            operand
        };
        y = b.call(name, &[y, operand])?;
    }
    if is_split {
        let runs = [vec![1; at], vec![2], vec![1; b.rank_of(y)? - at - 2]].concat();
        y = b.merge(y, &runs)?;
    }
    gives(b.cast(y, dtype))
}
