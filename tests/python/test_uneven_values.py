"""Exact zeros, small integers, huge values and NaN give what the plain algorithm gives."""

import itertools

import numpy as np
import pytest

from onnx_models import model, node, reference, save

F16, F32 = np.float16, np.float32
LEVELS = pytest.mark.parametrize(
    "level", [(), ("--option", "cpu.simd=portable")], ids=["best", "portable"]
)


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def both(plugbay, nodes, inputs, weights, *args, declared=None):
    """Our outputs and ONNX Runtime's, for every node whose output starts with `y`."""
    outputs = [each.output[0] for each in nodes if each.output[0].startswith("y")]
    graph = model(nodes, declared or inputs, outputs, weights)
    outcome = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs, "--strict", *args)
    return outcome.outputs, reference(graph, inputs)


def convolved(x, w):
    """A padded 3 x 3 convolution, in float64."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,mcij->nmhw", windows, w.astype(float), optimize=True)


@LEVELS
@pytest.mark.parametrize("channels", [16, 32])
def test_a_mask_grows_by_exactly_its_windows(plugbay, level, channels):
    x = (floats(0, 1, channels, 64, 64) > 2.7).astype(F32)
    shape = (channels, channels, 3, 3)
    weights = {
        "ones": np.ones(shape, F32),
        "mean": np.full(shape, 1 / 9, F32),
        "zero": np.zeros((), F32),
    }
    nodes = [
        node("Conv", "x ones", "y_count", pads=[1] * 4),
        node("Conv", "x mean", "blurred", pads=[1] * 4),
        node("Greater", "y_count zero", "y_grown"),
        node("Greater", "blurred zero", "y_touched"),
    ]
    ours, theirs = both(plugbay, nodes, {"x": x}, weights, *level)
    assert 0.2 < theirs["y_grown"].mean() < 0.8
    for name, want in theirs.items():
        np.testing.assert_array_equal(ours[name], want, strict=True)


@LEVELS
def test_edge_filters_give_zero_over_flat_regions(plugbay, level):
    x = np.kron(np.round(floats(1, 1, 32, 3, 3) * 40), np.ones((10, 10))).astype(F32)
    sobel = np.outer([1, 2, 1], [-1, 0, 1])
    laplacian = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]
    w = np.tile(np.array([sobel, laplacian], F32)[:, None], (8, 32, 1, 1))
    nodes = [node("Conv", "x w", "y", pads=[1] * 4)]
    ours, _ = both(plugbay, nodes, {"x": x}, {"w": w}, *level)
    np.testing.assert_array_equal(ours["y"], convolved(x, w))


@LEVELS
def test_a_huge_value_or_tap_leaves_other_windows_as_accurate_as_a_plain_sum(plugbay, level):
    x, w = np.maximum(floats(2, 4, 32, 30, 30), 0), floats(3, 80, 32, 3, 3) / 17
    x[0, 3, 13, 14], x[1, :, 7, 9], x[2, 5, ::7, ::7] = 1e20, -9999, 3000
    x[3, :, :, 15:] *= 1e-6
    w[70, 4, 0, 2] = 1e12
    nodes = [node("Conv", "x w", "y", pads=[1] * 4)]
    ours, theirs = both(plugbay, nodes, {"x": x}, {"w": w}, *level)
    want, bound = convolved(x, w), w[0].size * 2.0**-24 * convolved(abs(x), abs(w))
    assert np.all(abs(theirs["y"] - want) <= bound)
    assert np.all(abs(ours["y"] - want) <= bound)


@pytest.mark.parametrize("sizes", ["known", "free"])
def test_a_nan_reaches_only_the_outputs_that_a_transposed_convolution_sends_it_to(plugbay, sizes):
    x = floats(4, 2, 4, 5, 6)
    x[0, 1, 2, 3] = np.nan
    paddings = [
        {},
        {"pads": [1, 2, 3, 0]},
        {"pads": [1, 1, 0, 1], "output_padding": [1, 0]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
    ]
    windows = [((4, 4), [2, 2]), ((3, 5), [2, 3]), ((2, 3), [2, 1]), ((2, 2), [3, 1])]
    nodes, weights = [], {}
    for n, ((kernel, strides), padding) in enumerate(itertools.product(windows, paddings)):
        if "auto_pad" in padding and strides[0] > kernel[0]:
            continue
        group = [1, 2, 4][n % 3]
        weights |= {f"w{n}": floats(n, 4, 3, *kernel), f"b{n}": floats(n, 3 * group)}
        inputs = f"x w{n} b{n}" if n % 2 else f"x w{n}"
        nodes.append(
            node("ConvTranspose", inputs, f"y{n}", strides=strides, group=group, **padding)
        )
    declared = {"x": (F32, [None, 4, None, None])} if sizes == "free" else None
    ours, theirs = both(plugbay, nodes, {"x": x}, weights, declared=declared)
    for name, want in theirs.items():
        np.testing.assert_allclose(ours[name], want, 1e-5, 1e-5, err_msg=name, strict=True)


def test_partial_results_of_one_op_may_pass_the_limit_of_float16(plugbay):
    inputs = {"row": np.full((1, 2), 300, F16), "large": np.full((1, 2), 6e4, F16)}
    weights = {
        "small": np.full((1, 1), 1 / 256, F16),
        "w": np.array([[[300, -299]]], F16),
        "zero": np.array([0]),
    }
    nodes = [
        node("Einsum", "row row small", "y_chain", equation="ij,kj,kl->il"),
        node("Einsum", "large small", "y_sum", equation="ij,ik->ik"),
        node("Unsqueeze", "row zero", "x"),
        node("ConvTranspose", "x w", "y_phases", pads=[1, 1]),
        node("ConvTranspose", "x w", "y_blocks", output_shape=[1]),
    ]
    ours, _ = both(plugbay, nodes, inputs, weights)
    want = {"y_chain": 703.125, "y_sum": 468.75, "y_phases": 300, "y_blocks": 300}
    assert {name: y.item() for name, y in ours.items()} == {k: F16(y) for k, y in want.items()}
