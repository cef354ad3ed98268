//! The orders in which channels-last convolutions read their filters.

use plugbay_api::kernel::{Node, Setup};
use plugbay_api::{DType, Result};

use crate::device::{self, Gpu};
use crate::kernels::job::Job;
use crate::kernels::map::{self, Operands};
use crate::kernels::view::{PACK_BYTES, Strides, View, channels_last_strides, dense_strides};
use crate::modules::catalog::File;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    ChannelsLast,
    /// The same, with a fourth channel of zeros after three. cuDNN then takes an image's pixels
    /// whole, in little over half the time.
    Padded,
    /// For a depthwise layer: each tap of all the filters in turn.
    ByTaps,
}

impl Order {
    pub fn of(node: &Node<Gpu>) -> Result<Self> {
        let (weights, groups) = (node.input(1)?, node.attribute("group").int()?);
        Ok(match weights.shape()[..2] {
            [filters, 1] if filters == groups && groups > 1 => Self::ByTaps,
            [_, 3] if groups == 1 && weights.dtype().size() == 2 => Self::Padded,
            _ => Self::ChannelsLast,
        })
    }

    /// The channels that a tensor with this many takes room for.
    pub fn channels(self, count: i64) -> i64 {
        count + i64::from(self == Self::Padded)
    }

    pub fn strides(self, shape: &[i64]) -> Strides {
        let mut sizes = Strides::from(shape);
        sizes[1] = if self == Self::ByTaps { shape[0] } else { self.channels(shape[1]) };
        let mut strides = channels_last_strides(&sizes);
        if self == Self::ByTaps {
            strides[0] = 1;
        }
        strides
    }

    fn bytes(self, view: &View) -> i64 {
        let rest: i64 = view.shape[2..].iter().product();
        view.shape[0] * self.channels(view.shape[1]) * rest * view.width()
    }

    /// The address of `view` in this order: `target`, or else wherever will do.
    pub fn arrange(self, job: &Job, view: View, target: Option<u64>) -> Result<u64> {
        let strides = self.strides(view.shape);
        if target.is_none() && self != Self::Padded {
            return Ok(view.arranged(job, &strides, PACK_BYTES)?.address);
        }
        let address = target.map_or_else(|| job.scratch(self.bytes(&view)), Ok)?;
        if self != Self::Padded {
            return map::copy(job, View { address, strides: &strides, ..view }, view)
                .map(|()| address);
        }
        let mut shape = Strides::from(view.shape);
        shape[1] = 1;
        let pixels =
            View { address, dtype: DType::U64, shape: &shape, strides: &dense_strides(&shape) };
        let plane = |channel| View {
            address: view.after(channel * view.strides[1]),
            shape: &shape,
            ..view
        };
        let views = [pixels, plane(0), plane(1), plane(2)];
        Operands::new(&views).launch(job, (File::Movement.untyped(), "pad_channels"))?;
        Ok(address)
    }
}

/// Retains constant weights in their order, and says whether it has.
pub fn prepare(setup: &Setup<Gpu>) -> Result<bool> {
    let given = setup.input(1)?;
    if !given.has_data() || given.count() == 0 {
        return Ok(false);
    }
    let (order, weights) = (Order::of(setup)?, View::new(&given)?);
    let memory = setup.retain(weights.dtype, (order.bytes(&weights) / weights.width()) as usize)?;
    let address = device::address(memory.at()?);
    if !address.is_multiple_of(PACK_BYTES as u64) {
        return Ok(false);
    }
    order.arrange(&Job::preparing(setup)?, weights, Some(address))?;
    setup.consume(1);
    Ok(true)
}
