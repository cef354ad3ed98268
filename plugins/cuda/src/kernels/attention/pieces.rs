//! Attention as two products on cuBLASLt and a softmax, a piece of the scores at a time.

use plugbay_api::{DType, Result};

use super::Operands;
use crate::kernels::job::{Job, div_ceil};
use crate::kernels::matmul::product;
use crate::kernels::view::{View, dense_strides};
use crate::modules::catalog::File;
use crate::modules::parameters::{Attention, BLOCK, Weigh};

/// The scores in a piece, unless one query of each head in a group has more.
const MOST_SCORES: i64 = 32 << 20;

pub fn attend(job: &Job, operands: &Operands, attention: &Attention) -> Result<()> {
    let ([batch, queries, ..], group) = (operands.y.sizes::<4>()?, attention.group);
    // A piece is some whole sequences, some whole groups of heads of one, or some queries of one group.
    let mut room = MOST_SCORES / (attention.keys.max(1) * group);
    let [queries, kv_heads, batch] = [queries, attention.heads / group, batch].map(|size| {
        let step = room.clamp(1, size);
        room /= size;
        (0..size).step_by(step as usize).map(move |first| (first, step.min(size - first)))
    });
    for sequences in batch {
        for groups in kv_heads.clone() {
            for tokens in queries.clone() {
                job.reusing_scratch(|| {
                    piece(job, operands, attention, [sequences, groups, tokens])
                })?;
            }
        }
    }
    Ok(())
}

/// Each range is a start and a count: of sequences, of heads of K, and of queries.
fn piece(
    job: &Job,
    operands: &Operands,
    attention: &Attention,
    ranges: [(i64, i64); 3],
) -> Result<()> {
    let [(first_batch, batch), (first_group, groups), (first_query, queries)] = ranges;
    let (&Attention { keys, group, .. }, Operands { q, k, v, y, .. }) = (attention, operands);
    let (dtype, rows, module) = (y.dtype, group * queries, File::Weigh.of(y.dtype));
    // Q or Y as [batch, groups, group, queries, width], whose third and fourth axes are a product's rows.
    let by_groups = |view: &View| {
        let [between, down, head, across] = [0, 1, 2, 3].map(|axis| view.step(axis));
        let address =
            view.after(first_batch * between + first_group * group * head + first_query * down);
        (
            address,
            [batch, groups, group, queries, view.shape[3]],
            [between, group * head, head, down, across],
        )
    };
    let start = |view: &View| view.after(first_batch * view.step(0) + first_group * view.step(2));
    let shape = |rows, columns| [batch, groups, rows, columns];

    let (score_shape, width, v_width) = (shape(rows, keys), q.shape[3], v.shape[3]);
    let score_strides = dense_strides(&score_shape);
    let scores = View { address: 0, dtype, shape: &score_shape, strides: &score_strides };
    let products = job.scratch_like(View { dtype: DType::F32, ..scores })?;
    let weights = if dtype == DType::F32 { products } else { job.scratch_like(scores)? };
    let lanes = (div_ceil(keys, 8).min(BLOCK.into()) as u32).next_power_of_two();
    let weigh = Weigh {
        attention: *attention,
        products: products.address,
        weights: weights.address,
        rows: batch * groups * rows,
        heads: groups * group,
        queries,
        first_batch,
        first_head: first_group * group,
        first_query,
        lanes,
    };
    if keys > 0 {
        let (address, sizes, strides) = by_groups(q);
        let mut left = View { address, dtype, shape: &sizes, strides: &strides };
        let dense = dense_strides(&sizes);
        if group > 1 && queries > 1 {
            left = left.arranged(job, &dense, 1)?;
        }
        let down = left.strides[if queries > 1 { 3 } else { 2 }];
        let strides = [left.strides[0], left.strides[1], down, left.strides[4]];
        let left = View { shape: &shape(rows, width), strides: &strides, ..left };
        let strides = [0, 2, 3, 1].map(|axis| k.step(axis));
        let right =
            View { address: start(k), dtype, shape: &shape(width, keys), strides: &strides };
        product(job, [left, right, products], 0, 0)?;
    }
    // With no keys this still checks the lengths.
    job.launch((module, "weigh"), weigh.rows * i64::from(lanes), BLOCK, &weigh)?;

    let (strides, sizes) = ([0, 2, 1, 3].map(|axis| v.step(axis)), shape(keys, v_width));
    let (mut values, dense) = (
        View { address: start(v), dtype, shape: &sizes, strides: &strides },
        dense_strides(&sizes),
    );
    if attention.lengths != 0 && keys > 0 {
        values = values.gathered(job, &dense)?;
        let (rows, weights) = (batch * groups * keys, values.address);
        let unused = Weigh { weights, rows, heads: groups, queries: v_width, ..weigh };
        job.launch_loop((module, "clear_unused"), values.count(), &unused)?;
    }
    let (address, sizes, strides) = by_groups(y);
    let (target, dense) =
        (View { address, dtype, shape: &sizes, strides: &strides }, dense_strides(&sizes));
    target.written_as(job, &dense, |sums| {
        let sizes = shape(rows, v_width);
        product(
            job,
            [weights, values, View { shape: &sizes, strides: &dense_strides(&sizes), ..sums }],
            0,
            0,
        )
    })
}
