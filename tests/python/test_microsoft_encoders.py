"""The ops that ONNX Runtime's optimisers write give its answers, and fuse as the plain ones do."""

import itertools

import numpy as np
import pytest

from microsoft_ops import OPSET, answers, in_float16, int32, microsoft
from onnx_models import model, node, reference, save
from op_checks import Noise

noise = Noise()


def masks(keys):
    """Each kind, for 2 sequences of 3 queries. No query has every key before it hidden."""
    raw = noise.indices(0, 2, 2, 3, keys, dtype=np.int32)
    raw[..., 0] = 1
    return [None, int32(keys, 2), raw[:, 0], raw, int32(1, 2, 0, 3, 6, 0, 3, 6)]


def attention(mask=None, past=None, bias=None, sizes=None, **attributes):
    """Two sequences of 3 tokens, and two heads of 4."""
    columns = sum(sizes or [8] * 3)
    cache = None if past is None else noise(2, 2, 2, past, 4)
    inputs = [noise(2, 3, 6), noise(6, columns) / 3, noise(columns) / 2, mask, cache]
    inputs.append(bias and noise(*bias, 3, 3 + (past or 0)))
    usual = {"num_heads": 2, "outputs": 1 if past is None else 2, "qkv_hidden_sizes": sizes}
    return microsoft("Attention", *inputs, **(usual | attributes))


def multi_head(mask=None, past=None, bias=None, keys=3, width=8, biased=True, **attributes):
    inputs = [noise(2, 3, 8), noise(2, keys, 8), noise(2, keys, width)]
    inputs += [noise(16 + width) / 2 if biased else None, mask]
    inputs.append(bias and noise(*bias, 3, keys + (past or 0)))
    inputs += [None if past is None else noise(2, 2, past, 4) for _ in "kv"]
    usual = {"num_heads": 2, "outputs": 1 if past is None else 3}
    return microsoft("MultiHeadAttention", *inputs, **(usual | attributes))


def test_attention(check):
    unbiased = attention()
    unbiased.inputs[2] = None
    lowest = float(np.finfo(np.float32).min)
    uses = [attention(mask) for mask in [*masks(3), int32(3, 2, 1, 0), int32(1, 1)[:, None]]]
    uses += [
        unbiased,
        attention(masks(5)[2], past=2, unidirectional=1),
        attention(past=0, unidirectional=1, scale=0.3),
        attention(masks(3)[3], sizes=[4, 4, 10], mask_filter_value=-1.5, bias=(2, 1)),
        attention(int32(0, 2), mask_filter_value=lowest),
        in_float16(attention(int32(3, 1), mask_filter_value=lowest)),
    ]
    check(uses, OPSET, reference)


def test_multi_head_attention(check):
    by_heads = multi_head(keys=5)
    by_heads.inputs[1:3] = noise(2, 2, 5, 4), noise(2, 2, 5, 4)
    uses = [multi_head(mask, keys=5) for mask in masks(5)]
    uses += [
        by_heads,
        multi_head(masks(5)[2], past=2, unidirectional=1, bias=(1, 2)),
        multi_head(biased=False, outputs=3, unidirectional=1, scale=0.3),
        multi_head(masks(4)[3], keys=4, width=6, mask_filter_value=-1.5, bias=(2, 1)),
        in_float16(multi_head(int32(5, 4), past=2)),
    ]
    # ONNX Runtime takes packed inputs only on a GPU.
    plain = multi_head(biased=False)
    q, k, v = (x.reshape(2, 3, 2, 4) for x in plain.inputs[:3])
    for packed in [[np.stack([q, k, v], 3)], [plain.inputs[0], np.stack([k, v], 3)]]:
        uses.append(microsoft(plain.op, *packed, num_heads=2).gives(*answers(plain)))
    check(uses, OPSET, reference)


@pytest.mark.slow
@pytest.mark.parametrize("make", [attention, multi_head])
@pytest.mark.parametrize("past", [None, 0, 4])
def test_each_mask_with_each_bias(check, make, past):
    # ONNX Runtime's Attention takes no bias with a past.
    biases = [None] if make is attention and past is not None else [None, (1, 1), (2, 2)]
    choices = itertools.product(masks(3 + (past or 0)), biases, [0, 1])
    uses = [make(mask, past, bias, unidirectional=way) for mask, bias, way in choices]
    check(uses, OPSET, reference)


def embedding(segments=True, mask=None, positions=None, **attributes):
    ids = [noise.indices(0, most, 2, 3, dtype=np.int32) for most in (9, 2)]
    tables = [noise(9, 8), noise(5, 8), noise(2, 8) if segments else None]
    inputs = [ids[0], ids[1] if segments else None, *tables, noise(8), noise(8), mask, positions]
    return microsoft("EmbedLayerNormalization", *inputs, **{"outputs": 2, **attributes})


def test_normalisations(check):
    x, skipping = noise(2, 3, 16), "SkipLayerNormalization"
    mask = int32(1, 1, 0, 0, 1, 0).reshape(2, 3)
    uses = [
        microsoft(skipping, x, noise(2, 3, 16), noise(16)),
        microsoft(skipping, x, noise(1, 3, 16), noise(16), noise(16), noise(16), outputs=4),
        microsoft(skipping, x, noise(3, 16), noise(16), None, noise(16), epsilon=0.1),
        in_float16(microsoft(skipping, x * 300, noise(2, 3, 16) * 300, noise(16), noise(16))),
        embedding(mask=mask, outputs=3, epsilon=0.1, mask_index_type=1),
        embedding(segments=False, positions=int32(4, 0, 2)[None]),
        embedding(positions=noise.indices(0, 5, 2, 3, dtype=np.int32)),
        in_float16(embedding(mask=mask)),
    ]
    check(uses, OPSET, reference)


def test_activations_and_products(check):
    x, row = noise(2, 3, 16) * 2, noise(16)
    uses = [microsoft(op, x) for op in ["Gelu", "FastGelu", "QuickGelu"]]
    uses += [microsoft(op, x, row) for op in ["BiasGelu", "FastGelu"]]
    uses += [
        microsoft("QuickGelu", x, alpha=1.0),
        microsoft("TransposeMatMul", noise(2, 4, 3), noise(5, 4), transA=1, transB=1, alpha=0.5),
        microsoft("FusedMatMul", noise(4), noise(5, 4), transA=1, transB=1),
        microsoft("FusedMatMul", noise(2, 4, 3) * 200, noise(2, 4, 3) * 200, transA=1, alpha=1e-5),
    ]
    uses += [in_float16(each) for each in uses]
    # Every size is the same, so only the values show which axes were exchanged.
    for flags in itertools.product([0, 1], repeat=4):
        named = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
        uses.append(microsoft("FusedMatMul", noise(3, 3, 3, 3), noise(3, 3, 3, 3), **named))
    check(uses, OPSET, reference)


def gemm(activation, **parameters):
    named = {f"activation_{name}": value for name, value in parameters.items()}
    inputs = noise(4, 3), noise(5, 4), noise(5)
    factors = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}
    return microsoft("FusedGemm", *inputs, activation=activation, **factors, **named)


def conv(activation, *parameters, residual=None, **attributes):
    inputs = noise(2, 4, 5, 5), noise(6, 2, 3, 3) / 3, noise(6), residual and noise(*residual)
    named = {"activation": activation, "activation_params": parameters or None, "group": 2}
    return microsoft("FusedConv", *inputs, **named, **attributes)


def test_fused_activations(check):
    uses = [gemm(name) for name in ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]]
    uses += [gemm(name, alpha=0.3) for name in ["Elu", "LeakyRelu", "ThresholdedRelu"]]
    curves = ["HardSigmoid", "ParametricSoftplus", "ScaledTanh"]
    uses += [gemm(name, alpha=0.3, beta=0.6) for name in curves]
    uses += [gemm("Selu", alpha=0.3, gamma=1.2), in_float16(gemm("Relu"))]
    uses += [conv(name) for name in [None, "HardSwish", "Sigmoid", "Tanh"]]
    uses += [
        conv("Relu", residual=(2, 6, 5, 5), pads=[1] * 4, kernel_shape=[3, 3]),
        conv("LeakyRelu", 0.3, strides=[2, 1], auto_pad="SAME_UPPER"),
        conv("Clip", -0.5, 0.8, dilations=[2, 1]),
        conv("HardSigmoid", 0.3, 0.6, residual=(2, 6, 3, 3)),
        in_float16(conv("Relu", residual=(2, 6, 3, 3))),
    ]
    check(uses, OPSET, reference)


@pytest.mark.parametrize(
    ("each", "words"),
    [
        (attention(do_rotary=1), "do_rotary is not supported"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer is not supported"),
        (attention(np.ones((2, 1, 3, 3), np.int32)), "is not supported; give it from 1 to 3 axes"),
        (attention(int32(1, 2, 3)), "mask_index has 3 values"),
        (attention(masks(4)[2]), "mask_index must have the shape [2, 3]"),
        (attention(sizes=[4, 8, 12]), "qkv_hidden_sizes is [4, 8, 12]"),
        (attention(num_heads=3), "3 heads"),
        (multi_head(outputs=4), "the output qk is not supported"),
        (multi_head(keys=5, unidirectional=1), "unidirectional needs a new key for each query"),
        (microsoft("MultiHeadAttention", noise(2, 3, 8), num_heads=2), "have the ranks [3]"),
        (microsoft("SkipLayerNormalization", noise(3, 4), noise(3, 4), noise(5)), "[5]"),
        (microsoft("BiasGelu", noise(3, 4), noise(3, 4)), "B must have the shape"),
        (embedding(positions=int32(0, 1, 5)[None]), "out of range"),
        (microsoft("FusedMatMul", noise(3, 3), noise(3, 3), transBatchA=1), "needs a batch axis"),
        (gemm("Mish"), 'activation is "Mish"'),
        (gemm("Elu"), "needs the attribute activation_alpha"),
        (conv("Clip", 0.0), "activation_params to give its max"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_wrong_or_not_honoured_is_refused_by_name(check, each, words):
    check.refuses(each, words, OPSET)


def test_an_optimised_block_runs_as_four_products_an_attention_and_two_norms(plugbay):
    def own(*words, **attributes):
        return node(*words, domain="com.microsoft", **attributes)

    nodes = [
        own("Attention", "x qkv qkv_bias", "heads", num_heads=2),
        node("MatMul", "heads out", "mixed"),
        own("SkipLayerNormalization", "mixed x row row row", "first"),
        node("MatMul", "first up", "wide"),
        own("BiasGelu", "wide up_bias", "bent"),
        node("MatMul", "bent down", "narrow"),
        own("SkipLayerNormalization", "narrow first row row row", "y"),
    ]
    shapes = {"qkv": (8, 24), "out": (8, 8), "up": (8, 32), "down": (32, 8)}
    shapes |= {"qkv_bias": (24,), "up_bias": (32,), "row": (8,)}
    weights = {name: noise(*shape) / 3 for name, shape in shapes.items()}
    graph, inputs = model(nodes, {"x": (np.float32, ["b", "s", 8])}, ["y"], weights), {}
    inputs["x"] = noise(2, 5, 8)
    done = plugbay.run(save(graph, plugbay.folder / "model.onnx"), inputs, "--explain")
    np.testing.assert_allclose(done.outputs["y"], reference(graph, inputs)["y"], 1e-5, 1e-5)
    kernels = {name.split()[0] for each in done.report["nodes"] for name in each["kernels"]}
    assert kernels == {"plugbay.FusedMatMul", "plugbay.Attention", "LayerNormalization"}
