//! Attention as two products and a softmax, with heads before tokens.

use super::super::heads::{per_head, scale};
use super::form::{BIAS, GUARDS, LENGTHS, MASK, PAST, SINKS, SWAP};
use super::*;

pub(super) fn decompose(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let mut inputs = inputs.to_vec();
    for x in inputs[..3].iter_mut().flatten() {
        *x = b.permuted(*x, SWAP)?;
    }
    let scale = Some(op.float("scale")).filter(|&scale| scale != 0.0);
    let (y, _) = attend(b, op, &inputs, Extras { scale, ..Extras::default() })?;
    gives(b.permuted(y, SWAP))
}

/// What ONNX's op may ask for, besides what the form has.
#[derive(Default)]
pub(super) struct Extras {
    /// It may have any sign.
    pub scale: Option<f64>,
    /// The dtype of the softmax.
    pub precision: Option<DType>,
    /// A second result: the products, capped, with their bias, or as weights.
    pub stage: Option<usize>,
}

/// The form's `op` on its inputs, except that Q, K, V and the result have heads before tokens.
pub(super) fn attend(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    extras: Extras,
) -> Result<(Value, Option<Value>)> {
    let [q, mut k, mut v] = required(inputs);
    let (dtype, guard) = (b.dtype(q)?, op.choice("guard", GUARDS)?);
    if let Some(lengths) = optional(inputs, LENGTHS) {
        // The unused end of a cache may hold anything.
        let exists = formula!(b, Less({ b.positions(k, 2)? }, { b.with_axes(lengths, 1, 3)? }))?;
        (k, v) = (formula!(b, Where(exists, k, 0.0))?, formula!(b, Where(exists, v, 0.0))?);
    }
    let groups = Groups::new(b, op, q, k)?;
    let products = groups.scores(b, q, k, extras.scale)?;
    let capped = match op.float("softcap") {
        0.0 => products,
        cap => formula!(b, Mul(Tanh(Div(products, cap)), cap))?,
    };
    let masked = match optional(inputs, MASK) {
        Some(mask) => formula!(b, Where({ groups.split(b, mask)? }, capped, 0.0))?,
        None => capped,
    };
    let offsets = offsets(b, op, inputs)?.map(|it| groups.split(b, it)).transpose()?;

    // Causality alone always leaves a query the first key.
    let hides = [BIAS, MASK, LENGTHS].into_iter().any(|index| optional(inputs, index).is_some())
        || op.int("left_window_size") >= 0
        || optional(inputs, PAST).is_none();
    let is_empty = match offsets.filter(|_| hides && guard == "empty") {
        Some(offsets) => {
            Some(formula!(b, Equal(ReduceMax(offsets, { b.ints([-1]) }), { f64::NEG_INFINITY }))?)
        }
        None => None,
    };
    let guarded = |b: &mut Builder<'_>, x| {
        is_empty.map_or(Ok(x), |is_empty| formula!(b, Where(is_empty, 0.0, x)))
    };
    // An empty row is left unmasked, or its weights, and every gradient behind them, would be NaN.
    let scores = offsets.map_or(Ok(masked), |it| formula!(b, Add(masked, { guarded(b, it)? })))?;
    let scores = b.cast(scores, extras.precision.unwrap_or(dtype))?;
    let mut weights = match optional(inputs, SINKS) {
        Some(sinks) => softmax_with_sinks(b, groups, scores, sinks)?,
        None => formula!(b, Softmax(scores))?,
    };
    if guard == "nan" {
        weights = formula!(b, Where(Equal(weights, weights), weights, 0.0))?;
    }
    let weights = b.cast(weights, dtype)?;
    let y = groups.weigh(b, weights, v)?;
    let y = guarded(b, y)?;
    let stage = match extras.stage {
        None => None,
        Some(0) => Some(products),
        Some(1) => Some(capped),
        Some(2) => Some(offsets.map_or(Ok(masked), |it| formula!(b, Add(masked, it)))?),
        Some(_) => Some(guarded(b, weights)?),
    };
    Ok((groups.merge(b, y)?, stage.map(|stage| groups.merge(b, stage)).transpose()?))
}

fn softmax_with_sinks(
    b: &mut Builder<'_>,
    groups: Groups<'_>,
    scores: Value,
    sinks: Value,
) -> Result<Value> {
    let sinks = b.with_axes(sinks, 1, 2)?;
    let (sinks, last) = (groups.split(b, sinks)?, b.rank_of(scores)? - 1);
    let rows = b.call_with("Shape", &[scores], &[("end", (-1).into())])?;
    let column = [rows, b.ints([1])];
    let sinks = formula!(b, Expand(sinks, { b.along("Concat", &column, 0)? }))?;
    let weights = formula!(b, Softmax({ b.along("Concat", &[scores, sinks], last)? }))?;
    let [start, end] = [0, -1].map(|number| b.ints([number]));
    formula!(b, Slice(weights, start, end, end))
}

/// What is added to the scores: the bias, the mask's value, and −∞ where a query may not see a key.
fn offsets(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Value>> {
    let [q, k] = required(inputs);
    let checked = |lengths| {
        let inputs = [b.with_axes(lengths, 1, 1)?, formula!(b, Add({ b.extent(k, 2)? }, 1.0))?];
        let lengths = b.call_with("plugbay.Ravel", &inputs, &[("negative", 0.into())])?;
        b.with_axes(lengths, 1, 3)
    };
    let lengths = optional(inputs, LENGTHS).map(checked).transpose()?;
    let (left, right) = (op.int("left_window_size"), op.int("right_window_size"));
    let mut hidden = Vec::new();
    if left >= 0 || right >= 0 || lengths.is_some() {
        let (queries, keys) = (b.extent(q, 2)?, b.extent(k, 2)?);
        let key = b.counting(keys, 0)?;
        if left >= 0 || right >= 0 {
            let past = match optional(inputs, PAST) {
                Some(past) => past,
                None => formula!(b, Sub({ lengths.unwrap_or(keys) }, queries))?,
            };
            let ahead = formula!(b, Sub(key, Add({ b.counting(queries, 1)? }, past)))?;
            if left >= 0 {
                hidden.push(formula!(b, Less(ahead, { b.ints([-left]) }))?);
            }
            if right >= 0 {
                hidden.push(formula!(b, Less({ b.ints([right]) }, ahead))?);
            }
        }
        if let Some(lengths) = lengths {
            hidden.push(formula!(b, Less(lengths, Add(key, 1.0)))?);
        }
    }
    let (zero, never) = (b.number(q, 0.0)?, b.number(q, f64::NEG_INFINITY)?);
    let mut terms = Vec::from_iter(optional(inputs, BIAS));
    if let Some(mask) = optional(inputs, MASK) {
        // A finite value must stay so, or a wholly masked row would become an empty one.
        let largest = match b.dtype(q)? {
            DType::F16 => half::f16::MAX.to_f64(),
            DType::BF16 => half::bf16::MAX.to_f64(),
            _ => f64::INFINITY,
        };
        let value = op.float("mask_value");
        let value = if value.is_finite() { value.clamp(-largest, largest) } else { value };
        terms.push(formula!(b, Where(mask, zero, value))?);
    }
    let mut window = None;
    for hidden in hidden {
        window = Some(formula!(b, Where(hidden, never, { window.unwrap_or(zero) }))?);
    }
    let mut terms = terms.into_iter().chain(window);
    let Some(first) = terms.next() else { return Ok(None) };
    let sum = terms.try_fold(first, |sum, term| formula!(b, Add(sum, term)))?;
    // Past a length even the bias may hold anything.
    match lengths.filter(|_| optional(inputs, BIAS).is_some()) {
        Some(lengths) => {
            let keys = b.extent(k, 2)?;
            formula!(b, Where(Less({ b.counting(keys, 0)? }, lengths), sum, never)).map(Some)
        }
        None => Ok(Some(sum)),
    }
}

/// How query heads share the keys' heads.
#[derive(Clone, Copy)]
pub(super) struct Groups<'a> {
    op: &'a Op,
    /// `None` if each query head is known to have its own.
    keys: Option<Value>,
}

impl<'a> Groups<'a> {
    pub(super) fn new(b: &Builder<'_>, op: &'a Op, q: Value, k: Value) -> Result<Self> {
        let (queries, keys) = (b.ty(q)?.shape[1], b.ty(k)?.shape[1]);
        Ok(Self { op, keys: (queries != keys || keys == UNKNOWN).then_some(k) })
    }

    /// Splits the heads into groups, so that keys and values broadcast and are never repeated.
    pub(super) fn split(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        let Some(keys) = self.keys else { return Ok(x) };
        let x = b.with_axes(x, 0, 4 - b.rank_of(x)?)?;
        b.private_op(self.op, "groups", &[Some(x), Some(keys)]).reshape(|site| {
            let (x, keys) = (site.input(0).shape, site.input(1).shape[1]);
            let groups = if matches!(x[1], 1 | UNKNOWN) { x[1] } else { keys };
            site.reshaped(&[x[0], groups, per_head(x[1], groups)?, x[2], x[3]])
        })
    }

    pub(super) fn merge(self, b: &mut Builder<'_>, x: Value) -> Result<Value> {
        if self.keys.is_some() { b.merge(x, &[1, 2, 1, 1]) } else { Ok(x) }
    }

    /// The scaled products of queries and keys, with their heads split. The scale is 1/√width
    /// unless it is `given`.
    pub(super) fn scores(
        self,
        b: &mut Builder<'_>,
        q: Value,
        k: Value,
        given: Option<f64>,
    ) -> Result<Value> {
        let dtype = b.dtype(q)?;
        let (q, k) = (self.split(b, q)?, self.split(b, k)?);
        let rank = b.rank_of(k)?;
        let (k, like) = (b.permuted(k, (0..rank - 2).chain([rank - 1, rank - 2]))?, q);
        let scaled = |b: &mut Builder<'_>, x| {
            let x = b.single(x)?;
            let y = formula!(b, Mul(x, { scale(b, given, like, b.dtype(x)?)? }))?;
            b.cast(y, dtype)
        };
        // In this order, 16 bits overflow only where the scores themselves do.
        if dtype.size() < 4 && given.is_some_and(|scale| scale.abs() > 1.0) {
            formula!(b, MatMul(q, k)).and_then(|products| scaled(b, products))
        } else {
            formula!(b, MatMul({ scaled(b, q)? }, k))
        }
    }

    /// The sums of values under split weights, with their heads still split.
    pub(super) fn weigh(self, b: &mut Builder<'_>, weights: Value, v: Value) -> Result<Value> {
        let v = b.cast(v, b.dtype(weights)?)?;
        formula!(b, MatMul(weights, { self.split(b, v)? }))
    }
}
