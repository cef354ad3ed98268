//! Sequences and optionals. Where planning knows their elements, no node is left of them.

use super::*;
use crate::ops::kind::{Content, Kind};
use crate::ops::{Facts, Holding, Rewrite, builtin, integer};

/// Planning follows the elements of sequences up to this long. Each change copies the list.
const MOST_FOLLOWED: usize = 1024;
/// Each tensor that is held costs the host some hundred bytes, even if it has no elements.
const MOST_HELD: i64 = 1 << 20;

/// Refuses a sequence, or a loop's scan output, of more tensors than one may hold.
pub(crate) fn check_length(count: i64) -> Result<()> {
    if count <= MOST_HELD {
        return Ok(());
    }
    let message = format!(
        "a sequence or a scan output would hold more than {MOST_HELD} tensors; work in larger parts"
    );
    Err(Error::new(crate::Code::ResourceExhausted, message))
}

pub(super) fn ops() -> Vec<Definition> {
    let op = |name, inputs: &[_], holding, lower: Rewrite| Definition {
        action: Action::Container(holding),
        ..Definition::composite(name, inputs, lower).untyped()
    };
    let (sequence, position) = (|| data("input_sequence"), || host("position"));
    vec![
        op("SequenceEmpty", &[], Holding::Construct, construct).attribute("dtype", 1),
        op("SequenceConstruct", &[data("inputs").variadic()], Holding::Construct, construct),
        op("SequenceAt", &[sequence(), position()], Holding::At, at),
        op(
            "SequenceInsert",
            &[sequence(), data("tensor"), position().optional()],
            Holding::Insert,
            insert,
        ),
        op("SequenceErase", &[sequence(), position().optional()], Holding::Erase, erase),
        op("SequenceLength", &[sequence()], Holding::Length, |b, op, inputs| {
            content(b, inputs)?;
            match b.elements(required::<1>(inputs)[0]).map(<[_]>::len) {
                Some(length) => gives(Ok(b.constant(Array::scalar(length as i64)))),
                None => emit(b, op, inputs, on_host(DType::I64)),
            }
        }),
        op("SplitToSequence", &[data("input"), host("split").optional()], Holding::Split, split)
            .attribute("axis", 0)
            .attribute("keepdims", 1),
        op("ConcatFromSequence", &[sequence()], Holding::Concat, concat)
            .with("axis", Presence::Required, 0)
            .attribute("new_axis", 0),
        op("Optional", &[data("input").optional()], Holding::Nothing, |b, op, inputs| {
            optional(inputs, 0).map_or_else(|| emit(b, op, inputs, Kind::NOTHING), |x| gives(Ok(x)))
        })
        .with("type", Presence::Optional, Attribute::Other("a type")),
        op("OptionalHasElement", &[data("input").optional()], Holding::Has, |b, op, inputs| {
            let kind = optional(inputs, 0).map_or(Kind::NOTHING, |x| b.program.facts(x).kind());
            match kind.optional && kind != Kind::NOTHING {
                true => emit(b, op, inputs, on_host(DType::BOOL)),
                false => gives(Ok(b.constant(Array::scalar(!kind.optional)))),
            }
        }),
        op("OptionalGetElement", &[data("input")], Holding::Get, |b, op, inputs| {
            let [x] = required(inputs);
            match b.program.facts(x).kind() {
                kind if kind == Kind::NOTHING => Err(Error::invalid("the optional is empty")),
                kind if kind.optional => emit(b, op, inputs, Kind { optional: false, ..kind }),
                _ => gives(Ok(x)),
            }
        }),
    ]
}

fn emit(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    output: impl Into<Facts>,
) -> Result<Option<Values>> {
    Ok(Some(b.emit(op.clone(), inputs, [output.into()])))
}

/// A scalar that the host knows without reading any tensor.
fn on_host(dtype: DType) -> Facts {
    Facts { ty: Some(Type { dtype, shape: Dims::new() }), from_shapes: true, ..Facts::default() }
}

fn expect(b: &Builder<'_>, value: Value, wanted: &str) -> Result<Content> {
    let kind = b.program.facts(value).kind();
    match kind.words() {
        words if words == wanted => Ok(kind.content),
        words => Err(Error::invalid(format!("takes {wanted}, but was given {words}"))),
    }
}

/// What is in input 0, which must be a sequence. The other inputs must be tensors.
fn content(b: &Builder<'_>, inputs: &[Option<Value>]) -> Result<Content> {
    inputs[1..].iter().flatten().try_for_each(|&other| expect(b, other, "a tensor").map(drop))?;
    expect(b, required::<1>(inputs)[0], "a sequence")
}

/// The index that a position names in a sequence. `slack` is 1 if it may be the end.
pub(crate) fn index(position: &Array, length: usize, slack: usize) -> Result<usize> {
    let position = integer("the position", position)?;
    let index = if position < 0 { position + length as i64 } else { position };
    usize::try_from(index).ok().filter(|&index| index < length + slack).ok_or_else(|| {
        Error::invalid(format!("position {position} is out of range for {length} tensors"))
    })
}

/// The elements of input 0, and the index that the position names or else the last, if known.
fn located(
    b: &Builder<'_>,
    inputs: &[Option<Value>],
    slack: usize,
) -> Result<Option<(Vec<Value>, usize)>> {
    let Some(elements) = b.elements(required::<1>(inputs)[0]) else { return Ok(None) };
    let position = match optional(inputs, 1 + slack) {
        Some(position) => b.program.facts(position).constant.clone(),
        None => Some(Array::scalar(elements.len() as i64 + slack as i64 - 1)),
    };
    let found = position.map(|position| index(&position, elements.len(), slack)).transpose()?;
    Ok(found.map(|index| (elements.to_vec(), index)))
}

fn construct(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let elements: Vec<_> = inputs.iter().flatten().copied().collect();
    let content = elements.iter().try_fold(Content::Empty, |content, &element| {
        expect(b, element, "a tensor").map(|own| content.join(&own))
    })?;
    let sequence = b.emit(op.clone(), inputs, [Kind::sequence(content).into()]);
    b.sequences.insert(sequence[0], elements);
    Ok(Some(sequence))
}

fn of(b: &mut Builder<'_>, elements: &[Value]) -> Result<Option<Values>> {
    gives(b.call(if elements.is_empty() { "SequenceEmpty" } else { "SequenceConstruct" }, elements))
}

fn at(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ty = content(b, inputs)?.ty();
    let [sequence, position] = required(inputs);
    match b.elements(sequence).zip(b.program.facts(position).constant.as_ref()) {
        Some((elements, position)) => {
            gives(index(position, elements.len(), 0).map(|i| elements[i]))
        }
        None => emit(b, op, inputs, Facts { ty, ..Facts::default() }),
    }
}

fn insert(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [_, tensor] = required(inputs);
    let content = content(b, inputs)?.join(&b.program.facts(tensor).kind().content);
    match located(b, inputs, 1)?.filter(|(elements, _)| elements.len() < MOST_FOLLOWED) {
        Some((mut elements, index)) => {
            elements.insert(index, tensor);
            of(b, &elements)
        }
        None => emit(b, op, inputs, Kind::sequence(content)),
    }
}

fn erase(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let content = content(b, inputs)?;
    match located(b, inputs, 0)?.filter(|(elements, _)| elements.len() <= MOST_FOLLOWED) {
        Some((mut elements, index)) => {
            elements.remove(index);
            of(b, &elements)
        }
        None => emit(b, op, inputs, Kind::sequence(content)),
    }
}

/// The lengths of the parts that `split` makes of an axis of this size.
pub(crate) fn part_lengths(whole: i64, split: Option<&Array>) -> Result<Vec<i64>> {
    let each = match split {
        None => 1,
        Some(split) if split.shape().is_empty() => integer("split", split)?,
        Some(split) => {
            check_length(shape::product(split.shape()))?;
            let lengths = split.to_indices()?;
            let add = |sum: i64, &length: &i64| sum.checked_add(length).filter(|_| length >= 0);
            return match lengths.iter().try_fold(0, add) == Some(whole) {
                true => Ok(lengths.into_vec()),
                false => Err(Error::invalid(format!("cannot split {whole} into {lengths:?}"))),
            };
        }
    };
    if each < 1 {
        return Err(Error::invalid(format!("cannot split {whole} into parts of {each}")));
    }
    let count = whole / each + i64::from(whole % each != 0);
    check_length(count)?;
    let lengths = tabulate(&[count], |part| each.min(whole - part * each))?;
    Ok(lengths.expect("the count is known").to_indices()?.into_vec())
}

fn split(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    inputs.iter().flatten().try_for_each(|&input| expect(b, input, "a tensor").map(drop))?;
    let ([x], split) = (required(inputs), optional(inputs, 1));
    let Ok(mut ty) = b.ty(x).cloned() else {
        return emit(b, op, inputs, Kind::sequence(Content::Untyped));
    };
    let axis = shape::axis(op.int("axis"), ty.shape.len())?;
    let (whole, keeps) = (ty.shape[axis], split.is_some() || op.int("keepdims") != 0);
    let facts = split.map(|split| b.program.facts(split).clone());
    let parts = match (facts.as_ref().map(|facts| (&facts.constant, &facts.ty)), split) {
        (Some((_, Some(Type { shape, .. }))), Some(split)) if shape.len() == 1 => {
            Some((shape[0], split))
        }
        (None | Some((Some(_), _)), _) if whole != UNKNOWN => {
            let lengths = part_lengths(whole, facts.as_ref().and_then(|f| f.constant.as_ref()))?;
            Some((lengths.len() as i64, b.ints(lengths)))
        }
        _ => None,
    };
    let Some((count, lengths)) =
        parts.filter(|parts| (1..=MOST_FOLLOWED as i64).contains(&parts.0))
    else {
        ty.shape[axis] = if split.is_some() { UNKNOWN } else { 1 };
        if !keeps {
            ty.shape.remove(axis);
        }
        return emit(b, op, inputs, Kind::sequence(Content::Typed(ty)));
    };
    let split = Op::new(builtin("Split"), &[("axis", (axis as i64).into())], count as usize)?;
    let mut parts = b.apply(split, &[Some(x), Some(lengths)])?;
    let axes = b.ints([axis as i64]);
    for part in parts.iter_mut().filter(|_| !keeps) {
        *part = b.call("Squeeze", &[*part, axes])?;
    }
    of(b, &parts)
}

fn concat(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (mut ty, stacks) = (content(b, inputs)?.ty(), op.int("new_axis") != 0);
    let known = b.elements(required::<1>(inputs)[0]).filter(|elements| !elements.is_empty());
    if let Some(mut parts) = known.map(<[_]>::to_vec) {
        let axes = b.ints([op.int("axis")]);
        for part in parts.iter_mut().filter(|_| stacks) {
            *part = b.call("Unsqueeze", &[*part, axes])?;
        }
        return gives(b.call_with("Concat", &parts, &[("axis", op.int("axis").into())]));
    }
    if let Some(ty) = &mut ty {
        let axis = shape::axis(op.int("axis"), ty.shape.len() + usize::from(stacks))?;
        if stacks { ty.shape.insert(axis, UNKNOWN) } else { ty.shape[axis] = UNKNOWN }
    }
    emit(b, op, inputs, Facts { ty, ..Facts::default() })
}
