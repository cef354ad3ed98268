//! Arithmetic on shapes. While a model is planned, a size may be [`UNKNOWN`].

use std::fmt;

use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// One number for each dimension.
pub(crate) type Dims = SmallVec<[i64; 4]>;

/// A size that is not known until the model runs.
pub(crate) const UNKNOWN: i64 = -1;

/// The most dimensions that a tensor can have. NumPy has the same limit.
pub(crate) const MAX_RANK: usize = 64;

/// The size in bytes of a dense tensor. Refuses a shape that no tensor can have, so that arithmetic
/// on the sizes and strides of one that exists cannot overflow.
#[inline]
pub(crate) fn byte_size(dtype: DType, shape: &[i64]) -> Result<usize> {
    let (mut bytes, mut empty, mut bad) = (dtype.size() as i64, false, shape.len() > MAX_RANK);
    for &size in shape {
        let (product, overflowed) = bytes.overflowing_mul(size.max(1));
        (bytes, empty, bad) = (product, empty | (size == 0), bad | overflowed | (size < 0));
    }
    match (bad, empty) {
        (true, _) => Err(impossible(shape)),
        (_, true) => Ok(0),
        _ => Ok(bytes as usize),
    }
}

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    if rank <= MAX_RANK {
        return Ok(());
    }
    Err(Error::invalid(format!("a shape has {rank} dimensions; the most is {MAX_RANK}")))
}

#[cold]
fn impossible(shape: &[i64]) -> Error {
    check_rank(shape.len()).err().unwrap_or_else(|| {
        Error::invalid(match shape.iter().any(|&size| size < 0) {
            true => format!("the shape {shape:?} has a negative size"),
            false => {
                format!("the shape {shape:?} is too large: its size in bytes overflows 63 bits")
            }
        })
    })
}

/// Refuses a shape, of which some sizes may be unknown, that no tensor can turn out to have. Gives
/// its size in bytes if those are 1.
pub(crate) fn least_size(dtype: DType, shape: &[i64]) -> Result<usize> {
    let known: Dims = shape.iter().map(|&size| if size == UNKNOWN { 1 } else { size }).collect();
    byte_size(dtype, &known)
}

/// The product of sizes: 0 if any is, or else unknown if any is. One too large to hold saturates.
#[inline]
pub(crate) fn product(sizes: &[i64]) -> i64 {
    sizes.iter().fold(1, |product, &size| match (product, size) {
        (0, _) | (_, 0) => 0,
        (UNKNOWN, _) | (_, UNKNOWN) => UNKNOWN,
        _ => product.saturating_mul(size),
    })
}

/// Whether no size is unknown.
pub(crate) fn is_known(shape: &[i64]) -> bool {
    !shape.contains(&UNKNOWN)
}

/// The size that two must share, or `None` if they differ.
pub(crate) fn unify(a: i64, b: i64) -> Option<i64> {
    (a == b || a == UNKNOWN || b == UNKNOWN).then(|| a.max(b))
}

/// The shape that two broadcast to, by NumPy's rules.
pub(crate) fn broadcast(a: &[i64], b: &[i64]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        *size = match (*size, other) {
            (1, size) | (size, 1) => size,
            (size, other) => unify(size, other).ok_or_else(|| {
                Error::invalid(format!("the shapes {} and {} do not broadcast", Shown(a), Shown(b)))
            })?,
        };
    }
    Ok(shape)
}

/// The position that `axis` names among `rank`, where a negative one counts from the end.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis + rank as i64 } else { axis };
    (usize::try_from(position).ok().filter(|&position| position < rank))
        .ok_or_else(|| Error::invalid(format!("axis {axis} is out of range for {rank} dimensions")))
}

/// The positions that distinct `axes` name.
pub(crate) fn axes(axes: &[i64], rank: usize) -> Result<SmallVec<[usize; 4]>> {
    let mut positions = SmallVec::new();
    for &given in axes {
        let position = axis(given, rank)?;
        if positions.contains(&position) {
            return Err(Error::invalid(format!("axis {position} is named twice")));
        }
        positions.push(position);
    }
    Ok(positions)
}

/// Prints a shape, with `?` for an unknown size.
pub(crate) struct Shown<'a>(pub &'a [i64]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self
            .0
            .iter()
            .map(|&size| if size == UNKNOWN { "?".into() } else { size.to_string() })
            .collect();
        write!(formatter, "[{}]", sizes.join(", "))
    }
}

/// Whether two shapes could be one, once their unknown sizes are known.
pub(crate) fn may_equal(a: &[i64], b: &[i64]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| unify(a, b).is_some())
}
