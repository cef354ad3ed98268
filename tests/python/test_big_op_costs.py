"""Shapes on which a plain Resize or ConvTranspose would take quadratic time or memory."""

import numpy as np
import pytest

import plugbay
from onnx_models import model, node, reference, save


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize(
    ("given", "sizes"), [((1, 300, 1, 2), (1, 1, 300, 3)), ((1, 4, 4, 512), (1, 40, 40, 2))]
)
def test_a_resize_that_shrinks_and_grows_is_that_of_each_in_turn(given, sizes, antialias, dtype):
    x = np.random.default_rng(0).integers(256, size=given).astype(dtype)

    def resized(x, sizes):
        step = node("Resize", "x _ _ sizes", "y", mode="linear", antialias=antialias)
        return model([step], {"x": x}, ["y"], {"sizes": np.array(sizes)}, opset=19)

    expected = x.astype(np.float32)
    for axis in (1, 2, 3):
        # ONNX Runtime filters only the last two axes.
        moved = np.moveaxis(expected, axis, -1).copy()
        graph = resized(moved, [*moved.shape[:-1], sizes[axis]])
        expected = np.moveaxis(reference(graph, {"x": moved})["y"], -1, axis)
    got = plugbay.load(resized(x, sizes).SerializeToString()).run(x)["y"]
    np.testing.assert_allclose(got, expected, atol=0.501 if dtype == np.uint8 else 1e-3)


def test_a_resize_of_a_million_rows_to_a_million_columns_ends():
    x, sizes = np.full((10**6, 1, 2), 3, np.float32), np.array([1, 10**6, 3])
    step = node("Resize", "x _ _ sizes", "y", mode="linear", antialias=1)
    graph = model([step], {"x": x}, ["y"], {"sizes": sizes}, opset=19)
    np.testing.assert_allclose(plugbay.load(graph.SerializeToString()).run(x)["y"], 3, rtol=2e-2)


def test_a_long_transposed_filter_needs_no_table_of_its_landings(python):
    graph = model([node("ConvTranspose", "x x", "y")], {"x": (np.float32, (1, 1, 6000, 1))}, ["y"])
    save(graph, python.folder / "model.onnx")
    script = """
import resource, numpy as np, plugbay
model, x = plugbay.load("model.onnx"), np.ones((1, 1, 6000, 1), np.float32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
y = model.run(x)["y"].ravel()
assert np.array_equal(y, np.convolve(np.ones(6000), np.ones(6000)))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""
    assert int(python("-c", script).stdout) < 64
