//! Convolution as products. The windows of many images are unfolded into one matrix, which each
//! group's filters multiply; a last kernel puts the float32 sums in order and finishes them.

use plugbay_api::{DType, Result};

use crate::kernels::gemm;
use crate::kernels::job::{Job, div_ceil};
use crate::kernels::view::{PACK_BYTES, View};
use crate::modules::catalog::File;
use crate::modules::parameters::{Convolve, Multiply, Unfold};

/// Windows are unfolded in pieces that take about this much scratch memory.
const USUAL_SCRATCH: i64 = 256 << 20;

pub fn convolve(job: &Job, layer: &Convolve, dtype: DType, images: i64) -> Result<()> {
    let &Convolve { filters, group_filters, group_channels, window, .. } = layer;
    let (groups, positions) = (filters / group_filters, window.output_size);
    let (channels, depth) = (groups * group_channels, group_channels * window.tap_count);
    let view = |address| View { address, dtype, ..View::ABSENT };
    let (width, pack) = (dtype.size() as i64, PACK_BYTES / dtype.size() as i64);
    // A piece is several whole images, or a stretch of the positions of one.
    let columns = (USUAL_SCRATCH / (groups * depth * width + filters * 4) / pack).max(1) * pack;
    let (at_once, stretch) = ((columns / positions).clamp(1, images), columns.min(positions));
    // Rows of whole packs let cuBLASLt use its fastest kernels, whatever the size of an image.
    let pitch_for = |columns: i64| div_ceil(columns, pack) * pack;
    // The input of a 1×1 layer is already each image's matrix, if cuBLASLt can step that far.
    let is_pointwise = (window.tap_count, groups, positions % pack) == (1, 1, 0)
        && (window.stride, window.before, window.input) == ([1; 3], [0; 3], window.output)
        && positions <= i32::MAX.into();
    let most = pitch_for(at_once * stretch);
    let sums = job.scratch(filters * most * 4)?;
    let unfolded = if is_pointwise { 0 } else { job.scratch(groups * depth * most * width)? };

    let pieces = (0..images).step_by(at_once as usize).flat_map(|image| {
        (0..positions).step_by(stretch as usize).map(move |first| (image, first))
    });
    for (image, first) in pieces {
        let (count, length) = (at_once.min(images - image), stretch.min(positions - first));
        let x = view(layer.x).after(image * channels * window.input_size);
        let (b, pitch, batch, n, weights_stride, sum_strides) = if is_pointwise {
            (view(x).after(first), positions, count, length, 0, [filters * length, length, 1])
        } else {
            let (columns, pitch) = (count * length, pitch_for(count * length));
            let unfold = Unfold { x, y: unfolded, channels, first, columns, pitch, window };
            job.launch_loop((File::Window.of(dtype), "unfold"), channels * pitch, &unfold)?;
            (unfolded, pitch, groups, pitch, group_filters * depth, [length, pitch, 1])
        };
        let product = Multiply {
            a: layer.weights,
            b,
            y: sums,
            batch,
            m: group_filters,
            k: depth,
            n,
            a_strides: [weights_stride, depth, 1],
            b_strides: [depth * pitch, pitch, 1],
            y_strides: [group_filters * n, n],
            is_wide: 1,
            ..Multiply::default()
        };
        gemm::multiply(job, dtype, &product)?;

        let (shape, strides) = (&[count, filters, length], &[filters * positions, positions, 1]);
        let part = |address| View {
            address: view(address).after(image * strides[0] + first),
            dtype,
            shape,
            strides,
        };
        let sums = View { address: sums, dtype: DType::F32, shape, strides: &sum_strides };
        let bias = View { address: layer.bias, dtype, shape, strides: &[0, 1, 0] };
        gemm::finish(job, [part(layer.y), sums, bias, part(layer.residual)], layer.activation)?;
    }
    Ok(())
}
