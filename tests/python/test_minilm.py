"""A real transformer gives ONNX Runtime's answer, however its plugins are loaded."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from command import Plugbay, built
from minilm import PASSAGE, SENTENCES
from onnx_models import reference

# Texts, and the length that they are padded or cut to.
BATCHES = {
    "1x4": (SENTENCES[1:2], None),
    "1x128": ([PASSAGE], 128),
    "3x17 padded and cut": (SENTENCES[:3], 17),
    "8x41 padded": (SENTENCES, None),
    "2x512 padded": ([PASSAGE, SENTENCES[3]], 512),
}


@pytest.fixture(scope="module", params=BATCHES)
def check(request, minilm):
    """Runs one batch, compares it with ONNX Runtime, and gives the outcome."""
    inputs = minilm.inputs(*BATCHES[request.param])
    assert "{}x{}".format(*inputs["input_ids"].shape) == request.param.split()[0]
    assert inputs["attention_mask"].all() != ("padded" in request.param)
    expected = reference(minilm.model, inputs)

    def run(plugbay, *args):
        outcome = plugbay.run(minilm.model, inputs, *args)
        assert outcome.outputs.keys() == expected.keys()
        for name, output in outcome.outputs.items():
            np.testing.assert_allclose(output, expected[name], 0, 1e-4, False, strict=True)
        return outcome

    return run


def files_of_loaded_plugins(plugbay):
    """Each loaded plugin's file, or `None` for one that is linked in."""
    loaded = [plugin for plugin in plugbay.json("plugins") if plugin["status"] == "loaded"]
    return {plugin["name"]: plugin["path"] and Path(plugin["path"]).resolve() for plugin in loaded}


def test_with_the_linked_in_plugins(check, tmp_path):
    alone = Plugbay(Path(shutil.copy(built("plugbay"), tmp_path)), tmp_path)
    assert files_of_loaded_plugins(alone) == {"cpu": None, "posix": None}
    assert check(alone, "--strict").report["fallback_nodes"] == 0


def test_with_the_shared_libraries(check, plugbay):
    files = files_of_loaded_plugins(plugbay)
    for name in ["cpu", "posix"]:
        assert files[name] == built(f"libplugbay_plugin_{name}.so").resolve()
    outcome = check(plugbay, "--strict")
    assert outcome.report["fallback_nodes"] == 0
    assert "fallback" not in outcome.stderr


def test_on_an_asynchronous_device_with_no_kernels(check, plugbay):
    outcome = check(
        plugbay, "--plugin", built("libplugbay_fixture_queue.so"), "--device", "queue:0"
    )
    # Each of the six layers has six matrix products, even if query, key and value share one.
    assert outcome.report["fallback_nodes"] >= 6 * 6
    assert "fallback" in outcome.stderr


def test_fallback_is_an_error_when_strict(minilm, plugbay, tmp_path):
    np.savez(tmp_path / "in.npz", **minilm.inputs(SENTENCES[:1]))
    device = ("--plugin", built("libplugbay_fixture_queue.so"), "--device", "queue:0")
    assert "queue:0" in plugbay.fails("run", minilm.model, "--input", "in.npz", "--strict", *device)


@pytest.mark.slow
def test_after_cargo_install(check, installed, tmp_path):
    plugbay = Plugbay(installed, tmp_path)
    assert files_of_loaded_plugins(plugbay) == {"cpu": None, "posix": None}
    assert check(plugbay, "--strict").report["fallback_nodes"] == 0
