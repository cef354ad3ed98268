"""Products, normalisation, attention, recurrence and quantisation."""

from typing import Any

import numpy as np

from op_cases.case import (
    FEATURES,
    HIDDEN,
    LOGITS,
    SCORES,
    Case,
    Data,
    case,
    constant,
    integers,
    normal,
    uniform,
    weight,
)

f32, u8, i8 = np.float32, np.uint8, np.int8
X = normal(*HIDDEN)
MAP = normal(*FEATURES)
TOKENS = normal(16, 384, 768)
HEADS = normal(1, 12, 384, 64)
CHANNELS = [weight(64), weight(64), weight(64), constant(uniform(0.5, 2, 64))]
ANGLES = [constant(uniform(-1, 1, 1024, 64))] * 2


def activations(*shape: int) -> Data:
    """Of 7 bits, since without VNNI the peer's sums of pairs saturate."""
    return integers(0, 128, *shape, dtype=u8)


def filters(*shape: int) -> Data:
    return constant(integers(-127, 128, *shape, dtype=i8))


def quantised(op: str, x: Data, w: Data, **attributes: Any) -> Case:
    inputs = [x, f32(0.02), u8(64), w, f32(0.002), i8(0), f32(0.1), u8(128)]
    return case(op, "", *inputs, **attributes).but(steps=1)


def recurrent(op: str, steps: int, batch: int, size: int, ways: int = 1, **attributes: Any) -> Case:
    rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * size
    weights = [weight(ways, rows, size), weight(ways, rows, size), weight(ways, 2 * rows)]
    name = f"{steps} steps of {size}" + f", batch of {batch}" * (batch > 1)
    if ways == 2:
        name, attributes["direction"] = f"{name}, both ways", "bidirectional"
    return case(op, name, normal(steps, batch, size), *weights, hidden_size=size, **attributes)


CASES = [
    case("MatMul", "by weights", normal(1, 384, 768), weight(768, 768)),
    case("MatMul", "one token", normal(1, 2048), weight(2048, 4096)),
    case("MatMul", "one token by values", normal(1, 32, 1, 2048), normal(1, 32, 2048, 128)),
    case("MatMul", "a vector by an input", normal(1, 2048), normal(2048, 2048)),
    case("MatMul", "queries by keys", HEADS, normal(1, 12, 64, 384)),
    case("MatMul", "many of 4x4", normal(50_000, 4, 4), normal(50_000, 4, 4)),
    case("MatMul", "float16", normal(384, 768).astype("e"), weight(768, 768).astype("e")),
    case("MatMul", "float64", normal(256, 512).astype("d"), normal(512, 512).astype("d")),
    case("Gemm", "a classifier", normal(64, 2048), weight(1000, 2048), weight(1000), transB=1),
    case(
        "Gemm",
        "scaled",
        normal(768, 384),
        normal(768, 768),
        normal(384, 768),
        transA=1,
        alpha=0.5,
        beta=2.0,
    ),
    case("Einsum", "scores", HEADS, HEADS, equation="bhqd,bhkd->bhqk"),
    case(
        "Einsum", "masks", normal(1, 100, 256), normal(1, 256, 128, 128), equation="bqc,bchw->bqhw"
    ),
    case("Einsum", "dot products", TOKENS, TOKENS, equation="bnd,bnd->bn"),
    case("Det", "of 3x3", normal(50_000, 3, 3)),
    case(
        "Det",
        "of 64x64",
        normal(100, 64, 64, scale=0.02).then(lambda x: x + np.eye(64, dtype=f32)),
    ),
    case("Softmax", "scores", normal(*SCORES)),
    case("Softmax", "channels", normal(1, 21, 512, 512), axis=1),
    case("Softmax", "2 classes", normal(500_000, 2)),
    case("Softmax", "box bins", normal(8400, 16, 4), axis=1),
    case("LogSoftmax", "logits", normal(*LOGITS)),
    case("LayerNormalization", "", TOKENS, weight(768), weight(768)),
    case(
        "LayerNormalization",
        "float16",
        *(x.astype("e") for x in [TOKENS, weight(768), weight(768)]),
    ),
    case("RMSNormalization", "", normal(1, 1024, 4096), weight(4096), opset=23),
    case("BatchNormalization", "", MAP, *CHANNELS),
    case("InstanceNormalization", "", MAP, *CHANNELS[:2]),
    case("GroupNormalization", "", normal(2, 320, 64, 64), weight(320), weight(320), num_groups=32),
    case("LpNormalization", "", TOKENS),
    case("MeanVarianceNormalization", "", MAP).but(tolerance=1e-3),
    case("LRN", "", normal(4, 96, 55, 55), size=5),
    case(
        "RotaryEmbedding",
        "",
        normal(1, 32, 1024, 128),
        *ANGLES,
        integers(0, 1024, 1, 1024),
        opset=23,
    ),
    case(
        "RotaryEmbedding",
        "interleaved",
        normal(1, 1024, 4096),
        *ANGLES,
        integers(0, 1024, 1, 1024),
        opset=23,
        interleaved=1,
        num_heads=32,
    ),
    case("Attention", "an encoder", HEADS, HEADS, HEADS, opset=23),
    case(
        "Attention",
        "causal and grouped",
        normal(1, 16, 512, 64),
        *[normal(1, 4, 512, 64)] * 2,
        opset=23,
        is_causal=1,
    ),
    case("Attention", "one token", normal(1, 32, 1, 128), *[normal(1, 8, 2048, 128)] * 2, opset=23),
    case(
        "LinearAttention",
        "gated delta",
        *[normal(1, 128, 512, scale=0.1)] * 3,
        None,
        uniform(-1, 0, 1, 128, 8),
        uniform(0, 1, 1, 128, 8),
        outputs=2,
        opset=27,
        q_num_heads=8,
        kv_num_heads=8,
    ),
    case(
        "CausalConvWithState",
        "",
        normal(1, 2048, 512),
        weight(2048, 1, 4),
        weight(2048),
        normal(1, 2048, 3),
        outputs=2,
        opset=27,
        activation="silu",
    ),
    *(recurrent(op, 200, 1, 256) for op in ["RNN", "GRU", "LSTM"]),
    recurrent("GRU", 50, 16, 128, 2, linear_before_reset=1),
    recurrent("LSTM", 50, 16, 256, 2),
    recurrent("LSTM", 50, 1, 1024),
    case("QuantizeLinear", "", X, f32(0.02), u8(128)).but(steps=1),
    case("DequantizeLinear", "", activations(*HIDDEN), f32(0.02), u8(64)),
    case("DynamicQuantizeLinear", "", X, outputs=3).but(steps=1),
    case("MatMulInteger", "", activations(384, 768), filters(768, 768), u8(64)),
    case(
        "ConvInteger",
        "",
        activations(1, 64, 56, 56),
        filters(64, 64, 3, 3).astype(u8),
        u8(64),
        pads=[1] * 4,
    ),
    quantised("QLinearMatMul", activations(384, 768), filters(768, 768)),
    quantised("QLinearConv", activations(1, 64, 112, 112), filters(64, 64, 3, 3), pads=[1] * 4),
]
