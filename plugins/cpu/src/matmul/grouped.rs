//! `GroupedMatMul`: one product for each group, of the rows that chose it.

use plugbay_api::Result;

use super::matrix::Batch;
use super::microkernel::Tiled;
use super::tiling::{self, Right};
use crate::gather::out_of_range;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("GroupedMatMul", FLOATS), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => multiply::<T>(machine, call))
    })
}

fn multiply<T: Tiled + Number>(machine: &Machine, call: &Call) -> Result<()> {
    let ([count, k, n], [_, choices]) = (sizes(call, 1)?, sizes(call, 2)?);
    let (x, weights, groups) = (input::<T>(call, 0)?, input::<T>(call, 1)?, input::<i64>(call, 2)?);
    if let Some(&group) = groups.iter().find(|group| !(0..count as i64).contains(group)) {
        return Err(out_of_range(group, count as i64));
    }
    ensure_room(groups.len(), 2 * size_of::<usize>())?;
    let mut order: Vec<_> = (0..groups.len()).collect();
    order.sort_by_key(|&at| groups[at]);
    let (y, mut rows, mut product) = (output::<T>(call)?, Vec::new(), Vec::new());
    for members in order.chunk_by(|&a, &b| groups[a] == groups[b]) {
        ensure_room(members.len(), (k + n).saturating_mul(2 * size_of::<T>()))?;
        rows.clear();
        members.iter().for_each(|at| rows.extend_from_slice(&x[at / choices * k..][..k]));
        product.resize(members.len() * n, T::ZERO);
        let [left, right] = [[members.len(), k], [k, n]]
            .map(|[rows, columns]| ([rows as i64, columns as i64], [columns as i64, 1]));
        let a = Batch::new((&rows, 0), &left.0, &left.1)?;
        let b = Batch::new((weights, groups[members[0]] as usize * k * n), &right.0, &right.1)?;
        tiling::multiply(machine, a, Right::Plain(b), n, None, &mut product);
        for (at, row) in members.iter().zip(product.chunks(n)) {
            y[at * n..][..n].copy_from_slice(row);
        }
    }
    Ok(())
}
