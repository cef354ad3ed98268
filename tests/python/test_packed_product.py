"""MatMulNBits gives ONNX Runtime's answer, with its weights packed or as other ops."""

import subprocess

import numpy as np
import pytest

from command import ROOT
from onnx_models import model, node, reference, save
from packed_layers import layer


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize(
    ("a", "n", "block_size", "flat"),
    [((1, 1, 96), 33, 32, False), ((2, 9, 300), 150, 128, True), ((3, 41), 1, 16, False)],
    ids=str,
)
def test_a_device_gets_the_packed_weights_or_a_plain_product(
    takes_whole, a, n, block_size, flat, zeros, bits
):
    takes_whole("PackedMatMul", *layer(a, n, bits, block_size, zeros, flat))


@pytest.mark.parametrize(
    "how",
    [{"zeros": "packed"}, {"zeros": "float"}, {"bits": 2, "zeros": "packed"}, {"bits": 2}],
    ids=str,
)
def test_every_layout_runs_on_every_device(agrees_everywhere, how):
    agrees_everywhere(*layer((5, 160), 12, **how))


def test_an_accuracy_level_of_16_bits_gives_the_exact_product(agrees_everywhere):
    agrees_everywhere(*layer((5, 64), 8, accuracy_level=3), reference(*layer((5, 64), 8)))


@pytest.mark.parametrize(
    ("m", "bits", "block_size", "zeros"),
    [(1, 4, 32, None), (6, 4, 16, "packed"), (41, 4, 128, "packed"), (5, 8, 32, "packed")],
)
def test_int8_activations_are_within_half_a_step(plugbay, m, bits, block_size, zeros):
    exact, inputs = layer((m, 256), 70, bits, block_size, zeros)
    graph, _ = layer((m, 256), 70, bits, block_size, zeros, accuracy_level=4)
    y = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs).outputs["y"]
    rows = reference(exact, {"A": np.eye(257, 256, dtype=np.float32)})["y"].astype(np.float64)
    a, weights, bias = inputs["A"].astype(np.float64), rows[:-1] - rows[-1], rows[-1]
    peaks = np.abs(a).reshape(m, -1, block_size).max(2).repeat(block_size, 1)
    want = a @ weights + bias
    assert (np.abs(y - want) <= peaks / 254 @ np.abs(weights) + 1e-5).all()
    peer = reference(graph, inputs)["y"]
    assert np.linalg.norm(y - peer) <= 1e-2 * np.linalg.norm(peer)


def test_int8_activations_keep_nan_and_infinity(plugbay):
    graph, inputs = layer((3, 64), 20, accuracy_level=4)
    inputs["A"][0, 3], inputs["A"][1, 40] = np.nan, np.inf
    weights = reference(layer((3, 64), 20)[0], {"A": np.eye(64, dtype=np.float32)})["y"]
    y = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs).outputs["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[:2], [np.nan * weights[3], np.inf * weights[40]])
    assert np.isfinite(y[2]).all()


def test_float16_weights_stay_packed_on_the_cpu(plugbay):
    graph, inputs = layer((3, 64), 8, zeros="packed", dtype=np.float16)
    done = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs, "--explain")
    np.testing.assert_allclose(done.outputs["y"], reference(graph, inputs)["y"], 2e-3, 2e-3)
    assert "PackedMatMul" in str(done.report["nodes"])


def test_the_gradient_is_the_product_with_the_weights():
    import plugbay

    graph, inputs = layer((2, 48), 5)
    weights = reference(graph, {"A": np.eye(48, dtype=np.float32)})["y"]
    loaded, a = plugbay.load(graph.SerializeToString()), plugbay.tensor(inputs["A"])
    with plugbay.Tape(a) as tape:
        total = loaded(a).sum()
    np.testing.assert_allclose(tape.gradient(total, a), np.tile(weights.sum(1), (2, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"bits": 3}, "bits is 3, but must be one of [2, 4, 8]"),
        ({"block_size": 24}, "block_size is 24, but must be a power of two"),
        ({"weight_prepacked": 1}, "weight_prepacked is not supported"),
        ({"accuracy_level": 5}, "accuracy_level is 5"),
        ({"sparsity": 1}, 'the attribute "sparsity" is not supported'),
        ({"N": 9}, "B: "),
        ({"K": 60}, "A must have the shape [2, 60]"),
    ],
    ids=str,
)
def test_what_is_not_honoured_is_refused_by_name(plugbay, attributes, words):
    graph, inputs = layer((2, 64), 8, **attributes)
    np.savez(plugbay.folder / "inputs.npz", **inputs)
    path = save(graph, plugbay.folder / "model.onnx")
    assert words in plugbay.fails("run", path, "--input", "inputs.npz")


def test_reordered_channels_are_refused_by_name(plugbay):
    graph, _ = layer((2, 64), 8, zeros="packed")
    graph.graph.node[0].input[4] = "Z"
    path = save(graph, plugbay.folder / "model.onnx")
    assert "g_idx is not supported" in plugbay.fails("run", path, "--random-inputs")


def test_a_plugin_that_registers_the_op_keeps_it(plugbay):
    """The double's op has one input, and gives its attribute."""
    library, source = plugbay.folder / "libown.so", ROOT / "tests/fixtures/c/resized.c"
    flags = ['-DOP_DOMAIN="com.microsoft"', '-DOP_NAME="MatMulNBits"', "-shared", "-fPIC"]
    subprocess.run(
        ["gcc", *flags, "-I", ROOT / "plugin-api/include", source, "-o", library], check=True
    )
    inputs = {"x": np.zeros(1, np.int64)}
    graph = model([node("MatMulNBits", "x", "y", domain="com.microsoft", value=5)], inputs, ["y"])
    path = save(graph, plugbay.folder / "model.onnx")
    assert plugbay.run(path, inputs, "--plugin", library).outputs["y"] == 5
