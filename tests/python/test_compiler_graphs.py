"""Whatever a compiler accepts, in any opset, a model gives its result, and no part is cyclic."""

import graphlib
import zlib

import numpy as np
import onnx
import pytest

import compiler_abi as abi
import plugbay
from compiler_double import on_cpu
from random_graphs import Grower, reads
from test_onnx_cases import PORTABLE, as_array, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::plugbay.FallbackWarning")

SEEDS = [*range(60), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 1000))]


def top_level(nodes, plans):
    """The vertices of the graph's own nodes, of which each part is one, with what each reads."""
    makers, before, sizes = {}, {}, set()
    for index, (node, plan) in enumerate(zip(nodes, plans, strict=True)):
        assert plan.op == node.op_type
        read = reads(node) & {"x", "z", *makers}
        sources = {vertex for name in read for vertex in makers.get(name, ())}
        # A node that is written as others may be in several parts. The last makes its result.
        parts = [kernel for kernel in plan.kernels if kernel.startswith("part ")]
        vertex = parts[-1] if parts and plan.route == "compiled" else index
        is_arithmetic = node.op_type == "Shape" or read <= sizes
        if plan.route == "folded":
            sources = sources if node.op_type == "Identity" else set()
        # Each part has its own copy of arithmetic on shapes, and an If that is decided is no node.
        elif not is_arithmetic and not (node.op_type == "If" and not makers[node.input[0]]):
            before[vertex], sources = before.get(vertex, set()) | sources - {vertex}, {vertex}
        elif not is_arithmetic:
            sources = set()
        sizes.update(node.output if is_arithmetic else ())
        makers |= dict.fromkeys(node.output, sources)
    return before


@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiler_that_accepts_a_random_subset_gives_the_cpus_result(compiler, seed):
    graph, share = Grower(seed), [30, 60, 85, 100][seed % 4]
    declare = np.shape if seed % 5 == 0 else lambda array: [None] * array.ndim
    model = graph.model(declare, fold=True)
    double = compiler(
        accepts=lambda node: zlib.crc32(f"{seed} {node.op_type}".encode()) % 100 < share,
        opset=[13, 17, 18, 21, 23][seed // 4 % 5],
        flags=abi.FIXED_SHAPES if seed % 3 == 0 else 0,
    )
    loaded, on_cpu = double.load(model), plugbay.load(model.SerializeToString()).run(graph.inputs)
    for _ in range(3):
        for name, got in loaded.run(graph.inputs).items():
            np.testing.assert_allclose(got, on_cpu[name], 1e-4, 1e-4, strict=True)
            np.testing.assert_allclose(got, graph.values[name], 1e-4, 1e-4, strict=True)
    nodes = loaded.explain()
    assert not [node.reason for node in nodes if "cannot compile" in (node.reason or "")]
    assert all(double.accepts(node) for part in double.parts for node in part.model.graph.node)
    # ONNX's checker has found each part's own nodes in order, in a body too.
    own = [node for node in nodes if node.depth == 0]
    graphlib.TopologicalSorter(top_level(model.graph.node, own)).prepare()


def test_the_random_graphs_have_several_parts_and_parts_in_bodies(compiler):
    most, holders = 0, set()
    for seed in range(12):
        model = Grower(seed).model(np.shape, fold=True)
        double = compiler(accepts=lambda node: node.op_type not in ("Add", "Sub", "Transpose"))
        for node in double.load(model, strict=False).explain():
            if node.depth == 0:
                holder = node.op
            elif node.route == "compiled":
                holders.add(holder)
            most = max([most, *(int(it.split()[1]) for it in node.kernels if it[:5] == "part ")])
    assert most >= 4 and holders == {"If", "Loop"}


def named(case, inputs):
    return {it.name: as_array(x) for it, x in zip(case.model.graph.input, inputs, strict=True)}


CASES = [
    pytest.param(case, id=case.name, marks=pytest.mark.slow if index % 12 else ())
    for index, case in enumerate(PORTABLE)
]


@pytest.mark.parametrize("case", CASES)
def test_a_node_case_crosses_as_standard_onnx_of_the_compilers_opset(compiler, case):
    for opset, flags, has_sizes in [(13, 0, True), (18, 0, False), (23, abi.FIXED_SHAPES, False)]:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for declared in model.graph.input if not has_sizes else []:
            for dim in declared.type.tensor_type.shape.dim:
                dim.Clear()
        loaded = compiler(back_end=on_cpu, opset=opset, flags=flags).load(model)
        for inputs, expected in case.data_sets:
            outputs = loaded.run(named(case, inputs)).values()
            assert_close(case, zip(outputs, map(as_array, expected), strict=True))
        assert not [it.reason for it in loaded.explain() if "cannot compile" in (it.reason or "")]
