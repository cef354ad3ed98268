"""Sample arrays, and each tensor format as its own library writes and reads it."""

import io
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike, NDArray
from onnx import numpy_helper

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMPY_DTYPES = [np.dtype(code) for code in "?bhilBHILefd"]
DTYPES = [*NUMPY_DTYPES, BFLOAT16]


def sample(dtype: DTypeLike, shape: tuple[int, ...] = (2, 3, 4)) -> Array:
    """Seeded values that use every byte of their type."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values = np.asarray(random.normal(size=shape))
    return np.asarray(values > 0 if dtype.kind == "b" else values.astype(dtype))


def assert_same(got: Array, expected: Array) -> None:
    """Checks the type, the shape and every bit."""
    native = expected.astype(expected.dtype.newbyteorder("="))
    assert (got.dtype, got.shape) == (native.dtype, native.shape)
    assert got.tobytes() == native.tobytes(), f"{got} != {expected}"


def _written(write: Callable[[io.BytesIO], object]) -> bytes:
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def encode(kind: str, array: Array, name: str = "x") -> bytes:
    """A file that holds one array. `kind` is an extension, or `deflated` for a compressed .npz."""
    named = {name: array}
    match kind:
        case "npy":
            return _written(lambda file: np.save(file, array))
        case "npz":
            return _written(lambda file: np.savez(file, allow_pickle=True, **named))
        case "deflated":
            return _written(lambda file: np.savez_compressed(file, allow_pickle=True, **named))
        case "safetensors":
            return safetensors.numpy.save(named, metadata={"format": "pt"})
        case "pb":
            return bytes(numpy_helper.from_array(array, name).SerializeToString())
    raise ValueError(kind)


def load(path: Path) -> dict[str, Array]:
    """The arrays of a file, by its extension. A .npy's has the file's name."""
    match path.suffix.lower():
        case ".npy":
            return {path.stem: np.load(path)}
        case ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        case ".safetensors":
            return safetensors.numpy.load_file(path)
        case ".pb":
            tensor = onnx.load_tensor(path)
            return {tensor.name: numpy_helper.to_array(tensor)}
    raise ValueError(path)


def npy_with_header(header: str, data: bytes) -> bytes:
    """A .npy whose header says anything at all."""
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode() + data


def safetensors_with_header(header: Mapping[str, object], data: bytes) -> bytes:
    """A .safetensors whose header says anything at all."""
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
