"""Attention, RMS normalisation and rotary embedding are found as exporters spell them, and give
what ONNX Runtime does. `test_exported_models.py` has the exporters' own files."""

import numpy as np
import pytest
from onnx import helper

from onnx_models import model, node, reference, save
from op_checks import Noise

F16, F32 = np.float16, np.float32
LOWEST, END = np.finfo(F32).min, np.iinfo(np.int64).max
ATTENTION = "plugbay.Attention"
noise = Noise()


class Graph:
    """Each attribute is an op, which adds a node. An input that is not a name is a constant."""

    def __init__(self, dtype=F32):
        self.nodes, self.weights, self.dtype = [], {}, dtype

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
            given = " ".join(map(self.name, inputs))
            self.nodes.append(node(op, given, " ".join(names), **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name(self, x):
        if isinstance(x, str):
            return x
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(x, self.dtype if isinstance(x, float) else None)
        return name

    def cast(self, x, dtype):
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, x, axis):
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def model(self, inputs, *outputs, free=(0, 2)):
        """The `free` axes of the inputs have no declared size."""
        declared = {
            name: (x.dtype, [None if axis in free else size for axis, size in enumerate(x.shape)])
            for name, x in inputs.items()
        }
        return model(self.nodes, declared, outputs, self.weights, opset=20)


@pytest.fixture
def kernels(plugbay):
    """Holds a model to ONNX Runtime, NaNs included, and gives the kernels of each op in it."""

    def run(built, inputs, *args, tolerance=1e-5):
        path = save(built, plugbay.folder / "model.onnx")
        outcome = plugbay.run(path, inputs, "--explain", "--repeat", 2, *args)
        for name, want in reference(built, inputs).items():
            got = outcome.outputs[name]
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
        found = {}
        for entry in outcome.report["nodes"]:
            found.setdefault(entry["op"], set()).update(it.split()[0] for it in entry["kernels"])
        return found

    return run


def swapped(g, k):
    return g.Transpose(k, perm=[0, 1, 3, 2])


def swapped_by_dynamo(g, k):
    shape = g.Shape(k)
    batch, keys, width = (g.Slice(shape, [a], [b]) for a, b in [(-END, -2), (-2, -1), (-1, END)])
    flat = g.Transpose(g.Reshape(k, g.Concat([-1], keys, width, axis=0)), perm=[0, 2, 1])
    return g.Reshape(flat, g.Concat(batch, width, keys, axis=0))


def guarded(g, weights):
    return g.Where(g.IsNaN(weights), 0.0, weights)


def sdpa(g, q, k, v, mask, hidden=-np.inf, guard=True, swap=swapped):
    scores = g.MatMul(g.Mul(q, 0.6), g.Mul(swap(g, k), 0.6))
    weights = g.Softmax(g.Add(scores, g.Where(mask, 0.0, float(hidden))))
    return g.MatMul(guarded(g, weights) if guard else weights, v)


def qkv(queries=20, keys=70, kv_heads=4, batch=2, dtype=F32):
    q = noise(batch, 4, queries, 8, dtype=dtype)
    k, v = (noise(batch, kv_heads, keys, 8, dtype=dtype) for _ in "kv")
    return {"q": q, "k": k, "v": v, "mask": noise(batch, 1, queries, keys) > -0.5}


def products(g):
    return g.MatMul("q", swapped(g, "k"))


def bias(g):
    return g.Where("mask", 0.0, -3.0)


SCORES = {
    "bare": products,
    "bert": lambda g: g.Add(g.Div(products(g), 2.8), bias(g)),
    "scaled keys": lambda g: g.Add(bias(g), g.MatMul("q", swapped(g, g.Mul(0.3, "k")))),
    "two biases": lambda g: g.Add(g.Add(products(g), noise(4, 1, 70)), bias(g)),
    "capped": lambda g: g.Add(g.Mul(g.Tanh(g.Div(g.Mul(products(g), 0.4), 2.0)), 2.0), bias(g)),
    "filled": lambda g: g.Where("mask", g.Mul(products(g), 0.4), -2.0),
    "filled where true": lambda g: g.Where("mask", float("-inf"), products(g)),
    "filled between biases": lambda g: g.Add(
        g.Where("mask", g.Add(products(g), noise(70)), -1.0), noise(20, 1)
    ),
}


@pytest.mark.parametrize("scores", SCORES)
def test_attention_is_one_kernel(kernels, scores):
    g, inputs = Graph(), qkv()
    y = g.MatMul(g.Softmax(SCORES[scores](g)), "v")
    assert kernels(g.model(inputs, y), inputs)["Softmax"] == {ATTENTION}


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("guard", [False, True], ids=["bare", "guarded"])
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST], ids=["infinity", "lowest"])
def test_masked_rows_and_nans_come_out_as_spelled(kernels, hidden, guard, queries):
    g, inputs = Graph(), qkv(queries, batch=3)
    inputs["mask"][0, 0, 0] = inputs["mask"][1, 0, :, 64:] = False
    inputs["k"][1, 2, 69, 0] = inputs["q"][2, 1, 0, 0] = np.nan
    built = g.model(inputs, sdpa(g, "q", "k", "v", "mask", hidden, guard))
    (want,) = reference(built, inputs).values()
    masked = inputs["v"][0, 0].mean(0) if hidden == LOWEST else 0 if guard else np.nan
    np.testing.assert_allclose(want[0, 0, 0], masked, atol=1e-6)
    assert kernels(built, inputs)["Softmax"] == {ATTENTION}


def test_a_fill_hides_a_key_that_is_nan(kernels):
    g, inputs = Graph(), qkv()
    inputs["mask"][..., 5], inputs["mask"][0, 0, 0], inputs["k"][:, :, 5] = False, False, np.nan
    built = g.model(inputs, g.MatMul(g.Softmax(g.Where("mask", products(g), float(LOWEST))), "v"))
    assert np.isfinite(*reference(built, inputs).values()).all()
    assert kernels(built, inputs)["Softmax"] == {ATTENTION}


@pytest.mark.parametrize(
    "ones", ["q0", "k0 v0", "q0 k0 v0", "q1", "k1", "k1 v1", "q2", "k2", "mask2 mask3"]
)
def test_sizes_that_turn_out_to_be_one_broadcast(kernels, ones):
    g, inputs = Graph(), qkv(3, 5)
    for name, axis in ((each[:-1], int(each[-1])) for each in ones.split()):
        inputs[name] = inputs[name].take([0], axis)
    built = g.model(inputs, sdpa(g, "q", "k", "v", "mask"), free=range(4))
    assert kernels(built, inputs)["Softmax"] == {ATTENTION}


@pytest.mark.parametrize("batch", [(), (6,)])
def test_matrices_and_batches_of_them_are_attention_too(kernels, batch):
    g = Graph()
    inputs = {"q": (3, 8), "k": (8, 5), "v": (5, 2), "bias": (3, 5)}
    inputs = {name: noise(*batch, *shape) for name, shape in inputs.items()}
    y = g.MatMul(g.Softmax(g.Add(g.MatMul("q", "k"), "bias")), "v")
    assert kernels(g.model(inputs, y), inputs)["Softmax"] == {ATTENTION}


LOOKALIKES = {
    "another axis": lambda g: g.Softmax(products(g), axis=2),
    "a negative scale": lambda g: g.Softmax(g.Mul(products(g), -0.5)),
    "a scale for each head": lambda g: g.Softmax(g.Mul(products(g), noise(4, 1, 1))),
    "a guard of one": lambda g: g.Where(g.IsNaN(w := g.Softmax(products(g))), 1.0, w),
    "whole scores": lambda g: g.Softmax(g.cast(g.cast(products(g), np.int32), F32)),
}


@pytest.mark.parametrize("weights", LOOKALIKES)
def test_what_only_resembles_attention_is_left(kernels, weights):
    g, inputs = Graph(), qkv(3, 5)
    y = g.MatMul(LOOKALIKES[weights](g), "v")
    assert kernels(g.model(inputs, y), inputs)["Softmax"] == {"Softmax"}


def test_weights_that_are_an_output_are_computed_once(kernels):
    g, inputs = Graph(), qkv(3, 5)
    weights = g.Softmax(products(g))
    built = g.model(inputs, g.MatMul(weights, "v"), weights)
    assert kernels(built, inputs)["MatMul"] == {"MatMul"}


def repeated_by_torchscript(g, x):
    batch, heads, keys, width = (g.size(x, axis) for axis in range(4))
    asked = g.Reshape(g.Concat(batch, heads, [2], keys, width, axis=0), [-1])
    ones = g.ConstantOfShape(g.Shape(asked), value=helper.make_tensor("", 7, [1], [1]))
    expanded = g.Expand(g.Unsqueeze(x, [2]), g.Where(g.Equal(asked, g.Mul(ones, -1)), ones, asked))
    return g.Reshape(expanded, g.Concat(batch, g.Mul(heads, 2), keys, width, axis=0))


def repeated_by_dynamo(g, x, axis=2):
    batch, keys = g.Shape("q", end=1), g.Shape(x, start=2, end=3)
    expanded = g.Expand(g.Unsqueeze(x, [axis]), g.Concat(batch, [2, 2], keys, [8], axis=0))
    return g.Reshape(expanded, g.Concat(batch, [4], keys, [8], axis=0), allowzero=1)


def rotated(g, x, cos, sin):
    first, second = g.Slice(x, [0], [4], [3], [1]), g.Slice(x, [4], [END], [3], [1])
    return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(second), first, axis=-1), sin))


def tables(g, angles, axis=1):
    both = g.Concat(angles, angles, axis=-1)
    return [g.Unsqueeze(g.cast(g.Mul(f(both), F32(1.5)), g.dtype), [axis]) for f in (g.Cos, g.Sin)]


def decoder(repeat, swap, dtype=F32):
    """One layer's attention, with a cache and a mask that is cut to its length."""
    g, inputs = Graph(dtype), qkv(1, 1, 2, dtype=dtype)
    inputs |= {name: noise(2, 2, 300, 8, dtype=dtype) for name in ("past_k", "past_v")}
    inputs |= {"mask": noise(2, 1, 1, 400) > -0.5, "angles": noise(2, 1, 4)}
    angles = tables(g, "angles")
    k, v = g.Concat("past_k", rotated(g, "k", *angles), axis=2), g.Concat("past_v", "v", axis=2)
    keys = repeat(g, k)
    mask = g.Slice("mask", [0], g.size(keys, 2), [3])
    y = sdpa(g, rotated(g, "q", *angles), keys, repeat(g, v), mask, swap=swap)
    declared = {
        name: (x.dtype, [None, x.shape[1], None, *x.shape[3:]]) for name, x in inputs.items()
    }
    declared["angles"] = (F32, [None, None, 4])
    return model(g.nodes, declared, [y, k, v], g.weights, 20), inputs


EXPORTERS = {
    "torchscript": (repeated_by_torchscript, swapped),
    "dynamo": (repeated_by_dynamo, swapped_by_dynamo),
}


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_decoder_s_layer_is_three_kernels(kernels, exporter, dtype):
    found = kernels(*decoder(*EXPORTERS[exporter], dtype), tolerance=1e-5 if dtype == F32 else 4e-3)
    assert found["Softmax"] - {"Cast"} == {ATTENTION}
    assert found["Neg"] - {"Cast"} == {"RotaryEmbedding"}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_decoder_is_right_on_every_device_and_when_replayed(agrees_everywhere, exporter):
    agrees_everywhere(*decoder(*EXPORTERS[exporter]))


def test_heads_that_are_tiled_are_not_taken_for_groups(kernels):
    g, inputs = Graph(), qkv(3, 5, 2)
    k, v = (repeated_by_dynamo(g, x, axis=1) for x in "kv")
    assert kernels(g.model(inputs, sdpa(g, "q", k, v, "mask")), inputs)["Softmax"] == {ATTENTION}


@pytest.mark.parametrize("repeat", [repeated_by_torchscript, repeated_by_dynamo])
def test_one_head_of_queries_meets_every_repeated_head(kernels, repeat):
    g, inputs = Graph(), qkv(3, 5, 2)
    inputs["q"] = inputs["q"][:, :1]
    y = sdpa(g, "q", repeat(g, "k"), repeat(g, "v"), "mask")
    assert kernels(g.model(inputs, y, free=range(3)), inputs)["Softmax"] == {ATTENTION}


def in_two_products(g):
    (first, second), cos, sin = g.Split("x", axis=-1, num_outputs=2, outputs=2), "cos", "sin"
    turned = g.Sub(g.Mul(first, cos), g.Mul(second, sin))
    return g.Concat(turned, g.Add(g.Mul(second, cos), g.Mul(first, sin)), axis=-1)


def looked_up(g, doubled):
    halves = [[noise(9, 4), noise(9, 4)] for _ in "cs"]
    caches = [np.hstack([a, a if doubled else b]) for a, b in halves]
    return rotated(g, "x", *(g.Unsqueeze(g.Gather(cache, "at"), [1]) for cache in caches))


# How each is spelled, the shape of X, and whether it is a rotation.
ROTATIONS = {
    "heads first": (lambda g: rotated(g, "x", *tables(g, "angles")), (2, 3, 5, 8), True),
    "tokens first": (lambda g: rotated(g, "x", *tables(g, "angles", 2)), (2, 5, 3, 8), True),
    "a broadcast x": (lambda g: rotated(g, "x", *tables(g, "angles")), (1, 3, 1, 8), True),
    "two products": (in_two_products, (2, 3, 5, 8), True),
    "a table": (lambda g: looked_up(g, True), (2, 3, 5, 8), True),
    "unequal halves": (lambda g: looked_up(g, False), (2, 3, 5, 8), False),
}


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_a_rotation_is_one_kernel_if_its_halves_share_their_angles(kernels, rotation):
    g, (spell, shape, is_fused) = Graph(), ROTATIONS[rotation]
    inputs = {"x": noise(*shape), "angles": noise(2, 5, 4), "at": noise.indices(0, 9, 2, 5)}
    inputs |= {"cos": noise(5, 4), "sin": noise(5, 4)}
    found = kernels(g.model(inputs, spell(g), free=[0]), inputs)
    assert found["Add"] == {"RotaryEmbedding" if is_fused else "Add"}


INVERSES = {
    "dynamo": lambda g, x, mean: g.Mul(x, g.Reciprocal(g.Sqrt(mean))),
    "torchscript": lambda g, x, mean: g.Mul(x, g.Div(F32(1), g.Sqrt(mean))),
    "quotient": lambda g, x, mean: g.Div(x, g.Sqrt(mean)),
    "power": lambda g, x, mean: g.Mul(g.Pow(mean, F32(-0.5)), x),
}


def rms_norm(inverse, dtype, axis=-1):
    g, inputs = Graph(dtype), {"x": 300 * noise(2, 8, 8, dtype=dtype)}
    x = g.cast("x", F32)
    mean = g.Add(g.ReduceMean(g.Pow(x, F32(2)), [axis]), F32(1e4))
    y = g.Mul(noise(8, dtype=dtype), g.cast(INVERSES[inverse](g, x, mean), dtype))
    return g.model(inputs, y, free=[0]), inputs


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("inverse", INVERSES)
def test_rms_normalisation_is_one_kernel(kernels, inverse, dtype):
    found = kernels(*rms_norm(inverse, dtype), tolerance=1e-5 if dtype == F32 else 2e-3)
    assert found["ReduceMean"] - {"Cast"} == {"RMSNormalization"}


def test_a_norm_over_another_axis_is_left(kernels):
    assert kernels(*rms_norm("dynamo", F32, axis=1))["ReduceMean"] == {"ReduceMean"}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_token_copies_neither_the_cache_nor_its_repeated_heads(plugbay, exporter):
    built, inputs = decoder(*EXPORTERS[exporter])
    path = save(built, plugbay.folder / "model.onnx")
    profile = plugbay.run(path, inputs, "--profile").report["profile"]
    # Two copies for each of three Concats, four steps of the tables, the mask, and three kernels.
    assert sum(row["launches"] for row in profile["ops"]) == 6 + 4 + 1 + 3


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_attention_reads_a_cache_that_grows_in_place(reruns, exporter):
    built, inputs = decoder(*EXPORTERS[exporter])
    step, fed = reruns.load(built, "cpu"), dict(inputs)
    for _ in range(6):
        y, *caches = step(*fed.values())
        want, inputs["past_k"], inputs["past_v"] = reference(built, inputs).values()
        np.testing.assert_allclose(y.numpy(), want, 1e-5, 1e-5, strict=True)
        fed["past_k"], fed["past_v"] = caches
