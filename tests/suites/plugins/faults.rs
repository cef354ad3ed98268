//! Errors that come late: bad data, and a lost device.

use plugbay::{Array, Device, Result, Tensor};

use crate::rig::queue::Queue;
use crate::rig::*;

/// Runs `check` on the cpu, on the queue's own kernels, and on the queue by fallback.
fn on_every_device(check: impl Fn(&Device)) {
    for (name, kernels) in [("cpu:0", ""), ("queue:0", "all"), ("queue:0", "")] {
        let queue = Queue::new(&[("kernels", kernels)]);
        let device = queue.device(name);
        check(&device);
        assert_eq!(queue.journal.count("launch") > 0, kernels == "all");
        assert_computes(&device);
    }
}

/// Picks one of three rows.
fn gather(device: &Device, index: i64) -> Result<Tensor> {
    let rows = device.upload(&Array::new(&[3, 2], [1f32, 2., 3., 4., 5., 6.])?)?;
    device.call("Gather", &[&rows, &device.upload(&Array::scalar(index))?], &[])
}

#[test]
fn an_index_out_of_range_is_an_error_and_a_negative_one_counts_from_the_end() {
    on_every_device(|device| {
        for index in [3, -4, i64::MAX, i64::MIN] {
            failure(gather(device, index).and_then(|row| row.to_array()), &["Gather", "index"]);
            assert_eq!(floats(&gather(device, -1).unwrap()), [5.0, 6.0]);
        }
    });
}

#[test]
fn an_integer_division_by_zero_is_an_error() {
    on_every_device(|device| {
        let divide = |by: [i32; 3]| {
            let dividend = device.upload(&Array::vector([7, -7, i32::MIN]))?;
            device.call("Div", &[&dividend, &device.upload(&Array::vector(by))?], &[])?.to_array()
        };
        failure(divide([2, 0, 1]), &["Div", "zero"]);
        assert_eq!(divide([2, 2, -1]).unwrap(), Array::vector([3, -3, i32::MIN]));
    });
}

#[test]
fn a_late_fault_spoils_only_the_results_that_depend_on_it() {
    let queue = Queue::new(&[("kernels", "all"), ("delay_us", "2000")]);
    let device = queue.device("queue:0");
    let data = vector(&device, &[1.0, 2.0, 3.0]);
    let index = device.upload(&Array::vector([3i64])).unwrap();

    let first = add(&device, &data, &data);
    let second = device.call("Gather", &[&first, &index], &[]).unwrap();
    let third = add(&device, &second, &first);
    let apart = add(&device, &first, &data);
    assert_eq!(queue.journal.count("wait"), 0, "a kernel that can fault must not force a wait");

    for spoilt in [&third, &second, &third] {
        let error = failure(spoilt.to_array(), &["Gather", "index"]);
        assert!(!error.is_device_lost());
    }
    assert_eq!((floats(&first), floats(&apart)), (vec![2.0, 4.0, 6.0], vec![3.0, 6.0, 9.0]));
}

#[test]
fn a_fault_follows_its_data_through_views_streams_devices_and_fallback() {
    let queue = Queue::new(&[("kernels", "all"), ("delay_us", "1000")]);
    let device = queue.device("queue:0");
    type Route<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;
    let routes: [Route; 6] = [
        &|bad| device.call("Transpose", &[bad], &[]),
        &|bad| device.call("Concat", &[bad, bad], &[("axis", 0.into())]),
        &|bad| device.new_stream()?.call("Exp", &[bad], &[]),
        &|bad| bad.to(&queue.device("queue:1")),
        &|bad| bad.to(&queue.device("cpu:0")),
        &|bad| device.call("Sin", &[bad], &[]),
    ];
    for route in routes {
        let bad = gather(&device, 3).unwrap();
        failure(route(&bad).and_then(|result| result.to_array()), &["Gather"]);
    }
}

#[test]
fn faults_that_nobody_reads_harm_nothing() {
    let queue = Queue::new(&[("kernels", "all"), ("delay_us", "0")]);
    let device = queue.device("queue:0");
    // Enough that the memory of the results and of the fault words is used again.
    for _ in 0..1500 {
        drop(gather(&device, 3).unwrap());
        assert_eq!(floats(&gather(&device, 0).unwrap()), [1.0, 2.0]);
    }
    drop(gather(&device, 3).unwrap());
}

#[test]
fn a_fault_word_that_stayed_clear_is_not_uploaded_again() {
    let queue = Queue::new(&[("kernels", "all"), ("delay_us", "0")]);
    let device = queue.device("queue:0");
    let data = vector(&device, &[1.0, 2.0, 3.0]);
    let index = device.upload(&Array::vector([2i64])).unwrap();
    let writes = || {
        assert_eq!(floats(&device.call("Gather", &[&data, &index], &[]).unwrap()), [3.0]);
        queue.journal.count("write")
    };
    assert_eq!([writes(), writes(), writes()], [3; 3], "two inputs and one word");
}

#[test]
fn a_lost_device_fails_for_good_and_is_still_released() {
    let queue = Queue::new(&[("kernels", "all"), ("lose_on", "Exp"), ("delay_us", "2000")]);
    let device = queue.device("queue:0");
    let other_stream = device.new_stream().unwrap();
    let before = vector(&device, &[1.0, 2.0]);
    let fatal = device.call("Exp", &[&before], &[]).unwrap();
    let after = other_stream.call("Add", &[&fatal, &before], &[]);

    let lost =
        |result: Result<()>| assert!(failure(result, &["fell off the bus"]).is_device_lost());
    lost(after.and_then(|after| after.to_array()).map(drop));
    lost(before.to_array().map(drop));
    lost(device.synchronize());
    lost(device.upload(&Array::scalar(1f32)).map(drop));
    lost(device.call("Add", &[&before, &before], &[]).map(drop));
    lost(fatal.to(&queue.device("queue:1")).and_then(|moved| moved.to_array()).map(drop));
    assert_computes(&queue.device("queue:1"));
    assert_computes(&queue.device("cpu:0"));
}

#[test]
fn losing_a_device_in_a_transfer_never_gives_wrong_bytes() {
    for work in ["write", "read"] {
        let queue = Queue::new(&[("lose_on", work)]);
        let sent = queue.device("queue:0").upload(&Array::vector(vec![1u8; 20 << 20]));
        let error = failure(sent.and_then(|tensor| tensor.to_array()), &["queue:0"]);
        assert!(error.is_device_lost());
    }
}
