//! Folds a product or a sum with a constant for each channel, such as batch normalisation leaves,
//! into the weights of the convolution before it. That helps on every device.

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, made_by};
use crate::kernels::Target;
use crate::ops::{Facts, LARGEST_OFFSET, Node, Op, Program, Type, Value};
use crate::tensor::shape::Dims;
use crate::{Array, Code, DType, Result};

pub(super) fn pattern() -> Pattern {
    let y = || made_by("Conv").named("y");
    (y() * any("values")) | (y() + any("values"))
}

/// The convolution, if its weights are constant, and the value that applies to each of its channels.
pub(super) fn rewrite(found: &Match<'_>) -> Option<Replacement> {
    let convolution = found.node("y")?;
    let mut weights = convolution.inputs[1..].iter().flatten();
    let (array, sizes) = (found.constant(found.get("values")?)?, found.shape(found.get("y")?)?);
    let mut own = array.shape().iter().zip(sizes.len().checked_sub(array.shape().len())?..);
    let fits = sizes[1] > 0
        && weights.all(|&value| found.constant(value).is_some())
        && own.all(|(&size, axis)| size == 1 || axis == 1 && size == sizes[1])
        // A narrower weight would lose digits, and an infinite factor would meet weights of 0.
        && matches!(array.dtype(), DType::F32 | DType::F64)
        && array.numbers().all(f64::is_finite);
    let bytes = fits.then(|| {
        array.bytes().repeat(sizes[1] as usize * array.dtype().size() / array.bytes().len())
    })?;
    let values = Array::from_bytes(array.dtype(), &sizes[1..2], bytes).ok()?;
    Some(Replacement::Scaled(convolution.clone(), values))
}

/// The convolution that also does the work of the node at `last`, if it does that as well. The
/// program had `given` values before any was folded.
pub(super) fn fold(
    program: &mut Program,
    device: &Target,
    (convolution, last): (Node, usize),
    values: &Array,
    given: usize,
) -> Result<Option<Node>> {
    let last = &program.nodes[last];
    let mut node = Node { outputs: last.outputs.clone(), ..convolution };
    node.origins.extend_from_slice(&last.origins);
    let weights = match folded(device, program, &node, &last.op, values) {
        Err(error) if error.code() == Code::Unimplemented => return Ok(None),
        weights => weights?,
    };
    if !is_as_exact(program, &node, &weights, values) {
        return Ok(None);
    }
    node.inputs.resize(3, None);
    for (input, array) in node.inputs[1..].iter_mut().zip(weights) {
        let Some(array) = array else { continue };
        // What an earlier step of this chain made has no other use.
        if let Some(step) = input.filter(|value| value.0 >= given) {
            program.values[step.0].constant = None;
        }
        *input = Some(Value(program.values.len()));
        let mut facts = Facts { ty: Some(Type::of(&array)), ..Facts::default() };
        (facts.constant, facts.from_shapes) = (Some(array), true);
        program.values.push(facts);
    }
    node.inputs.pop_if(|bias| bias.is_none());
    Ok(Some(node))
}

/// The filters and the bias after `op` with `values`, where they change.
fn folded(
    device: &Target,
    program: &Program,
    convolution: &Node,
    op: &Op,
    values: &Array,
) -> Result<[Option<Array>; 2]> {
    let weight = |index: usize| program.facts((*convolution.inputs.get(index)?)?).constant.as_ref();
    let apply =
        |a: &Array, b: &Array| device.fold(op, &[Some(a), Some(b)]).map(|mut y| y.remove(0));
    let bias = weight(2).map(|bias| apply(bias, values)).transpose()?;
    if op.is("Add") {
        return Ok([None, bias.or_else(|| Some(values.clone()))]);
    }
    let scale = |filters: &Array| {
        let mut sizes = Dims::from_elem(1, filters.shape().len());
        sizes[0] = filters.shape()[0];
        apply(filters, &Array::from_bytes(values.dtype(), &sizes, values.bytes().clone())?)
    };
    Ok([weight(1).map(scale).transpose()?, bias])
}

/// Whether the folded weights give as good a result as the convolution and then the op.
fn is_as_exact(
    program: &Program,
    convolution: &Node,
    [filters, bias]: &[Option<Array>; 2],
    values: &Array,
) -> bool {
    let old = |index: usize| program.facts((*convolution.inputs.get(index)?)?).constant.as_ref();
    // A large bias may be there to cancel a large sum, which must happen before anything rounds.
    let is_small = |bias: &Array| bias.numbers().all(|value| value.abs() <= LARGEST_OFFSET);
    if old(2).is_some_and(|old| !is_small(old) || !bias.as_ref().is_none_or(is_small)) {
        return false;
    }
    let Some((old, new)) = old(1).zip(filters.as_ref()).filter(|(old, _)| !old.is_withheld())
    else {
        return true;
    };
    let factors = values.to_f64();
    // Filters such as a box or a Sobel's give exact sums of whole numbers, unless they are scaled
    // by other than a power of two.
    let rounds = |factor: &f64| factor.to_bits() << 12 != 0;
    if factors.iter().any(rounds) && old.numbers().all(|weight| (weight * 256.0).fract() == 0.0) {
        return false;
    }
    let length = (old.size() / factors.len()).max(1);
    let pairs = old.bytes().chunks(length).zip(new.bytes().chunks(length));
    pairs.zip(factors).all(|((before, after), factor)| {
        factor == 0.0
            || match old.dtype() {
                DType::F32 => stay_normal(before, after, |it| f32::from_le_bytes(it).is_normal()),
                _ => stay_normal(before, after, |it| f64::from_le_bytes(it).is_normal()),
            }
    })
}

/// Whether no weight has overflowed, or become too small to keep its digits.
fn stay_normal<const N: usize>(
    before: &[u8],
    after: &[u8],
    is_normal: impl Fn([u8; N]) -> bool,
) -> bool {
    let pairs = before.as_chunks().0.iter().zip(after.as_chunks().0);
    pairs.fold(true, |all, (&before, &after)| all & (is_normal(after) | !is_normal(before)))
}
