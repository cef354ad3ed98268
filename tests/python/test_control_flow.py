"""If, Loop and Scan give what ONNX Runtime does on every device, and show what their bodies do."""

import json
import signal
import subprocess
import time

import numpy as np
import pytest

from onnx_models import parse, save

F32 = np.float32


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, F32)


BRANCHES = """
g (bool c, float[n, 3] x) => (float[?, ?] y, float[?, ?] same) <float[3] w = {1, 2, 3}> {
    shared = Exp(x)
    y, same = If(c) <
        then_branch = a () => (r, s) { r = Add(shared, w) s = Identity(x) },
        else_branch = b () => (r, s) { t = Tanh(shared) r = Concat<axis = 0>(t, x) s = Neg(x) }>
}"""


@pytest.mark.parametrize("taken", [True, False])
def test_a_branch_reads_values_and_weights_from_around_it(agrees_everywhere, taken):
    routes = agrees_everywhere(parse(BRANCHES), {"c": np.array(taken), "x": floats(2, 3)})
    assert routes[1:3] == [("If", "nested"), ("Add", "kernel")]


def squeeze_if_single(declared):
    """As TorchScript exports `x.squeeze(1).relu()`."""
    return parse(f"""
    g (float[{declared}] x) => (y) <int64 one = {{1}}, int64[1] axes = {{1}}> {{
        sizes = Shape(x)
        size = Gather(sizes, one)
        single = Equal(size, one)
        z = If(single) <then_branch = a () => (r) {{ r = Squeeze(x, axes) }},
                        else_branch = b () => (r) {{ r = Identity(x) }}>
        y = Relu(z)
    }}""")


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("declared", ["n, m", "n, {}"])
def test_branches_may_differ_in_rank_and_a_known_size_settles_it(
    agrees_everywhere, declared, width
):
    model, x = squeeze_if_single(declared.format(width)), floats(2, width)
    routes = agrees_everywhere(model, {"x": x}, {"y": np.maximum(x, 0).squeeze()})
    if declared == "n, m":
        assert routes[2] == ("Equal", "host") and routes[-1] == ("Relu", "deferred")
    else:
        assert routes[2] == ("Equal", "folded") and routes[-1] == ("Relu", "kernel")
        assert len(routes) == 6


def test_a_branch_that_cannot_run_fails_only_when_it_is_taken(plugbay):
    model = parse("""
    g (bool c, float[2, 3] x) => (y) {
        y = If(c) <then_branch = a () => (r) { r = MatMul(x, x) },
                   else_branch = b () => (r) { r = Neg(x) }>
    }""")
    path, x = save(model, plugbay.folder / "model.onnx"), floats(2, 3)
    np.testing.assert_array_equal(
        plugbay.run(path, {"c": np.array(False), "x": x}).outputs["y"], -x
    )
    np.savez(plugbay.folder / "in.npz", c=True, x=x)
    message = plugbay.fails("run", path, "--input", "in.npz")
    assert "If node #0: MatMul node #1: cannot multiply [2, 3] by [2, 3]" in message


GROWING = """
g (int64 trips, bool go, float[1, 2] x, float limit) => (float[?, 2] all, float[?, 2] rows) {
    all, rows = Loop(trips, go, x) <body = b (int64 i, bool c, float[?, 2] so_far)
                                            => (bool more, float[?, 2] longer, float[2] row) {
        step = Cast<to = 1>(i)
        next = Add(x, step)
        longer = Concat<axis = 0>(so_far, next)
        sizes = Shape(longer)
        ones = ConstantOfShape<value = float[1] {1}>(sizes)
        counted = Add(longer, ones)
        first = Constant<value_ints = [0]>()
        row = ReduceSum<keepdims = 0>(counted, first)
        more = Less(step, limit)
    }>
}"""


@pytest.mark.parametrize(
    ("trips", "go", "limit"),
    [(4, True, 99), (99, True, 2), (0, True, 9), (-3, True, 9), (5, False, 9)],
)
def test_a_carried_value_grows_until_the_count_or_the_condition_ends_it(
    agrees_everywhere, trips, go, limit
):
    inputs = {"trips": trips, "go": go, "x": floats(1, 2), "limit": F32(limit)}
    agrees_everywhere(parse(GROWING), {name: np.asarray(value) for name, value in inputs.items()})


def test_carried_values_may_swap_places_and_change_rank(agrees_everywhere):
    model = parse("""
    g (int64 trips, float[2] x, float[3] z) => (p, q) <int64[1] first = {0}> {
        p, q = Loop(trips, "", x, z) <body = b (int64 i, bool c, u, v) => (bool d, w, same) {
            d = Identity(c)
            wider = Unsqueeze(v, first)
            w = Exp(wider)
            same = Identity(u)
        }>
    }""")
    x, z = floats(2), floats(3)
    expected = {"p": np.exp(np.exp(z))[None, None], "q": np.exp(x)[None]}
    agrees_everywhere(model, {"trips": np.array(3), "x": x, "z": z}, expected)


def test_nested_bodies_read_from_every_level_around_them(agrees_everywhere):
    model = parse("""
    g (int64 n, float[k] x) => (float[k] y) <int64 two = {2}, float half = {0.5}> {
        y = Loop(n, "", x) <body = outer (int64 i, bool c, float[k] a) => (bool c2, float[k] a2) {
            c2 = Identity(c)
            a2 = Loop(i, "", a) <body = inner (int64 j, bool d, float[k] e) => (bool d2, e2) {
                d2 = Identity(d)
                early = Less(j, two)
                e2 = If(early) <then_branch = t () => (r) { r = Add(e, x) },
                                else_branch = f () => (r) { s = Mul(e, half) r = Sub(s, a) }>
            }>
        }>
    }""")
    agrees_everywhere(model, {"n": np.array(5), "x": floats(3)})


def scan(attributes, declared="?, ?, ?"):
    return parse(f"""
    g (float[?, ?] start, float[{declared}] x, float[?, ?, ?] z) => (last, sums, products) {{
        last, sums, products = Scan(start, x, z) <num_scan_inputs = 2, {attributes}
            body = b (float[?, ?] s, float[?, ?] u, float[?, ?] v) => (next, sum, product) {{
                product = Mul(u, v)
                next = Add(s, product)
                sum = Identity(next)
            }}>
    }}""")


@pytest.mark.parametrize(
    ("attributes", "x", "z"),
    [
        ("", (4, 2, 3), (4, 2, 3)),
        ("scan_input_axes = [1, -1], scan_input_directions = [1, 0],", (2, 4, 3), (2, 3, 4)),
        ("scan_output_axes = [-1, 1], scan_output_directions = [0, 1],", (4, 2, 3), (4, 2, 3)),
    ],
)
def test_a_scan_follows_its_axes_and_directions(agrees_everywhere, attributes, x, z):
    inputs = {"start": floats(2, 3), "x": floats(*x), "z": floats(*z) + 1}
    agrees_everywhere(scan(attributes), inputs)


@pytest.mark.parametrize("turns", [1024, 1025, 2048, 2500])
def test_a_long_scan_keeps_its_slices_in_order(agrees_everywhere, turns):
    model = parse("""
    g (float[n, 2] x) => (y, z) {
        y, z = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0, 1],
                        scan_output_directions = [0, 1],
                        body = b (float[2] s) => (t, u) { t = Neg(s) u = Identity(s) }>
    }""")
    x = floats(turns, 2)
    agrees_everywhere(model, {"x": x}, {"y": -x, "z": x[::-1].T})


def test_a_scan_of_nothing_keeps_its_state_and_its_known_sizes(agrees_everywhere):
    inputs = {"start": floats(2, 3), "x": floats(0, 2, 3), "z": floats(0, 2, 3)}
    expected = {"last": inputs["start"], "sums": floats(2, 0, 3), "products": floats(0, 2, 3)}
    agrees_everywhere(scan("scan_output_axes = [1, 0],", "?, 2, 3"), inputs, expected)


def loop(body, results="y", outputs="bool d, next"):
    return parse(f"""
    g (int64 n, float[2] x) => ({results}) {{
        {results} = Loop(n, "", x) <body = b (int64 i, bool c, s) => ({outputs}) {{ {body} }}>
    }}""")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (
            loop("d = Identity(c) next = Concat<axis = 0>(s, x) t = Neg(s)", "y, z", "d, next, t"),
            "scan output 0: cannot join [1, 2] and [1, 4]",
        ),
        (loop("d = Less(s, x) next = Neg(s)"), "the condition must be one bool, but is bool[2]"),
        (loop("d = Identity(c) next = Neg(s)", "y, z"), "body has 2 outputs, but needs 3"),
        (
            loop("d = Identity(c) v = Gather(x, i) next = Add(s, v)"),
            "iteration 2: Gather node #2",
        ),
        (loop("d = Identity(c) next = Wibble(s)"), "loaded plugin has: Wibble"),
        (scan("scan_input_axes = [1],"), "scan_input_axes is [1], but needs 2 values"),
        (scan("scan_input_axes = [0, 3],"), "axis 3 is out of range"),
        (scan("", "5, ?, ?"), "of one length, but have 5 and 1 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_loop_is_refused_with_its_cause(plugbay, model, words):
    np.save(plugbay.folder / "n.npy", 3)
    given = ["--input", "n=n.npy"] if model.graph.input[0].name == "n" else []
    path = save(model, plugbay.folder / "model.onnx")
    assert words in plugbay.fails("run", path, "--random-inputs", *given)


def test_fallback_in_a_body_is_counted_shown_and_refused_when_strict(plugbay, devices):
    model = loop("d = Identity(c) t = Sin(s) next = Add(t, x)")
    path, inputs = save(model, plugbay.folder / "model.onnx"), {"n": np.array(3), "x": floats(2)}
    run = plugbay.run(path, inputs, "--explain", *devices["queue"])
    shown = [(n["op"], n["depth"], n["part"], n["route"]) for n in run.report["nodes"]]
    assert shown == [
        ("Loop", 0, "", "nested"),
        ("Identity", 1, "body", "folded"),
        ("Sin", 1, "body", "fallback"),
        ("Add", 1, "body", "kernel"),
    ]
    assert run.report["fallback_nodes"] == 1 and "1 of 4 nodes" in run.stderr
    args = ["run", path, "--input", "run-inputs.npz", *devices["queue"]]
    assert "    body: #2  Sin" in plugbay(*args, "--explain").stdout
    assert "Sin node #2: would fall back" in plugbay.fails(*args, "--strict")
    assert "1 of 4 nodes fall back" in plugbay("inspect", path, *devices["queue"]).stdout


def test_arithmetic_on_the_iteration_number_is_not_fallback(plugbay, devices):
    model = loop("d = Less(i, limit) k = Mul(i, i) f = Cast<to = 1>(k) next = Add(s, f)")
    model.graph.node.insert(
        0, parse("g () => (y) { limit = Constant<value_int = 3>() }").graph.node[0]
    )
    inputs = {"n": np.array(9), "x": np.zeros(2, F32)}
    run = plugbay.run(save(model, plugbay.folder / "m.onnx"), inputs, "--strict", *devices["queue"])
    assert run.outputs["y"].tolist() == [0 + 1 + 4 + 9] * 2


def test_a_trace_has_each_turn_of_a_body_inside_its_loop(plugbay):
    path = save(loop("d = Identity(c) next = Sin(s)"), plugbay.folder / "model.onnx")
    plugbay.run(path, {"n": np.array(3), "x": floats(2)}, "--trace", "trace.json")
    events = json.loads((plugbay.folder / "trace.json").read_text())["traceEvents"]
    (whole,), turns = ([e for e in events if e["name"] == name] for name in ("Loop", "Sin"))
    assert len(turns) == 3
    assert all(whole["ts"] <= turn["ts"] <= whole["ts"] + whole["dur"] for turn in turns)


def test_an_endless_loop_can_be_inspected_and_ends_at_an_interrupt(plugbay):
    model = parse("""
    g () => (y) <float x = {1}> {
        y = Loop("", "", x) <body = b (int64 i, bool c, s) => (c, next) { next = Neg(s) }>
    }""")
    path = save(model, plugbay.folder / "model.onnx")
    assert "Loop" in plugbay("inspect", path).stdout
    command = [plugbay.executable, "run", path, "--output", plugbay.folder / "out.npz"]
    with subprocess.Popen(command, env={"HOME": str(plugbay.folder)}) as process:
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert [entry.name for entry in plugbay.folder.iterdir()] == ["model.onnx"]


def nested_loops(depth, start):
    """Each loop doubles the length of what it carries, which begins as `start`."""
    body = f"next{depth} = Concat<axis = 0>(s{depth}, s{depth})"
    for level in reversed(range(depth)):
        body = f"""u{level} = Loop(n, "", {start.format(level)}) <body = b
            (i{level}, c{level}, s{level + 1}) => (c{level}, next{level + 1}) {{ {body} }}>
            next{level} = Concat<axis = 0>(u{level}, s{level})"""
    return parse(f"g (int64 n, float[1] s0) => (next0) {{ {body} }}")


def test_loops_nest_thirty_deep(plugbay):
    path = save(nested_loops(30, "s{}"), plugbay.folder / "model.onnx")
    outputs = plugbay.run(path, {"n": np.array(1), "s0": np.ones(1, F32)}).outputs
    assert outputs["next0"].tolist() == [1] * 32


def test_nested_loops_that_would_take_for_ever_to_plan_are_refused(plugbay):
    path = save(nested_loops(30, "s0"), plugbay.folder / "model.onnx")
    assert "take too long to settle" in plugbay.fails("run", path, "--random-inputs")
