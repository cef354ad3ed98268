"""Models of one MatMulNBits, with random weights."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_models import model, node


def layer(
    a: tuple[int, ...],
    n: int,
    bits: int = 4,
    block_size: int = 32,
    zeros: str | None = None,
    flat: bool = False,
    dtype: Any = np.float32,
    **attributes: Any,
) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    """A model whose only input is A, and that input. It has a bias if it has zero points."""
    random, blocks = np.random.default_rng(0), -(-a[-1] // block_size)
    weights: dict[str, NDArray[Any]] = {
        "B": random.integers(0, 256, (n, blocks, block_size * bits // 8), np.uint8),
        "S": (random.uniform(-1, 1, (n, blocks)) / 2**bits).astype(dtype),
    }
    if zeros == "packed":
        weights["Z"] = random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        weights["Z"] = random.uniform(0, 2**bits, (n, blocks)).astype(dtype)
    if flat:
        weights = {name: x if name == "B" else x.ravel() for name, x in weights.items()}
    if zeros:
        weights["bias"] = random.normal(size=n).astype(dtype)
    names = "A B S Z _ bias" if zeros else "A B S"
    sizes = {"K": a[-1], "N": n, "bits": bits, "block_size": block_size}
    step = node("MatMulNBits", names, "y", domain="com.microsoft", **(sizes | attributes))
    graph = model([step], {"A": (dtype, [None] * len(a))}, ["y"], weights)
    return graph, {"A": (random.normal(size=a) / 4).astype(dtype)}
