"""Each kind of file that people download agrees with ONNX Runtime. Making them needs PyTorch."""

import numpy as np
import onnx
import pytest

import plugbay
import smollm2
from decoders import OrtSession, PlugbaySession, request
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
# One scale for each activation leaves MiniLM about 0.6 from the float model, in either runtime.
# A tie that rounds the other way then grows to as much as 0.4 over its six layers.
RUINED = ["minilm-qdq", "minilm-qoperator"]


def peer(model, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    # Otherwise its sums of bytes saturate on a CPU without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def distance(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_agrees(path, samples, tolerance):
    """ONNX Runtime's two results are as good as each other, so the nearer one counts."""
    model = plugbay.load(path, strict=True)
    peers = [peer(path, level) for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL")]
    for inputs in samples:
        optimised, plain = (session.run(None, inputs) for session in peers)
        for (output, ours), *theirs in zip(
            model.run(inputs).items(), optimised, plain, strict=True
        ):
            bound = max(tolerance, distance(*theirs))
            assert min(distance(ours, it) for it in theirs) <= bound, output


@pytest.mark.parametrize("name", [name for name in NAMES if name not in RUINED])
def test_it_agrees_as_well_as_onnx_runtime_does_with_itself(name):
    file = downloaded(name)
    assert_agrees(file.model, file.samples(), TOLERANCES[name.split("-")[1]])


@pytest.mark.parametrize("name", RUINED)
def test_each_layer_of_a_ruined_model_agrees_given_onnx_runtimes_input_to_it(name, tmp_path):
    file = downloaded(name)
    whole, inputs = onnx.shape_inference.infer_shapes(onnx.load(file.model)), file.samples()[-1]
    ends = [f"/encoder/layer.{index}/output/LayerNorm/Add_1_output_0" for index in range(5)]
    ends = ["/embeddings/LayerNorm/Add_1_output_0", *ends, "last_hidden_state"]
    whole.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(it, 1, [None] * 3) for it in ends
    )
    parts, path = onnx.utils.Extractor(whole), tmp_path / "layer.onnx"
    for end in ends:
        onnx.save(parts.extract_model(list(inputs), [end]), path)
        assert_agrees(path, [inputs], ACTIVATIONS)
        (hidden,) = peer(path, "ORT_ENABLE_ALL").run(None, inputs)
        inputs = {"attention_mask": inputs["attention_mask"], end: hidden}


def test_the_greedy_text_in_float32_is_the_same():
    model, prompt = downloaded("smollm2-float32").model, smollm2.tokens(32)
    assert PlugbaySession(model, 2).generate(prompt, 64) == OrtSession(model, 2).generate(
        prompt, 64
    )


@pytest.mark.parametrize("name", ["smollm2-float16", "smollm2-int4", "gemma2-int4", "qwen2-int4"])
def test_logits_agree_while_the_cache_grows(name):
    """At a single token, ONNX Runtime can be further than the tolerance from its own answer for
    the whole text in one call, which for float16 is the float32 export's. That is then the bound.
    """
    model, tokens = downloaded(name).model, smollm2.tokens(120)
    calls = [tokens[:30], *([it] for it in tokens[30:100]), tokens[100:]]
    sessions = PlugbaySession(model, 2), OrtSession(model, 2)
    ours, theirs = (np.float32([session.predict(new) for new in calls]) for session in sessions)
    tolerance = TOLERANCES[name.split("-")[1]]
    assert distance(ours, theirs) <= tolerance
    fresh = OrtSession(downloaded(name.replace("float16", "float32")).model, 2)
    text = request(tokens, 0, fresh.positions) | fresh.state.cache
    at_once = fresh.session.run(["logits"], text)[0][0, [*range(29, 100), 119]]
    nearer = map(min, map(distance, ours, theirs), map(distance, ours, at_once))
    assert max(nearer) <= max(tolerance, *map(distance, theirs, at_once))
