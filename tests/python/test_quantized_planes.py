"""QLinearConv is exact where it reads planes as they lie, wherever they end in a vector."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from onnx_models import model, node, reference, save

F32, U8, I8 = np.float32, np.uint8, np.int8
LEVELS = [[], ["--option", "cpu.simd=portable"]]
if "avx512vl" in Path("/proc/cpuinfo").read_text():
    LEVELS.append(["--option", "cpu.simd=avx2"])


def pointwise(random):
    channels, filters = random.choice([1, 3, 16, 37, 300]), random.choice([1, 9, 32, 70])
    plane = [(5, 3), (16,), (7, 7), (14, 14), (3, 5, 6), (33, 41)][random.integers(6)]
    return (channels, *plane), (filters, channels, *[1] * len(plane)), {}


def windows(random, strides):
    """A plane, the taps and the attributes."""
    axes = random.choice([1, 2, 2, 2])
    taps, dilations = random.choice([1, 2, 3, 3, 3, 5, 9], axes), random.choice([1, 1, 2, 5], axes)
    pads, strides = random.integers(0, 4, (2, axes)), random.choice(strides, axes)
    least = np.maximum((taps - 1) * dilations + 1 - pads.sum(0), 1)
    plane = least + random.choice([0, 4, 11, 25, 62, 130], axes)
    how = {"pads": pads.flatten(), "strides": strides, "dilations": dilations}
    return plane, taps, {name: values.tolist() for name, values in how.items()}


def few_channels(random):
    channels, (plane, taps, how) = random.integers(1, 5), windows(random, [1, 2, 2, 3])
    return (channels, *plane), (random.choice([9, 16, 70]), channels, *taps), how


def depthwise(random):
    channels, (plane, taps, how) = int(random.choice([1, 5, 40])), windows(random, [1, 1, 2])
    return (channels, *plane), (channels, 1, *taps), how | {"group": channels}


def case(random, shapes):
    """The inputs of a QLinearConv whose filters are symmetric, its attributes and its result."""
    x_shape, w_shape, how = shapes(random)
    x_dtype, w_dtype = ([U8, I8][index] for index in random.integers(0, 2, 2))
    filters, least = w_shape[0], np.iinfo(x_dtype).min
    x = random.integers(0, 256, (random.integers(1, 3), *x_shape))
    w, zeros = random.integers(-128, 128, w_shape), random.integers(0, 256, 2)
    # How often a few weights add up to over 128 decides how they are multiplied.
    w //= np.where(random.random(w_shape) < random.choice([1, 0.2, 0.01]), 1, 5)
    bias = random.integers(-9000, 9000, filters)
    scales = random.uniform(0.004, 0.02, filters).astype(F32) / F32(np.sqrt(w[0].size))
    scales[0] *= random.choice([1, 1, 1, 40, 1e9])
    centred = {"x": (x - zeros[0]).astype(F32), "w": w.astype(F32)}
    # Sums of these integers are exact in float32.
    sums = reference(model([node("Conv", "x w", "y", **how)], centred, ["y"]), centred)["y"]
    column = (-1, *[1] * (x.ndim - 2))
    steps = np.rint((sums + bias.reshape(column)).astype(F32) * scales.reshape(column))
    y = (np.clip(steps + zeros[1], 0, 255) + least).astype(x_dtype)
    middle, (x_zero, y_zero) = 128 + np.iinfo(w_dtype).min, (zeros + least).astype(x_dtype)
    inputs = [(x + least).astype(x_dtype), F32(1), x_zero, (w + middle).astype(w_dtype), scales]
    inputs += [w_dtype(middle), F32(1), y_zero, bias.astype(np.int32)]
    return [np.asarray(it) for it in inputs], how, y


@pytest.mark.parametrize("shapes", [pointwise, few_channels, depthwise])
def test_every_output_is_the_rounded_exact_sum(plugbay, shapes):
    random, nodes, inputs, weights, wanted = np.random.default_rng(0), [], {}, {}, {}
    for index in range(120):
        arrays, how, wanted[f"y{index}"] = case(random, shapes)
        names = [f"input{index}_{at}" for at in range(len(arrays))]
        nodes.append(node("QLinearConv", " ".join(names), f"y{index}", **how))
        inputs[names[0]] = arrays[0]
        weights |= dict(zip(names[1:], arrays[1:], strict=True))
    path = save(model(nodes, inputs, list(wanted), weights, opset=21), plugbay.folder / "m.onnx")
    for level, threads in itertools.product(LEVELS, [1, 7]):
        options = ["--threads", threads, *level]
        outputs = plugbay.run(path, inputs, *options).outputs
        for name, y in wanted.items():
            np.testing.assert_array_equal(outputs[name], y, f"{name} {options}", strict=True)
