"""examples/train-digits, on the CPU, on OpenCL and on both at once."""

import re

import numpy as np
import onnx
import pytest
from safetensors.numpy import load
from sklearn.datasets import load_digits

import onnx_models as models
from command import ROOT, Plugbay, built


@pytest.fixture
def train(tmp_path):
    return Plugbay(built("train-digits"), tmp_path)


def losses(done):
    return np.array(re.findall(r"loss (\S+)", done.stdout), float)


def accuracy(done):
    return float(re.fullmatch(r"held-out accuracy: (\S+)%", done.stdout.splitlines()[-1])[1])


def test_the_data_is_scikit_learns():
    digits, kept = load_digits(), np.load(ROOT / "examples/train-digits/digits.npz")
    np.testing.assert_array_equal(kept["images"], digits.images)
    np.testing.assert_array_equal(kept["labels"], digits.target)


def test_the_first_losses_agree_on_every_device(train, opencl):
    first = ("--steps", 50, "--log-every", 1, "--plugin", opencl)
    want = losses(train(*first))
    assert len(want) == 50 and want[-1] < want[0] / 3
    for devices in [["opencl:0"], ["cpu:0", "opencl:0"], ["cpu:0"] * 3]:
        got = losses(train(*first, *(f"--device={device}" for device in devices)))
        print(f"{devices}: largest difference {np.abs(got - want).max():.0e}")
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)
    assert np.abs(losses(train(*first, "--seed", 1)) - want).max() > 0.01


def test_it_checkpoints_to_a_bucket_resumes_and_exports(train, plugbay, gs, tmp_path):
    train, plugbay = train.using(gs.variables()), plugbay.using(gs.variables())
    whole = train("--checkpoint", "whole.safetensors")
    print(whole.stdout)
    assert accuracy(whole) >= 95

    train("--checkpoint", gs / "run/last.safetensors", "--steps", 300)
    assert load(gs.get("run/last.safetensors"))["step"] == 300
    exports = ("--export", gs / "run/digits.onnx", "--predictions", "out")
    resumed = train("--checkpoint", gs / "run/last.safetensors", *exports)
    assert resumed.stdout.splitlines() == ["resumed at step 300", *whole.stdout.splitlines()[3:]]
    assert gs.get("run/last.safetensors") == (tmp_path / "whole.safetensors").read_bytes()

    images, predicted = (np.load(tmp_path / f"out/{n}.npy") for n in ("held-out", "predicted"))
    assert round(100 * np.mean(predicted == load_digits().target[::4]), 1) == accuracy(resumed)
    outputs = plugbay.run(gs / "run/digits.onnx", {"images": images}).outputs
    np.testing.assert_array_equal(outputs["digit"], predicted)
    exported = onnx.load_from_string(gs.get("run/digits.onnx"))
    onnx.checker.check_model(exported, full_check=True)
    np.testing.assert_array_equal(
        models.reference(exported, {"images": images})["digit"], predicted
    )


def test_a_file_that_is_not_its_checkpoint_is_refused_and_kept(train, tmp_path):
    np.savez(tmp_path / "other.npz", x=[1])
    before = (tmp_path / "other.npz").read_bytes()
    assert 'has no tensor "hidden.weight"' in train.fails("--checkpoint", "other.npz")
    assert (tmp_path / "other.npz").read_bytes() == before
