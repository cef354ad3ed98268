"""Attention and its kin, where ONNX's own cases do not reach."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import plugbay as pb
from onnx_models import model, node, parse, reference, save


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def one_node(op, inputs, outputs="y", declare=lambda array: [None] * array.ndim, **attributes):
    """An input that is `None` is left out."""
    names = " ".join("_" if array is None else name for name, array in inputs.items())
    given = {name: array for name, array in inputs.items() if array is not None}
    declared = {name: (array.dtype, declare(array)) for name, array in given.items()}
    step = node(op, names, outputs, **attributes)
    return model([step], declared, outputs.split(), opset=29), given


def qkv(queries, keys, heads=4, key_heads=2):
    k = floats(2, key_heads, keys, 8)
    return {"q": floats(2, heads, queries, 8), "k": k, "v": floats(2, key_heads, keys, 6)}


@pytest.mark.parametrize("mask", [(5,), (3, 4), (4, 1, 5), (2, 1, 3, 5), (2, 4, 3, 5)], ids=str)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_a_mask_broadcasts_over_grouped_heads(agrees_everywhere, key_heads, mask):
    inputs = qkv(3, 5, key_heads=key_heads) | {"mask": floats(*mask) > -0.2}
    options = {"qk_matmul_output_mode": 3, "left_window_size": 1}
    graph, given = one_node("Attention", inputs, "y keys values weights", **options)
    expected = ReferenceEvaluator(graph).run(None, given)
    agrees_everywhere(graph, given, dict(zip(graph.graph.node[0].output, expected, strict=True)))


def test_a_first_step_has_an_empty_cache(agrees_everywhere):
    inputs = qkv(3, 3) | {"mask": None, "old_k": floats(2, 2, 0, 8), "old_v": floats(2, 2, 0, 6)}
    graph, given = one_node("Attention", inputs, is_causal=1)
    agrees_everywhere(graph, given, {"y": ReferenceEvaluator(graph).run(None, given)[0]})


def test_the_unused_end_of_a_cache_may_hold_anything(agrees_everywhere):
    inputs = qkv(2, 7) | {"m": None, "old_k": None, "old_v": None, "lengths": np.array([5, 1])}
    graph, given = one_node("Attention", inputs, is_causal=1)
    expected = {"y": ReferenceEvaluator(graph).run(None, given)[0]}
    given["k"][:, :, 5:], given["v"][:, :, 5:] = np.nan, np.inf
    agrees_everywhere(graph, given, expected)


def test_a_device_that_lacks_one_step_keeps_the_products(plugbay, devices):
    """The queue has no Where, which the guard of a masked row needs."""
    graph, given = one_node("Attention", qkv(3, 5) | {"mask": floats(3, 5)})
    path = save(graph, plugbay.folder / "model.onnx")
    (entry,) = plugbay.run(path, given, "--explain", *devices["queue"]).report["nodes"]
    assert [it for it in entry["kernels"] if "MatMul" in it] == ["MatMul (queue)"] * 2


def test_a_gradient_is_right_on_a_tape_and_in_a_saved_function(tmp_path):
    q, k, v = qkv(3, 5).values()
    mask = np.where(floats(3, 5) > -0.5, 0, -np.inf).astype(np.float32)
    mask[0], mask[1:, 0] = -np.inf, 0

    def gradient(q):
        with pb.Tape(q) as tape:
            y = q.apply("Attention", *map(pb.tensor, (k, v, mask)), is_causal=1, softcap=2.0)
        return tape.gradient(y, q)

    keys, values = (np.repeat(x, 2, axis=1).astype(float) for x in (k, v))
    bent = np.tanh(q @ keys.swapaxes(2, 3) / 8**0.5 / 2)
    powers = np.exp(2 * bent + mask) * np.tri(3, 5)
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    pull = values.sum(-1)[:, :, None]
    scores = weights * (pull - (weights * pull).sum(-1, keepdims=True))
    want = (scores * (1 - bent**2)) @ keys / 8**0.5

    traced = pb.trace(gradient, {"q": ("float32", q.shape)}, "g")
    traced.save(tmp_path / "g.onnx")
    saved = reference(tmp_path / "g.onnx", {"q": q})["g"]
    for got in (gradient(pb.tensor(q)).numpy(), traced(q).numpy(), saved):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5)


CACHES = {"cos": floats(9, 4), "sin": floats(9, 4)}
LINEAR = {"q": floats(2, 3, 8), "k": floats(2, 3, 8), "v": floats(2, 3, 6)}
TWO_HEADS = {"q_num_heads": 2, "kv_num_heads": 2}


@pytest.mark.parametrize("declare", [np.shape, lambda _: None], ids=["planned", "eager"])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("Attention", qkv(3, 5, 4, 3), {}, "4 does not divide among 3 heads"),
        ("Attention", qkv(3, 5) | {"mask": floats(3, 6)}, {}, "attn_mask [3, 6] does not"),
        ("Attention", qkv(3, 5) | {"k": floats(1, 2, 5, 8)}, {}, "K must have the shape [2,"),
        ("Attention", qkv(3, 5) | {"m": None, "old": floats(2, 2, 1, 8)}, {}, "go together"),
        ("Attention", LINEAR, {}, "q_num_heads must be a positive"),
        ("Attention", qkv(3, 5), {"qk_matmul_output_mode": 4}, "cannot be 4"),
        ("Attention", qkv(3, 5), {"left_window_size": -2}, "cannot be -2"),
        ("RotaryEmbedding", {"x": floats(1, 2, 1, 8), **CACHES, "at": np.array([[9]])}, {}, "9"),
        ("RotaryEmbedding", {"x": floats(1, 2, 1, 6), **CACHES, "at": np.array([[0]])}, {}, "cos_"),
        ("RMSNormalization", {"x": floats(1, 4), "scale": floats(2, 4)}, {}, "[2, 4]"),
        ("LinearAttention", LINEAR, TWO_HEADS, "gated_delta needs the input decay"),
        ("CausalConvWithState", {"x": floats(1, 4, 5), "w": floats(1, 1, 2)}, {}, "weight must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_use_is_refused_with_its_cause(plugbay, op, inputs, attributes, words, declare):
    graph, given = one_node(op, inputs, declare=declare, **attributes)
    np.savez(plugbay.folder / "in.npz", **given)
    message = plugbay.fails("run", save(graph, plugbay.folder / "model.onnx"), "--input", "in.npz")
    assert op in message and words in message


@pytest.mark.parametrize("device", ["cpu", "toy"])
@pytest.mark.parametrize("length", [-3, 8, 2**62])
def test_a_length_out_of_range_is_an_error(plugbay, devices, device, length):
    rest = {"m": None, "old_k": None, "old_v": None, "lengths": np.array([5, length])}
    graph, given = one_node("Attention", qkv(2, 7) | rest, is_causal=1)
    np.savez(plugbay.folder / "inputs.npz", **given)
    path = save(graph, plugbay.folder / "model.onnx")
    assert "out of range" in plugbay.fails("run", path, "--input", "inputs.npz", *devices[device])


@pytest.mark.parametrize("keys", [5, 6, 7, 8])
def test_an_infinite_value_of_the_last_key_stays_infinite(keys):
    inputs = qkv(1, keys)
    inputs["v"][:, :, -1, 0] = np.inf
    graph, given = one_node("Attention", inputs)
    got = pb.load(graph.SerializeToString()).run(given)["y"]
    np.testing.assert_allclose(got, ReferenceEvaluator(graph).run(None, given)[0], 1e-5, 1e-6)
    assert np.isposinf(got[..., 0]).all()


SPELLED = """g (float[1, 1, 40, 4] q, float[1, 1, 4, 40] k, float[1, 1, 40, 4] v, bool[40, 40] m)
    => (float[1, 1, 40, 4] y) <float scale = {%s}, double fill = {-1.7e308}> {
    products = MatMul(q, k)
    scores = Mul(products, scale)
    wide = Cast<to = 11>(scores)
    masked = Where(m, wide, fill)
    weights = Softmax(masked)
    narrow = Cast<to = 1>(weights)
    y = MatMul(narrow, v)
}"""


@pytest.mark.parametrize(("size", "scale"), [(1.0, "0.5"), (1e30, "1e10")])
def test_a_wide_fill_or_a_large_scale_makes_no_nan(size, scale):
    graph, mask = parse(SPELLED % scale), np.tri(40, k=-1, dtype=bool)
    q, k = floats(1, 1, 40, 4) * np.float32(size), floats(1, 1, 4, 40) / np.float32(size)
    given = {"q": q, "k": k, "v": floats(1, 1, 40, 4), "m": mask}
    got = pb.load(graph.SerializeToString()).run(given)["y"]
    np.testing.assert_allclose(got, reference(graph, given)["y"], 1e-4, 1e-5, equal_nan=False)
