//! A product whose weights are quantised in blocks and stay packed in bytes, and ONNX Runtime's
//! MatMulNBits, which is lowered to it.

use super::*;
use crate::ops::builtin;

const PACKED: &str = "plugbay.PackedMatMul";

pub(super) fn ops() -> Vec<Definition> {
    let text = "A [M, K]; B [N, blocks, block_size × bits / 8], fixed as uint8; scales [N, blocks]; optional zero \
                points [N, ⌈blocks × bits / 8⌉], fixed as uint8; optional bias [N] → Y [M, N], which is A·Wᵀ + bias. \
                W[n, k] is (code k of B[n] − its block's zero point) × its block's scale. `bits` is 4 or 8, and a \
                byte's low half comes first, in B and in the zero points. Without those, each is 2^(bits − 1). \
                `block_size` is a power of two from 16, and blocks is ⌈K / block_size⌉. Codes past K mean nothing. K may be 0. \
                If `may_quantize` is 1, a kernel may first move each element of A by up to 1/254 of the largest size \
                in its block of its row, as rounding the block to int8 does.";
    let [zero_points, bias] = [fixed("zero_points"), data("bias")].map(|input| input.optional());
    let packed = [data("A"), fixed("B"), data("scales"), zero_points, bias];
    let mut microsoft = packed.to_vec();
    microsoft.insert(4, fixed("g_idx").optional());
    vec![
        Definition::new(PACKED, 1, packed, infer, Action::Kernel(Arrange::With(arrange), text))
            .attribute("bits", 4)
            .shown()
            .with("block_size", Presence::Required, 0)
            .shown()
            .attribute("may_quantize", 0)
            .shown()
            .complete(|op| check_layout(op, &[4, 8]))
            .numerics(|_| Numerics::Multiplies)
            .decompose(unpacked_product),
        Definition::composite("com.microsoft.MatMulNBits", microsoft, n_bits)
            .with("K", Presence::Required, 0)
            .with("N", Presence::Required, 0)
            .attribute("bits", 4)
            .with("block_size", Presence::Required, 0)
            // It is the least accuracy that will do. A's own type is never less, and 4 is int8.
            .attribute("accuracy_level", 0)
            .attribute("weight_prepacked", 0)
            .complete(check_n_bits)
            .traced(Traced::Lowered),
    ]
}

pub(super) fn check_layout(op: &Op, widths: &[i64]) -> Result<()> {
    let (bits, block) = (op.int("bits"), op.int("block_size"));
    if !widths.contains(&bits) {
        let message = format!("the attribute bits is {bits}, but must be one of {widths:?}");
        return Err(Error::unimplemented(message));
    }
    if !(16..1 << 31).contains(&block) || block.count_ones() != 1 {
        return Err(Error::invalid(format!(
            "the attribute block_size is {block}, but must be a power of two from 16 to 2^30"
        )));
    }
    Ok(())
}

fn check_n_bits(op: &mut Op) -> Result<()> {
    for (name, most) in [("K", i32::MAX), ("N", i32::MAX), ("accuracy_level", 4)] {
        let value = op.int(name);
        if !(0..=most.into()).contains(&value) {
            let message = format!("the attribute {name} is {value}, but must be from 0 to {most}");
            return Err(Error::invalid(message));
        }
    }
    if op.int("weight_prepacked") != 0 {
        return Err(Error::unimplemented(
            "the attribute weight_prepacked is not supported; quantise the model without prepacking its weights",
        ));
    }
    check_layout(op, &[2, 4, 8])
}

/// The shapes of B, the scales and packed zero points.
fn shapes(op: &Op, [k, n]: [i64; 2]) -> [Dims; 3] {
    let (bits, block) = (op.int("bits"), op.int("block_size"));
    let covering = |total: i64, each: i64| match total {
        UNKNOWN => UNKNOWN,
        _ => total.unsigned_abs().div_ceil(each as u64) as i64,
    };
    let blocks = covering(k, block);
    [&[n, blocks, block * bits / 8][..], &[n, blocks], &[n, covering(blocks, 8 / bits)]]
        .map(Dims::from)
}

/// The last size of A.
fn depth(site: &Site<'_>) -> Result<i64> {
    site.input(0).shape.last().copied().ok_or_else(|| Error::invalid("A must not be a scalar"))
}

fn expect_bytes(name: &str, dtype: DType) -> Result<()> {
    match dtype {
        DType::U8 => Ok(()),
        _ => Err(Error::invalid(format!("{name} must be uint8, but is {dtype}"))),
    }
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let n = site.input(1).shape.first().copied().unwrap_or(UNKNOWN);
    let wanted = shapes(site.op, [depth(site)?, n]);
    (1..).zip(wanted).try_for_each(|(index, sizes)| site.expect_shape(index, &sizes))?;
    site.expect_shape(4, &[n])?;
    expect_bytes("B", site.input(1).dtype)?;
    site.optional(3).map_or(Ok(()), |zeros| expect_bytes("zero_points", zeros.dtype))?;
    site.dtype(Takes::Floats)?;
    site.resized(site.input(0).shape.len() - 1, n)
}

fn arrange(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let (leading, n) = output.split_at(output.len() - 1);
    let rows = shape::product(leading);
    let rest = site.inputs[1..].iter().map(|input| Feed::reshape(input.map_or(&[], |it| it.shape)));
    arrangement([Feed::reshape(&[rows, depth(site)?])].into_iter().chain(rest), &[rows, n[0]])
}

fn n_bits(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    if optional(inputs, 4).is_some() {
        return Err(Error::unimplemented(
            "the input g_idx is not supported; quantise the model without reordering its channels",
        ));
    }
    let dtype = b.takes(op, inputs, Takes::Floats)?;
    expect_bytes("B", b.dtype(required::<2>(inputs)[1])?)?;
    let [mut a] = required(inputs);
    if b.ty(a)?.shape.last() != Some(&op.int("K")) {
        a = b.private_op(op, "checked", &inputs[..1]).reshape(|site| {
            let mut sizes = Dims::from(site.input(0).shape);
            sizes.pop();
            sizes.push(site.op.int("K"));
            site.expect_shape(0, &sizes).and_then(|()| site.reshaped(&sizes))
        })?;
    }
    let [codes, scales, mut zeros] = shapes(op, [op.int("K"), op.int("N")]);
    let is_packed = match optional(inputs, 3).map(|given| b.dtype(given)).transpose()? {
        Some(own) if own == dtype => false,
        own => expect_bytes("zero_points, unless it has A's dtype,", own.unwrap_or(DType::U8))
            .map(|()| true)?,
    };
    if !is_packed {
        zeros.clone_from(&scales);
    }
    // Older quantisers wrote the scales and the zero points flat.
    let mut operands = vec![Some(a)];
    for (index, sizes) in [(1, codes), (2, scales), (3, zeros), (5, Dims::from(&[op.int("N")][..]))]
    {
        let shaped = |given: Value| {
            let sizes = b.ints(sizes.to_vec());
            b.call_with("Reshape", &[given, sizes], &[("allowzero", 1.into())])
                .map_err(|error| error.context(&op.definition.inputs[index].name))
        };
        operands.push(optional(inputs, index).map(shaped).transpose()?);
    }
    if !is_packed || op.int("bits") == 2 {
        return unpacked_product(b, op, &operands);
    }
    let [bits, block] = ["bits", "block_size"].map(|name| (name, op.int(name).into()));
    let attributes =
        [bits, block, ("may_quantize", i64::from(op.int("accuracy_level") == 4).into())];
    b.apply(Op::new(builtin(PACKED), &attributes, 1)?, &operands).map(Some)
}

/// Replaces `x`, and frees it if it was only a step in folding. A weight's steps are each eight
/// times its size.
fn then(
    b: &mut Builder<'_>,
    x: Value,
    step: impl FnOnce(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let y = step(b, x)?;
    if y != x {
        b.release(x);
    }
    Ok(y)
}

/// The codes in the last axis of some bytes, as floats. A table spares a device any bitwise kernel.
fn unpack(b: &mut Builder<'_>, bytes: Value, bits: i64, dtype: DType) -> Result<Value> {
    unpack_as(b, bytes, bits, dtype, |code| code)
}

/// The same, where each code stands for a small `value`. For 8 bits, that must only add a number.
pub(super) fn unpack_as(
    b: &mut Builder<'_>,
    bytes: Value,
    bits: i64,
    dtype: DType,
    value: impl Fn(i64) -> i64,
) -> Result<Value> {
    if bits == 8 {
        let codes = b.cast(bytes, dtype)?;
        return if value(0) == 0 {
            Ok(codes)
        } else {
            b.with_number("Add", codes, value(0) as f64)
        };
    }
    let code = |at: i64| value(((at / (8 / bits)) >> (at % (8 / bits) * bits)) % (1 << bits)) as i8;
    let table = b.constant(tabulate(&[256, 8 / bits], code)?.expect("the sizes are known"));
    let (table, indices) = (b.cast(table, dtype)?, b.cast(bytes, DType::I64)?);
    let runs = [vec![1; b.rank_of(bytes)? - 1], vec![2]].concat();
    let codes = then(b, indices, |b, indices| formula!(b, Gather(table, indices)))?;
    then(b, codes, |b, codes| b.merge(codes, &runs))
}

/// The first columns of a matrix.
fn leading(b: &mut Builder<'_>, x: Value, count: Value) -> Result<Value> {
    formula!(b, Slice(x, { b.ints([0]) }, count, { b.ints([1]) }))
}

/// Takes the form's inputs, but also codes of 2 bits, and zero points that are floats.
fn unpacked_product(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let ([a, codes, scales], bits) = (required(inputs), op.int("bits"));
    let scales = b.single(scales)?;
    let (narrow, wide) = (b.dtype(a)?, b.dtype(scales)?);
    let zeros = match optional(inputs, 3) {
        None => b.number(scales, f64::from(1 << (bits - 1)))?,
        Some(zeros) => {
            let is_packed = b.dtype(zeros)? == DType::U8;
            let all = if is_packed { unpack(b, zeros, bits, wide)? } else { b.cast(zeros, wide)? };
            let own = b.extent(scales, 1).and_then(|blocks| leading(b, all, blocks))?;
            b.with_axes(own, 2, 1)?
        }
    };
    let (scales, k) = (b.with_axes(scales, 2, 1)?, b.extent(a, b.rank_of(a)? - 1)?);
    let mut w = unpack(b, codes, bits, wide)?;
    w = then(b, w, |b, w| formula!(b, Sub(w, zeros)))?;
    w = then(b, w, |b, w| formula!(b, Mul(w, scales)))?;
    w = then(b, w, |b, w| b.cast(w, narrow))?;
    w = then(b, w, |b, w| b.merge(w, &[1, 2]))?;
    w = then(b, w, |b, w| leading(b, w, k))?;
    w = then(b, w, |b, w| formula!(b, Transpose(w)))?;
    gives(match optional(inputs, 4) {
        Some(bias) => b.call("plugbay.FusedMatMul", &[a, w, bias]),
        None => formula!(b, MatMul(a, w)),
    })
}
