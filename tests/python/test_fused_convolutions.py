"""What follows a convolution is folded into it or fused with it, and only where that is right."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save

F32 = np.float32
CHANNELS = 16


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


WEIGHTS = {
    "w": floats(0, CHANNELS, CHANNELS, 3, 3) / 12,
    "vector": floats(1, CHANNELS),
    "variance": floats(2, CHANNELS) ** 2 + F32(0.5),
    "channel": floats(3, CHANNELS, 1, 1),
    "zero": np.array(0, F32),
    "six": np.array(6, F32),
}
CONV = node("Conv", "x w", "c", pads=[1] * 4)
NORM = node("BatchNormalization", "c vector vector vector variance", "n")


def kernels(plugbay, nodes, inputs, declared=None, outputs=("y",), args=()):
    """Checks a model against ONNX Runtime, and gives the ops of the kernels that it launches."""
    graph = model(nodes, declared or inputs, outputs, WEIGHTS)
    path = save(graph, plugbay.folder / "model.onnx")
    outcome = plugbay.run(path, inputs, "--explain", "--strict", *args)
    for name, want in reference(graph, inputs).items():
        np.testing.assert_allclose(outcome.outputs[name], want, 1e-4, 1e-4, strict=True)
    return {kernel.split()[0] for entry in outcome.report["nodes"] for kernel in entry["kernels"]}


X = floats(4, 2, CHANNELS, 9, CHANNELS)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([NORM, node("Mul", "channel n", "m"), node("Add", "m six", "y")], {"Conv"}),
        ([NORM, node("Add", "x n", "s"), node("Relu", "s", "y")], {"plugbay.FusedConv"}),
        ([node("Clip", "c zero six", "y")], {"plugbay.FusedConv", "Min"}),
        ([node("Relu", "c", "r"), node("Add", "r x", "y")], {"plugbay.FusedConv", "Add"}),
        ([node("Relu", "c", "r"), node("Mul", "r channel", "y")], {"plugbay.FusedConv", "Mul"}),
        # A vector broadcasts along the width, though it is as long as the channels.
        ([node("Mul", "c vector", "y")], {"Conv", "Mul"}),
        ([node("Add", "c vector", "y")], {"plugbay.FusedConv"}),
    ],
)
def test_the_kernels_that_are_left(plugbay, rest, expected):
    assert kernels(plugbay, [CONV, *rest], {"x": X}) == expected


def test_a_result_that_is_also_an_output_and_shared_weights_are_kept(plugbay):
    nodes = [CONV, NORM, node("Conv", "n w", "d"), node("Mul", "d channel", "y")]
    assert kernels(plugbay, nodes, {"x": X}, outputs=["c", "y"]) == {"Conv", "Mul", "Add"}


def test_a_device_with_only_primitives_gains_from_folding(plugbay, c_device):
    args = ("--plugin", c_device, "--device", "toy:0")
    used = kernels(plugbay, [CONV, NORM], {"x": X}, outputs=["n"], args=args)
    assert used == {"MatMul", "Add"}


@pytest.mark.parametrize("free", ["batch", "all"])
@pytest.mark.parametrize(("x", "r"), [((1, 1), (3, 1)), ((3, 1), (1, 1)), ((2, 1), (2, 5))])
def test_a_residual_broadcasts_either_way(plugbay, x, r, free):
    inputs = {name: floats(5, n, CHANNELS, h, 4) for name, (n, h) in {"x": x, "r": r}.items()}
    declared = {
        name: (F32, [None, *array.shape[1:]] if free == "batch" else [None] * 4)
        for name, array in inputs.items()
    }
    used = kernels(plugbay, [CONV, node("Add", "c r", "y")], inputs, declared)
    assert ("Add" not in used) == (free == "batch" and r[1] == x[1])


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(plugbay, special):
    """These sizes are convolved by Winograd's method, which mixes the inputs of a whole tile."""
    x = floats(6, 1, CHANNELS, 30, 30)
    x[0, 3, 13, 14] = special
    kernels(plugbay, [CONV], {"x": x}, outputs=["c"])


def convolved(plugbay, x, w, rest, **constants):
    """The result of nodes from `c` to `y`, after a convolution."""
    weights = {name: np.asarray(value, F32) for name, value in {"w": w, **constants}.items()}
    nodes = [node("Conv", "x w b" if "b" in weights else "x w", "c"), *rest]
    inputs = {"x": np.asarray(x, F32)}
    path = save(model(nodes, inputs, ["y"], weights), plugbay.folder / "model.onnx")
    return plugbay.run(path, inputs).outputs["y"].ravel()


SCALE = [node("Mul", "c f", "y")]


@pytest.mark.parametrize(("w", "f", "x"), [(1e25, 2.0**80, 1e-30), (1e-25, 2.0**-80, 1e30)])
def test_a_scale_is_not_folded_into_weights_that_cannot_hold_it(plugbay, w, f, x):
    np.testing.assert_allclose(convolved(plugbay, [[[x]]], [[[w]]], SCALE, f=f), x * w * f, 1e-6)


def test_a_sum_of_whole_numbers_is_exact_before_it_is_scaled(plugbay):
    x = np.random.default_rng(0).integers(0, 4, (1, 1, 200))
    w = np.array([3, -1, 5, -7, 1, 1, -2])
    y = convolved(plugbay, x, w[None, None], SCALE, f=0.1)
    np.testing.assert_array_equal(y, np.correlate(x.ravel(), w).astype(F32) * F32(0.1))


def test_a_large_mean_or_bias_cancels_before_anything_rounds(plugbay):
    x, w, mean = [[[1e7, 1e7 + 1]]], [[[1]]], [1e7]
    norm = node("BatchNormalization", "c f small mean one", "y", epsilon=0.0)
    y = convolved(plugbay, x, w, [norm], f=[0.3], small=[0.25], mean=mean, one=[1])
    np.testing.assert_allclose(y, [0.25, 0.55], 1e-6)
    y = convolved(plugbay, x, w, [node("Add", "c small", "y")], b=[-1e7], small=0.25)
    assert y.tolist() == [0.25, 1.25]
