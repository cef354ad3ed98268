"""Models as PyTorch exports them give what ONNX Runtime does."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from command import TOOLS
from exported import export, export_by_optimum
from onnx_models import reference

pytestmark = pytest.mark.slow

SMALL = "vit mobilenetv3 efficientnet convnext swin detr unet whisper wav2vec2 t5 bart llama lstm"
SMALL += " llama_eager bert bert_eager gpt2_eager"
EXPORTS = [
    *((name, "dynamo") for name in ("resnet18", "distilgpt2", "branching")),
    *((name, how) for name in SMALL.split() for how in ("dynamo", "torchscript")),
    *((name, "dynamo23") for name in ("llama", "vit")),
    *((name, "optimum") for name in ("sdpa", "eager")),
]

# Not Swin, whose shifted windows add their mask between two reshapes of the scores.
ATTENDING = "distilgpt2 vit detr whisper wav2vec2 t5 bart llama llama_eager bert bert_eager"
ATTENDING += " gpt2_eager sdpa eager"


def made(name, exporter):
    return export_by_optimum(name) if exporter == "optimum" else export(name, exporter)


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_an_exported_model_matches_onnx_runtime(plugbay, devices, name, exporter):
    exported = made(name, exporter)
    samples = exported.samples()
    assert len(samples) == 2
    for inputs, device in [(samples[0], "cpu"), (samples[1], "cpu"), (samples[1], "queue")]:
        outputs = plugbay.run(exported.model, inputs, *devices[device]).outputs
        for key, want in reference(exported.model, inputs).items():
            assert np.isfinite(want).all() and want.std() > 0
            bound = 1e-4 * np.abs(want).max()
            np.testing.assert_allclose(outputs[key], want, 0, bound, strict=True, err_msg=key)


@pytest.mark.parametrize(("name", "exporter"), [it for it in EXPORTS if it[0] in ATTENDING.split()])
def test_a_transformer_s_big_ops_reach_their_kernels(plugbay, name, exporter):
    exported = made(name, exporter)
    report = plugbay.run(exported.model, exported.samples()[1], "--explain", "--profile").report
    kernels = {kernel.split()[0] for node in report["nodes"] for kernel in node["kernels"]}
    assert "plugbay.Attention" in kernels and not kernels & {"Softmax", "ReduceMean"}
    if "llama" in name or exporter == "optimum":
        assert {"RMSNormalization", "RotaryEmbedding"} <= kernels and "Neg" not in kernels
        # The repeat of the cache's heads would be a Reshape that copies.
        assert "Reshape" not in {row["op"] for row in report["profile"]["ops"] if row["launches"]}


def test_a_published_speech_synthesiser_matches_onnx_runtime(plugbay):
    """Piper's lengths depend on its data. Two of its scales are those of its noise."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    revision = "787e2bde51f316fdd6727dbe37b765f37c766413"
    path = Path(
        hf_hub_download("rhasspy/piper-voices", name, revision=revision, cache_dir=TOOLS / "models")
    )
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    inputs = {"input": phonemes, "input_lengths": np.array([15]), "scales": np.float32([0, 1, 0])}
    want = reference(path, inputs)["output"]
    assert np.abs(want).max() > 0.05
    got = plugbay.run(path, inputs).outputs["output"]
    np.testing.assert_allclose(got, want, 0, 1e-3, strict=True)
