//! Sums scattered outputs from their own windows, with the filters as Winograd's method keeps them.

use super::tiles::Work;
use super::{BAND, BUNDLE, DEPTH};
use crate::disjoint::Disjoint;
use crate::matmul::{HEIGHT, Matrix, Panels, Tiled};

/// The pixels that share one pass over the filters.
const PIXELS: usize = 6 * HEIGHT;

/// The elements of working space that plain sums need.
pub const SPACE: usize = PIXELS * (BAND + 9 * DEPTH);

impl Work<'_> {
    /// Replaces a band's sums at each of these images, rows and columns. `space` is working space.
    ///
    /// # Safety
    /// Nothing else reaches those sums.
    pub unsafe fn sum_plainly(&self, pixels: &[[usize; 3]], band: usize, space: &mut [f32]) {
        let (kernel, columns) = (f32::microkernel(self.simd), self.columns(band));
        let (sums, windows) = space.split_at_mut(PIXELS * BAND);
        for pixels in pixels.chunks(PIXELS) {
            for channels in self.filters.passes() {
                let terms = 9 * channels.len();
                for (&pixel, window) in pixels.iter().zip(windows.chunks_mut(terms)) {
                    self.gather(pixel, channels.start, window.as_chunks_mut().0);
                }
                let a = Matrix::dense(windows, pixels.len(), terms);
                let elements =
                    &self.filters.band(band)[self.filters.channel_offset(channels.start)..];
                let b = Panels {
                    elements,
                    stride: self.filters.filter_offset(kernel.width),
                    columns,
                    ahead: &[],
                };
                let y = Disjoint::new(sums);
                // SAFETY: these sums are borrowed here alone.
                unsafe { kernel.multiply(a, b, &y, (0, BAND), channels.start > 0, drop) };
            }
            for (&[image, row, column], sums) in pixels.iter().zip(sums.chunks(BAND)) {
                let pixel = row * self.convolution.axes[1].output + column;
                for (index, sums) in sums[..columns].chunks(BUNDLE).enumerate() {
                    let y = self.sums_of(image, band * BAND + index * BUNDLE);
                    // SAFETY: the pixel is in the image, and the caller promises that it is ours.
                    unsafe {
                        y.add(pixel * BUNDLE).copy_from_nonoverlapping(sums.as_ptr(), BUNDLE)
                    };
                }
            }
        }
    }

    /// Copies one output's window for the channels from `first`, which starts a bundle.
    fn gather(&self, [image, top, left]: [usize; 3], first: usize, window: &mut [[f32; 9]]) {
        let (down, across) = (self.convolution.axes[0], self.convolution.axes[1]);
        let bundles = image * self.plan.channels.div_ceil(BUNDLE) + first / BUNDLE..;
        for (bundle, window) in bundles.zip(window.chunks_mut(BUNDLE)) {
            let x = &self.x.as_chunks::<BUNDLE>().0[bundle * down.input * across.input..];
            let taps: [&[f32; BUNDLE]; 9] = std::array::from_fn(|tap| {
                let row = (top + tap / 3).wrapping_sub(down.pads[0]);
                let column = (left + tap % 3).wrapping_sub(across.pads[0]);
                let is_inside = row < down.input && column < across.input;
                if is_inside { &x[row * across.input + column] } else { &[0.0; BUNDLE] }
            });
            for (lane, window) in (0..BUNDLE).zip(window) {
                *window = taps.map(|tap| tap[lane]);
            }
        }
    }
}
