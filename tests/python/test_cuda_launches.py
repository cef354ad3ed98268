"""Shapes for which the cuda plugin launches in ways that `plugbay check` does not reach."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


@pytest.fixture
def agrees(on_doubles):
    """Runs nodes that end in `y` on a double with an H100's 132 processors, and on ONNX Runtime."""

    def check(nodes, inputs, tolerance=2e-5, expected=None, opset=17):
        built = model(nodes, inputs, ["y"], opset=opset)
        path = save(built, on_doubles.folder / "model.onnx")
        plugbay = on_doubles.using(CUDA_DOUBLE_PROCESSORS="132")
        got = plugbay.run(path, inputs, "--device=cuda:0", "--strict").outputs["y"]
        expected = reference(built, inputs)["y"] if expected is None else expected
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * expected.std())

    return check


@pytest.mark.parametrize("n", [17, 197, 1024, 1028, 4099, 32768, 32772, 50257])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LayerNormalization"])
def test_rows_on_either_side_of_what_a_warp_or_a_block_holds(agrees, op, n):
    inputs = {"x": normal(3, n)}
    if op == "LayerNormalization":
        inputs |= {"scale": normal(n), "bias": normal(n)[::-1].copy()}
    agrees([node(op, " ".join(inputs), "y")], inputs)


@pytest.mark.parametrize("n", [33, 197, 1500])
def test_rows_of_halves_at_every_distance_from_a_pack(agrees, n):
    agrees([node("Softmax", "x", "y")], {"x": normal(9, n).astype("f2")}, tolerance=2e-3)


@pytest.mark.parametrize("shape", [(1, 300_007, 1), (2, 9001, 3), (2, 700, 33)])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_a_running_sum_in_parts(agrees, shape, exclusive, reverse):
    nodes = [
        node("Constant", "", "axis", value_int=1),
        node("CumSum", "x axis", "y", exclusive=exclusive, reverse=reverse),
    ]
    agrees(nodes, {"x": np.round(normal(*shape) * 4)}, tolerance=0)


def check_scatter(agrees, inputs, reduction):
    """Against NumPy, because ONNX Runtime loses some of many updates that meet."""
    expected, combine = inputs["data"].copy(), {"add": np.add, "max": np.maximum}[reduction]
    combine.at(expected, inputs["indices"][:, 0], inputs["updates"])
    scatter = node("ScatterND", "data indices updates", "y", reduction=reduction)
    agrees([scatter], inputs, tolerance=0, expected=expected, opset=18)


@pytest.mark.parametrize(
    ("count", "n", "row", "reduction"),
    [
        (65, 256, (), "add"),
        (5000, 1, (), "add"),
        (5000, 70_000, (), "add"),
        (4097, 300, (3,), "add"),
        (4096, 7, (3,), "max"),
    ],
)
def test_a_scatter_that_sorts_its_updates(agrees, count, n, row, reduction):
    indices = np.random.default_rng(0).integers(-n, n, (count, 1))
    inputs = {"data": normal(n, *row), "indices": indices, "updates": normal(count, *row)}
    inputs |= {name: np.round(inputs[name] * 99) for name in ("data", "updates")}
    check_scatter(agrees, inputs, reduction)


@pytest.mark.parametrize(
    ("size", "taps", "attributes"),
    [
        *(((19, 11), (k, k), {"strides": [s, s]}) for k in (3, 5, 7) for s in (1, 2)),
        ((9, 21), (3, 2), {"strides": [1, 3], "dilations": [1, 2]}),
        ((9, 21), (3, 3), {"dilations": [2, 1]}),
        ((4, 9, 5), (2, 3, 3), {}),
        ((70,), (31,), {}),
        ((5, 5), (3, 3), {"strides": [1 << 20, 1 << 20]}),
    ],
)
@pytest.mark.parametrize("channels", [1, 2])
def test_a_direct_convolution_in_strips(agrees, size, taps, attributes, channels):
    inputs = {"x": normal(2, 3 * channels, *size), "w": normal(9, channels, *taps), "b": normal(9)}
    pads = [k // 2 for k in taps] + [1] * len(taps)
    agrees([node("Conv", "x w b", "y", group=3, pads=pads, **attributes)], inputs)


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


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "filters", "taps"), [(8, 4, 7), (512, 8, 1)])
def test_an_image_that_is_multiplied_in_parts(agrees, channels, filters, taps):
    # Its windows take over 256 MiB.
    inputs = {"x": normal(1, channels, 420, 421), "w": normal(filters, channels, taps, taps)}
    agrees([node("Conv", "x w", "y", pads=[taps // 2] * 4)], inputs)


@pytest.mark.slow
def test_a_scatter_of_more_updates_than_one_sort_takes(agrees):
    count = (1 << 24) + 100
    indices = np.arange(count)[:, None] % 7
    inputs = {"data": np.zeros(7, "f4"), "indices": indices, "updates": np.round(normal(count))}
    check_scatter(agrees, inputs, "add")


@pytest.mark.parametrize(("shape", "k"), [((2, 70_001), 50), ((3, 5000, 2), 1300), ((1, 513), 513)])
@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_long_rows_keeps_the_order_of_ties(agrees, shape, k, largest):
    nodes = [
        node("Constant", "", "k", value_ints=[k]),
        node("TopK", "x k", "values y", axis=1, largest=largest),
    ]
    agrees(nodes, {"x": np.round(normal(*shape) * 20)}, tolerance=0)


def test_rotation_of_many_rows_by_transposed_tables(agrees):
    x, cos, sin = normal(1, 64, 512, 8), normal(1, 4, 512), normal(1, 4, 512)[:, ::-1]
    nodes = [node("Transpose", name, f"{name}_t", perm=[0, 2, 1]) for name in ("cos", "sin")]
    nodes += [node("RotaryEmbedding", "x cos_t sin_t", "y")]
    (a, b), c, s = np.split(x, 2, 3), cos[0].T, sin[0].T
    expected = np.concatenate([a * c - b * s, b * c + a * s], 3)
    agrees(nodes, {"x": x, "cos": cos, "sin": sin}, expected=expected, opset=23)
