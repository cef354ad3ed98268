//! The order of work across streams and devices. The queue device reports any race as a violation.

use plugbay::{Device, Tensor};

use crate::rig::queue::Queue;
use crate::rig::*;

const SLOW: [(&str, &str); 2] = [("kernels", "all"), ("delay_us", "2000")];

/// Queues `steps` additions, whose result is `steps + 1` in each of 64 elements.
fn count_up(device: &Device, steps: usize) -> Tensor {
    let one = vector(device, &[1.0; 64]);
    (0..steps).fold(one.clone(), |sum, _| add(device, &sum, &one))
}

#[test]
fn queueing_work_does_not_wait_for_it() {
    let queue = Queue::new(&SLOW);
    let sum = count_up(&queue.device("queue:0"), 20);
    assert_eq!((queue.journal.count("launch Add"), queue.journal.count("wait")), (20, 0));
    assert_eq!(floats(&sum), [21.0; 64]);
}

#[test]
fn a_stream_waits_on_the_device_for_what_another_produces() {
    let queue = Queue::new(&SLOW);
    let first = queue.device("queue:0");
    let second = first.new_stream().unwrap();
    let produced = count_up(&first, 10);
    let doubled = add(&second, &produced, &produced);
    let back = add(&first, &doubled, &produced);
    assert_eq!((queue.journal.count("wait"), queue.journal.count("copy")), (0, 0));
    assert_eq!(floats(&back), [33.0; 64]);
}

#[test]
fn memory_that_another_stream_still_reads_is_not_used_again() {
    let queue = Queue::new(&SLOW);
    let first = queue.device("queue:0");
    let second = first.new_stream().unwrap();
    let shared = vector(&first, &[100.0; 64]);
    let sum = add(&second, &count_up(&second, 20), &shared);
    drop(shared);
    first.synchronize().unwrap();
    let _overwriting: Vec<_> = (0..4).map(|_| vector(&first, &[-1.0; 64])).collect();
    assert_eq!(floats(&sum), [121.0; 64]);
}

#[test]
fn memory_that_one_stream_freed_is_not_used_early_by_another() {
    let queue = Queue::new(&SLOW);
    let first = queue.device("queue:0");
    let second = first.new_stream().unwrap();
    drop(count_up(&first, 20));
    let kept: Vec<_> = (0..4).map(|_| vector(&second, &[5.0; 64])).collect();
    first.synchronize().unwrap();
    kept.iter().for_each(|tensor| assert_eq!(floats(tensor), [5.0; 64]));
}

#[test]
fn tensors_streams_and_the_runtime_can_be_dropped_with_work_queued() {
    for own_pool in ["off", "on"] {
        let queue = Queue::new(&[SLOW[0], SLOW[1], ("own_pool", own_pool)]);
        let device = queue.device("queue:0");
        let orphan = count_up(&device.new_stream().unwrap(), 10);
        assert_eq!(floats(&add(&device, &orphan, &orphan)), [22.0; 64]);
        drop(count_up(&device.new_stream().unwrap(), 10));
        drop(count_up(&device, 10));
    }
}

#[test]
fn a_copy_between_devices_is_direct_if_the_plugin_can_and_else_goes_through_the_host() {
    for (peer, direct, through_host) in [("on", 1, 0), ("off", 0, 1)] {
        let queue = Queue::new(&[SLOW[0], SLOW[1], ("peer", peer)]);
        let (source, target) = (queue.device("queue:0"), queue.device("queue:1"));
        let busy = count_up(&target, 30);
        let moved = count_up(&source, 10).to(&target).unwrap();
        assert_eq!(queue.journal.count("copy peer"), direct);
        assert_eq!(queue.journal.count("read"), through_host);
        // The source has been dropped, and its memory must outlast the copy.
        let _overwriting: Vec<_> = (0..4).map(|_| vector(&source, &[-1.0; 64])).collect();
        assert_eq!(moved.device().name(), "queue:1");
        assert_eq!(floats(&add(&target, &moved, &busy)), [42.0; 64]);
    }
}

#[test]
fn a_strided_view_moves_between_any_two_devices() {
    for kernels in ["", "Copy"] {
        let queue = Queue::new(&[("kernels", kernels)]);
        let devices = ["cpu:0", "queue:0", "queue:1"].map(|name| queue.device(name));
        let matrix = plugbay::Array::new(&[2, 3], [1f32, 2., 3., 4., 5., 6.]).unwrap();
        for source in &devices {
            let view = source.call("Transpose", &[&source.upload(&matrix).unwrap()], &[]).unwrap();
            for target in &devices {
                assert_eq!(floats(&view.to(target).unwrap()), [1., 4., 2., 5., 3., 6.]);
            }
        }
    }
}
