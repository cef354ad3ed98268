//! The classifier: a perceptron with one hidden layer.

use plugbay::{Device, Result, Tensor};

const PIXELS: i64 = 64;
const HIDDEN: i64 = 128;
const DIGITS: i64 = 10;
/// A pixel counts the inked cells of a 4 by 4 block.
const FULL_INK: f64 = 16.0;

pub type Named = Vec<(String, Tensor)>;

/// Each layer's weights and bias, uniform within one over the root of the layer's inputs.
pub fn initial_weights(device: &Device, seed: u64) -> Result<Named> {
    let (mut random, mut weights) = (fastrand::Rng::with_seed(seed), Named::new());
    for (layer, inputs, outputs) in [("hidden", PIXELS, HIDDEN), ("output", HIDDEN, DIGITS)] {
        for (part, shape) in [("weight", &[inputs, outputs][..]), ("bias", &[outputs])] {
            let draw = |_| (2.0 * random.f32() - 1.0) / (inputs as f32).sqrt();
            let values: Vec<_> = (0..shape.iter().product::<i64>()).map(draw).collect();
            weights.push((format!("{layer}.{part}"), device.tensor_of(shape, values)?));
        }
    }
    Ok(weights)
}

/// From images `[batch, 8, 8]` to logits `[batch, 10]`. The same code runs eagerly, under a tape and
/// in a trace.
pub fn forward(weights: &Named, images: &Tensor) -> Result<Tensor> {
    let weight = |index: usize| weights[index].1.named(&weights[index].0);
    let pixels = (images.flatten(1)? / FULL_INK)?;
    let hidden = (pixels.matmul(weight(0))? + weight(1))?.gelu()?;
    hidden.named("hidden").matmul(weight(2))? + weight(3)
}
