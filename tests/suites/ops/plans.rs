//! One plan, run on many shapes and from many threads.

use std::path::Path;
use std::thread;

use plugbay::{Device, Model, Plan, PlanOptions, formats};
use plugbay_tests::isolated;

use crate::{cpu, queue, tensor, values};

/// The digit classifier, and one image of each digit in order.
fn digits(device: &Device) -> (Plan, Vec<f32>) {
    let runtime = isolated().build().unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/digits");
    let model = Model::load(&runtime, folder.join("model.onnx")).unwrap();
    let images = formats::read_tensors(runtime.files(), folder.join("images.npy")).unwrap();
    (model.plan(device, &PlanOptions::default()).unwrap(), images[0].1.to_vec().unwrap())
}

/// Classifies `count` images, from the one of the digit `first` on, and checks the answers.
fn classify(plan: &Plan, device: &Device, images: &[f32], first: usize, count: usize) {
    let pixels: Vec<_> = images.iter().copied().cycle().skip(first * 64).take(count * 64).collect();
    let input = tensor(device, &[count as i64, 8, 8], &pixels);
    let outputs = plan.run(&[("images", input.clone())]).unwrap();
    let labels: Vec<_> = (first..first + count).map(|digit| digit as i64 % 10).collect();
    assert_eq!(values::<i64>(&outputs[0].1), labels);
    assert_eq!(values::<f32>(&input), pixels, "a run must not overwrite its input");
}

#[test]
fn threads_share_a_plan_over_more_shapes_than_it_remembers() {
    for device in [cpu(), queue("Copy,Add,Sub,Div,Exp,Max,ReduceMax,ReduceSum,MatMul")] {
        let (plan, images) = digits(&device);
        thread::scope(|scope| {
            for first in 0..4 {
                let (plan, device, images) = (&plan, &device, &images);
                scope.spawn(move || {
                    (0..40)
                        .chain(30..40)
                        .for_each(|count| classify(plan, device, images, first, count))
                });
            }
        });
    }
}

#[test]
fn runs_after_the_second_take_no_more_memory_and_a_dropped_plan_frees_its_weights() {
    let device = cpu();
    let (plan, images) = digits(&device);
    // The second makes the arena.
    (0..2).for_each(|first| classify(&plan, &device, &images, first, 10));
    let after_two = device.memory().unwrap();
    (0..20).for_each(|first| classify(&plan, &device, &images, first, 10));
    assert_eq!(device.memory().unwrap(), after_two);
    assert!(after_two.in_use > 0 && after_two.cached > 0);
    drop(plan);
    device.release_cached_memory().unwrap();
    let at_end = device.memory().unwrap();
    assert_eq!((at_end.in_use, at_end.cached), (0, 0));
}
