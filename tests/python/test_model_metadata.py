"""A model's metadata can be read, and a save keeps it with all else that describes the model."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_models as models
import plugbay as pb

METADATA = {"labels": "cat\ndog\x1b[2J", "rate": "16000", "größe": "", "words": "w" * 1000}
TEXT = """
main_graph (float[n, 2] x, bool c) => (float[n, 2] y) {
    k = Constant<value_float = 2.0>()
    t = Constant()
    scaled = local.Scale<by = 3.0, unused = 1>(x, w)
    y = If(c) <
        then_branch = first () => (float[n, 2] a) { a = Add(scaled, k) },
        else_branch = second () => (float[n, 2] b) { b = Mul(scaled, t) }
    >
}
function Scale <unused, by: float = 1.0> (p, q) => (r) {
    f = Constant<value_float: float = @by>()
    m = Mul(p, q)
    r = Mul(m, f)
}"""


def describe(message, counter):
    """Gives every part that can have a doc string, metadata or a denotation its own."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "denotation"):
            setattr(message, field.name, f"{field.name} {next(counter)}")
        elif field.name == "metadata_props" and not message.metadata_props:
            message.metadata_props.add(key="number", value=str(next(counter)))
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                describe(part, counter)


@pytest.fixture
def original():
    model = models.parse(TEXT)
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2]), "w"))
    tensor = numpy_helper.from_array(np.float32([4, 5]), "its own name")
    model.graph.node[1].attribute.append(helper.make_attribute("value", tensor))
    model.graph.value_info.append(models.value("scaled", ("f4", ["n", 2])))
    model.functions[0].value_info.append(models.value("m", ("f4", None)))
    scale = model.graph.quantization_annotation.add(tensor_name="scaled")
    scale.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    model.configuration.add(name="pair", num_devices=2)
    model.graph.node[2].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    model.ir_version, model.domain, model.model_version = 11, "org.example", 1 << 40
    model.producer_name, model.producer_version = "an exporter", "2.1"
    helper.set_model_props(model, METADATA)
    describe(model, iter(range(1000)))
    return model


def plain(message):
    """A message as dicts and lists, in which an empty string is as good as none."""
    if not hasattr(message, "ListFields"):
        return (
            message if isinstance(message, str | bytes | int | float) else list(map(plain, message))
        )
    return {field.name: plain(value) for field, value in message.ListFields() if value != ""}


@pytest.mark.parametrize("source", ["file", "bytes"])
def test_a_load_and_a_save_lose_nothing(original, tmp_path, source):
    path = models.save(original, tmp_path / "a.onnx")
    model = pb.load(path if source == "file" else path.read_bytes())
    assert model.metadata == METADATA
    model.save(tmp_path / "b.onnx")
    assert plain(onnx.load(tmp_path / "b.onnx")) == plain(original)


def test_other_weights_and_outputs_change_nothing_else(original, tmp_path):
    model = pb.load(original.SerializeToString())
    model.metadata.clear()
    changed = model.with_weights({"w": [7, 8]}).with_outputs(["y", "scaled"])
    assert changed.metadata == METADATA
    changed.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    inputs = {"x": np.float32([[1, 1]]), "c": np.array(True)}
    assert models.reference(saved, inputs)["scaled"].tolist() == [[21, 24]]
    del saved.graph.output[1]
    original.graph.initializer[0].raw_data = np.float32([7, 8]).tobytes()
    assert plain(saved) == plain(original)


def test_metadata_that_is_not_utf8_is_readable_and_saved_as_it_was(tmp_path):
    entry = models.field(14, models.field(1, b"k\xff") + models.field(2, b"v\xfe"))
    model = pb.load(models.identity({"x": ("f4", [1])}).SerializeToString() + entry)
    assert model.metadata == {"k\ufffd": "v\ufffd"}
    model.save(tmp_path / "m.onnx")
    assert entry in (tmp_path / "m.onnx").read_bytes()


def test_inspect_shows_it_safely_and_briefly(plugbay, original, tmp_path):
    shown = plugbay("inspect", models.save(original, tmp_path / "m.onnx")).stdout
    assert "  labels  cat\\ndog\\u{1b}[2J\n  rate    16000\n" in shown
    assert "w... (1000 bytes)" in shown


@pb.custom_gradient(lambda inputs, outputs, gradients: gradients[0])
def rounded(x):
    return x.apply("Round")


@pytest.mark.parametrize("special", [pb.Tensor.detach, rounded])
def test_saving_a_function_whose_gradient_would_be_lost_warns(tmp_path, special):
    inputs = {"x": ("float32", [2])}
    inner = pb.trace(lambda x: (special(x) * x, x + x), inputs, ["y", "plain"])
    for function in (inner, pb.trace(inner, inputs, ["y", "plain"])):
        with pytest.warns(RuntimeWarning, match=r"m\.onnx.*other gradients"):
            function.save(tmp_path / "m.onnx")
    assert pb.load(tmp_path / "m.onnx").run([2, 3])["y"].tolist() == [4, 9]
    with warnings.catch_warnings(action="error"):
        inner.with_outputs("plain").save(tmp_path / "m.onnx")
    assert inner.metadata == {} and onnx.load(tmp_path / "m.onnx").producer_name == "plugbay"
