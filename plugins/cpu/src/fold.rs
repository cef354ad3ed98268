//! Folds a slice in independent lanes. The compiler may not reorder float arithmetic, so a plain
//! fold would not vectorise.

const LANES: usize = 16;

/// Combines `lift` of each value, in an order that depends only on the length.
#[inline(always)]
pub fn fold<T: Copy, A: Copy>(
    values: &[T],
    identity: A,
    lift: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
) -> A {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut total = identity;
    if !chunks.is_empty() {
        let mut lanes = [identity; LANES];
        for chunk in chunks {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], lift(chunk[lane]));
            }
        }
        // Without this the compiler narrows the vectors of the loop above to suit the tree below.
        let mut lanes = std::hint::black_box(lanes);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        total = lanes[0];
    }
    for &value in rest {
        total = combine(total, lift(value));
    }
    total
}

/// The sum of `term` of each value.
#[inline(always)]
pub fn sum<T: Copy>(values: &[T], term: impl Fn(T) -> f64) -> f64 {
    fold(values, 0.0, term, |a, b| a + b)
}
