"""Ops that do no work alone, each in the smallest graph that puts it to use."""

from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.parser import parse_graph

from onnx_models import node
from op_cases.case import HIDDEN, Case, fed, normal

X = normal(*HIDDEN)
PART = normal(384, 3072)
STEPS = normal(100, 64, 768)
STATE = normal(64, 768)

THEN = parse_graph("then () => (float[4, 384, 3072] a) { a = Relu(x1) }")
ELSE = parse_graph("else () => (float[4, 384, 3072] b) { b = Neg(x1) }")
TURN = parse_graph("""
    turn (int64 i, bool go, float[64, 768] h) => (bool on, float[64, 768] next, float[64, 768] out)
    { on = Identity(go)  next = Add(h, x2)  out = Relu(next) }""")
STEP = parse_graph("""
    step (float[64, 768] h, float[64, 768] x) => (float[64, 768] next, float[64, 768] out)
    { next = Add(h, x)  out = Relu(next) }""")
EACH = parse_graph("each (float[384, 3072] a) => (float[384, 3072] b) { b = Relu(a) }")

GATHERED = node("SequenceConstruct", "x0 x1 x2", "s")
JOINED = node("ConcatFromSequence", "t", "y0", axis=0)
ROW = numpy_helper.from_array(np.arange(3072, dtype=np.float32))


def on_sequence(op: str, inputs: str, *more: Any, **attributes: Any) -> Case:
    """An op from the sequence `s` of three tensors to another."""
    nodes = [GATHERED, node(op, inputs, "t", **attributes), JOINED]
    return Case(op, "then joined", nodes, [PART] * 3 + list(more))


def scaling(count: str) -> list[Any]:
    return [node("Cast", count, "f", to=TensorProto.FLOAT), node("Mul", "x0 f", "y0")]


WRAPPED = node("Optional", "x0", "o")
UNWRAPPED = [WRAPPED, node("OptionalGetElement", "o", "e"), node("Relu", "e", "y0")]
STACKED = [GATHERED, node("ConcatFromSequence", "s", "y0", axis=0, new_axis=1)]

CASES = [
    Case(
        "Constant", "added", [node("Constant", "", "c", value=ROW), node("Add", "x0 c", "y0")], [X]
    ),
    Case(
        "Shape",
        "to expand to",
        [node("Shape", "x0", "s"), node("Expand", "x1 s", "y0")],
        [X, normal(3072)],
    ),
    Case("Size", "as a factor", [node("Size", "x0", "n"), *scaling("n")], [X]),
    Case("If", "", [node("If", "x0", "y0", then_branch=THEN, else_branch=ELSE)], [fed(True), X]),
    Case(
        "Loop", "100 turns", [node("Loop", "x0 x1 x2", "y0 y1", body=TURN)], [fed(100), True, STATE]
    ),
    Case(
        "Scan",
        "100 steps",
        [node("Scan", "x0 x1", "y0 y1", body=STEP, num_scan_inputs=1)],
        [STATE, STEPS],
    ),
    *(Case(op, "into Relu", UNWRAPPED, [X]) for op in ["Optional", "OptionalGetElement"]),
    Case(
        "OptionalHasElement",
        "as a factor",
        [WRAPPED, node("OptionalHasElement", "o", "n"), *scaling("n")],
        [X],
    ),
    *(
        Case(op, "a stack", STACKED, [PART] * 3)
        for op in ["SequenceConstruct", "ConcatFromSequence"]
    ),
    Case("SequenceAt", "", [GATHERED, node("SequenceAt", "s x3", "y0")], [X, X, X, fed(1)]),
    Case(
        "SequenceLength",
        "as a factor",
        [GATHERED, node("SequenceLength", "s", "n"), *scaling("n")],
        [X] * 3,
    ),
    Case(
        "SequenceEmpty",
        "then filled",
        [node("SequenceEmpty", "", "s"), node("SequenceInsert", "s x0", "t"), JOINED],
        [X],
    ),
    Case(
        "SplitToSequence", "then joined", [node("SplitToSequence", "x0", "t", axis=1), JOINED], [X]
    ),
    on_sequence("SequenceInsert", "s x3", PART),
    on_sequence("SequenceErase", "s x3", fed(1)),
    on_sequence("SequenceMap", "s", body=EACH),
]
