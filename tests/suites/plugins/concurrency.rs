//! One runtime, used by several threads at once.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use plugbay::PluginStatus;
use plugbay_tests::isolated;

use crate::rig::queue::Queue;
use crate::rig::*;

const THREADS: usize = 6;

#[test]
fn threads_share_devices_streams_and_tensors() {
    let queue = Queue::new(&[("kernels", "Add"), ("delay_us", "20")]);
    let one = vector(&queue.device("queue:0"), &[1.0; 100]);
    let start = Barrier::new(2 * THREADS);
    thread::scope(|scope| {
        for index in 0..2 * THREADS {
            let (queue, one, start) = (&queue, &one, &start);
            scope.spawn(move || {
                start.wait();
                let device = queue.device(["queue:0", "queue:1", "cpu:0"][index % 3]);
                let device = if index < THREADS { device } else { device.new_stream().unwrap() };
                let mut sum = vector(&device, &[index as f32; 100]);
                for step in 1..=60 {
                    sum = add(&device, &sum, one);
                    if step % 20 == 0 {
                        // The queue has no Abs.
                        sum = device.call("Abs", &[&sum], &[]).unwrap();
                        assert_eq!(floats(&sum), [(index + step) as f32; 100]);
                    }
                }
            });
        }
    });
    // Threads that opened a device at the same moment all ended up with one instance.
    assert_eq!(queue.journal.count("open") - queue.journal.count("close"), 2);
}

#[test]
fn plugins_load_while_the_runtime_is_in_use() {
    let folder = scratch();
    let names: Vec<_> = (0..THREADS).map(|index| format!("late{index}")).collect();
    let libraries: Vec<_> = names.iter().map(|n| c::minimal(n, n).write(&folder, n)).collect();
    let early = c::minimal("early", "early").write(&folder, "early");
    let runtime = &isolated().plugin(early).build().unwrap();
    let (start, loaded) = (&Barrier::new(THREADS + 1), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let device = runtime.device("early").unwrap();
            start.wait();
            loop {
                assert_computes(&device);
                assert_eq!(content(runtime, "early").unwrap(), "early");
                if loaded.load(Relaxed) {
                    break;
                }
            }
        });
        let loaders = names.iter().zip(&libraries).map(|(name, library)| {
            scope.spawn(move || {
                start.wait();
                runtime.load_plugin(library, &[]).unwrap();
                assert_eq!(content(runtime, name).unwrap(), *name);
                assert_computes(&runtime.device(name).unwrap());
            })
        });
        let results: Vec<_> = loaders.collect::<Vec<_>>().into_iter().map(|t| t.join()).collect();
        loaded.store(true, Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
    assert!(libraries.iter().all(|file| report(runtime, file).status == PluginStatus::Loaded));
}

#[test]
fn threads_that_load_one_file_at_once_all_succeed() {
    let folder = scratch();
    let library = c::minimal("wanted", "").write(&folder, "library");
    for _ in 0..50 {
        let (runtime, start) = (isolated().build().unwrap(), Barrier::new(THREADS));
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    start.wait();
                    assert_eq!(runtime.load_plugin(&library, &[]).unwrap(), "wanted");
                });
            }
        });
        assert_eq!(runtime.plugins().iter().filter(|info| info.name == "wanted").count(), 1);
    }
}
