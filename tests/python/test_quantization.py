"""Integer products are exact, and quantised models give ONNX Runtime's answer."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from minilm import PASSAGE, SENTENCES
from onnx_models import model, node, reference, save

F32, U8, I8 = np.float32, np.uint8, np.int8


def integers(random, dtype, *shape):
    """Half are at the ends of the range, where a 16-bit sum of two products would saturate."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    anywhere = random.integers(least, most + 1, shape)
    return np.where(
        random.random(shape) < 0.5, random.choice([least, most], shape), anywhere
    ).astype(dtype)


def run(plugbay, step, arrays, given):
    """The output of one node. The arrays that are not `given` are constants."""
    inputs = {name: arrays[name] for name in given}
    declared = {name: (x.dtype, [None] * x.ndim) for name, x in inputs.items()}
    weights = {name: x for name, x in arrays.items() if name not in given}
    graph = model([step], declared, ["y"], weights, opset=21)
    return (
        plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs).outputs["y"],
        graph,
        inputs,
    )


@pytest.mark.parametrize("given", [("a", "za"), ("a", "b", "za", "zb")], ids=["packed", "plain"])
@pytest.mark.parametrize("dtypes", [(U8, I8), (U8, U8), (I8, I8), (I8, U8)], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 13, 301), (301, 70), (), (70,)],
        [(9, 4), (4, 9), (9,), ()],
        [(2, 1, 5, 33), (3, 33, 17), (2, 1, 5, 1), (3, 1, 17)],
        [(33,), (33, 17), (1,), (1,)],
        [(5, 33), (33,), (), ()],
        [(5, 0), (0, 3), (), ()],
    ],
    ids=str,
)
def test_an_integer_product_is_exact(plugbay, shapes, dtypes, given):
    random = np.random.default_rng(0)
    a, b, za, zb = (integers(random, dtypes[at % 2], *shape) for at, shape in enumerate(shapes))
    arrays = {"a": a, "b": b, "za": za, "zb": zb}
    y, *_ = run(plugbay, node("MatMulInteger", "a b za zb", "y"), arrays, given)
    rows = za[:, None] if za.size > 1 and za.ndim == 1 else za
    want = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - zb)
    np.testing.assert_array_equal(y, want, strict=True)


@pytest.mark.parametrize("group", [1, 2, 6])
def test_an_integer_convolution_pads_with_its_zero_point(plugbay, group):
    random = np.random.default_rng(group)
    x, w = integers(random, U8, 2, 6, 9, 11), integers(random, I8, 12, 6 // group, 3, 2)
    zx, zw = np.array(93, U8), integers(random, I8, 12)
    how = {"group": group, "pads": [1, 2, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    step = node("ConvInteger", "x w zx zw", "y", **how)
    y, *_ = run(plugbay, step, {"x": x, "w": w, "zx": zx, "zw": zw}, ["x", "zx"])
    centred = {"x": x - zx.astype(float), "w": w - zw.astype(float).reshape(-1, 1, 1, 1)}
    plain = ReferenceEvaluator(model([node("Conv", "x w", "y", **how)], centred, ["y"]))
    np.testing.assert_array_equal(y, plain.run(None, centred)[0].astype(np.int32), strict=True)


@pytest.mark.parametrize("op", ["QLinearMatMul", "QLinearConv"])
def test_a_requantised_product_with_a_scale_for_each_filter_gives_onnx_runtimes_answer(plugbay, op):
    random = np.random.default_rng(0)
    x, w = ((2, 30, 40), (40, 8)) if op == "QLinearMatMul" else ((2, 5, 9, 9), (8, 5, 3, 3))
    # With unsigned weights, ONNX Runtime's own sums do not saturate.
    arrays = {"x": integers(random, U8, *x), "sx": np.array(0.02, F32), "zx": np.array(120, U8)}
    arrays |= {"w": integers(random, U8, *w), "sw": random.uniform(0.01, 0.02, 8).astype(F32)}
    arrays |= {"zw": np.full(8, 125, U8), "sy": np.array(0.4, F32), "zy": np.array(99, U8)}
    if op == "QLinearConv":
        arrays["bias"] = random.integers(-30_000, 30_000, 8).astype(np.int32)
    how = {"pads": [1] * 4} if op == "QLinearConv" else {}
    y, graph, inputs = run(plugbay, node(op, " ".join(arrays), "y", **how), arrays, ["x"])
    assert len(np.unique(y)) > 100 and {0, 255} <= set(y.flat)
    np.testing.assert_array_equal(y, reference(graph, inputs)["y"], strict=True)


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "how"),
    [((), {}), ((3,), {"axis": 0}), ((7,), {"axis": -2}), ((3, 3, 5), {"block_size": 3})],
)
def test_quantising_and_back_gives_onnx_runtimes_answer(plugbay, dtype, shape, how):
    random = np.random.default_rng(0)
    # Powers of two make many ties, which round to even.
    x = (random.integers(-900, 900, (3, 7, 5)) / 8).astype(F32)
    x[0, 0, :2] = 1e6, -1e6
    weights = {"scale": np.array(2.0 ** random.integers(-2, 2, shape), F32)}
    weights["zero"] = np.array(random.integers(0, 100, shape), dtype)
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", **how),
        node("DequantizeLinear", "q scale zero", "y", **how),
    ]
    graph = model(nodes, {"x": (F32, [None] * 3)}, ["q", "y"], weights, opset=21)
    outputs = plugbay.run(save(graph, plugbay.folder / "model.onnx"), {"x": x}).outputs
    for name, want in reference(graph, {"x": x}).items():
        np.testing.assert_array_equal(outputs[name], want, strict=True)


def alone(op, arrays, opset=21, **attributes):
    """A model of one node, whose only input is the first array, and that input."""
    names = " ".join("_" if x is None else name for name, x in arrays.items())
    (first, x), *rest = arrays.items()
    weights = {name: np.asarray(x) for name, x in rest if x is not None}
    declared = {first: (x.dtype, [None] * x.ndim)}
    return model([node(op, names, "y", **attributes)], declared, ["y"], weights, opset), {first: x}


@pytest.mark.parametrize("op", ["QuantizeLinear", "DequantizeLinear"])
@pytest.mark.parametrize(("dtype", "has_zero"), [(U8, False), (I8, True), (np.uint16, True)])
@pytest.mark.parametrize(("shape", "axis"), [((), 1), ((1,), 0), ((19,), 1), ((37,), -1)])
def test_a_device_gets_quantising_whole_or_as_arithmetic(
    takes_whole, op, dtype, has_zero, shape, axis
):
    random = np.random.default_rng(0)
    x = integers(random, dtype, 3, 19, 37)
    x = x if op == "DequantizeLinear" else (random.integers(-900, 900, x.shape) / 8).astype(F32)
    scale = np.array(random.choice([0.25, 0.3, 1], shape), F32)
    zero = integers(random, dtype, *shape) // 2 if has_zero else None
    takes_whole(op, *alone(op, {"x": x, "scale": scale, "zero": zero}, axis=axis), tolerance=0)


@pytest.mark.parametrize("op", ["QuantizeLinear", "DequantizeLinear"])
def test_quantising_float16_rounds_once(agrees_everywhere, op):
    random = np.random.default_rng(0)
    x = random.normal(0, 9, 500).astype("e") if op[0] == "Q" else integers(random, I8, 500)
    scale, zero = np.float16(0.13), I8(-3)
    steps = np.clip(np.round(x.astype(F32) / F32(scale)) + zero, -128, 127).astype(I8)
    wanted = steps if op[0] == "Q" else ((x.astype(F32) - zero) * F32(scale)).astype("e")
    graph, inputs = alone(op, {"x": x, "scale": scale, "zero": zero})
    agrees_everywhere(graph, inputs, {"y": wanted}, tolerance=0)


def linear(random, dtype, x, w, count):
    """The inputs of a QLinear op. The weights have 7 bits, or the peer's sums would saturate."""
    arrays = {"x": integers(random, dtype, *x), "sx": F32(0.02), "zx": dtype(7)}
    arrays |= {"w": integers(random, I8, *w) // 2, "sw": random.uniform(0.01, 0.02, count)}
    arrays |= {"zw": np.full(count, 3 if dtype == U8 else 0, I8), "sy": F32(0.4), "zy": dtype(99)}
    return arrays | {"sw": np.asarray(arrays["sw"], F32)}


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(
    ("a", "b", "count"),
    [((2, 13, 41), (41, 70), (70,)), ((3, 5, 8), (3, 8, 9), ()), ((33,), (33, 17), (1,))],
    ids=str,
)
def test_a_device_gets_a_requantised_product_whole_or_in_parts(takes_whole, dtype, a, b, count):
    arrays = linear(np.random.default_rng(0), dtype, a, b, count)
    takes_whole("QLinearMatMul", *alone("QLinearMatMul", arrays), tolerance=0)


@pytest.mark.parametrize("op", ["ConvInteger", "QLinearConv"])
@pytest.mark.parametrize(
    ("dtype", "x", "w", "how"),
    [
        (U8, (2, 5, 21, 30), (50, 5, 3, 3), {"pads": [1] * 4}),
        (I8, (1, 6, 9, 11), (6, 1, 3, 3), {"group": 6, "strides": [2, 2], "pads": [1, 0, 2, 1]}),
        (U8, (1, 8, 7, 7), (4, 4, 1, 1), {"group": 2}),
        (U8, (2, 3, 40), (4, 3, 4), {"strides": [3], "auto_pad": "SAME_LOWER"}),
        (U8, (1, 2, 4, 5, 6), (3, 2, 2, 2, 2), {"dilations": [1, 2, 3]}),
    ],
    ids=str,
)
def test_a_device_gets_a_convolution_of_bytes_whole_or_in_parts(takes_whole, op, dtype, x, w, how):
    random = np.random.default_rng(0)
    if op == "QLinearConv":
        arrays = linear(random, dtype, x, w, w[:1])
        arrays["bias"] = random.integers(-3000, 3000, w[0]).astype(np.int32)
    else:
        arrays = linear(random, dtype, x, w, ())
        arrays = {name: arrays[name] for name in ["x", "w", "zx", "zw"]}
    takes_whole(op, *alone(op, arrays, **how), tolerance=0)


@pytest.mark.parametrize("x", [[0, 0], [-3, -0.1], [0.2, 7], [-1.3, 0.4, 2.9]], ids=str)
def test_a_dynamic_range_always_holds_zero(plugbay, x):
    inputs = {"x": np.array(x, F32)}
    graph = model(
        [node("DynamicQuantizeLinear", "x", "y scale zero")], inputs, ["y", "scale", "zero"]
    )
    outputs = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs).outputs
    for name, want in reference(graph, inputs).items():
        np.testing.assert_array_equal(outputs[name], want, strict=True)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (node("QuantizeLinear", "x scales", "y"), "scalars or [4]"),
        (node("QuantizeLinear", "x scales", "y", block_size=3), "scalars or [3, 2]"),
        (node("DequantizeLinear", "x scales", "y"), "x must be uint8"),
        (node("MatMulInteger", "x q", "y"), "A must be uint8 or int8"),
        (node("MatMulInteger", "q q q", "y"), "does not broadcast to [4, 1]"),
        (node("QLinearMatMul", "q s z q scales z s z", "y"), "b_scale must be a scalar or [4]"),
        (node("QLinearMatMul", "q s s q s z s z", "y"), "a_zero_point must be uint8"),
        (node("ConvInteger", "image image q", "y"), "x_zero_point must be a scalar"),
        (node("QLinearConv", "image s z image s z s z scales", "y"), "B must have the shape [2]"),
    ],
)
def test_a_wrong_operand_is_refused_with_its_cause(plugbay, step, cause):
    inputs = {"x": (F32, [3, 4]), "scales": (F32, [3]), "q": (U8, [4, 4])}
    inputs |= {"s": (F32, []), "z": (U8, []), "image": (U8, [2, 1, 3])}
    path = save(model([step], inputs, ["y"], opset=21), plugbay.folder / "model.onnx")
    assert cause in plugbay.fails("run", path, "--random-inputs")


@pytest.mark.parametrize(
    ("texts", "length"), [(SENTENCES[1:2], None), (SENTENCES, None), ([PASSAGE], 128)]
)
def test_quantised_minilm_gives_onnx_runtimes_answer(plugbay, minilm, texts, length):
    """A last-bit difference can move a value to the next step, and later layers spread that. So the
    yardstick is the effect of quantising itself: the distance from the `float32` model."""
    inputs = minilm.inputs(texts, length)
    (got,) = plugbay.run(minilm.quantized, inputs, "--strict").outputs.values()
    (want,), (exact,) = (
        reference(path, inputs).values() for path in (minilm.quantized, minilm.model)
    )
    assert np.linalg.norm(got - want) < 0.5 * np.linalg.norm(exact - want)
