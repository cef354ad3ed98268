"""A model's own functions are expanded where they are called."""

import numpy as np
import pytest

from onnx_models import parse, save

X = {"x": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)}


def test_attributes_pass_through_calls_and_bodies_or_take_their_defaults(agrees_everywhere):
    model = parse("""
    g (float[2, 3, 4] x) => (float[2, 3, 4] a, float[2, 3, 4] b) {
        a = local.Outer<gain = 3.0, along = 0>(x)
        b = local.Outer(a)
    }
    function Outer <along, gain: float = 0.5> (x) => (y) {
        a = Softmax<axis: int = @along>(x)
        y = local.Inner<factor: float = @gain>(a)
    }
    function Inner <factor> (a) => (x) {
        n = Constant<value_int = 2>()
        x = Loop(n, "", a) <body = b (int64 i, bool c, s) => (bool d, t) {
            d = Identity(c)
            k = Constant<value_float: float = @factor>()
            t = Mul(s, k)
        }>
    }""")
    a = np.exp(X["x"]) / np.exp(X["x"]).sum(0) * 9
    b = np.exp(a) / np.exp(a).sum(-1, keepdims=True) / 4
    routes = agrees_everywhere(model, X, {"a": a, "b": b})
    assert routes[:3] == [
        ("local.Outer", "nested"),
        ("Softmax", "kernel"),
        ("local.Inner", "nested"),
    ]


def test_a_caller_may_leave_out_inputs_and_outputs(agrees_everywhere):
    model = parse("""
    g (float[2, 3, 4] x) => (float[2, 3, 4] a, float[2, 3, 4] b) <float top = {0.25}> {
        a = local.Bound(x, "", top)
        "", b = local.Bound(x, top)
    }
    function Bound (x, low, high) => (y, z) { y = Clip(x, low, high) z = Neg(y) }""")
    agrees_everywhere(model, X, {"a": np.minimum(X["x"], 0.25), "b": -np.maximum(X["x"], 0.25)})


def test_overloads_are_told_apart_and_keep_their_own_opsets(agrees_everywhere):
    model = parse("""
    g (float[2, 3, 4] x) => (a, b) { a = local.F(x) b = local.F(x) }
    function F (x) => (y) { y = Softmax(x) }
    function F (x) => (y) { y = Softmax(x) }""")
    model.graph.node[1].overload = model.functions[1].overload = "old"
    model.functions[1].opset_import[0].version = 11
    shares = [np.full((2, 3, 4), 1 / count, np.float32) for count in (4, 12)]
    agrees_everywhere(model, {"x": X["x"] * 0}, dict(zip("ab", shares, strict=True)))


def chain(length, body):
    """`F0` calls `F1` as `body` says, and so on."""
    functions = [
        f"function F{i} (x) => (y) {{ {body.format(f'local.F{i + 1}')} }}" for i in range(length)
    ]
    return " ".join([*functions, f"function F{length} (x) => (y) {{ y = Neg(x) }}"])


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        ("function F0 (x) => (y) { y = local.F0(x) }", "local.F0 calls itself"),
        (chain(3, "y = {}(x)").replace("Neg", "local.F1"), "local.F1 calls itself"),
        (chain(60, "t = {0}(x) y = {0}(t)"), "would add more than 1048576 nodes"),
        (chain(10_000, "y = {}(x)"), "nested more than 64 deep"),
        ("function F0 (x) => (y) { t = Wibble(x) y = local.G(t) }", "has: Wibble, local.G;"),
        ("function F0 (x) => (y) { y = Add(x, outer) }", '"outer", which no input'),
        (
            "function F0 () => (y) { y = Constant<value_int = 1>() }",
            "has 1 inputs, but its function has 0",
        ),
        ("function F0 (x, z) => (y) { y = Add(x, z) }", "Add node #2: input 1 (B) is missing"),
        (chain(0, "") * 2, "is defined twice"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_function_is_refused_with_its_cause(plugbay, functions, words):
    model = parse(f"g (float[2] x) => (y) {{ outer = Neg(x) y = local.F0(outer) }} {functions}")
    assert words in plugbay.fails("run", save(model, plugbay.folder / "m.onnx"), "--random-inputs")


def test_functions_nest_sixty_deep(agrees_everywhere):
    model = parse(f"g (float[2, 3, 4] x) => (y) {{ y = local.F0(x) }} {chain(60, 'y = {}(x)')}")
    agrees_everywhere(model, X, {"y": -X["x"]})
