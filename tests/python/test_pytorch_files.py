"""Files that PyTorch itself saved give the values that it reads back, or are named as its own."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnx_models as models
from exported import torch_python
from tensor_files import DTYPES, assert_same, load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory, unavailable):
    try:
        python = torch_python()
    except subprocess.CalledProcessError as error:
        unavailable(f"PyTorch could not be installed: {error}")
    folder = tmp_path_factory.mktemp("pytorch")
    subprocess.run([python, Path(__file__).with_name("pytorch_files.py")], cwd=folder, check=True)
    return folder


def test_its_safetensors_are_read(plugbay, saved, tmp_path):
    dtypes = {str(dtype): dtype for dtype in DTYPES} | {"scalar": "f4", "empty": "f4"}
    models.save(models.identity({n: (t, None) for n, t in dtypes.items()}), tmp_path / "m.onnx")
    plugbay("run", "m.onnx", "--input", saved / "tensors.safetensors", "--output", "o.safetensors")
    outputs, expected = load(tmp_path / "o.safetensors"), load(saved / "as-float64.npz")
    for name, dtype in dtypes.items():
        assert_same(outputs[f"{name}_out"], expected[name].astype(dtype))


def test_a_transposed_tensor_saved_through_numpy_is_read(plugbay, saved, tmp_path):
    expected = np.load(saved / "transposed.npy")
    assert np.isfortran(expected)
    model = models.save(models.identity({"x": expected}), tmp_path / "m.onnx")
    outputs = plugbay.run(model, {}, "--input", saved / "transposed.npy").outputs
    assert_same(outputs["x_out"], expected)


@pytest.mark.parametrize("name", ["zipped.pt", "legacy.pt"])
def test_torch_save_is_named_as_a_model_and_as_an_input(plugbay, saved, tmp_path, name):
    model = models.save(models.identity({"x": ("f4", None)}), tmp_path / "m.onnx")
    for args in [(saved / name,), (model, "--input", saved / name)]:
        assert "torch.save" in plugbay.fails("run", *args)
