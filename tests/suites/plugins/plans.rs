//! One plan for all the threads and streams that call a function on a device.

use std::sync::Barrier;
use std::thread;

use plugbay::{Array, DType, Device, Function, Tensor, ValueInfo};

use crate::rig::queue::Queue;
use crate::rig::*;

const LENGTH: usize = 1000;

/// Adds a weight of sevens to its input, twice.
fn adder(queue: &Queue) -> Function {
    let cpu = queue.device("cpu");
    let weight = cpu.upload(&Array::vector(vec![7.0_f32; LENGTH])).unwrap();
    let x = ValueInfo::new("x", DType::F32, [LENGTH as i64]);
    Function::trace(&cpu, &[x], &["y"], |x| Ok(vec![(&x[0] + &weight + &weight)?])).unwrap()
}

fn call(function: &Function, device: &Device, value: f32) -> Tensor {
    function.call(device, &[&vector(device, &[value; LENGTH])]).unwrap().remove(0)
}

/// How many weights and inputs have gone to the device.
fn uploads(queue: &Queue) -> usize {
    queue.journal.bytes("write pinned") / (4 * LENGTH)
}

#[test]
fn of_the_threads_that_make_a_first_call_together_only_one_plans() {
    let queue = Queue::new(&[("kernels", "all"), ("delay_us", "2000")]);
    let (device, function, start) = (queue.device("queue:0"), adder(&queue), Barrier::new(8));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                assert_eq!(floats(&call(&function, &device, 1.0)), [15.0; LENGTH]);
            });
        }
    });
    assert_eq!(uploads(&queue), 8 + 1);
}

#[test]
fn streams_share_a_plan_and_each_has_its_own_recording() {
    let queue = Queue::new(&[("kernels", "all"), ("record", "on"), ("delay_us", "500")]);
    let (first, function) = (queue.device("queue:0"), adder(&queue));
    let streams = [first.new_stream().unwrap(), first.new_stream().unwrap(), first];
    let run = |number: usize| call(&function, &streams[number % 3], number as f32);
    let results: Vec<_> = (0..30).map(run).collect();
    // Their work is still queued when the weight's owner goes.
    drop(function);
    for (number, result) in results.iter().enumerate() {
        assert_eq!(result.device(), &streams[number % 3]);
        assert_eq!(floats(result), [number as f32 + 14.0; LENGTH]);
    }
    assert_eq!((uploads(&queue), queue.journal.count("begin")), (30 + 1, 3));
}

#[test]
fn a_stream_may_go_before_the_function_that_it_ran() {
    let queue = Queue::new(&[("kernels", "all"), ("record", "on")]);
    let (first, function) = (queue.device("queue:0"), adder(&queue));
    for _ in 0..20 {
        let stream = first.new_stream().unwrap();
        for value in 0..5 {
            assert_eq!(
                floats(&call(&function, &stream, value as f32)),
                [value as f32 + 14.0; LENGTH]
            );
        }
    }
}

#[test]
fn a_dropped_function_leaves_nothing_on_the_streams_that_ran_it() {
    let queue = Queue::new(&[("kernels", "all"), ("record", "on")]);
    let (cpu, first) = (queue.device("cpu"), queue.device("queue:0"));
    // Its sizes are a constant of each shape, which the first stream to see that shape uploads.
    let add_size = |x: &[Tensor]| Ok(vec![(&x[0] + x[0].sizes()?.cast(DType::F32))?]);
    let x = ValueInfo::new("x", DType::F32, ["n"]);
    let function = Function::trace(&cpu, &[x], &["y"], add_size).unwrap();
    let streams = [0, 1, 2].map(|_| first.new_stream().unwrap());
    for (stream, length) in [(0, 2), (1, 3), (1, 2), (0, 3), (2, 2), (2, 2)] {
        let (stream, x) = (&streams[stream], vec![1.0; length]);
        let y = function.call(stream, &[&vector(stream, &x)]).unwrap();
        assert_eq!(floats(&y[0]), vec![1.0 + length as f32; length]);
    }
    // Two go first, each holding the other's constant. The third stays, and is idle.
    let [a, b, _idle] = streams;
    drop((a, b));
    drop(function);
    first.synchronize().unwrap();
    assert_eq!(first.memory().unwrap().in_use, 0);
}
