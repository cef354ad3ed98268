//! Follows the known sizes of a partly known shape through the ops that pick it apart and put it
//! together, so that `x.reshape(x.shape[0], 12, 64)` keeps its 12 and its 64.

use super::{Action, Facts, Op, Program, Type, Value};
use crate::tensor::shape::{self, MAX_RANK, UNKNOWN};
use crate::{Array, DType};

/// The elements of an `int64` scalar or short vector, as far as they are known.
pub(super) type Partial = Box<[Option<i64>]>;

fn is_short(ty: &Type) -> bool {
    let count = shape::product(&ty.shape);
    ty.dtype == DType::I64 && ty.shape.len() <= 1 && (0..=MAX_RANK as i64).contains(&count)
}

fn elements(facts: &Facts) -> Option<Partial> {
    let ty = facts.ty.as_ref().filter(|ty| is_short(ty))?;
    Some(match (&facts.constant, &facts.partial) {
        (Some(array), _) => array.to_indices().ok()?.into_iter().map(Some).collect(),
        (None, Some(partial)) => partial.clone(),
        (None, None) => vec![None; shape::product(&ty.shape) as usize].into(),
    })
}

/// The elements of an op's first output, of type `output`, if any of them is known.
pub(super) fn follow(
    program: &Program,
    op: &Op,
    inputs: &[Option<Value>],
    output: &Type,
) -> Option<Partial> {
    let facts = |index: usize| Some(program.facts(inputs.get(index).copied()??));
    let first = facts(0).filter(|_| is_short(output))?;
    let constant = |index| facts(index)?.constant.as_ref()?.to_indices().ok();
    let from = |start: i64, all: &[Option<i64>]| -> Option<Partial> {
        let start = if start < 0 { start.saturating_add(all.len() as i64).max(0) } else { start };
        let count = shape::product(&output.shape) as usize;
        Some(all.get(start as usize..)?.get(..count)?.into())
    };
    let found: Partial = if op.is("Shape") {
        let sizes = first.ty.as_ref()?.shape.iter();
        let sizes: Vec<_> = sizes.map(|&size| (size != UNKNOWN).then_some(size)).collect();
        from(op.int("start"), &sizes)?
    } else if op.is("Gather") {
        let all = elements(first)?;
        let pick = |index| all.get(shape::axis(index, all.len()).ok()?).copied();
        constant(1)?.into_iter().map(pick).collect::<Option<_>>()?
    } else if op.is("Slice") && (facts(4).is_none() || constant(4)?[..] == [1]) {
        from(*constant(1)?.first()?, &elements(first)?)?
    } else if op.is("Concat") {
        let parts = inputs.iter().flatten().map(|&part| elements(program.facts(part)));
        parts.collect::<Option<Vec<_>>>()?.concat().into()
    } else if matches!(op.definition.action, Action::Reshape) {
        elements(first)?
    } else {
        return None;
    };
    let fits = found.len() as i64 == shape::product(&output.shape);
    (fits && found.iter().any(Option::is_some)).then_some(found)
}

/// The constant that a value is, if all its elements are known.
pub(super) fn complete(partial: &Partial, ty: &Type) -> Option<Array> {
    Array::new(&ty.shape, partial.iter().copied().collect::<Option<Vec<_>>>()?).ok()
}

/// Gives the output of a Reshape or an Expand the sizes that are known to be asked for.
pub(super) fn refine(program: &Program, op: &Op, inputs: &[Option<Value>], output: &mut Type) {
    let [Some(x), Some(asked)] = *inputs else { return };
    let Some(asked) = &program.facts(asked).partial else { return };
    let own = program.facts(x).ty.as_ref().map_or(&[][..], |ty| &ty.shape);
    let rank = output.shape.len();
    for (axis, &asked) in (0..rank).rev().zip(asked.iter().rev()) {
        let aligned = (axis + own.len()).checked_sub(rank).map_or(1, |axis| own[axis]);
        output.shape[axis] = match asked {
            Some(size @ 1..) if op.is("Reshape") => size,
            Some(1) if op.is("Expand") => aligned,
            Some(size @ 2..) if op.is("Expand") && aligned <= 1 && aligned != 0 => size,
            _ => continue,
        };
    }
}
