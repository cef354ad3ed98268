//! The pixels that a block of points read, and their weights. They are worked out once, for all the
//! channels.

/// The position of a tap that reads zero. A weight of zero would not do, since a pixel may be NaN.
pub const OUTSIDE: usize = usize::MAX;

/// A position along one axis, and its weight.
pub type Tap = (usize, f32);

/// A tap at a whole coordinate, which reads zero unless it is within an axis of this size.
#[inline(always)]
pub fn or_zero(at: i64, weight: f32, size: usize) -> Tap {
    if (at as usize) < size { (at as usize, weight) } else { (OUTSIDE, 0.0) }
}

/// The whole coordinate at or below `at`, and how far past it `at` is. NaN is far outside.
#[inline(always)]
#[expect(clippy::manual_clamp, reason = "`clamp` would keep a NaN")]
pub fn split(at: f32) -> (i64, f32) {
    let below = at.floor();
    (below.max(-4e18).min(4e18) as i64, at - below)
}

/// How many channels are read together, which shares the cost of fetching each tap.
pub const TOGETHER: usize = 4;

/// The first `COUNT` planes of this size.
#[inline(always)]
pub fn planes<const COUNT: usize>(x: &[f32], size: usize) -> [&[f32]; COUNT] {
    std::array::from_fn(|channel| &x[channel * size..][..size])
}

#[derive(Default)]
pub struct Taps {
    /// Point after point, with `each` for every one.
    taps: Vec<Tap>,
    each: usize,
    spare: Vec<Tap>,
}

impl Taps {
    /// Starts on a block of points of these weights, with no axes yet.
    pub fn start(&mut self, weights: impl Iterator<Item = f32>) {
        self.taps.clear();
        self.taps.extend(weights.map(|weight| (0, weight)));
        self.each = 1;
    }

    /// Adds the next axis, along which `along` gives each point's taps.
    #[inline(always)]
    pub fn extend<const COUNT: usize>(
        &mut self,
        size: usize,
        along: impl Fn(usize) -> [Tap; COUNT],
    ) {
        self.spare.resize(self.taps.len() * COUNT, (0, 0.0));
        let longer = self.spare.as_chunks_mut().0.chunks_exact_mut(self.each);
        for (point, (longer, taps)) in longer.zip(self.taps.chunks_exact(self.each)).enumerate() {
            let inner = along(point);
            for (longer, &(outer, so_far)) in longer.iter_mut().zip(taps) {
                // Saturating keeps a tap outside.
                let start = outer.saturating_mul(size);
                *longer = inner.map(|(at, weight)| (start.saturating_add(at), so_far * weight));
            }
        }
        std::mem::swap(&mut self.taps, &mut self.spare);
        self.each *= COUNT;
    }

    /// Reads the points in each of the planes of this size that `x` starts with, one for each output.
    pub fn read<'a>(
        &self,
        mut x: &[f32],
        size: usize,
        mut outputs: impl ExactSizeIterator<Item = &'a mut [f32]>,
    ) {
        while outputs.len() >= TOGETHER {
            let y = std::array::from_fn(|_| outputs.next().unwrap_or_default());
            self.read_planes::<TOGETHER>(x, size, y);
            x = &x[TOGETHER * size..];
        }
        for (channel, y) in outputs.enumerate() {
            self.read_planes(&x[channel * size..], size, [y]);
        }
    }

    fn read_planes<const COUNT: usize>(&self, x: &[f32], size: usize, mut y: [&mut [f32]; COUNT]) {
        let planes = planes::<COUNT>(x, size);
        for (point, taps) in self.taps.chunks_exact(self.each).enumerate() {
            let mut sums = [0.0; COUNT];
            for &(at, weight) in taps.iter().filter(|tap| tap.0 < size) {
                sums.iter_mut().zip(planes).for_each(|(sum, plane)| *sum += weight * plane[at]);
            }
            y.iter_mut().zip(sums).for_each(|(y, sum)| y[point] = sum);
        }
    }
}
