"""A file that is not what it should be is named for what it is, quickly and in little memory."""

import gzip
import io
import struct
import zipfile

import numpy as np
import onnx
import pytest

import onnx_models as models
from onnx_models import field
from tensor_files import encode, npy_with_header, safetensors_with_header, sample

WEIGHT = sample("f4", (8, 8))
MODEL = models.model([models.node("Add", "x w", "y")], {"x": WEIGHT}, ["y"], {"w": WEIGHT})

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 90387606\n"
# Longer than the weights that it stands in for.
HTML = b"\n<!DOCTYPE html>\n<html><body>" + b"<p>Sign in to download</p>" * 100 + b"</body></html>"
PLACEHOLDERS = {
    "Git LFS pointer": LFS,
    "HTML page": HTML,
    "XML document": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>' + b" " * 500,
    "Entry not found": b"Entry not found",
    "empty file": b"",
}
ROLES = {"model": "model.onnx", "weights": "weights.bin", "input": "x.npy"}
RUN = ("run", "model.onnx", "--input", "x.npy", "--output", "out.npz")


@pytest.fixture
def refusal(plugbay, tmp_path):
    """Replaces one file of a run that works, and gives the error. `None` leaves a folder."""
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(
        model,
        tmp_path / "model.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=0,
    )
    np.save(tmp_path / "x.npy", WEIGHT)
    plugbay = plugbay.within(256 << 20)
    plugbay(*RUN, "--threads", 1)
    result = (tmp_path / "out.npz").read_bytes()

    def refuse(role, content):
        path = tmp_path / ROLES[role]
        path.unlink()
        path.mkdir() if content is None else path.write_bytes(content)
        message = plugbay.fails(*RUN, "--threads", 1)
        assert path.name in message
        assert (tmp_path / "out.npz").read_bytes() == result
        return message

    return refuse


@pytest.mark.parametrize("what", PLACEHOLDERS)
@pytest.mark.parametrize("role", ROLES)
def test_what_a_failed_download_leaves_is_named(refusal, role, what):
    assert what in refusal(role, PLACEHOLDERS[what])


@pytest.mark.parametrize("role", ROLES)
def test_a_folder_is_named(refusal, role):
    assert "is a folder" in refusal(role, None)


@pytest.mark.parametrize("role", ROLES)
def test_a_missing_file_is_named(refusal, plugbay, tmp_path, role):
    (tmp_path / ROLES[role]).unlink()
    assert ROLES[role] in plugbay.fails(*RUN)


@pytest.mark.parametrize(
    ("role", "content"),
    [
        pytest.param("model", MODEL.SerializeToString(), id="model"),
        pytest.param("weights", WEIGHT.tobytes(), id="weights"),
        *(
            pytest.param("input", encode(kind, WEIGHT), id=kind)
            for kind in ["npy", "npz", "deflated", "safetensors", "pb"]
        ),
    ],
)
def test_a_download_that_was_cut_off_anywhere_is_named(refusal, role, content):
    for length in [*range(9, len(content), 13), *range(len(content) - 8, len(content))]:
        assert "cut off" in refusal(role, content[:length]), length


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (encode("npy", WEIGHT), ".npy tensor"),
        (encode("npz", WEIGHT), ".npz"),
        (encode("safetensors", WEIGHT), ".safetensors file"),
        (encode("pb", WEIGHT), ".pb tensor"),
        (encode("pb", np.array(1.0)), ".pb tensor"),
        (gzip.compress(MODEL.SerializeToString()), "gzip"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
        (b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "TensorFlow model"),
        (bytes(4096), "unfinished download"),
        (b"\xff" * 100, "unknown format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_things_given_as_the_model_are_named(refusal, content, what):
    message = refusal("model", content)
    assert what in message
    assert "not an ONNX model" in message


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("kind", ["textproto", "onnxtxt", "json"])
def test_a_model_in_a_text_format_is_named_with_a_remedy_that_works(
    refusal, plugbay, tmp_path, kind
):
    file = io.BytesIO()
    onnx.save(MODEL, file, format=kind)
    message = refusal("model", file.getvalue())
    assert "text format" in message and f'onnx.load(PATH, format="{kind}")' in message
    onnx.save(onnx.load(tmp_path / "model.onnx", format=kind), tmp_path / "model.onnx")
    plugbay(*RUN)


@pytest.mark.parametrize("again", [WEIGHT + 1, WEIGHT.reshape(4, 16), WEIGHT.view("i4")])
def test_a_weight_may_be_given_twice_only_identically(refusal, plugbay, tmp_path, again):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.graph.initializer.append(onnx.helper.make_tensor("w", 1, (8, 8), WEIGHT.ravel()))
    got = plugbay.run(models.save(model, tmp_path / "twice.onnx"), {"x": WEIGHT}).outputs["y"]
    np.testing.assert_array_equal(got, WEIGHT + WEIGHT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(again, "w"))
    assert '"w" is defined twice' in refusal("model", model.SerializeToString())


def test_a_model_given_as_an_input_is_named(refusal):
    assert "is an ONNX model, not a tensor file" in refusal("input", MODEL.SerializeToString())


def claiming(kind, shape):
    """A file whose header claims float32 of this shape, over four bytes."""
    tensor = onnx.TensorProto(name="w", data_type=1, dims=shape, raw_data=b"1234")
    npy = npy_with_header(str({"descr": "<f4", "fortran_order": True, "shape": shape}), b"1234")
    match kind:
        case "npy":
            return npy
        case "npz" | "deflated":
            file = io.BytesIO()
            method = zipfile.ZIP_STORED if kind == "npz" else zipfile.ZIP_DEFLATED
            with zipfile.ZipFile(file, "w", method) as archive:
                archive.writestr("x.npy", npy)
            return file.getvalue()
        case "safetensors":
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}
            return safetensors_with_header({"x": entry}, b"1234")
        case "pb":
            return tensor.SerializeToString()
    model = models.model([models.node("Add", "x w", "y")], {"x": WEIGHT}, ["y"])
    model.graph.initializer.append(tensor)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1000, 1000), "4000000 bytes"),
        ((10**6, 10**6), "4000000000000 bytes"),
        ((2**32, 2**32), "overflows"),
        ((2**62 + 1,), "overflows"),
        ((0, 2**40, 2**40), "overflows"),
    ],
)
@pytest.mark.parametrize("kind", ["npy", "npz", "deflated", "safetensors", "pb", "model"])
def test_a_shape_that_the_data_cannot_fill_is_refused(refusal, kind, shape, cause):
    message = refusal("model" if kind == "model" else "input", claiming(kind, shape))
    assert cause in message
    assert str(list(shape)) in message


@pytest.mark.parametrize("kind", ["npy", "pb", "model"])
@pytest.mark.parametrize(("shape", "cause"), [((-1, -1), "negative"), ((1,) * 65, "65 dimensions")])
def test_a_shape_that_no_tensor_has_is_refused(refusal, kind, shape, cause):
    assert cause in refusal("model" if kind == "model" else "input", claiming(kind, shape))


def with_member_size(kind, size):
    content = bytearray(claiming(kind, (size // 4 - 100,)))
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, size)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x93NUMPY\2\0\xff\xff\xff\xff{}", "4294967307 bytes"),
        (b"\x93NUMPY\x09\0\2\0\0\0{}", "version is 9.0"),
        (npy_with_header("{'shape': " + "(" * 4000 + ")" * 4000 + "}", b""), "nested"),
        (npy_with_header("{'descr': '<f4', 'shape': ()}", b"1234"), "fortran_order"),
        (struct.pack("<Q", 2**63) + b'{"x":1}', f"header of {2**63} bytes"),
        (struct.pack("<Q", 10**7) + b'{"x":1}', "10000000 bytes"),
        (struct.pack("<Q", 10_005) + b'{"x":' + b"[" * 10_000, "not valid JSON"),
        (encode("safetensors", WEIGHT) + b"xy", "belong to no tensor"),
        (with_member_size("npz", 4_000_000_000), "4000000000 bytes"),
        (with_member_size("deflated", 4_000_000_000), "4000000000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_lies_about_itself_is_refused(refusal, content, cause):
    assert cause in refusal("input", content)


def test_safetensors_that_overlap_are_refused(refusal):
    entry = {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}
    assert "offset" in refusal("input", safetensors_with_header({"x": entry, "y": entry}, b"1234"))


def test_a_sparse_weight_too_large_to_fill_in_is_refused(refusal):
    model = models.model([models.node("Add", "x w", "y")], {"x": WEIGHT}, ["y"])
    sparse = model.graph.sparse_initializer.add(dims=[10**6, 10**6])
    sparse.values.CopyFrom(onnx.numpy_helper.from_array(np.ones(1, "f4"), "w"))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, "i8")))
    message = refusal("model", model.SerializeToString())
    assert '"w"' in message
    assert "2 GiB" in message


def test_graphs_nested_ten_thousand_deep_are_refused(refusal):
    graph = b""
    for _ in range(10_000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    message = refusal("model", b"\x08\x08" + field(7, graph) + field(8, b"\x10\x11"))
    assert "nested more than 32 deep" in message
    assert len(message) < 300
