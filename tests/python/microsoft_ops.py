"""Builds uses of ONNX Runtime's own ops, for `op_checks`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import onnx_models as models
from op_checks import Array, Noise, Use, build, use

OPSET = 21


def microsoft(op: str, *inputs: Any, **attributes: Any) -> Use:
    """Sums of terms near 1 may cancel, so an error is judged against such terms."""
    return use(op, *inputs, **{"slack": 4.0, "domain": "com.microsoft", **attributes})


def int32(*values: int) -> Array:
    return np.array(values, np.int32)


def alone(each: Use, style: str = "static") -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model of one use, and its inputs."""
    return build([each], OPSET, style)


def answers(each: Use) -> list[Array]:
    """What ONNX Runtime gives."""
    return list(models.reference(*alone(each)).values())


def in_float16(each: Use) -> Use:
    """The same use on rounded inputs, held to what ONNX Runtime makes of those in `float32`."""

    def cast(arrays: Sequence[Any], dtype: Any) -> list[Any]:
        return [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in arrays]

    narrow = cast(each.inputs, np.float16)
    wanted = answers(Use(each.op, cast(narrow, np.float32), each.attributes, each.outputs))
    return Use(each.op, narrow, each.attributes, slack=each.slack).gives(*cast(wanted, np.float16))


def grouped_query(
    tokens: int,
    lengths: Sequence[int],
    room: int | None,
    *,
    packed: bool = False,
    pairs: int = 0,
    positions: Any = None,
    bias: Sequence[int] | None = None,
    sinks: bool = False,
    total: int = 0,
    seed: int = 0,
    **attributes: Any,
) -> Use:
    """Four heads of 32 share two. The sequences end with `lengths`, and the past has `room`."""
    noise, batch, total = Noise(seed), len(lengths), total or max(tokens, *lengths)
    qkv: list[Array | None] = [noise(batch, tokens, 32 * heads) for heads in (4, 2, 2)]
    if packed:
        qkv = [noise(batch, tokens, 32 * 8), None, None]
    past = [None if room is None else noise(batch, 2, room, 32) for _ in "kv"]
    angles = [wave(noise(total + 9, pairs)) if pairs else None for wave in (np.cos, np.sin)]
    rest = [positions, bias and noise(*bias, tokens, total), noise(4) if sinks else None]
    inputs = [*qkv, *past, int32(*lengths) - 1, np.int32(total), *angles, *rest]
    sizes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(pairs > 0), "outputs": 3}
    return microsoft("GroupQueryAttention", *inputs, **(sizes | attributes))
