//! Integer matrix products, which wrap.

use super::matrix::Batch;
use crate::machine::Machine;
use crate::number::Number;

pub fn multiply<T: Number>(machine: &Machine, a: Batch<T>, b: Batch<T>, y: &mut [T]) {
    let (m, k, n) = (a.first.rows, a.first.columns, b.first.columns);
    machine.for_rows(y, n, y.len().saturating_mul(k), &|first, y| {
        y.fill(T::ZERO);
        for (row, y) in (first..).zip(y.chunks_mut(n)) {
            let (a, b) = (a.matrix(row / m), b.matrix(row / m));
            for depth in 0..k {
                let factor = a.at(row % m, depth);
                let add = |y: &mut T, value: T| *y = y.add(factor.mul(value));
                match b.row(depth) {
                    Some(values) => y.iter_mut().zip(values).for_each(|(y, &value)| add(y, value)),
                    None => y.iter_mut().enumerate().for_each(|(at, y)| add(y, b.at(depth, at))),
                }
            }
        }
    });
}
