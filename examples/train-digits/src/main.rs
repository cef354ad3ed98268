//! Trains a classifier of handwritten digits: on one device, or data-parallel on several.

mod data;
mod network;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use plugbay::wrappers::Reduction;
use plugbay::{
    Array, Code, DType, Device, Dim, Error, Function, Result, Runtime, Tape, Tensor, ValueInfo,
    checkpoint, formats,
};

use crate::data::Digits;
use crate::network::{Named, forward};

const LEARNING_RATE: f64 = 0.05;
const MOMENTUM: f64 = 0.9;
const CHECKPOINT_EVERY: u64 = 250;

/// Trains a classifier of handwritten digits, and prints its accuracy on images that it has not seen.
#[derive(Parser)]
struct Args {
    /// The device to train on. With several, each takes an equal part of every batch
    #[arg(long = "device", value_name = "DEV", default_value = "cpu:0")]
    devices: Vec<String>,
    /// Load this plugin (repeatable)
    #[arg(long = "plugin", value_name = "FILE")]
    plugins: Vec<PathBuf>,
    /// Decides the first weights and the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Train until this step
    #[arg(long, default_value_t = 1000)]
    steps: u64,
    /// Print the loss every N steps
    #[arg(long, value_name = "N", default_value = "100")]
    log_every: std::num::NonZeroU64,
    /// Resume from this safetensors file if it exists, and save to it as training goes
    #[arg(long, value_name = "URI")]
    checkpoint: Option<String>,
    /// Save the trained classifier as an ONNX model
    #[arg(long, value_name = "URI")]
    export: Option<String>,
    /// Save the held-out images as held-out.npy in this folder, and their predictions as predicted.npy
    #[arg(long, value_name = "URI")]
    predictions: Option<String>,
}

fn main() -> ExitCode {
    match train(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train-digits: {error}");
            ExitCode::FAILURE
        }
    }
}

/// All that training needs to go on.
struct State {
    step: u64,
    weights: Named,
    velocities: Named,
}

fn train(args: &Args) -> Result<()> {
    let runtime =
        args.plugins.iter().fold(Runtime::builder(), |all, file| all.plugin(file)).build()?;
    let members =
        args.devices.iter().map(|name| runtime.device(name)).collect::<Result<Vec<_>>>()?;
    let device = if let [only] = &members[..] { only.clone() } else { Device::parallel(&members)? };
    let (training, held_out) = Digits::load(&runtime)?;

    let weights = network::initial_weights(&device, args.seed)?;
    let velocities = weights
        .iter()
        .map(|(name, weight)| Ok((format!("{name}.velocity"), weight.full_like(0.0)?)));
    let mut state = State { step: 0, velocities: velocities.collect::<Result<_>>()?, weights };
    if let Some(uri) = &args.checkpoint {
        state.resume(&runtime, uri, &device)?;
    }
    while state.step < args.steps {
        let (images, labels) = training.batch(args.seed, state.step)?;
        let loss = state.learn(&spread(&device, &images)?, &spread(&device, &labels)?)?;
        if state.step.is_multiple_of(args.log_every.get()) {
            println!("step {}: loss {:.6}", state.step, one_copy(&loss)?.item()?);
        }
        let is_due = state.step.is_multiple_of(CHECKPOINT_EVERY) || state.step == args.steps;
        if let Some(uri) = args.checkpoint.as_ref().filter(|_| is_due) {
            state.save(&runtime, uri)?;
        }
    }

    let classifier = classifier(&members[0], &state.weights)?;
    let digits = classifier.call(&members[0], &[&held_out.images])?.swap_remove(0);
    let accuracy = digits.equal(&held_out.labels)?.cast(DType::F32)?.mean(&[], false)?.item()?;
    println!("held-out accuracy: {:.1}%", 100.0 * accuracy);
    if let Some(uri) = &args.export {
        classifier.save(&runtime, uri.as_str())?;
    }
    if let Some(folder) = &args.predictions {
        let arrays = [
            ("held-out".into(), held_out.images.to_array()?),
            ("predicted".into(), digits.to_array()?),
        ];
        formats::write_tensors(
            runtime.files(),
            format!("{}/", folder.trim_end_matches('/')),
            &arrays,
        )?;
    }
    Ok(())
}

/// A batch on one device, or an equal part of it on each member.
fn spread(device: &Device, batch: &Tensor) -> Result<Tensor> {
    if device.members().is_empty() { batch.to(device) } else { device.shard(batch, 0) }
}

/// The sum of the members' parts, which each of them then has.
fn total(tensor: Tensor) -> Result<Tensor> {
    if tensor.device().members().is_empty() {
        Ok(tensor)
    } else {
        tensor.all_reduce(Reduction::Sum)
    }
}

/// The first member's part of a tensor whose parts are equal.
fn one_copy(tensor: &Tensor) -> Result<Tensor> {
    if tensor.device().members().is_empty() {
        Ok(tensor.clone())
    } else {
        Ok(tensor.unpack()?.swap_remove(0))
    }
}

/// The trained network as one function, from images to digits.
fn classifier(device: &Device, weights: &Named) -> Result<Function> {
    let weights = weights
        .iter()
        .map(|(name, weight)| Ok((name.clone(), one_copy(weight)?)))
        .collect::<Result<Named>>()?;
    let images = ValueInfo::new("images", DType::F32, [Dim::from("batch"), 8.into(), 8.into()]);
    Function::trace(device, &[images], &["digit", "probabilities"], |inputs| {
        let logits = forward(&weights, &inputs[0])?;
        Ok(vec![logits.argmax(1)?, logits.softmax(1)?])
    })
}

impl State {
    /// Takes one step of gradient descent with momentum, and gives the batch's mean loss.
    fn learn(&mut self, images: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (tape, weights) =
            (Tape::new(), self.weights.iter().map(|(_, weight)| weight).collect::<Vec<_>>());
        weights.iter().try_for_each(|weight| tape.watch(weight))?;
        // Each member's loss counts by its share of the batch.
        let share =
            (images.sizes()?.slice(0, ..1)?.cast(DType::F32)? / data::BATCH as f64)?.squeeze(0)?;
        let loss =
            tape.record(|| forward(&self.weights, images)?.cross_entropy(labels) * &share)?;
        let gradients = tape.gradient(&loss, &weights)?;
        for (((_, weight), (_, velocity)), gradient) in
            self.weights.iter_mut().zip(&mut self.velocities).zip(gradients)
        {
            *velocity = (&*velocity * MOMENTUM + total(gradient)?)?;
            *weight = (&*weight - &*velocity * LEARNING_RATE)?;
        }
        self.step += 1;
        total(loss)
    }

    fn save(&self, runtime: &Runtime, uri: &str) -> Result<()> {
        let step = runtime.device("cpu")?.upload(&Array::scalar(self.step))?;
        let tensors = self
            .weights
            .iter()
            .chain(&self.velocities)
            .map(|(name, tensor)| Ok((name.as_str(), one_copy(tensor)?)));
        checkpoint::save(
            runtime.files(),
            uri,
            &tensors.chain([Ok(("step", step))]).collect::<Result<Vec<_>>>()?,
        )
    }

    fn resume(&mut self, runtime: &Runtime, uri: &str, device: &Device) -> Result<()> {
        let mut saved = match checkpoint::load(runtime.files(), uri, device) {
            Err(error) if error.code() == Code::NotFound => return Ok(()),
            loaded => loaded?,
        };
        let mut take = |name: &str, shape: &[i64]| {
            saved.remove(name).filter(|tensor| tensor.shape() == shape).ok_or_else(|| {
                Error::invalid(format!(
                    "{uri}: has no tensor {name:?} of shape {shape:?}; name another file"
                ))
            })
        };
        for (name, tensor) in self.weights.iter_mut().chain(&mut self.velocities) {
            *tensor = take(name, tensor.shape())?;
        }
        self.step = one_copy(&take("step", &[])?)?.item()? as u64;
        println!("resumed at step {}", self.step);
        Ok(())
    }
}
