"""Planning changes no result: fusion, folding, buffer reuse, decomposition and fallback."""

import resource

import numpy as np
import pytest

from command import built
from onnx_models import model, node, reference, save

F32 = np.float32
PRIMITIVES = "Copy,Add,Sub,Div,Exp,Max,ReduceMax,ReduceSum,MatMul,Gather,MaxPool"


def queue(kernels=""):
    options = ["--option", f"queue.kernels={kernels}"] if kernels else []
    return ["--plugin", built("libplugbay_fixture_queue.so"), "--device", "queue", *options]


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def ints(*values):
    return np.array(values, np.int64)


def agrees(plugbay, graph, inputs, *args):
    """Checks a model against ONNX Runtime, and gives the route of each node."""
    path = save(graph, plugbay.folder / "model.onnx")
    outcome = plugbay.run(path, inputs, "--explain", *args)
    for name, want in reference(graph, inputs).items():
        np.testing.assert_allclose(outcome.outputs[name], want, rtol=1e-4, atol=1e-5, strict=True)
    return [entry["route"] for entry in outcome.report["nodes"]]


def layer_norm(axis=-1, outputs=("y",), exponent=2, width=8):
    nodes = [
        node("ReduceMean", "x", "mean", axes=[axis]),
        node("Sub", "x mean", "d"),
        node("Pow", "d exponent", "square"),
        node("ReduceMean", "square", "variance", axes=[axis]),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "d deviation", "unit"),
        node("Mul", "scale unit", "scaled"),
        node("Add", "scaled bias", "y"),
    ]
    weights = {"scale": floats(1, 8), "bias": floats(2, 8)}
    weights |= {"exponent": np.array(exponent, F32), "epsilon": np.array(0.25, F32)}
    return model(nodes, {"x": (F32, ["n", 8, width])}, outputs, weights, opset=13)


def test_a_spelled_out_layer_norm_is_one_kernel(plugbay):
    assert set(agrees(plugbay, layer_norm(), {"x": floats(0, 2, 8, 8)})) == {"fused"}


@pytest.mark.parametrize(
    "change", [{"axis": 1}, {"outputs": ("y", "d")}, {"exponent": 4}, {"width": 1}], ids=str
)
def test_what_only_resembles_a_layer_norm_is_left_alone(plugbay, change):
    x = floats(0, 2, 8, change.get("width", 8))
    assert "fused" not in agrees(plugbay, layer_norm(**change), {"x": x})


@pytest.mark.parametrize("order", ["x gate half", "x half gate", "half gate x"])
@pytest.mark.parametrize(("divisor", "route"), [(np.sqrt(2), "fused"), (1.41, "kernel")])
def test_a_spelled_out_gelu_is_fused_only_with_its_own_constants(plugbay, order, divisor, route):
    first, second, third = order.split()
    nodes = [
        node("Div", "x divisor", "scaled"),
        node("Erf", "scaled", "curve"),
        node("Add", "one curve", "gate"),
        node("Mul", f"{first} {second}", "product"),
        node("Mul", f"{third} product", "y"),
    ]
    weights = {"divisor": divisor, "one": 1, "half": 0.5}
    weights = {name: np.array(value, F32) for name, value in weights.items()}
    graph = model(nodes, {"x": (F32, ["n"])}, ["y"], weights)
    assert set(agrees(plugbay, graph, {"x": floats(0, 100)})) == {route}


@pytest.mark.parametrize("cube", [["Pow x three"], ["Mul x x", "Mul x c0"]], ids=str)
@pytest.mark.parametrize(("factor", "route"), [(0.044715, "fused"), (0.045, "kernel")])
def test_a_spelled_out_tanh_gelu_is_fused_only_with_its_own_constants(plugbay, cube, factor, route):
    nodes = [node(*step.split(" ", 1), f"c{index}") for index, step in enumerate(cube)]
    nodes += [
        node("Mul", f"c{len(cube) - 1} factor", "cubic"),
        node("Add", "x cubic", "sum"),
        node("Mul", "scale sum", "scaled"),
        node("Tanh", "scaled", "curve"),
        node("Add", "curve one", "gate"),
        node("Mul", "x half", "product"),
        node("Mul", "product gate", "y"),
    ]
    weights = {"three": 3, "factor": factor, "scale": np.sqrt(2 / np.pi), "one": 1, "half": 0.5}
    weights = {name: np.array(value, F32) for name, value in weights.items()}
    graph = model(nodes, {"x": (F32, ["n"])}, ["y"], weights)
    assert set(agrees(plugbay, graph, {"x": floats(0, 100)})) == {route}


@pytest.mark.parametrize(
    ("a", "r"), [((2, 3), (2, 3, 5)), ((2, 3), (1, 3, 1)), ((1, 1), (4, 3, 5)), ((2, 0), (2, 1, 5))]
)
def test_a_fused_residual_broadcasts_either_way(plugbay, a, r):
    nodes = [
        node("MatMul", "a w", "product"),
        node("Add", "bias product", "biased"),
        node("Add", "biased r", "sum"),
        node("Relu", "sum", "y"),
    ]
    declared = {"a": (F32, [None, None, 4]), "r": (F32, [None] * 3)}
    weights = {"w": floats(1, 4, 5), "bias": floats(2, 5)}
    inputs = {"a": floats(3, *a, 4), "r": floats(4, *r)}
    assert set(agrees(plugbay, model(nodes, declared, ["y"], weights), inputs)) == {"fused"}


def test_a_bias_is_not_moved_before_a_residual_that_cancels_the_product(plugbay):
    nodes = [node("MatMul", "a w", "p"), node("Add", "p r", "sum"), node("Add", "sum bias", "y")]
    inputs = {"a": np.full((3, 2), 1e9, F32), "r": np.full((3, 2), -1e9, F32)}
    weights = {"w": np.eye(2, dtype=F32), "bias": floats(0, 2)}
    agrees(plugbay, model(nodes, inputs, ["y"], weights), inputs)


def test_a_weight_that_one_kernel_packs_is_still_whole_for_another(plugbay):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product w", "y")]
    graph = model(nodes, {"x": (F32, [6, 6])}, ["y", "product", "w"], {"w": floats(1, 6, 6)})
    agrees(plugbay, graph, {"x": floats(0, 6, 6)})


def test_shapes_that_depend_on_data_or_have_no_declared_rank_are_worked_out_in_the_run(plugbay):
    nodes = [
        node("Squeeze", "x", "squeezed"),
        node("Relu", "squeezed", "positive"),
        node("NonZero", "positive", "where"),
        node("Shape", "where", "sizes"),
        node("ConstantOfShape", "sizes", "y"),
    ]
    graph = model(nodes, {"x": (F32, ["a", "b", "c"])}, ["where", "y"])
    for args in ([], queue()):
        routes = agrees(plugbay, graph, {"x": floats(0, 4, 1, 5)}, *args)
        assert routes[1] == ("fallback" if args else "deferred")
    assert "Relu" in plugbay.fails("run", "model.onnx", "--random-inputs", "--strict", *queue())


def test_a_device_with_primitives_runs_softmax_as_other_ops(plugbay):
    graph = model([node("Softmax", "x", "y", axis=1)], {"x": (F32, ["n", 3, 4])}, ["y"])
    inputs = {"x": floats(0, 2, 3, 4) * 50}
    assert agrees(plugbay, graph, inputs, "--strict", *queue(PRIMITIVES)) == ["decomposed"]
    assert agrees(plugbay, graph, inputs, *queue("Copy,Sub,Exp,Div")) == ["fallback"]


def test_an_input_with_a_default_can_be_given_or_left(plugbay):
    x, w = floats(0, 3), floats(1, 3)
    graph = model([node("Sub", "x w", "y")], {"x": x, "w": w}, ["y"], {"w": w})
    agrees(plugbay, graph, {"x": x})
    agrees(plugbay, graph, {"x": x, "w": floats(2, 3)})


@pytest.mark.parametrize("opset", [7, 9, 10, 12])
def test_attributes_that_later_became_inputs_keep_their_meaning(plugbay, opset):
    nodes = [
        node("Unsqueeze", "x", "wide", axes=[0, 3]),
        node("Squeeze", "wide", "narrow", axes=[3]),
        node("Split", "narrow", "left right", axis=2, split=[1, 3]),
        node("ReduceSum", "right", "sum", axes=[0, 2], keepdims=0),
        node("LogSoftmax", "narrow", "flat"),
    ]
    outputs = ["left", "sum", "flat"]
    if opset < 10:
        nodes.append(node("Slice", "x", "cut", starts=[1], ends=[100], axes=[1]))
        nodes.append(node("Clip", "cut", "clipped", max=0.25))
        outputs.append("clipped")
    x = floats(0, 3, 4)
    agrees(plugbay, model(nodes, {"x": x}, outputs, opset=opset), {"x": x})


@pytest.mark.parametrize("kernels", [None, "", PRIMITIVES])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_scalars_and_empty_tensors_keep_their_rank_in_every_family(plugbay, shape, kernels):
    x = floats(0, *shape)
    cases = {
        "exp": (node("Exp", "x", "exp"), np.exp(x)),
        "add": (node("Add", "x x", "add"), x + x),
        "less": (node("Less", "x add", "less"), x < x + x),
        "where": (node("Where", "less x add", "where"), np.where(x < x + x, x, x + x)),
        "cast": (node("Cast", "x", "cast", to=10), x.astype(np.float16)),
        "sum": (node("ReduceSum", "x", "sum"), x.sum(keepdims=True)),
        "turned": (node("Transpose", "x", "turned"), x.T),
        "wide": (node("Unsqueeze", "x first", "wide"), x[None]),
        "twice": (node("Concat", "wide wide", "twice", axis=0), np.stack([x, x])),
        "picked": (node("Gather", "twice first", "picked"), x[None]),
        "soft": (node("Softmax", "wide", "soft", axis=0), np.ones_like(x[None])),
        "best": (node("ArgMax", "twice", "best", keepdims=0), np.zeros(shape, np.int64)),
        "sizes": (node("Shape", "x", "sizes"), ints(*shape)),
        "same": (node("Reshape", "x sizes", "same", allowzero=1), x),
        "filled": (node("Expand", "sum sizes", "filled"), np.broadcast_to(x.sum(), shape)),
        "flipped": (node("Transpose", "wide", "flipped"), x[None].T),
        "grown": (node("MatMul", "flipped row", "grown"), x[None].T @ np.ones((1, 2), F32)),
    }
    if shape:
        cases["dot"] = (node("MatMul", "add column", "dot"), x @ np.ones(shape[-1], F32))
        cases["norm"] = (node("LayerNormalization", "x column", "norm"), x)
        cases["found"] = (node("NonZero", "x", "found"), np.array(np.nonzero(x)))
    weights = {"first": ints(0), "row": np.ones((1, 2), F32), "column": np.ones(shape[-1:], F32)}
    graph = model([step for step, _ in cases.values()], {"x": x}, list(cases), weights)
    args = [] if kernels is None else queue(kernels)
    outputs = plugbay.run(save(graph, plugbay.folder / "model.onnx"), {"x": x}, *args).outputs
    for name, (_, want) in cases.items():
        np.testing.assert_allclose(outputs[name], want, rtol=1e-6, strict=True, err_msg=name)


def test_old_clip_and_dropout_keep_their_old_defaults_and_types(plugbay):
    x = np.array([np.inf, -3, 2], F32)
    nodes = [node("Clip", "x", "y", min=0.0), node("Dropout", "x", "same mask")]
    path = save(model(nodes, {"x": x}, ["y", "mask"], opset=9), plugbay.folder / "model.onnx")
    outputs = plugbay.run(path, {"x": x}).outputs
    np.testing.assert_array_equal(outputs["y"], [np.finfo(F32).max, 0, 2])
    np.testing.assert_array_equal(outputs["mask"], np.ones(3, F32), strict=True)


def test_dropout_for_inference_needs_no_declared_rank(plugbay):
    weights = {"ratio": np.array(0.5, F32), "training": np.array(False)}
    graph = model([node("Dropout", "x ratio training", "y")], {"x": (F32, None)}, ["y"], weights)
    agrees(plugbay, graph, {"x": floats(0, 2, 3)})


def test_a_large_integer_exponent_stays_odd(plugbay):
    inputs = {"x": np.array([-1], F32), "n": ints(2**24 + 1)}
    agrees(plugbay, model([node("Pow", "x n", "y")], inputs, ["y"]), inputs)


@pytest.mark.parametrize("op", ["Expand", "Reshape", "ReduceSum"])
def test_more_sizes_than_a_tensor_can_have_are_refused_in_the_run(plugbay, op):
    step = node(op, "x sizes", "y", **({"keepdims": 0} if op == "ReduceSum" else {}))
    graph = model([step], {"x": (F32, [1]), "sizes": (np.int64, ["n"])}, ["y"])
    path = save(graph, plugbay.folder / "model.onnx")
    assert "64" in plugbay.fails("run", path, "--random-inputs", "--dim", "n=65")


def test_folding_a_small_model_takes_bounded_memory(plugbay):
    """Unbounded, the first chain would keep 2 GiB of steps, and the second would reach 16 GiB."""
    nodes = [node("ConstantOfShape", "sizes", "a0"), node("Identity", "one", "b0")]
    nodes += [node("Add", f"a{i} one", f"a{i + 1}") for i in range(32)]
    nodes += [node("Concat", f"b{i} " * 4, f"b{i + 1}", axis=0) for i in range(16)]
    nodes += [node("ReduceMax", "a32", "y")]
    weights = {"sizes": ints(1 << 24), "one": np.ones(1, F32)}
    path = save(model(nodes, {}, ["y"], weights), plugbay.folder / "model.onnx")

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    assert plugbay("run", path, preexec_fn=cap_memory).stdout == "y: float32[1] = [32]\n"
