"""A model means what ONNX says that it means, and one that means nothing is refused by name."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_models as models
from onnx_models import node
from tensor_files import DTYPES, assert_same, load, sample

X = sample("f4")


@pytest.fixture
def run(plugbay, tmp_path):
    return lambda model, **inputs: (
        plugbay.run(models.save(model, tmp_path / "m.onnx"), inputs).outputs
    )


@pytest.fixture
def refusal(plugbay, tmp_path):
    def refuse(model):
        message = plugbay.fails("run", models.save(model, tmp_path / "m.onnx"), "--random-inputs")
        assert "m.onnx" in message
        return message

    return refuse


@pytest.mark.parametrize(("opset", "share"), [(7, 1 / 12), (11, 1 / 12), (13, 1 / 4)])
def test_softmax_keeps_the_meaning_of_its_opset(run, opset, share):
    model = models.model([node("Softmax", "x", "y")], {"x": X}, ["y"], opset=opset)
    np.testing.assert_allclose(run(model, x=np.zeros_like(X))["y"], np.full(X.shape, share), 1e-6)
    np.testing.assert_allclose(run(model, x=X)["y"], models.reference(model, {"x": X})["y"], 1e-5)


def test_an_opset_before_7_is_refused_with_a_remedy_that_works(refusal, run):
    model = models.model([node("Relu", "x", "y")], {"x": X}, {"y": X}, opset=6)
    message = refusal(model)
    assert "opset 6" in message
    assert "onnx.version_converter.convert_version(model, 13)" in message
    upgraded = onnx.version_converter.convert_version(model, 13)
    np.testing.assert_array_equal(run(upgraded, x=X)["y"], np.maximum(X, 0))


def test_an_opset_from_the_future_is_refused(refusal):
    model = models.model([node("Relu", "x", "y")], {"x": X}, ["y"])
    model.opset_import[0].version = 999
    assert "999" in refusal(model)


def test_the_default_domain_has_two_spellings(run):
    model = models.model([node("Neg", "x", "y")], {"x": X}, ["y"])
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert_same(run(model, x=X)["y"], -X)


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
def test_weights_of_every_dtype_are_read(plugbay, tmp_path, raw):
    arrays = {str(dtype): sample(dtype) for dtype in DTYPES}
    arrays |= {"scalar": sample("f4", ()), "empty": sample("i8", (2, 0, 3))}
    model = models.model([], {}, list(arrays))
    for name, array in arrays.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        values = array.tobytes() if raw else array.flatten()
        model.graph.initializer.append(helper.make_tensor(name, element, array.shape, values, raw))
    plugbay("run", models.save(model, tmp_path / "m.onnx"), "--output", "out.safetensors")
    outputs = load(tmp_path / "out.safetensors")
    for name, array in arrays.items():
        assert_same(outputs[name], array)


def test_weights_are_read_at_every_alignment(run):
    weight = sample("f8", (4, 4))
    for padding in range(8):
        model = models.model([node("Mul", "x w", "y")], {"x": weight}, ["y"], {"w": weight})
        model.producer_name = "p" * (padding + 1)
        assert_same(run(model, x=weight)["y"], weight * weight)


def with_sparse_weight(indices):
    model = models.model([node("Add", "x w", "y")], {"x": X}, ["y"])
    values = numpy_helper.from_array(np.array([5, 7], "f4"), "w")
    indices = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 4]))
    return model


@pytest.mark.parametrize("indices", [[1, 11], [[0, 1], [2, 3]]], ids=["flat", "coordinates"])
def test_sparse_weights_are_filled_in(run, indices):
    model = with_sparse_weight(indices)
    assert_same(run(model, x=X)["y"], models.reference(model, {"x": X})["y"])


@pytest.mark.parametrize("indices", [[1, 12], [-1, 2], [[0, 4], [2, 3]], [1, 2, 3]])
def test_sparse_indices_that_do_not_fit_are_refused(refusal, indices):
    assert 'sparse weight "w"' in refusal(with_sparse_weight(indices))


@pytest.mark.parametrize("dims", [["batch", 3, "n"], [None, 3, None], [-1, 3, -1], ["?"] * 3, None])
def test_each_way_to_leave_a_size_open_takes_any_size(run, dims):
    model = models.model([node("Neg", "x", "y")], {"x": ("f4", dims)}, ["y"])
    for x in [X, sample("f4", (5, 3, 1))]:
        assert_same(run(model, x=x)["y"], -x)


def test_a_weight_that_is_also_an_input_is_its_default(run):
    model = models.model([node("Sub", "x w", "y")], {"x": X, "w": X}, ["y"], {"w": X * 3})
    assert_same(run(model, x=X)["y"], X - X * 3)
    assert_same(run(model, x=X, w=X * 5)["y"], X - X * 5)


def test_an_output_listed_twice_is_given_once(run):
    model = models.model([node("Neg", "x", "y")], {"x": X}, ["y", "x"])
    model.graph.output.add(name="y")
    outputs = run(model, x=X)
    assert list(outputs) == ["y", "x"]
    assert_same(outputs["y"], -X)


def test_nodes_run_in_any_order(run):
    nodes = [
        node("Sub", "b a", "y"),
        node("Mul", "a a", "b"),
        node("Add", "y b", "z"),
        node("Neg", "x", "a"),
    ]
    assert_same(run(models.model(nodes, {"x": X}, ["z"]), x=X)["z"], X * X + X + X * X)


def chain(length, start):
    """`v0` to `v<length>` by adding one at a time, with the last node first."""
    nodes = [node("Add", f"v{i} one", f"v{i + 1}") for i in reversed(range(length))]
    nodes.append(node("Identity", start, "v0"))
    return models.model(nodes, {"x": ("i8", [1])}, [f"v{length}"], {"one": np.array([1])})


def test_a_long_chain_in_reverse_order_runs(run):
    assert run(chain(50_000, "x"), x=np.array([7]))["v50000"] == 50_007


def test_a_long_cycle_is_refused_briefly(refusal):
    message = refusal(chain(50_000, "v50000"))
    assert "cycle" in message
    assert len(message) < 500


def branch(reads):
    return helper.make_graph([node("Neg", reads, "r")], "branch", [], [models.value("r", X)])


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Add", "x b", "y"), node("Neg", "y", "b")], ["cycle", '"y"', '"b"']),
        ([node("Add", "x y", "y")], ["cycle", '"y"']),
        (
            [node("If", "x", "y", then_branch=branch("y"), else_branch=branch("x"))],
            ["cycle", '"y"'],
        ),
        (
            [node("If", "x", "y", then_branch=branch("ghost"), else_branch=branch("x"))],
            ['"ghost"', "no input, initializer or node defines"],
        ),
        (
            [node("Neg", "x", "hidden"), node("Neg", "hiden", "y", name="last")],
            ['"last"', '"hiden"', 'did you mean "hidden"'],
        ),
        ([node("Neg", "x", "z")], ['outputs "y"']),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], ['"y" is defined twice', "Neg", "Abs"]),
        ([node("Neg", "y", "x"), node("Abs", "x", "y")], ['"x" is defined twice', "input"]),
    ],
)
def test_a_graph_that_cannot_run_is_refused(refusal, nodes, words):
    message = refusal(models.model(nodes, {"x": X}, ["y"]))
    assert [word for word in words if word not in message] == []


FLOATS = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2])


@pytest.mark.parametrize(
    ("declared", "what"),
    [
        (helper.make_sequence_type_proto(FLOATS), "sequence"),
        (helper.make_optional_type_proto(FLOATS), "optional"),
        (helper.make_map_type_proto(onnx.TensorProto.INT64, FLOATS), "map"),
        (helper.make_sparse_tensor_type_proto(onnx.TensorProto.FLOAT, [2]), "sparse"),
        (helper.make_tensor_type_proto(onnx.TensorProto.STRING, [2]), "string"),
    ],
)
@pytest.mark.parametrize(("role", "name"), [("input", "x"), ("output", "x_out")])
def test_inputs_and_outputs_that_are_not_plain_tensors_are_named(
    refusal, role, name, declared, what
):
    model = models.identity({"x": X})
    getattr(model.graph, role)[0].type.CopyFrom(declared)
    message = refusal(model)
    assert f'{role} "{name}"' in message
    assert what in message


def test_every_unknown_op_is_listed_at_once(refusal):
    nodes = [
        node("Frobnicate", "x", "a"),
        node("Relu", "a", "b"),
        node("Twiddle", "b", "c", domain="com.example"),
        node("Frobnicate", "c", "d"),
        node("Wibble", "d", "y", labels=["a", "b"]),
    ]
    message = refusal(models.model(nodes, {"x": X}, ["y"]))
    assert [
        op for op in ["Frobnicate", "com.example", "Twiddle", "Wibble"] if op not in message
    ] == []
    assert message.count("Frobnicate") == 1
