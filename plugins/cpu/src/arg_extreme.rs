//! `ArgMax` and `ArgMin`, from [outer, n, inner] to [outer, inner]. NaN is the extreme.

use plugbay_api::{Error, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{NUMBERS, Number};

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
    machine.for_rows(y, 1, 4 * x.len(), &|first, y| {
        for (at, y) in (first..).zip(y) {
            let values = &x[at / inner * n * inner + at % inner..];
            // The search starts from the end that wins ties.
            let (start, step) = if last { (n - 1, -1) } else { (0, 1) };
            let (mut best, mut extreme) = (start, values[start * inner]);
            for index in (1..n as isize).map(|count| start.wrapping_add_signed(count * step)) {
                let value = values[index * inner];
                let no_better = if MAX { value <= extreme } else { value >= extreme };
                if !no_better {
                    if extreme.is_nan() {
                        break;
                    }
                    (best, extreme) = (index, value);
                }
            }
            *y = best as i64;
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{machines, noise};

    #[test]
    fn ties_go_to_the_chosen_end() {
        let (outer, n, inner) = (90, 41, 7);
        let x: Vec<i8> = noise(outer * n * inner, 5).iter().map(|x| (x * 5.0) as i8).collect();
        for machine in machines() {
            let (mut first_least, mut last_greatest) = (vec![0; 630], vec![0; 630]);
            locate::<_, false>(machine, &x, n, inner, false, &mut first_least);
            locate::<_, true>(machine, &x, n, inner, true, &mut last_greatest);
            for at in 0..outer * inner {
                let value = |&k: &usize| x[(at / inner * n + k) * inner + at % inner];
                assert_eq!(Some(first_least[at] as usize), (0..n).min_by_key(value));
                assert_eq!(Some(last_greatest[at] as usize), (0..n).max_by_key(value));
            }
        }
    }

    #[test]
    fn nan_is_the_extreme() {
        let (x, mut y) = ([1.0, f32::NAN, 9.0, f32::NAN, -9.0], [0]);
        let machine = machines().next().unwrap();
        locate::<_, true>(machine, &x, 5, 1, false, &mut y);
        assert_eq!(y, [1]);
        locate::<_, false>(machine, &x, 5, 1, true, &mut y);
        assert_eq!(y, [3]);
    }
}
