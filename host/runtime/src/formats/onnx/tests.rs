//! What the loader promises and no run shows. `tests/python` checks the values.

mod stops;

use prost::Message;

use super::*;
use crate::Runtime;

fn runtime() -> Runtime {
    Runtime::builder().discover(false).build().unwrap()
}

fn encoded(mut graph: proto::Graph, output: &str) -> Bytes {
    graph
        .output
        .push(proto::ValueInfo { name: output.into(), ..Default::default() }.encode_to_vec());
    let opset_import = vec![proto::Opset { domain: String::new(), version: 17 }];
    let model =
        proto::Model { ir_version: 8, graph: Some(graph), opset_import, ..Default::default() };
    model.encode_to_vec().into()
}

/// Decodes a model that has no external weights.
fn decoded(file: &Bytes) -> Module {
    module(TensorReader::new(runtime().files(), &"m.onnx".into(), b""), file).unwrap().0
}

/// Two floats, with no data yet.
fn weight(name: &str) -> proto::Tensor {
    let (name, dims) = (name.into(), vec![2]);
    let fields = proto::TensorFields { name, dims, data_type: 1, ..Default::default() };
    proto::Tensor { fields, ..Default::default() }
}

#[test]
fn raw_and_packed_weights_are_aligned_and_do_not_keep_the_file() {
    let (mut raw, mut packed) = (weight("raw"), weight("packed"));
    raw.fields.raw_data = Some("12345678".into());
    packed.float_data.push("abcdefgh".into());
    let file =
        encoded(proto::Graph { initializer: vec![raw, packed], ..Default::default() }, "raw");
    let weights = decoded(&file).graph.initializers;
    for ((_, array), expected) in weights.iter().zip(["12345678", "abcdefgh"]) {
        assert_eq!(array.bytes(), expected);
        assert!(array.bytes().as_ptr().cast::<f32>().is_aligned());
        assert!(!file.as_ptr_range().contains(&array.bytes().as_ptr()));
    }
}

#[test]
fn weights_in_one_file_share_one_mapping_when_that_is_asked_for() {
    let external = |name: &str, location: &'static str, offset: &'static str| {
        let entry =
            |key: &str, value: &'static str| proto::Entry { key: key.into(), value: value.into() };
        let mut tensor = weight(name);
        tensor.fields.data_location = proto::EXTERNAL;
        tensor.fields.external_data = vec![entry("location", location), entry("offset", offset)];
        tensor
    };
    let initializer = vec![external("a", "w.bin", "0"), external("b", "./w.bin", "8")];
    let file = encoded(proto::Graph { initializer, ..Default::default() }, "a");
    let (runtime, folder) = (runtime(), tempfile::tempdir().unwrap());
    runtime.files().write(folder.path().join("w.bin"), b"12345678abcdefgh").unwrap();
    let uri = Uri::from(folder.path().join("m.onnx"));
    runtime.files().write(&uri, &file).unwrap();
    let weights =
        load(&runtime.files().with_mapping(), &uri, &|_, _| {}).unwrap().0.graph.initializers;
    assert_eq!(weights[1].1.bytes(), "abcdefgh");
    assert_eq!(weights[0].1.bytes().as_ptr_range().end, weights[1].1.bytes().as_ptr());
}

/// Loads nodes written as `OUTPUT:INPUTS`, with one letter for each value, and gives their order.
fn order(nodes: &str) -> String {
    let node = |text: &str| {
        let (output, inputs) = text.split_once(':').unwrap();
        let input = inputs.chars().map(String::from).collect();
        proto::Node { input, output: vec![output.into()], ..Default::default() }
    };
    let graph = proto::Graph { node: nodes.split(' ').map(node).collect(), ..Default::default() };
    let module = decoded(&encoded(graph, "a"));
    module.graph.nodes.iter().map(|node| &*node.outputs[0]).collect()
}

#[test]
fn a_node_moves_only_to_stand_before_its_first_reader() {
    assert_eq!(order("a: b:a c:b d: e:dc"), "abcde");
    assert_eq!(order("a: e:dc b:a c:b f: d:"), "adbcef");
}
