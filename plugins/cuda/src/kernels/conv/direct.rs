//! Convolution without a matrix product, for depthwise layers and others with few filters to a group.

use plugbay_api::{DType, Result};

use crate::kernels::job::{Job, div_ceil};
use crate::modules::catalog::File;
use crate::modules::parameters::{BLOCK, Convolve, Divisor, STRIP, Strips, Window};

pub fn convolve(job: &Job, dtype: DType, layer: &Convolve) -> Result<()> {
    let (module, window, strip) = (File::DirectConv.of(dtype), &layer.window, i64::from(STRIP));
    let [depth, height, width] = window.output;
    let is_planar = (window.input[0], depth, window.taps[0], window.before[0]) == (1, 1, 1, 0);
    let depthwise = match (window.taps, window.stride) {
        _ if !is_planar || layer.group_channels != 1 || window.dilation[1..] != [1, 1] => None,
        ([_, 3, 3], [_, 1, 1]) => Some("depthwise3_by1"),
        ([_, 3, 3], [_, 2, 2]) => Some("depthwise3_by2"),
        ([_, 5, 5], [_, 1, 1]) => Some("depthwise5_by1"),
        ([_, 5, 5], [_, 2, 2]) => Some("depthwise5_by2"),
        ([_, 7, 7], [_, 1, 1]) => Some("depthwise7_by1"),
        _ => None,
    };
    let (name, grid) = match depthwise {
        Some(name) => (name, [div_ceil(width, 2), div_ceil(height, strip), 1, layer.filters]),
        None => ("any_window", [div_ceil(width, strip), height, depth, layer.filters]),
    };
    let items = layer.items / window.output_size * grid[..3].iter().product::<i64>();
    if items.max(layer.group_channels).max(reach(window)) > i32::MAX.into() {
        return job.launch_loop((module, "convolve"), layer.items, layer);
    }
    let strips = Strips {
        layer: *layer,
        grid: grid.map(|size| Divisor::new(size as u32)),
        group_filters: Divisor::new(layer.group_filters as u32),
        items: items as u32,
    };
    job.launch((module, name), items, BLOCK, &strips)
}

/// A bound on any offset in a plane that a strip works out, even for outputs past the end.
pub fn reach(window: &Window) -> i64 {
    let extent = |axis: usize| {
        let spare = if axis == 0 { 1 } else { STRIP.into() };
        let outputs = (window.output[axis] + spare).saturating_mul(window.stride[axis]);
        let taps = window.taps[axis].saturating_mul(window.dilation[axis]);
        outputs.saturating_add(taps).max(window.input[axis]).max(window.before[axis].abs())
    };
    (0..3).map(extent).fold(1, i64::saturating_mul)
}
