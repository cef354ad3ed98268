//! Keys and values whose heads are repeated for the queries that share them. Attention can read
//! them as they were, which saves a copy of the whole cache for each token.

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, made_by, unary};
use super::sizes::Size;
use super::subgraph::{Need, Subgraph};
use crate::Result;
use crate::ops::attention::{NAME, SWAP};
use crate::ops::{Builder, Value};

/// [batch, heads, 1, tokens, width], expanded along its third axis and reshaped to merge that with
/// the heads.
struct Repeat {
    /// What was given that third axis, if the Expand stretches no other.
    source: Option<Value>,
    expanded: Value,
    heads: Size,
    times: i64,
    /// What the Reshape was given, if that states each size outright.
    shape: Option<Value>,
}

impl Repeat {
    fn of(found: &Match<'_>, y: Value) -> Option<Self> {
        let inputs = |y, op| match found.maker(y).filter(|node| node.op.is(op))?.inputs[..] {
            [Some(x), Some(list)] => Some((x, list)),
            _ => None,
        };
        let (expanded, shape) = inputs(y, "Reshape")?;
        let (lifted, asked) = inputs(expanded, "Expand")?;
        let (source, axes) = inputs(lifted, "Unsqueeze")?;
        let own: [Size; 4] = found.sizes(source)?.try_into().ok()?;
        let [batch, heads, times, tokens, width] = found.elements(asked)?[..] else { return None };
        let stated: [Size; 4] = found.elements(shape)?.try_into().ok()?;
        let times = times.known().filter(|&times| times > 0)?;

        let asked = [batch, heads, tokens, width];
        let is_one = |size: Size| size.known() == Some(1);
        let sizes = [0, 1, 2, 3].map(|at| if is_one(asked[at]) { own[at] } else { asked[at] });
        let merged = [sizes[0], sizes[1].times(times)?, sizes[2], sizes[3]];
        // A size that is asked for may turn out to be 1, and the Expand's to be larger. The Reshape
        // then fails, unless it has a −1 to take up the difference.
        let is_unstretched = sizes == own;
        let agrees = |(stated, merged): (&Size, &Size)| {
            stated == merged || is_unstretched && stated.known() == Some(-1)
        };
        let fits =
            matches!(found.integers(axes)?[..], [2 | -3]) && stated.iter().zip(&merged).all(agrees);
        fits.then(|| Self {
            source: is_unstretched.then_some(source),
            expanded,
            heads: sizes[1],
            times,
            shape: (stated == merged && found.is_from_shapes(shape)).then_some(shape),
        })
    }

    /// Each head once, as [batch, tokens, heads, width].
    fn undone(&self, b: &mut Builder<'_>) -> Result<Value> {
        let source = match self.source {
            Some(source) => source,
            None => {
                let [start, end, axis] = [0, 1, 2].map(|number| b.ints([number]));
                let first = b.call("Slice", &[self.expanded, start, end, axis])?;
                b.call("Squeeze", &[first, axis])?
            }
        };
        b.permuted(source, SWAP)
    }
}

pub(super) fn rewrite(found: &Match<'_>) -> Option<Replacement> {
    let mut node = found.last().clone();
    let repeat = |index: usize| {
        let (x, _) = found.transposed(node.inputs[index]?).filter(|it| it.1 == SWAP)?;
        Repeat::of(found, x)
    };
    let (q, k, v) = (node.inputs[0]?, repeat(1)?, repeat(2)?);
    let (heads, shape) = (k.heads.known().map(|heads| heads.saturating_mul(k.times)), k.shape);
    let is_alike = k.times == v.times && k.heads.known() == v.heads.known();
    // A single head of Q must go on meeting every copy.
    let may_be_single = found.shape(q)?[2] < 2;
    if !is_alike || may_be_single && heads.is_none() && shape.is_none() {
        return None;
    }
    let write = move |b: &mut Builder<'_>| {
        if may_be_single {
            let [one, two] = [1, 2].map(|number| b.ints([number]));
            let heads = match (heads, shape) {
                (None, Some(shape)) => b.call("Slice", &[shape, one, two])?,
                _ => b.ints(Vec::from_iter(heads)),
            };
            let sizes = b.along("Concat", &[heads, one], 0)?;
            node.inputs[0] = Some(b.call("Expand", &[q, sizes])?);
        }
        (node.inputs[1], node.inputs[2]) = (Some(k.undone(b)?), Some(v.undone(b)?));
        Ok(b.apply(node.op, &node.inputs)?[0])
    };
    Some(Subgraph::new(Need::Kernel(NAME), write).into())
}

/// Masks are cut to the length of the repeated keys, which must not keep that copy alive.
pub(super) fn shape_pattern() -> Pattern {
    unary("Shape", any("x"))
}

pub(super) fn shape(found: &Match<'_>) -> Option<Replacement> {
    let shape = Repeat::of(found, found.get("x")?)?.shape?;
    let bounds = ["start", "end"].map(|name| found.last().op.int(name));
    let write = move |b: &mut Builder<'_>| {
        let [start, end] = bounds.map(|bound| b.ints([bound]));
        b.call("Slice", &[shape, start, end])
    };
    Some(Subgraph::new(Need::Nothing, write).into())
}

/// Nor must the step that checks the shapes of ONNX's op. It gets a broadcast number in their place.
pub(super) fn check_pattern() -> Pattern {
    made_by("Attention/check")
}

pub(super) fn check(found: &Match<'_>) -> Option<Replacement> {
    let mut node = found.last().clone();
    let [k, v] = [1, 2].map(|index| {
        let x = node.inputs[index]?;
        Some((x, Repeat::of(found, x)?.shape?))
    });
    let repeats = [k?, v?];
    let write = move |b: &mut Builder<'_>| {
        for (input, (x, shape)) in node.inputs[1..].iter_mut().zip(repeats) {
            let zero = b.number(x, 0.0)?;
            *input = Some(b.call("Expand", &[zero, shape])?);
        }
        Ok(b.apply(node.op, &node.inputs)?[0])
    };
    Some(Subgraph::new(Need::Nothing, write).into())
}
