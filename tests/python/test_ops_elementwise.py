"""The rarer elementwise ops, against NumPy in extended precision and against ONNX's evaluator."""

import numpy as np
import pytest
from onnx import TensorProto

import onnx_models as models
from op_checks import Noise, use

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]


def softplus(x):
    return np.logaddexp(0, x)


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Log": np.log,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Tan": np.tan,
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


def extremes(dtype):
    """Values near zero, near one, where exponentials overflow, and at the ends of the range."""
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1e-20, 1e-8, 1e-3, 0.3, 1 - info.eps, 1, 1 + info.eps, np.pi / 2, 3, 20]
    sizes += [np.log(info.max) + 0.5, 1e4, 2e9, 1e30, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan]).astype(dtype)


def limits(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -9, -1, 1, 2, 7, info.bits - 1, info.bits, info.max]
    return np.array([value for value in values if value >= info.min and value != 0], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_keep_their_accuracy_over_the_whole_range(check, dtype):
    x = extremes(dtype)
    uses = [
        use(op, x).gives(f(x.astype(np.longdouble)).astype(dtype)) for op, f in FUNCTIONS.items()
    ]
    uses += [use("IsNaN", x).gives(np.isnan(x))]
    for negative, positive in np.ndindex(2, 2):
        found = np.isinf(x) & np.where(x < 0, negative, positive).astype(bool)
        uses += [use("IsInf", x, detect_negative=negative, detect_positive=positive).gives(found)]
    check(uses)


def test_log1p_and_expm1_are_accurate_across_every_exponent(check):
    x = Noise().indices(0, 2**32, 200_000, dtype=np.uint32).view(np.float32)
    wide = x.astype(float)
    check([use(op, x).gives(np.float32(FUNCTIONS[op](wide))) for op in ["Log1p", "Expm1"]])


def test_functions_of_float32_are_almost_correctly_rounded_on_the_cpu(check):
    noise = Noise()
    x = np.append(noise.indices(0, 2**32, 50_000, dtype=np.uint32).view(np.float32), noise(50_000))
    ops = ["Log", *(f"{op}{h}" for op in ["Sin", "Cos", "Asin", "Acos", "Atan"] for h in ["", "h"])]
    ops += ["Tan"]
    for op, found in zip(ops, check.run([use(op, x) for op in ops]).values(), strict=True):
        exact = FUNCTIONS[op](x.astype(float))
        rounded = exact.astype(np.float32)
        is_finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~is_finite], rounded[~is_finite], op)
        assert (abs(found - exact) / np.spacing(abs(rounded)))[is_finite].max() < 0.55, op


def test_activations_take_their_attributes_in_any_shape(check):
    noise, uses = Noise(), []
    for shape in [(), (0, 3), (3, 50)]:
        x, y = noise(*shape) * 3, noise(*shape)
        uses += [use(op, x, slack=1) for op in ["LeakyRelu", "HardSigmoid", "HardSwish", "Selu"]]
        for op in ["LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "Swish"]:
            uses += [use(op, x, alpha=alpha) for alpha in (0.25, 2.0)]
        uses += [
            use("LeakyRelu", x, alpha=-1.5),
            use("HardSigmoid", x, alpha=-0.5, beta=0.25, slack=1),
            use("Selu", x, alpha=2.0, gamma=3.0),
            use("Shrink", x, bias=0.25, lambd=1.5),
            use("SwiGLU", x, y, alpha=0.5),
            use("GeGLU", x, y, slack=1),
            use("GeGLU", x, y, approximate="tanh", slack=1),
            use("PRelu", x, noise(*shape[1:])),
        ]
    uses += [use("Shrink", noise(40, dtype=dtype), bias=1.5, lambd=1.5) for dtype in INTEGERS]
    uses += [use("PRelu", noise(2, 3, 4, dtype=np.int32), noise(3, 1, dtype=np.int32))]
    check(uses)


def test_activations_of_opset_7_match_onnx_runtime(check):
    x = Noise()(4, 9) * 3
    ops = ["LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign", "Atan", "Tan"]
    check([use(op, x, slack=1) for op in ops], opset=7, by=models.reference)


def test_erf_took_integers_before_opset_13(check):
    found = check.run([use("Erf", np.int32([-9, 0, 1, 9]))], opset=9)["y0_0"]
    np.testing.assert_array_equal(found, np.int32([-1, 0, 0, 1]), strict=True)


def test_integer_ops_are_exact_at_the_ends_of_each_type(check):
    uses = []
    for dtype in INTEGERS:
        a, b = limits(dtype)[:, None], limits(dtype)
        uses += [
            use("Mod", a, b).gives(np.mod(a, b)),
            use("Mod", a, b, fmod=1).gives(np.fmod(a, b)),
            use("BitwiseAnd", a, b).gives(a & b),
            use("BitwiseOr", a, b).gives(a | b),
            use("BitwiseXor", a, b).gives(a ^ b),
            use("BitwiseNot", a).gives(~a),
            use("BitShift", a, b, direction="LEFT").gives(a << b),
            use("BitShift", a, b, direction="RIGHT").gives(a >> b),
        ]
    check(uses)


def test_float_remainders_and_bit_casts_match_numpy(check):
    uses = []
    for dtype, to in zip(FLOATS, ["INT16", "UINT32", "INT64"], strict=True):
        a, b = extremes(dtype)[:, None], extremes(dtype)
        uses += [
            use("Mod", a, b).gives(np.mod(a, b)),
            use("Mod", a, b, fmod=1).gives(np.fmod(a, b)),
        ]
        grid = np.stack([b, b[::-1]])
        uses += [use("BitCast", grid, to=getattr(TensorProto, to)).gives(grid.view(to.lower()))]
    check(uses)


X, N = Noise()(2, 3), Noise()(2, 3, dtype=np.int32)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (use("Softplus", N), "takes floating-point numbers"),
        (use("IsNaN", N), "takes floating-point numbers"),
        (use("BitwiseNot", X), "takes integers"),
        (use("BitShift", N, N, direction="UP"), "direction"),
        (use("BitCast", X, to=TensorProto.INT64), "differ in width"),
        (use("Mod", N, N * 0), "division by zero"),
        (use("Mod", N, N, fmod=2), "fmod must be 0 or 1"),
        (use("Celu", X, alpha=0.0), "alpha must not be 0"),
        (use("PRelu", X[:1], X), "does not broadcast"),
        (use("SwiGLU", X, X[:1]), "B must have the shape [2, 3]"),
        (use("GeGLU", X, X, approximate="fast"), "approximate"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_a_bad_use_is_refused_by_name(check, bad, words):
    check.refuses(bad, words)
