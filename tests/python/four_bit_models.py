"""Small models whose weights are quantised to 4 bits, or to bytes in blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from onnx_models import model, node

Array = NDArray[Any]

INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, [TensorProto.INT4, TensorProto.UINT4])
RANGES = {INT4: (-8, 8), UINT4: (0, 16), np.dtype("i1"): (-128, 128), np.dtype("u1"): (0, 256)}


def codes(dtype: Any, shape: Sequence[int], seed: int = 0) -> Array:
    low, high = RANGES[np.dtype(dtype)]
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape)).astype(dtype)


def scales(shape: Sequence[int], dtype: Any = np.float32) -> Array:
    return np.asarray(np.random.default_rng(1).uniform(-0.05, 0.05, shape)).astype(dtype)


def in_blocks(shape: Sequence[int], axis: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[axis] = -(-sizes[axis] // size)
    return sizes


def dequantized(
    name: str,
    dtype: Any,
    shape: Sequence[int],
    axis: int | None = None,
    block_size: int = 0,
    zeros: bool = False,
    real: Any = np.float32,
) -> tuple[onnx.NodeProto, dict[str, Array]]:
    """A DequantizeLinear that gives `name`, and its constants. With no axis it has one scale."""
    sizes = [] if axis is None else [shape[axis]]
    if axis is not None and block_size:
        sizes = in_blocks(shape, axis, block_size)
    weights = {f"{name}_codes": codes(dtype, shape), f"{name}_scales": scales(sizes, real)}
    if zeros:
        weights[f"{name}_zeros"] = codes(dtype, sizes, seed=2)
    step = node("DequantizeLinear", " ".join(weights), name, axis=axis, block_size=block_size)
    return step, weights


def gathering(
    dtype: Any,
    shape: Sequence[int],
    zeros: bool = False,
    real: Any = np.float32,
    indices: Any = ((2, -1, 0), (0, 1, -3)),
    **attributes: int,
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A GatherBlockQuantized from a table of `shape` codes, and its input."""
    attributes = {"block_size": 16} | attributes
    sizes = in_blocks(shape, attributes.get("quantize_axis", 1), attributes["block_size"])
    each = 8 // attributes.get("bits", 4) if dtype == np.uint8 else 1
    weights = {"data": codes(dtype, in_blocks(shape, -1, each)), "scales": scales(sizes, real)}
    if zeros:
        weights["zeros"] = codes(dtype, in_blocks(sizes, -1, each), seed=2)
    names = "data ids scales" + " zeros" * zeros
    step = node("GatherBlockQuantized", names, "y", domain="com.microsoft", **attributes)
    ids = np.asarray(indices)
    return model([step], {"ids": (ids.dtype, [None] * ids.ndim)}, ["y"], weights, 21), {"ids": ids}
