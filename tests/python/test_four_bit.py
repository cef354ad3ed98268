"""int4 and uint4 tensors are read, saved and dequantised, and weights of them stay packed."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from four_bit_models import INT4, UINT4, codes, dequantized, scales
from onnx_models import model, node, reference, save
from op_checks import onnx_reference

FOUR = pytest.mark.parametrize("dtype", [INT4, UINT4], ids=str)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(3).normal(size=shape).astype(dtype)


def load(graph):
    import plugbay

    return plugbay.load(graph.SerializeToString())


def assert_agrees(graph, inputs, tolerance=0.0, by=reference):
    """Gives the kernels that it ran."""
    loaded = load(graph)
    found = loaded.run(inputs)
    for name, wanted in by(graph, inputs).items():
        np.testing.assert_allclose(found[name], wanted, tolerance, tolerance, strict=True)
    return str(loaded.explain())


def alone(*how, **more):
    step, weights = dequantized("y", *how, **more)
    return model([step], {}, ["y"], weights, 21)


# ---- Files


def in_int32_data(graph, folder):
    for tensor in graph.graph.initializer[::2]:
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")


def in_constant_nodes(graph, folder):
    steps = [node("Constant", "", each.name, value=each) for each in graph.graph.initializer]
    graph.graph.node.extend(steps)
    graph.graph.ClearField("initializer")


def in_external_data(graph, folder):
    onnx.save(graph, folder / "first.onnx", save_as_external_data=True, size_threshold=0)


@FOUR
@pytest.mark.parametrize(
    "store",
    [lambda *_: None, in_int32_data, in_constant_nodes, in_external_data],
    ids=["raw_data", "int32_data", "Constant", "external"],
)
def test_a_weight_is_read_wherever_it_is_stored_and_saved_whole(tmp_path, dtype, store):
    import plugbay

    graph = alone(dtype, (3, 7), axis=1, zeros=True)
    stated = {each.name: numpy_helper.to_array(each) for each in graph.graph.initializer}
    wanted = reference(graph, {})["y"]
    store(graph, tmp_path)
    loaded = plugbay.load(save(graph, tmp_path / "model.onnx"))
    np.testing.assert_array_equal(loaded.run({})["y"], wanted)
    assert f"{dtype}[3, 7]" in str(loaded)

    loaded.save(tmp_path / "again.onnx")
    again = onnx.load(tmp_path / "again.onnx").graph
    held = {each.output[0]: each.attribute[0].t for each in again.node if not each.input}
    for name, tensor in (held | {each.name: each for each in again.initializer}).items():
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), stated.pop(name), strict=True)
    assert not stated


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"raw_data": bytes(10)}, "int4[3, 7] needs 11 bytes, but it has 10"),
        ({"raw_data": bytes(21)}, "int4[3, 7] needs 11 bytes, but it has 21"),
        ({"int32_data": [256] * 11}, "256 does not fit"),
    ],
)
def test_damaged_data_is_refused(plugbay, flaw, words):
    graph = alone(INT4, (3, 7))
    damaged = TensorProto(name="y_codes", data_type=TensorProto.INT4, dims=[3, 7], **flaw)
    graph.graph.initializer[0].CopyFrom(damaged)
    assert words in plugbay.fails("run", save(graph, plugbay.folder / "model.onnx"))


def test_a_tensor_file_of_four_bits_is_refused(plugbay):
    onnx.save_tensor(numpy_helper.from_array(codes(INT4, [4])), plugbay.folder / "x.pb")
    graph = model([node("Relu", "x", "y")], {"x": (np.int8, [4])}, ["y"])
    path = save(graph, plugbay.folder / "model.onnx")
    assert "4-bit integer" in plugbay.fails("run", path, "--input", "x=x.pb")


# ---- Ops


@FOUR
@pytest.mark.parametrize("zeros", [False, True])
def test_dequantize_per_tensor_per_axis_and_in_blocks(dtype, zeros):
    ways = [(None, 0), (0, 0), (-1, 0), (0, 2), (1, 4), (1, 16)]
    for shape, (axis, size) in itertools.product([(5, 9), (4, 8, 3)], ways):
        assert_agrees(alone(dtype, shape, axis, size, zeros), {})


@FOUR
def test_quantize_saturates_to_four_bits(agrees_everywhere, dtype):
    number = helper.np_dtype_to_tensor_dtype(dtype)
    steps = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "y")]
    steps += [node("QuantizeLinear", "x s", "p", output_dtype=number), node("Transpose", "p", "t")]
    steps += [node("DequantizeLinear", "t s", "u", axis=0)]
    inputs = {"x": normal(50, 3)}
    weights = {"s": np.float32([0.1, 0.2, 0.001]), "z": codes(dtype, [3])}
    graph = model(steps, inputs, ["y", "u"], weights, 21)
    agrees_everywhere(graph, inputs, onnx_reference(graph, inputs))


@FOUR
def test_a_constant_can_be_reshaped_transposed_and_cast(dtype):
    byte = TensorProto.INT8 if dtype == INT4 else TensorProto.UINT8
    steps = [
        node("Identity", "w", "i"),
        node("Reshape", "i shape", "r"),
        node("Transpose", "r", "t"),
    ]
    steps += [node("Cast", "t", "b", to=byte), node("Add", "b b", "y"), node("Shape", "r", "s")]
    steps += [node("Cast", "w", "f", to=TensorProto.FLOAT)]
    weights = {"w": codes(dtype, (15,)), "shape": np.int64([3, -1])}
    assert_agrees(model(steps, {}, ["y", "s", "f"], weights, 21), {}, by=onnx_reference)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            node("Add", "w w", "y"),
            "Add node #0: this use of a 4-bit integer tensor is not supported",
        ),
        (node("CastLike", "x w", "y"), "this use of a 4-bit integer tensor is not supported"),
        (node("Cast", "x", "y", to=TensorProto.INT4), "(4-bit integer) is supported only for"),
        (node("Identity", "w", "y"), 'the output "y" is a 4-bit integer tensor'),
        (node("QuantizeLinear", "x x w", "y", axis=0), 'the output "y" is a 4-bit integer tensor'),
        (node("DequantizeLinear", "w x b", "y", axis=0), "both must be"),
        (node("DequantizeLinear", "b x w", "y", axis=0), "both must be"),
        (node("DequantizeLinear", "m x", "y", block_size=2), "must be scalars or [4, 2], not [4]"),
        (node("MatMul", "x m", "y"), "this use of a 4-bit integer tensor is not supported"),
        (
            node("ConstantOfShape", "s", "y", value=numpy_helper.from_array(codes(INT4, [1]))),
            "this use of a 4-bit integer tensor is not supported",
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_any_other_use_is_refused(plugbay, step, words):
    weights = {"w": codes(INT4, [4]), "m": codes(INT4, [4, 4]), "b": codes(np.int8, [4])}
    graph = model([step], {}, ["y"], weights | {"x": scales([4]), "s": np.int64([2])}, 21)
    assert words in plugbay.fails("run", save(graph, plugbay.folder / "model.onnx"))


# ---- Weights that stay packed


def product(dtype, shape, axis, size, zeros=False, real=np.float32, a=(2, 3)):
    step, weights = dequantized("w", dtype, shape, axis, size, zeros, real)
    inputs = {"a": normal(*a, shape[0], dtype=real)}
    declared = {"a": (real, [None] * (len(a) + 1))}
    return model([step, node("MatMul", "a w", "y")], declared, ["y"], weights, 21), inputs


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [INT4, UINT4, np.int8, np.uint8], ids=str)
def test_a_product_with_blocks_along_its_sum_reads_the_codes(dtype, zeros):
    for shape, size in [
        ((96, 10), 32),
        ((41, 7), 16),
        ((100, 3), 48),
        ((9, 5), 64),
        ((1030, 1), 512),
    ]:
        assert "PackedMatMul" in assert_agrees(*product(dtype, shape, 0, size, zeros), 2e-4)


@FOUR
@pytest.mark.parametrize("axis", [None, 1])
def test_so_does_one_with_a_scale_for_each_column_or_for_all(dtype, axis):
    assert "PackedMatMul" in assert_agrees(*product(dtype, (300, 5), axis, 0, True, a=()), 1e-5)


def test_so_does_one_in_float16():
    graph, inputs = product(INT4, (64, 8), 0, 32, real=np.float16)
    assert "PackedMatMul" in assert_agrees(graph, inputs, 4e-3)


@pytest.mark.parametrize(("axis", "size"), [(1, 16), (0, 0), (0, 8)])
def test_other_layouts_of_scales_are_multiplied_as_floats(axis, size):
    assert "PackedMatMul" not in assert_agrees(*product(INT4, (32, 32), axis, size, True), 1e-5)


@pytest.mark.parametrize(
    ("c", "attributes"),
    [
        ((6,), {"transB": 1}),
        (None, {"transA": 1}),
        ((1, 6), {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}),
        ((6,), {"alpha": 3.0}),
        ((6,), {"beta": 0.0}),
        ((), {}),
    ],
    ids=str,
)
@FOUR
def test_gemm_reads_the_codes(dtype, c, attributes):
    axis = attributes.get("transB", 0)
    step, weights = dequantized("w", dtype, (6, 64) if axis else (64, 6), axis, 32, zeros=True)
    inputs = {"a": normal(64, 3) if "transA" in attributes else normal(3, 64)}
    weights |= {} if c is None else {"c": normal(*c)}
    gemm = node("Gemm", "a w" if c is None else "a w c", "y", **attributes)
    assert "PackedMatMul" in assert_agrees(
        model([step, gemm], inputs, ["y"], weights, 21), inputs, 1e-5
    )


def test_a_product_of_the_wrong_depth_is_refused():
    graph, _ = product(INT4, (41, 7), 0, 16)
    with pytest.raises(ValueError, match="41"):
        load(graph).run({"a": normal(2, 3, 42)})


@pytest.mark.parametrize("dtype", [INT4, np.uint8], ids=str)
def test_a_gather_reads_the_codes(dtype):
    inputs = {"ids": np.int64([[0, -1], [5, 2]])}
    ways = [(None, 0), (0, 0), (1, 0), (0, 4), (1, 5), (1, 6), (1, 32)]
    for (axis, size), along in itertools.product(ways, [0, -1]):
        step, weights = dequantized("w", dtype, (8, 18), axis, size, zeros=True)
        steps = [step, node("Gather", "w ids", "y", axis=along)]
        kernels = assert_agrees(model(steps, inputs, ["y"], weights, 21), inputs)
        assert "Mul" in kernels or (dtype, size) == (np.uint8, 0)


def tied(rows, width):
    """An embedding whose table is also the last layer's weights."""
    step, weights = dequantized("w", UINT4, (rows, width), 1, 32, zeros=True)
    steps = [step, node("Gather", "w ids", "x"), node("Transpose", "w", "t")]
    inputs = {"ids": np.int64([3, 0])}
    return model([*steps, node("MatMul", "x t", "y")], inputs, ["y"], weights, 21), inputs


def test_a_tied_table_serves_its_gather_and_its_product(agrees_everywhere):
    routes = agrees_everywhere(*tied(5, 64))
    assert [route for _, route in routes] == ["folded", "decomposed", "folded", "kernel"]


def test_an_index_out_of_range_is_still_an_error_of_gather():
    with pytest.raises(IndexError, match="out of range"):
        load(tied(5, 64)[0]).run({"ids": np.int64([5, 0])})


def test_a_weight_that_other_ops_read_too_is_right_for_all():
    step, weights = dequantized("w", INT4, (32, 32), 0, 16)
    steps = [step, node("MatMul", "a w", "p"), node("Transpose", "w", "t"), node("Relu", "t", "r")]
    steps += [node("MatMul", "w w", "q"), node("MatMul", "p t", "y")]
    inputs = {"a": normal(2, 32)}
    assert_agrees(model(steps, inputs, ["y", "r", "q", "w"], weights, 21), inputs, 1e-5)


def test_a_branch_keeps_the_weights_of_the_graph_around_it_packed():
    graph, inputs = product(INT4, (32, 4), 0, 16, zeros=True)
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    branch = helper.make_graph(graph.graph.node, "branch", [], outputs)
    step = node("If", "c", "z", then_branch=branch, else_branch=branch)
    weights = {each.name: numpy_helper.to_array(each) for each in graph.graph.initializer}
    inputs["c"] = np.array(True)
    assert "PackedMatMul" in assert_agrees(model([step], inputs, ["z"], weights, 21), inputs, 1e-5)


def test_a_tape_follows_a_model_with_such_weights():
    import plugbay

    graph, inputs = product(INT4, (32, 5), 0, 16, a=(2,))
    weights = reference(graph, {"a": np.eye(32, dtype=np.float32)})["y"]
    a = plugbay.tensor(inputs["a"])
    with plugbay.Tape(a) as tape:
        total = load(graph)(a).sum()
    np.testing.assert_allclose(tape.gradient(total, a), np.tile(weights.sum(1), (2, 1)), atol=1e-6)
