"""Gradients through loaded models: against finite differences for every op, and against PyTorch."""

import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, defs, helper, numpy_helper
from safetensors.numpy import load_file

import differentiate
import node_cases
import onnx_models as models
from exported import torch_python

# The ops that must be refused by name. One that gains a gradient fails here.
NO_GRADIENT = {"CumProd", "Det", "GroupedMatMul", "LogCumSumExp", "Range"}
# These are refused only where they reduce by a product.
NO_GRADIENT |= {"ScatterElements", "ScatterND"}

# Their results are random, or cannot be float64 just because their inputs are.
LEFT_OUT = {"Bernoulli", "Dropout", "RandomUniformLike", "BitCast", "Cast", "CastLike", "EyeLike"}
LEFT_OUT |= {"DequantizeLinear", "DynamicQuantizeLinear"}


def widen(graph):
    """Turns every float32 of a graph into a float64."""
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.HasField("g"):
            widen(attribute.g)


def problem(case):
    """A case of one op in float64, with inputs that are off its ties and corners; or `None`."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph, arrays = model.graph, [*inputs, *outputs]
    if len(graph.node) != 1 or graph.node[0].domain or graph.node[0].op_type in LEFT_OUT:
        return None
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return None
    floats = [array for array in arrays if array.dtype.kind not in "biu"]
    tame = (a.dtype in ("f4", "f8") and a.size < 5000 and np.all(np.abs(a) < 1e4) for a in floats)
    if not all(tame) or all(array.dtype.kind != "f" for array in outputs):
        return None
    node, random = graph.node[0], np.random.default_rng(0)
    schema = defs.get_schema(node.op_type)
    if "stash_type" in schema.attributes and all(a.name != "stash_type" for a in node.attribute):
        node.attribute.append(helper.make_attribute("stash_type", TensorProto.DOUBLE))
    settings = {
        name
        for name, parameter in zip(node.input, schema.inputs, strict=False)
        if parameter.differentiation_category.name == "NonDifferentiable"
    }
    # The nudge keeps an input within the domain, which may end at 1.
    feeds, inwards = {}, 1 if node.op_type == "Acosh" else -1
    for declared, array in zip(list(graph.input), inputs, strict=True):
        if declared.name in settings:
            graph.input.remove(declared)
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), declared.name))
        elif array.dtype.kind == "f":
            nudge = random.uniform(0.001, 0.02, (2, *array.shape))
            feeds[declared.name] = np.where(array == 0, nudge[1], array * (1 + inwards * nudge[0]))
        else:
            feeds[declared.name] = np.asarray(array)
    widen(graph)
    return (model, feeds) if any(array.dtype.kind == "f" for array in feeds.values()) else None


def test_every_op_of_the_node_cases_has_the_right_gradient_or_is_refused_by_name(tmp_path):
    entries, ops = node_cases.entries(), {}
    for case in node_cases.collect():
        if not node_cases.listed(case, entries) and (found := problem(case)):
            ops[differentiate.prepare(tmp_path / case.name, *found)] = (
                found[0].graph.node[0].op_type
            )
    matched, refused, wrong = defaultdict(int), set(), {}
    for (folder, op), outcome in zip(ops.items(), differentiate.run("finite", *ops), strict=True):
        if "has no gradient" in outcome and op in outcome:
            refused.add(op)
        elif not outcome.startswith("refused") and float(outcome) < 1e-5:
            matched[op] += 1
        else:
            wrong[folder.name] = outcome
    print(f"{sum(matched.values())} cases of {len(matched)} ops match finite differences")
    assert not wrong, "\n".join(f"{name}: {outcome}" for name, outcome in wrong.items())
    assert refused == NO_GRADIENT
    assert len(matched) >= 125


def test_gradients_follow_the_branch_and_the_turns_that_were_taken(tmp_path):
    text = """graph (double[3] x, double[3] w) => (double[3] y, double[?, 3] all) {
        count = Constant<value = int64 {9}>()
        go = Constant<value = bool {1}>()
        limit = Constant<value = double {20}>()
        y, all = Loop(count, go, x) <body = body (int64 i, bool c, double[3] v) =>
                (bool more, double[3] next, double[3] each) {
            sum = ReduceSum<keepdims = 0>(v)
            more = Less(sum, limit)
            next = If(more) <
                then_branch = a () => (double[3] p) { p = Mul(v, w) },
                else_branch = b () => (double[3] q) { q = Sqrt(v) }>
            each = Sin(v)
        }>
    }"""
    inputs = {"x": np.array([1.0, 2.0, 3.0]), "w": np.array([1.5, 1.7, 1.9])}
    (outcome,) = differentiate.run(
        "finite", differentiate.prepare(tmp_path, models.parse(text), inputs)
    )
    assert float(outcome) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["block", "weights"], ids=["eager ops", "exported model"])
def test_a_transformer_blocks_gradients_are_pytorchs(tmp_path, mode):
    script = Path(__file__).with_name("pytorch_block.py")
    subprocess.run([torch_python(), script], cwd=tmp_path, check=True)
    assert differentiate.run(mode, tmp_path) == ["done"]
    got, want = (load_file(tmp_path / f"{name}.safetensors") for name in ("gradients", "expected"))
    assert len(want) == 14
    print(f"largest error: {max(np.abs(got[name] - want[name]).max() for name in want):.1e}")
    for name, array in want.items():
        assert np.abs(array).max() > 0.1
        np.testing.assert_allclose(got[name], array, rtol=0, atol=1e-4, strict=True, err_msg=name)
