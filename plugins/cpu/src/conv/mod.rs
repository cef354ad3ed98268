//! `Conv` and `plugbay.FusedConv` on `f32`. The host writes the other float types as products.

mod direct;
#[cfg(test)]
mod tests;
mod winograd;

use plugbay_api::{DType, Error, Result};

use self::winograd::{Winograd, has_exact_sums};
use crate::activation::Activation;
use crate::kernels::{Call, Kernels, Setup, Spec, input, output};
use crate::machine::Machine;
use crate::simd::Simd;
use crate::weights;
use crate::window::{Axis, Fold, Planes, product};
use crate::workspace::Lease;

/// A group of one channel with more filters than this is worth a matrix product.
const MOST_DEPTHWISE_FILTERS: usize = 3;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        Spec::new("Conv", &[DType::F32]),
        move |setup| Prepared::new(simd, None, setup),
        Prepared::compute,
    )?;
    let fused = Spec::new("FusedConv", &[DType::F32]).domain("plugbay");
    kernels.registrar.prepared_kernel(
        &kernels.kind,
        fused.supports(|node| Activation::of(node).map(drop)),
        move |setup| Prepared::new(simd, Some(Activation::of(setup)?), setup),
        Prepared::compute,
    )
}

struct Prepared {
    simd: Simd,
    /// That of a `FusedConv`.
    activation: Option<Activation>,
    /// The plan for which W was consumed, and lies packed in the retained memory.
    winograd: Option<Winograd>,
    _workspaces: Lease,
}

impl Prepared {
    fn new(simd: Simd, activation: Option<Activation>, setup: &Setup) -> Result<Self> {
        let (w, y) = (setup.input(1)?, setup.describe_output(0)?);
        let is_plain = setup.attribute("group").int()? == 1
            && setup.attribute("strides").ints()? == [1, 1]
            && setup.attribute("dilations").ints()? == [1, 1];
        let winograd = match (w.shape(), y.shape()) {
            (&[filters, channels, 3, 3], &[batch, _, height, width])
                if is_plain && w.has_data() =>
            {
                let (taps, channels) = (w.values::<f32>()?, channels as usize);
                Winograd::choose(filters as usize, channels, [batch, height, width])
                    .filter(|_| !taps.chunks(9 * channels).any(has_exact_sums))
            }
            _ => None,
        };
        if let Some(winograd) = winograd {
            let packed = weights::retain(setup, winograd.packed_len())?;
            winograd.pack(&Machine { simd, pool: setup.host() }, w.values()?, packed);
            setup.consume(1);
        }
        Ok(Self { simd, activation, winograd, _workspaces: Lease })
    }

    fn compute(&self, call: &Call) -> Result<()> {
        let machine = &Machine { simd: self.simd, pool: call.host() };
        let (&[batch, ..], &[filters, channels, ref window @ ..]) =
            (call.input(0)?.shape(), call.input(1)?.shape())
        else {
            return Err(Error::invalid(
                "X must be [N, C, spatial..], and W [M, C/group, kernel..]",
            ));
        };
        let optional = |index| call.optional_input(index).map(|input| input.values()).transpose();
        let groups = call.attribute("group").int()?.max(1) as usize;
        let convolution = Convolution {
            batch: batch as usize,
            groups,
            channels: channels as usize,
            filters: filters as usize / groups,
            axes: Axis::all(call, window)?,
            x: input(call, 0)?,
            w: if self.winograd.is_some() { weights::retained(call)? } else { input(call, 1)? },
            bias: optional(2)?,
            residual: if self.activation.is_some() { optional(3)? } else { None },
            activation: self.activation.unwrap_or(Activation::None),
        };
        let (y, scratch) = (output(call)?, &mut |count| call.scratch(DType::F32, count)?.values());
        match self.winograd {
            Some(winograd) => winograd.convolve(machine, &convolution, scratch, y).map(drop),
            None => convolution.compute(machine, scratch, y),
        }
    }
}

/// Gives this many elements, with any content, that last for the call.
type Scratch<'a, 'b> = &'b mut dyn FnMut(usize) -> Result<&'a mut [f32]>;

/// One call, whose output is not empty.
struct Convolution<'a> {
    batch: usize,
    groups: usize,
    /// The input channels in each group.
    channels: usize,
    /// The output channels in each group.
    filters: usize,
    axes: Vec<Axis>,
    x: &'a [f32],
    /// For Winograd's method, as it packed them.
    w: &'a [f32],
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    activation: Activation,
}

impl Convolution<'_> {
    /// Computes each output from its own window alone.
    fn compute(&self, machine: &Machine, scratch: Scratch, y: &mut [f32]) -> Result<()> {
        match self.channels {
            0 => {
                y.fill(0.0);
                let size = product(&self.axes, |axis| axis.output);
                for (plane, y) in y.chunks_mut(size).enumerate() {
                    self.finish(machine.simd, plane, plane * size, y);
                }
                Ok(())
            }
            1 if self.filters <= MOST_DEPTHWISE_FILTERS => {
                let planes =
                    Planes::new(machine, &self.axes, [self.batch * self.groups, self.filters])?;
                let finish =
                    |plane, y: &mut [f32]| self.finish(machine.simd, plane, plane * y.len(), y);
                let fold = Fold::Weighted { filters: self.w, each: self.filters };
                planes.fold(machine, fold, self.x, &finish, y);
                Ok(())
            }
            _ => direct::convolve(machine, self, scratch, y),
        }
    }

    /// Adds the bias and the residual to `y`, and applies the activation. `y` is the part of the
    /// output from element `start`, and lies in one plane, which is counted across the batch.
    fn finish(&self, simd: Simd, plane: usize, start: usize, y: &mut [f32]) {
        let bias = self.bias.map_or(0.0, |bias| bias[plane % bias.len()]);
        // ReLU is the usual activation, so it shares the first pass.
        let (floor, rest) = match self.activation {
            Activation::Relu => (0.0, Activation::None),
            other => (f32::NEG_INFINITY, other),
        };
        let raised = move |sum: f32| if sum < floor { floor } else { sum };
        simd.run(
            #[inline(always)]
            move |fma| {
                match self.residual {
                    Some(residual) => {
                        for (y, residual) in y.iter_mut().zip(&residual[start..]) {
                            *y = raised(*y + bias + residual);
                        }
                    }
                    None => {
                        for y in y.iter_mut() {
                            *y = raised(*y + bias);
                        }
                    }
                }
                rest.apply(fma, y);
            },
        );
    }
}
