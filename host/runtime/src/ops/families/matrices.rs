//! Ops on stacks of matrices: determinants, and products with a matrix that each row chooses.

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let arrange = Arrange::With(|site, output| {
        let (count, n) = (shape::product(output), site.input(0).shape[output.len()]);
        arrangement([Feed::reshape(&[count, n, n])], &[count])
    });
    let grouped = "X [M, K], W [G, K, N]; groups [M, S], fixed as int64 → Y [M, S, N], where Y[m, s] is X[m] · \
                   W[groups[m, s]]. A group that is not from 0 to G − 1 is an error or a fault. K may be 0.";
    let inputs = [data("input"), data("weights"), fixed("group_indices"), data("bias").optional()];
    vec![
        Definition::new(
            "Det",
            11,
            [data("X")],
            infer_determinant,
            Action::Kernel(arrange, "X [count, n, n] → Y [count]. n may be 0."),
        ),
        Definition::new(
            "GroupedMatMul",
            29,
            inputs,
            infer_grouped,
            Action::Kernel(Arrange::AsIs, grouped),
        )
        .since(29)
        .numerics(|_| Numerics::Multiplies)
        .attribute("transB", 0)
        .lower(plain_groups),
    ]
}

fn infer_determinant(site: &Site<'_>) -> Result<Types> {
    match site.input(0).shape {
        &[ref batch @ .., rows, columns] if shape::unify(rows, columns).is_some() => {
            Type::one(site.dtype(Takes::Floats)?, batch)
        }
        other => {
            Err(Error::invalid(format!("takes square matrices, but was given {}", Shown(other))))
        }
    }
}

fn infer_grouped(site: &Site<'_>) -> Result<Types> {
    site.expect_shape(0, &[UNKNOWN; 2])?;
    let [x, weights, groups] = [0, 1, 2].map(|index| site.input(index).shape);
    site.expect_shape(1, &[UNKNOWN, x[1], UNKNOWN]).and(site.expect_shape(2, &[x[0], UNKNOWN]))?;
    Type::one(site.dtype(Takes::Floats)?, &[x[0], groups[1], weights[2]][..])
}

/// Leaves kernels no transposition, no bias, and only `int64` groups.
fn plain_groups(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, mut weights, given], bias) = (required(inputs), optional(inputs, 3));
    let groups = b.indices("group_indices", given)?;
    if op.int("transB") != 0 {
        b.inspect(op, inputs, |site| site.expect_shape(1, &[UNKNOWN; 3]))?;
        weights = b.permuted(weights, [0, 2, 1])?;
    } else if groups == given && bias.is_none() {
        return Ok(None);
    }
    let y = formula!(b, GroupedMatMul(x, weights, groups))?;
    let Some(bias) = bias else { return gives(Ok(y)) };
    let bias =
        b.private_op(op, "check", &[bias, weights, groups, bias].map(Some)).reshape(|site| {
            let weights = site.input(1).shape;
            site.expect_shape(3, &[weights[0], weights[2]]).and(site.unchanged())
        })?;
    gives(formula!(b, Add(y, Gather(bias, groups))))
}
