"""Models with small inputs and outputs whose inner tensors can be of any size.

Each spreads a column and a row into a float16 matrix, in which every row differs from its
neighbours, and gives only the rows that it is asked for.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from small_models import TOLERANCES, Case, Graph

COLUMNS = 4096
Matrix = NDArray[Any]


def softmax(x: Matrix) -> Matrix:
    powers = np.exp(x - x.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def reverse(g: Graph, x: str) -> str:
    backwards = g("Slice", x, *(g.exactly([n]) for n in (-1, -COLUMNS - 1, 1, -1)))
    return g("Concat", backwards, g("Slice", x, *(g.exactly([n]) for n in (0, 8, 1))), axis=1)


FACTOR = np.random.default_rng(0).integers(-1, 2, (COLUMNS, 8)) / 64

# What is done to the matrix, and what that does to some of its rows.
OPS: dict[str, tuple[Callable[[Graph, str], str], Callable[[Matrix], Matrix]]] = {
    "elementwise": (lambda g, x: g("Neg", x), np.negative),
    "copy": (reverse, lambda x: np.hstack([x[:, ::-1], x[:, :8]])),
    "reduction": (
        lambda g, x: g("ReduceMean", x, g.exactly([1])),
        lambda x: x.mean(1, keepdims=True),
    ),
    "softmax": (lambda g, x: g("Softmax", x), softmax),
    "product": (lambda g, x: g("MatMul", x, g.floats(FACTOR)), lambda x: x @ FACTOR),
}


def case(op: str, elements: int) -> Case:
    """The op on a matrix of a few rows more than `elements`."""
    rows = elements // COLUMNS + 5
    # Both ends, and each side of the places where 32-bit offsets of bytes or elements wrap.
    edges = [0, *(elements // COLUMNS // share for share in (4, 2, 1)), rows]
    picked = np.unique(np.clip(np.add.outer(edges, [-1, 0, 1]), 0, rows - 1))
    column = (np.arange(rows) % 61 / 16 + 0.25).astype("f2")[:, None]
    row = (np.arange(COLUMNS) % 29 / 16).astype("f2")
    build, compute = OPS[op]
    g = Graph(np.float16, np.float16)
    matrix = g("Mul", g.input("column", column), g.input("row", row))
    model = g.model(g("Gather", build(g, matrix), g.input("picked", picked)))
    expected = compute((column[picked] * row).astype("f8")).astype("f4")
    return Case(model, g.inputs, expected, TOLERANCES["f16"])
