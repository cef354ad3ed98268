"""Quantise chains run on the bytes themselves, and give what their float nodes would."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save

F32, U8, I8 = np.float32, np.uint8, np.int8
# Steps that are powers of two make the float nodes exact, so even their ties must agree.
STEP = 2.0**-5


class Chains:
    """A model of independent chains, whose sizes are unknown along their first axes."""

    def __init__(self, dtype=U8):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.nodes, self.inputs, self.weights, self.outputs = [], {}, {}, []

    def constant(self, value):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(value)
        return name

    def __call__(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(op, " ".join(names), y := f"v{len(self.nodes)}", **attributes))
        return y

    def bytes(self, dtype, *shape):
        return self.random.integers(0, 256, shape).astype(U8).view(dtype)

    def zero(self, offset):
        return self.dtype(offset + (128 if self.dtype == U8 else 0))

    def given(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = array
        return name

    def input(self, *shape, scale=STEP, zero=-9):
        x = self.given(self.bytes(self.dtype, *shape))
        return self("DequantizeLinear", x, F32(scale), self.zero(zero))

    def weight(self, *shape, axis=None, dtype=I8):
        """It also gives the scales."""
        count = () if axis is None else shape[axis]
        scales = np.asarray(2.0 ** self.random.integers(-9, -7, count), F32)
        zeros = np.asarray(self.random.integers(120, 136, count) * (dtype == U8), dtype)
        codes = self.bytes(dtype, *shape)
        return self("DequantizeLinear", codes, scales, zeros, axis=axis or 0), scales

    def bias(self, scales, count):
        codes = self.random.integers(-9000, 9000, count).astype(np.int32)
        return self("DequantizeLinear", codes, scales * F32(STEP), axis=0)

    def quantized(self, y, scale=STEP, zero=-9):
        self.outputs.append(self("QuantizeLinear", y, F32(scale), self.zero(zero)))

    def model(self):
        declared = {name: (x.dtype, [None, *x.shape[1:]]) for name, x in self.inputs.items()}
        return model(self.nodes, declared, self.outputs, self.weights, opset=21)

    def check(self, plugbay, tolerance=0, distinct=4):
        """Holds it to ONNX Runtime's float nodes, and gives the ops that have a kernel run."""
        path = save(self.model(), plugbay.folder / "model.onnx")
        done = plugbay.run(path, self.inputs, "--explain", "--strict")
        for name, want in reference(path, self.inputs).items():
            assert want.dtype == done.outputs[name].dtype and len(np.unique(want)) >= distinct
            np.testing.assert_allclose(done.outputs[name], want, tolerance, tolerance, err_msg=name)
        kernels = [kernel for each in done.report["nodes"] for kernel in each["kernels"]]
        return {kernel.split()[0].removeprefix("plugbay.") for kernel in kernels} - {"Copy"}


CONVOLUTIONS = [
    ((2, 5, 19, 20), (37, 5, 3, 3), {"pads": [1] * 4}),
    ((1, 40, 9, 7), (140, 40, 1, 1), {"strides": [2, 1]}),
    ((2, 20, 9, 11), (20, 1, 3, 3), {"group": 20, "pads": [1] * 4, "strides": [2, 2]}),
    ((1, 3, 30, 21), (6, 1, 5, 5), {"group": 3, "dilations": [1, 2]}),
    ((1, 70, 7, 37), (70, 1, 3, 3), {"group": 70, "pads": [1, 2, 0, 1]}),
    ((2, 2, 75), (2, 1, 4), {"group": 2, "strides": [2], "pads": [3, 2]}),
    ((1, 2, 9, 20), (2, 1, 2, 3), {"group": 2, "strides": [1, 3]}),
    ((2, 42, 15, 11), (24, 21, 1, 1), {"group": 2}),
    ((3, 6, 17), (10, 3, 4), {"group": 2, "auto_pad": "SAME_UPPER"}),
]


@pytest.mark.parametrize(("dtype", "axis", "weights"), [(U8, None, I8), (I8, 0, I8), (U8, 0, U8)])
def test_a_convolution_between_conversions_runs_on_bytes(plugbay, dtype, axis, weights):
    c = Chains(dtype)
    for turn, (x, w, how) in enumerate(CONVOLUTIONS):
        filters, scales = c.weight(*w, axis=axis, dtype=weights)
        bias = [c.bias(scales, w[0])] * (turn != 1)
        c.quantized(c("Conv", c.input(*x), filters, *bias, **how), 2 * STEP)
    assert c.check(plugbay) == {"QLinearConv"}


@pytest.mark.parametrize("dtype", [U8, I8])
def test_a_product_between_conversions_runs_on_bytes(plugbay, dtype):
    c = Chains(dtype)
    c.quantized(c("MatMul", c.input(2, 9, 41), c.weight(41, 150, axis=1)[0]))
    c.quantized(c("MatMul", c.input(3, 5, 8), c.input(3, 8, 19, zero=4)), 0.25)
    c.quantized(c("Gemm", c.input(9, 33), c.weight(20, 33, axis=0, dtype=U8)[0], transB=1))
    assert c.check(plugbay) == {"QLinearMatMul"}


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(("zero", "more"), [(-128, set()), (-30, {"Max", "Min"})])
def test_a_clamp_is_left_to_saturation_or_applied_to_the_bytes(plugbay, dtype, zero, more):
    c = Chains(dtype)
    for op, *bounds in [("Relu",), ("Clip", F32(0), F32(8 if zero == -128 else 1.01))]:
        y = c("Conv", c.input(1, 4, 9, 9), c.weight(8, 4, 3, 3)[0])
        c.quantized(c(op, y, *bounds), zero=zero)
    assert c.check(plugbay) == {"QLinearConv"} | more


def test_a_product_that_ends_in_floats_is_scaled_once(plugbay):
    c = Chains()
    w, scales = c.weight(20, 33, axis=0)
    c.outputs.append(c("Relu", c("Gemm", c.input(9, 33), w, c.bias(scales, 20), transB=1)))
    assert c.check(plugbay) == {"ScaledMatMul"}


@pytest.mark.parametrize(
    ("bias", "scale"),
    [(np.linspace(-1, 1.3, 8), STEP), ([2.0**18 - 1] * 8, 1030)],
    ids=["part", "huge"],
)
def test_a_bias_that_is_not_whole_or_could_wrap_is_added_as_a_float(plugbay, bias, scale):
    c = Chains()
    codes = c.bytes(I8, 8, 4, 3, 3)
    w = c("DequantizeLinear", codes, F32(2**-8))
    y = c("Conv", c.input(1, 4, 6, 6), w, np.asarray(bias, F32))
    c.quantized(y, scale, -128)
    assert "ConvInteger" in c.check(plugbay, distinct=1)


def test_a_dead_filter_with_a_huge_bias_stays_on_bytes(plugbay):
    c = Chains()
    codes, scales = c.bytes(I8, 4, 40, 3, 3), F32([2**-9, 2**-24, 2**-9, 2**-9])
    codes[1], bias = 0, np.int32([5, 2**31 - 1024, -70, 0])
    w = c("DequantizeLinear", codes, scales, axis=0)
    bias = c("DequantizeLinear", bias, scales * F32(STEP), axis=0)
    c.quantized(c("Conv", c.input(1, 40, 6, 6), w, bias), 0.125)
    assert c.check(plugbay) == {"QLinearConv"}


def test_what_integers_cannot_sum_stays_in_floats(plugbay):
    c = Chains()
    # The scale varies along the sum; the sum could pass 32 bits; a greater byte is a lesser number.
    c.quantized(c("MatMul", c.input(5, 16), c.weight(16, 16, axis=0)[0]))
    x = c("DequantizeLinear", c.given(np.full((2, 40_000), 255, U8)), F32(2**-12))
    w = c("DequantizeLinear", np.tile(U8([255, 250, 245, 240]), (40_000, 1)), F32(2**-12))
    c.quantized(c("MatMul", x, w), 1, -128)
    c.quantized(c("MaxPool", c.input(1, 2, 8, 8, scale=-STEP), kernel_shape=[2, 2]), -STEP)
    assert c.check(plugbay) == {"DequantizeLinear", "MatMul", "MaxPool", "QuantizeLinear"}


@pytest.mark.parametrize("dtype", [U8, I8])
def test_arithmetic_between_conversions_is_one_pass(plugbay, dtype):
    c = Chains(dtype)
    for op in ["Add", "Sub", "Mul"]:
        for other in [(3, 7, 33), (33,), (3, 7, 1)]:
            y = c(op, c.input(3, 7, 33, scale=0.021), c.input(*other, scale=0.037, zero=20))
            c.quantized(y, 0.043)
    c.quantized(c("Add", c.weight(5, dtype=U8)[0], c.input(2, 5)))
    assert c.check(plugbay) == {"QLinearBinary"}


@pytest.mark.parametrize("dtype", [U8, I8])
def test_bytes_are_moved_as_they_are(plugbay, dtype):
    c = Chains(dtype)
    given = {"scale": 0.0173}
    x = c.input(2, 18, 9, 20, **given)
    c.quantized(c("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), **given)
    c.quantized(c("Flatten", c("Transpose", x, perm=[0, 2, 3, 1])), **given)
    c.quantized(c("Reshape", c.input(2, 3240, **given), c("Shape", x)), **given)
    table = c("DequantizeLinear", c.bytes(dtype, 50, 8), F32(0.0173), c.zero(-9))
    c.quantized(c("Gather", table, c.given(np.int64([3, -1, 20]))), **given)
    assert c.check(plugbay) == {"MaxPool", "Gather"}


def test_bytes_whose_meaning_changes_are_converted(plugbay):
    c = Chains()
    c.quantized(c("Transpose", c.input(5, 7)), zero=-8)
    c.quantized(c("Transpose", c.input(5, 7)), scale=STEP * 1.1)
    assert c.check(plugbay) == {"DequantizeLinear", "QuantizeLinear"}


def dynamic_layer(c, x, w, scales, zeros):
    """As ONNX Runtime's quantiser writes it."""
    c.nodes.append(node("DynamicQuantizeLinear", x, f"{x}q {x}s {x}z"))
    sums = c("Cast", c("MatMulInteger", f"{x}q", w, f"{x}z", zeros), to=1)
    return c("Add", c("Mul", sums, c("Mul", f"{x}s", scales)), c.random.random(w.shape[1], F32))


def feed_forward():
    """Its weights are unsigned, since ONNX Runtime's sums saturate with signed ones."""
    c = Chains()
    x = c.given(c.random.normal(size=(2, 9, 24)).astype(F32))
    scales = c.random.uniform(1e-3, 2e-3, 140).astype(F32)
    c.outputs.append(c("Gelu", dynamic_layer(c, x, c.bytes(U8, 24, 140), scales, c.bytes(U8, 140))))
    wide = c.given(c.random.normal(size=(2, 9, 140)).astype(F32))
    c.outputs.append(c("Add", dynamic_layer(c, wide, c.bytes(U8, 140, 24), F32(1e-3), U8(120)), x))
    return c


def test_a_dynamically_quantised_layer_takes_in_its_bias_residual_and_activation(plugbay):
    kernels = feed_forward().check(plugbay, 1e-6)
    assert "ScaledMatMul" in kernels and not kernels & {"MatMulInteger", "Cast", "Add", "Gelu"}


def test_chains_give_the_same_on_every_device(agrees_everywhere):
    c = feed_forward()
    w, scales = c.weight(6, 4, 3, 3, axis=0)
    c.quantized(c("Relu", c("Conv", c.input(1, 4, 6, 6), w, c.bias(scales, 6))))
    c.quantized(c("Mul", c.input(4, 9), c.input(9)))
    c.quantized(c("Transpose", c.input(4, 9)))
    agrees_everywhere(c.model(), c.inputs)


def test_a_device_gets_the_fused_forms_whole_or_in_parts(takes_whole):
    c = Chains()
    a, b = c.bytes(U8, 2, 5, 33), c.bytes(I8, 33, 7)
    scales, bias, residual = (c.random.random(shape, F32) for shape in [7, 7, (5, 7)])
    inputs = c.given(a), b, bias, residual, scales / 1000, U8(100), I8([-3])
    c.outputs.append(c("ScaledMatMul", *inputs, activation="relu", domain="plugbay"))
    sums = (a.astype(np.int64) - 100) @ (b.astype(np.int64) + 3)
    wanted = {c.outputs[0]: np.maximum(sums * (scales / 1000) + bias + residual, 0).astype(F32)}
    takes_whole("ScaledMatMul", c.model(), c.inputs, wanted, beside="Copy")

    c = Chains()
    inputs = c.given(a), F32(0.5), U8(100), b[:, 0], F32(0.25), I8(5), F32(2), I8(-7)
    c.outputs.append(c("QLinearBinary", *inputs, operation="Sub", domain="plugbay"))
    steps = np.round(((a - 100.0) * 0.5 - (b[:, 0] - 5.0) * 0.25) / 2) - 7
    wanted = {c.outputs[0]: steps.astype(I8)}
    takes_whole("QLinearBinary", c.model(), c.inputs, wanted, tolerance=0)


@pytest.mark.parametrize("simd", [[], ["--option", "cpu.simd=portable"]], ids=["best", "portable"])
def test_no_sum_saturates_however_many_weights_are_at_the_ends(plugbay, simd):
    """How many there are decides how they are packed."""
    c, wanted = Chains(), []
    for share in [0.003, 0.1, 1]:
        for ends in [[-128], [127], [-128, 127]]:
            shape = (300, 40)
            w = c.random.integers(-25, 26, shape) * (2 if share == 0.1 else 1)
            w = np.where(c.random.random(shape) < share**2, c.random.choice(ends, shape), w)
            w[8:16, 3] = ends[0]
            x = np.full((17, 300), 255, U8)
            x[9:] = c.bytes(U8, 8, 300)
            c.outputs.append(c("MatMulInteger", c.given(x), w.astype(I8)))
            image, filters = x.T.reshape(1, 300, 17), w.T.reshape(40, 300, 1).astype(I8)
            c.outputs.append(c("ConvInteger", c.given(image), filters))
            wanted += [x.astype(np.int64) @ w, (x.astype(np.int64) @ w).T[None]]
    outputs = plugbay.run(save(c.model(), plugbay.folder / "model.onnx"), c.inputs, *simd).outputs
    for name, want in zip(c.outputs, wanted, strict=True):
        np.testing.assert_array_equal(outputs[name], want)
