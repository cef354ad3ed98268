//! `RotaryEmbedding` of [batch, heads, positions, width], by angles [batch, positions, pairs].

use plugbay_api::Result;

use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("RotaryEmbedding", FLOATS),
        |machine, call| with_type!(call.input(0)?.dtype(), floats, T => rotate::<T>(machine, call)),
    )
}

fn rotate<T: Number>(machine: &Machine, call: &Call) -> Result<()> {
    let ([_, heads, positions, width], [_, _, pairs]) = (sizes(call, 0)?, sizes(call, 1)?);
    let (x, cos, sin) = (input::<T>(call, 0)?, input::<T>(call, 1)?, input::<T>(call, 2)?);
    let interleaved = call.attribute("interleaved").int()? != 0;
    machine.for_rows(output::<T>(call)?, width, 2 * x.len(), &|first, y| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                let rows = x[first * width..].chunks(width).zip(y.chunks_mut(width));
                for (row, (x, y)) in (first..).zip(rows) {
                    let start = (row / (heads * positions) * positions + row % positions) * pairs;
                    let angles = [&cos[start..][..pairs], &sin[start..][..pairs]];
                    rotate_row(x, angles, interleaved, y);
                }
            },
        );
    });
    Ok(())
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
