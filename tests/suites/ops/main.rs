//! Eager ops, their routes, and plans that are run many times.

mod eager;
mod loops;
mod plans;

use plugbay::{Array, Device, Element, Tensor};
use plugbay_tests::{built, isolated};

fn cpu() -> Device {
    isolated().build().unwrap().device("cpu").unwrap()
}

/// The asynchronous test double, with these kernels.
fn queue(kernels: &str) -> Device {
    let builder = isolated().plugin(built("libplugbay_fixture_queue.so"));
    builder.option("queue", "kernels", kernels).build().unwrap().device("queue").unwrap()
}

fn tensor<T: Element>(device: &Device, shape: &[i64], values: &[T]) -> Tensor {
    device.upload(&Array::new(shape, values).unwrap()).unwrap()
}

fn values<T: Element>(tensor: &Tensor) -> Vec<T> {
    tensor.to_array().unwrap().to_vec().unwrap()
}
