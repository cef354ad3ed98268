//! How the outputs of a plane are covered by lines, and what lies where in a padded plane.

use std::ops::Range;

use crate::quantized::depthwise::Layout;
use crate::window::Axis;

pub struct Lines {
    pub down: Axis,
    pub along: Axis,
    pub pitch: usize,
    pub size: usize,
    /// A line is one row. For short ones it is the whole plane, with gaps between its rows, and this long.
    pub whole: Option<usize>,
    /// Where each unit of a filter lies from the first, and its taps.
    pub units: Vec<(usize, Range<usize>)>,
}

impl Lines {
    /// For a kernel that gives `chunk` outputs at a time, with up to `taps` neighbours in a unit.
    pub fn new(Layout { down, along, .. }: Layout, chunk: usize, taps: usize) -> Self {
        let padded = |axis: Axis| axis.unpadded().end + axis.pads[1];
        let (pitch, size) = (padded(along), padded(along) * padded(down));
        let (mut units, most) = (Vec::new(), if along.dilation == 1 { taps } else { 1 });
        for row in 0..down.taps {
            for column in (0..along.taps).step_by(most) {
                let tap = row * along.taps + column;
                let offset = row * down.dilation * pitch + column * along.dilation;
                units.push((offset, tap..tap + most.min(along.taps - column)));
            }
        }
        let whole = Some((down.output - 1) * pitch + along.output).filter(|whole| {
            down.stride == along.stride
                && 3 * whole.div_ceil(chunk) < 2 * down.output * along.output.div_ceil(chunk)
        });
        Self { down, along, pitch, size, whole, units }
    }
}
