//! What the unit tests run on: every SIMD level with and without threads, and repeatable data.

use std::thread;

use crate::machine::{Machine, Pool};
use crate::simd::Simd;

struct Threads(usize);

impl Pool for Threads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        thread::scope(|scope| {
            for first in 0..self.0 {
                scope.spawn(move || (first..count).step_by(self.0).for_each(task));
            }
        });
    }
}

/// Each level that the CPU has and the emulation of the widest, on one thread and on three.
pub fn machines() -> impl Iterator<Item = &'static Machine<'static>> {
    let pools: [&'static dyn Pool; 2] = [&Threads(1), &Threads(3)];
    (Simd::available().chain([Simd::EMULATED]))
        .flat_map(move |simd| pools.map(|pool| &*Box::leak(Box::new(Machine { simd, pool }))))
}

/// Values from -1 to 1 that depend only on the seed.
pub fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut state = seed;
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

/// Where each element of a strided tensor lies, in row-major order, with the lowest at zero.
pub fn positions(shape: &[i64], strides: &[i64]) -> Vec<usize> {
    let mut offsets = vec![0];
    for (&size, &stride) in shape.iter().zip(strides) {
        offsets = offsets.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect();
    }
    let lowest = offsets.iter().min().copied().unwrap_or(0);
    offsets.iter().map(|at| (at - lowest) as usize).collect()
}

/// The length of the memory that holds these positions.
pub fn extent(positions: &[usize]) -> usize {
    positions.iter().max().map_or(0, |highest| highest + 1)
}

/// The tolerance is absolute for small values and relative for large ones.
#[track_caller]
pub fn assert_close<T: Copy + Into<f64>>(got: &[T], want: &[f64], tolerance: f64) {
    assert_eq!(got.len(), want.len());
    for (index, (&got, &want)) in got.iter().zip(want).enumerate() {
        let got: f64 = got.into();
        let close = want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0);
        let same = got == want || got.is_nan() && want.is_nan();
        assert!(close || same, "element {index} is {got:e}, not {want:e}");
    }
}
