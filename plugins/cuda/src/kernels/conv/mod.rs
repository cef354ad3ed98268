//! Conv and FusedConv: on cuDNN where it is installed and has an engine, and otherwise by the
//! plugin's own kernels.
//!
//! Tensor cores want channels-last tensors, so with cuDNN the 16-bit floats have a kernel that asks
//! for those. In float32 cuDNN is faster on contiguous ones, unless it may use TF32.

mod depthwise;
mod direct;
mod library;
mod unfolded;
mod weights;

use plugbay_api::kernel::{Call, Node};
use plugbay_api::{DType, Error, Result};

use self::weights::Order;
use super::job::Job;
use super::view::{View, dense_strides};
use super::{Kernels, Spec, gemm, window};
use crate::device::Gpu;
use crate::modules::catalog::FLOATS;
use crate::modules::parameters::{ACTIVATION_NONE, ACTIVATION_RELU, Convolve};

/// With fewer filters in a group, as in a depthwise layer, unfolding costs more than convolving.
const LEAST_FILTERS: i64 = 4;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    for (domain, op) in [("", "Conv"), ("plugbay", "FusedConv")] {
        let spec = || Spec::new(op, FLOATS).domain(domain);
        let channels_last = spec().channels_last().supports(|node| {
            takes(node)?;
            let (gpu, dtype) = (node.device(), node.input(0)?.dtype());
            match (dtype != DType::F32 || gpu.tf32) && gpu.cudnn().is_some() {
                true => Ok(()),
                false => Err(Error::unimplemented("it is for cuDNN on tensor cores")),
            }
        });
        kernels.add_prepared(channels_last, weights::prepare, on_channels_last)?;
        kernels.add(spec().supports(takes), |job| {
            let layer = Layer::new(job, job.input(1)?)?;
            // An engine for contiguous float16 gives 0 in place of −∞.
            let is_done = layer.y.dtype == DType::F32
                && !layer.is_direct()
                && library::convolve(job, &layer, None)?;
            if is_done { Ok(()) } else { layer.by_own_kernels(job) }
        })?;
    }
    Ok(())
}

fn takes(node: &Node<Gpu>) -> Result<()> {
    window::takes(node)?;
    match node.attribute("activation").string() {
        Ok(b"gelu" | b"gelu_tanh") if node.device().cudnn().is_some() => {
            Err(Error::unimplemented("cuDNN has no precompiled engine with GELU"))
        }
        _ => Ok(()),
    }
}

/// `is_prepared` says that the weights have been retained, in their [`Order`].
fn on_channels_last(&is_prepared: &bool, call: &Call<Gpu>) -> Result<()> {
    let job = Job::new(call)?;
    let (order, shape) = (Order::of(call)?, call.input(1)?.shape());
    let strides = order.strides(shape);
    let given = match is_prepared {
        true => View { shape, strides: &strides, ..View::new(&*call.retained(0)?)? },
        false => job.input(1)?,
    };
    let layer = Layer::new(&job, given)?;
    let arranged =
        || if is_prepared { Ok(given.address) } else { order.arrange(&job, given, None) };
    let is_done = match order {
        Order::ByTaps => depthwise::convolve(&job, &layer, &arranged)?,
        _ if layer.is_direct() && layer.groups() > 1 => false,
        _ => library::convolve(&job, &layer, Some((order, &arranged)))?,
    };
    if is_done { Ok(()) } else { layer.by_own_kernels(&job) }
}

/// One call. Its tensors may have any strides, and `parameters` has their addresses.
struct Layer<'a> {
    x: View<'a>,
    weights: View<'a>,
    bias: View<'a>,
    residual: View<'a>,
    y: View<'a>,
    parameters: Convolve,
}

impl<'a> Layer<'a> {
    fn new(job: &Job<'a>, weights: View<'a>) -> Result<Self> {
        let (x, bias, y) = (job.input(0)?, job.optional_input(2)?, job.output()?);
        let (pads, residual, activation) = match job.node.input_count() {
            4 => (3, View::ABSENT, ACTIVATION_NONE),
            _ => (4, job.optional_input(3)?, gemm::activation(job)?),
        };
        let parameters = Convolve {
            x: x.address,
            weights: weights.address,
            bias: bias.address,
            residual: residual.address,
            y: y.address,
            items: y.count(),
            filters: y.shape[1],
            group_filters: y.shape[1] / job.node.attribute("group").int()?,
            group_channels: weights.shape[1],
            window: window::window(job, &x, &y, &weights.shape[2..], pads)?,
            activation,
        };
        Ok(Self { x, weights, bias, residual, y, parameters })
    }

    fn groups(&self) -> i64 {
        self.parameters.filters / self.parameters.group_filters
    }

    fn is_direct(&self) -> bool {
        self.parameters.group_filters < LEAST_FILTERS || self.x.count() == 0
    }

    fn has_gelu(&self) -> bool {
        !matches!(self.parameters.activation, ACTIVATION_NONE | ACTIVATION_RELU)
    }

    /// Those take contiguous tensors.
    fn by_own_kernels(&self, job: &Job) -> Result<()> {
        let dense = |view: View| Ok(view.arranged(job, &dense_strides(view.shape), 1)?.address);
        let [x, weights, bias, residual]: [Result<u64>; 4] =
            [self.x, self.weights, self.bias, self.residual].map(dense);
        let layer = Convolve {
            x: x?,
            weights: weights?,
            bias: bias?,
            residual: residual?,
            ..self.parameters
        };
        self.y.written_as(job, &dense_strides(self.y.shape), |y| {
            let layer = Convolve { y: y.address, ..layer };
            match self.is_direct() {
                true => direct::convolve(job, y.dtype, &layer),
                false => unfolded::convolve(job, &layer, y.dtype, y.shape[0]),
            }
        })
    }
}
