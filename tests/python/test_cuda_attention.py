"""Each of the cuda plugin's ways to attend, on the doubles, at sizes that `plugbay check` lacks."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from cuda_runs import run_each
from onnx_models import model, node, parse, reference


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f2")


@pytest.fixture
def attend(on_doubles):
    """Compares ONNX's Attention with the reference's in float64, and gives the doubles' counts."""

    def check(queries, keys, width, dtype="f2", card="90", heads=(4, 2), mask=None, **attributes):
        k = normal(1, heads[1], keys, width)
        inputs = {"q": normal(1, heads[0], queries, width), "k": k, "v": k[:, ::-1, ::-1]}
        inputs |= {} if mask is None else {"mask": mask}

        def built(dtype):
            given = {name: x if x.dtype == bool else x.astype(dtype) for name, x in inputs.items()}
            step = node("Attention", " ".join(given), "y", **attributes)
            return model([step], given, ["y"], opset=23), given

        (graph, given), (wide, exact) = built(dtype), built("f8")
        gpu = on_doubles.using(CUDA_DOUBLE_DEVICES=card, CUDA_DOUBLE_PROCESSORS="132")
        runs = run_each(gpu, graph, [given])
        (expected,) = ReferenceEvaluator(wide).run(None, exact)
        bound = {"f2": 2e-3, "f4": 1e-5}[dtype] * abs(expected).max()
        np.testing.assert_allclose(runs.outputs[0]["y"], expected, 0, bound)
        return runs.counts

    return check


@pytest.mark.parametrize(
    ("width", "card", "how"),
    [
        (64, "90", {"is_causal": 1}),
        (64, "80", {"mask": normal(150, 170)}),
        (64, "90", {"mask": np.tri(150, 170, 20, bool) & ~np.tri(150, 170, -9, bool)}),
        (128, "90", {"mask": normal(1, 170) > -1}),
        (256, "80", {}),
    ],
)
def test_a_prompt_is_one_kernel(attend, width, card, how):
    assert attend(150, 170, width, card=card, heads=(2, 1), **how)["cublasLtMatmul"] == 0


@pytest.mark.parametrize(
    ("queries", "width", "dtype", "card"),
    [(1, 64, "f2", "90"), (5, 256, "f2", "80"), (2, 40, "f4", "90")],
)
def test_many_keys_are_split_among_blocks(attend, queries, width, dtype, card):
    few, many = (attend(queries, keys, width, dtype, card, softcap=9.0) for keys in (640, 1301))
    assert many["launches"] == few["launches"] + 1 and many["cublasLtMatmul"] == 0


@pytest.mark.parametrize(
    ("queries", "width", "dtype", "card"),
    [(1, 64, "f2", "75"), (40, 64, "f2", "75"), (40, 64, "f4", "90"), (3, 12, "f2", "90")],
)
def test_what_no_fused_kernel_takes_is_two_products(attend, queries, width, dtype, card):
    assert attend(queries, 50, width, dtype, card, is_causal=1)["cublasLtMatmul"] == 2


@pytest.mark.slow
def test_scores_that_exceed_the_memory_are_made_in_pieces(on_doubles):
    # All the scores would take 400 MiB.
    x = np.random.default_rng(0).standard_normal((1, 2, 7200, 4), np.float32)
    graph = model([node("Attention", "x x x", "y", is_causal=1)], {"x": x}, ["y"], opset=23)
    runs = run_each(on_doubles, graph, [{"x": x}], {"cuda.memory_limit": "200"})
    np.testing.assert_allclose(runs.outputs[0]["y"], reference(graph, {"x": x})["y"], 0, 1e-4)


def test_huge_scores_pick_one_key(on_doubles):
    q, k, v = normal(3, 1, 1, 32, 64).clip(-4, 4)
    q, k = q * 15000, k * 15000
    inputs = {"q": q, "k": k, "v": v}
    graph = model([node("Attention", "q k v", "y")], inputs, ["y"], opset=23)
    best = (q.astype("f8") @ k.astype("f8").swapaxes(2, 3)).argmax(3).ravel()
    np.testing.assert_array_equal(
        run_each(on_doubles, graph, [inputs]).outputs[0]["y"], v[:, :, best]
    )


@pytest.mark.parametrize("rows", [1, 70])
def test_a_bias_and_a_mask_together_are_one_kernel(on_doubles, rows):
    x, bias, mask = normal(1, 70, 2, 16), normal(1, 2, rows, 70), normal(1, 1, 1, 70) > 0
    inputs = {"x": x, "bias": bias, "mask": mask}
    step = node("Attention", "x x x bias mask", "y", domain="plugbay", mask_value=0.5)
    runs = run_each(on_doubles, model([step], inputs, ["y"]), [inputs])
    heads = x.astype("f8").swapaxes(1, 2)
    weights = np.exp(np.where(mask, heads @ heads.swapaxes(2, 3) / 4, 0.5) + bias)
    expected = (weights @ heads / weights.sum(3, keepdims=True)).swapaxes(1, 2)
    np.testing.assert_allclose(runs.outputs[0]["y"], expected, 0, 2e-3 * abs(expected).max())
    assert runs.counts["launches"] == 1


HIDDEN = parse(
    """
g (float[1, 2, 3, 8] q, float[1, 2, 5, 8] k, bool[1, 1, 3, 5] seen) => (float[1, 2, 3, 8] y)
    <float zero = {0}, float hidden = {-inf}> {
    bias = Where(seen, zero, hidden)
    y = Attention(q, k, k, bias)
}""",
    opset=23,
)


def test_a_bias_that_is_made_of_a_mask_takes_no_launch(on_doubles):
    inputs = {"q": normal(1, 2, 3, 8).astype("f4"), "k": normal(1, 2, 5, 8).astype("f4")}
    inputs["seen"] = np.tri(3, 5, -1, bool)[None, None]
    runs = run_each(on_doubles, HIDDEN, [inputs])
    (expected,) = ReferenceEvaluator(HIDDEN).run(None, inputs)
    np.testing.assert_allclose(runs.outputs[0]["y"], expected, 0, 1e-5, equal_nan=False)
    assert runs.counts["launches"] == 1
