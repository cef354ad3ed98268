"""Weights beside a model load, and a model cannot name a file anywhere else."""

import numpy as np
import onnx
import pytest

import onnx_models as models
from tensor_files import assert_same, sample

X, WEIGHT = sample("f4", (4, 4)) + 1, sample("f4", (4, 4))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "the model").mkdir()
    return tmp_path / "the model"


def pointing_to(folder, location, **entries):
    model = models.model([models.node("Add", "x w", "y")], {"x": X}, ["y"], {"w": WEIGHT})
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return models.save(model, folder / "model.onnx")


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("spelling", ["relative", "absolute", "file URI"])
def test_weights_that_onnx_saved_beside_the_model_load(plugbay, folder, spelling, one_file):
    bias = onnx.numpy_helper.from_array(sample("f4", (4,)), "bias")
    nodes = [
        models.node("MatMul", "x first", "h"),
        models.node("Constant", "", "b", value=bias),
        models.node("Gemm", "h second b", "y"),
    ]
    model = models.model(nodes, {"x": X}, ["y"], {"first": WEIGHT, "second": WEIGHT.T * 2})
    expected = models.reference(model, {"x": X})["y"]
    path = folder / "model.onnx"
    onnx.save(
        model,
        path,
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="model.onnx.data",
        size_threshold=0,
        convert_attribute=True,
    )
    assert WEIGHT.tobytes() not in path.read_bytes()
    uri = {"relative": "the model/model.onnx", "absolute": path, "file URI": path.as_uri()}
    got = plugbay.run(uri[spelling], {"x": X}).outputs["y"]
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("location", "file"),
    [
        ("./data/w.bin", "data/w.bin"),
        ("data\\w.bin", "data/w.bin"),
        ("data/../w.bin", "w.bin"),
        ("..w", "..w"),
        ("dense:0", "dense:0"),
        ("ä %2e%2e%2f?#[1].bin", "ä %2e%2e%2f?#[1].bin"),
    ],
)
def test_a_location_inside_the_folder_is_taken_as_text(plugbay, folder, location, file):
    (folder / "data").mkdir()
    (folder / file).write_bytes(b"odd" + WEIGHT.tobytes() + b"more")
    path = pointing_to(folder, location, offset=3)
    for uri in [path, path.as_uri()]:
        assert_same(plugbay.run(uri, {"x": X}).outputs["y"], X + WEIGHT)


def test_links_into_a_store_of_blobs_load(plugbay, folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    pointing_to(tmp_path / "blobs", "w.bin")
    (tmp_path / "blobs/5f3a").write_bytes(WEIGHT.tobytes())
    (folder / "model.onnx").symlink_to("../blobs/model.onnx")
    (folder / "w.bin").symlink_to("../blobs/5f3a")
    assert_same(plugbay.run(folder / "model.onnx", {"x": X}).outputs["y"], X + WEIGHT)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../outside.bin", "climbs out"),
        ("data/../../outside.bin", "climbs out"),
        ("..\\outside.bin", "climbs out"),
        ("{outside}", "is absolute"),
        ("C:\\outside.bin", "is absolute"),
        ("file://{outside}", "has a scheme"),
        ("", "names no file"),
    ],
)
def test_a_location_outside_the_folder_is_refused(plugbay, folder, tmp_path, location, cause):
    (folder / "data").mkdir()
    (tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    path = pointing_to(folder, location.format(outside=tmp_path / "outside.bin"))
    message = plugbay.fails("run", path, "--random-inputs")
    assert cause in message
    assert 'weight "w"' in message


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"offset": 1}, "needs 65 bytes"),
        ({"offset": 2**64 - 1}, "cut off"),
        ({"offset": -1}, "not a count of bytes"),
        ({"length": 60}, "length is 60"),
        ({"length": 2**63}, f"length is {2**63}"),
    ],
)
def test_offsets_and_lengths_are_checked(plugbay, folder, entries, cause):
    (folder / "w.bin").write_bytes(WEIGHT.tobytes())
    assert cause in plugbay.fails("run", pointing_to(folder, "w.bin", **entries), "--random-inputs")
