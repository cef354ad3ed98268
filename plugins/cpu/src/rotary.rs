//! `RotaryEmbedding` of [batch, heads, positions, width], by angles [batch, positions, pairs].
//!
//! It follows strides, since X is as a rule a transposed view, and the angles half of a table.

use plugbay_api::Result;

use crate::kernels::{Call, Kernels, Spec, output, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};
use crate::strided::Strided;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("RotaryEmbedding", FLOATS).strided(),
        |machine, call| with_type!(call.input(0)?.dtype(), floats, T => rotate::<T>(machine, call)),
    )
}

fn rotate<T: Number>(machine: &Machine, call: &Call) -> Result<()> {
    let [x, cos, sin] = [0, 1, 2].map(|index| call.input(index).and_then(Strided::<T>::of));
    let (x, cos, sin) = (x?, cos?, sin?);
    let [_, heads, positions, width] = x.shape;
    let (interleaved, y) = (call.attribute("interleaved").int()? != 0, output::<T>(call)?);
    let cost = 2 * y.len();
    machine.for_rows(y, width, cost, &|first, y| {
        let mut copies = [const { Vec::new() }; 3];
        let [x_copy, cos_copy, sin_copy] = &mut copies;
        let mut at = [first / positions / heads, first / positions % heads, first % positions];
        machine.simd.run(
            #[inline(always)]
            |_| {
                for y in y.chunks_exact_mut(width) {
                    let place = [0, at[0], at[2]];
                    let angles = [row(&cos, place, cos_copy), row(&sin, place, sin_copy)];
                    rotate_row(row(&x, at, x_copy), angles, interleaved, y);
                    at = match at {
                        [batch, head, position] if position + 1 < positions => {
                            [batch, head, position + 1]
                        }
                        [batch, head, _] if head + 1 < heads => [batch, head + 1, 0],
                        [batch, ..] => [batch + 1, 0, 0],
                    };
                }
            },
        );
    });
    Ok(())
}

/// A row where it lies, or a `copy` of it if it has gaps.
#[inline(always)]
fn row<'a, T: Number>(source: &Strided<'a, T>, at: [usize; 3], copy: &'a mut Vec<T>) -> &'a [T] {
    if source.has_dense_rows() {
        return source.row(at);
    }
    copy.resize(source.shape[3], T::ZERO);
    source.read([at[0], at[1], at[2], 0], copy, |x| x);
    copy
}

#[inline(always)]
fn rotate_row<T: Number>(x: &[T], [cos, sin]: [&[T]; 2], interleaved: bool, y: &mut [T]) {
    let pairs = cos.len();
    let ((x, rest), (y, kept)) = (x.split_at(2 * pairs), y.split_at_mut(2 * pairs));
    let turn = |[a, b]: [T; 2], (&cos, &sin): (&T, &T)| {
        [cos.mul(a).sub(sin.mul(b)), sin.mul(a).add(cos.mul(b))]
    };
    let angles = cos.iter().zip(sin);
    if interleaved {
        for ((y, &x), angle) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(angles) {
            *y = turn(x, angle);
        }
    } else {
        let ((a, b), (first, second)) = (x.split_at(pairs), y.split_at_mut(pairs));
        let halves = first.iter_mut().zip(second).zip(a.iter().zip(b));
        for (((first, second), (&a, &b)), angle) in halves.zip(angles) {
            [*first, *second] = turn([a, b], angle);
        }
    }
    if !rest.is_empty() {
        kept.copy_from_slice(rest);
    }
}
