"""The cpu keeps a product's weights in their own few bits, and computes in float32."""

import numpy as np
import pytest

from onnx_models import model, node, save

# Prints how far loading a model and running it raises the process's own memory, in bytes.
MEASURE = """
import pathlib, numpy, plugbay
def resident():
    return int(pathlib.Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10
inputs, runtime = dict(numpy.load("inputs.npz")), plugbay.Runtime(threads=1)
before = resident()
model = plugbay.load("model.onnx", runtime=runtime)
model.run(inputs)
print(resident() - before)
"""


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_float16_products_are_rounded_once(plugbay, rows):
    """The first product's results are beyond float16, and the second reads a transposed weight."""
    random = np.random.default_rng(0)
    x = random.uniform(0, 60, (rows, 300)).astype(np.float16)
    weights = {
        "up": random.uniform(0, 60, (300, 250)).astype(np.float16),
        "bias": random.normal(size=250).astype(np.float16),
        "down": random.uniform(0, 2e-4, (300, 250)).astype(np.float16),
    }
    nodes = [node("Gemm", "x up bias", "h"), node("Gemm", "h down", "y", transB=1)]
    path = save(model(nodes, {"x": x}, ["y"], weights), plugbay.folder / "model.onnx")
    up, bias, down = (weight.astype(np.float64) for weight in weights.values())
    y = plugbay.run(path, {"x": x}).outputs["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, (x @ up + bias) @ down.T, rtol=2**-11 + 1e-5)


@pytest.mark.parametrize("bits", [16, 4])
def test_weights_take_about_their_own_size_in_memory(python, bits):
    random, side, layers = np.random.default_rng(0), 1024, 192 // bits
    weights, nodes = {}, []
    for at in range(layers):
        codes = np.frombuffer(random.bytes(side * side * bits // 8), np.uint8)
        if bits == 16:
            weights[f"w{at}"] = (codes.view(np.uint16) & 0x9FFF).view(np.float16).reshape(side, -1)
            nodes.append(node("MatMul", f"x{at} w{at}", f"x{at + 1}"))
            continue
        weights[f"w{at}"] = codes.reshape(side, -1, 16)
        weights[f"s{at}"] = random.uniform(0, 0.01, (side, side // 32)).astype(np.float16)
        layout = {"K": side, "N": side, "block_size": 32, "domain": "com.microsoft"}
        nodes.append(node("MatMulNBits", f"x{at} w{at} s{at}", f"x{at + 1}", **layout))
    inputs = {"x0": np.ones((1, side), np.float16)}
    path = save(model(nodes, inputs, [f"x{layers}"], weights), python.folder / "model.onnx")
    np.savez(python.folder / "inputs.npz", **inputs)
    assert int(python("-c", MEASURE).stdout) < 1.6 * path.stat().st_size
