"""A vendor's attention kernel gets a model's attention, and is held to the form."""

import subprocess

import numpy as np
import pytest

from command import ROOT
from minilm import SENTENCES
from onnx_models import model, node, reference, save
from op_checks import Noise

EDGES = "kernel/toy/plugbay.Attention/edge-values"


def build(folder, flawed=0):
    """The plugin of `toy:0`, whose only kernel is a simple attention."""
    library = folder / "libattention.so"
    flags = ["-std=c99", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    flags += ["-DWITH_KERNELS", f"-DFLAWED={flawed}", "-I", ROOT / "plugin-api/include"]
    sources = [ROOT / "examples/c-device/device.c", ROOT / "tests/fixtures/c/attention.c"]
    subprocess.run(["gcc", *flags, *sources, "-o", library, "-lm"], check=True)
    return library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("attention"))


def test_a_device_with_only_an_attention_kernel_gets_minilm_s_attention(plugbay, minilm, library):
    inputs = minilm.inputs(SENTENCES[:3], 17)
    assert not inputs["attention_mask"].all()
    outcome = plugbay.run(minilm.model, inputs, "--explain", "--plugin", library, "--device", "toy")
    for name, want in reference(minilm.model, inputs).items():
        np.testing.assert_allclose(outcome.outputs[name], want, 0, 1e-4, False, strict=True)
    taken = [it for it in outcome.report["nodes"] if "plugbay.Attention (toy)" in it["kernels"]]
    assert [it["op"] for it in taken] == ["MatMul", "Div", "Add", "Softmax", "MatMul"] * 6
    assert {it["route"] for it in taken} == {"fused"}


@pytest.mark.parametrize(("causal", "route"), [(0, "kernel"), (1, "fallback")])
def test_onnx_s_op_reaches_the_kernel_unless_that_declines(plugbay, library, causal, route):
    noise = Noise()
    inputs = {"q": noise(2, 3, 32), "k": noise(2, 5, 16), "v": noise(2, 5, 6), "m": noise(3, 5)}
    step = node("Attention", "q k v m", "y", q_num_heads=4, kv_num_heads=2, is_causal=causal)
    graph = model([step], inputs, ["y"], opset=23)
    path = save(graph, plugbay.folder / "model.onnx")
    outcome = plugbay.run(path, inputs, "--explain", "--plugin", library, "--device", "toy")
    np.testing.assert_allclose(outcome.outputs["y"], reference(graph, inputs)["y"], 1e-5, 1e-5)
    assert [it["route"] for it in outcome.report["nodes"]] == [route]


def test_a_simple_kernel_passes_the_check(plugbay, library):
    cases = plugbay.json("check", library, "--case", "kernel")["cases"]
    passed = {case["name"].split("/")[-1] for case in cases if case["status"] == "passed"}
    assert {"shapes", "empty-inputs", "edge-values"} <= passed


def test_a_kernel_that_ignores_the_guard_fails_the_check(plugbay):
    done = plugbay.attempt("check", build(plugbay.folder, flawed=1), "--case", EDGES)
    assert done.returncode == 1
    assert "edge-values" in done.stdout and 'guard = "none"' in done.stdout
