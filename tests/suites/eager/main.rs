//! Computing and training from Rust: eager ops, placement, tapes, functions, wrappers and checkpoints.

mod checkpoints;
mod functions;
mod gradients;
mod memory;
mod methods;
mod parallel;
mod placement;
mod tapes;
mod wrappers;

use plugbay::{Device, Error, Result, Runtime, RuntimeBuilder, Tensor};
use plugbay_tests::{built, isolated};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits");

fn cpu() -> Device {
    isolated().build().unwrap().device("cpu").unwrap()
}

/// A runtime with the asynchronous test double, whose devices are `queue:0` and `queue:1`.
fn with_queue(options: &[(&str, &str)]) -> RuntimeBuilder {
    let builder = isolated().plugin(built("libplugbay_fixture_queue.so"));
    let builder = builder.option("queue", "kernels", "all").option("queue", "delay_us", "10");
    options.iter().fold(builder, |builder, (key, value)| builder.option("queue", key, value))
}

/// `cpu:0`, `queue:0` and `queue:1`.
fn devices(runtime: &Runtime) -> [Device; 3] {
    ["cpu", "queue:0", "queue:1"].map(|name| runtime.device(name).unwrap())
}

fn three() -> [Device; 3] {
    devices(&with_queue(&[]).build().unwrap())
}

fn vector(device: &Device, values: &[f32]) -> Tensor {
    device.tensor_of(&[values.len() as i64], values).unwrap()
}

#[track_caller]
fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[track_caller]
fn assert_close(got: &Tensor, wanted: &Tensor, tolerance: f64, what: &str) {
    assert_eq!(got.shape(), wanted.shape(), "{what}");
    let [got, wanted] = [got, wanted].map(|tensor| tensor.to_array().unwrap().to_f64());
    for (a, b) in got.iter().zip(&wanted) {
        assert!((a - b).abs() <= tolerance * b.abs().max(1.0), "{what}: {got:?} is not {wanted:?}");
    }
}

/// The error, which must mention each of `parts`.
#[track_caller]
fn failure<T>(result: Result<T>, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected an error that mentions {parts:?}") };
    parts.iter().for_each(|part| {
        assert!(error.to_string().contains(part), "{part:?} is missing from: {error}")
    });
    error
}
