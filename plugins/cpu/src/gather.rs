//! `Gather` along the middle axis of [outer, n, inner].

use plugbay_api::{Code, DType, Element, Error, Result};

use crate::kernels::{Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;

/// The fewest rows for which a copy of the indices is small beside the result.
const REPEATS: usize = 16;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Gather", DType::ALL), |machine, call| {
        let [_, n, inner] = sizes(call, 0)?;
        with_type!(call.input(0)?.dtype(), width, T => {
            gather::<T>(machine, input(call, 0)?, n, inner, input(call, 1)?, output(call)?)
        })
    })
}

#[cold]
pub fn out_of_range(index: i64, size: i64) -> Error {
    Error::new(
        Code::OutOfRange,
        format!("index {index} is out of range for an axis of size {size}"),
    )
}

/// Refuses an index that is not within an axis of size `n`, counted from either end.
pub fn check_indices(indices: &[i64], n: usize) -> Result<()> {
    let size = n as i64;
    // With no early exit, the loop is vectorised.
    let strays = indices
        .iter()
        .fold(0, |bits, &index| bits | index.wrapping_add(size) | (size - 1).wrapping_sub(index));
    if strays >= 0 {
        return Ok(());
    }
    let stray = indices.iter().find(|index| !(-size..size).contains(index));
    stray.map_or(Ok(()), |&index| Err(out_of_range(index, size)))
}

/// The position of an index that has been checked.
#[inline(always)]
pub fn from_start(index: i64, n: usize) -> usize {
    (if index < 0 { index + n as i64 } else { index }) as usize
}

fn gather<T: Element>(
    machine: &Machine,
    x: &[T],
    n: usize,
    inner: usize,
    indices: &[i64],
    y: &mut [T],
) -> Result<()> {
    check_indices(indices, n)?;
    let row = |index| from_start(index, n);
    // Every row of `x` is read at the same places, as in a Resize, so those are worked out once.
    let is_repeated = inner == 1 && y.len() >= REPEATS * indices.len();
    let places: Vec<_> = indices.iter().take_while(|_| is_repeated).map(|&it| row(it)).collect();
    assert!(places.iter().all(|&place| place < n), "the indices changed as they were read");
    machine.for_rows(y, inner, 2 * y.len(), &|first, mut y| {
        let mut rest = &indices[first % indices.len()..];
        for x in x.chunks(n * inner).skip(first / indices.len()) {
            let part;
            (part, y) = y.split_at_mut(y.len().min(rest.len() * inner));
            if is_repeated {
                let x = &x[..n];
                for (y, &place) in part.iter_mut().zip(&places[indices.len() - rest.len()..]) {
                    // SAFETY: it was checked to be below `n`.
                    *y = unsafe { *x.get_unchecked(place) };
                }
            } else if inner == 1 {
                part.iter_mut().zip(rest).for_each(|(y, &index)| *y = x[row(index)]);
            } else {
                for (y, &index) in part.chunks_mut(inner).zip(rest) {
                    y.copy_from_slice(&x[row(index) * inner..][..inner]);
                }
            }
            if y.is_empty() {
                break;
            }
            rest = indices;
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machines;

    #[test]
    fn negative_indices_count_from_the_end() {
        let (indices, rows) = ([2, -1, 0, -5, 4, 2, -3], [2, 4, 0, 0, 4, 2, 2]);
        for (outer, inner) in [(1, 1), (9001, 1), (5, 3001)] {
            let x: Vec<u32> = (0..outer * 5 * inner).collect();
            let starts = (0..outer).flat_map(|slab| rows.map(|row| (slab * 5 + row) * inner));
            let want: Vec<u32> = starts.flat_map(|start| start..start + inner).collect();
            for machine in machines() {
                let mut y = vec![0; want.len()];
                gather(machine, &x, 5, inner as usize, &indices, &mut y).unwrap();
                assert!(y == want);
            }
        }
    }

    #[test]
    fn an_index_out_of_range_is_named_with_the_size() {
        for (index, n) in [(3, 3), (-4, 3), (i64::MIN, 3), (0, 0)] {
            let machine = machines().next().unwrap();
            let error = gather(machine, &vec![0u8; n], n, 1, &[index], &mut [0]).unwrap_err();
            assert_eq!(error.code(), Code::OutOfRange);
            assert!(error.message().contains(&format!("index {index} ")));
            assert!(error.message().ends_with(&format!("size {n}")));
        }
    }
}
