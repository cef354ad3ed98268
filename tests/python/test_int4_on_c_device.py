"""A 4-bit decoder runs on examples/c-device with no fallback, as docs/primitives.md says."""

import numpy as np
import pytest
from onnx import TensorProto

from four_bit_models import codes, scales
from onnx_models import model, node, reference, save

WORDS, WIDTH, HEAD = 40, 64, 16


def own(*words, **attributes):
    return node(*words, domain="com.microsoft", **attributes)


def decoder(tokens, past):
    """One layer with the ops of ONNX Runtime's model builder, and a tied embedding."""
    random, weights = np.random.default_rng(0), {}

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    def product(x, y, n):
        weights[f"{y}_codes"] = codes(np.uint8, (n, WIDTH // 32, 16), seed=len(weights))
        weights[f"{y}_scales"] = scales((n, WIDTH // 32))
        return own("MatMulNBits", f"{x} {y}_codes {y}_scales", y, K=WIDTH, N=n, block_size=32)

    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    nodes = [
        node("ReduceSum", "mask one", "lengths", keepdims=0),
        node("Sub", "lengths one", "wide_last"),
        node("Cast", "wide_last", "last", to=TensorProto.INT32),
        node("Shape", "mask", "sizes"),
        node("Gather", "sizes second", "wide_total"),
        node("Cast", "wide_total", "total", to=TensorProto.INT32),
        node("Reshape", "logits_codes rows", "table"),
        own("GatherBlockQuantized", "table ids logits_scales", "x", block_size=32),
        node("SimplifiedLayerNormalization", "x gain", "normal"),
        product("normal", "qkv", 8 * HEAD),
        own("GroupQueryAttention", "qkv _ _ k v last total cos sin", "heads keys values", **heads),
        own("SkipSimplifiedLayerNormalization", "x heads gain", "mixed mean spread sum"),
        product("mixed", "gate", WIDTH),
        node("Sigmoid", "gate", "share"),
        node("Mul", "gate share", "gated"),
        own("SkipSimplifiedLayerNormalization", "sum gated gain", "final"),
        product("final", "logits", WORDS),
    ]
    angles = normal(16, HEAD // 2)
    weights |= {"one": np.int64([1]), "second": np.array(1), "rows": np.int64([WORDS, WIDTH // 2])}
    weights |= {"gain": normal(WIDTH), "cos": np.cos(angles), "sin": np.sin(angles)}
    inputs = {"ids": random.integers(0, WORDS, (1, tokens))}
    inputs["mask"] = np.ones((1, past + tokens), np.int64)
    inputs |= {name: normal(1, 2, past, HEAD) for name in "kv"}
    declared = dict.fromkeys(["ids", "mask"], (np.int64, [None, None]))
    declared |= dict.fromkeys("kv", (np.float32, [None, 2, None, HEAD]))
    return model(nodes, declared, ["logits", "keys", "values"], weights, 21), inputs


def assert_strict_run_agrees(plugbay, devices, path, inputs, wanted):
    outcome = plugbay.run(path, inputs, *devices["toy"], "--strict")
    assert outcome.report["fallback_nodes"] == 0
    for name, want in wanted.items():
        assert outcome.outputs[name].shape == want.shape
        assert np.linalg.norm(outcome.outputs[name] - want) < 1e-4 * np.linalg.norm(want), name


@pytest.mark.parametrize(("tokens", "past"), [(5, 0), (1, 6)], ids=["a prompt", "a token"])
def test_a_tiny_decoder(plugbay, devices, tokens, past):
    graph, inputs = decoder(tokens, past)
    path = save(graph, plugbay.folder / "model.onnx")
    assert_strict_run_agrees(plugbay, devices, path, inputs, reference(graph, inputs))


@pytest.mark.slow
def test_smollm2(plugbay, devices):
    """The device keeps activations exact, so ONNX Runtime is asked to as well."""
    import onnx

    from downloaded import downloaded

    file = downloaded("smollm2-int4")
    exact = onnx.load(file.model)
    for attribute in (each for step in exact.graph.node for each in step.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    for inputs in file.samples():
        assert_strict_run_agrees(plugbay, devices, file.model, inputs, reference(exact, inputs))
