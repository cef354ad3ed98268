"""Each kind of file that people download agrees with ONNX Runtime. Making them needs PyTorch."""

import numpy as np
import pytest

import plugbay
import smollm2
from decoders import OrtSession, PlugbaySession
from downloaded import NAMES, downloaded
from ort import onnxruntime

pytestmark = pytest.mark.slow

FLOAT32, FOUR_BITS, FLOAT16, ACTIVATIONS = 1e-4, 1e-3, 1e-2, 0.1
TOLERANCES = {
    **dict.fromkeys(["optimized", "extended"], FLOAT32),
    **dict.fromkeys(["q4", "int4qdq"], FOUR_BITS),
    **dict.fromkeys(["float16", "q4f16"], FLOAT16),
    # The genai builder asks for an `accuracy_level` of 4, which quantises activations.
    **dict.fromkeys(["dynamic", "qdq", "qoperator", "int4"], ACTIVATIONS),
}


def peer(model, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def distance(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_as_well_as_onnx_runtime_does_with_itself(name):
    """Its two results are as good as each other, so the nearer one counts."""
    file = downloaded(name)
    model = plugbay.load(file.model, strict=True)
    peers = [peer(file.model, level) for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL")]
    for inputs in file.samples():
        optimised, plain = (session.run(None, inputs) for session in peers)
        for (output, ours), *theirs in zip(
            model.run(inputs).items(), optimised, plain, strict=True
        ):
            bound = max(TOLERANCES[name.split("-")[1]], distance(*theirs))
            assert min(distance(ours, it) for it in theirs) <= bound, output


def test_the_greedy_text_in_float32_is_the_same():
    model, prompt = downloaded("smollm2-float32").model, smollm2.tokens(32)
    assert PlugbaySession(model, 2).generate(prompt, 64) == OrtSession(model, 2).generate(
        prompt, 64
    )


@pytest.mark.parametrize("name", ["smollm2-float16", "smollm2-int4", "gemma2-int4", "qwen2-int4"])
def test_logits_agree_while_the_cache_grows(name):
    model, tokens = downloaded(name).model, smollm2.tokens(120)
    ours, theirs = PlugbaySession(model, 2), OrtSession(model, 2)
    for new in [tokens[:30], *([it] for it in tokens[30:100]), tokens[100:]]:
        assert distance(ours.predict(new), theirs.predict(new)) <= TOLERANCES[name.split("-")[1]]
