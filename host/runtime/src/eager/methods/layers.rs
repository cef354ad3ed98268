//! Methods for the usual layers and losses of a network.

use crate::tensor::shape;
use crate::{DType, Error, Result, Tensor};

impl Tensor {
    /// Exponentials that sum to 1 along an axis.
    pub fn softmax(&self, axis: i64) -> Result<Self> {
        self.apply("Softmax", &[], &[("axis", axis.into())])
    }

    /// The logarithm of [`softmax`](Self::softmax), without its overflow.
    pub fn log_softmax(&self, axis: i64) -> Result<Self> {
        self.apply("LogSoftmax", &[], &[("axis", axis.into())])
    }

    /// Gives the last axis a mean of 0 and a variance of 1, and then scales and shifts it.
    pub fn layer_norm(&self, scale: &Self, bias: &Self, epsilon: f64) -> Result<Self> {
        self.apply("LayerNormalization", &[scale, bias], &[("epsilon", epsilon.into())])
    }

    /// Convolves `[N, C, spatial..]` with weights `[M, C, kernel..]` and a bias `[M]`, with one
    /// stride and one padding for every spatial axis. [`apply`](Self::apply) has `Conv`'s other forms.
    pub fn conv(
        &self,
        weights: &Self,
        bias: Option<&Self>,
        stride: i64,
        padding: i64,
    ) -> Result<Self> {
        let (axes, others): (_, Vec<_>) =
            (self.shape().len().saturating_sub(2), [weights].into_iter().chain(bias).collect());
        let attributes =
            [("strides", vec![stride; axes].into()), ("pads", vec![padding; 2 * axes].into())];
        self.apply("Conv", &others, &attributes)
    }

    /// The greatest element of each window of `[N, C, spatial..]`, with no padding.
    pub fn max_pool(&self, size: i64, stride: i64) -> Result<Self> {
        let each = |value| vec![value; self.shape().len().saturating_sub(2)].into();
        self.apply("MaxPool", &[], &[("kernel_shape", each(size)), ("strides", each(stride))])
    }

    /// The mean cross-entropy of logits `[.., classes]` against integer `labels` of shape `[..]`.
    pub fn cross_entropy(&self, labels: &Self) -> Result<Self> {
        let fits = self
            .shape()
            .split_last()
            .is_some_and(|(_, leading)| shape::may_equal(leading, labels.shape()));
        if !fits || !labels.dtype().is_integer() {
            return Err(Error::invalid(format!(
                "cross_entropy: the logits {self:?} need an integer label for each row, not {labels:?}"
            )));
        }
        let labels = labels.cast(DType::I64)?.unsqueeze(-1)?;
        let chosen =
            self.log_softmax(-1)?.apply("GatherElements", &[&labels], &[("axis", (-1).into())])?;
        let mean = chosen.mean(&[], false)?;
        -mean
    }
}
