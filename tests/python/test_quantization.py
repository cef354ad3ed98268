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
    ],
)
def test_a_wrong_operand_is_refused_with_its_cause(plugbay, step, cause):
    inputs = {"x": (F32, [3, 4]), "scales": (F32, [3]), "q": (U8, [4, 4])}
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
