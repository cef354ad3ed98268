"""The ops of ONNX Runtime's dynamic quantisation."""

from typing import Any

import numpy as np

from op_cases.case import Case, Data, case, constant, fed, integers, normal, uniform, weight

f32, u8, i8 = np.float32, np.uint8, np.int8
BYTES = integers(0, 256, 1, 384, 768, dtype=u8)


def codes(*shape: int) -> Data:
    """Of 7 bits, since without VNNI the peer's sums of pairs saturate."""
    return constant(integers(-64, 64, *shape, dtype=i8))


def scales(*shape: int) -> Data:
    return constant(uniform(5e-4, 1e-3, *shape))


def own(op: str, label: str, *inputs: Any, **attributes: Any) -> Case:
    return case(op, label, *inputs, domain="com.microsoft", **attributes)


def product(label: str, rows: int, terms: int, columns: int) -> Case:
    weights = [codes(terms, columns), scales(columns), None, weight(columns)]
    return own("DynamicQuantizeMatMul", label, normal(1, rows, terms), *weights)


def lstm(batch: int) -> Case:
    """The two sides round X and the states over different ranges."""
    weights, coding = codes(1, 256, 1024), (scales(1), np.zeros(1, i8))
    inputs = normal(100, batch, 256), weights, weights, weight(1, 2048), *[None] * 4, *coding * 2
    label = f"100 steps of 256, batch of {batch}"
    return own("DynamicQuantizeLSTM", label, *inputs, hidden_size=256).but(tolerance=0.15)


CASES = [
    product("", 384, 768, 768),
    product("one token", 1, 2048, 4096),
    own(
        "MatMulIntegerToFloat",
        "",
        *(BYTES, codes(768, 768), fed(f32(0.02)), scales(768), fed(u8(120)), None, weight(768)),
    ),
    own(
        "QAttention",
        "",
        *(BYTES, codes(768, 2304), weight(2304), f32(0.02), f32(5e-4)),
        *(fed(np.array([300], np.int32)), u8(128)),
        num_heads=12,
    ),
    lstm(1),
    lstm(16),
]
