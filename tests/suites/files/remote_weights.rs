//! Weights that are downloaded while a model is planned.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use plugbay::fs::Capabilities;
use plugbay::{
    Cancellation, Code, Device, Error, Model, Plan, PlanOptions, Result, Route, Runtime,
};
use plugbay_tests::{built, isolated};

use crate::doubles::{Store, cloud, link};
use crate::encode::{external, inline, model, node, output};
use crate::scratch::{pattern, refused};
use crate::{heap, own_process};

const MIB: usize = 1 << 20;

fn setting() -> (Runtime, Arc<Store>) {
    let runtime = isolated().plugin(built("libplugbay_fixture_queue.so")).build().unwrap();
    let store = link(&runtime, cloud() | Capabilities::PINNED_READS, &[]);
    (runtime, store)
}

fn plan(model: &Model, device: &Device) -> Result<Plan> {
    model.plan(device, &PlanOptions::default())
}

fn outputs(plan: &Plan) -> Vec<Vec<u8>> {
    let outputs = plan.run(&[]).unwrap();
    outputs.iter().map(|(_, tensor)| tensor.to_array().unwrap().bytes().to_vec()).collect()
}

/// A model whose outputs are its weights, each a row that is transposed into a column.
fn transposing(count: usize, weight: impl Fn(&str, usize) -> Vec<u8>) -> Vec<u8> {
    let parts = |index| {
        let (name, result) = (format!("w{index}"), format!("y{index}"));
        [node("Transpose", &[&name], &result), weight(&name, index), output(&result)].concat()
    };
    model(&Vec::from_iter((0..count).map(parts)))
}

/// Stores a model whose weights of `size` bytes start `step` apart in one file, and gives that file.
fn put_external(store: &Store, count: usize, size: usize, step: usize) -> Vec<u8> {
    let weight = |name: &str, index| external(name, &[1, size / 4], "w.bin", index * step);
    let data = pattern((count - 1) * step + size);
    store.put("m.onnx", transposing(count, weight));
    store.put("w.bin", &data);
    data
}

#[test]
fn weight_files_are_opened_at_once_and_read_at_once() {
    let ((runtime, store), data) = (setting(), pattern(8 * MIB));
    data.chunks(MIB).enumerate().for_each(|(index, part)| store.put(format!("w{index}"), part));
    store.put("m.onnx", transposing(8, |name, _| external(name, &[1, MIB / 4], name, 0)));
    store.gather("open_reader", 1..9);
    let model = Model::load(&runtime, "mem://b/m.onnx").unwrap();
    store.gather("read_ranges", 0..8);
    assert!(outputs(&plan(&model, &runtime.device("cpu").unwrap()).unwrap()).concat() == data);
}

#[test]
fn one_large_weight_comes_in_parallel_ranges_of_the_version_that_was_loaded() {
    let (runtime, store) = setting();
    let data = put_external(&store, 1, 30 * MIB + 4, 0);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&seen);
    let progress = move |bytes, total| noted.lock().unwrap().push((bytes, total));
    let model = Model::load_with(runtime.files(), "mem://b/m.onnx", progress).unwrap();
    store.put("w.bin", "replaced");
    for device in ["cpu", "queue"] {
        seen.lock().unwrap().clear();
        store.gather("read_ranges", 0..8);
        assert!(outputs(&plan(&model, &runtime.device(device).unwrap()).unwrap())[0] == data);
        let (seen, total) = (seen.lock().unwrap(), data.len() as u64);
        assert!(seen.len() == 8 && seen.is_sorted() && seen[7] == (total, total), "{seen:?}");
    }
}

#[test]
fn small_weights_share_a_request() {
    let (runtime, store) = setting();
    let data = put_external(&store, 200, 1024, 1024);
    let model = Model::load(&runtime, "mem://b/m.onnx").unwrap();
    store.take_calls();
    assert!(outputs(&plan(&model, &runtime.device("cpu").unwrap()).unwrap()).concat() == data);
    assert_eq!(store.take_calls(), ["read_ranges"]);
}

#[test]
fn weights_go_to_the_device_during_the_download_and_are_then_freed() {
    own_process::run(|| {
        let ((runtime, store), size) = (setting(), 4 * MIB);
        let (data, device) = (put_external(&store, 80, size, 4), runtime.device("queue").unwrap());
        let model = Model::load(&runtime, "mem://b/m.onnx").unwrap();
        let (watched, most_on_device) = (device.clone(), Arc::new(AtomicUsize::new(0)));
        let noted = Arc::clone(&most_on_device);
        store.on_call(move |_| Ok(_ = noted.fetch_max(watched.memory()?.in_use as usize, SeqCst)));

        let (planned, peak, left) = heap::measure(|| plan(&model, &device).unwrap());
        assert!(most_on_device.load(SeqCst) > 160 * MIB, "the last request came too early");
        assert!(peak < 170 && left < 20, "of 320 MiB, {peak} were held and {left} kept");
        for (index, (_, tensor)) in planned.run(&[]).unwrap().iter().enumerate() {
            assert!(tensor.to_array().unwrap().bytes() == &data[4 * index..][..size]);
        }
    });
}

#[test]
fn weights_inside_a_model_are_freed_too_and_fetched_again_for_another_plan() {
    own_process::run(|| {
        let ((runtime, store), data) = (setting(), pattern(64 * MIB));
        let part = |index: usize| &data[index * 2 * MIB..][..2 * MIB];
        store
            .put("m.onnx", transposing(32, |name, index| inline(name, &[1, MIB / 2], part(index))));
        let ((model, planned), peak, left) = heap::measure(|| {
            let model = Model::load(&runtime, "mem://b/m.onnx").unwrap();
            let planned = plan(&model, &runtime.device("queue").unwrap()).unwrap();
            (model, planned)
        });
        assert!(peak < 90 && left < 20, "of 64 MiB, {peak} were held and {left} kept");
        assert_eq!(store.count("read_ranges"), 0);
        assert!(outputs(&planned).concat() == data);

        store.put("m.onnx", "replaced");
        assert!(outputs(&plan(&model, &runtime.device("cpu").unwrap()).unwrap()).concat() == data);
    });
}

#[test]
fn placing_a_model_fetches_only_the_weights_that_decide_it() {
    let (runtime, store) = setting();
    put_external(&store, 4, MIB, MIB);
    let (cpu, options) = (runtime.device("cpu").unwrap(), PlanOptions::default());
    let loaded = Model::load(&runtime, "mem://b/m.onnx").unwrap();
    store.take_calls();
    let nodes = loaded.placement(&cpu, &options).unwrap();
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| node.route)), [Route::Folded; 4]);
    assert_eq!(store.take_calls(), [""; 0]);

    store.put("start", 9_i32.to_le_bytes());
    let parts = [
        external("w", &[10], "w.bin", 0),
        external("start", &[1], "start", 0),
        inline("end", &[1], &10_i32.to_le_bytes()),
        node("Slice", &["w", "start", "end"], "y"),
        output("y"),
    ];
    store.put("m.onnx", model(&parts));
    let loaded = Model::load(&runtime, "mem://b/m.onnx").unwrap();
    store.take_calls();
    loaded.placement(&cpu, &options).unwrap();
    assert_eq!(store.take_calls(), ["read_ranges"]);
    assert_eq!(outputs(&plan(&loaded, &cpu).unwrap()), [&pattern(40)[36..]]);
}

#[test]
fn a_failure_at_any_call_is_an_error_and_never_a_wrong_weight() {
    for n in 0.. {
        let ((runtime, store), data) = (setting(), pattern(3 * MIB));
        let weight = |name: &str, index| match index {
            0 => inline(name, &[1, MIB / 2], &data[..2 * MIB]),
            _ => external(name, &[1, MIB / 8], "w.bin", (3 + index) * MIB / 2),
        };
        store.put("m.onnx", transposing(3, weight));
        store.put("w.bin", &data);
        store.fail_call(n);
        let cpu = runtime.device("cpu").unwrap();
        match Model::load(&runtime, "mem://b/m.onnx").and_then(|model| plan(&model, &cpu)) {
            Ok(planned) => return assert!(n > 8 && outputs(&planned).concat() == data, "call {n}"),
            failed => refused(failed.map(drop), Code::Unavailable, "was made to fail"),
        }
    }
}

#[test]
fn a_download_can_be_cancelled_and_a_failed_one_tried_again() {
    let ((runtime, store), stop) = (setting(), Cancellation::default());
    let (data, cpu) = (put_external(&store, 2, MIB, MIB), runtime.device("cpu").unwrap());
    let files = runtime.files().with_cancellation(stop.clone());
    let model = Model::load_with(&files, "mem://b/m.onnx", |_, _| {}).unwrap();
    store.on_call(|_| Err(Error::new(Code::Aborted, "replaced")));
    refused(plan(&model, &cpu).map(drop), Code::Aborted, "weight \"w0\": mem://b/w.bin");
    store.on_call(|_| Ok(()));
    assert!(outputs(&plan(&model, &cpu).unwrap()).concat() == data);
    stop.cancel();
    refused(plan(&model, &cpu).map(drop), Code::Cancelled, "cancelled");
}

#[test]
fn a_wrong_remote_file_is_named_for_what_it_is() {
    let (runtime, store) = setting();
    let data = put_external(&store, 2, MIB, MIB);
    let load = || Model::load(&runtime, "mem://b/m.onnx").map(drop);
    store.put("w.bin", &data[..MIB + 1]);
    refused(load(), Code::DataLoss, "mem://b/w.bin: is cut off");
    store.put("w.bin", "<html>".repeat(MIB));
    refused(load(), Code::InvalidArgument, "an HTML page");
    store.put("m.onnx", &transposing(1, |name, _| inline(name, &[1, MIB / 2], &data))[..MIB + 9]);
    refused(load(), Code::DataLoss, "mem://b/m.onnx: is cut off");
}
