"""`openvino:0` has ONNX's edge values, exact integers, and errors for bad indices and sizes."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx_models as models
import plugbay as pb
from command import built
from onnx_models import node
from openvino_graphs import assert_agrees, chain, floats, graph, ints, load, noise_source, sampled

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

NAN, INF = np.nan, np.inf
noise = noise_source()


@pytest.fixture
def agrees(openvino):
    return partial(assert_agrees, openvino)


EDGES = floats(NAN, INF, -INF, 0, 1, -1, 0.5, -2.5, 20, -20, 100, -100, 1e-30, 3e38, -3e38)
PAIRS = dict(zip("ab", map(np.ascontiguousarray, np.meshgrid(EDGES[:8], EDGES[:8])), strict=True))
ROWS = np.stack([PAIRS["a"].ravel(), *[PAIRS["b"].ravel()] * 2], 1)
UNARY = """Relu Exp HardSigmoid Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf
    Floor IsInf IsNaN LeakyRelu Log Neg Reciprocal Round Selu Sigmoid Sin Sinh Softplus Softsign
    Sqrt Tan Tanh ThresholdedRelu"""
BINARY = "Max Min Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Pow PRelu Sub"


@pytest.mark.parametrize("op", [*UNARY.split()[:3], *sampled(UNARY.split()[3:], 8)])
def test_a_function_has_its_edge_values(agrees, op):
    agrees([node(op, "x", "y")], {"x": EDGES}, known=[False])


def test_gelu_keeps_an_infinity_and_the_largest_numbers(agrees):
    agrees([node("Gelu", "x", "y")], {"x": EDGES[EDGES != -INF]}, known=[False])
    steps = [("Div", "x root", "t"), ("Erf", "t", "e"), ("Add", "e one", "s"), ("Mul", "x s", "p")]
    nodes = [*(node(*step) for step in steps), node("Mul", "p half", "y")]
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    agrees(nodes, {"x": floats(INF, NAN, 1e30, 2, -1)}, constants, known=[False])


@pytest.mark.parametrize("op", sampled(["IsNaN", *UNARY.split(), "Gelu", "HardSwish", "Sign"], 50))
def test_a_fused_function_leaves_its_input_for_the_next(agrees, op):
    nodes = [
        node("Sub", "x z", "d"),
        node(op, "d", "f"),
        node("Cast", "f", "g", to=TensorProto.FLOAT),
        node("Sub", "g d", "y"),
    ]
    agrees(nodes, {"x": noise(3, 40), "z": noise(3, 40)}, tolerance=1e-4)


@pytest.mark.parametrize("op", BINARY.split())
def test_an_operator_has_its_edge_values(agrees, op):
    agrees([node(op, "a b", "y")], PAIRS, known=[False])


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "Softmax", "LogSoftmax"])
def test_a_row_has_its_edge_values(agrees, op):
    agrees([node(op, "x axes" if "Reduce" in op else "x", "y")], {"x": ROWS}, {"axes": ints(1)})


def test_a_nan_passes_a_clip_and_is_true(agrees):
    bounds = {"low": np.float32(0), "high": np.float32(6)}
    agrees([node("Clip", "x low high", "y")], {"x": EDGES}, bounds)
    agrees([node("Cast", "x", "y", to=TensorProto.BOOL)], {"x": EDGES})


@pytest.mark.parametrize("bounds", ["x low", "x  high", "x nan high", "x low nan"])
def test_a_clip_with_a_missing_or_nan_bound_hides_nothing(agrees, bounds):
    numbers = {"low": np.float32(0), "high": np.float32(6), "nan": np.float32(NAN)}
    clip = helper.make_node("Clip", bounds.split(" "), ["y"])
    agrees([clip], {"x": EDGES}, numbers, known=[False])


def test_relu_gives_a_positive_zero(agrees):
    agrees([node("Relu", "x", "r"), node("Reciprocal", "r", "y")], {"x": floats(-1, 0, -INF, 2)})


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_bad_pixel_passes_a_fused_relu(agrees, value):
    x = noise(1, 16, 8, 8)
    x[0, 0, 3, 3] = value
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "y")]
    agrees(nodes, {"x": x}, {"w": noise(16, 16, 3, 3)}, tolerance=1e-3)


@pytest.mark.parametrize(("op", "least"), [("Identity", -INF), ("Relu", 0)])
def test_a_max_pool_keeps_nan_and_infinities(openvino, op, least):
    x = floats(1, NAN, NAN, 1, -INF, -INF, -INF, INF, np.finfo("f4").min, -INF).reshape(1, 1, -1)
    model = graph(
        [node(op, "x", "r"), node("MaxPool", "r", "y", kernel_shape=[2], strides=[2])], {"x": x}
    )
    got = pb.load(model.SerializeToString(), openvino, strict=True).run(x=x)["y"]
    np.testing.assert_array_equal(got, np.maximum(x, least).reshape(1, 1, -1, 2).max(-1))


def test_a_bad_score_spoils_its_row_of_attention(agrees):
    q, k, v = noise(1, 2, 16, 16), noise(1, 2, 16, 16), noise(1, 2, 16, 16)
    mask = np.zeros((1, 1, 16, 16), np.float32)
    mask[..., 1, 2], mask[..., 3, :], mask[..., 5, :4], mask[..., 7, 7] = NAN, -INF, -INF, INF
    nodes = [node("MatMul", "q k", "s"), node("Add", "s mask", "m"), node("Softmax", "m", "p")]
    inputs = {"q": q, "k": k, "v": v, "mask": mask}
    agrees([*nodes, node("MatMul", "p v", "y")], inputs, tolerance=1e-3)


def test_a_whole_quotient_is_not_just_missed(agrees):
    x = np.arange(0, 4100, 41, dtype=np.float32)
    agrees([node("Div", "x c", "q"), node("Floor", "q", "y")], {"x": x}, {"c": np.float32(41)})


@pytest.mark.parametrize("last", ["Cast", "GreaterOrEqual"])
def test_a_whole_quotient_is_whole_after_views_and_bounds(agrees, last):
    nodes = chain([node("Div", "x c", "t")], "Reshape s", "Relu", "Mul two")
    nodes[-1].output[0] = "q"
    nodes += [
        node(last, "q", "y", to=TensorProto.INT32) if last == "Cast" else node(last, "q n", "y")
    ]
    n = np.arange(100, dtype=np.float32)
    weights = {"c": np.float32(41), "s": ints(2, 50), "two": np.float32(2)}
    agrees(nodes, {"x": n * 41, "n": n.reshape(2, 50) * 2}, weights, compiled=last != "Cast")


def test_a_subnormal_divisor_gives_a_finite_quotient(agrees):
    a, b = floats(0, 1e-40, 1e-30, 1, 1, 3e38), floats(1e-40, 2e-40, -1e-45, 1e-40, 0, 2)
    agrees([node("Div", "a b", "y")], {"a": a, "b": b})
    agrees([node("Div", "a b", "q"), node("Atan", "q", "y")], {"a": a}, {"b": b})


def test_a_tiny_alpha_does_not_make_weights_vanish(agrees):
    inputs, weights = {"x": np.abs(noise(2, 4)) * 1e37}, {"w": np.full((4, 4), 1e-10, "f4")}
    agrees([node("Gemm", "x w", "y", alpha=1e-30)], inputs, weights)


@pytest.mark.parametrize("size", [1, 2, 300])
def test_a_subnormal_constant_is_not_zero(agrees, size):
    nodes = [node("Add", "x tiny", "a"), node("Greater", "a x", "y")]
    agrees(nodes, {"x": np.zeros(size, np.float32)}, {"tiny": np.full(size, 1e-40, np.float32)})


def test_weights_that_are_all_subnormal_are_not_zero(agrees):
    inputs, weights = {"x": np.abs(noise(2, 20)) * 1e37}, {"w": np.full((20, 20), 1e-39, "f4")}
    agrees([node("MatMul", "x w", "y")], inputs, weights)


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, 2, 3, 1.5, 0, 1])
def test_a_constant_power_has_its_edge_values(agrees, exponent):
    agrees([node("Pow", "x e", "y")], {"x": EDGES}, {"e": np.float32(exponent)}, known=[False])


def test_a_cast_to_float16_rounds_and_overflows(agrees):
    there = node("Cast", "x", "h", to=TensorProto.FLOAT16)
    back = [node("Cast", "h", "f", to=TensorProto.FLOAT), node("Neg", "f", "y")]
    agrees([there, *back], {"x": floats(1.0004, 1e6, NAN)})
    agrees([node("Mul", "x x", "y")], {"x": np.array([300, 0.1, NAN], np.float16)}, tolerance=1e-3)
    agrees(
        [node("Mul", "x x", "m"), node("IsInf", "m", "y")], {"x": np.array([300, 9], np.float16)}
    )


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64", "float64"])
def test_a_wide_number_keeps_every_digit(openvino, dtype):
    large = 2**30 + 1 if "32" in dtype else 2**50 + 1
    x = np.array([[large, large + 1], [3, 2**24 + 1]], dtype)
    nodes = [node("Transpose", "x", "t"), node("Add", "t one", "a"), node("Max", "a x", "y")]
    model = graph(nodes, {"x": x}, {"one": np.ones(1, dtype)})
    got = load(model, openvino).run(x=x)["y"]
    np.testing.assert_array_equal(got, np.maximum(x.T + 1, x), strict=True)


def test_arithmetic_on_shapes_has_64_bits(agrees):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Shape", "p", "s"),
        node("Mul", "s factor", "large"),
        node("Concat", "large s", "both", axis=0),
        node("Cast", "both", "f", to=TensorProto.FLOAT),
        node("Add", "p f", "y"),
    ]
    agrees(nodes, {"x": noise(5, 3)}, {"w": noise(3, 4), "factor": ints(2**30, 2**40)})


def test_a_slice_may_end_beyond_32_bits(agrees):
    nodes = [
        node("Shape", "x", "s"),
        node("Mul", "s factor", "ends"),
        node("Slice", "x starts ends", "part"),
        node("MatMul", "part w", "y"),
    ]
    weights = {"factor": ints(2**32, 2**40), "starts": ints(1, 0), "w": noise(3, 4)}
    agrees(nodes, {"x": noise(5, 3)}, weights)


def test_a_true_that_is_not_1_is_cast_to_1(openvino):
    x = np.array([0, 1, 2, 255], np.uint8).view(bool)
    model = graph([node("Cast", "x", "f", to=TensorProto.FLOAT), node("Neg", "f", "y")], {"x": x})
    np.testing.assert_array_equal(load(model, openvino).run(x=x)["y"], [0, -1, -1, -1])


BAD_INDICES = {
    "Gather": ([node("Gather", "p i", "y")], ints(0, 5)),
    "Gather, in the high bits": ([node("Gather", "p i", "y")], ints(2**32)),
    "Gather, constant": ([node("Gather", "p five", "y")], ints(0)),
    "Gather, from shapes": ([node("Shape", "p", "s"), node("Gather", "p s", "y")], ints(0)),
    "GatherElements": ([node("GatherElements", "p i", "y")], ints(0, 0, -6, 0).reshape(1, 4)),
    "GatherND": ([node("GatherND", "p i", "y")], ints(0, 4)),
    "ScatterElements": ([node("ScatterElements", "p i p", "y")], np.full((5, 4), 5)),
    "ScatterND": ([node("ScatterND", "p i p", "y")], ints(0, 1, 2, 3, 5).reshape(5, 1)),
}


@pytest.mark.parametrize(("nodes", "i"), BAD_INDICES.values(), ids=BAD_INDICES)
def test_an_index_out_of_range_is_an_error(openvino, nodes, i):
    inputs, weights = {"x": noise(5, 3), "i": i}, {"w": noise(3, 4), "five": ints(5)}
    declared = {"x": (np.float32, [None, 3]), "i": i}
    model = models.model([node("MatMul", "x w", "p"), *nodes], declared, ["y"], weights, 20)
    with pytest.raises(Exception, match="out of range"):
        load(model, openvino).run(inputs)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_an_integer_divided_by_zero_is_an_error(openvino, op):
    inputs = {"a": ints(4, 5), "b": ints(2, 0)}
    with pytest.raises(Exception, match="zero"):
        load(graph([node(op, "a b", "y")], inputs), openvino).run(inputs)


MISMATCHES = {
    "MatMul": ([node("MatMul", "x w", "y")], noise(2, 5), noise(3, 4)),
    "Gemm": ([node("Gemm", "x w", "y", transB=1)], noise(2, 2), noise(4, 3)),
    "Conv": ([node("Conv", "x w", "y")], noise(1, 2, 5, 5), noise(4, 3, 3, 3)),
    "ConvTranspose": ([node("ConvTranspose", "x w", "y")], noise(1, 2, 5, 5), noise(4, 3, 3, 3)),
    "Add": ([node("Add", "x w", "a"), node("Tanh", "a", "y")], noise(2, 5), noise(3)),
    "Concat": (
        [node("Concat", "x w", "c", axis=0), node("Neg", "c", "y")],
        noise(2, 5),
        noise(1, 3),
    ),
    "LayerNormalization": ([node("LayerNormalization", "x w", "y")], noise(2, 5), noise(3)),
    "LayerNormalization, of 1": ([node("LayerNormalization", "x w", "y")], noise(2, 1), noise(3)),
    "InstanceNormalization, of 1": (
        [node("InstanceNormalization", "x w w", "y")],
        noise(2, 1, 4),
        noise(3),
    ),
    "Reshape": ([node("Reshape", "x w", "r"), node("Neg", "r", "y")], noise(2, 5), ints(3, 3)),
    "Split": ([node("Split", "x w", "a b"), node("Add", "a b", "y")], noise(3, 5), ints(1, 1)),
    "Squeeze": ([node("Squeeze", "x w", "s"), node("Neg", "s", "y")], noise(2, 5), ints(0)),
}


@pytest.mark.parametrize(("nodes", "x", "w"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_size_that_does_not_fit_is_an_error(openvino, nodes, x, w):
    loaded = load(graph(nodes, {"x": x}, {"w": w}), openvino)
    with pytest.raises(Exception, match=r"OpenVINO|Squeeze"):
        loaded.run(x=x)


EMPTY_OR_SCALAR = {
    "no rows": ([node("MatMul", "x w", "y")], noise(0, 3), noise(3, 4)),
    "no images": ([node("Conv", "x w", "y")], noise(0, 3, 5, 5), noise(4, 3, 3, 3)),
    "only padding": (
        [node("Conv", "x w", "y", pads=[2] * 4)],
        noise(1, 3, 0, 5),
        noise(4, 3, 3, 3),
    ),
    "no past": (
        [node("Concat", "x w", "c", axis=0), node("Exp", "c", "y")],
        noise(0, 3),
        noise(2, 3),
    ),
    "no pooling": ([node("MaxPool", "x", "y", kernel_shape=[2])], noise(0, 3, 5), ints(1)),
    "no terms": ([node("ReduceSum", "x w", "y")], noise(3, 0), ints(1)),
    "no greatest": ([node("ReduceMax", "x w", "y")], noise(3, 0), ints(1)),
    "no scores": ([node("Softmax", "x", "y")], noise(3, 0), ints(1)),
    "no depth": ([node("Transpose", "x", "t"), node("MatMul", "t x", "y")], noise(0, 3), ints(1)),
    "a scalar input": ([node("Mul", "x w", "y")], noise(), noise()),
    "a scalar output": ([node("MatMul", "x w", "y")], noise(3), noise(3)),
}


@pytest.mark.parametrize(("nodes", "x", "w"), EMPTY_OR_SCALAR.values(), ids=EMPTY_OR_SCALAR)
def test_an_empty_tensor_or_a_scalar_is_like_any_other(agrees, nodes, x, w):
    agrees(nodes, {"x": x}, {"w": w}, compiled=False)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(["float32-precision", "int64-range", "borrowed-memory", "save-and-load"]),
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["its traps", "all"],
)
def test_the_plugin_conforms(on_openvino, cases):
    chosen = [f"--case=compiler/openvino/{case}" for case in cases]
    done = on_openvino.attempt("check", built("libplugbay_plugin_openvino.so"), *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
