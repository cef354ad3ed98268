"""Runs many single ops in one model, and compares each with an independent answer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

import onnx_models as models
from command import Plugbay

Array = NDArray[Any]

# How the inputs reach the ops. Under "static", lists and scalars of int64 are constants, as
# exporters write them. Under "dynamic" only ranks are declared, and each input is a reversed view.
# Under "undeclared" the ops are routed as eager calls are. Under "constant" they are folded.
STYLES = ["static", "dynamic", "undeclared", "constant"]

# Relative errors that a short formula may make, by the size of a float.
RELATIVE = {2: 2e-3, 4: 2e-6, 8: 1e-13}


@dataclass
class Use:
    """One node, with its inputs. An input of `None` is left out."""

    op: str
    inputs: list[Array | None]
    attributes: dict[str, Any]
    outputs: int = 1
    # The expected outputs. Without them, the test's oracle gives them.
    answers: Sequence[Any] | None = None
    # An absolute error, as a multiple of the relative one, for results whose terms cancel.
    slack: float = 0.0
    names: list[str] = field(default_factory=list)

    def gives(self, *answers: Any) -> "Use":
        self.answers, self.outputs = answers, len(answers)
        return self

    def __str__(self) -> str:
        types = [None if x is None else f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        return f"{self.op}{self.attributes} of {types}"


def use(op: str, *inputs: Any, outputs: int = 1, slack: float = 0.0, **attributes: Any) -> Use:
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return Use(op, arrays, attributes, outputs, slack=slack)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


class Noise:
    """Seeded inputs."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def __call__(self, *shape: int, dtype: Any = np.float32) -> Array:
        kind, values = np.dtype(dtype).kind, np.asarray(self.random.normal(size=shape))
        scaled = {"f": values, "b": values > 0, "i": values * 4, "u": abs(values) * 4}[kind]
        return np.asarray(scaled).astype(dtype)

    def indices(self, low: Any, high: Any, *shape: int, dtype: Any = np.int64) -> Array:
        return np.asarray(self.random.integers(low, high, shape)).astype(dtype)


def build(uses: Sequence[Use], opset: int, style: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A model of all the uses, and its inputs."""
    nodes, feeds, weights = [], {}, {}
    declared: dict[str, models.Declared] = {}
    for number, each in enumerate(uses):
        names = ["_" if x is None else f"x{number}_{at}" for at, x in enumerate(each.inputs)]
        for name, x in zip(names, each.inputs, strict=True):
            if x is None:
                continue
            if style == "constant" or (style == "static" and x.dtype == np.int64 and x.ndim < 2):
                weights[name] = x
            elif style == "dynamic" and x.ndim > 1:
                feeds[f"{name}t"], declared[f"{name}t"] = x.T.copy(), (x.dtype, [None] * x.ndim)
                nodes.append(models.node("Transpose", f"{name}t", name))
            else:
                shapes: dict[str, models.Shape] = {"static": x.shape, "dynamic": [None] * x.ndim}
                feeds[name], declared[name] = x, (x.dtype, shapes.get(style))
        each.names = [f"y{number}_{at}" for at in range(each.outputs)]
        nodes.append(models.node(each.op, " ".join(names), " ".join(each.names), **each.attributes))
    outputs = [name for each in uses for name in each.names]
    return models.model(nodes, declared, outputs, weights, opset), feeds


def onnx_reference(model: onnx.ModelProto, feeds: dict[str, Array]) -> dict[str, Array]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        values = ReferenceEvaluator(model).run(None, feeds)
    return {y.name: np.asarray(x) for y, x in zip(model.graph.output, values, strict=True)}


Oracle = Callable[[onnx.ModelProto, dict[str, Array]], dict[str, Array]]


def differences(each: Use, wanted: Sequence[Any], found: dict[str, Array]) -> list[str]:
    flaws = []
    for name, answer in zip(each.names, wanted, strict=True):
        got, want = found[name], np.asarray(answer)
        try:
            assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got!r} for {want!r}"
            if got.dtype.kind == "f":
                rtol = RELATIVE[got.itemsize]
                atol = rtol * each.slack + float(np.finfo(got.dtype).tiny)
                np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)
            else:
                np.testing.assert_array_equal(got, want)
        except AssertionError as error:
            flaws.append(f"{each}: {error}")
    return flaws


@dataclass(frozen=True)
class Checker:
    """Holds uses to their answers in every style on the CPU, and in two on each other device."""

    plugbay: Plugbay
    devices: dict[str, list[Any]]

    def run(
        self, uses: Sequence[Use], opset: int = 29, style: str = "static", device: str = "cpu"
    ) -> dict[str, Array]:
        model, feeds = build(uses, opset, style)
        path = models.save(model, self.plugbay.folder / "model.onnx")
        return self.plugbay.run(path, feeds, *self.devices[device]).outputs

    def __call__(self, uses: Sequence[Use], opset: int = 29, by: Oracle = onnx_reference) -> None:
        asked = [each for each in uses if each.answers is None]
        known = by(*build(asked, opset, "static")) if asked else {}
        wanted = [each.answers or [known[name] for name in each.names] for each in uses]
        others = [(style, device) for style in STYLES[:2] for device in ("queue", "toy")]
        for style, device in [(style, "cpu") for style in STYLES] + others:
            found = self.run(uses, opset, style, device)
            pairs = zip(uses, wanted, strict=True)
            flaws = [flaw for each, want in pairs for flaw in differences(each, want, found)]
            assert not flaws, f"{len(flaws)} wrong, {style} on {device}:\n" + "\n".join(flaws[:8])

    def refuses(self, each: Use, words: str, opset: int = 29) -> None:
        """The message names the op, whether the flaw is found in planning or in the run."""
        for style in STYLES[:2]:
            model, feeds = build([each], opset, style)
            path = models.save(model, self.plugbay.folder / "model.onnx")
            np.savez(self.plugbay.folder / "inputs.npz", allow_pickle=False, **feeds)
            message = self.plugbay.fails("run", path, *(["--input", "inputs.npz"] if feeds else []))
            assert each.op in message, message
            assert words in message, message
