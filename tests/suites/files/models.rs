//! Models, weights and tensors on a scheme that is not the local disk and cannot map.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plugbay::formats::{check_target, read_tensors, write_tensors};
use plugbay::fs::Capabilities;
use plugbay::{Array, Code, Error, Model, PlanOptions};

use crate::doubles::{Store, cloud, link, with_store};
use crate::encode::{self, external, output};
use crate::scratch::{Scratch, local, refused};

/// An ONNX model whose outputs `a` and `b` are int32 scalars, at offsets 0 and 4 of `location`.
fn model(location: &str) -> Vec<u8> {
    let weight = |name, offset| [external(name, &[], location, offset), output(name)].concat();
    encode::model(&[weight("a", 0), weight("b", 4)])
}

#[test]
fn weights_beside_a_model_are_fetched_once_and_no_others() {
    let runtime = plugbay_tests::isolated().build().unwrap();
    let store = link(&runtime, cloud(), &["secret.bin"]);
    store.put("m/good.onnx", model("data/w #1%41"));
    store.put("m/data/w #1%41", [7, 0, 0, 0, 0, 1, 0, 0]);
    let loaded = Model::load(&runtime, "mem://b/m/good.onnx").unwrap();
    assert_eq!(store.count("open_reader"), 2);
    let plan = loaded.plan(&runtime.device("cpu").unwrap(), &PlanOptions::default()).unwrap();
    let outputs = plan.run(&[]).unwrap().into_iter().map(|(_, tensor)| tensor.to_array().unwrap());
    assert_eq!(Vec::from_iter(outputs), [Array::scalar(7), Array::scalar(256)]);

    for location in ["../secret.bin", "/secret.bin", "mem://b/secret.bin"] {
        store.put("m/bad.onnx", model(location));
        store.take_calls();
        let loaded = Model::load(&runtime, "mem://b/m/bad.onnx").map(drop);
        refused(loaded, Code::InvalidArgument, "in the model's folder");
        assert_eq!(store.count("open_reader"), 1);
    }
}

#[test]
fn a_model_from_bytes_runs_and_may_name_no_weights() {
    let cpu = plugbay_tests::isolated().build().unwrap().device("cpu").unwrap();
    let bytes = encode::model(&[encode::inline("a", &[], &[7, 0, 0, 0]), output("a")]);
    let outputs = Model::from_bytes(bytes).unwrap().call(&cpu, &[]).unwrap();
    assert_eq!(outputs[0].to_array().unwrap(), Array::scalar(7));
    refused(Model::from_bytes(model("w")).map(drop), Code::InvalidArgument, "external file");
}

fn tensors() -> Vec<(String, Array)> {
    vec![("a".into(), Array::vector([1_i64, -2])), ("b".into(), Array::scalar(0.5_f32))]
}

#[test]
fn tensors_go_to_a_store_and_come_back() {
    let (files, store) = with_store(cloud(), &[]);
    for uri in ["mem://b/new/t.npz", "mem://b/new/t.safetensors"] {
        write_tensors(&files, uri, &tensors()).unwrap();
        assert_eq!(read_tensors(&files, uri).unwrap(), tensors());
    }
    assert_eq!(store.keys(), ["new/t.npz", "new/t.safetensors"]);
}

#[test]
fn tensors_can_be_saved_over_the_file_that_they_are_mapped_from() {
    let (files, scratch) = (local(), Scratch::with(&[]));
    let array = Array::vector(Vec::from_iter(0..100_000_i32));
    for path in [scratch.at("t.npz"), scratch.at("t.safetensors")] {
        write_tensors(&files, &path, &[("old".into(), array.clone())]).unwrap();
        let (_, mapped) = read_tensors(&files, &path).unwrap().remove(0);
        write_tensors(&files, &path, &[("new".into(), mapped)]).unwrap();
        assert!(read_tensors(&files, &path).unwrap() == [("new".into(), array.clone())]);
    }
}

#[test]
fn a_folder_commits_nothing_until_every_file_is_written() {
    let (files, store) = with_store(cloud(), &["out/a.npy"]);
    let watched = std::sync::Arc::downgrade(&store);
    store.on_call(move |call| match watched.upgrade() {
        Some(store) if call == "write" && store.count("open_writer") == 2 => {
            Err(Error::new(Code::ResourceExhausted, "over quota"))
        }
        _ => Ok(()),
    });
    refused(write_tensors(&files, "mem://b/out", &tensors()), Code::ResourceExhausted, "b.npy");
    assert_eq!(store.keys(), ["out/a.npy"]);
    assert_eq!(store.get("out/a.npy").unwrap(), b"out/a.npy");
}

#[test]
fn a_scheme_that_cannot_be_written_is_refused_before_a_run() {
    let (files, _) = with_store(Capabilities::LIST, &[]);
    refused(check_target(&files, "mem://b/t.npz", &[("a", None)]), Code::Unimplemented, "t.npz");
}

/// Fails `count` calls from each one in turn, and shows `check` the store and whether the write failed.
fn stop_a_folder_at_each_call(count: usize, check: impl Fn(&Store, bool)) {
    for first in 0.. {
        let (files, store) = with_store(cloud(), &["out/a.npy", "out/b.npy", "out/other"]);
        let calls = AtomicUsize::new(0);
        store.on_call(move |_| match calls.fetch_add(1, Relaxed).checked_sub(first) {
            Some(since) if since < count => Err(Error::new(Code::Unavailable, "stopped")),
            _ => Ok(()),
        });
        let tensors = [tensors(), vec![("c".into(), Array::scalar(1))]].concat();
        check(&store, write_tensors(&files, "mem://b/out", &tensors).is_err());
        if !store.has_failed.load(Relaxed) {
            return assert_eq!(store.keys(), ["out/a.npy", "out/b.npy", "out/c.npy", "out/other"]);
        }
    }
}

/// How many of a folder's three files are old, and how many new.
fn old_and_new(store: &Store) -> (usize, usize) {
    let contents = ["out/a.npy", "out/b.npy", "out/c.npy"].map(|key| store.get(key));
    let old = contents.iter().flatten().filter(|content| content.starts_with(b"out/")).count();
    (old, contents.iter().flatten().count() - old)
}

#[test]
fn a_failure_at_any_call_leaves_a_folder_all_old_or_all_new() {
    stop_a_folder_at_each_call(1, |store, has_failed| {
        assert_eq!(old_and_new(store), if has_failed { (2, 0) } else { (0, 3) });
    });
}

#[test]
fn a_kill_at_any_call_neither_mixes_a_folder_nor_loses_its_old_files() {
    stop_a_folder_at_each_call(usize::MAX, |store, _| {
        let (old, new) = old_and_new(store);
        assert!(old == 0 || new == 0, "{:?}", store.keys());
        let is_kept =
            |old: &str| store.keys().iter().any(|key| store.get(key).unwrap() == old.as_bytes());
        assert!(new == 3 || is_kept("out/a.npy") && is_kept("out/b.npy"));
    });
}

#[test]
fn errors_escape_what_a_model_or_a_path_would_tell_a_terminal() {
    let (runtime, name) = (plugbay_tests::isolated().build().unwrap(), "a\x1b[2J");
    let store = link(&runtime, cloud(), &[]);
    let run = |op, inputs: &[_]| {
        let parts = [encode::input(name, &[1]), encode::node(op, &[name], "y"), output("y")];
        store.put("m.onnx", encode::model(&parts));
        let model = Model::load(&runtime, "mem://b/m.onnx")?;
        model.plan(&runtime.device("cpu")?, &PlanOptions::default())?.run(inputs).map(drop)
    };
    let wrong = ("wrong", runtime.device("cpu").unwrap().upload(&Array::scalar(1)).unwrap());
    for outcome in [
        run(name, &[]),
        run("Neg", &[]),
        run("Neg", &[wrong]),
        runtime.device(name).map(drop),
        runtime.load_plugin(name, &[]).map(drop),
        runtime.files().write(format!("{name}/x"), b""),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(r"a\u{1b}[2J") && !message.contains('\x1b'), "{message:?}");
    }
}
