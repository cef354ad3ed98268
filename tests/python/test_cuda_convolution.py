"""Convolution on the double of cuDNN, and by the cuda plugin's own kernels without it."""

import numpy as np
import pytest

import small_models
from cuda_runs import run_each
from onnx_models import model, node, reference


@pytest.fixture
def without_cudnn(on_doubles, cuda_doubles, tmp_path):
    folder = tmp_path / "libraries"
    folder.mkdir()
    for name in ("libcuda.so.1", "libcublasLt.so.13"):
        (folder / name).symlink_to(cuda_doubles.driver / name)
    return on_doubles.using(PLUGBAY_CUDA_LIBRARIES=f"{folder}:{cuda_doubles.nvrtc}")


def counts_of(gpu, dtype, **options):
    case = small_models.case("cnn", dtype)
    runs = run_each(gpu, case.model, [case.inputs] * 3, options)
    assert max(map(case.error, runs.outputs)) <= case.tolerance
    return runs.counts


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_cudnn_gets_16_bit_floats_as_channels_last(on_doubles, dtype):
    counts = counts_of(on_doubles, dtype)
    assert counts["cudnnBackendExecute"]
    assert bool(counts["channels-last convolutions"]) == (dtype == "f16")


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_without_cudnn_the_plugin_convolves(without_cudnn, dtype):
    assert counts_of(without_cudnn, dtype)["cudnnCreate"] == 0


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("call", ["cudnnCreate", "cudnnBackendFinalize"])
def test_so_it_does_where_cudnn_declines(on_doubles, call, dtype):
    counts = counts_of(on_doubles.using(CUDA_DOUBLE_FAIL=f"{call}:*"), dtype)
    assert counts[f"failed {call}"] and counts["cudnnBackendExecute"] == 0


def test_a_graph_keeps_its_handle_to_itself(on_doubles):
    weights = {"w": halves(8, 8, 3, 3)}
    nodes = [node("Conv", f"y{n} w", f"y{n + 1}", pads=[1] * 4) for n in range(8)]
    graph = model(nodes, {"y0": ("f2", [1, 8, 4, "width"])}, ["y8"], weights)
    inputs = [{"y0": halves(1, 8, 4, width)} for width in (3, 3, 3, 4, 4, 4, 3, 5)]
    runs = run_each(on_doubles, graph, inputs)
    assert runs.counts["cuGraphLaunch"] == runs.counts["cudnnCreate"] == 3
    np.testing.assert_array_equal(runs.outputs[6]["y8"], runs.outputs[0]["y8"])


def halves(*shape):
    return (np.random.default_rng(shape).standard_normal(shape) / 4).astype("f2")


def between_convolutions(gpu, steps, channels=8):
    """`steps` take `a` to `b`. Gives the launches of a run, once its weights are prepared."""
    weights = {"w": halves(8, 8, 3, 3), "v": halves(16, channels, 1, 1), "s": halves(1, 8, 1, 1)}
    weights |= {"d": halves(8, 1, 3, 3), "bias": halves(8), "flat": np.array([2, 8, -1, 1])}
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), *steps, node("Conv", "b v", "y")]
    inputs = [{"x": halves(2, 8, 7, 6) * scale} for scale in (1, -2)]
    graph = model(nodes, inputs[0], ["y"], weights)
    one, two = (run_each(gpu, graph, inputs[:count]) for count in (1, 2))
    for given, outputs in zip(inputs, two.outputs, strict=True):
        expected = reference(graph, given)["y"]
        bound = 4e-3 * abs(expected).max()
        np.testing.assert_allclose(outputs["y"], expected, 0, bound, strict=True)
    return (two.counts - one.counts)["launches"]


def test_only_an_op_that_needs_another_order_costs_a_copy(on_doubles):
    bare = between_convolutions(on_doubles, [node("Identity", "a", "b")])
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    for steps, channels, more in [
        ([node("Sigmoid", "a", "g"), node("Mul", "g s", "b")], 8, 1),
        ([node("MaxPool", "a", "b", **window)], 8, 1),
        ([node("AveragePool", "a", "b", **window)], 8, 1),
        ([node("Conv", "a d bias", "b", group=8)], 8, 1),
        ([node("Sin", "a", "c"), node("Concat", "a c", "b", axis=1)], 16, 3),
        # Its rows are not contiguous, and nor is its result channels-last.
        ([node("Softmax", "a", "b")], 8, 3),
    ]:
        assert between_convolutions(on_doubles, steps, channels) == bare + more, steps


def test_a_reshape_of_a_channels_last_tensor_keeps_onnxs_order(on_doubles):
    between_convolutions(on_doubles, [node("Reshape", "a flat", "b")])
