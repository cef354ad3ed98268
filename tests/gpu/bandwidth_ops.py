"""The ops whose speed is bounded by memory, for ONNX and for PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Op(NamedTuple):
    onnx: str
    # Of the matrices `a` and `b`, and `row`, which is broadcast.
    operands: tuple[str, ...]
    columns: int
    # Takes the module `torch`, then the operands.
    eager: Callable[..., Any]

    def matrices_moved(self) -> int:
        return 1 + len(set(self.operands) - {"row"})


OPS = {
    "add": Op("Add", ("a", "b"), 1024, lambda _, a, b: a + b),
    "add-row": Op("Add", ("a", "row"), 1024, lambda _, a, row: a + row),
    "relu": Op("Relu", ("a",), 1024, lambda _, a: a.relu()),
    "gelu": Op("Gelu", ("a",), 1024, lambda torch, a: torch.nn.functional.gelu(a)),
    **{
        f"softmax-{columns}": Op("Softmax", ("a",), columns, lambda _, a: a.softmax(-1))
        for columns in (128, 1024, 8192)
    },
}
