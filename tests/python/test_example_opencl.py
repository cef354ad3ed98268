"""examples/opencl, on the first OpenCL device. In CI that is PoCL's."""

import json

import numpy as np
import pytest

import out_of_tree
from minilm import SENTENCES
from onnx_models import model, node, reference, save


@pytest.fixture
def on_opencl(opencl):
    """The arguments that put all of a run on the device."""
    return "--plugin", opencl, "--device", "opencl", "--strict"


def test_minilm_runs_with_no_fallback_and_agrees_with_onnx_runtime(plugbay, on_opencl, minilm):
    inputs = minilm.inputs(SENTENCES)
    outcome = plugbay.run(minilm.model, inputs, *on_opencl)
    assert (outcome.report["device"], outcome.report["fallback_nodes"]) == ("opencl:0", 0)
    got = outcome.outputs["last_hidden_state"]
    want = reference(minilm.model, inputs)["last_hidden_state"]
    print(f"largest error over {got.shape}: {np.abs(got - want).max():.1e}")
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def test_a_cnn_runs_with_no_fallback_and_agrees_with_onnx_runtime(plugbay, on_opencl, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"x": (2, 4, 13, 11), "w": (6, 2, 3, 3), "v": (6,)}
    x, w, v = (random.random(shape, np.float32) - 0.4 for shape in shapes.values())
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    nodes = [
        node("Conv", "x w v", "c", group=2, pads=[1] * 4),
        node("Relu", "c", "r"),
        node("BatchNormalization", "r v v v variance", "n"),
        node("MaxPool", "n", "m", **window),
        node("AveragePool", "m", "y", ceil_mode=1, **window),
        node("GlobalAveragePool", "y", "z"),
    ]
    graph = model(nodes, {"x": x}, ["y", "z"], {"w": w, "v": v, "variance": v + 1})
    outputs = plugbay.run(save(graph, tmp_path / "cnn.onnx"), {"x": x}, *on_opencl).outputs
    for name, want in reference(graph, {"x": x}).items():
        np.testing.assert_allclose(outputs[name], want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.fixture
def lookup(tmp_path):
    """A model that doubles some rows of a table that has three."""
    nodes = [node("Gather", "table rows", "picked"), node("Add", "picked picked", "y")]
    inputs = {"table": (np.float32, [3, 2]), "rows": (np.int64, ["n"])}
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    return save(model(nodes, inputs, ["y"]), tmp_path / "lookup.onnx"), table


def test_a_negative_index_counts_from_the_end(plugbay, on_opencl, lookup):
    (path, table), rows = lookup, np.array([-1, 0, -3])
    outcome = plugbay.run(path, {"table": table, "rows": rows}, *on_opencl)
    np.testing.assert_array_equal(outcome.outputs["y"], 2 * table[rows])


@pytest.mark.parametrize("row", [3, -4, 2**62])
def test_an_index_out_of_range_is_reported_through_the_fault_word(plugbay, on_opencl, lookup, row):
    path, table = lookup
    np.savez(plugbay.folder / "in.npz", table=table, rows=np.array([0, row]))
    message = plugbay.fails("run", path, "--input", "in.npz", "--output", "out.npz", *on_opencl)
    assert "Gather" in message and "out of range" in message
    assert not (plugbay.folder / "out.npz").exists()


def test_a_trace_has_the_devices_own_times(plugbay, on_opencl, lookup):
    path, table = lookup
    plugbay.run(path, {"table": table, "rows": np.array([1])}, "--trace", "t.json", *on_opencl)
    events = json.loads((plugbay.folder / "t.json").read_text())["traceEvents"]
    timed = [event for event in events if event.get("cat") == "device" and event["dur"] > 0]
    assert {"Gather", "Add"} <= {event["name"].split()[0] for event in timed}


def test_what_the_layout_cannot_hold_falls_back_to_the_cpu(plugbay, on_opencl, tmp_path):
    x = np.arange(512, dtype=np.float32).reshape([2] * 9)
    path = save(model([node("Sqrt", "x", "y")], {"x": x}, ["y"]), tmp_path / "deep.onnx")
    outcome = plugbay.run(path, {"x": x}, *(arg for arg in on_opencl if arg != "--strict"))
    assert outcome.report["fallback_nodes"] == 1
    np.testing.assert_array_equal(outcome.outputs["y"], np.sqrt(x))


def test_running_out_of_memory_is_an_error_at_the_allocation(plugbay, on_opencl, monkeypatch):
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "1")
    devices = plugbay.json("devices", *on_opencl[:2])
    if next(d for d in devices if d["kind"] == "opencl")["total_memory"] > 1 << 30:
        pytest.skip("only PoCL's memory can be limited to 1 GiB")
    # Five results of 240 MiB, each a different number of copies of one row.
    x, outputs = np.zeros((1, 1 << 17), np.int64), [f"y{i}" for i in range(5)]
    picks = {f"picks{i}": np.zeros(240 + i, np.int64) for i in range(5)}
    nodes = [node("Gather", f"x {rows}", y) for rows, y in zip(picks, outputs, strict=True)]
    path = save(model(nodes, {"x": x}, outputs, picks), plugbay.folder / "large.onnx")
    assert "bytes are left" in plugbay.fails("run", path, "--random-inputs", *on_opencl)


def test_without_the_library_there_is_no_device_and_a_reason(plugbay, opencl, lookup, monkeypatch):
    (plugbay.folder / "libOpenCL.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(plugbay.folder))
    assert "libOpenCL.so.1 cannot be loaded" in plugbay("devices", "--plugin", opencl).stdout
    message = plugbay.fails("inspect", lookup[0], "--plugin", opencl, "--device", "opencl")
    assert "libOpenCL.so.1 cannot be loaded" in message


def test_without_a_driver_there_is_no_device_and_a_reason(plugbay, on_opencl, lookup, monkeypatch):
    (plugbay.folder / "vendors").mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(plugbay.folder / "vendors"))
    message = plugbay.fails("run", lookup[0], "--random-inputs", *on_opencl)
    assert "no OpenCL driver is installed" in message and "pocl-opencl-icd" in message


def test_it_passes_the_check(plugbay, opencl):
    passed = out_of_tree.passed_cases(plugbay, opencl)
    assert {name.split("/")[0] for name in passed} >= {"device", "kernel"}
