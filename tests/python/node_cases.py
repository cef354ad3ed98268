"""ONNX's node cases, and which of them `node_cases.txt` expects not to pass."""

import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase


@dataclass(frozen=True)
class Entry:
    """A line of the list. Its head explains the fields."""

    kind: str
    subject: str
    named: str
    reason: str


def entries() -> list[Entry]:
    found, reason = [], ""
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith("["):
            reason = line.strip("[]")
        elif line and not line.startswith("#"):
            kind, subject, *named = line.split(maxsplit=2)
            found.append(Entry(kind, subject, named[0] if named else subject, reason))
    return found


@functools.cache
def collect() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def features(graph: onnx.GraphProto, outermost: bool = True) -> Iterator[tuple[str, str]]:
    """The ops and dtypes that a graph uses at any depth, and the kinds of its own values."""
    dtypes = [tensor.data_type for tensor in graph.initializer]
    for value in [*graph.input, *graph.output] if outermost else []:
        yield "value", str(value.type.WhichOneof("value")).removesuffix("_type")
        dtypes.append(value.type.tensor_type.elem_type)
    for node in graph.node:
        yield "op", f"{node.domain}.{node.op_type}".lstrip(".")
        for attribute in node.attribute:
            dtypes.append(attribute.t.data_type)
            yield from features(attribute.g, outermost=False)
    for dtype in dtypes:
        yield "dtype", onnx.TensorProto.DataType.Name(dtype).lower()


def listed(case: TestCase, among: list[Entry]) -> list[Entry]:
    """The entries that apply to a case. If there are none, it must pass."""
    assert case.model is not None
    used = set(features(case.model.graph))
    return [
        entry
        for entry in among
        if (entry.kind, entry.subject) in used
        or (entry.kind in ("case", "random", "near") and re.fullmatch(entry.subject, case.name))
    ]
