"""A random graph gives one result however much of it is planned, decomposed or falls back."""

import numpy as np
import pytest

from onnx_models import save
from random_graphs import Grower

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
