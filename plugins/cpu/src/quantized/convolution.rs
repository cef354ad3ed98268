//! `ConvInteger` and `QLinearConv`, as a product of the windows and the filters.
//!
//! The image is turned so that its channels come last, which makes a window a few long runs, and each
//! block of results is turned back. Constant filters are packed once.

use plugbay_api::{DType, Error, Result};

use super::depthwise::{Depthwise, Layout};
use super::gemm::{Block, COLUMNS, Product, SLACK, cost, for_products};
use super::panels::{Panels, Weights};
#[cfg(target_arch = "x86_64")]
use super::planar::{Planar, Repeats};
use super::runs::Steps;
use super::tile::Kernel;
use super::windows::Windows;
use super::{BYTES, Requantizer, bytes, flip};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Kernels, Node, Setup, Spec, input, output};
use crate::machine::Machine;
use crate::matmul::Matrix;
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::transpose::{transpose, transpose_into};
use crate::weights;
use crate::window::{Axis, product};
use crate::workspace::Lease;

/// The pixels of an image that are turned at a time.
const PIXELS: usize = 256;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    for (op, w) in [("ConvInteger", [1, 3]), ("QLinearConv", [3, 5])] {
        kernels.registrar.prepared_kernel(
            &kernels.kind,
            Spec::new(op, BYTES),
            move |setup| Prepared::new(simd, w, setup),
            Prepared::compute,
        )?;
    }
    Ok(())
}

/// The sizes of W.
#[derive(Clone, Copy)]
struct Filters {
    groups: usize,
    /// In each group.
    count: usize,
    channels: usize,
    taps: usize,
}

impl Filters {
    fn of(node: &Node, w: usize) -> Result<Self> {
        let groups = node.attribute("group").int()?.max(1) as usize;
        let [count, channels, ref window @ ..] = *node.input(w)?.shape() else {
            return Err(Error::invalid("w must be [M, C/group, kernel..]"));
        };
        let taps = window.iter().fold(1, |all: usize, &size| all.saturating_mul(size as usize));
        Ok(Self { groups, count: count as usize / groups, channels: channels as usize, taps })
    }

    fn is_depthwise(self) -> bool {
        Layout::suits(self.channels, self.count)
    }

    /// Packs each group's filters, with their channels last, into memory that `allocate` gives.
    fn pack<'a>(
        self,
        machine: &Machine,
        (w, flip): (&[u8], u8),
        choose: impl FnOnce(Weights) -> Kernel,
        allocate: impl FnOnce(usize) -> Result<&'a mut [i32]>,
    ) -> Result<(Vec<Panels>, &'a [i32])> {
        let (Self { channels, taps, .. }, depth) = (self, self.channels * self.taps);
        ensure_room(w.len(), 1)?;
        let mut turned = vec![0; w.len()];
        machine.for_rows(&mut turned, depth, 4 * w.len(), &|first, turned| {
            for (filter, turned) in w[first * depth..].chunks(depth).zip(turned.chunks_mut(depth)) {
                transpose(machine.simd, [channels, taps], (filter, taps), (turned, channels));
            }
        });
        let matrix = |first: usize, count: usize| Weights {
            values: Matrix::dense(&turned[first * depth..], count, depth).transposed(),
            flip,
        };
        let kernel = choose(matrix(0, self.groups * self.count));
        let mut all: Vec<_> =
            (0..self.groups).map(|_| Panels::new(kernel, depth, self.count)).collect();
        let each = all[0].units();
        let units = if each > 0 { allocate(each * self.groups)? } else { &mut [] };
        for (group, panels) in all.iter_mut().enumerate() {
            panels.pack(
                machine,
                matrix(group * self.count, self.count),
                &mut units[group * each..],
            );
        }
        Ok((all, units))
    }
}

struct Prepared {
    simd: Simd,
    /// The indices of W and of its zero point.
    w: [usize; 2],
    /// Each group's, if W was consumed and their units lie in the retained memory.
    packed: Option<Vec<Panels>>,
    #[cfg(target_arch = "x86_64")]
    repeats: Option<Repeats>,
    _workspaces: Lease,
}

/// Writes results to the output, whose type depends on the op.
pub enum Results<'a> {
    Sums(Disjoint<'a, i32>),
    Bytes(Disjoint<'a, u8>, Requantizer),
}

impl Prepared {
    fn new(simd: Simd, w: [usize; 2], setup: &Setup) -> Result<Self> {
        let (given, mut packed) = (setup.input(w[0])?, None);
        #[cfg(target_arch = "x86_64")]
        let mut repeats = None;
        if given.has_data() && given.count() > 0 && !Filters::of(setup, w[0])?.is_depthwise() {
            let (machine, filters) =
                (&Machine { simd, pool: setup.host() }, Filters::of(setup, w[0])?);
            let values = (bytes(given)?, flip(given) ^ 0x80);
            #[cfg(target_arch = "x86_64")]
            let is_planar = Repeats::suit(simd, filters.channels * filters.taps)
                && is_likely_planar(setup, filters, w[1])?;
            let choose = |weights: Weights| match () {
                #[cfg(target_arch = "x86_64")]
                () if is_planar => weights.kernel_by_columns(simd),
                () => weights.kernel(simd),
            };
            let panels =
                filters.pack(machine, values, choose, |count| weights::retain(setup, count))?.0;
            #[cfg(target_arch = "x86_64")]
            if is_planar {
                repeats = Some(Repeats::of(&panels[0]));
            }
            packed = Some(panels);
            setup.consume(w[0] as u32);
        }
        Ok(Self {
            simd,
            w,
            packed,
            #[cfg(target_arch = "x86_64")]
            repeats,
            _workspaces: Lease,
        })
    }

    fn compute(&self, call: &Call) -> Result<()> {
        let (machine, x, w) = (
            &Machine { simd: self.simd, pool: call.host() },
            call.input(0)?,
            call.input(self.w[0])?,
        );
        let (filters, (x_flip, w_flip)) =
            (Filters::of(call, self.w[0])?, (flip(x), flip(w) ^ 0x80));
        let Filters { groups, count, channels, taps } = filters;
        let axes = &Axis::all(call, &w.shape()[2..])?;
        let zeros = |at| call.optional_input(at).map_or(Ok(&[0][..]), bytes);
        let zero = zeros(2)?[0] ^ x_flip;
        let w_zeros = zeros(self.w[1])?.iter();
        let mut w_zeros: Vec<_> = w_zeros.map(|zero| i32::from((zero ^ w_flip) as i8)).collect();
        w_zeros.resize(groups * count, w_zeros[0]);
        let (results, bias) = match call.describe_output(0)?.dtype() {
            DType::I32 => (Results::Sums(Disjoint::new(output(call)?)), None),
            _ => (
                Results::Bytes(
                    Disjoint::new(output(call)?),
                    Requantizer::new(call, groups * count)?,
                ),
                call.optional_input(8).map(|bias| bias.values::<i32>()).transpose()?,
            ),
        };
        let (products, x) = (groups * x.shape()[0] as usize, input::<u8>(call, 0)?);
        let steps = Steps { flip: x_flip, zero };
        #[cfg(target_arch = "x86_64")]
        let planar = match &results {
            Results::Bytes(y, it) => Planar::new(self.simd, (x, steps), (&w_zeros, bias), (y, it)),
            Results::Sums(_) => None,
        };
        if let Some(layout) = Layout::of(axes).filter(|_| filters.is_depthwise()) {
            ensure_room(layout.room(), 2 * machine.pool.threads())?;
            let (filters, flip, zeros) = (bytes(w)?, w_flip, &w_zeros[..]);
            #[cfg(target_arch = "x86_64")]
            if let Some(planar) = planar.filter(|_| count == 1) {
                planar.depthwise(machine, layout, groups, (filters, flip));
                return Ok(());
            }
            Depthwise { layout, x, steps, filters, flip, zeros, each: count, bias }
                .compute(machine, &results);
            return Ok(());
        }
        let fresh;
        let (panels, units) = match &self.packed {
            Some(panels) => (panels, weights::retained(call)?),
            None => {
                let scratch = |count| call.scratch(DType::I32, count)?.values();
                fresh = filters.pack(
                    machine,
                    (bytes(w)?, w_flip),
                    |it| it.kernel(self.simd),
                    scratch,
                )?;
                (&fresh.0, fresh.1)
            }
        };
        let (pixels, outputs) =
            (x.len() / (products * channels).max(1), product(axes, |it| it.output));
        #[cfg(target_arch = "x86_64")]
        if let Some(planar) = planar.filter(|_| groups == 1)
            && planar.product(machine, (axes, channels), (&panels[0], units), self.repeats.as_ref())
        {
            return Ok(());
        }
        let (mut images, mut windows) = (x, None);
        // Where each window is its own pixel, turning the image is all that it takes.
        if channels > 0 && !axes.iter().all(Axis::is_pointwise) {
            let turned = call.scratch(DType::U8, x.len() + SLACK)?.values::<u8>()?;
            turn_all(machine, (x, x_flip), [channels, pixels], turned);
            (images, windows) = (turned, Some(Windows::new(axes, channels)?));
        }
        let cost = cost(outputs, channels.saturating_mul(taps), count).saturating_mul(products);
        for_products(machine, (products, cost), &|machine, mut products| {
            products.try_for_each(|index| {
                let (group, image) = (index % groups, &images[index * channels * pixels..]);
                let own = group * count..(group + 1) * count;
                let product = Product {
                    rows: outputs,
                    a: &|rows, target, stride| match &windows {
                        Some(windows) => self.simd.at_most_avx2().run(
                            #[inline(always)]
                            |_| windows.copy((image, zero), rows, target, stride),
                        ),
                        None if channels == 0 => {}
                        None => {
                            let (source, sizes) =
                                ((&image[rows.start..], pixels), [channels, rows.len()]);
                            turn(
                                self.simd,
                                sizes,
                                source,
                                x_flip,
                                (&mut target[..rows.len() * stride], stride),
                            );
                        }
                    },
                    b: (&panels[group], &units[group * panels[0].units()..]),
                    a_zeros: &[zero.into()],
                    b_zeros: &w_zeros[own.clone()],
                    bias: bias.map(|bias| &bias[own.clone()]),
                };
                // SAFETY: the blocks do not overlap, and each product has planes of its own.
                product.compute(machine, &|block| unsafe {
                    results.write(self.simd, own.start, (index * count, outputs), block);
                })
            })
        })
    }
}

/// Whether all that is known at load suits [`Planar::product`]. The filters' zero point is this input.
#[cfg(target_arch = "x86_64")]
fn is_likely_planar(setup: &Setup, filters: Filters, zero: usize) -> Result<bool> {
    let Some(zeros) = setup.optional_input(zero).filter(|it| it.has_data()) else {
        return Ok(false);
    };
    let y = setup.describe_output(0)?;
    let plane = y.shape().get(2..).unwrap_or_default();
    // A size that is not known yet is taken to be large.
    let pixels = plane.iter().fold(1, |all: usize, &size| all.saturating_mul(size as usize));
    // With more channels, a window's are long enough runs for turning the image to pay.
    Ok(filters.groups == 1
        && (filters.taps == 1 || filters.channels <= 4 && plane.len() <= 2)
        && pixels >= Repeats::LEAST_PIXELS
        && y.dtype() != DType::I32
        && bytes(zeros)?.iter().all(|zero| zero ^ flip(zeros) == 0x80))
}

/// Transposes bytes, and makes them unsigned.
fn turn(
    simd: Simd,
    sizes: [usize; 2],
    source: (&[u8], usize),
    flip: u8,
    (target, to): (&mut [u8], usize),
) {
    transpose(simd, sizes, source, (target, to));
    if flip != 0 {
        target.iter_mut().for_each(|it| *it ^= flip);
    }
}

/// Copies images of `[channels, pixels]` as unsigned bytes, with their channels last.
fn turn_all(
    machine: &Machine,
    (x, flip): (&[u8], u8),
    [channels, pixels]: [usize; 2],
    target: &mut [u8],
) {
    machine.for_rows(&mut target[..x.len()], channels, x.len(), &|mut first, mut rest| {
        while !rest.is_empty() {
            let (image, pixel) = (first / pixels, first % pixels);
            let left = (pixels - pixel).min(rest.len() / channels);
            let count = if left < 2 * PIXELS { left } else { PIXELS };
            let part = rest.split_off_mut(..count * channels).expect("it is that long");
            let source = (&x[image * channels * pixels + pixel..], pixels);
            turn(machine.simd, [channels, count], source, flip, (part, channels));
            first += count;
        }
    });
}

impl Results<'_> {
    /// Writes a block whose product starts at this filter, and at this plane of `size` outputs.
    ///
    /// # Safety
    /// Nothing else reaches the block's outputs.
    unsafe fn write(
        &self,
        simd: Simd,
        filter: usize,
        (plane, size): (usize, usize),
        mut block: Block,
    ) {
        let (rows, columns) = (block.rows.len(), block.columns.len());
        let start = (plane + block.columns.start) * size + block.rows.start;
        match self {
            Self::Sums(y) => {
                for sums in &mut *block.sums {
                    let terms = sums[..columns].iter_mut().zip(block.offsets);
                    terms.for_each(|(sum, &offset)| *sum = sum.wrapping_add(offset));
                }
                let target = (y.address(start, (columns - 1) * size + rows), size);
                // SAFETY: `address` has checked the bounds, and the caller promises the rest.
                unsafe {
                    transpose_into(
                        simd,
                        [rows, columns],
                        (block.sums.as_flattened(), COLUMNS),
                        target,
                    );
                }
            }
            Self::Bytes(y, requantizer) => {
                requantizer.block(simd, filter, &mut block);
                let target = (y.address(start, (columns - 1) * size + rows), size);
                // SAFETY: `address` has checked the bounds, and the caller promises the rest.
                unsafe {
                    transpose_into(
                        simd,
                        [rows, columns],
                        (block.spare.as_flattened(), COLUMNS),
                        target,
                    );
                }
            }
        }
    }
}
