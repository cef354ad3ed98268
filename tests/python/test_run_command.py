"""The options of `run`, and the `inspect` and `devices` commands."""

import json

import numpy as np
import pytest

from command import built
from onnx_models import model, node, save

X = np.array([[1, -2, 3]], np.float32)


@pytest.fixture
def queue():
    return ["--plugin", built("libplugbay_fixture_queue.so"), "--option", "queue.kernels=Copy,Add"]


@pytest.fixture(autouse=True)
def files(tmp_path):
    nodes = [node("Add", "x x", "twice", name="double"), node("Neg", "twice", "y", name="flip")]
    save(model(nodes, {"x": (np.float32, ["rows", 3])}, ["y"]), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)


def test_outputs_are_summarised_when_they_are_not_saved(plugbay):
    assert plugbay("run", "m.onnx", "--input", "x.npy").stdout == "y: float32[1, 3] = [-2, 4, -6]\n"


def test_a_path_may_hold_an_equals_sign(plugbay, tmp_path):
    (tmp_path / "day=1").mkdir()
    np.save(tmp_path / "day=1/x.npy", X)
    for argument in ("day=1/x.npy", "x=day=1/x.npy"):
        assert "[-2, 4, -6]" in plugbay("run", "m.onnx", "--input", argument).stdout


def test_fallback_is_counted_explained_and_refused_under_strict(plugbay, queue):
    args = ["run", "m.onnx", "--input", "x.npy", "--device", "queue:1", *queue]
    done = plugbay(*args, "--explain")
    assert "1 of 2 nodes" in done.stderr
    rows = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert rows["double"].split()[1:] == ["Add", "kernel", "Add", "(queue)"]
    assert "fallback" in rows["flip"]
    assert "queue:1 has no Neg kernel" in rows["flip"]
    assert plugbay.json(*args)["fallback_nodes"] == 1
    message = plugbay.fails(*args, "--strict", "--output", "out.npz")
    assert all(word in message for word in ("flip", "Neg", "strict"))
    assert not (plugbay.folder / "out.npz").exists()


def test_loading_a_device_plugin_does_not_move_the_work(plugbay, queue):
    report = plugbay.json("run", "m.onnx", "--input", "x.npy", "--repeat", 3, "--strict", *queue)
    assert (report["device"], report["fallback_nodes"]) == ("cpu:0", 0)
    assert all(report[key] > 0 for key in ("load_ms", "first_run_ms", "median_run_ms"))


def test_random_inputs_take_their_sizes_from_dim(plugbay):
    report = plugbay.json("run", "m.onnx", "--random-inputs", "--dim", "rows=500")
    (output,) = report["outputs"]
    assert output["shape"] == [500, 3]
    assert -2 <= output["min"] < -1.9 < 1.9 < output["max"] <= 2
    assert "rows" in plugbay.fails("run", "m.onnx", "--random-inputs", "--dim", "row=5")
    assert "memory" in plugbay.fails("run", "m.onnx", "--random-inputs", "--dim", f"rows={2**62}")


@pytest.mark.parametrize(
    "args", [["--threads", 0], ["--repeat", -1], ["--random-inputs", "--dim", "rows"]], ids=str
)
def test_wrong_usage_has_status_two(plugbay, args):
    assert plugbay.attempt("run", "m.onnx", *args).returncode == 2


@pytest.mark.parametrize(
    ("device", "cause"), [("cpo:0", '"cpu"'), ("cpu:1", "only cpu:0"), ("cpu:x", "KIND:NUMBER")]
)
def test_a_wrong_device_is_named_with_the_right_ones(plugbay, device, cause):
    assert cause in plugbay.fails("run", "m.onnx", "--random-inputs", "--device", device)


def test_a_trace_has_ops_copies_file_io_and_the_devices_own_times(plugbay, queue, tmp_path):
    args = ["--input", "x.npy", "--output", "y.npz", "--device", "queue", "--trace", "t.json"]
    plugbay("run", "m.onnx", *args, *queue)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["ph"] == "X"]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)

    def named(category):
        return [span["name"] for span in spans if span["cat"] == category]

    assert named("op") == ["Add", "Neg"]
    assert {"host to queue:0", "queue:0 to host"} <= set(named("copy"))
    uris = {span["args"].get("uri") for span in spans if span["cat"] == "io"}
    assert {"m.onnx", "x.npy", "y.npz"} <= uris
    (timed,) = [span for span in spans if tracks[span["tid"]] == "queue:0"]
    assert "double" in timed["name"]


def test_inspect_shows_the_interface_and_where_each_op_would_run(plugbay, queue):
    text = plugbay("inspect", "m.onnx", "--device", "queue", *queue).stdout
    rows = [line.split()[:3] for line in text.splitlines()]
    assert "float32[rows, 3]" in text
    assert ["Add", "1", "kernel"] in rows
    assert ["Neg", "1", "fallback"] in rows


def test_devices_lists_each_one_with_its_plugin(plugbay, queue):
    # What these plugins list depends on the machine.
    optional = ("cuda", "openvino")
    devices = [it for it in plugbay.json("devices", *queue) if it["kind"] not in optional]
    listed = [(device["name"], device["plugin"]) for device in devices]
    assert listed == [("cpu:0", "cpu"), ("queue:0", "queue"), ("queue:1", "queue")]
    lines = plugbay("devices", *queue).stdout.splitlines()
    lines = [line for line in lines if not line.startswith(optional)]
    assert [line.split()[0] for line in lines] == ["cpu:0", "queue:0", "queue:1"]


def test_more_threads_than_a_process_can_have_are_refused(plugbay):
    assert "at most 1024" in plugbay.fails("run", "m.onnx", "--random-inputs", "--threads", 10**5)


def test_inputs_that_disagree_on_a_named_size_are_named_when_the_run_fails(plugbay, tmp_path):
    declared = dict.fromkeys("ab", (np.float32, ["n"]))
    path = save(model([node("Add", "a b", "y")], declared, ["y"]), tmp_path / "sum.onnx")
    np.savez(tmp_path / "in.npz", a=X[0], b=X[0, :2])
    assert 'n is 3 in "a" but 2 in "b"' in plugbay.fails("run", path, "--input", "in.npz")
    outputs = plugbay.run(path, {"a": X[0], "b": X[0, :1]}).outputs
    np.testing.assert_array_equal(outputs["y"], [2, -1, 4])


def test_a_missing_kernel_is_given_as_the_reason_before_a_missing_copy(plugbay):
    """Gemm's product falls back, and so does broadcasting the bias for the device's Add."""
    weights = {"w": np.ones((3, 2), np.float32), "c": np.ones(2, np.float32)}
    graph = model([node("Gemm", "x w c", "y")], {"x": (np.float32, [4, 3])}, ["y"], weights)
    plugbay("new", "device", "mine", "--lang", "c")
    plugbay("install", "mine")
    path = save(graph, plugbay.folder / "gemm.onnx")
    report = plugbay.json("run", path, "--random-inputs", "--device", "mine", "--explain")
    assert "no MatMul kernel" in report["nodes"][0]["reason"]


def test_the_device_gpu_suggests_cuda_and_not_cpu(plugbay):
    assert 'did you mean "cuda"' in plugbay.fails("run", "model.onnx", "--device", "gpu")
    assert 'did you mean "cpu"' in plugbay.fails("run", "model.onnx", "--device", "cpy")
