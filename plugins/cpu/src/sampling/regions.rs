//! `RoiAlign`. A bin's samples lie on a grid, so its taps are each of one axis's with each of the
//! other's. The work for a box follows the part of it that is in the image.

use std::array::from_fn;

use plugbay_api::Result;

use super::taps::{TOGETHER, Tap, planes};
use crate::gather::{check_indices, from_start};
use crate::kernels::{Call, input, output, sizes};
use crate::machine::Machine;
use crate::number::Number;
use crate::room::ensure_room;

#[derive(Clone, Copy)]
struct Settings {
    is_mean: bool,
    /// Pixels' centres are at halves. Otherwise a box is at least a pixel long.
    shifted: bool,
    /// The samples along each axis of a bin, or 0 for about one to a pixel.
    ratio: usize,
    scale: f32,
}

/// One axis of a box.
struct Bins {
    size: usize,
    count: usize,
    taps: Vec<Tap>,
    /// Where each bin's taps end, and whether it also has a term that is zero.
    ends: Vec<(usize, bool)>,
}

impl Bins {
    fn new(size: usize, count: usize) -> Self {
        Self { size, count, taps: Vec::new(), ends: Vec::new() }
    }

    /// The most samples that can be in the image. Those that a box chooses are either one to a bin
    /// or over half a pixel apart.
    fn most_samples(&self, ratio: usize) -> usize {
        if ratio > 0 { self.count.saturating_mul(ratio) } else { self.count + 2 * self.size + 4 }
    }

    fn place(&mut self, settings: Settings, ends: [f32; 2]) {
        let Settings { is_mean, shifted, ratio, scale } = settings;
        let [start, end] = ends.map(|end| end * scale - if shifted { 0.5 } else { 0.0 });
        let bin = if shifted { end - start } else { (end - start).max(1.0) } / self.count as f32;
        let samples = if ratio > 0 { ratio } else { bin.ceil() as usize };
        let (n, mut room) = (self.size as f32, self.most_samples(ratio));
        self.taps.clear();
        self.ends.clear();
        for number in 0..self.count {
            let at = |nth: usize| {
                start + number as f32 * bin + (nth as f32 + 0.5) * bin / samples as f32
            };
            let near = match ratio {
                0 => {
                    count_while(samples, |nth| at(nth) < -1.0)..count_while(samples, |nth| {
                        at(nth) <= n
                    })
                }
                _ => 0..samples,
            };
            let (first, mut corners) = (self.taps.len(), 0_usize);
            // A sample within a pixel of the image is moved into it, and one further off is zero.
            for at in near.take(room).map(at).filter(|at| (-1.0..=n).contains(at)) {
                let at = at.clamp(0.0, n - 1.0);
                let (below, past) = (at as usize, at - at.floor());
                let taps = [(below, 1.0 - past), (below + 1, past)];
                for (at, weight) in taps.into_iter().filter(|tap| tap.0 < self.size) {
                    let mut recent = self.taps[first..].iter_mut().rev().take(2);
                    match recent.find(|tap| is_mean && tap.0 == at) {
                        Some(tap) => tap.1 += weight,
                        None => self.taps.push((at, weight)),
                    }
                    corners += 1;
                }
                room -= 1;
            }
            if is_mean {
                self.taps[first..].iter_mut().for_each(|tap| tap.1 /= samples as f32);
            }
            self.ends.push((self.taps.len(), corners == 0 || corners / 2 < samples));
        }
    }

    /// Each bin's taps, and whether it also has a term that is zero.
    fn iter(&self) -> impl Iterator<Item = (&[Tap], bool)> {
        let mut start = 0;
        self.ends.iter().map(move |&(end, has_zero)| {
            (&self.taps[std::mem::replace(&mut start, end)..end], has_zero)
        })
    }
}

/// How many of the numbers below `count` pass a test that the first few pass and the rest fail.
fn count_while(count: usize, passes: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if passes(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}

pub fn align(machine: &Machine, call: &Call) -> Result<()> {
    let ([batch, channels, height, width], x) = (sizes(call, 0)?, input::<f32>(call, 0)?);
    let (boxes, images) = (input::<f32>(call, 1)?.as_chunks().0, input::<i64>(call, 2)?);
    check_indices(images, batch)?;
    let settings = Settings {
        is_mean: call.attribute("mode").string()? == b"avg",
        shifted: call.attribute("coordinate_transformation_mode").string()? == b"half_pixel",
        ratio: call.attribute("sampling_ratio").int()? as usize,
        scale: call.attribute("spatial_scale").float()? as f32,
    };
    let [rows, columns] = ["output_height", "output_width"].map(|name| call.attribute(name).int());
    let (rows, columns, y) = (rows? as usize, columns? as usize, output::<f32>(call)?);
    let axes = || [Bins::new(height, rows), Bins::new(width, columns)];
    let cost = y.len().saturating_mul(64);
    // A sample has two taps, and a vector may grow to twice what it holds.
    let each = 4 * size_of::<Tap>() * machine.tasks_at_once(boxes.len() * channels, cost);
    let [down, across] = axes().map(|axis| axis.most_samples(settings.ratio));
    ensure_room(down.saturating_add(across), each)?;
    let (bins, size) = (rows * columns, height * width);
    machine.for_rows(y, bins, cost, &|first, mut y| {
        let ([mut down, mut across], mut index) = (axes(), first);
        while !y.is_empty() {
            let (own, channel) = (index / channels, index % channels);
            if index == first || channel == 0 {
                let [left, top, right, bottom] = boxes[own];
                down.place(settings, [top, bottom]);
                across.place(settings, [left, right]);
            }
            let x = &x[(from_start(images[own], batch) * channels + channel) * size..];
            let done = if (channels - channel).min(y.len() / bins) >= TOGETHER {
                pool::<TOGETHER>(settings.is_mean, x, [&down, &across], y)
            } else {
                pool::<1>(settings.is_mean, x, [&down, &across], y)
            };
            (index, y) = (index + done, &mut y[done * bins..]);
        }
    });
    Ok(())
}

/// Pools one box from the first `COUNT` planes, and gives that number.
fn pool<const COUNT: usize>(
    is_mean: bool,
    x: &[f32],
    [down, across]: [&Bins; 2],
    y: &mut [f32],
) -> usize {
    let (planes, bins) = (planes::<COUNT>(x, down.size * across.size), down.count * across.count);
    for (row, (rows, zero_row)) in down.iter().enumerate() {
        for (column, (columns, zero_column)) in across.iter().enumerate() {
            let taps = [rows, columns];
            let values = if is_mean {
                fold(planes, across.size, taps, 0.0, |sum, term| sum + term)
            } else {
                let least = if zero_row || zero_column { 0.0 } else { f32::NEG_INFINITY };
                fold(planes, across.size, taps, least, Number::maximum)
            };
            for (channel, value) in values.into_iter().enumerate() {
                y[channel * bins + row * across.count + column] = value;
            }
        }
    }
    COUNT
}

/// Joins a bin's weighted pixels in each plane, row by row, which keeps a long sum accurate.
#[inline(always)]
fn fold<const COUNT: usize>(
    planes: [&[f32]; COUNT],
    width: usize,
    [rows, columns]: [&[Tap]; 2],
    start: f32,
    join: impl Fn(f32, f32) -> f32,
) -> [f32; COUNT] {
    let mut all = [start; COUNT];
    for &(row, outer) in rows {
        let mut own = [start; COUNT];
        for &(column, inner) in columns {
            let (at, weight) = (row * width + column, outer * inner);
            own = from_fn(|lane| join(own[lane], weight * planes[lane][at]));
        }
        all = from_fn(|lane| join(all[lane], own[lane]));
    }
    all
}
