"""The C example and templates, used through the host, make no memory error and leak nothing."""

import subprocess
import sys

import numpy as np
import pytest

from command import ROOT, built
from embedding import template
from onnx_models import reference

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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["example", "device", "filesystem", "op"])
def test_every_case_of_plugbay_check(kind, valgrind, plugbay, c_device, tmp_path):
    library = c_device if kind == "example" else template(plugbay, kind, "checked")
    # Each case has a process of its own, whose status is not the command's.
    every = ("--trace-children=yes", f"--log-file={tmp_path}/%p.log")
    valgrind(*every, built("plugbay"), "check", library, "--timeout", 900, timeout=3600)
    logs = [log.read_text() for log in tmp_path.glob("*.log")]
    assert len(logs) > 1 and "".join(logs) == ""
