"""Norms and the insides of one op stay in float32, on devices with and without 16-bit kernels."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx_models as models
import plugbay as pb
import small_models
from small_models import Graph

F16, F32, F64 = map(np.dtype, ("f2", "f4", "f8"))

# Rows whose squares overflow, whose sum does, whose squares underflow, and that have a large mean.
ROWS = np.array(
    [[300, 1, 2, 3], [6e4, 6e4, -3e4, 5e4], [1e-4, 2e-4, -3e-4, 0], [2048, 2050, 2050, 2054]]
)


def last(g):
    return g.exactly([-1])


def mean_square(g, x):
    return g("ReduceMean", g("Pow", x, g.floats(2)), last(g))


def centred(g, x):
    return g("Sub", x, g("ReduceMean", x, last(g)))


def padded(g, x):
    return g("Add", x, g.floats(2**-23))


def keras_layer_norm(g, x):
    mean = g("ReduceMean", x, last(g))
    difference = g("Sub", x, mean)
    variance = g("ReduceMean", g("Mul", difference, difference), last(g))
    factor = g("Mul", g("Reciprocal", g("Sqrt", padded(g, variance))), g.floats([1, 2, 0.5, 1]))
    return g("Add", g("Mul", x, factor), g("Sub", g.floats(0.5), g("Mul", mean, factor)))


def blocked_max(g, x):
    """Converters leave some ops in float32, between casts."""
    total = g.cast(g("ReduceSum", g("Mul", x, x), last(g)), max(g.dtype, F32, key=size))
    floor = g.exactly(np.array(1e-12, max(g.dtype, F32, key=size)))
    return g("Mul", x, g("Reciprocal", g("Sqrt", g.cast(g("Max", total, floor)))))


def size(dtype):
    return dtype.itemsize


def softmax(g, x):
    power = g("Exp", g("Min", x, g.floats(30)))
    return g("Div", power, g("ReduceSum", power, last(g)))


def reshaped(g, x):
    squares = g("Reshape", g("Mul", x, x), g.exactly([4, 2, 2]))
    total = g("ReduceSum", squares, g.exactly([1, 2]), keepdims=0)
    return g("Div", x, g("Unsqueeze", g("Sqrt", g("Div", total, g.floats(4))), last(g)))


def dot_product(g, x):
    row, column = (g("Unsqueeze", x, g.exactly([axis])) for axis in (1, 2))
    return g("Div", x, g("Sqrt", g("Squeeze", g("MatMul", row, column), last(g))))


SPELLINGS = {
    "product": lambda g, x: g("Div", x, g("Sqrt", g("ReduceMean", g("Mul", x, x), last(g)))),
    "reciprocal": lambda g, x: g(
        "Mul", x, g("Reciprocal", g("Sqrt", padded(g, mean_square(g, x))))
    ),
    "one over": lambda g, x: g(
        "Mul", g("Div", g.floats(1), g("Sqrt", mean_square(g, g.cast(x)))), x
    ),
    "power": lambda g, x: g("Mul", x, g("Pow", padded(g, mean_square(g, x)), g.floats(-0.5))),
    "sum of squares": lambda g, x: g("Div", x, g("Sqrt", g("ReduceSumSquare", x, last(g)))),
    "normalize": lambda g, x: g(
        "Div", x, g("Expand", g("Clip", g("ReduceL2", x, last(g)), g.floats(0)), g("Shape", x))
    ),
    "layer norm": lambda g, x: g(
        "Div", d := centred(g, x), g("Sqrt", padded(g, mean_square(g, d)))
    ),
    "deviation": lambda g, x: g("Sqrt", mean_square(g, centred(g, x))),
    "mean": lambda g, x: g("Div", g("ReduceSum", x, last(g)), g.floats(4)),
    "magnitude": lambda g, x: g(
        "Sqrt", g("Add", g("Mul", x, x), g("Pow", g.floats(9), g.floats(2)))
    ),
    "dot product": dot_product,
    "sum op": lambda g, x: g("Div", x, g("Sqrt", g("Sum", mean_square(g, x), g.floats(2**-23)))),
    "tiled": lambda g, x: g("Div", x, g("Sqrt", g("Tile", mean_square(g, x), g.exactly([1, 4])))),
    "keras": keras_layer_norm,
    "blocked": blocked_max,
    "softmax": softmax,
    "reshaped": reshaped,
}


@pytest.fixture(params=["cpu", "cuda", "queue"])
def run(request, plugbay, devices):
    """Gives a model's outputs on a device. cuda's double has 16-bit kernels, the others do not."""
    if request.param == "cuda":
        plugbay, args = request.getfixturevalue("on_doubles"), ["--device", "cuda:0", "--strict"]
    else:
        args = devices[request.param]
    path = plugbay.folder / "model.onnx"
    return lambda model, inputs: plugbay.run(models.save(model, path), inputs, *args).outputs


def norms(dtype, rounding, style):
    """A model of every spelling, whose input and outputs are of at least 32 bits if `dtype` is
    bfloat16."""
    g = Graph(dtype, rounding)
    outer = F32 if g.dtype == ml_dtypes.bfloat16 else g.dtype
    rows = ROWS.copy()
    rows[3] = 2048 + (rows[3] - 2048) * 1024 * float(ml_dtypes.finfo(rounding).eps)
    rows = rows.astype(rounding).astype(outer)
    x = g.floats(rows) if style == "constant" else g.input("x", rows)
    x = x if outer == g.dtype else g.cast(x)
    for name, spell in SPELLINGS.items():
        y = spell(g, x)
        g.nodes.append(models.node("Identity", y if outer == g.dtype else g.cast(y, F32), "y"))
        g.nodes[-1].output[0] = name
    shape = {"static": rows.shape, "dynamic": [None, None]}.get(style)
    declared = dict.fromkeys(g.inputs, (outer, shape))
    return models.model(g.nodes, declared, list(SPELLINGS), g.weights, opset=22), g.inputs


def assert_rounded_once(outputs, dtype):
    exact, inputs = norms(F64, dtype, "static")
    for name, want in zip(SPELLINGS, ReferenceEvaluator(exact).run(None, inputs), strict=True):
        limits = ml_dtypes.finfo(dtype)
        # In float32 too, this one subtracts two products of the large mean.
        floor = 2e-4 if name == "keras" else float(limits.smallest_subnormal)
        got = np.asarray(outputs[name])
        np.testing.assert_allclose(got, want, float(limits.eps), floor, err_msg=name)


@pytest.mark.parametrize("style", ["static", "dynamic", "undeclared", "constant"])
def test_a_spelled_out_norm_rounds_once(run, style):
    outputs = run(*norms(F16, F16, style))
    assert {output.dtype for output in outputs.values()} == {F16}
    np.testing.assert_allclose(outputs["product"][0], [2, 0.00667, 0.01333, 0.02], 1e-3)
    assert_rounded_once(outputs, F16)


def test_so_does_one_in_bfloat16(run):
    dtype = np.dtype(ml_dtypes.bfloat16)
    assert_rounded_once(run(*norms(dtype, dtype, "static")), dtype)


@pytest.mark.parametrize("style", ["static", "undeclared"])
def test_so_does_one_that_a_tape_follows(tmp_path, style):
    model, inputs = norms(F16, F16, style)
    function = pb.load(models.save(model, tmp_path / "model.onnx"))
    x = pb.tensor(inputs["x"])
    with pb.Tape(x):
        outputs = function(x)
    assert_rounded_once(dict(zip(SPELLINGS, outputs, strict=True)), F16)


def test_a_rounding_that_the_model_asks_for_is_kept(run):
    text = """g (float[2] x) => (float y, bool[2] lost) {
        h = Cast<to = 10>(x)  w = Cast<to = 1>(h)  y = ReduceSum<keepdims = 0>(w)
        square = Mul(h, h)  lost = IsInf(square) }"""
    outputs = run(models.parse(text, opset=20), {"x": np.array([2049, 0.25], F32)})
    assert outputs["y"] == 2048.25
    assert outputs["lost"].tolist() == [True, False]


@pytest.mark.parametrize("wide", [1, 11], ids=["float32", "float64"])
def test_a_trace_keeps_a_norm_that_is_cast_like_its_input_in_range(wide):
    text = f"""g (float16[1, 4] x) => (float16[1, 4] y) {{
        wide = Cast<to = {wide}>(x)  square = Mul(wide, wide)  narrow = CastLike(square, x)
        mean = ReduceMean(narrow)  root = Sqrt(mean)  y = Div(x, root) }}"""
    function = pb.load(models.parse(text).SerializeToString())
    y = pb.trace(lambda x: function(x), {"x": ("float16", [1, 4])})(ROWS[:1].astype(F16))
    np.testing.assert_allclose(y.numpy()[0], [2, 0.00667, 0.01333, 0.02], 1e-3)


@pytest.mark.parametrize("dtype", [F16, F32, F64])
def test_so_does_a_plan_that_does_not_know_the_inputs_type(dtype):
    steps = ["Mul wide wide square", "CastLike square x narrow", "ReduceMean narrow mean"]
    steps += ["CastLike mean x again", "Sqrt again root", "Div x root y"]
    nodes = [models.node(op, " ".join(ins), out) for op, *ins, out in map(str.split, steps)]
    nodes.insert(0, models.node("Cast", "x", "wide", to=1))
    model = models.model(nodes, {"x": (dtype, None)}, ["y"])
    y = pb.load(model.SerializeToString()).run(ROWS[1].astype(dtype))["y"]
    assert y.dtype == dtype
    np.testing.assert_allclose(y, ROWS[1] / np.sqrt(np.mean(ROWS[1] ** 2)), 1e-3)


@pytest.mark.parametrize("source", ["x", "constant"])
def test_so_is_one_that_a_view_separates_from_the_cast_back(run, source):
    text = f"""g (float[2] x) => (float lost)
        <int64[1] at = {{0}}, float[2] constant = {{2049, 1}}> {{
        h = Cast<to = 10>({source})  row = Unsqueeze(h, at)  w = Cast<to = 1>(row)
        errors = Sub(x, w)  lost = ReduceSum<keepdims = 0>(errors) }}"""
    assert run(models.parse(text), {"x": np.array([2049, 1], F32)})["lost"] == 1


@pytest.mark.parametrize("constant", [False, True])
def test_a_guard_sees_the_value_that_it_guards(run, constant):
    """Each product lies just past a step. Rounded or not, it is one value to all that read it."""
    g = Graph(F16, F16)
    factors = np.array([[3, 1e-4, 3, 101], [0.3335, -1e-4, 0.3333, 101]], F16)
    x = g("Mul", *(map(g.floats, factors) if constant else map(g.input, "ab", factors)))
    zero, one = g.floats(0), g.floats(1)
    angle = g("Where", g("LessOrEqual", x, one), g("Acos", x), zero)
    root = g("Where", g("Less", x, zero), zero, g("Sqrt", x))
    whole = [g("Floor", x), g.cast(g.cast(x, np.dtype("i4")))]
    rows = g("Concat", angle, root, *(g("Sub", x, it) for it in whole), axis=0)
    y = run(g.model(rows), g.inputs)["y"].reshape(4, 4)
    assert np.isfinite(y).all()
    assert y[2:, [0, 2]].min() >= 0 and y[2, 3] == 0


def test_a_value_equals_its_own_copy(run):
    text = """g (float16[1, 1, 4] x, float16[1, 1, 4] z) => (bool[1, 1, 4] a, bool[1, 1, 4] b,
        bool[1, 1, 4] c, bool[1, 1, 4] d) <int64[6] pads = {0, 0, 1, 0, 0, 1},
        bool[4] seen = {1, 1, 1, 0}, int64[1, 1, 4] all = {0, 1, 2, 3}> {
        s = Sigmoid(x)
        padded = Pad(s, pads)  peaks = MaxPool<kernel_shape = [3]>(padded)  a = Equal(s, peaks)
        masked = Where(seen, s, z)  best = ReduceMax(masked)  b = Equal(s, best)
        joined = Concat<axis = 2>(s, z)  most = ReduceMax(joined)  c = Equal(s, most)
        put = ScatterElements<axis = 2>(z, all, s)  d = Equal(s, put) }"""
    x = np.array([[[0.1, 0.7, 0.3, 0.2]]], F16)
    outputs = run(models.parse(text), {"x": x, "z": x * 0})
    assert [outputs[name].ravel().tolist() for name in "abcd"] == [[0, 1, 0, 0]] * 3 + [[1] * 4]


def full(value, *shape):
    return np.full(shape, value, F16)


ANGLES = np.linspace(0.7, 0.8, 6).reshape(1, 3, 2)
COS, SIN = np.array([np.cos(ANGLES), np.sin(ANGLES)], F16)
FORTY = full(40, 64, 64)

# Each has a step that overflows, underflows or cancels in float16.
SINGLE_OPS = [
    ("Gemm", [FORTY, FORTY], {"alpha": 1 / 64}),
    ("Gemm", [FORTY, FORTY, full(-3, 64)], {"alpha": 0.013, "beta": 0.3, "transB": 1}),
    ("Gemm", [full(6e4, 2, 8), full(3e4, 8, 2)], {"alpha": 1e-9}),
    ("Gemm", [FORTY, FORTY, full(-6e4, 64)], {}),
    ("Gemm", [FORTY, FORTY, full(-5e4, 64, 1)], {"beta": 2.0}),
    ("Mean", [full(6e4, 3), full(5e4, 3), full(1, 3)], {}),
    ("Sum", [full(6e4, 3), full(5e4, 3), full(-6e4, 3)], {}),
    ("RMSNormalization", [ROWS.astype(F16), full(3, 4)], {"stash_type": 10}),
    ("LayerNormalization", [ROWS.astype(F16), full(6e4, 4, 1), full(-4e4, 4, 1)], {}),
    ("RotaryEmbedding", [full(1000, 1, 1, 3, 4), COS, SIN], {}),
    ("LpPool", [full(300, 1, 1, 4, 4)], {"kernel_shape": [2, 2]}),
    ("GlobalLpPool", [full(300, 1, 1, 4, 4)], {}),
    ("Attention", [full(100, 1, 1, 2, 16), full(100, 1, 1, 2, 16), full(3, 1, 1, 2, 16)], {}),
]


def in_float64(op, inputs, attributes):
    feeds = {f"x{at}": x.astype(F64) for at, x in enumerate(inputs)}
    if op == "GlobalLpPool":
        return np.sqrt((feeds["x0"] ** 2).sum((2, 3), keepdims=True))
    attributes = {key: value for key, value in attributes.items() if key != "stash_type"}
    model = models.model(
        [models.node(op, " ".join(feeds), "y", **attributes)], feeds, ["y"], {}, 23
    )
    return ReferenceEvaluator(model).run(None, feeds)[0]


def assert_near(got, op, inputs, attributes):
    want = in_float64(op, inputs, attributes)
    want[abs(want) >= 65520] *= np.inf
    assert got.dtype == F16
    np.testing.assert_allclose(got, want, 2**-10, 2**-24, err_msg=f"{op} {attributes}")


@pytest.mark.parametrize("constants", [False, True], ids=["variables", "weights"])
def test_one_op_rounds_once(run, constants):
    nodes, feeds, weights = [], {}, {}
    for number, (op, inputs, attributes) in enumerate(SINGLE_OPS):
        names = [f"x{number}_{at}" for at in range(len(inputs))]
        for at, (name, x) in enumerate(zip(names, inputs, strict=True)):
            (weights if constants and at else feeds)[name] = x
        nodes.append(models.node(op, " ".join(names), f"y{number}", **attributes))
    outputs = run(models.model(nodes, feeds, [n.output[0] for n in nodes], weights, 23), feeds)
    assert (outputs["y0"] == 1600).all()
    for number, case in enumerate(SINGLE_OPS):
        assert_near(outputs[f"y{number}"], *case)


def test_so_does_an_eager_one():
    for op, inputs, attributes in SINGLE_OPS:
        y = pb.tensor(inputs[0]).apply(op, *map(pb.tensor, inputs[1:]), **attributes)
        assert_near(y.numpy(), op, inputs, attributes)


def llama(g, layers):
    """RMS norms, gated layers and, as in trained models, a few channels in the thousands."""
    width, vocabulary = small_models.WIDTH, small_models.VOCABULARY

    def norm(x):
        inverse = g("Reciprocal", g("Sqrt", g("Add", mean_square(g, g.cast(x)), g.floats(1e-5))))
        return g("Mul", g.weight(width, mean=1), g("Mul", x, inverse))

    def project(x, rows, columns, gain=1):
        return g("MatMul", x, g.weight(rows, columns, scale=gain * rows**-0.5))

    table = g.random.normal(0, 100, (vocabulary, width))
    table[:, :2] *= 30
    x = small_models.embed(g, g.floats(table))
    causal, lowest = g.exactly(np.tri(small_models.LENGTH, dtype=bool)), g.floats(-np.inf)
    for _ in range(layers):
        h = norm(x)
        q, k, v = (project(h, width, width, gain) for gain in (1, 1, 100))
        x = g("Add", x, small_models.attend(g, q, k, v, lambda s: g("Where", causal, s, lowest)))
        h = norm(x)
        gate = project(h, width, 2 * width)
        h = g("Mul", g("Mul", gate, g("Sigmoid", gate)), project(h, width, 2 * width))
        x = g("Add", x, project(h, 2 * width, width, 300))
    return project(norm(x), width, vocabulary)


def language_model():
    narrow, wide = Graph(F16, F16), Graph(F32, F16)
    model, exact = (g.model(llama(g, 2)) for g in (narrow, wide))
    expected = models.reference(exact, narrow.inputs)["y"]
    return small_models.Case(model, narrow.inputs, expected, small_models.TOLERANCES["f16"])


def test_a_converted_language_model_gives_the_logits_of_its_original(run):
    case = language_model()
    assert case.error(run(case.model, case.inputs)) <= case.tolerance


def test_cudas_products_and_gates_stay_in_16_bits(on_doubles):
    case = language_model()
    case.model.graph.node.append(models.node("Gemm", "a b c", "z", alpha=0.125))
    extra = models.model([], {"a": FORTY}, ["z"], {"b": FORTY, "c": FORTY[0]}).graph
    case.model.graph.MergeFrom(extra)
    path = models.save(case.model, on_doubles.folder / "model.onnx")
    args = ("--device", "cuda:0", "--strict", "--verify", "-v")
    lines = on_doubles.run(path, {**case.inputs, "a": FORTY}, *args).stderr.splitlines()
    ops = ("MatMul(", " Sigmoid(", "plugbay.Attention(")
    calls = [line for line in lines if any(op in line for op in ops)]
    assert len(calls) == 20
    assert [line for line in calls if "float32" in line] == []
