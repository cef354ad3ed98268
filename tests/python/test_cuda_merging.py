"""Runs of elementwise ops, and products that share an input, are one launch on the CUDA doubles."""

import numpy as np
import pytest

from cuda_runs import run_each
from onnx_models import model, node, parse, reference, save
from packed_layers import layer


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def launches(on_doubles, graph, inputs, tolerance=1e-5, **options):
    """Compares a first run with ONNX Runtime's, and counts what it launched."""
    runs = run_each(on_doubles, graph, [inputs], **options)
    for name, expected in reference(graph, inputs).items():
        bound = tolerance * abs(expected.astype("f8")).max()
        np.testing.assert_allclose(runs.outputs[0][name], expected, 0, bound, strict=True)
    return runs.counts


GATE = """
g (float[5, 37] x, float[37] b, int64[5, 1] n) => (%s) <int64 two = {2}> {
    s = Sigmoid(x)
    g = Mul(x, s)
    a = Add(g, b)
    few = Less(n, two)
    r = LeakyRelu<alpha = 0.25>(a)
    y = Where(few, r, g)
}"""


@pytest.mark.parametrize(("outputs", "count"), [("float y", 1), ("float y, float a", 3)])
def test_a_run_is_one_launch_unless_more_of_it_is_read(on_doubles, outputs, count):
    graph = parse(GATE % outputs.replace("float", "float[5, 37]"))
    inputs = {"x": normal(5, 37), "b": normal(37), "n": np.arange(5)[:, None]}
    assert launches(on_doubles, graph, inputs)["launches"] == count


def test_a_run_of_more_inputs_and_steps_than_a_kernel_takes_is_cut(on_doubles):
    inputs = {f"x{i}": normal(3, 9) + i for i in range(10)}
    steps = [node("Add", f"{f's{i - 1}' if i else 'x9'} x{i % 10}", f"s{i}") for i in range(12)]
    steps += [node("Sin", f"s{i - 1}", f"s{i}") for i in range(12, 50)]
    counts = launches(on_doubles, model(steps, inputs, ["s49"]), inputs, 1e-4)
    assert counts["launches"] == 3


def test_a_first_run_compiles_8_kernels_and_later_ones_give_the_same_bits(on_doubles, tmp_path):
    x, slopes = normal(7, 33).astype("f2"), range(1, 12)
    steps = [node("LeakyRelu", "x", f"r{i}", alpha=i / 7) for i in slopes]
    steps += [node("Mul", f"r{i} x", f"m{i}") for i in slopes]
    steps += [node("Add", f"m{i} x", f"y{i}") for i in slopes]
    graph = model(steps, {"x": ("f2", ["n", 33])}, [f"y{i}" for i in slopes])
    options = {"cuda.cache": str(tmp_path / "kernels")}
    first = run_each(on_doubles, graph, [{"x": x}], options)
    assert first.counts["launches"] == 8 + 3 * 3
    # Those 8 are in the cache, so the next process has time for the others.
    second = run_each(on_doubles, graph, [{"x": x}], options)
    assert second.counts["launches"] == 11
    for i in slopes:
        expected = np.where(x < 0, (x * np.float32(i / 7)).astype("f2"), x) * x + x
        for runs in (first, second):
            np.testing.assert_array_equal(runs.outputs[0][f"y{i}"], expected, strict=True)


def projections(widths, has_bias, outputs=("y",)):
    """Products of one input, whose results are joined again."""
    weights = {f"w{i}": normal(16, n) + i for i, n in enumerate(widths)}
    steps = [node("MatMul", f"x w{i}", f"p{i}") for i in range(len(widths))]
    if has_bias:
        weights |= {f"b{i}": normal(n) - i for i, n in enumerate(widths)}
    for i in range(len(widths)):
        operands = f"p{i} b{i}" if has_bias else f"p{i}"
        steps += [node("Add" if has_bias else "Identity", operands, f"q{i}")]
        steps += [node("Sin", f"q{i}", f"s{i}")]
    steps += [node("Concat", " ".join(f"s{i}" for i in range(len(widths))), "y", axis=-1)]
    return model(steps, {"x": ("f4", ["b", "n", 16])}, outputs, weights)


@pytest.mark.parametrize("has_bias", [False, True])
def test_products_of_one_input_are_one(on_doubles, has_bias):
    graph = projections([24, 8, 5], has_bias)
    assert launches(on_doubles, graph, {"x": normal(2, 3, 16)}, 1e-4)["cublasLtMatmul"] == 1


def test_a_product_that_is_an_output_stays_apart(on_doubles):
    graph = projections([24, 8, 5], False, ["y", "p1"])
    assert launches(on_doubles, graph, {"x": normal(2, 3, 16)}, 1e-4)["cublasLtMatmul"] == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 2e-3)])
@pytest.mark.parametrize(
    ("rows", "card", "products"), [(1, "90", 0), (48, "80", 0), (49, "90", 1), (1, "75", 1)]
)
def test_few_rows_read_4_bit_weights_packed(on_doubles, rows, card, products, dtype, tolerance):
    graph, inputs = layer((rows, 160), 70, zeros="packed", dtype=dtype)
    counts = launches(on_doubles.using(CUDA_DOUBLE_DEVICES=card), graph, inputs, tolerance)
    assert counts["cublasLtMatmul"] == products


def test_no_more_than_four_results_are_held_at_once(on_doubles):
    graph = projections([8] * 10, False)
    assert launches(on_doubles, graph, {"x": normal(2, 3, 16)}, 1e-4)["cublasLtMatmul"] == 3


def test_an_outer_product_joins_a_run_and_gives_no_negative_zero(on_doubles):
    inputs = {"a": np.float32([[0], [2]]), "b": np.float32([[-1, 4]])}
    graph = model([node("MatMul", "a b", "p"), node("Reciprocal", "p", "y")], inputs, ["y"])
    runs = run_each(on_doubles, graph, [inputs])
    np.testing.assert_array_equal(runs.outputs[0]["y"], [[np.inf, np.inf], [-0.5, 0.125]])
    assert runs.counts["launches"] == 1


def test_a_left_operand_that_turns_out_to_be_no_column_is_refused(on_doubles):
    declared = {"a": ("f4", [2, "k"]), "b": ("f4", [1, 3])}
    path = save(model([node("MatMul", "a b", "y")], declared, ["y"]), on_doubles.folder / "m.onnx")
    np.savez(on_doubles.folder / "x.npz", a=normal(2, 3), b=normal(1, 3))
    assert "MatMul" in on_doubles.fails("run", path, "--input", "x.npz", "--device", "cuda:0")
