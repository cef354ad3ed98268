"""`plugbay run --profile` says where a run's time goes."""

import numpy as np
import pytest

from onnx_models import model, node, parse, save


@pytest.fixture
def layers(plugbay):
    """The arguments that run a product with its activation, a Softmax and a Sin."""
    nodes = [
        node("MatMul", "x w", "product"),
        node("Relu", "product", "active"),
        node("Softmax", "active", "shares"),
        node("Sin", "shares", "y"),
    ]
    weights = {"w": np.eye(64, dtype=np.float32)}
    built = model(nodes, {"x": (np.float32, [8, 64])}, ["y"], weights)
    return "run", save(built, plugbay.folder / "model.onnx"), "--random-inputs", "--profile"


def launches(rows, *keys):
    return {tuple(row[key] for key in keys): row["launches"] for row in rows}


def test_each_launch_is_counted_under_its_op_and_its_route(plugbay, layers):
    profile = plugbay.json(*layers, "--repeat", 3)["profile"]
    assert profile["runs"] == 3
    assert launches(profile["ops"], "op", "route") == {
        ("plugbay.FusedMatMul", "fused"): 1,
        ("Softmax", "kernel"): 1,
        ("Sin", "kernel"): 1,
    }
    assert launches(profile["routes"], "route") == {("fused",): 1, ("kernel",): 2}


def test_the_parts_of_a_run_on_a_device_add_up_to_the_whole(plugbay, layers, devices):
    delay_ms = 2
    args = [*devices["queue"], "--option", f"queue.delay_us={delay_ms * 1000}"]
    profile = plugbay.json(*layers, *args, "--option", "queue.record=on")["profile"]
    routes = {row["op"]: row["route"] for row in profile["ops"]}
    assert routes == dict(MatMul="kernel", Relu="decomposed", Softmax="decomposed", Sin="fallback")
    times = [row["ms"] for row in profile["ops"]]
    assert times == sorted(times, reverse=True)
    # The double sleeps before each launch, so that much is certain on any machine.
    for row in profile["ops"]:
        assert row["ms"] >= (row["route"] != "fallback") * row["launches"] * delay_ms
    assert profile["transfers_ms"] >= 4 * delay_ms
    rest = sum(profile[f"{part}_ms"] for part in ("transfers", "latency", "host"))
    for rows in (profile["ops"], profile["routes"]):
        assert sum(row["ms"] for row in rows) + rest == pytest.approx(profile["total_ms"])


def test_the_table_has_the_hosts_own_share(plugbay, layers):
    lines = [line.split() for line in plugbay(*layers).stdout.splitlines()]
    assert ["op", "route", "launches", "ms", "share"] in lines
    assert ["Softmax", "kernel", "1"] in [line[:3] for line in lines]
    assert [line[0] for line in lines[-3:]] == ["transfers", "host's", "total"]
    assert lines[-1][-1] == "100.0%"


def test_a_loops_own_copies_are_not_charged_to_its_body(plugbay):
    built = parse("""g (float[10, 4] x) => (float[10, 4] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] r) { r = Neg(row) }>
    }""")
    path = save(built, plugbay.folder / "model.onnx")
    profile = plugbay.json("run", path, "--random-inputs", "--profile")["profile"]
    assert launches(profile["ops"], "op") == {("Neg",): 10, ("Scan",): 10}
