//! Matrix products.

use super::*;
use crate::ops::{builtin, is_half};

const ACTIVATIONS: &[&str] = &["none", "relu", "gelu", "gelu_tanh"];

pub(super) fn ops() -> Vec<Definition> {
    let plain = "A [batch.., M, K], B [batch.., K, N] → Y [batch.., M, N], of one rank, at least 2. The batch is \
                 broadcast. If the node's B has no batch, the host folds A's into M. K may be 0.";
    let fused = "A [M, K], B [K, N], optional bias [N], optional residual [M, N] → activation(A·B + bias + residual). \
                 The activation is `none`, `relu`, `gelu` or `gelu_tanh`.";
    let fused_inputs = [data("A"), data("B"), data("bias").optional(), data("residual").optional()];
    vec![
        Definition::new(
            "MatMul",
            1,
            [data("A"), data("B")],
            infer,
            Action::Kernel(Arrange::With(arrange), plain),
        )
        .numerics(|_| Numerics::Multiplies),
        with_activation(
            Definition::new(
                "plugbay.FusedMatMul",
                1,
                fused_inputs,
                infer_fused,
                Action::Kernel(Arrange::With(arrange_fused), fused),
            )
            .numerics(|_| Numerics::Multiplies),
        )
        .decompose(unfuse),
        (Definition::composite("Gemm", [data("A"), data("B"), data("C").optional()], gemm)
            .widened(|_, inputs| (inputs.first()?.as_ref()?.shape.len() != 2).then_some(29))
            .traced(Traced::LoweredIfLate))
        .attribute("alpha", 1.0)
        .attribute("beta", 1.0)
        .attribute("transA", 0)
        .attribute("transB", 0),
    ]
}

/// The sizes of a product. A vector has no M, or no N.
pub(super) struct Product {
    batch: Dims,
    pub m: Option<i64>,
    k: i64,
    pub n: Option<i64>,
}

impl Product {
    pub fn of(site: &Site<'_>) -> Result<Self> {
        let (a, b) = (site.input(0).shape, site.input(1).shape);
        let mismatch = || Error::invalid(format!("cannot multiply {} by {}", Shown(a), Shown(b)));
        let (a_batch, m, a_k) = match *a {
            [] => return Err(mismatch()),
            [k] => (&[][..], None, k),
            [ref batch @ .., m, k] => (batch, Some(m), k),
        };
        let (b_batch, b_k, n) = match *b {
            [] => return Err(mismatch()),
            [k] => (&[][..], k, None),
            [ref batch @ .., k, n] => (batch, k, Some(n)),
        };
        let batch = shape::broadcast(a_batch, b_batch).map_err(|_| mismatch())?;
        Ok(Self { batch, m, k: shape::unify(a_k, b_k).ok_or_else(mismatch)?, n })
    }

    pub fn with(&self, last: impl IntoIterator<Item = i64>) -> Dims {
        self.batch.iter().copied().chain(last).collect()
    }

    pub fn shape(&self) -> Dims {
        self.with(self.m.into_iter().chain(self.n))
    }
}

fn infer(site: &Site<'_>) -> Result<Types> {
    Type::one(site.dtype(Takes::Numbers)?, Product::of(site)?.shape())
}

pub(super) fn arrange(site: &Site<'_>, _: &[i64]) -> Result<Arrangement> {
    let product = Product::of(site)?;
    let (m, k, n) = (product.m.unwrap_or(1), product.k, product.n.unwrap_or(1));
    if site.input(1).shape.len() <= 2 {
        let rows = shape::product(&product.with([m]));
        return arrangement([Feed::reshape(&[rows, k]), Feed::reshape(&[k, n])], &[rows, n]);
    }
    let feeds =
        [[m, k], [k, n]].map(|matrix| Feed::broadcast(product.with(matrix), &product.with(matrix)));
    arrangement(feeds, &product.with([m, n]))
}

fn infer_fused(site: &Site<'_>) -> Result<Types> {
    let shape = fused_shape(site)?;
    Type::one(site.dtype(Takes::Floats)?, shape)
}

/// The residual may broadcast against the product in every dimension but the last. That makes
/// fusing an Add right whatever the sizes turn out to be.
pub(super) fn fused_shape(site: &Site<'_>) -> Result<Dims> {
    let product = Product::of(site)?;
    let shape = site.optional(3).map_or(Ok(product.shape()), |residual| {
        shape::broadcast(&product.shape(), residual.shape)
    })?;
    let is_n = |size: Option<&i64>| {
        size.zip(product.n).is_some_and(|(&size, n)| shape::unify(size, n).is_some())
    };
    let bias_fits =
        site.optional(2).is_none_or(|bias| bias.shape.len() == 1 && is_n(bias.shape.last()));
    if site.input(1).shape.len() != 2 || !bias_fits || !is_n(shape.last()) {
        return Err(Error::invalid(
            "B must be [K, N], the bias [N], and the residual must broadcast against the product",
        ));
    }
    Ok(shape)
}

pub(super) fn arrange_fused(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let Product { k, n, .. } = Product::of(site)?;
    let (leading, n) = (&output[..output.len() - 1], n.unwrap_or(1));
    let rows = shape::product(leading);
    let a = Feed::broadcast(leading.iter().copied().chain([k]).collect(), &[rows, k]);
    arrangement(
        [
            a,
            Feed::reshape(&[k, n]),
            Feed::reshape(&[n]),
            Feed::broadcast(output.into(), &[rows, n]),
        ],
        &[rows, n],
    )
}

fn unfuse(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let product = b.call("MatMul", &required::<2>(inputs))?;
    let sum =
        inputs[2..].iter().flatten().try_fold(product, |sum, &term| b.call("Add", &[sum, term]))?;
    gives(activate(b, op, sum))
}

/// Adds the attribute that names a fused op's activation.
pub(super) fn with_activation(definition: Definition) -> Definition {
    (definition.attribute("activation", "none").shown())
        .complete(|op| op.choice("activation", ACTIVATIONS).map(drop))
}

/// Applies a fused op's activation.
pub(super) fn activate(b: &mut Builder<'_>, op: &Op, x: Value) -> Result<Value> {
    match op.choice("activation", ACTIVATIONS)? {
        "relu" => b.call("Relu", &[x]),
        "gelu" => b.call("Gelu", &[x]),
        "gelu_tanh" => b.call_with("Gelu", &[x], &[("approximate", "tanh".into())]),
        _ => Ok(x),
    }
}

fn gemm(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mut matrices: [Value; 2] = required(inputs);
    let (left, right) = (b.ty(matrices[0])?, b.ty(matrices[1])?);
    let ranks = [left.shape.len(), right.shape.len()];
    if ranks[0] == 0 || ranks[1] != 2 {
        return Err(Error::invalid(format!(
            "cannot multiply {left} by {right}: B must be a matrix"
        )));
    }
    for ((matrix, flag), rank) in matrices.iter_mut().zip(["transA", "transB"]).zip(ranks) {
        if op.int(flag) != 0 && rank > 1 {
            let mut perm: Vec<_> = (0..rank as i64).collect();
            perm.swap(rank - 2, rank - 1);
            *matrix = b.call_with("Transpose", &[*matrix], &[("perm", perm.into())])?;
        }
    }
    let mut c = optional(inputs, 2).filter(|_| op.float("beta") != 0.0);
    let dtype = b.dtype(matrices[0])?;
    if is_half(dtype) {
        b.takes(op, inputs, Takes::Floats)?;
        if let Some(y) = gemm_in_16_bits(b, op, matrices, c)? {
            return gives(Ok(y));
        }
        matrices = [b.single(matrices[0])?, b.single(matrices[1])?];
        c = c.map(|c| b.single(c)).transpose()?;
    }
    let scaled = |b: &mut Builder<'_>, value, name| match op.float(name) {
        1.0 => Ok(value),
        factor if factor.fract() != 0.0 && !b.dtype(value)?.is_float() => {
            Err(Error::unimplemented(format!(
                "the attribute {name} must be whole for integer matrices"
            )))
        }
        factor => b.with_number("Mul", value, factor),
    };
    let product = b.call("MatMul", &matrices)?;
    let mut y = scaled(b, product, "alpha")?;
    if let Some(c) = c {
        y = formula!(b, Add(y, { scaled(b, c, "beta")? }))?;
    }
    gives(b.cast(y, dtype))
}

/// A Gemm as one 16-bit product, which rounds once, if its constants can take in its factors.
fn gemm_in_16_bits(
    b: &mut Builder<'_>,
    op: &Op,
    [left, right]: [Value; 2],
    c: Option<Value>,
) -> Result<Option<Value>> {
    let Some(right) = scaled_exactly(b, right, op.float("alpha"))? else { return Ok(None) };
    let Some(c) = c else { return b.call("MatMul", &[left, right]).map(Some) };
    let Some(c) = scaled_exactly(b, c, op.float("beta"))? else { return Ok(None) };
    let n = b.ty(right)?.shape[1];
    let is_bias = n != UNKNOWN && b.ty(c)?.shape[..] == [n];
    let inputs = [Some(left), Some(right), is_bias.then_some(c), (!is_bias).then_some(c)];
    Ok(Some(b.apply(Op::new::<&str>(builtin("plugbay.FusedMatMul"), &[], 1)?, &inputs)?[0]))
}

/// `x` times a factor, if that is known to round nothing.
fn scaled_exactly(b: &mut Builder<'_>, x: Value, factor: f64) -> Result<Option<Value>> {
    if factor == 1.0 {
        return Ok(Some(x));
    }
    let Some(given) = b.program.facts(x).constant.clone() else { return Ok(None) };
    let y = formula!(b, CastLike(Mul({ b.single(x)? }, factor), x))?;
    let is_exact = |y: &Array| given.numbers().zip(y.numbers()).all(|(x, y)| x * factor == y);
    Ok(b.program.facts(y).constant.as_ref().is_some_and(is_exact).then_some(y))
}
