"""Convolutions and pools give ONNX Runtime's answer over their attributes, on every route."""

import numpy as np
import pytest

from onnx_models import model, node, reference, save

F32 = np.float32
CASES_IN_A_MODEL = 25


def geometry(random, rank, is_pool):
    """The sizes of an input and of a window that fits in it, and the attributes that place it."""
    window = random.integers(1, [8, 5, 3][rank - 1] + 1, rank)
    strides, dilations = (random.choice([1, 1, 1, 2, 2, 3], rank) for _ in range(2))
    padding = str(random.choice(["NOTSET"] * 5 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    attributes = {"auto_pad": padding}
    if padding == "NOTSET":
        # ONNX Runtime wants a pool's pads to be smaller than its window.
        attributes["pads"] = random.integers(0, np.tile(window, 2) + 2 * (not is_pool)).tolist()
    elif padding != "VALID":
        # It does not dilate with these, and crops where the specification pads by nothing.
        strides, dilations = np.minimum(strides, window), np.ones(rank, int)
    if is_pool and padding == "NOTSET":
        attributes["ceil_mode"] = int(random.integers(2))
    sizes = (window - 1) * dilations + random.integers(1, [70, 24, 7][rank - 1], rank)
    attributes |= {"strides": strides.tolist(), "dilations": dilations.tolist()}
    return sizes.tolist(), window.tolist(), attributes


def convolution(random, name):
    sizes, window, attributes = geometry(random, int(random.choice([1, 2, 2, 2, 3])), False)
    group, channels, filters = random.choice([1, 1, 2, 5]), *random.integers(1, 20, 2)
    match random.integers(6):
        case 0:
            group, channels, filters = random.integers(1, 20), 1, random.integers(1, 3)
        case 1:
            window, attributes = [1] * len(sizes), {}
        case 2:
            group, (channels, filters) = 1, random.integers(16, 70, 2)
            sizes, window = random.integers(3, 30, 2).tolist(), [3, 3]
            attributes = {"pads": random.integers(0, 3, 4).tolist()}
    arrays = {
        f"x{name}": random.standard_normal([random.integers(1, 3), group * channels, *sizes]),
        f"w{name}": random.standard_normal([group * filters, channels, *window])
        / np.sqrt(channels * np.prod(window)),
    }
    if random.integers(2):
        arrays[f"b{name}"] = random.standard_normal(group * filters)
    return node("Conv", " ".join(arrays), name, group=int(group), **attributes), arrays


def pool(random, name):
    sizes, window, attributes = geometry(random, int(random.integers(1, 4)), True)
    op = str(random.choice(["MaxPool", "AveragePool"]))
    if op == "AveragePool":
        attributes["count_include_pad"] = int(random.integers(2))
        if attributes["count_include_pad"] and attributes.get("ceil_mode"):
            del attributes["dilations"]
    x = random.standard_normal([*random.integers(1, 4, 2), *sizes]) - 1
    return node(op, f"x{name}", name, kernel_shape=window, **attributes), {f"x{name}": x}


@pytest.fixture(params=["cpu", "portable", "primitives"])
def device(request, c_device):
    return {
        "cpu": (),
        "portable": ("--option", "cpu.simd=portable"),
        "primitives": ("--plugin", c_device, "--device", "toy:0"),
    }[request.param]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make", [convolution, pool])
def test_random_attributes_give_onnx_runtimes_answer(plugbay, device, make, seed):
    """Seeds take turns at known sizes, unknown ones, and filters of unknown size."""
    random = np.random.default_rng(seed)
    cases = {f"y{index}": make(random, f"y{index}") for index in range(CASES_IN_A_MODEL)}
    arrays = {name: x.astype(F32) for _, own in cases.values() for name, x in own.items()}
    inputs = {name: x for name, x in arrays.items() if name[0] == "x" or seed % 3 == 2}
    declared = {name: (F32, [None] * x.ndim) if seed % 3 else x for name, x in inputs.items()}
    weights = {name: x for name, x in arrays.items() if name not in inputs}
    graph = model([step for step, _ in cases.values()], declared, list(cases), weights, opset=19)
    path = save(graph, plugbay.folder / "model.onnx")
    outputs = plugbay.run(path, inputs, "--strict", *device).outputs
    for name, want in reference(graph, inputs).items():
        case = str(cases[name][0])
        np.testing.assert_allclose(outputs[name], want, 1e-5, 5e-5, err_msg=case, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 2e-3)])
def test_the_other_float_types_keep_their_precision(plugbay, dtype, tolerance):
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(dtype) for shape in [(2, 3, 9), (4, 3, 3)])
    nodes = [node("Conv", "x w", "y"), node("AveragePool", "x", "z", kernel_shape=[3])]
    path = save(model(nodes, {"x": x}, ["y", "z"], {"w": w}), plugbay.folder / "model.onnx")
    outputs = plugbay.run(path, {"x": x}).outputs
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), 3, axis=2)
    for name, want in {"y": np.einsum("ncok,mck->nmo", windows, w), "z": windows.mean(-1)}.items():
        assert outputs[name].dtype == dtype
        np.testing.assert_allclose(outputs[name], want, tolerance, tolerance)


@pytest.mark.parametrize(
    ("x", "w", "attributes", "cause"),
    [
        ((1, 4, 5), (2, 3, 3), {}, "[M, C/group, kernel..]"),
        ((1, 4, 5), (3, 2, 3), {"group": 2}, "multiple of group"),
        ((1, 4, 5), (2, 4, 3), {"group": 0}, "group = 0"),
        ((1, 4, 5), (2, 4, 3), {"kernel_shape": [2]}, "kernel of [2]"),
        ((1, 4, 5), (2, 4, 3, 3), {}, "rank 4"),
        ((1, 4, 5), (2, 4, 3), {"dilations": [3]}, "does not fit"),
        ((1, 4, 5), (2, 4, 3), {"strides": [0]}, "strides must"),
        ((1, 4, 5), (2, 4, 0), {}, "sizes are from 1"),
        ((4, 5), (2, 4), {}, "[N, C, spatial..]"),
    ],
)
def test_a_wrong_convolution_is_refused_with_its_cause(plugbay, x, w, attributes, cause):
    graph = model([node("Conv", "x w", "y", **attributes)], {"x": (F32, x), "w": (F32, w)}, ["y"])
    path = save(graph, plugbay.folder / "model.onnx")
    assert cause in plugbay.fails("run", path, "--random-inputs")
