//! `ArgMax` and `ArgMin`, from [outer, n, inner] to [outer, inner]. NaN is the extreme.

use std::hint::select_unpredictable;

use plugbay_api::{Error, Result};

use crate::fold::fold;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{NUMBERS, Number};
use crate::reduce::level_for;

/// How many elements of a row are compared before the best so far is looked at.
const BLOCK: usize = 256;
/// Rows up to this length would leave most of a vector idle, so [`ABREAST`] are taken at once.
const SHORT: usize = 40;
const ABREAST: usize = 32;
/// How many neighbouring outputs are found together when `inner` is not 1.
const COLUMNS: usize = 1024;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("ArgMax", NUMBERS), run::<true>)?;
    kernels.add(Spec::new("ArgMin", NUMBERS), run::<false>)
}

fn run<const MAX: bool>(machine: &Machine, call: &Call) -> Result<()> {
    let [_, n, inner] = sizes(call, 0)?;
    if n == 0 {
        return Err(Error::invalid("an empty axis has no greatest or least element"));
    }
    let last = call.attribute("select_last_index").int()? != 0;
    with_type!(call.input(0)?.dtype(), numbers, T => {
        locate::<T, MAX>(machine, input(call, 0)?, n, inner, last, output(call)?);
        Ok(())
    })
}

fn locate<T: Number, const MAX: bool>(
    machine: &Machine,
    x: &[T],
    n: usize,
    inner: usize,
    last: bool,
    y: &mut [i64],
) {
    machine.for_rows(y, 1, x.len(), &|mut first, mut y| {
        if inner == 1 && n <= SHORT {
            return T::vectorised(
                machine.simd,
                #[inline(always)]
                move |_| in_short_rows::<T, MAX>(&x[first * n..], n, last, y),
            );
        }
        if inner == 1 {
            return T::vectorised(
                level_for::<T>(machine.simd, BLOCK),
                #[inline(always)]
                move |_| {
                    for (y, row) in y.iter_mut().zip(x[first * n..].chunks(n)) {
                        *y = in_row::<T, MAX>(row, last) as i64;
                    }
                },
            );
        }
        let mut extremes = vec![T::ZERO; COLUMNS.min(inner)];
        while !y.is_empty() {
            let (outer, column) = (first / inner, first % inner);
            let width = COLUMNS.min(inner - column).min(y.len());
            let (rows, extremes) = (&x[outer * n * inner + column..], &mut extremes[..width]);
            let indices = &mut y[..width];
            T::vectorised(
                machine.simd,
                #[inline(always)]
                move |_| in_columns::<T, MAX>(rows, [n, inner], last, extremes, indices),
            );
            (first, y) = (first + width, &mut y[width..]);
        }
    });
}

#[inline(always)]
fn beats<T: Number, const MAX: bool>(value: T, extreme: T) -> bool {
    let no_better = if MAX { value <= extreme } else { value >= extreme };
    !no_better & !extreme.is_nan()
}

/// `0..count`, from the end that wins ties.
#[inline(always)]
fn in_order(count: usize, last: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if last { count - 1 - index } else { index })
}

/// Finds the block that has the extreme, which vectorises, and then searches that alone.
#[inline(always)]
fn in_row<T: Number, const MAX: bool>(row: &[T], last: bool) -> usize {
    let block = |index: usize| &row[index * BLOCK..row.len().min((index + 1) * BLOCK)];
    let worst = if MAX { T::LOWEST } else { T::HIGHEST };
    let (mut best, mut extreme) = (if last { (row.len() - 1) / BLOCK } else { 0 }, worst);
    for index in in_order(row.len().div_ceil(BLOCK), last) {
        let better = |a: T, b| if MAX { a.maximum(b) } else { a.minimum(b) };
        let value = fold(block(index), worst, |x| x, better);
        if beats::<T, MAX>(value, extreme) {
            (best, extreme) = (index, value);
        }
    }
    let (mut values, is_extreme) = (block(best).iter(), |&x: &T| (x == extreme) | x.is_nan());
    let within = if last { values.rposition(is_extreme) } else { values.position(is_extreme) };
    best * BLOCK + within.unwrap_or(0)
}

/// Turns a few rows at a time into columns.
#[inline(always)]
fn in_short_rows<T: Number, const MAX: bool>(x: &[T], n: usize, last: bool, y: &mut [i64]) {
    let (mut columns, mut extremes) = ([[T::ZERO; ABREAST]; SHORT], [T::ZERO; ABREAST]);
    for (y, rows) in y.chunks_mut(ABREAST).zip(x.chunks(n * ABREAST)) {
        for (at, row) in (0..ABREAST).zip(rows.chunks_exact(n)) {
            columns.iter_mut().zip(row).for_each(|(column, &value)| column[at] = value);
        }
        let mut found = [0; ABREAST];
        in_columns::<T, MAX>(columns.as_flattened(), [n, ABREAST], last, &mut extremes, &mut found);
        y.copy_from_slice(&found[..y.len()]);
    }
}

/// Writes the index for each of the first columns of n rows, which lie `stride` apart.
#[inline(always)]
fn in_columns<T: Number, const MAX: bool>(
    rows: &[T],
    [n, stride]: [usize; 2],
    last: bool,
    extremes: &mut [T],
    y: &mut [i64],
) {
    extremes.fill(if MAX { T::LOWEST } else { T::HIGHEST });
    y.fill(if last { n as i64 - 1 } else { 0 });
    for index in in_order(n, last) {
        for ((y, extreme), &value) in y.iter_mut().zip(&mut *extremes).zip(&rows[index * stride..])
        {
            let wins = beats::<T, MAX>(value, *extreme);
            *y = select_unpredictable(wins, index as i64, *y);
            *extreme = select_unpredictable(wins, value, *extreme);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{machines, noise};

    #[test]
    fn ties_go_to_the_chosen_end() {
        for (outer, n, inner) in
            [(90, 41, 7), (300, 5, 1), (70, 40, 1), (70, 41, 1), (40, 1000, 1), (3, 9, 2500)]
        {
            let x: Vec<i8> =
                noise(outer * n * inner, 5).iter().map(|x| (x * 129.0) as i8).collect();
            for machine in machines() {
                let [mut first_least, mut last_greatest] = [(); 2].map(|()| vec![0; outer * inner]);
                locate::<_, false>(machine, &x, n, inner, false, &mut first_least);
                locate::<_, true>(machine, &x, n, inner, true, &mut last_greatest);
                for at in 0..outer * inner {
                    let value = |&k: &usize| x[(at / inner * n + k) * inner + at % inner];
                    assert_eq!(Some(first_least[at] as usize), (0..n).min_by_key(value));
                    assert_eq!(Some(last_greatest[at] as usize), (0..n).max_by_key(value));
                }
            }
        }
    }

    #[test]
    fn nan_is_the_extreme_and_infinities_tie() {
        for (machine, inner) in machines().flat_map(|machine| [(machine, 1), (machine, 2)]) {
            let found = |x: &[f32]| {
                let (mut first_greatest, mut last_greatest) = (vec![9; inner], vec![9; inner]);
                locate::<_, true>(machine, x, 900, inner, false, &mut first_greatest);
                locate::<_, true>(machine, x, 900, inner, true, &mut last_greatest);
                let mut last_least = vec![9; inner];
                locate::<_, false>(machine, x, 900, inner, true, &mut last_least);
                [first_greatest[0], last_greatest[0], last_least[0]]
            };
            assert_eq!(found(&vec![f32::NEG_INFINITY; 900 * inner]), [0, 899, 899]);
            let mut x = noise(900 * inner, 1);
            [300, 301, 600].into_iter().for_each(|at| x[at * inner] = f32::NAN);
            assert_eq!(found(&x), [300, 600, 600]);
        }
    }
}
