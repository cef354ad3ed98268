"""Real models agree with the cpu on the CUDA doubles, on first runs and on replays."""

import numpy as np
import pytest

import plugbay
import smollm2
from cuda_runs import run_each
from decoders import PlugbaySession, request
from downloaded import downloaded

pytestmark = pytest.mark.slow

# The cpu quantises the activations of the genai builder's int4 file, as that asks it to.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "q4f16": 1e-2, "int4": 0.1}


def distance(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype("f8"), expected.astype("f8")
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name",
    ["minilm-float32", "minilm-float16", "minilm-q4f16", "resnet18-float32", "resnet18-float16"],
)
def test_an_encoder_or_a_cnn(on_doubles, name):
    file = downloaded(name)
    sample = {key: x[:1, ..., :64] for key, x in file.samples()[-1].items()}
    sample = file.samples()[-1] if name.startswith("resnet") else sample
    inputs = [{key: np.roll(x[:1], run, -1) for key, x in sample.items()} for run in range(4)]
    runs, cpu = run_each(on_doubles, file.model, inputs), plugbay.load(file.model, strict=True)
    assert runs.counts["cuGraphLaunch"] >= 2
    for given, outputs in zip(inputs, runs.outputs, strict=True):
        for key, expected in cpu.run(given).items():
            assert distance(outputs[key], expected) <= TOLERANCES[name.split("-")[1]]


@pytest.mark.parametrize("kind", ["float16", "q4f16", "int4"])
def test_smollm2_with_a_cache_that_grows_and_a_prompt_that_returns(on_doubles, kind):
    model, tokens = downloaded(f"smollm2-{kind}").model, smollm2.tokens(30)
    cpu = PlugbaySession(model, 2)
    empty, inputs, expected = cpu.state, [], []
    for start in range(3):
        cpu.state = empty
        inputs.append(request(tokens[start : start + 18], 0, cpu.positions) | empty.cache)
        expected.append(cpu.predict(tokens[start : start + 18]))
    for token in tokens[20:24]:
        inputs.append(request([token], cpu.state.length, cpu.positions))
        expected.append(cpu.predict([token]))
    runs = run_each(on_doubles, model, inputs)
    assert runs.counts["cuGraphLaunch"]
    for outputs, logits in zip(runs.outputs, expected, strict=True):
        assert distance(outputs["logits"][0, -1], logits) <= TOLERANCES[kind]
