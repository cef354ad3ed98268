//! Models, weights and tensors on a scheme that is not the local disk and cannot map.

use plugbay::formats::{check_target, read_tensors, write_tensors};
use plugbay::fs::Capabilities;
use plugbay::{Array, Code, Error, Model, PlanOptions};

use crate::doubles::{cloud, link, with_store};
use crate::scratch::{Scratch, local, refused};

/// A protobuf field that holds fewer than 128 bytes.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = i8::try_from(content.len()).unwrap() as u8;
    [&[number << 3 | 2, length], &content[..]].concat()
}

/// An ONNX model whose outputs `a` and `b` are int32 scalars, at offsets 0 and 4 of `location`.
fn model(location: &str) -> Vec<u8> {
    let entry = |key: &[u8], value: &[u8]| field(13, &[&field(1, &[key]), &field(2, &[value])]);
    let output = |name: &[u8], offset: &[u8]| {
        let place = [entry(b"location", location.as_bytes()), entry(b"offset", offset)].concat();
        let (int32, external) = (b"\x10\x06", b"\x70\x01");
        let weight = field(5, &[int32, &field(8, &[name]), &place, external]);
        [weight, field(12, &[&field(1, &[name])])].concat()
    };
    let (version_8, opset_17) = (b"\x08\x08".to_vec(), field(8, &[b"\x10\x11"]));
    [version_8, field(7, &[&output(b"a", b"0"), &output(b"b", b"4")]), opset_17].concat()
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
