//! The caching allocator, and transfers between the host and a device.

use plugbay::{Array, Code, Device, Result, Tensor};

use crate::rig::queue::Queue;
use crate::rig::*;

const MIB: usize = 1 << 20;

fn take(device: &Device, mebibytes: usize) -> Result<Tensor> {
    device.upload(&Array::vector(vec![7u8; mebibytes * MIB]))
}

#[test]
fn the_cache_is_emptied_before_memory_is_reported_short() {
    for own_pool in ["off", "on"] {
        let queue = Queue::new(&[("memory", &(64 * MIB).to_string()), ("own_pool", own_pool)]);
        let device = queue.device("queue:0");
        drop((0..48).map(|_| take(&device, 1).unwrap()).collect::<Vec<_>>());
        assert_eq!(take(&device, 48).unwrap().to_array().unwrap().bytes()[48 * MIB - 1], 7);
        let error = failure(take(&device, 100), &["queue:0", "100", "64"]);
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert_eq!(take(&device, 1).unwrap().to_array().unwrap().bytes()[0], 7);
    }
}

#[test]
fn memory_that_queued_work_holds_is_waited_for_on_every_stream() {
    let queue = Queue::new(&[("memory", &(4 * MIB).to_string()), ("delay_us", "5000")]);
    let device = queue.device("queue:0");
    let other = device.new_stream().unwrap();
    for stream in [&device, &other, &device, &device] {
        drop(take(stream, 3).unwrap());
    }
}

#[test]
fn a_tensor_can_fill_the_whole_device() {
    let queue = Queue::new(&[("memory", &(37 * MIB).to_string())]);
    take(&queue.device("queue:0"), 37).unwrap();
}

#[test]
fn freed_memory_is_used_again_unless_the_device_has_its_own_pool() {
    for (own_pool, allocations, cached) in [("off", 1, MIB as u64), ("on", 10, 0)] {
        let queue = Queue::new(&[("memory", &(8 * MIB).to_string()), ("own_pool", own_pool)]);
        let device = queue.device("queue:0");
        for _ in 0..10 {
            let tensor = take(&device, 1).unwrap();
            assert_eq!(device.memory().unwrap().in_use, MIB as u64);
            drop(tensor);
            device.synchronize().unwrap();
        }
        assert_eq!(queue.journal.count("allocate device"), allocations);
        let memory = device.memory().unwrap();
        assert_eq!((memory.in_use, memory.cached), (0, cached));
        assert_eq!(memory.free, Some(8 * MIB as u64 - cached));
    }
}

#[test]
fn large_transfers_keep_every_byte_with_and_without_pinned_staging() {
    // No power of two divides the length or the pattern's period, so a misplaced piece shows.
    let length = 70 * MIB + 3;
    let sent = Array::vector((0..length).map(|index| (index % 251) as u8).collect::<Vec<_>>());
    for (pinned, memory) in [("on", "pinned"), ("off", "pageable")] {
        let queue = Queue::new(&[("pinned", pinned), ("delay_us", "1000")]);
        let tensor = queue.device("queue:0").upload(&sent).unwrap();
        assert!(tensor.to_array().unwrap() == sent);
        for direction in ["write", "read"] {
            assert_eq!(queue.journal.bytes(&format!("{direction} {memory}")), length);
        }
        assert!(queue.journal.bytes("allocate pinned") < length, "staging memory is not reused");
    }
}

#[test]
fn an_array_may_be_dropped_while_its_upload_is_queued() {
    for pinned in ["on", "off"] {
        let queue = Queue::new(&[("pinned", pinned), ("delay_us", "2000")]);
        let device = queue.device("queue:0");
        let tensors: Vec<_> = (0..20).map(|index| vector(&device, &[index as f32; 500])).collect();
        for (index, tensor) in tensors.iter().enumerate() {
            assert_eq!(floats(tensor), [index as f32; 500]);
        }
    }
}

#[test]
fn scalars_and_empty_tensors_keep_their_rank_and_cause_no_empty_call() {
    let queue = Queue::new(&[("kernels", "all")]);
    let (first, second) = (queue.device("queue:0"), queue.device("queue:1"));
    for shape in [&[][..], &[0], &[2, 0, 3]] {
        let filled = |value: f32| Array::new(shape, vec![value; shape.is_empty().into()]).unwrap();
        let tensor = first.upload(&filled(2.0)).unwrap();
        let sum = add(&first, &tensor, &tensor).to(&second).unwrap();
        assert_eq!(sum.to_array().unwrap(), filled(4.0));
    }
    assert_eq!(queue.journal.count("launch"), 1);
}

#[test]
fn memory_that_an_idle_peer_copied_from_can_be_used_again() {
    let queue = Queue::new(&[("memory", &(4 * MIB).to_string()), ("delay_us", "5000")]);
    let (first, second) = (queue.device("queue:0"), queue.device("queue:1"));
    let copy = take(&first, 3).unwrap().to(&second).unwrap();
    take(&first, 3).unwrap();
    assert_eq!(copy.to_array().unwrap().bytes()[3 * MIB - 1], 7);
}
