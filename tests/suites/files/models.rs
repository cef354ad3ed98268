//! Models, weights and tensors on a scheme that is not the local disk and cannot map.

use plugbay::formats::{check_target, read_tensors, write_tensors};
use plugbay::fs::Capabilities;
use plugbay::{Array, Code, Error, Model, PlanOptions};

use crate::doubles::{cloud, link, with_store};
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
