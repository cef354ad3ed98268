//! Which outputs have their channels, axis 1, as their innermost axis. Only a kernel that declares
//! `PLUGBAY_KERNEL_CHANNELS_LAST` gets one: convolutions start that order, and others keep it.

use plugbay_api::raw::PLUGBAY_KERNEL_CHANNELS_LAST;

use super::launch::Callee;
use crate::ops::{Action, Arrange, Definition};
use crate::tensor::Layout;

impl Callee {
    /// Whether output 0, of this shape, is to be channels-last, given the inputs' layouts.
    #[inline]
    pub(super) fn gives_channels_last<'a>(
        &self,
        shape: &[i64],
        mut inputs: impl Iterator<Item = &'a Layout>,
    ) -> bool {
        let definition = &self.op.definition;
        self.kernel.table.flags & PLUGBAY_KERNEL_CHANNELS_LAST != 0
            && shape.len() >= 3
            && can_be_channels_last(definition)
            && (definition.name.ends_with("Conv") || inputs.any(has_channels_innermost))
    }
}

/// Whether the flag means anything for an op.
pub(crate) fn can_be_channels_last(definition: &Definition) -> bool {
    let windows = ["Conv", "FusedConv", "MaxPool", "AveragePool", "Copy"];
    definition.custom.is_none()
        && (windows.contains(&definition.name.as_str())
            || matches!(definition.action, Action::Kernel(Arrange::Broadcast, _)))
}

/// That holds for some of a tensor's channels too, but not for a broadcast value for each.
fn has_channels_innermost(layout: &Layout) -> bool {
    let (shape, strides) = (layout.shape(), layout.strides());
    let is_outer = |axis: usize| shape[axis] == 1 || strides[axis] >= shape[1];
    !layout.is_contiguous() && shape[1] > 1 && strides[1] == 1 && (2..shape.len()).all(is_outer)
}
