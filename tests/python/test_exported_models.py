"""Models as PyTorch exports them give what ONNX Runtime does."""

import numpy as np
import pytest

from exported import export
from onnx_models import reference

pytestmark = pytest.mark.slow

SMALL = "vit mobilenetv3 efficientnet convnext swin detr unet whisper wav2vec2 t5 bart llama lstm"
EXPORTS = [
    *((name, "dynamo") for name in ("resnet18", "distilgpt2", "branching")),
    *((name, how) for name in SMALL.split() for how in ("dynamo", "torchscript")),
    *((name, "dynamo23") for name in ("llama", "vit")),
]


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_an_exported_model_matches_onnx_runtime(plugbay, devices, name, exporter):
    exported = export(name, exporter)
    samples = exported.samples()
    assert len(samples) == 2
    for inputs, device in [(samples[0], "cpu"), (samples[1], "cpu"), (samples[1], "queue")]:
        outputs = plugbay.run(exported.model, inputs, *devices[device]).outputs
        for key, want in reference(exported.model, inputs).items():
            assert np.isfinite(want).all() and want.std() > 0
            bound = 1e-4 * np.abs(want).max()
            np.testing.assert_allclose(outputs[key], want, 0, bound, strict=True, err_msg=key)
