//! Forking, as data loaders do. Each test runs in a process of its own, so that the fork copies no
//! other test's locks.

use std::fs;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use plugbay::{Array, Code, Device, Result};
use plugbay_tests::isolated;

use crate::rig::queue::{self, Queue};
use crate::rig::*;

/// Runs `body` in a forked child, and says how that ended: 0 if well.
fn forked(body: impl FnOnce()) -> i32 {
    // SAFETY: the child leaves through `_exit`, and the alarm turns a hang into a failure.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    }
}

/// An op that is large enough to use the host's pool.
fn assert_computes_in_parallel(cpu: &Device) {
    let ones = cpu.upload(&Array::new(&[256, 256], vec![1f32; 1 << 16]).unwrap()).unwrap();
    let product = cpu.call("MatMul", &[&ones, &ones], &[]).unwrap();
    assert!(floats(&product).iter().all(|&value| value == 256.0));
}

#[test]
fn the_cpu_keeps_working_in_a_child_even_if_another_thread_was_using_it() {
    child::run(
        |_, _| (),
        |_| {
            let runtime = isolated().threads(NonZeroUsize::new(3).unwrap()).build().unwrap();
            let cpu = runtime.device("cpu").unwrap();
            let inherited = vector(&cpu, &[1.0, 2.0]);
            assert_computes_in_parallel(&cpu);
            let in_child = || {
                assert_eq!(floats(&add(&cpu, &inherited, &inherited)), [2.0, 4.0]);
                assert_computes_in_parallel(&cpu);
                assert_computes(&runtime.device("cpu").unwrap());
            };
            let stop = AtomicBool::new(false);
            let failed = thread::scope(|scope| {
                scope.spawn(|| {
                    while !stop.load(Relaxed) {
                        (0..200).for_each(|_| drop(add(&cpu, &inherited, &inherited)));
                        assert_computes_in_parallel(&cpu);
                    }
                });
                let failed = (0..100).map(|_| forked(in_child)).find(|&status| status != 0);
                stop.store(true, Relaxed);
                failed
            });
            assert_eq!(failed, None);
        },
    );
}

#[test]
fn a_child_cannot_use_inherited_queue_handles_but_can_open_the_device_again() {
    child::run(
        |sandbox, _| {
            // Where the rig looks for it, seen from the child's executable.
            fs::hard_link(queue::library(), sandbox.join("libplugbay_fixture_queue.so")).unwrap();
        },
        |_| {
            let queue = Queue::new(&[("kernels", "Add"), ("delay_us", "5000")]);
            let device = queue.device("queue:0");
            let one = vector(&device, &[1.0]);
            let sum = (0..10).fold(one.clone(), |sum, _| add(&device, &sum, &one));
            let mut inherited = Some((device, sum, one));

            let status = forked(|| {
                let (device, sum, one) = inherited.take().unwrap();
                let refused = |result: Result<()>| {
                    assert_eq!(failure(result, &["fork"]).code(), Code::FailedPrecondition);
                };
                let (cpu, reopened) = (queue.device("cpu:0"), queue.device("queue:0"));
                refused(sum.to_array().map(drop));
                refused(sum.to(&cpu).map(drop));
                refused(device.upload(&Array::scalar(1f32)).map(drop));
                refused(device.call("Add", &[&one, &one], &[]).map(drop));
                refused(device.new_stream().map(drop));
                refused(device.synchronize());
                refused(device.memory().map(drop));
                refused(reopened.call("Add", &[&one, &one], &[]).map(drop));
                drop((device, sum, one));
                assert_eq!((queue.journal.count("free"), queue.journal.count("close")), (0, 0));

                assert_computes(&reopened);
                drop((cpu, reopened));
                // SAFETY: the child ends next, so the original is never dropped.
                drop(unsafe { std::ptr::read(&queue.runtime) });
            });
            assert_eq!(status, 0);
            // The child closed its own instance, and not the parent's.
            assert_eq!((queue.journal.count("open"), queue.journal.count("close")), (2, 1));
            let (device, sum, one) = inherited.unwrap();
            assert_eq!(floats(&add(&device, &sum, &one)), [12.0]);
        },
    );
}
