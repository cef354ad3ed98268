//! Gradients that users state, or stop.

use std::sync::Arc;

use crate::eager::{GradientEdge, Scope};
use crate::tensor::shape;
use crate::{Error, Result, Tensor};

/// Runs `forward` on `inputs`, and has every tape use `backward` as its gradient.
///
/// `backward` gets the inputs, the outputs and a gradient for each output, and gives one for each
/// input: of its dtype and shape, or `None` for zero. It is written in ops, so higher orders work.
/// No gradient flows to a tensor that `forward` only captures.
///
/// ```
/// use plugbay::{Tape, custom_gradient};
///
/// # let cpu = plugbay::Runtime::new()?.device("cpu")?;
/// let x = cpu.tensor_of(&[2], [0.4_f32, 1.7])?;
/// let tape = Tape::new();
/// tape.watch(&x)?;
/// // Rounds on the way forward, and lets the gradient straight through.
/// let y = tape.record(|| {
///     let round = |x: &[plugbay::Tensor]| Ok(vec![x[0].apply("Round", &[], &[])?]);
///     custom_gradient(&[&x], round, |_, _, gradients| Ok(vec![Some(gradients[0].clone())]))
/// })?;
/// assert_eq!(tape.gradient(&y[0], &[&x])?[0].to_vec::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), plugbay::Error>(())
/// ```
pub fn custom_gradient<B>(
    inputs: &[&Tensor],
    forward: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    backward: B,
) -> Result<Vec<Tensor>>
where
    B: Fn(&[Tensor], &[Tensor], &[Tensor]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
{
    let detached = inputs.iter().map(|input| input.detach()).collect::<Result<Vec<_>>>()?;
    let (values, count) = (forward(&detached)?, inputs.len());
    let checked = move |kept: &[Tensor], gradients: &[Tensor]| {
        let (inputs, outputs) = kept.split_at(count);
        let found = backward(inputs, outputs, gradients)?;
        if found.len() != count {
            return Err(Error::invalid(format!(
                "a custom gradient gave {} gradients for {count} inputs; give one for each, or None",
                found.len()
            )));
        }
        let place = |(index, gradient): (usize, Option<Tensor>)| {
            gradient.map(|gradient| fitted(&gradient, &inputs[index], index)).transpose()
        };
        found.into_iter().enumerate().map(place).collect()
    };
    Scope::current().edge(
        &Arc::new(GradientEdge { keeps: true, backward: Box::new(checked) }),
        inputs,
        values,
    )
}

fn fitted(gradient: &Tensor, input: &Tensor, index: usize) -> Result<Tensor> {
    if gradient.dtype() != input.dtype() || !shape::may_equal(gradient.shape(), input.shape()) {
        return Err(Error::invalid(format!(
            "a custom gradient gave {gradient:?} for input {index}, {input:?}; it must have that dtype and shape"
        )));
    }
    gradient.to(input.device())
}

impl Tensor {
    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Result<Self> {
        let edge = GradientEdge { keeps: false, backward: Box::new(|_, _| Ok(Vec::new())) };
        Ok(Scope::current().edge(&Arc::new(edge), &[], vec![self.clone()])?.swap_remove(0))
    }
}
