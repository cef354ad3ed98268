//! What the attention ops share: heads packed into one axis, and groups of heads.

use super::*;

/// Stands for the size that is left over in [`unpack`].
pub(super) const REST: usize = 0;

/// A count of heads that an attribute must give.
pub(super) fn count(op: &Op, name: &str) -> Result<usize> {
    match op.int(name) {
        count @ 1..0x8000_0000 => Ok(count as usize),
        _ => Err(Error::invalid(format!("the attribute {name} must be a positive count of heads"))),
    }
}

/// Splits the last axis of `x` into `sizes`, of which one is [`REST`].
pub(super) fn unpack(b: &mut Builder<'_>, op: &Op, x: Value, sizes: &[usize]) -> Result<Value> {
    b.private_op(op, "unpack", &[Some(x)]).given(sizes.iter().copied()).reshape(|site| {
        let (shape, sizes) = (site.input(0).shape, site.numbers());
        let (&width, outer) = shape.split_last().expect("the op has checked the rank");
        let heads = sizes.iter().filter(|&&size| size != REST as i64).product();
        let rest = per_head(width, heads)?;
        let inner = sizes.iter().map(|&size| if size == REST as i64 { rest } else { size });
        site.reshaped(&outer.iter().copied().chain(inner).collect::<Dims>())
    })
}

/// What each of `heads` gets of `whole`.
pub(super) fn per_head(whole: i64, heads: i64) -> Result<i64> {
    match (whole, heads) {
        (UNKNOWN, _) | (_, UNKNOWN) => Ok(UNKNOWN),
        (_, 1..) if whole % heads == 0 => Ok(whole / heads),
        _ => Err(Error::invalid(format!("a size of {whole} does not divide among {heads} heads"))),
    }
}

/// Refuses an input among `indices` that has another rank.
pub(super) fn expect_rank(site: &Site<'_>, indices: &[usize], rank: usize) -> Result<()> {
    let any = Dims::from_elem(UNKNOWN, rank);
    indices.iter().try_for_each(|&index| site.expect_shape(index, &any))
}

/// The attribute `scale` if it is `given`, or else 1/√n for the last size n of `x`, as `dtype`.
pub(super) fn scale(
    b: &mut Builder<'_>,
    given: Option<f64>,
    x: Value,
    dtype: DType,
) -> Result<Value> {
    let scale = match given {
        Some(scale) => b.constant(Array::scalar(scale)),
        None => {
            let size = b.extent(x, b.rank_of(x)? - 1)?;
            let size = b.only_element("size", size)?;
            formula!(b, Reciprocal(Sqrt({ b.cast(size, DType::F64)? })))?
        }
    };
    b.cast(scale, dtype)
}
