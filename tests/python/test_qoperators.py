"""The ops of ONNX Runtime's QOperator format give its answers, to a step of the result."""

import itertools

import numpy as np
import pytest

from four_bit_models import INT4, codes
from onnx_models import model, node, reference, save

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8], ids=["uint8", "int8"])


def coding(dtype, scale, offset=0):
    """A scale, and a zero point this far from the middle of the type. `None` leaves that out."""
    middle = 128 if dtype == np.uint8 else 0
    return [np.float32(scale), None if offset is None else np.array(middle + offset, dtype)]


def one_node(op, inputs, fed=(0,), outputs="y", declares=True, **attributes):
    """A model whose inputs at `fed` are given in the run, and those."""
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    names = " ".join("_" if x is None else f"x{at}" for at, x in enumerate(inputs))
    feeds = {f"x{at}": arrays.pop(f"x{at}") for at in fed}
    step = node(op, names, outputs, domain="com.microsoft", **attributes)
    declared = {name: x if declares else (x.dtype, None) for name, x in feeds.items()}
    return model([step], declared, outputs.split(), arrays, 21), feeds


def assert_near(found, wanted, steps=1):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)
        return
    errors = np.abs(found.astype(int) - wanted)
    assert errors.max() <= steps
    assert errors.mean() < 0.05, "only a value that is nearly a tie may round the other way"


def assert_agrees(op, *inputs, wanted=None, steps=1, **how):
    """Whether it is planned for its shapes, or routed in the run."""
    import plugbay

    wanted = wanted or reference(*one_node(op, inputs, **how))
    assert len(np.unique(wanted["y"])) > 2
    for declares in [True, False]:
        graph, feeds = one_node(op, inputs, declares=declares, **how)
        found = plugbay.load(graph.SerializeToString()).run(feeds)
        for name in wanted:
            assert_near(found[name], wanted[name], steps)


@BYTES
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(op, dtype):
    shapes = [((4, 5, 6), (4, 5, 6)), ((4, 1, 6), (5, 1)), ((70,), ())]
    for (a, b), offset in itertools.product(shapes, [7, None]):
        left = [codes(dtype, a), *coding(dtype, 0.0213, offset)]
        right = [codes(dtype, b, 1), *coding(dtype, 0.0137, offset)]
        inputs = [*left, *right, *coding(dtype, 0.0391, offset)]
        # ONNX Runtime refuses to leave out a zero point here, though its schema allows that.
        stated = [dtype(0) if x is None else x for x in inputs]
        wanted = reference(*one_node(op, stated, fed=(0, 3)))
        assert_agrees(op, *inputs, wanted=wanted, fed=(0, 3))


@BYTES
@pytest.mark.parametrize(
    ("op", "scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearLeakyRelu", 0.0171, {}),
        ("QLinearLeakyRelu", 0.0171, {"alpha": 0.3}),
    ],
)
def test_activations_of_every_byte(op, scale, attributes, dtype):
    x = np.arange(256).astype(dtype)
    for offset in [-100, None]:
        ends = coding(dtype, 0.0313, offset and 9) + coding(dtype, scale, offset)
        assert_agrees(op, x, *ends, **attributes)


@BYTES
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_along_an_axis_or_all_from_it_on(dtype, opset):
    for axis in [None, 0, 1, -2]:
        ends = coding(dtype, 0.05, 3) + coding(dtype, 1 / 256, -128)
        assert_agrees("QLinearSoftmax", codes(dtype, (3, 4, 7)), *ends, opset=opset, axis=axis)


@BYTES
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    "how",
    [
        {"kernel_shape": [3]},
        {"kernel_shape": [3, 3], "pads": [1, 0, 1, 2]},
        {"kernel_shape": [3, 2], "pads": [1, 1, 1, 1], "count_include_pad": 1},
        {"kernel_shape": [3, 3], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2, 2, 2], "strides": [2, 1, 2]},
    ],
    ids=str,
)
def test_average_pool(dtype, channels_last, how):
    x = codes(dtype, (2, 6, 8, 7, 5)[: 2 + len(how["kernel_shape"])])
    ends = coding(dtype, 0.0213, 5) + coding(dtype, 0.0171, -9)
    assert_agrees("QLinearAveragePool", x, *ends, channels_last=channels_last, **how)


@BYTES
@pytest.mark.parametrize("channels_last", [0, 1])
def test_global_average_pool(dtype, channels_last):
    ends = coding(dtype, 0.0213, 5) + coding(dtype, 0.0071, -9)
    for shape in [(3, 9, 7, 8), (4, 9, 11)]:
        x = codes(dtype, shape)
        assert_agrees("QLinearGlobalAveragePool", x, *ends, channels_last=channels_last)


@BYTES
@pytest.mark.parametrize("keepdims", [0, 1])
def test_reduce_mean(dtype, keepdims):
    """ONNX Runtime has a schema for it and no kernel, so NumPy gives the answer."""
    x, ends = codes(dtype, (5, 9, 4)), coding(dtype, 0.0213, 5) + coding(dtype, 0.0171, -9)
    mean = ((x.astype(float) - ends[1]) * ends[0]).mean((0, -1), keepdims=bool(keepdims))
    wanted = {"y": (np.rint(mean / ends[2]) + ends[3]).astype(dtype)}
    assert_agrees("QLinearReduceMean", x, *ends, wanted=wanted, axes=[0, -1], keepdims=keepdims)


@BYTES
@pytest.mark.parametrize("axis", [0, -1])
def test_concat_and_where_recode_what_is_coded_otherwise(dtype, axis):
    own = coding(dtype, 0.0213, 5)
    same, other = [codes(dtype, (6, 7)), *own], [codes(dtype, (6, 7), 1), *coding(dtype, 0.03, -2)]
    assert_agrees("QLinearConcat", *own, *same, *other, *same, fed=(2, 5), axis=axis)
    mask = codes(np.int8, (7,) if axis else (6, 1)) > 0
    assert_agrees("QLinearWhere", mask, *other, *same, *own, fed=(0, 1, 4))


def gemm(a, b, c=(9,), per_column=False, quantizes=True, **attributes):
    # Without VNNI, ONNX Runtime's sums of pairs saturate unless the weights have 7 bits.
    left, right = codes(a, (5, 40)), codes(b, (40, 9), 1) // 2
    left, right = (
        x.T.copy() if attributes.get(flag) else x
        for x, flag in [(left, "transA"), (right, "transB")]
    )
    own = coding(b, 0.0037, -64 if b == np.uint8 else 0)
    if per_column:
        own = [np.linspace(0.002, 0.004, 9, dtype=np.float32), np.full(9, own[1])]
        own[1] += np.arange(9, dtype=b) * (b == np.uint8)
    addend = None if c is None else np.random.default_rng(0).integers(-9999, 9999, c, np.int32)
    result = coding(a, 0.0371, 3) if quantizes else []
    return [left, *coding(a, 0.0213, 5), right, *own, addend, *result]


@pytest.mark.parametrize(
    ("a", "b"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
)
def test_gemm(a, b):
    for c, per_column, quantizes in itertools.product([None, (9,)], [False, True], [False, True]):
        assert_agrees("QGemm", *gemm(a, b, c, per_column, quantizes))
    flags = [{"transA": 1}, {"transB": 1}, {"alpha": 0.7}, {"alpha": 1.5, "transA": 1, "transB": 1}]
    for c, attributes in zip([(5, 9), (5, 1), None, ()], flags, strict=True):
        assert_agrees("QGemm", *gemm(a, b, c, **attributes), **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_its_own_quantize_and_dequantize(dtype):
    x = np.random.default_rng(0).normal(size=(3, 3, 4)).astype(np.float32)
    lists = [np.float32([0.01, 0.002, 0.03]), np.array([1, 50, 100], dtype)]
    for own, axis in [([each[1] for each in lists], None), (lists, 0), (lists, None)]:
        assert_agrees("QuantizeLinear", x, *own, axis=axis, steps=0)
        assert_agrees("DequantizeLinear", codes(np.uint8, x.shape).astype(dtype), *own, axis=axis)


def test_its_own_dequantize_takes_four_bits():
    operands = [codes(INT4, (3, 5)), np.float32([0.1, 0.2, 0.3]), codes(INT4, [3], 1)]
    assert_agrees("DequantizeLinear", *operands, fed=(1,), axis=0)


@BYTES
def test_convolution_with_channels_last(dtype):
    x, w = codes(dtype, (2, 6, 7, 6)), codes(np.int8, (4, 3, 3, 3), 1) // 2
    rest = [*coding(dtype, 0.02, 5), w, *coding(np.int8, 0.003), *coding(dtype, 0.0371, -3)]
    how = {"group": 2, "pads": [1, 0, 1, 1], "strides": [1, 2], "dilations": [2, 1]}
    for last in [0, 1]:
        assert_agrees("QLinearConv", x, *rest, np.int32([9, -900, 0, 4]), channels_last=last, **how)


@BYTES
@pytest.mark.parametrize("is_whole", [False, True])
def test_embedding(dtype, is_whole):
    ids = np.int32([[1, 9, 4], [0, 2, 2]])
    shapes = [(10, 8), (5, 8), (2, 8), (8,), (8,)]
    tables = [
        [codes(dtype, it, at), *coding(dtype, 0.01 + at / 99, at)] for at, it in enumerate(shapes)
    ]
    segments, mask = np.int32([[0, 0, 1], [0, 1, 1]]), np.int32([[1, 1, 1], [1, 1, 0]])
    if not is_whole:
        segments, mask, tables[2] = None, None, [None] * 3
    values, scales, zeros = zip(*tables, strict=True)
    inputs = [ids, segments, *values, mask, *scales, *zeros]
    assert_agrees("QEmbedLayerNormalization", *inputs, outputs="y lengths", epsilon=1e-3, steps=0)


def test_a_chain_runs_on_every_device(agrees_everywhere):
    """Its scales are powers of two, so every device rounds alike."""
    steps = [node("QLinearAdd", "x s z x t z t z", "a", domain="com.microsoft")]
    steps += [node("QGemm", "a t z w s z c", "y", domain="com.microsoft", transB=1)]
    weights = {"s": np.float32(1 / 64), "t": np.float32(1 / 16), "z": np.uint8(128)}
    weights |= {"w": codes(np.uint8, (3, 8)), "c": np.int32([5, -700, 0])}
    inputs = {"x": codes(np.uint8, (2, 8), 1) // 4 * 4}
    agrees_everywhere(model(steps, inputs, ["y"], weights), inputs)


X, CODING = codes(np.uint8, (2, 3, 4)), coding(np.uint8, 0.1)
GEMM = gemm(np.uint8, np.int8)


def but(inputs, at, value):
    return [*inputs[:at], value, *inputs[at + 1 :]]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        (
            "QLinearSigmoid",
            [X, np.ones(3, np.float32), None, *CODING],
            {},
            "X_scale must be a single",
        ),
        ("QLinearSigmoid", [X, *CODING, CODING[0], np.int8(0)], {}, "Y_zero_point must be uint8"),
        ("QLinearSigmoid", [X.astype(np.int32), CODING[0], None, CODING[0]], {}, "uint8 or int8"),
        ("QLinearSigmoid", [X, *CODING], {}, "(Y_scale) is missing"),
        ("QLinearSigmoid", [X, *CODING * 2], {"alpha": 1.0}, '"alpha" is not supported'),
        ("QLinearAdd", [X, *CODING, X.view(np.int8), *CODING * 2], {}, "B must be uint8"),
        ("QLinearSoftmax", [X, *CODING * 2], {}, "opset is required"),
        ("QLinearSoftmax", [X, *CODING * 2], {"opset": 11, "axis": 3}, "axis 3 is out of range"),
        ("QLinearGlobalAveragePool", [X[0], *CODING * 2], {"channels_last": 1}, "batch, channels"),
        ("QLinearConcat", [*CODING, X, CODING[0]], {"axis": 0}, "followed by its scale"),
        ("QGemm", but(GEMM, 0, X), {}, "A must be a matrix"),
        ("QGemm", but(GEMM, 4, np.ones(4, np.float32)), {}, "B_scale must have one value"),
        ("QGemm", but(GEMM, 6, np.ones((2, 5, 9), np.int32)), {}, "does not broadcast to [5, 9]"),
        ("QGemm", GEMM[:8], {}, "must be given together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_node_is_refused_by_name(plugbay, op, inputs, attributes, words):
    graph, _ = one_node(op, inputs, fed=(), **attributes)
    message = plugbay.fails("run", save(graph, plugbay.folder / "model.onnx"))
    assert op in message and words in message
