//! Ops that reduce some axes to one value.

use smallvec::SmallVec;

use super::channel_sums::per_channel;
use super::*;
use crate::ops::definition::Infer;

type Axes = SmallVec<[usize; 4]>;

/// A reduction that has a form.
pub(super) fn reducing(name: &str, form: u32, infer: Infer) -> Definition {
    let inputs = [data("data"), host("axes").optional().attribute_before(form.into())];
    let text = "X [outer, n, inner] → Y [outer, inner]. n may be 0.";
    Definition::new(name, form, inputs, infer, Action::Kernel(Arrange::With(arrange), text))
        .attribute("keepdims", 1)
        .attribute("noop_with_empty_axes", 0)
}

pub(super) fn ops() -> Vec<Definition> {
    let position = |name| {
        let arrange = Arrange::With(|site, _| {
            let [outer, n, inner] = around_axis(site)?;
            arrangement([Feed::reshape(&[outer, n, inner])], &[outer, inner])
        });
        let action =
            Action::Kernel(arrange, "X [outer, n, inner] → Y [outer, inner], fixed as int64.");
        (Definition::new(name, 12, [data("data")], infer_position, action).fixed_output())
            .attribute("axis", 0)
            .attribute("keepdims", 1)
            .attribute("select_last_index", 0)
            .shown()
    };
    vec![
        reducing("ReduceSum", 13, |site| infer(site, Takes::Numbers))
            .numerics(|_| Numerics::Sums)
            .lower(per_channel),
        reducing("ReduceProd", 18, |site| infer(site, Takes::Numbers)),
        reducing("ReduceMean", 18, |site| infer(site, Takes::Numbers))
            .numerics(|_| Numerics::Sums)
            .lower(per_channel)
            .decompose(mean),
        reducing("ReduceMax", 18, |site| infer(site, Takes::Any))
            .numerics(|_| Numerics::Moves)
            .lower(per_channel),
        reducing("ReduceMin", 18, |site| infer(site, Takes::Any))
            .numerics(|_| Numerics::Moves)
            .lower(per_channel)
            .decompose(least),
        position("ArgMax").numerics(|_| Numerics::Steps),
        position("ArgMin").numerics(|_| Numerics::Steps).decompose(least),
    ]
}

/// The axes to reduce, in order; or, if they are not known, perhaps how many there are.
pub(super) fn reduced(site: &Site<'_>) -> Result<Result<Axes, Option<usize>>> {
    let rank = site.input(0).shape.len();
    Ok(match site.list(1)? {
        List::Known(axes) if !axes.is_empty() => {
            let mut axes = shape::axes(&axes, rank)?;
            axes.sort_unstable();
            Ok(axes)
        }
        List::Unknown(count) if count != Some(0) => Err(count),
        _ if site.op.int("noop_with_empty_axes") != 0 => Ok(Axes::new()),
        _ => Ok((0..rank).collect()),
    })
}

fn without(site: &Site<'_>, axes: &[usize]) -> Dims {
    let keep = site.op.int("keepdims") != 0;
    let sizes = site.input(0).shape.iter().enumerate();
    sizes
        .filter_map(
            |(axis, &size)| if axes.contains(&axis) { keep.then_some(1) } else { Some(size) },
        )
        .collect()
}

pub(super) fn infer(site: &Site<'_>, takes: Takes) -> Result<Types> {
    let (dtype, rank) = (site.dtype(takes)?, site.input(0).shape.len());
    match reduced(site)? {
        Ok(axes) => Type::one(dtype, without(site, &axes)),
        Err(Some(count)) if count > rank => {
            Err(Error::invalid(format!("cannot reduce {count} of {rank} axes")))
        }
        Err(_) if site.op.int("keepdims") != 0 => Type::of_rank(dtype, Some(rank)),
        Err(count) => Type::of_rank(dtype, count.map(|count| rank - count)),
    }
}

fn infer_position(site: &Site<'_>) -> Result<Types> {
    site.dtype(Takes::Numbers)?;
    let axis = site.axis()?;
    if site.input(0).shape[axis] == 0 {
        return Err(Error::invalid(format!("axis {axis} is empty, so it has no extreme")));
    }
    Type::one(DType::I64, without(site, &[axis]))
}

fn arrange(site: &Site<'_>, _: &[i64]) -> Result<Arrangement> {
    let shape = site.input(0).shape;
    let Ok(axes) = reduced(site)? else {
        return arrangement([Feed::reshape(&[UNKNOWN; 3])], &[UNKNOWN; 2]);
    };
    let first = axes.first().copied().unwrap_or(0);
    if axes.iter().copied().eq(first..first + axes.len()) {
        let [outer, n, inner] = around(shape, first..first + axes.len());
        return arrangement([Feed::reshape(&[outer, n, inner])], &[outer, inner]);
    }
    // Axes that are apart are first moved to the end.
    let order: Axes =
        (0..shape.len()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    let permuted: Dims = order.iter().map(|&axis| shape[axis]).collect();
    let sizes = around(&permuted, shape.len() - axes.len()..shape.len());
    arrangement(
        [Feed::Input { permute: Some(order), broadcast: None, reshape: sizes[..].into() }],
        &[sizes[0], 1],
    )
}

/// ReduceMin or ArgMin, from the greatest of the negated values. Only for floats: the least integer
/// is its own negation.
fn least(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    if !b.dtype(x)?.is_float() {
        return Ok(None);
    }
    let negated: Vec<_> = [b.call("Neg", &[x])?].into_iter().chain(optional(inputs, 1)).collect();
    let same = |name| (name, op.int(name).into());
    if op.is("ArgMin") {
        let attributes = ["axis", "keepdims", "select_last_index"].map(same);
        return gives(b.call_with("ArgMax", &negated, &attributes));
    }
    let attributes = ["keepdims", "noop_with_empty_axes"].map(same);
    let greatest = b.call_with("ReduceMax", &negated, &attributes)?;
    gives(b.call("Neg", &[greatest]))
}

fn mean(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let dtype = b.dtype(x)?;
    // A sum or a count could overflow a narrower type.
    if dtype.size() < 4 {
        return Ok(None);
    }
    let attributes = ["keepdims", "noop_with_empty_axes"].map(|name| (name, op.int(name).into()));
    let sum = b.call_with(
        "ReduceSum",
        &inputs.iter().flatten().copied().collect::<Vec<_>>(),
        &attributes,
    )?;
    let (elements, groups) = (b.call("Size", &[x])?, b.call("Size", &[sum])?);
    let one = b.number(elements, 1.0)?;
    let groups = b.call("Max", &[groups, one])?;
    let count = b.call("Div", &[elements, groups])?;
    let count = b.call("CastLike", &[count, x])?;
    gives(b.call("Div", &[sum, count]))
}
