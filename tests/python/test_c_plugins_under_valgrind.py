"""The C example, templates and released plugins make no memory error and leak nothing."""

import subprocess
import sys

import numpy as np
import pytest

from command import ROOT, built
from embedding import template
from onnx_models import model, node, reference, save
from out_of_tree import passed_cases

DIGITS = ROOT / "examples/digits"


@pytest.fixture
def command(valgrind, tmp_path):
    """The executable under valgrind, with none of the shipped plugins to slow its start."""
    alone = tmp_path / "plugbay"
    alone.write_bytes(built("plugbay").read_bytes())
    alone.chmod(0o755)
    return lambda *args, status=0: (
        valgrind.fails(alone, *args, status=status) if status else valgrind(alone, *args).stdout
    )


def classify(command, folder, *args):
    command(
        "run", DIGITS / "model.onnx", "--input", DIGITS / "images.npy", "--output", "y.npz", *args
    )
    expected = reference(DIGITS / "model.onnx", {"images": np.load(DIGITS / "images.npy")})
    for name, found in np.load(folder / "y.npz").items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5)


def test_the_example_device(command, c_device, tmp_path):
    classify(command, tmp_path, "--plugin", c_device, "--device", "toy", "--strict")


def test_the_example_device_with_no_kernels(command, c_device, tmp_path):
    minimal = c_device.parent / "minimal" / c_device.name
    classify(command, tmp_path, "--plugin", minimal, "--device", "toy")


def test_the_device_template(command, plugbay, tmp_path):
    classify(command, tmp_path, "--plugin", template(plugbay, "device", "npu"), "--device", "npu")


def test_the_compiler_template(command, plugbay, tmp_path):
    library = template(plugbay, "compiler", "npu")
    classify(command, tmp_path, "--plugin", library, "--device", "npu")


def test_the_op_template(command, plugbay, tmp_path):
    library = template(plugbay, "op", "ops")
    subprocess.run([sys.executable, "ops/model.py"], cwd=tmp_path, check=True)
    x, y = np.arange(12, dtype="f4").reshape(2, 2, 3)
    np.savez(tmp_path / "in.npz", x=x, y=y)
    command("run", "model.onnx", "--input", "in.npz", "--output", "z.npy", "--plugin", library)
    np.testing.assert_array_equal(np.load(tmp_path / "z.npy"), 2 * x + y)


def test_the_filesystem_template(command, plugbay):
    library = template(plugbay, "filesystem", "store")

    def fs(*args, **options):
        return command("fs", *args, "--plugin", library, **options)

    fs("cp", "-r", DIGITS, "store:///digits")
    fs("mv", "store:///digits/README.md", "store:///a b.md")
    assert fs("cat", "store:///a b.md") == (DIGITS / "README.md").read_text()
    assert "store:///digits/model.onnx" in fs("glob", "store:///**/*.onnx")
    assert "absent" in fs("cp", DIGITS / "README.md", "store:///absent/x", status=1)
    assert "digits" in fs("rm", "store:///digits", status=1)
    fs("rm", "-r", "store:///digits", "store:///a b.md")
    assert plugbay("fs", "ls", "store:///", "--plugin", library).stdout == ""


@pytest.mark.parametrize("name", ["toy", "later"])
def test_a_released_device(command, frozen, tmp_path, name):
    classify(command, tmp_path, "--plugin", frozen[name], "--device", name)


def test_a_late_fault_on_the_released_device_with_streams(command, frozen, tmp_path):
    inputs = {"x": np.ones((2, 3), "f4"), "index": np.array([1, 2])}
    save(model([node("Gather", "x index", "y")], inputs, ["y"]), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **inputs)
    device = ("--plugin", frozen["later"], "--device", "later", "--strict")
    assert "Gather" in command("run", "model.onnx", "--input", "in.npz", *device, status=1)


def test_the_released_op_and_filesystem(command, frozen, tmp_path):
    plugins = ("--plugin", frozen["folder"], "--plugin", frozen["scaled"])
    x = np.arange(6, dtype="f4").reshape(2, 3)
    nodes = [node("ScaledAdd", "x x", "y", domain="com.example.scaled", alpha=3.0)]
    (tmp_path / "job").mkdir()
    save(model(nodes, {"x": x}, ["y"]), tmp_path / "job/model.onnx")
    np.save(tmp_path / "job/x.npy", x)
    command("fs", "cp", "-r", "job", "folder:///job", *plugins)
    files = ("--input", "folder:///job/x.npy", "--output", "folder:///job/y.npy")
    command("run", "folder:///job/model.onnx", *files, *plugins)
    command("fs", "mv", "folder:///job", "done", *plugins)
    np.testing.assert_array_equal(np.load(tmp_path / "done/y.npy"), 4 * x)


def check(valgrind, library, *args):
    # Each case has a process of its own, whose status is not the command's.
    every = ("--trace-children=yes", f"--log-file={valgrind.folder}/%p.log")
    valgrind(*every, built("plugbay"), "check", library, "--timeout", 900, *args, timeout=3600)
    logs = [log.read_text() for log in valgrind.folder.glob("*.log")]
    assert len(logs) > 1 and "".join(logs) == ""


def test_valgrind_follows_plugbay_check_into_a_case(valgrind, frozen):
    check(valgrind, frozen["later"], "--case", "plugin/load")


def test_a_forked_child_keeps_hold_of_what_it_inherited(valgrind, plugbay):
    case = "filesystem/forked/instances/opened-after-a-fork"
    check(valgrind, template(plugbay, "filesystem", "forked"), "--case", case)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["example", "device", "filesystem", "op", "later"])
def test_every_case_of_plugbay_check(kind, valgrind, plugbay, c_device, frozen, tmp_path):
    library = {"example": c_device, **frozen}.get(kind) or template(plugbay, kind, "checked")
    # Those cases watch the size of the process, which under valgrind includes its own records.
    cases = [case for case in passed_cases(plugbay, library) if "/leaks-" not in case]
    check(valgrind, library, *(f"--case={case}" for case in cases))
