"""The float ops that ONNX Runtime's optimisers and genai's builder write."""

from typing import Any

import numpy as np

from op_cases.case import HIDDEN, Case, case, constant, fed, integers, normal, uniform, weight

X = normal(*HIDDEN)
TOKENS = normal(16, 384, 768)
SENTENCES = normal(2, 384, 768)
ROW = weight(768)
ENDS = fed(np.array([384, 300], np.int32))
ANGLES = [constant(uniform(-1, 1, 4096, 32))] * 2


def own(op: str, label: str, *inputs: Any, **attributes: Any) -> Case:
    return case(op, label, *inputs, domain="com.microsoft", **attributes)


def grouped_query(label: str, tokens: int, lengths: list[int], room: int, **more: Any) -> Case:
    """Sixteen heads of 64 share four."""
    batch = len(lengths)
    past = [normal(batch, 4, room, 64)] * 2
    counts = [fed(np.array(lengths, np.int32) - 1), fed(np.int32(max(lengths)))]
    inputs = [normal(batch, tokens, 24 * 64), None, None, *past, *counts, *ANGLES]
    heads = {"num_heads": 16, "kv_num_heads": 4, "do_rotary": 1}
    return own("GroupQueryAttention", label, *inputs, outputs=3, **heads, **more)


CASES = [
    grouped_query("a prompt of 512", 512, [512], 0),
    grouped_query("a prompt of 2048, window of 256", 2048, [2048], 0, local_window_size=256),
    grouped_query("a token after 2048", 1, [2049], 2048),
    grouped_query("a token for 4 uneven sequences", 1, [1025, 700, 64, 900], 1024),
    own("RotaryEmbedding", "com.microsoft", TOKENS, integers(0, 4096, 16, 384), *ANGLES),
    case("SimplifiedLayerNormalization", "", TOKENS, ROW),
    own("SkipSimplifiedLayerNormalization", "", TOKENS, TOKENS, ROW),
    own("SkipLayerNormalization", "", TOKENS, TOKENS, ROW, ROW, ROW),
    own(
        "EmbedLayerNormalization",
        "",
        *(integers(0, most, 16, 384, dtype=np.int32) for most in (30000, 2)),
        *(weight(rows, 768) for rows in (30000, 512, 2)),
        ROW,
        ROW,
        outputs=2,
    ),
    own(
        "Attention", "com.microsoft", SENTENCES, weight(768, 2304), weight(2304), ENDS, num_heads=12
    ),
    own("MultiHeadAttention", "", *[SENTENCES] * 3, weight(2304), ENDS, num_heads=12),
    own("Gelu", "com.microsoft", X),
    own("BiasGelu", "", X, weight(3072)),
    own("FastGelu", "", X, weight(3072)),
    own("QuickGelu", "", X),
    own("FusedMatMul", "", *[normal(4, 12, 384, 64)] * 2, transB=1, alpha=0.125),
    own("TransposeMatMul", "", normal(768, 384), weight(768, 768), transA=1),
    own("FusedGemm", "", normal(384, 768), weight(768, 768), ROW, transB=1, activation="Relu"),
    own(
        "FusedConv",
        "",
        normal(1, 64, 56, 56),
        weight(64, 64, 3, 3),
        weight(64),
        normal(1, 64, 56, 56),
        pads=[1] * 4,
        activation="Relu",
    ),
]
