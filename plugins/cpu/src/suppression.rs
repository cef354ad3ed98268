//! `NonMaxSuppression`: for each class, the best boxes that no better one overlaps too much.

use plugbay_api::{DType, Error, Result};

use crate::kernels::{Call, Kernels, Spec, input};
use crate::room::ensure_room;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("NonMaxSuppression", &[DType::F32, DType::F64]).defines_outputs(),
        |_, call| {
            let &[batches, classes, count] = call.input(1)?.shape() else {
                return Err(Error::invalid("scores must be [batch, classes, n]"));
            };
            // Each number is widened, each box gets its spans, and each score may be chosen.
            ensure_room(call.input(0)?.count() + 3 * call.input(1)?.count(), 24)?;
            let (boxes, scores, count) = (floats(call, 0)?, floats(call, 1)?, count as usize);
            let (most, overlap) =
                (usize::try_from(input::<i64>(call, 2)?[0]).unwrap_or(0), floats(call, 3)?[0]);
            let least = call
                .optional_input(4)
                .map(|_| floats(call, 4).map(|least| least[0]))
                .transpose()?;
            let centred = call.attribute("center_point_box").int()? != 0;
            let mut rows = Vec::new();
            for batch in 0..batches {
                let boxes = boxes[4 * count * batch as usize..][..4 * count].as_chunks().0;
                let boxes: Vec<_> =
                    boxes.iter().map(|numbers| Spans::new(numbers, centred)).collect();
                for class in 0..classes {
                    let scores = &scores[(batch * classes + class) as usize * count..][..count];
                    rows.extend(
                        choose(&boxes, scores, least, overlap, most)
                            .into_iter()
                            .map(|index| [batch, class, index as i64]),
                    );
                }
            }
            call.define_output(0, DType::I64, &[rows.len() as i64, 3])?
                .values()?
                .copy_from_slice(rows.as_flattened());
            Ok(())
        },
    )
}

/// The values of a `float32` or `float64` input.
fn floats(call: &Call, index: usize) -> Result<Vec<f64>> {
    Ok(match call.input(index)?.dtype() {
        DType::F32 => input::<f32>(call, index)?.iter().map(|&value| value.into()).collect(),
        _ => input(call, index)?.to_vec(),
    })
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

/// Of equal scores, the earlier box comes first. Overlaps are compared in `float32`, as their limit is one.
fn choose(
    boxes: &[Spans],
    scores: &[f64],
    least: Option<f64>,
    overlap: f64,
    most: usize,
) -> Vec<usize> {
    let mut order: Vec<_> =
        (0..scores.len()).filter(|&at| least.is_none_or(|least| scores[at] > least)).collect();
    // Adding zero makes the two zeros equal.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    let mut chosen = Vec::new();
    for index in order {
        if chosen.len() == most {
            break;
        }
        if !chosen
            .iter()
            .any(|&better: &usize| boxes[better].overlap(&boxes[index]) as f32 > overlap as f32)
        {
            chosen.push(index);
        }
    }
    chosen
}
