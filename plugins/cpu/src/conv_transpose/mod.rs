//! `ConvTranspose` on `f32`. A product gives every tap's terms for a block of pixels, and those are
//! added to the output while they are in cache. No padding is multiplied, and no gap between strides.

mod landing;
#[cfg(test)]
mod tests;

use std::ops::Range;

use plugbay_api::{DType, Error, Result};

use self::landing::{Landings, Terms};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Input, Kernels, Setup, Spec, input, output};
use crate::machine::{Machine, share};
use crate::matmul::{HEIGHT, Matrix, PRODUCTS_PER_COST, Panels, Tiled, pack};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::transpose::transpose;
use crate::weights;
use crate::window::{Axis, product};
use crate::workspace::{Lease, with_workspace};

/// The most elements in a block of packed pixels or of terms, which stays in the L2 cache.
const BLOCK: usize = 32 << 10;
/// The fewest and the most pixels in a block.
const PIXELS: [usize; 2] = [64, 512];
/// About how many rows of terms are made at a time.
const ROWS: usize = 8 * HEIGHT;
/// Between those rows, so that they do not all fall in the same sets of the cache.
const GAP: usize = 16;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("ConvTranspose", &[DType::F32]),
        move |setup| Prepared::new(simd, setup),
        Prepared::compute,
    )
}

struct Prepared {
    simd: Simd,
    groups: usize,
    /// Whether W was consumed, and lies rearranged in the retained memory.
    packed: bool,
    _workspaces: Lease,
}

/// Writes each group's filters, which are not empty, as `[filters × taps, channels]`.
fn rearrange(machine: &Machine, w: &[f32], [groups, channels]: [usize; 2], packed: &mut [f32]) {
    let (each, rows) = (w.len() / groups, w.len() / groups / channels);
    machine.for_rows(&mut packed[..w.len()], each, w.len(), &|first, packed| {
        for (w, packed) in w.chunks(each).skip(first).zip(packed.chunks_mut(each)) {
            transpose(machine.simd, [channels, rows], (w, rows), (packed, channels));
        }
    });
}

impl Prepared {
    fn new(simd: Simd, setup: &Setup) -> Result<Self> {
        let (w, groups) = (setup.input(1)?, setup.attribute("group").int()?.max(1) as usize);
        let mut prepared = Self { simd, groups, packed: false, _workspaces: Lease };
        if w.has_data() && prepared.rearranges(w) {
            let (machine, packed) =
                (&Machine { simd, pool: setup.host() }, weights::retain(setup, w.count())?);
            rearrange(machine, w.values()?, [groups, prepared.channels(w)], packed);
            setup.consume(1);
            prepared.packed = true;
        }
        Ok(prepared)
    }

    /// The input channels in each group.
    fn channels(&self, w: Input<'_>) -> usize {
        w.shape().first().map_or(0, |&all| all as usize / self.groups)
    }

    fn rearranges(&self, w: Input<'_>) -> bool {
        w.count() > 0 && self.channels(w) > 1
    }

    fn compute(&self, call: &Call) -> Result<()> {
        let (machine, w) = (&Machine { simd: self.simd, pool: call.host() }, call.input(1)?);
        let (&[batch, ..], &[_, filters, ref window @ ..]) = (call.input(0)?.shape(), w.shape())
        else {
            return Err(Error::invalid(
                "X must be [N, C, spatial..], and W [C, M/group, kernel..]",
            ));
        };
        let (groups, channels) = (self.groups, self.channels(w));
        let w = match self.packed {
            true => weights::retained(call)?,
            false if self.rearranges(w) => {
                let packed = call.scratch(DType::F32, w.count())?.values()?;
                rearrange(machine, w.values()?, [groups, channels], packed);
                packed
            }
            false => w.values()?,
        };
        let transposed = Transposed {
            batch: batch as usize,
            groups,
            channels,
            filters: filters as usize,
            axes: Axis::all(call, window)?,
            x: input(call, 0)?,
            w,
            bias: call.optional_input(2).map(|bias| bias.values()).transpose()?,
        };
        transposed.compute(machine, output(call)?)
    }
}

/// One call, whose output is not empty.
struct Transposed<'a> {
    batch: usize,
    groups: usize,
    /// The input channels in each group.
    channels: usize,
    /// The output channels in each group.
    filters: usize,
    /// Here it is tap `t` of input `i` that meets output `i * stride + t * dilation - pads[0]`.
    axes: Vec<Axis>,
    x: &'a [f32],
    /// Rearranged.
    w: &'a [f32],
    bias: Option<&'a [f32]>,
}

/// The output planes that one task makes: some filters of one group, for some images.
struct Job {
    images: Range<usize>,
    group: usize,
    filters: Range<usize>,
}

impl Transposed<'_> {
    fn bias(&self, plane: usize) -> f32 {
        self.bias.map_or(0.0, |bias| bias[plane % bias.len()])
    }

    fn compute(&self, machine: &Machine, y: &mut [f32]) -> Result<()> {
        let Self { batch, groups, channels, filters, ref axes, .. } = *self;
        if self.x.is_empty() {
            let planes = y.chunks_mut(product(axes, |axis| axis.output)).enumerate();
            planes.for_each(|(plane, y)| y.fill(self.bias(plane)));
            return Ok(());
        }
        let landings = Landings::new(axes)?;
        let Landings { pixels, taps, .. } = landings;
        let terms = (batch * groups * filters).saturating_mul(pixels).saturating_mul(taps);
        let cost = terms.saturating_mul(1 + channels / PRODUCTS_PER_COST).saturating_add(y.len());
        let at_once = (ROWS / taps).clamp(1, filters);
        let width = f32::microkernel(machine.simd).width;
        let block = match channels {
            1 => 4 * PIXELS[1],
            _ => (BLOCK / channels.max(at_once * taps)).clamp(PIXELS[0], PIXELS[1]) / width * width,
        };
        // Small images go side by side, to fill a block.
        let runs = if channels == 1 { batch } else { batch.div_ceil((block / pixels).max(1)) };
        // Tasks that share pixels each pack them, so filters are shared out only to fill the threads.
        let parts = match channels {
            1 => filters,
            _ => machine.tasks_at_once(usize::MAX, cost).div_ceil(runs * groups).min(filters),
        };
        let spare = axes.last().map_or(0, |axis| axis.output).next_multiple_of(GAP);
        let room =
            spare + if channels == 1 { 0 } else { (channels + at_once * taps) * (block + GAP) };
        let jobs = runs * groups * parts;
        ensure_room(room, machine.tasks_at_once(jobs, cost) * size_of::<f32>())?;
        let y = Disjoint::new(y);
        let work = Work { of: self, simd: machine.simd, landings, block, at_once, spare, y };
        machine.for_ranges(jobs, cost, &|jobs| {
            with_workspace(room, |buffer| {
                for job in jobs {
                    let job = Job {
                        images: share(batch, runs, job / parts / groups),
                        group: job / parts % groups,
                        filters: share(filters, parts, job % parts),
                    };
                    // SAFETY: the ranges are disjoint, and no two jobs have the same plane.
                    unsafe { work.run(&job, buffer) }
                }
            });
        });
        Ok(())
    }
}

struct Work<'a> {
    of: &'a Transposed<'a>,
    simd: Simd,
    landings: Landings,
    /// The pixels in a block, and the filters whose terms are made at a time.
    block: usize,
    at_once: usize,
    /// The elements at the start of a buffer that hold a row of the output.
    spare: usize,
    y: Disjoint<'a, f32>,
}

impl Work<'_> {
    /// # Safety
    /// Nothing else reaches the job's planes.
    unsafe fn run(&self, job: &Job, buffer: &mut [f32]) {
        let Transposed { groups, channels, filters, .. } = *self.of;
        let Landings { pixels, taps, outputs, .. } = self.landings;
        let number = |image: usize, filter: usize| {
            ((job.images.start + image) * groups + job.group) * filters + filter
        };
        // SAFETY: the caller's promise, and one plane is in use at a time.
        let plane =
            |image, filter| unsafe { self.y.slice(number(image, filter) * outputs, outputs) };
        let x = |image: usize| {
            let group = (job.images.start + image) * groups + job.group;
            Matrix::dense(&self.of.x[group * channels * pixels..], channels, pixels)
        };
        let w = &self.of.w[job.group * filters * taps * channels..];

        let (total, mut lines) = (job.images.len() * pixels, Vec::new());
        let (spare, buffer) = buffer.split_at_mut(self.spare);
        let (mut begun, mut finished) = (0, 0);
        for first in (0..total).step_by(self.block) {
            let columns = first..total.min(first + self.block);
            let [settled, reached] = self.landings.progress(columns.end);
            self.landings.cut(columns.clone(), &mut lines);
            // Each part of a plane is begun, summed and finished while it is in cache.
            let mut land = |filter: usize, terms: Terms<'_>| {
                for lines in lines.chunk_by(|a, b| a.image == b.image) {
                    let (image, y) = (lines[0].image, plane(lines[0].image, filter));
                    y[begun..reached].fill(self.of.bias(number(image, filter)));
                    self.landings.add(self.simd, lines, terms, y);
                    self.landings.interleave(self.simd, &mut y[finished..settled], spare);
                }
            };
            if channels == 1 {
                for filter in job.filters.clone() {
                    land(filter, Terms::Scaled(&x(0).span[columns.clone()], &w[filter * taps..]));
                }
            } else {
                let (packed, terms) = buffer.split_at_mut(channels * self.block);
                let (panels, stride) = (self.pack(x, columns, packed), self.block + GAP);
                for top in job.filters.clone().step_by(self.at_once) {
                    let count = self.at_once.min(job.filters.end - top);
                    let a = Matrix::dense(&w[top * taps * channels..], count * taps, channels);
                    let (kernel, y) = (f32::microkernel(self.simd), Disjoint::new(terms));
                    // SAFETY: the buffer is this task's.
                    unsafe { kernel.multiply(a, panels, &y, (0, stride), false, |_| {}) };
                    for (filter, terms) in (top..top + count).zip(terms.chunks(taps * stride)) {
                        land(filter, Terms::Rows(terms, stride));
                    }
                }
            }
            (begun, finished) = (reached, settled);
        }
    }

    /// Packs some pixels of one image, or all of several.
    fn pack<'p, 'x>(
        &self,
        x: impl Fn(usize) -> Matrix<'x, f32>,
        columns: Range<usize>,
        packed: &'p mut [f32],
    ) -> Panels<'p, f32> {
        let (width, pixels) = (f32::microkernel(self.simd).width, self.landings.pixels);
        let (channels, stride) = (self.of.channels, self.of.channels * width);
        if columns.end <= pixels {
            pack(self.simd, x(0).block(0..channels, columns.clone()), width, packed);
        } else {
            for (left, panel) in columns.clone().step_by(width).zip(packed.chunks_mut(stride)) {
                panel.fill(0.0);
                for (place, column) in (left..columns.end).take(width).enumerate() {
                    let own = x(column / pixels).span[column % pixels..].iter().step_by(pixels);
                    panel.chunks_exact_mut(width).zip(own).for_each(|(row, &x)| row[place] = x);
                }
            }
        }
        Panels { elements: packed, stride, columns: columns.len(), ahead: &[] }
    }
}
