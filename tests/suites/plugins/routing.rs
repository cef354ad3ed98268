//! Which kernel runs an op: the device's, another plugin's, a decomposition's, or the cpu's.

use std::path::{Path, PathBuf};

use plugbay::{Array, Device};
use plugbay_tests::isolated;

use crate::rig::queue::Queue;
use crate::rig::*;

#[test]
fn a_node_that_a_kernel_declines_takes_another_route() {
    let queue = Queue::new(&[("kernels", "MaxPool")]);
    let image = Array::new(&[1, 1, 3, 3], [1f32, 9., 2., 3., 4., 8., 5., 7., 6.]).unwrap();
    let pool = |device: &Device, dilation: i64| {
        let attributes =
            [("kernel_shape", vec![2, 2].into()), ("dilations", vec![dilation; 2].into())];
        let pooled =
            device.call("MaxPool", &[&device.upload(&image).unwrap()], &attributes).unwrap();
        assert_eq!(pooled.device().name(), device.name());
        floats(&pooled)
    };
    let device = queue.device("queue:0");
    // Twice, since the second round takes the remembered routes.
    for round in 1..=2 {
        for device in [&device, &queue.device("cpu:0")] {
            assert_eq!(pool(device, 1), [9.0, 9.0, 7.0, 8.0]);
            assert_eq!(pool(device, 2), [6.0]);
        }
        assert_eq!(
            (queue.journal.count("launch MaxPool"), device.fallbacks()),
            (round, round as u64)
        );
    }
}

#[test]
fn a_type_that_a_kernel_does_not_list_falls_back() {
    let queue = Queue::new(&[("kernels", "Add")]);
    let device = queue.device("queue:0");
    assert_computes(&device);
    let wide = device.upload(&Array::vector([0.25f64])).unwrap();
    assert_eq!(add(&device, &wide, &wide).to_array().unwrap(), Array::vector([0.5f64]));
    assert_eq!((queue.journal.count("launch Add"), device.fallbacks()), (1, 1));
}

#[test]
fn an_op_is_decomposed_into_the_devices_primitives_before_it_falls_back() {
    for (kernels, fallbacks) in [("all", 0), ("", 1)] {
        let queue = Queue::new(&[("kernels", kernels)]);
        let device = queue.device("queue:0");
        let logs = Array::new(&[2, 2], [1f32, 3., 8., 2.].map(f32::ln)).unwrap();
        let shares = device.call("Softmax", &[&device.upload(&logs).unwrap()], &[]).unwrap();
        for (got, expected) in floats(&shares).into_iter().zip([0.25, 0.75, 0.8, 0.2]) {
            assert!((got - expected).abs() < 1e-6, "{got} is not {expected}");
        }
        assert_eq!(device.fallbacks(), fallbacks);
    }
}

#[test]
fn a_kernel_that_cannot_follow_strides_gets_contiguous_inputs() {
    for kernels in ["Sub,Copy", "Sub"] {
        let queue = Queue::new(&[("kernels", kernels)]);
        let device = queue.device("queue:0");
        let column = device.upload(&Array::new(&[2, 1], [10f32, 20.]).unwrap()).unwrap();
        let difference = device.call("Sub", &[&column, &vector(&device, &[1., 2.])], &[]).unwrap();
        assert_eq!(floats(&difference), [9., 8., 19., 18.]);
    }
}

/// A plugin with kernels that give `100 - x` for Neg.
fn negate(folder: impl AsRef<Path>) -> PathBuf {
    c::fixture("negate.c").text("NAME", "negate").define("MARK", "100").write(folder, "negate.so")
}

fn negated(device: &Device) -> Vec<f32> {
    floats(&device.call("Neg", &[&vector(device, &[1.0, 2.0])], &[]).unwrap())
}

#[test]
fn a_named_plugins_kernel_runs_on_the_cpu_through_host_memory() {
    let folder = scratch();
    let cpu = isolated().plugin(negate(&folder)).build().unwrap().device("cpu").unwrap();
    assert_eq!(negated(&cpu), [99.0, 98.0]);
    // It lists only float32, so other types stay with the cpu's own kernel.
    let integers = cpu.call("Neg", &[&cpu.upload(&Array::scalar(1i32)).unwrap()], &[]).unwrap();
    assert_eq!(integers.to_array().unwrap(), Array::scalar(-1i32));
}

#[test]
fn another_plugins_kernel_runs_through_a_native_interface_in_either_load_order() {
    let folder = scratch();
    let library = negate(&folder);
    let (before, after) = (Queue::on(isolated().plugin(&library), &[]), Queue::new(&[]));
    assert_eq!(negated(&after.device("queue:0")), [-1.0, -2.0]);
    after.runtime.load_plugin(&library, &[]).unwrap();
    for queue in [before, after] {
        let device = queue.device("queue:0");
        let fallbacks = device.fallbacks();
        assert_eq!((negated(&device), device.fallbacks()), (vec![99.0, 98.0], fallbacks));
        // The device itself checks that the launch came between enter and leave.
        assert_eq!(queue.journal.count("launch native"), 1);
    }
}
