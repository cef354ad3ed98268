"""Which tensors `run` takes from its files, and which files it will not replace."""

import json
import resource
import subprocess

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from onnx_models import identity, model, node, save

X = np.array([[1, -2, 3]], np.float32)
SUMMARY = "y: float32[1, 3] = [2, -1, 4]\n"


@pytest.fixture(autouse=True)
def files(tmp_path):
    built = model([node("Add", "x w", "y")], {"x": X}, ["y"], {"w": np.ones_like(X)})
    external = {"location": "w.safetensors", "size_threshold": 0}
    onnx.save(built, tmp_path / "m.pb", save_as_external_data=True, **external)
    np.save(tmp_path / "y.npy", X)
    (tmp_path / "link.npy").symlink_to("y.npy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("option", "target", "cause"),
    [
        ("--output", "./m.pb", "holds the model,"),
        ("--output", "w.safetensors", "holds the model's weights"),
        ("--output", "link.npy", "holds an input"),
        ("--output", ".", "holds an input"),
        ("--trace", "m.pb", "is not a timeline"),
        ("--trace", "y.npy", "is not a timeline"),
    ],
)
def test_what_a_run_reads_is_not_replaced(plugbay, tmp_path, option, target, cause):
    before = contents(tmp_path)
    assert cause in plugbay.fails("run", "m.pb", "--input", "y.npy", option, target)
    assert contents(tmp_path) == before


def test_a_model_taken_for_the_traces_name_survives_the_failed_run(plugbay, tmp_path):
    before = contents(tmp_path)
    assert "trace.json" in plugbay.fails("run", "--trace", "m.pb", "y.npy")
    assert contents(tmp_path) == before


def test_the_trace_does_not_replace_the_output(plugbay, tmp_path):
    args = ["--input", "y.npy", "--output", "out.npy", "--trace", "./out.npy"]
    assert "is also the output" in plugbay.fails("run", "m.pb", *args)
    assert np.load(tmp_path / "out.npy").tolist() == (X + 1).tolist()


def test_earlier_outputs_and_traces_are_replaced_and_their_folders_made(plugbay, tmp_path):
    for _ in range(2):
        plugbay("run", "m.pb", "--input", "y.npy", "--output", "a/o.npy", "--trace", "b/trace")
    assert np.load(tmp_path / "a/o.npy").tolist() == (X + 1).tolist()
    assert json.loads((tmp_path / "b/trace").read_text())["traceEvents"]


def test_a_dash_is_stdin_and_never_a_files_name(plugbay, tmp_path):
    command = [plugbay.executable, "run", "m.pb", "--input", "x=-"]
    given = (tmp_path / "y.npy").read_bytes()
    printed = subprocess.check_output(command, input=given, cwd=tmp_path, env={"HOME": tmp_path})
    assert printed.decode() == SUMMARY
    for option in ("--output", "--trace"):
        plugbay.fails("run", "m.pb", "--input", "y.npy", option, "-", status=2)
    assert not (tmp_path / "-").exists()


def test_a_named_input_is_taken_from_among_tensors_that_cannot_be_read(plugbay, tmp_path):
    np.savez(tmp_path / "d.npz", labels=np.array(["cat"]), x=X, notes={"split": "test"})
    save_file({"x": X, "z": np.ones(2, np.complex64)}, tmp_path / "d.safetensors")
    for file in ("d.npz", "d.safetensors"):
        assert plugbay("run", "m.pb", "--input", f"x={file}").stdout == SUMMARY


def test_a_file_is_cut_off_even_if_the_named_input_is_whole(plugbay, tmp_path):
    path = tmp_path / "d.safetensors"
    save_file({"x": X, "z": X}, path)
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut off" in plugbay.fails("run", "m.pb", "--input", "x=d.safetensors")


@pytest.mark.parametrize("names", [["data"], ["x", "labels"]], ids=str)
def test_a_tensor_that_is_no_input_gets_a_remedy_that_works(plugbay, tmp_path, names):
    np.savez(tmp_path / "d.npz", **dict.fromkeys(names, X))
    assert "--input x=d.npz" in plugbay.fails("run", "m.pb", "--input", "d.npz")
    assert plugbay("run", "m.pb", "--input", "x=d.npz").stdout == SUMMARY


def test_a_missing_name_does_not_list_a_whole_checkpoint(plugbay, tmp_path):
    np.savez(tmp_path / "d.npz", **{f"layer{index}": X for index in range(500)})
    message = plugbay.fails("run", "m.pb", "--input", "x=d.npz")
    assert 'd.npz: has no tensor named "x"' in message
    assert len(message) < 300


def test_a_folder_takes_more_outputs_than_a_process_can_have_open(plugbay, tmp_path):
    names = [f"y{index}" for index in range(330)]
    save(model([node("Neg", "x", name) for name in names], {"x": X}, names), tmp_path / "n.onnx")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))

    plugbay("run", "n.onnx", "--input", "y.npy", "--output", "out/", preexec_fn=limit)
    assert all(np.array_equal(np.load(tmp_path / f"out/{name}.npy"), -X) for name in names)


def test_the_bounds_of_integers_are_not_rounded_in_a_summary(plugbay, tmp_path):
    ids = np.arange(1_234_561, 1_234_588)
    np.save(tmp_path / "ids.npy", ids)
    save(identity({"ids": ids}), tmp_path / "ids.onnx")
    assert "min 1234561, max 1234587," in plugbay("run", "ids.onnx", "--input", "ids.npy").stdout
