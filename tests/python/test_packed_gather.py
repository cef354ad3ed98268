"""GatherBlockQuantized gives ONNX Runtime's answer, and unpacks only the rows that it gathers."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from four_bit_models import INT4, UINT4, codes, gathering
from onnx_models import reference, save

TYPES = {"int4": INT4, "uint4": UINT4, "uint8": np.uint8}


def ours(graph, inputs):
    import plugbay

    return plugbay.load(graph.SerializeToString()).run(inputs)["y"]


def assert_agrees(graph, inputs):
    found, wanted = ours(graph, inputs), reference(graph, inputs)["y"]
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize("shape", [(32, 3, 48), (20, 33, 7), (5, 18)], ids=str)
def test_four_bit_data_along_any_two_axes(dtype, shape, zeros):
    for axes in itertools.product(range(-1, len(shape) - 1), repeat=2):
        how = dict(zip(["gather_axis", "quantize_axis"], axes, strict=True))
        assert_agrees(*gathering(TYPES[dtype], shape, zeros, **how))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_codes_that_are_packed_in_bytes(bits, zeros):
    for shape, size in [((5, 96), 32), ((4, 40), 16), ((3, 2, 64), 16), ((3, 12), 128)]:
        assert_agrees(
            *gathering(np.uint8, shape, zeros, bits=bits, block_size=size, quantize_axis=-1)
        )


@pytest.mark.parametrize("dtype", TYPES)
def test_float16_scales_give_float16(dtype):
    assert_agrees(*gathering(TYPES[dtype], (4, 64), zeros=True, real=np.float16))


@pytest.mark.parametrize(
    "indices", [np.int32([3, -4]), np.int64(2), np.zeros((2, 0), np.int64)], ids=str
)
def test_indices_of_any_type_and_shape(indices):
    assert_agrees(*gathering(INT4, (4, 32), indices=indices))


@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_gives_zeros_as_the_schema_says(axis):
    graph, inputs = gathering(UINT4, (32, 32), True, indices=[32, 1, -33, 2**40], gather_axis=axis)
    assert_agrees(graph, inputs)
    assert not ours(graph, inputs).take([0, 2, 3], axis).any()


@pytest.mark.parametrize("dtype", ["int4", "uint8"])
def test_it_runs_on_every_device(agrees_everywhere, dtype):
    agrees_everywhere(*gathering(TYPES[dtype], (6, 48), zeros=True))


def test_indices_of_an_undeclared_rank_are_routed_in_the_run():
    graph, inputs = gathering(INT4, (4, 32), zeros=True)
    graph.graph.input[0].type.tensor_type.ClearField("shape")
    assert_agrees(graph, inputs)


def test_an_eager_call_takes_bytes():
    import plugbay

    graph, inputs = gathering(np.uint8, (4, 32))
    data, scales = map(numpy_helper.to_array, graph.graph.initializer)
    data, *others = map(plugbay.tensor, [data, inputs["ids"], scales])
    y = data.apply("com.microsoft.GatherBlockQuantized", *others, block_size=16)
    np.testing.assert_array_equal(y, reference(graph, inputs)["y"])


@pytest.mark.parametrize(("dtype", "sizes"), [("int4", [2, 3]), ("uint8", ["b", "n"])])
def test_a_trace_of_it_runs_in_onnx_runtime(tmp_path, dtype, sizes):
    import plugbay

    graph, inputs = gathering(TYPES[dtype], (4, 32), zeros=True)
    loaded = plugbay.load(graph.SerializeToString())
    plugbay.trace(loaded, {"ids": ("int64", sizes)}, ["y"]).save(tmp_path / "traced.onnx")
    found = reference(tmp_path / "traced.onnx", inputs)
    np.testing.assert_array_equal(found["y"], reference(graph, inputs)["y"], strict=True)


def replaced(graph, name, array):
    (own,) = (each for each in graph.graph.initializer if each.name == name)
    own.CopyFrom(numpy_helper.from_array(array, name))


@pytest.mark.parametrize(
    ("dtype", "attributes", "weights", "words"),
    [
        ("int4", {"bits": 8}, {}, "bits is 8, but the data has 4"),
        ("uint8", {"bits": 3}, {}, "bits is 3, but must be one of [2, 4, 8]"),
        ("uint8", {"block_size": 24}, {}, "block_size is 24, but must be a power of two"),
        ("uint8", {"gather_axis": 1}, {}, "quantize_axis must be the last axis"),
        ("int4", {"gather_axis": 2}, {}, "axis 2 is out of range"),
        ("int4", {"sparsity": 1}, {}, 'the attribute "sparsity" is not supported'),
        ("int4", {}, {"scales": np.ones((4, 3), np.float32)}, "scales must have the shape [4, 2]"),
        ("int4", {}, {"scales": np.ones((4, 2), np.int32)}, "scales must be float32"),
        ("int4", {}, {"data": codes(INT4, ())}, "out of range for 0 dimensions"),
        (
            "int4",
            {},
            {"zeros": codes(UINT4, (4, 2))},
            "zero_points must have the dtype of the data",
        ),
        ("int4", {}, {"zeros": codes(np.int8, (4, 2))}, "both must be"),
        ("uint8", {}, {"zeros": codes(np.uint8, (4, 2))}, "zero_points must have the shape [4, 1]"),
        ("uint8", {}, {"data": codes(np.int8, (4, 16))}, "must be uint8, but is int8"),
    ],
)
def test_a_wrong_node_is_refused_by_name(plugbay, dtype, attributes, weights, words):
    graph, _ = gathering(TYPES[dtype], (4, 32), zeros=True, **attributes)
    for name, array in weights.items():
        replaced(graph, name, array)
    message = plugbay.fails("run", save(graph, plugbay.folder / "model.onnx"), "--random-inputs")
    assert "GatherBlockQuantized" in message and words in message
