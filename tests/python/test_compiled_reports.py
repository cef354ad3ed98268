"""What `inspect`, `--explain`, `--profile`, `--trace` and `--verify` say of compiled parts."""

import json

import numpy as np
import pytest

from flawed_compiler import FIXED_SHAPES, STREAMS, SYNCHRONOUS
from onnx_models import model, node, save

RANDOM = np.random.default_rng(0)
INPUTS = {"x": RANDOM.standard_normal((3, 16), "f4")}


@pytest.fixture
def layers(tmp_path):
    """Two parts, with an op between them that the compiler declines."""
    nodes = [
        node("MatMul", "x u", "p"),
        node("Relu", "p", "h"),
        node("Sin", "h", "s"),
        node("Relu", "s", "r"),
        node("MatMul", "r v", "q"),
        node("Relu", "q", "t"),
        node("Add", "t q", "y"),
    ]
    shapes = {"u": (16, 400), "v": (400, 400)}
    weights = {name: RANDOM.standard_normal(shape, "f4") for name, shape in shapes.items()}
    np.savez(tmp_path / "x.npz", **INPUTS)
    return save(model(nodes, {"x": ("f4", ["n", 16])}, ["y"], weights), tmp_path / "model.onnx")


def on(library):
    return ["--plugin", library, "--device", "flawed"]


def test_inspect_says_that_the_device_has_a_compiler(plugbay, flawed_compiler, layers):
    said = plugbay("inspect", layers, *on(flawed_compiler(SYNCHRONOUS))).stdout
    assert "flawed:0 has a compiler, for opset 13, which takes 6 nodes in 2 parts." in said
    assert "compiler" not in plugbay("inspect", layers).stdout


@pytest.mark.parametrize("streams", [SYNCHRONOUS, STREAMS])
def test_each_report_names_the_parts(plugbay, flawed_compiler, layers, streams):
    options = ["--explain", "--profile", "--trace", "trace.json"]
    report = plugbay.run(layers, INPUTS, *on(flawed_compiler(streams)), *options).report
    first, second = ["part 1 (flawed)"], ["part 2 (flawed)"]
    kernels = [node["kernels"] for node in report["nodes"] if node["route"] == "compiled"]
    assert kernels == [first] * 2 + [second] * 4
    rows = {(row["op"], row["route"], row["launches"]) for row in report["profile"]["ops"]}
    assert rows == {("part 1", "compiled", 1), ("Sin", "fallback", 1), ("part 2", "compiled", 1)}
    events = json.loads((plugbay.folder / "trace.json").read_text())["traceEvents"]
    spans = {(event.get("cat"), event["name"]) for event in events}
    assert {("op", "part 1"), ("op", "part 2"), ("compile", "part 2")} <= spans


@pytest.mark.parametrize(
    ("streams", "flags"), [(STREAMS, 0), pytest.param(0, FIXED_SHAPES, marks=pytest.mark.slow)]
)
def test_verify_compares_each_part_with_the_cpu(plugbay, flawed_compiler, layers, streams, flags):
    outcome = plugbay.run(layers, INPUTS, *on(flawed_compiler(streams, flags)), "--verify")
    assert "verified: 3 ops and compiled parts match the CPU" in outcome.stderr


def test_verify_names_a_wrong_part_and_its_first_wrong_value(plugbay, flawed_compiler, layers):
    plugbay = plugbay.using(FAULT="large-products-in-bfloat16")
    args = ["run", layers, "--input", "x.npz", *on(flawed_compiler(SYNCHRONOUS))]
    done = plugbay.attempt(*args, "--verify")
    assert done.returncode == 1
    assert "part 2: " in done.stderr and "differs from the CPU" in done.stderr
    assert 'values to differ is "q"' in done.stderr
    plugbay(*args, "--verify", "--precision", "bfloat16")
