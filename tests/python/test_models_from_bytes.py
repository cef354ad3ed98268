"""A model loads from its bytes or an open file, and bytes that are no model are still a path."""

import io
import os
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import onnx_models as models
import plugbay as pb


def scaling(size):
    """A model's bytes, an input and its result."""
    w, x = np.arange(size, dtype="f4"), np.full(size, 2, "f4")
    built = models.model([models.node("Mul", "x w", "y")], {"x": x}, ["y"], {"w": w})
    built.metadata_props.add(key="unit", value="metre")
    return built.SerializeToString(), x, x * w


@pytest.mark.parametrize("size", [3, 100_000], ids=["shorter than a URI", "longer"])
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO])
def test_it_loads_from_each_kind_of_bytes(kind, size):
    content, x, y = scaling(size)
    model = pb.load(kind(content))
    assert_array_equal(model.run(x)["y"], y, strict=True)
    assert (model.uri, repr(model)) == (None, "<plugbay.Model from bytes on cpu:0>")


def test_it_loads_from_the_position_of_an_open_file_which_stays_open(tmp_path):
    content, x, y = scaling(3)
    (tmp_path / "m").write_bytes(b"header" + content)
    for opener in (open, pb.Files().open):
        with opener(tmp_path / "m", "rb") as file:
            file.read(6)
            model = pb.load(file)
            assert not file.closed
        assert_array_equal(model.run(x)["y"], y)
    with open(tmp_path / "m") as file, pytest.raises(TypeError, match='"rb"'):
        pb.load(file)
    with pytest.raises(TypeError, match="ModelProto"):
        pb.load(onnx.ModelProto.FromString(content))


@pytest.mark.parametrize("view", [lambda it: it, lambda it: memoryview(it).toreadonly()])
def test_it_is_a_snapshot_of_bytes_that_can_change(view):
    content, x, y = scaling(100_000)
    changing = bytearray(content)
    model = pb.load(view(changing))
    changing[:] = bytes(len(content))
    assert_array_equal(model.run(x)["y"], y)


@pytest.mark.parametrize("place", ["initializer", "attribute"])
@pytest.mark.parametrize("kind", [bytes, io.BytesIO])
def test_it_may_not_name_external_weights(tmp_path, monkeypatch, kind, place):
    w = np.ones(3, "f4")
    constant = models.node("Constant", "", "w", value=onnx.numpy_helper.from_array(w))
    nodes, weights = ([constant], {}) if place == "attribute" else ([], {"w": w})
    built = models.model([*nodes, models.node("Mul", "x w", "y")], {"x": w}, ["y"], weights)
    monkeypatch.chdir(tmp_path)
    options = {"size_threshold": 0, "convert_attribute": True, "location": "w.bin"}
    onnx.save(built, "m.onnx", save_as_external_data=True, **options)
    with pytest.raises(ValueError, match=r"external file.*by its path"):
        pb.load(kind((tmp_path / "m.onnx").read_bytes()))


def test_short_bytes_that_are_no_model_are_a_path(tmp_path):
    content, x, y = scaling(3)
    for name in (b"m.onnx", b"\xff\x08.onnx"):
        path = os.fsencode(tmp_path) + b"/" + name
        with open(path, "wb") as file:
            file.write(content)
        assert_array_equal(pb.load(path).run(x)["y"], y)
        assert os.fsencode(pb.load(path).uri) == path
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        pb.load(b"absent.onnx")
    with pytest.raises(ValueError, match="not an ONNX model"):
        pb.load(bytearray(os.fsencode(tmp_path / "m.onnx")))


@pytest.mark.parametrize("size", [30, 100_000])
def test_bytes_that_were_cut_off_are_named_as_such(size):
    with pytest.raises(OSError, match="<bytes>: is cut off"):
        pb.load(scaling(size)[0][:100])
    with pytest.raises(OSError, match="<bytes>: is cut off"):
        pb.load(scaling(size)[0][:-60])


def test_it_pickles_as_its_bytes_and_works_in_workers(python):
    content, _, _ = scaling(3)
    (python.folder / "sent").write_bytes(pickle.dumps(pb.load(content)))
    (python.folder / "main.py").write_text("""
import multiprocessing, pickle
model = pickle.load(open("sent", "rb"))
def inherited():
    return model.run([1, 1, 1])
if __name__ == "__main__":
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(model.run, [[2, 2, 2]])["y"], pool.apply(inherited)["y"])
        print(model.metadata)
""")
    assert python("main.py").stdout == "[0. 2. 4.] [0. 1. 2.]\n{'unit': 'metre'}\n" * 2
