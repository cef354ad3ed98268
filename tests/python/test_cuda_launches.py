"""Shapes for which the cuda plugin launches in ways that `plugbay check` does not reach."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


@pytest.fixture
def agrees(on_doubles):
    """Runs nodes that end in `y` on a double with an H100's 132 processors, and on ONNX Runtime."""

    def check(nodes, inputs, tolerance=2e-5):
        built = model(nodes, inputs, ["y"])
        path = save(built, on_doubles.folder / "model.onnx")
        plugbay = on_doubles.using(CUDA_DOUBLE_PROCESSORS="132")
        got = plugbay.run(path, inputs, "--device=cuda:0", "--strict").outputs["y"]
        expected = reference(built, inputs)["y"]
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * expected.std())

    return check


@pytest.mark.parametrize("n", [1024, 1028, 4099, 32768, 32772, 50257])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LayerNormalization"])
def test_rows_on_either_side_of_what_a_warp_or_a_block_holds(agrees, op, n):
    inputs = {"x": normal(3, n)}
    if op == "LayerNormalization":
        inputs |= {"scale": normal(n), "bias": normal(n)[::-1].copy()}
    agrees([node(op, " ".join(inputs), "y")], inputs)


@pytest.mark.parametrize("shape", [(2, 300_000, 1), (1, 200_003, 1), (2, 20_001, 3)])
@pytest.mark.parametrize("last", [0, 1])
def test_a_reduction_in_two_launches_keeps_the_order_of_ties(agrees, shape, last):
    x = np.minimum(normal(*shape), 3)
    agrees([node("ArgMax", "x", "y", axis=1, select_last_index=last)], {"x": x}, tolerance=0)


@pytest.mark.parametrize("shape", [(2, 300_000, 1), (2, 20_001, 3)])
def test_a_mean_in_two_launches_divides_by_all_its_terms(agrees, shape):
    x = np.round(normal(*shape) * 4) + 1
    agrees([node("ReduceMean", "x", "y", axes=[1])], {"x": x})


@pytest.mark.parametrize("batch", [1, 3, 6], ids=["one call", "a few calls", "copied"])
def test_heads_that_are_views_of_one_projection(agrees, batch):
    nodes = [
        node("Transpose", "q", "heads", perm=[0, 2, 1, 3]),
        node("Transpose", "k", "keys", perm=[0, 2, 3, 1]),
        node("MatMul", "heads keys", "y"),
    ]
    agrees(nodes, {"q": normal(batch, 9, 5, 8), "k": normal(batch, 11, 5, 8)})


def test_a_batch_longer_than_cublas_takes_at_once(agrees):
    agrees([node("MatMul", "a b", "y")], {"a": normal(65_540, 2, 3), "b": normal(65_540, 3, 2)})


@pytest.mark.parametrize("perm", [[0, 2, 1, 3], [0, 1, 3, 2], [3, 1, 2, 0], [1, 3, 0, 2]])
def test_transposes_with_partial_tiles(agrees, perm):
    agrees([node("Transpose", "x", "y", perm=perm)], {"x": normal(17, 3, 33, 70)}, tolerance=0)


@pytest.mark.parametrize(("side", "stride"), [(6, 1), (7, 1), (8, 2)])
def test_a_pointwise_convolution_with_and_without_unfolding(agrees, side, stride):
    inputs = {"x": normal(3, 10, side, side), "w": normal(12, 10, 1, 1), "b": normal(12)}
    nodes = [node("Conv", "x w b", "sums", strides=[stride] * 2), node("Relu", "sums", "y")]
    agrees(nodes, inputs)


@pytest.mark.slow
def test_a_batch_of_images_that_is_unfolded_in_parts(agrees):
    # Each image unfolds to 96 MiB, so they go two and then one at a time.
    inputs = {"x": normal(3, 8, 250, 251), "w": normal(4, 8, 7, 7), "b": normal(4)}
    agrees([node("Conv", "x w b", "y", pads=[3] * 4)], inputs)
