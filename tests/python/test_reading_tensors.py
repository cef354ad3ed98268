"""Files as NumPy, safetensors and ONNX write them give the values that those libraries read."""

import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from onnx import helper

import onnx_models as models
from tensor_files import (
    DTYPES,
    NUMPY_DTYPES,
    assert_same,
    encode,
    load,
    npy_with_header,
    safetensors_with_header,
    sample,
)

KINDS = ["npy", "npz", "deflated", "safetensors", "pb"]


@pytest.fixture
def reads_as(plugbay, tmp_path):
    """Checks that a file's bytes reach a model as `expected`."""

    def check(content, expected, name="input"):
        declared = (expected.dtype.newbyteorder("="), None)
        models.save(models.identity({"x": declared}), tmp_path / "model.onnx")
        (tmp_path / name).write_bytes(content)
        plugbay("run", "model.onnx", "--input", name, "--output", "out.safetensors")
        assert_same(load(tmp_path / "out.safetensors")["x_out"], expected)

    return check


@pytest.fixture
def refusal(plugbay, tmp_path):
    def refuse(content):
        models.save(models.identity({"x": ("f4", None)}), tmp_path / "model.onnx")
        (tmp_path / "given.bin").write_bytes(content)
        message = plugbay.fails("run", "model.onnx", "--input", "given.bin")
        assert "given.bin" in message
        return message

    return refuse


def zipped(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_every_dtype_is_read(reads_as, kind):
    for dtype in DTYPES if kind in ("safetensors", "pb") else NUMPY_DTYPES:
        reads_as(encode(kind, sample(dtype)), sample(dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_scalars_and_empty_tensors_keep_their_rank(reads_as, kind, shape):
    reads_as(encode(kind, sample("f4", shape)), sample("f4", shape))


@pytest.mark.parametrize("shape", [(3, 5), (70, 33), (2, 3, 4), (33, 2, 1, 3, 4, 35), (1, 7)])
@pytest.mark.parametrize("kind", ["npy", "deflated"])
def test_fortran_order_is_read(reads_as, kind, shape):
    for dtype in ["u1", "f2", "f4", "i8"]:
        array = np.asfortranarray(sample(dtype, shape))
        reads_as(encode(kind, array), array)


@pytest.mark.parametrize("order", "CF")
def test_big_endian_is_read(reads_as, order):
    for dtype in NUMPY_DTYPES:
        array = sample(dtype).astype(dtype.newbyteorder(">"), order=order)
        reads_as(encode("npy", array), array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version_is_read(reads_as, version):
    file = io.BytesIO()
    np.lib.format.write_array(file, sample("f4"), version)
    reads_as(file.getvalue(), sample("f4"))


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }\n",
        '{"shape":(2,3),"fortran_order":True,"descr":"<i2"} ',
    ],
    ids=["python 2", "another writer"],
)
def test_other_headers_that_numpy_reads_are_read(reads_as, header):
    content = npy_with_header(header, bytes(range(12)))
    reads_as(content, np.load(io.BytesIO(content)))


def test_the_first_of_several_arrays_in_one_npy_is_read(reads_as):
    content = encode("npy", sample("f4")) + encode("npy", sample("i8"))
    reads_as(content, np.load(io.BytesIO(content)))


def test_any_nonzero_byte_is_true(reads_as):
    masks = np.array([0, 1, 2, 255], np.uint8)
    reads_as(encode("npy", masks.view(bool)), masks != 0)


@pytest.mark.parametrize("name", ["x.NPY", "x.npz", "x.safetensors", "x.pb", "x", "ä b%20#.bin"])
def test_the_content_decides_whatever_the_name(reads_as, name):
    for kind in KINDS:
        reads_as(encode(kind, sample("i4")), sample("i4"), name)


def test_an_array_larger_than_any_buffer_is_inflated(reads_as):
    array = np.tile(sample("f8", (1000,)), (700, 1))
    reads_as(encode("deflated", array), array)


def test_an_archive_that_compresses_as_far_as_deflate_can_is_read(reads_as):
    array = np.zeros(30_000_000, np.uint8)
    reads_as(encode("deflated", array), array)


@pytest.mark.parametrize("kind", ["npz", "deflated"])
def test_zip64_is_read(reads_as, monkeypatch, kind):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    content = encode(kind, sample("f4"))
    assert b"PK\x06\x06" in content
    reads_as(content, sample("f4"))


def test_members_that_are_not_arrays_are_ignored(reads_as):
    members = {"README": "hi", "x.npy": encode("npy", sample("f4")), "__MACOSX/._x.npy": b"\0\5"}
    reads_as(zipped(members), sample("f4"))


def test_a_safetensors_header_whose_length_looks_like_a_pickle_is_read(reads_as):
    array = sample("f4")
    files = (safetensors.numpy.save({"x": array}, {"note": "n" * n}) for n in range(1000))
    reads_as(next(file for file in files if file.startswith(b"\x80\x02")), array)


def test_unaligned_safetensors_data_is_read(reads_as):
    array = sample("f8", (5,))
    content = safetensors_with_header(
        {"x": {"dtype": "F64", "shape": [5], "data_offsets": [0, 40]}}, array.tobytes()
    )
    assert len(content) % 8
    reads_as(content, safetensors.numpy.load(content)["x"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_typed_fields_of_a_pb_are_read(reads_as, dtype):
    array = sample(dtype)
    tensor = helper.make_tensor("x", helper.np_dtype_to_tensor_dtype(dtype), array.shape, array)
    assert not tensor.raw_data
    reads_as(tensor.SerializeToString(), array)


def test_floats_that_are_not_packed_are_read(reads_as):
    array = sample("f4", (3,))
    reads_as(b"\x08\x03\x10\x01" + b"".join(b"\x25" + value.tobytes() for value in array), array)


def test_several_inputs_come_from_several_files(plugbay, tmp_path):
    arrays = {"a": sample("f4"), "b/ä:0": sample("i8"), "c": sample("?"), "d": sample("f2")}
    models.save(models.identity(arrays), tmp_path / "model.onnx")
    np.savez(tmp_path / "ab.npz", **{name: arrays[name] for name in ["a", "b/ä:0"]})
    np.save(tmp_path / "third.npy", arrays["c"])
    (tmp_path / "fourth.pb").write_bytes(encode("pb", arrays["d"], "d"))
    inputs = ["--input", "ab.npz", "--input", "c=third.npy", "--input", "fourth.pb"]
    outputs = plugbay.run("model.onnx", {}, *inputs).outputs
    for name, array in arrays.items():
        assert_same(outputs[f"{name}_out"], array)


@pytest.mark.parametrize(
    ("array", "what", "remedy"),
    [
        (np.array([[1], [2, 3]], object), "Python objects", "astype"),
        (np.array({"x": 1}), "Python objects", "savez"),
        (np.array(["cat"]), "strings", "tokenise"),
        (np.array([b"cat"]), "strings", "tokenise"),
        (np.ones(2, np.complex64), "complex", "real"),
        (np.zeros(2, [("a", "f4"), ("b", [("c", "i4", (2,))])]), "structured", "each field"),
        (np.zeros(2, "datetime64[s]"), "dates", "astype"),
        (np.zeros(2, np.longdouble), "f16", "astype"),
        (np.zeros(2, ml_dtypes.bfloat16), "bfloat16", ".safetensors"),
    ],
)
@pytest.mark.parametrize("kind", ["npy", "npz", "deflated"])
def test_arrays_that_no_tensor_can_hold_are_named(refusal, kind, array, what, remedy):
    message = refusal(encode(kind, array))
    assert what in message
    assert remedy in message


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (encode("safetensors", np.zeros(2, ml_dtypes.float8_e5m2)), "F8_E5M2"),
        (encode("safetensors", np.zeros(2, np.complex64)), "C64"),
        (encode("pb", np.array(["cat"], object)), "string"),
        (pickle.dumps(np.zeros(2)), "pickle"),
        (zipped({"weights/data.pkl": pickle.dumps({}, 2), "weights/data/0": b""}), "torch.save"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch.save"),
        (zipped({"photo.jpg": b""}), "no .npy in it"),
        (zipped({"x.npy": encode("npy", sample("f4"))}, zipfile.ZIP_BZIP2), "numpy.savez"),
        (b"1.0,2.0,3.0\n4.0,5.0,6.0\n", 'text that starts "1.0,2.0,3.0"'),
        (b"1.0,2.0,3.0\n", "save the numbers with numpy.save"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "PNG image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_things_given_as_tensors_are_named(refusal, content, what):
    assert what in refusal(content)


@pytest.mark.parametrize("kind", ["npz", "deflated"])
def test_a_flipped_bit_in_an_archive_is_noticed(refusal, kind):
    content = bytearray(encode(kind, sample("f4", (10_000,))))
    content[len(content) // 2] ^= 1
    assert "damaged" in refusal(content)
