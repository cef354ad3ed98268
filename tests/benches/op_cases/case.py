"""What a case is, and the seeded data that it is made of."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

import onnx_models as models

Array = NDArray[Any]

# BERT-base on 4x384 tokens: its feed-forward layer, and the scores of its attention.
HIDDEN = (4, 384, 3072)
SCORES = (4, 12, 384, 384)
# The first feature map of a ResNet, on 6 images.
FEATURES = (6, 64, 112, 112)
# A language model's scores for 128 tokens.
LOGITS = (128, 32000)


@dataclass(frozen=True)
class Data:
    """An input, made only when its case runs. Unless it is a weight, it is fed in each run."""

    make: Callable[[np.random.Generator], Any]
    is_weight: bool = False

    def then(self, change: Callable[[Array], Any]) -> "Data":
        return replace(self, make=lambda random: change(self.make(random)))

    def astype(self, dtype: DTypeLike) -> "Data":
        return self.then(lambda x: x.astype(dtype))


@functools.cache
def _normals() -> Array:
    return np.random.default_rng(0).standard_normal(1 << 25, np.float32)


def normal(*shape: int, scale: float = 1.0) -> Data:
    """Cut from one pool, since drawing them takes longer than most ops."""

    def make(random: np.random.Generator) -> Array:
        count = int(np.prod(shape))
        start = random.integers(_normals().size - count)
        return _normals()[start : start + count].reshape(shape) * np.float32(scale)

    return Data(make)


def uniform(low: float, high: float, *shape: int) -> Data:
    return Data(lambda random: random.random(shape, np.float32) * (high - low) + low)


def integers(low: int, high: int, *shape: int, dtype: Any = np.int64) -> Data:
    return Data(lambda random: random.integers(low, high, shape, dtype))


def mask(share: float, *shape: int) -> Data:
    return uniform(0, 1, *shape).then(lambda x: x < share)


def weight(*shape: int) -> Data:
    return constant(normal(*shape, scale=0.05))


def constant(data: Data) -> Data:
    return replace(data, is_weight=True)


def fed(value: Any) -> Data:
    """A small value that would let the whole op be folded if it were a constant."""
    return Data(lambda _: value)


@dataclass(frozen=True)
class Case:
    """Nodes from `x0`, `x1`.. to `y0`, `y1`.. An input that is not `Data` is a constant."""

    op: str
    label: str
    nodes: Sequence[onnx.NodeProto]
    inputs: Sequence[Any]
    opset: int = 21
    # How far the sides may differ: float32 by this part of a result, and integers by these steps.
    tolerance: float = 1e-4
    steps: int = 0
    is_random: bool = False

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def __str__(self) -> str:
        return f"{self.op}, {self.label}" if self.label else self.op

    def build(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The model, and what it is fed."""
        random = np.random.default_rng(1)
        feeds: dict[str, Array] = {}
        weights: dict[str, Array] = {}
        for at, x in enumerate(self.inputs):
            if isinstance(x, Data):
                (weights if x.is_weight else feeds)[f"x{at}"] = np.asarray(
                    x.make(random), order="C"
                )
            elif x is not None:
                weights[f"x{at}"] = np.asarray(x)
        outputs = [name for node in self.nodes for name in node.output if name.startswith("y")]
        return models.model(self.nodes, feeds, outputs, weights, self.opset), feeds


def case(
    op: str, label: str, *inputs: Any, outputs: int = 1, opset: int = 21, **attributes: Any
) -> Case:
    """One node. An input of `None` is left out."""
    names = " ".join("_" if x is None else f"x{at}" for at, x in enumerate(inputs))
    node = models.node(op, names, " ".join(f"y{at}" for at in range(outputs)), **attributes)
    return Case(op, label, [node], inputs, opset)
