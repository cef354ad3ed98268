"""Devices with no kernel for a big op run its decomposition, with no fallback."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save
from op_checks import Noise

noise = Noise()
IMAGE, STEPS, BYTES = noise(1, 4, 5, 6), noise(3, 2, 4), noise(1, 4, 5, 6, dtype=np.uint8)
DOUBLED, SCALE = np.float32([1, 1, 2, 2]), np.float32(0.25)
TRANSPOSED = ("ConvTranspose", IMAGE, [noise(4, 3, 4, 4), noise(3)], {"strides": [2, 2]})

# The op, its one variable, its constants and its attributes.
FLOATS = [
    ("LSTM", STEPS, [noise(1, 20, 4), noise(1, 20, 5), noise(1, 40)], {"hidden_size": 5}),
    ("GRU", STEPS, [noise(1, 15, 4), noise(1, 15, 5), noise(1, 30)], {"hidden_size": 5}),
    TRANSPOSED,
    ("Resize", IMAGE, [None, DOUBLED], {"mode": "nearest"}),
    ("Resize", IMAGE, [None, DOUBLED], {"mode": "linear"}),
    (
        "MatMulNBits",
        noise(3, 32),
        [noise(5, 1, 16, dtype=np.uint8), noise(5, 1) / 8],
        {"domain": "com.microsoft", "K": 32, "N": 5, "block_size": 32},
    ),
]
FILTERS, ZERO = noise(3, 4, 2, 2, dtype=np.uint8), np.uint8(3)
INTEGERS = [
    ("QuantizeLinear", IMAGE, [SCALE, ZERO], {}),
    ("DequantizeLinear", BYTES, [SCALE, ZERO], {}),
    ("ConvInteger", BYTES, [FILTERS, ZERO], {}),
    ("QLinearConv", BYTES, [SCALE, ZERO, FILTERS, SCALE, ZERO, SCALE, ZERO], {}),
    ("QLinearMatMul", BYTES, [SCALE, ZERO, BYTES[0, 0].T, SCALE, ZERO, SCALE, ZERO], {}),
]


def decomposed(plugbay, uses, *device, tolerance=1e-5):
    """Runs a model of all the uses, and gives each node's report."""
    nodes, inputs, weights = [], {}, {}
    for at, (op, x, constants, attributes) in enumerate(uses):
        inputs[f"x{at}"] = x
        names = ["_" if it is None else f"w{at}_{nth}" for nth, it in enumerate(constants)]
        weights |= {name: np.asarray(it) for name, it in zip(names, constants, strict=True)}
        nodes.append(node(op, " ".join([f"x{at}", *names]), f"y{at}", **attributes))
    weights.pop("_", None)
    graph = model(nodes, inputs, [each.output[0] for each in nodes], weights)
    path = save(graph, plugbay.folder / "model.onnx")
    done = plugbay.run(path, inputs, "--strict", "--explain", *device)
    for name, want in reference(graph, inputs).items():
        np.testing.assert_allclose(done.outputs[name], want, tolerance, tolerance, err_msg=name)
    assert {each["route"] for each in done.report["nodes"]} == {"decomposed"}
    return done.report["nodes"]


def test_the_c_example_runs_the_float_ops(plugbay, devices):
    decomposed(plugbay, FLOATS, *devices["toy"])


@pytest.mark.slow
def test_cuda_runs_them_all(on_doubles):
    decomposed(on_doubles, FLOATS + INTEGERS, "--device", "cuda:0")


@pytest.mark.slow
def test_cuda_keeps_a_transposed_convolution_and_a_nearest_resize_in_16_bits(on_doubles):
    op, x, weights, attributes = TRANSPOSED
    uses = [(op, x.astype("e"), [it.astype("e") for it in weights], attributes)]
    uses.append(("Resize", x.astype("e"), [None, DOUBLED], {}))
    assert "Cast" not in str(decomposed(on_doubles, uses, "--device", "cuda:0", tolerance=1e-2))
