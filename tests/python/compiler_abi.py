"""The structs of plugbay.h that a compiler meets, for ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
from numpy.typing import NDArray

FIXED_SHAPES, INLINE_WEIGHTS, KEEPS_WEIGHTS = 1, 2, 4
CONSTANT = 4
INVALID_ARGUMENT, UNIMPLEMENTED, INTERNAL = 3, 12, 13


def slot(*arguments: Any) -> Any:
    """A function that returns an error."""
    return ctypes.CFUNCTYPE(c_void_p, *arguments)


class Str(Structure):
    _fields_ = (("data", c_void_p), ("length", c_uint64))

    def read(self) -> bytes:
        return ctypes.string_at(self.data, self.length) if self.length else b""


class DType(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))

    def read(self) -> np.dtype[Any]:
        if self.code == 4:
            return np.dtype("bfloat16")
        name: str = f"{ {0: 'i', 1: 'u', 2: 'f', 6: 'b'}[self.code] }{self.bits // 8}"
        return np.dtype(name)


class Tensor(Structure):
    _fields_ = (
        ("struct_size", c_uint64),
        ("dtype", DType),
        ("flags", c_uint32),
        ("rank", c_uint64),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("handle", c_void_p),
        ("offset", c_uint64),
        ("data", c_void_p),
    )

    def sizes(self) -> list[int]:
        return list(self.shape[: self.rank])

    def at(self, address: int) -> NDArray[Any]:
        """An array of its type and shape over that memory."""
        empty = np.empty(self.sizes(), self.dtype.read())
        if not empty.size:
            return empty
        memory = np.ctypeslib.as_array(ctypes.cast(address, POINTER(c_uint8)), [empty.nbytes])
        array: NDArray[Any] = memory.view(empty.dtype).reshape(empty.shape)
        return array

    def on_device(self) -> NDArray[Any]:
        return self.at((self.handle or 0) + self.offset)


Tensors = POINTER(POINTER(Tensor))


class Call(Structure):
    _fields_ = (
        ("struct_size", c_uint64),
        *((name, c_void_p) for name in ("host", "device", "stream", "native", "attributes")),
        *((name, Tensors) for name in ("inputs", "outputs", "retained")),
        *((f"{it}_count", c_uint32) for it in ("attribute", "input", "output", "retained")),
        ("in_place", c_uint64),
        ("fault", c_void_p),
        ("allocate", c_void_p),
        ("define_output", slot(c_void_p, c_uint32, DType, c_uint64, POINTER(c_int64), Tensors)),
    )


class GraphNode(Structure):
    _fields_ = (
        ("struct_size", c_uint64),
        ("domain", Str),
        ("op", Str),
        ("attributes", c_void_p),
        ("inputs", Tensors),
        ("outputs", Tensors),
        *((f"{it}_count", c_uint32) for it in ("attribute", "input", "output")),
        ("precision", DType),
        ("model", Str),
    )


class Weight(Structure):
    _fields_ = (("struct_size", c_uint64), ("name", Str), ("tensor", POINTER(Tensor)))


class Graph(Structure):
    _fields_ = (
        ("struct_size", c_uint64),
        ("model", Str),
        ("weights", POINTER(POINTER(Weight))),
        ("inputs", Tensors),
        ("outputs", Tensors),
        *((f"{it}_count", c_uint32) for it in ("weight", "input", "output")),
        ("precision", DType),
    )


class ByteSink(Structure):
    _fields_ = (("struct_size", c_uint64), ("write", slot(c_void_p, ctypes.c_char_p, c_uint64)))


SLOTS = {
    "supports": slot(c_void_p, POINTER(GraphNode)),
    "compile": slot(c_void_p, c_void_p, POINTER(Graph), POINTER(c_void_p)),
    "run": slot(c_void_p, POINTER(Call)),
    "destroy": ctypes.CFUNCTYPE(None, c_void_p),
    "fingerprint": ctypes.CFUNCTYPE(None, c_void_p, POINTER(Str)),
    "save": slot(c_void_p, c_void_p, POINTER(ByteSink)),
    "load": slot(c_void_p, c_void_p, POINTER(Graph), Str, POINTER(c_void_p)),
}


class Compiler(Structure):
    _fields_ = (("struct_size", c_uint64), ("opset", c_uint32), ("flags", c_uint32), *SLOTS.items())
