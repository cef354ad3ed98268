//! `NonMaxSuppression`: for each class, the best boxes that no better one overlaps too much.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use plugbay_api::{DType, Result};

use crate::kernels::{Call, Kernels, Spec, input, sizes, with_type};
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;

/// A score as an integer of the same order, and its box. Of equal scores, the earlier box is greater.
type Candidate = (i64, Reverse<usize>);

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("NonMaxSuppression", FLOATS).defines_outputs(),
        |_, call| with_type!(call.input(0)?.dtype(), floats, T => suppress::<T>(call)),
    )
}

fn suppress<T: Number<Wide = f64>>(call: &Call) -> Result<()> {
    let [_, classes, count] = sizes(call, 1)?;
    let (boxes, scores) = (input::<T>(call, 0)?.as_chunks::<4>().0, input::<T>(call, 1)?);
    let (most, overlap) =
        (usize::try_from(input::<i64>(call, 2)?[0]).unwrap_or(0), number(call, 3)?);
    let least = call.optional_input(4).map(|_| number(call, 4)).transpose()?;
    let centred = call.attribute("center_point_box").int()? != 0;
    // Each box of a class may be a candidate and be chosen, and a vector may grow to twice that.
    ensure_room(2 * count + scores.len() / count.max(1) * most.min(count), 48)?;
    let (mut rows, mut chosen) = (Vec::new(), Vec::<Spans>::new());
    for (list, scores) in scores.chunks(count.max(1)).enumerate() {
        let (batch, scores) = (list / classes, scores.iter().map(|score| score.widen()));
        let high = scores.enumerate().filter(|&(_, score)| least.is_none_or(|least| score > least));
        // A heap sorts only those that are looked at.
        let mut candidates: BinaryHeap<_> = high.map(candidate).collect();
        chosen.clear();
        while chosen.len() < most
            && let Some((_, Reverse(index))) = candidates.pop()
        {
            let own = Spans::new(&boxes[batch * count + index].map(T::widen), centred);
            // Overlaps are compared in `float32`, as their limit is one.
            if !chosen.iter().any(|better| better.overlap(&own) as f32 > overlap as f32) {
                chosen.push(own);
                rows.push([batch, list % classes, index].map(|number| number as i64));
            }
        }
    }
    call.define_output(0, DType::I64, &[rows.len() as i64, 3])?
        .values()?
        .copy_from_slice(rows.as_flattened());
    Ok(())
}

fn candidate((index, score): (usize, f64)) -> Candidate {
    // Adding zero makes the two zeros equal.
    let bits = (score + 0.0).to_bits() as i64;
    (if bits < 0 { bits ^ i64::MAX } else { bits }, Reverse(index))
}

/// The one value of a `float32` or `float64` input.
fn number(call: &Call, index: usize) -> Result<f64> {
    with_type!(call.input(index)?.dtype(), floats, T => Ok(input::<T>(call, index)?[0].widen()))
}

/// A box's least and greatest coordinate on each axis.
struct Spans([[f64; 2]; 2]);

impl Spans {
    fn new(numbers: &[f64; 4], centred: bool) -> Self {
        Self([0, 1].map(|axis| {
            let (a, b) = (numbers[axis], numbers[axis + 2]);
            if centred { [a - b / 2.0, a + b / 2.0] } else { [a.min(b), a.max(b)] }
        }))
    }

    fn area(&self) -> f64 {
        self.0.iter().map(|[low, high]| (high - low).max(0.0)).product()
    }

    /// The intersection over the union, which is NaN if neither has an area.
    fn overlap(&self, other: &Self) -> f64 {
        let common = Self([0, 1].map(|axis| {
            [self.0[axis][0].max(other.0[axis][0]), self.0[axis][1].min(other.0[axis][1])]
        }))
        .area();
        common / (self.area() + other.area() - common)
    }
}
