"""A small encoder, decoder and CNN in any float type, with ONNX Runtime's answers for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

import onnx_models as models
from command import Arrays

DTYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
# How far an output may be from the float32 one, as a share of its largest value. For the 16-bit
# types it is ten roundings; for float32, which also adds up in that type, it is a hundred.
TOLERANCES = {"f32": 100 * 2.0**-24, "f16": 10 * 2.0**-11, "bf16": 10 * 2.0**-8}

# Sizes that are not all multiples of a vector or a warp.
BATCH, LENGTH, HEADS, WIDTH, VOCABULARY = 2, 13, 3, 72, 101


class Graph:
    """Collects nodes that compute in one type, with weights that are rounded to another."""

    def __init__(self, dtype: Any, rounding: Any) -> None:
        self.dtype, self.rounding = np.dtype(dtype), rounding
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, NDArray[Any]] = {}
        self.inputs: dict[str, NDArray[Any]] = {}

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op}_{len(self.nodes)}"
        self.nodes.append(models.node(op, " ".join(inputs), output, **attributes))
        return output

    def input(self, name: str, values: NDArray[Any]) -> str:
        self.inputs[name] = values
        return name

    def exactly(self, values: ArrayLike) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights[name] = np.asarray(values)
        return name

    def floats(self, values: ArrayLike) -> str:
        return self.exactly(np.asarray(values).astype(self.rounding).astype(self.dtype))

    def weight(self, *shape: int, scale: float = 0.1, mean: float = 0) -> str:
        return self.floats(self.random.normal(mean, scale, shape))

    def cast(self, x: str, dtype: Any = None) -> str:
        return self("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype or self.dtype))

    def model(self, y: str) -> onnx.ModelProto:
        """Its one output is float32, which NumPy's files can hold."""
        y = self.cast(y, np.dtype("f4"))
        nodes = [*self.nodes, models.node("Identity", y, "y")]
        return models.model(nodes, self.inputs, ["y"], self.weights, opset=22)


def normalise(g: Graph, x: str) -> str:
    return g("LayerNormalization", x, g.weight(WIDTH, mean=1), g.weight(WIDTH))


def dense(g: Graph, x: str, rows: int, columns: int) -> str:
    return g("Add", g("MatMul", x, g.weight(rows, columns, scale=rows**-0.5)), g.weight(columns))


def embed(g: Graph, table: str) -> str:
    ids = g.input("ids", g.random.integers(0, VOCABULARY, (BATCH, LENGTH)))
    return g("Add", g("Gather", table, ids), g.weight(LENGTH, WIDTH))


def attend(g: Graph, q: str, k: str, v: str, mask: Callable[[str], str]) -> str:
    def heads(x: str, order: list[int]) -> str:
        return g("Transpose", g("Reshape", x, g.exactly([BATCH, LENGTH, HEADS, -1])), perm=order)

    scores = g("MatMul", heads(q, [0, 2, 1, 3]), heads(k, [0, 2, 3, 1]))
    weights = g("Softmax", mask(g("Div", scores, g.floats((WIDTH / HEADS) ** 0.5))))
    mixed = g("Transpose", g("MatMul", weights, heads(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return dense(g, g("Reshape", mixed, g.exactly([BATCH, LENGTH, WIDTH])), WIDTH, WIDTH)


def encoder(g: Graph, layers: int) -> str:
    """BERT's kind: a padding mask, normalisation last, and GELU spelled out with Erf."""
    x = normalise(g, embed(g, g.weight(VOCABULARY, WIDTH)))
    seen = g.input("mask", (np.arange(LENGTH) < [[LENGTH], [9]]).astype(np.int64))
    hidden = g("Sub", g.floats(1), g.cast(g("Unsqueeze", seen, g.exactly([1, 2]))))
    penalty = g("Mul", hidden, g.floats(-1e4))
    for _ in range(layers):
        q, k, v = (dense(g, x, WIDTH, WIDTH) for _ in range(3))
        x = normalise(g, g("Add", attend(g, q, k, v, lambda s: g("Add", s, penalty)), x))
        h = dense(g, x, WIDTH, 4 * WIDTH)
        gate = g("Add", g("Erf", g("Div", h, g.floats(2**0.5))), g.floats(1))
        h = g("Mul", g("Mul", h, gate), g.floats(0.5))
        x = normalise(g, g("Add", dense(g, h, 4 * WIDTH, WIDTH), x))
    return x


def decoder(g: Graph, layers: int) -> str:
    """GPT's kind: a causal mask, normalisation first, one Gemm for q, k and v, and tied logits."""
    table = g.weight(VOCABULARY, WIDTH)
    x = embed(g, table)
    causal, lowest = g.exactly(np.tri(LENGTH, dtype=bool)), g.floats(-np.inf)
    for layer in range(layers):
        rows = g("Reshape", normalise(g, x), g.exactly([-1, WIDTH]))
        joined = g("Gemm", rows, g.weight(WIDTH, 3 * WIDTH), g.weight(3 * WIDTH))
        q, k, v = (f"{part}_{layer}" for part in "qkv")
        g.nodes.append(models.node("Split", joined, f"{q} {k} {v}", axis=1, num_outputs=3))
        x = g("Add", x, attend(g, q, k, v, lambda s: g("Where", causal, s, lowest)))
        h = g("Gelu", dense(g, normalise(g, x), WIDTH, 4 * WIDTH), approximate="tanh")
        x = g("Add", x, dense(g, h, 4 * WIDTH, WIDTH))
    return g("MatMul", normalise(g, x), g("Transpose", table))


def cnn(g: Graph, layers: int) -> str:
    """ResNet's kind, with a depthwise and a 1x1 convolution too."""

    def convolve(x: str, into: int, channels: int, size: int, group: int = 1, step: int = 1) -> str:
        fan = channels // group * size * size
        w = g.weight(into, channels // group, size, size, scale=fan**-0.5)
        x = g("Conv", x, w, pads=[size // 2] * 4, strides=[step] * 2, group=group)
        return g("BatchNormalization", x, *(g.weight(into, mean=mean) for mean in (1, 0, 0, 1)))

    x = g.cast(g.input("pixels", g.random.standard_normal((BATCH, 3, 30, 33), np.float32)))
    x = g("Relu", convolve(x, 16, 3, 7, step=2))
    x = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(layers):
        x = g("Relu", g("Add", convolve(g("Relu", convolve(x, 16, 16, 3)), 16, 16, 3), x))
    x = convolve(convolve(x, 16, 16, 3, group=16), 24, 16, 1)
    pooled = g("GlobalAveragePool", g("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]))
    logits = g("Gemm", g("Flatten", pooled), g.weight(10, 24), g.weight(10), transB=1)
    # The features are given too, since an average would hide a few wrong ones.
    return g("Concat", logits, g("Flatten", x), axis=1)


KINDS = {function.__name__: function for function in (encoder, decoder, cnn)}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    inputs: Arrays
    # Computed in float32, from the same rounded weights.
    expected: NDArray[np.float32]
    tolerance: float

    def error(self, outputs: Arrays) -> float:
        """The largest difference, as a share of the largest expected value."""
        assert outputs["y"].shape == self.expected.shape
        return float(abs(outputs["y"] - self.expected).max() / abs(self.expected).max())


def case(kind: str, dtype: str, layers: int = 2) -> Case:
    graphs = [Graph(computed, DTYPES[dtype]) for computed in (DTYPES[dtype], np.float32)]
    model, wide = (graph.model(KINDS[kind](graph, layers)) for graph in graphs)
    inputs = graphs[0].inputs
    return Case(model, inputs, models.reference(wide, inputs)["y"], TOLERANCES[dtype])
