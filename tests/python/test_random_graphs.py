"""A random graph gives one result however much of it is planned, decomposed or falls back."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_models import save
from random_graphs import Exposer, Grower

SEEDS = [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 400))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_what_the_reference_evaluator_does(
    plugbay, devices, agrees_everywhere, seed
):
    graph = Grower(seed)
    expected = {name: graph.values[name] for name in graph.outputs}
    for declare in (lambda array: array.shape, lambda array: [None] * array.ndim):
        agrees_everywhere(graph.model(declare, fold=True), graph.inputs, expected, 1e-4)

    # With no rank and no constant to go on, each node is an eager call.
    unplanned = graph.model(lambda _: None, fold=False)
    routes = agrees_everywhere(unplanned, graph.inputs | graph.weights, expected, 1e-4)
    assert {route for _, route in routes} <= {"deferred", "view", "host", "folded", "nested"}

    # This device has no Copy kernel, so it cannot even follow strides.
    path = save(graph.model(np.shape, fold=True), plugbay.folder / "model.onnx")
    few = [*devices["queue"][:-1], "queue.kernels=Add,Sub,Max,MatMul"]
    for name, got in plugbay.run(path, graph.inputs, *few).outputs.items():
        np.testing.assert_allclose(got, expected[name], 1e-4, 1e-4, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", Exposer.KINDS)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_a_plan_is_right_wherever_the_plain_nodes_are(plugbay, devices, seed, kind):
    graph = Exposer(seed, kind)
    exact, feeds = graph.typed(np.float64, fold=True)
    truths = dict(zip(graph.outputs, ReferenceEvaluator(exact).run(None, feeds), strict=True))
    tolerance = 2e-3 if kind == "float16" else 1e-4
    for device, fold in [("cpu", True), ("cpu", False), ("queue", True), ("toy", True)]:
        model, feeds = graph.typed(graph.dtype, fold)
        path = save(model, plugbay.folder / "model.onnx")
        for name, got in plugbay.run(path, feeds, *devices[device]).outputs.items():
            truth = truths[name]
            is_fair = np.isclose(graph.values[name], truth, 1e-6, 1e-6, equal_nan=True)
            if kind == "inf":
                # Where a formula meets 0 times an infinity, a kernel may give the function's limit.
                is_fair &= ~np.isnan(truth)
            wanted = truth.astype(graph.dtype)[is_fair]
            where = f"{name} on {device}"
            np.testing.assert_allclose(got[is_fair], wanted, tolerance, tolerance, err_msg=where)
