"""Weights of 4 bits, and the ops of ONNX Runtime's QOperator format."""

from typing import Any

import numpy as np

import onnx_models as models
from four_bit_models import INT4, UINT4
from op_cases.case import (
    FEATURES,
    HIDDEN,
    SCORES,
    Case,
    Data,
    case,
    constant,
    integers,
    mask,
    normal,
    uniform,
)

f32, u8, i8 = np.float32, np.uint8, np.int8
IN, OTHER, OUT = (f32(0.02), u8(128)), (f32(0.03), u8(100)), (f32(0.04), u8(120))
FRACTION = f32(1 / 256), u8(0)


def own(op: str, label: str, *inputs: Any, **attributes: Any) -> Case:
    return case(op, label, *inputs, domain="com.microsoft", **attributes).but(steps=1)


def activations(*shape: int) -> Data:
    return integers(0, 256, *shape, dtype=u8)


def codes(dtype: Any, *shape: int) -> Data:
    low, high = {INT4: (-8, 8), UINT4: (0, 16), i8: (-64, 64), u8: (0, 256)}[dtype]
    return constant(integers(low, high, *shape, dtype=np.int16).astype(dtype))


def scales(*shape: int) -> Data:
    return constant(uniform(0.001, 0.01, *shape))


def dequantized(op: str, label: str, x: Data, axis: int, *weights: Data) -> Case:
    """An op of a weight that a DequantizeLinear makes from blocks of 32."""
    names = " ".join(f"x{at + 1}" for at in range(len(weights)))
    nodes = [models.node("DequantizeLinear", names, "w", axis=axis, block_size=32)]
    nodes.append(models.node(op, "w x0" if op == "Gather" else "x0 w", "y0"))
    return Case(op, label, nodes, [x, *weights])


def softmax() -> Case:
    """Its attribute `opset` has the name of an argument of `case`."""
    node = models.node("QLinearSoftmax", "x0 x1 x2 x3 x4", "y0", domain="com.microsoft", opset=13)
    return Case("QLinearSoftmax", "", [node], [activations(*SCORES), *IN, *FRACTION], steps=1)


def embedding() -> Case:
    tables = [codes(u8, *shape) for shape in [(30522, 768), (512, 768), (2, 768), (768,), (768,)]]
    ids, segments, ones = (
        integers(low, high, 4, 384, dtype=np.int32) for low, high in [(0, 30522), (0, 2), (1, 2)]
    )
    inputs = [ids, segments, *tables, ones, *[IN[0]] * 5, *[IN[1]] * 5]
    return own("QEmbedLayerNormalization", "", *inputs, outputs=2)


TOKENS, X, IMAGES = integers(0, 32000, 4, 384), activations(*HIDDEN), activations(*FEATURES)
PIXELS = activations(1, 56, 56, 64)
CASES = [
    own("GatherBlockQuantized", "int4", codes(INT4, 32000, 768), TOKENS, scales(32000, 6)),
    own(
        "GatherBlockQuantized",
        "4 bits in uint8, with zero points",
        *(codes(u8, 32000, 384), TOKENS, scales(32000, 24), codes(u8, 32000, 12)),
        block_size=32,
    ),
    own("GatherBlockQuantized", "8 bits", codes(u8, 32000, 768), TOKENS, scales(32000, 6), bits=8),
    dequantized("Gather", "of int4", TOKENS, 1, codes(INT4, 32000, 768), scales(32000, 24)),
    # The peer rounds this product's activations to 8 bits.
    dequantized(
        "MatMul",
        "by uint4",
        normal(384, 768),
        0,
        *(codes(UINT4, 768, 3072), scales(24, 3072), codes(UINT4, 24, 3072)),
    ).but(tolerance=0.05),
    own("QuantizeLinear", "of com.microsoft", normal(*HIDDEN), *IN),
    own("DequantizeLinear", "of com.microsoft", X, *IN),
    own("QLinearAdd", "", X, *IN, X, *OTHER, *OUT),
    own("QLinearAdd", "of a bias", X, *IN, codes(u8, HIDDEN[-1]), *OTHER, *OUT),
    own("QLinearMul", "", X, *IN, X, *OTHER, *OUT),
    own("QLinearSigmoid", "", X, *IN, *FRACTION),
    own("QLinearLeakyRelu", "", X, *IN, *OUT, alpha=0.1),
    softmax(),
    own("QLinearAveragePool", "", IMAGES, *IN, *OUT, kernel_shape=[3, 3], strides=[2, 2]),
    own("QLinearGlobalAveragePool", "", activations(32, 2048, 7, 7), *IN, *OUT),
    own("QLinearConcat", "", *OUT, IMAGES, *IN, IMAGES, *OUT, axis=1),
    own("QLinearWhere", "", mask(0.5, *HIDDEN), X, *IN, X, *OUT, *OUT),
    own(
        "QGemm",
        "",
        *(activations(384, 768), *IN, codes(i8, 3072, 768), f32(0.002), i8(0)),
        *(constant(integers(-9999, 9999, 3072, dtype=np.int32)), *OUT),
        transB=1,
    ),
    own(
        "QLinearConv",
        "channels last",
        *(PIXELS, *IN, codes(i8, 64, 64, 3, 3), f32(0.002), i8(0), *OUT),
        channels_last=1,
        pads=[1] * 4,
    ),
    embedding(),
]
